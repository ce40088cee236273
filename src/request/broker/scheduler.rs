//! Decides which request runs next, which need not run, and who gets each reply.
//!
//! It does no I/O and reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PeerId;
use super::admission::Room;
use super::body::Body;
use super::kept::Kept;
use super::label::{Kind, Label, PillarKey, Sender};
use super::link::Briefing;
use super::memory::Charge;
use super::order::{Order, Sequence};
use super::pool::{Class, HANG_TIMEOUT, Pool};
use super::rota::{JobId, Ticket};
use super::speeds::Speeds;
use super::statistics::{Overload, RecentWaits, Statistics, Totals};

/// An unverified request, which is one that no key has signed, is large above this size.
const LARGE: usize = 64 << 10;
/// What an unverified request counts for, beside its bytes.
const OVERHEAD: usize = 2048;

/// A pillar that has been retried and has run this long may hang, so it is started a second time.
pub const RENDER_TIMEOUT: Duration = Duration::from_secs(30);

/// Where a reply goes.
#[derive(Debug, Default)]
pub struct Asker {
    pub client: PeerId,
    pub identity: Option<Arc<[u8]>>,
    pub envelope: Vec<u8>,
    /// For the bookkeeping of its request.
    pub _charge: Option<Charge>,
}

/// A request to hand to a worker.
#[derive(Debug)]
pub struct Start {
    pub worker: PeerId,
    pub body: Body,
    pub briefing: Briefing,
}

/// A request that a worker has answered.
#[derive(Debug)]
pub struct Finished {
    pub label: Label,
    pub askers: Vec<Asker>,
    /// Whether any of the askers is still there.
    pub is_awaited: bool,
    pub waited: Duration,
}

#[derive(Debug)]
struct Job {
    label: Label,
    body: Body,
    arrived_at: Instant,
    ticket: Ticket,
    is_running: bool,
    /// A retry has joined it.
    is_retried: bool,
    /// Its queue, while it is in one.
    queued_in: Option<Class>,
    askers: Vec<Asker>,
    /// How many of the askers' connections are still open.
    listeners: usize,
    /// Those in which later jobs wait for it, or it for earlier ones.
    sequences: Vec<Sequence>,
}

fn is_large_and_unverified(label: &Label, body: &Body) -> bool {
    !label.is_signed_in && body.len() > LARGE
}

impl Job {
    fn unverified_size(&self) -> usize {
        if self.label.is_signed_in {
            0
        } else {
            OVERHEAD + self.body.len()
        }
    }

    fn class(&self, speeds: &Speeds) -> Class {
        match self.label.kind {
            Kind::Pillar => Class::Pillar,
            Kind::Download if speeds.is_fast(&self.label.sender) => Class::FastDownload,
            Kind::Download => Class::Download,
            _ if is_large_and_unverified(&self.label, &self.body) || self.body.is_on_disk() => {
                Class::Bulk
            }
            Kind::SignIn if self.listeners == 0 => Class::Leftover,
            Kind::SignIn => Class::SignIn,
            Kind::Read | Kind::Write(_) => Class::Minion,
            Kind::Other => Class::Other,
            Kind::Unreadable => Class::Unreadable,
        }
    }
}

#[derive(Debug)]
struct Worker {
    pool: usize,
    running: Option<Running>,
}

#[derive(Clone, Copy, Debug)]
struct Running {
    job: JobId,
    class: Class,
    since: Instant,
}

#[derive(Debug)]
pub struct Scheduler {
    pools: Vec<Pool>,
    workers: BTreeMap<PeerId, Worker>,
    jobs: BTreeMap<JobId, Job>,
    last_job: JobId,
    /// Which open connection waits for which job.
    awaited: BTreeSet<(PeerId, JobId)>,
    /// The pillars that a retry can join.
    pillars: BTreeMap<PillarKey, JobId>,
    order: Order,
    kept: Kept,
    pub speeds: Speeds,
    /// Past its limit, large unverified requests are refused, and abandoned ones dropped.
    unverified_size: usize,
    unverified_limit: usize,
    dropped: usize,
    pub totals: Totals,
    waits: RecentWaits,
    overload: Overload,
    /// When a worker first answered. Waiting for workers to start is not overload.
    serving_since: Option<Instant>,
}

