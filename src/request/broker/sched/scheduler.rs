//! The scheduler: decides which request runs next, which need not run, and who gets each reply.
//!
//! Its unit of work is a *task*: one request, and the clients that await its reply. A task has
//! several recipients when retries of a pillar request have joined it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admission::Headroom;
use super::download_speeds::DownloadSpeeds;
use super::pool::{Class, HANG_TIMEOUT, Pool};
use super::reply_cache::ReplyCache;
use super::round_robin::{QueueEntry, TaskId};
use super::statistics::{OverloadDetector, RecentWaits, Statistics, Totals};
use super::write_order::{Sequence, WriteOrder};
use crate::request::broker::classify::{Command, Kind, Label, PillarKey, Sender};
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::storage::{Body, Charge};

/// A request is *unverified* if it is not signed in: no key of the master decrypted it. Above
/// this size, it counts as large.
const MAX_SMALL_UNVERIFIED: usize = 64 << 10;
/// The bytes that an unverified request counts for in addition to its body.
const UNVERIFIED_OVERHEAD: usize = 2048;

/// Reading a request above this size can kill a worker that is short of memory.
const MAX_HARMLESS_SIZE: usize = 1 << 20;
/// Such a request fails once this many workers have died before they had read it.
const MAX_WORKERS_LOST: u32 = 3;

/// If a pillar render has run this long and a retry waits for it, the render may be hung, so a
/// second one starts.
pub const RENDER_TIMEOUT: Duration = Duration::from_secs(30);

/// The return address of a request.
#[derive(Debug, Default)]
pub struct ReplyTo {
    pub client: PeerId,
    /// The `ZeroMQ` identity that the client chose, if any.
    pub identity: Option<Arc<[u8]>>,
    /// The ZMTP frames that came before the request, and go before the reply.
    pub envelope: Vec<u8>,
    /// Counts the request's bookkeeping as memory in use, until the reply is delivered.
    pub _charge: Option<Charge>,
}

/// A request to hand to a worker.
#[derive(Debug)]
pub struct Dispatch {
    pub worker: PeerId,
    pub body: Body,
    pub label: Label,
    /// The time since the request's arrival.
    pub waited: Duration,
    /// The time in the queue that Salt must not count as the request's age. Zero except for writes.
    pub queued_for: Duration,
}

/// A request that a worker has answered.
#[derive(Debug)]
pub struct Finished {
    pub label: Label,
    pub recipients: Vec<ReplyTo>,
    /// Whether any recipient is still connected.
    pub is_awaited: bool,
    /// The time from the request's arrival until a worker got it.
    pub waited: Duration,
}

#[derive(Debug)]
struct Task {
    label: Label,
    body: Body,
    arrived_at: Instant,
    entry: QueueEntry,
    is_running: bool,
    /// Whether a retry has joined this task.
    is_retried: bool,
    /// How many workers died before they had read this task's request.
    workers_lost: u32,
    /// `None` while the task runs, or waits for an earlier write.
    queued_in: Option<Class>,
    recipients: Vec<ReplyTo>,
    /// How many of the recipients' connections are still open.
    live_clients: usize,
    /// The sequences that order this task among other writes.
    sequences: Vec<Sequence>,
}

fn is_large_and_unverified(label: &Label, body: &Body) -> bool {
    !label.is_signed_in && body.len() > MAX_SMALL_UNVERIFIED
}

impl Task {
    fn unverified_size(&self) -> usize {
        if self.label.is_signed_in {
            0
        } else {
            UNVERIFIED_OVERHEAD + self.body.len()
        }
    }