impl Scheduler {
    pub fn new(pools: usize, cores: usize, kept: Kept, unverified_limit: usize) -> Self {
        Self {
            pools: (0..pools).map(|_| Pool::new(cores)).collect(),
            workers: BTreeMap::new(),
            jobs: BTreeMap::new(),
            last_job: 0,
            awaited: BTreeSet::new(),
            pillars: BTreeMap::new(),
            order: Order::default(),
            kept,
            speeds: Speeds::default(),
            unverified_size: 0,
            unverified_limit,
            dropped: 0,
            totals: Totals::default(),
            waits: RecentWaits::default(),
            overload: Overload::default(),
            serving_since: None,
        }
    }

    pub fn kept_size(&self) -> usize {
        self.kept.size()
    }

    /// How many requests wait or run.
    pub fn unanswered(&self) -> usize {
        self.jobs.len()
    }

    /// The scheduler's part of a snapshot. Call it about once a second.
    ///
    /// `memory_wait` is the longest that a request has been left unread.
    pub fn statistics(&mut self, now: Instant, memory_wait: Duration) -> Statistics {
        let longest_wait = |counts: fn(&Job) -> bool| {
            let oldest = self.jobs.values().find(|job| counts(job));
            oldest.map_or(Duration::ZERO, |job| now - job.arrived_at)
        };
        let oldest_wait = longest_wait(|job| !job.is_running);
        // More workers would not help a write that waits for an earlier one.
        let worker_wait = longest_wait(|job| job.queued_in.is_some());
        let serving_for = self
            .serving_since
            .map_or(Duration::ZERO, |since| now - since);
        let busy_workers = self.workers.values().filter_map(|it| it.running).count();
        self.waits.note(oldest_wait);
        Statistics {
            workers: self.workers.len(),
            busy_workers,
            queued: self.jobs.len() - busy_workers,
            oldest_wait,
            recent_wait: self.waits.sample(now),
            is_overloaded: self
                .overload
                .sample(now, worker_wait.max(memory_wait).min(serving_for)),
            totals: self.totals,
            ..Statistics::default()
        }
    }

    pub fn is_awaited_by(&self, client: PeerId) -> bool {
        self.first_awaited_by(client).is_some()
    }

    /// Whether a request may be submitted. Anyone can send unverified ones, so those have a limit.
    pub fn has_room_for(&self, label: &Label, body: &Body) -> bool {
        !is_large_and_unverified(label, body) || self.unverified_size <= self.unverified_limit
    }

    /// Takes a request. If it is a late retry of a pillar, hands it back with the kept reply.
    pub fn submit(
        &mut self,
        now: Instant,
        asker: Asker,
        label: Label,
        body: Body,
    ) -> Option<(Asker, Body)> {
        self.totals.requests += 1;
        if let Some(key) = &label.pillar_key {
            if let Some(reply) = self.kept.get(now, key) {
                self.totals.joined += 1;
                return Some((asker, reply));
            }
            if let Some(&id) = self.pillars.get(key) {
                self.totals.joined += 1;
                self.job(id).is_retried = true;
                self.add_asker(id, asker);
                if self.dequeue(id) {
                    self.job(id).ticket.asked_at = now;
                    self.enqueue(id);
                }
                return None;
            }
        }

        let sequences = Sequence::all_of(&label, asker.client);
        let id = self.add_job(now, label, body, sequences);
        self.add_asker(id, asker);
        self.enqueue_if_first(id);
        None
    }

    fn add_job(
        &mut self,
        now: Instant,
        label: Label,
        body: Body,
        sequences: Vec<Sequence>,
    ) -> JobId {
        self.last_job += 1;
        let id = self.last_job;
        self.pillars
            .extend(label.pillar_key.clone().map(|key| (key, id)));
        self.order.add(&sequences, id);
        let job = Job {
            label,
            body,
            sequences,
            arrived_at: now,
            is_running: false,
            is_retried: false,
            ticket: Ticket {
                asked_at: now,
                job: id,
            },
            queued_in: None,
            askers: Vec::with_capacity(1),
            listeners: 0,
        };
        self.unverified_size += job.unverified_size();
        self.jobs.insert(id, job);
        id
    }

    /// Notes that `client` will read no reply to anything that it has asked so far.
    pub fn leave(&mut self, client: PeerId) {
        while let Some(id) = self.first_awaited_by(client) {
            self.awaited.remove(&(client, id));
            let job = self.job(id);
            job.listeners -= 1;
            let matters = !job.label.is_signed_in || job.label.kind.is_only_a_question();
            if job.listeners == 0 && matters && self.dequeue(id) {
                self.enqueue(id);
            }
        }
    }

    pub fn add_worker(&mut self, worker: PeerId, pool: usize) {
        self.workers.insert(
            worker,
            Worker {
                pool,
                running: None,
            },
        );
        self.pools[pool].add_worker(worker);
    }

    /// Forgets a dead worker, and returns who asked for the request that died with it.
    ///
    /// A request that it cannot have begun is queued again.
    pub fn remove_worker(&mut self, worker: PeerId, may_have_begun: bool) -> Vec<Asker> {
        let Some(Worker { pool, running }) = self.workers.remove(&worker) else {
            return Vec::new();
        };
        self.totals.workers_lost += 1;
        self.pools[pool].remove_worker(worker);
        match running {
            Some(running) if may_have_begun => return self.retire(running.job).askers,
            Some(running) => self.enqueue(running.job),
            None => {}
        }
        Vec::new()
    }

    /// The next request to start, and the idle worker to start it on.
    pub fn dispatch(&mut self, now: Instant, room: Room) -> Option<Start> {
        let (worker, id) = self.pools.iter_mut().find_map(|pool| pool.pop(now, room))?;
        let job = self.jobs.get_mut(&id)?;
        self.workers.get_mut(&worker)?.running = Some(Running {
            job: id,
            class: job.queued_in.take()?,
            since: now,
        });
        job.is_running = true;
        let waited = now - job.arrived_at;
        self.waits.note(waited);
        let is_write = matches!(job.label.kind, Kind::Write(_));
        Some(Start {
            worker,
            body: job.body.clone(),
            briefing: Briefing {
                is_signed_in: job.label.is_signed_in,
                excused: if is_write { waited } else { Duration::ZERO },
            },
        })
    }

    /// Notes that all of its request has been sent to `worker`, which so needs the disk no more.
    pub fn note_sent(&mut self, worker: PeerId) {
        if let Some(Worker {
            pool,
            running: Some(running),
        }) = self.workers.get(&worker)
            && self.jobs[&running.job].label.is_signed_in
        {
            self.pools[*pool].end_bulk(worker);
        }
    }

    /// Ends the request of `worker`.
    ///
    /// `rendered` is the reply, if that is a pillar without errors.
    pub fn finish(
        &mut self,
        now: Instant,
        worker: PeerId,
        rendered: Option<Body>,
    ) -> Option<Finished> {
        let running = self.workers.get_mut(&worker)?.running.take()?;
        self.serving_since.get_or_insert(now);
        // Of two renders of one pillar, the first to end answers.
        let key = self.jobs[&running.job].label.pillar_key.as_ref();
        if let Some(&other) = key.and_then(|key| self.pillars.get(key))
            && other != running.job
        {
            self.move_askers(other, running.job);
            if self.dequeue(other) {
                self.retire(other);
            }
        }
        let job = self.retire(running.job);
        self.pools[job.label.pool].return_worker(worker, running.class, now - running.since);
        if let Some((key, reply)) = job.label.pillar_key.clone().zip(rendered) {
            self.kept.insert(now, key, reply);
        }
        Some(Finished {
            label: job.label,
            askers: job.askers,
            is_awaited: job.listeners > 0,
            waited: running.since - job.arrived_at,
        })
    }

    /// Lets time pass. Call it at least once a second.
    ///
    /// Returns the senders whose later writes no longer wait for one that seems to hang.
    pub fn expire(&mut self, now: Instant) -> Vec<Sender> {
        self.kept.expire(now);
        self.speeds.expire(now);
        let hanging: Vec<_> = (self.workers.values().filter_map(|worker| worker.running))
            .filter(|running| now - running.since >= HANG_TIMEOUT)
            .collect();
        let mut senders = Vec::new();
        for running in hanging {
            let job = self.job(running.job);
            if job.is_retried && job.listeners > 0 && now - running.since >= RENDER_TIMEOUT {
                let (label, body) = (job.label.clone(), job.body.clone());
                let second = self.add_job(now, label, body, Vec::new());
                self.move_askers(running.job, second);
                self.enqueue(second);
            }
            if self.release_successors(running.job) {
                senders.push(self.job(running.job).label.sender.clone());
            }
        }
        senders
    }