    fn class(&self, speeds: &DownloadSpeeds) -> Class {
        match self.label.kind {
            Kind::Pillar => Class::Pillar,
            Kind::Download if speeds.is_fast(&self.label.sender) => Class::FastDownload,
            Kind::Download => Class::Download,
            _ if is_large_and_unverified(&self.label, &self.body) || self.body.is_on_disk() => {
                Class::Bulk
            }
            Kind::SignIn if self.live_clients == 0 => Class::AbandonedSignIn,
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
    task: TaskId,
    class: Class,
    since: Instant,
}

#[derive(Debug)]
pub struct Scheduler {
    pools: Vec<Pool>,
    workers: BTreeMap<PeerId, Worker>,
    tasks: BTreeMap<TaskId, Task>,
    last_task: TaskId,
    /// Pairs of an open connection and a task whose reply it awaits.
    awaited: BTreeSet<(PeerId, TaskId)>,
    /// The queued or running pillar tasks that a retry can join.
    pillars: BTreeMap<PillarKey, TaskId>,
    order: WriteOrder,
    reply_cache: ReplyCache,
    speeds: DownloadSpeeds,
    /// The bytes of all unverified tasks. Above `max_unverified_size`, large unverified requests
    /// are refused, and abandoned ones are dropped.
    unverified_size: usize,
    max_unverified_size: usize,
    /// The unverified requests that were dropped since the last `take_dropped`.
    dropped: usize,
    pub totals: Totals,
    waits: RecentWaits,
    overload: OverloadDetector,
    /// When the first reply came from a worker. Waiting for workers to start is not overload.
    serving_since: Option<Instant>,
}

impl Scheduler {
    pub fn new(
        pools: usize,
        cores: usize,
        reply_cache: ReplyCache,
        max_unverified_size: usize,
    ) -> Self {
        Self {
            pools: (0..pools).map(|_| Pool::new(cores)).collect(),
            workers: BTreeMap::new(),
            tasks: BTreeMap::new(),
            last_task: 0,
            awaited: BTreeSet::new(),
            pillars: BTreeMap::new(),
            order: WriteOrder::default(),
            reply_cache,
            speeds: DownloadSpeeds::default(),
            unverified_size: 0,
            max_unverified_size,
            dropped: 0,
            totals: Totals::default(),
            waits: RecentWaits::default(),
            overload: OverloadDetector::default(),
            serving_since: None,
        }
    }

    pub fn reply_cache_size(&self) -> usize {
        self.reply_cache.size()
    }

    /// How many requests wait or run.
    pub fn unanswered(&self) -> usize {
        self.tasks.len()
    }

    /// The command and the arrival of each request that waits.
    pub fn queued(&self) -> impl Iterator<Item = (Command, Instant)> {
        let queued = self.tasks.values().filter(|task| !task.is_running);
        queued.map(|task| (task.label.command, task.arrived_at))
    }

    /// The scheduler's share of the statistics. Call it about once a second.
    ///
    /// `memory_wait` is the longest time that any paused upload has been waiting for memory.
    pub fn statistics(&mut self, now: Instant, memory_wait: Duration) -> Statistics {
        let longest_wait = |counts: fn(&Task) -> bool| {
            let oldest = self.tasks.values().find(|task| counts(task));
            oldest.map_or(Duration::ZERO, |task| now - task.arrived_at)
        };
        let oldest_wait = longest_wait(|task| !task.is_running);
        // More workers would not help a write that waits for an earlier one.
        let worker_wait = longest_wait(|task| task.queued_in.is_some());
        let serving_for = self
            .serving_since
            .map_or(Duration::ZERO, |since| now - since);
        let busy_workers = self
            .workers
            .values()
            .filter_map(|worker| worker.running)
            .count();
        self.waits.note(oldest_wait);
        Statistics {
            workers: self.workers.len(),
            busy_workers,
            queued: self.tasks.len() - busy_workers,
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

    /// Whether a request may be submitted. Anyone can send unverified requests, so they are
    /// limited.
    pub fn has_room_for(&self, label: &Label, body: &Body) -> bool {
        !is_large_and_unverified(label, body) || self.unverified_size <= self.max_unverified_size
    }

    /// Accepts a request. If the reply cache has its answer, returns the address and that answer.
    pub fn submit(
        &mut self,
        now: Instant,
        reply_to: ReplyTo,
        label: Label,
        body: Body,
    ) -> Option<(ReplyTo, Body)> {
        self.totals.requests += 1;
        if let Some(key) = &label.pillar_key {
            if let Some(reply) = self.reply_cache.get(now, key) {
                self.totals.joined += 1;
                return Some((reply_to, reply));
            }
            if let Some(&id) = self.pillars.get(key) {
                self.totals.joined += 1;
                self.task(id).is_retried = true;
                self.add_recipient(id, reply_to);
                if self.dequeue(id) {
                    self.task(id).entry.requested_at = now;
                    self.enqueue(id);
                }
                return None;
            }
        }

        let sequences = Sequence::all_of(&label, reply_to.client);
        let id = self.add_task(now, label, body, sequences);
        self.add_recipient(id, reply_to);
        self.enqueue_if_first(id);
        None
    }

    fn add_task(
        &mut self,
        now: Instant,
        label: Label,
        body: Body,
        sequences: Vec<Sequence>,
    ) -> TaskId {
        self.last_task += 1;
        let id = self.last_task;
        self.pillars
            .extend(label.pillar_key.clone().map(|key| (key, id)));
        self.order.add(&sequences, id);
        let task = Task {
            label,
            body,
            sequences,
            arrived_at: now,
            is_running: false,
            is_retried: false,
            workers_lost: 0,
            entry: QueueEntry {
                requested_at: now,
                task: id,
            },
            queued_in: None,
            recipients: Vec::with_capacity(1),
            live_clients: 0,
        };
        self.unverified_size += task.unverified_size();
        self.tasks.insert(id, task);
        id
    }

    /// Records that `client` will not read the replies to the requests that it has sent so far.
    pub fn abandon_requests(&mut self, client: PeerId) {
        while let Some(id) = self.first_awaited_by(client) {
            self.awaited.remove(&(client, id));
            let task = self.task(id);
            task.live_clients -= 1;
            // Queueing such a task again drops it, or moves it to the class of abandoned sign-ins.
            let may_change = !task.label.is_signed_in || task.label.kind.is_read_only();
            if task.live_clients == 0 && may_change && self.dequeue(id) {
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

    /// Removes a dead worker, and returns the recipients of the task that was lost with it.
    ///
    /// If the worker cannot have begun its task, the task is queued again instead, unless reading
    /// it seems to be what kills the workers.
    pub fn remove_worker(&mut self, worker: PeerId, may_have_begun: bool) -> Vec<ReplyTo> {
        let Some(Worker { pool, running }) = self.workers.remove(&worker) else {
            return Vec::new();
        };
        self.totals.workers_lost += 1;
        self.pools[pool].remove_worker(worker);
        let Some(running) = running else {
            return Vec::new();
        };
        let task = self.task(running.task);
        task.workers_lost += 1;
        let kills_workers =
            task.workers_lost >= MAX_WORKERS_LOST && task.body.len() > MAX_HARMLESS_SIZE;
        if may_have_begun || kills_workers {
            return self.remove_task(running.task).recipients;
        }
        self.enqueue(running.task);
        Vec::new()
    }

    /// The next request to start, and the idle worker to start it on.
    pub fn dispatch(&mut self, now: Instant, headroom: Headroom) -> Option<Dispatch> {
        let (worker, id) = self
            .pools
            .iter_mut()
            .find_map(|pool| pool.pop(now, headroom))?;
        let task = self.tasks.get_mut(&id)?;
        self.workers.get_mut(&worker)?.running = Some(Running {
            task: id,
            class: task.queued_in.take()?,
            since: now,
        });
        task.is_running = true;
        let waited = now - task.arrived_at;
        self.waits.note(waited);
        let is_write = matches!(task.label.kind, Kind::Write(_));
        Some(Dispatch {
            worker,
            body: task.body.clone(),
            label: task.label.clone(),
            waited,
            queued_for: if is_write { waited } else { Duration::ZERO },
        })
    }

    /// Records that `worker` has been sent its whole request. A signed-in request then stops
    /// counting as bulk, because the worker no longer waits for the disk.
    pub fn note_sent(&mut self, worker: PeerId) {
        if let Some(Worker {
            pool,
            running: Some(running),
        }) = self.workers.get(&worker)
            && self.tasks[&running.task].label.is_signed_in
        {
            self.pools[*pool].end_bulk(worker);
        }
    }

    /// Completes the task that `worker` was running.
    ///
    /// `rendered` is the reply if it is a pillar without errors, which may be cached.
    pub fn finish(
        &mut self,
        now: Instant,
        worker: PeerId,
        rendered: Option<Body>,
    ) -> Option<Finished> {
        let running = self.workers.get_mut(&worker)?.running.take()?;
        self.serving_since.get_or_insert(now);
        // If a pillar is being rendered twice, the first render to end answers all recipients.
        let key = self.tasks[&running.task].label.pillar_key.as_ref();
        if let Some(&other) = key.and_then(|key| self.pillars.get(key))
            && other != running.task
        {
            self.move_recipients(other, running.task);
            if self.dequeue(other) {
                self.remove_task(other);
            }
        }
        let task = self.remove_task(running.task);
        self.pools[task.label.pool].return_worker(worker, running.class, now - running.since);
        if let Some((key, reply)) = task.label.pillar_key.clone().zip(rendered) {
            self.reply_cache.insert(now, key, reply);
        }
        Some(Finished {
            label: task.label,
            recipients: task.recipients,
            is_awaited: task.live_clients > 0,
            waited: running.since - task.arrived_at,
        })
    }

    /// Applies the timeouts. Call it at least once a second.
    ///
    /// Returns the senders that have a hung write, whose later writes have now stopped waiting for
    /// it.
    pub fn expire(&mut self, now: Instant) -> Vec<Sender> {
        self.reply_cache.expire(now);
        self.speeds.expire(now);
        let hanging: Vec<_> = self
            .workers
            .values()
            .filter_map(|worker| worker.running)
            .filter(|running| now - running.since >= HANG_TIMEOUT)
            .collect();
        let mut senders = Vec::new();
        for running in hanging {
            let task = self.task(running.task);
            if task.is_retried && task.live_clients > 0 && now - running.since >= RENDER_TIMEOUT {
                let (label, body) = (task.label.clone(), task.body.clone());
                let second = self.add_task(now, label, body, Vec::new());
                self.move_recipients(running.task, second);
                self.enqueue(second);
            }
            if self.release_successors(running.task) {
                senders.push(self.task(running.task).label.sender.clone());
            }
        }
        senders
    }

    /// Records that a download's reply of `size` bytes is being sent to `sender`.
    pub fn note_download_start(&mut self, sender: &Sender, size: usize) {
        self.speeds.note_start(sender, size);
        self.requeue_downloads(sender);
    }

    /// Records that `sender` has read a download's reply of `size` bytes in the duration `took`.
    pub fn note_download_end(&mut self, sender: &Sender, size: usize, took: Duration) {
        self.speeds.note_end(sender, size, took);
        self.requeue_downloads(sender);
    }

    /// Moves the queued downloads of `sender` to the class for its current speed. Otherwise a
    /// minion that has turned slow would use up the memory that is kept for fast ones.
    fn requeue_downloads(&mut self, sender: &Sender) {
        let outdated = if self.speeds.is_fast(sender) {
            Class::Download
        } else {
            Class::FastDownload
        };
        for pool in 0..self.pools.len() {
            for id in self.pools[pool].tasks_of(outdated, sender) {
                self.dequeue(id);
                self.enqueue(id);
            }
        }
    }

    /// The number of running downloads for minions that may be slow, leaving out hung ones.
    pub fn running_downloads(&self, now: Instant) -> usize {
        self.workers
            .values()
            .filter_map(|worker| worker.running)
            .filter(|running| {
                running.class == Class::Download && now - running.since < HANG_TIMEOUT
            })
            .count()
    }

    /// The longest wait among the queued tasks that cannot start with only `headroom`.
    pub fn longest_wait_for_headroom(&self, now: Instant, headroom: Headroom) -> Duration {
        let is_held = |task: &&Task| {
            task.queued_in
                .is_some_and(|class| class.required_headroom() > headroom)
        };
        let oldest = (headroom < Headroom::All).then(|| self.tasks.values().find(is_held));
        oldest
            .flatten()
            .map_or(Duration::ZERO, |task| now - task.arrived_at)
    }

    /// How many unverified requests have been dropped since the last call.
    pub fn take_dropped(&mut self) -> usize {
        mem::take(&mut self.dropped)
    }

    fn task(&mut self, id: TaskId) -> &mut Task {
        self.tasks
            .get_mut(&id)
            .expect("nothing refers to a removed task")
    }

    fn first_awaited_by(&self, client: PeerId) -> Option<TaskId> {
        let mut awaited = self
            .awaited
            .range((client, TaskId::MIN)..=(client, TaskId::MAX));
        awaited.next().map(|&(_, id)| id)
    }

    fn add_recipient(&mut self, id: TaskId, reply_to: ReplyTo) {
        let is_new_client = self.awaited.insert((reply_to.client, id));
        let task = self.task(id);
        task.live_clients += usize::from(is_new_client);
        task.recipients.push(reply_to);
    }

    /// Moves the recipients that are still connected to another task, and drops the others.
    fn move_recipients(&mut self, from: TaskId, to: TaskId) {
        let mut recipients = mem::take(&mut self.task(from).recipients);
        self.task(from).live_clients = 0;
        recipients.retain(|reply_to| self.awaited.contains(&(reply_to.client, from)));
        for reply_to in recipients {
            self.awaited.remove(&(reply_to.client, from));
            self.add_recipient(to, reply_to);
        }
    }

    fn enqueue_if_first(&mut self, id: TaskId) {
        if self.order.is_first(&self.tasks[&id].sequences, id) {
            self.enqueue(id);
        }
    }

    /// Puts a task in the queue of its current class, or drops it if it is abandoned and need not
    /// run.
    fn enqueue(&mut self, id: TaskId) {
        let task = self.tasks.get_mut(&id).expect("only live tasks are queued");
        if task.live_clients == 0 && task.label.kind.is_read_only() {
            self.totals.skipped += 1;
            self.remove_task(id);
        } else if task.live_clients == 0
            && !task.label.is_signed_in
            && self.unverified_size - task.unverified_size() > self.max_unverified_size
        {
            self.dropped += 1;
            self.remove_task(id);
        } else {
            let class = task.class(&self.speeds);
            (task.queued_in, task.is_running) = (Some(class), false);
            self.pools[task.label.pool].push(class, &task.label.sender, task.entry);
        }
    }

    /// Takes a task out of its queue, and returns whether it was queued.
    fn dequeue(&mut self, id: TaskId) -> bool {
        let task = self.tasks.get_mut(&id).expect("only live tasks are queued");
        let Some(class) = task.queued_in.take() else {
            return false;
        };
        self.pools[task.label.pool].remove(class, &task.label.sender, task.entry);
        true
    }

    /// Removes a task, which must not be in a queue, and every reference to it.
    fn remove_task(&mut self, id: TaskId) -> Task {
        self.release_successors(id);
        let task = self.tasks.remove(&id).expect("a task is removed once");
        self.unverified_size -= task.unverified_size();
        for reply_to in &task.recipients {
            self.awaited.remove(&(reply_to.client, id));
        }
        if let Some(key) = &task.label.pillar_key
            && self.pillars.get(key) == Some(&id)
        {
            self.pillars.remove(key);
        }
        task
    }

    /// Stops later writes from waiting for the task `id`, and returns whether any were waiting.
    fn release_successors(&mut self, id: TaskId) -> bool {
        let sequences = mem::take(&mut self.task(id).sequences);
        let successors = self.order.remove(sequences, id);
        for &successor in &successors {
            self.enqueue_if_first(successor);
        }
        !successors.is_empty()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.reply_cache.size() == 0
            && self.unverified_size == 0
            && self.tasks.is_empty()
            && self.awaited.is_empty()
            && self.pillars.is_empty()
            && self.order.is_empty()
    }
}