    /// How many downloads will soon be answered, for minions that may be slow.
    pub fn running_downloads(&self, now: Instant) -> usize {
        (self.workers.values().filter_map(|worker| worker.running))
            .filter(|running| {
                running.class == Class::Download && now - running.since < HANG_TIMEOUT
            })
            .count()
    }

    /// The longest that a queued request has waited, of those that need more than `room`.
    pub fn wait_for_room(&self, now: Instant, room: Room) -> Duration {
        let is_held = |job: &&Job| job.queued_in.is_some_and(|class| class.needs() > room);
        let oldest = (room < Room::All).then(|| self.jobs.values().find(is_held));
        (oldest.flatten()).map_or(Duration::ZERO, |job| now - job.arrived_at)
    }

    /// How many unverified requests have been dropped since the last call.
    pub fn take_dropped(&mut self) -> usize {
        mem::take(&mut self.dropped)
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs
            .get_mut(&id)
            .expect("a retired job is listed nowhere")
    }

    fn first_awaited_by(&self, client: PeerId) -> Option<JobId> {
        let mut awaited = self
            .awaited
            .range((client, JobId::MIN)..=(client, JobId::MAX));
        awaited.next().map(|&(_, id)| id)
    }

    fn add_asker(&mut self, id: JobId, asker: Asker) {
        let is_new_listener = self.awaited.insert((asker.client, id));
        let job = self.job(id);
        job.listeners += usize::from(is_new_listener);
        job.askers.push(asker);
    }

    /// Moves the askers that are still there, and forgets the others.
    fn move_askers(&mut self, from: JobId, to: JobId) {
        let mut askers = mem::take(&mut self.job(from).askers);
        self.job(from).listeners = 0;
        askers.retain(|asker| self.awaited.contains(&(asker.client, from)));
        for asker in askers {
            self.awaited.remove(&(asker.client, from));
            self.add_asker(to, asker);
        }
    }

    fn enqueue_if_first(&mut self, id: JobId) {
        if self.order.is_first(&self.jobs[&id].sequences, id) {
            self.enqueue(id);
        }
    }

    /// Puts a job in the queue where it now belongs, or drops it if it is work for nobody.
    fn enqueue(&mut self, id: JobId) {
        let job = self.jobs.get_mut(&id).expect("only live jobs are queued");
        if job.listeners == 0 && job.label.kind.is_only_a_question() {
            self.totals.skipped += 1;
            self.retire(id);
        } else if job.listeners == 0
            && !job.label.is_signed_in
            && self.unverified_size - job.unverified_size() > self.unverified_limit
        {
            self.dropped += 1;
            self.retire(id);
        } else {
            let class = job.class(&self.speeds);
            (job.queued_in, job.is_running) = (Some(class), false);
            self.pools[job.label.pool].push(class, &job.label.sender, job.ticket);
        }
    }

    /// Takes a job out of its queue, and returns whether it was in one.
    fn dequeue(&mut self, id: JobId) -> bool {
        let job = self.jobs.get_mut(&id).expect("only live jobs are queued");
        let Some(class) = job.queued_in.take() else {
            return false;
        };
        self.pools[job.label.pool].remove(class, &job.label.sender, job.ticket);
        true
    }

    /// Forgets a job that is in no queue.
    fn retire(&mut self, id: JobId) -> Job {
        self.release_successors(id);
        let job = self.jobs.remove(&id).expect("a job is retired once");
        self.unverified_size -= job.unverified_size();
        for asker in &job.askers {
            self.awaited.remove(&(asker.client, id));
        }
        if let Some(key) = &job.label.pillar_key
            && self.pillars.get(key) == Some(&id)
        {
            self.pillars.remove(key);
        }
        job
    }

    /// Lets later jobs stop waiting for the job `id`, and returns whether any did wait.
    fn release_successors(&mut self, id: JobId) -> bool {
        let sequences = mem::take(&mut self.job(id).sequences);
        let successors = self.order.remove(sequences, id);
        for &successor in &successors {
            self.enqueue_if_first(successor);
        }
        !successors.is_empty()
    }

    #[cfg(test)]
    pub fn holds_nothing(&self) -> bool {
        self.kept.size() == 0
            && self.unverified_size == 0
            && self.jobs.is_empty()
            && self.awaited.is_empty()
            && self.pillars.is_empty()
            && self.order.is_empty()
    }
}
