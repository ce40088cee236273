//! One pool's idle workers, and the queues that take turns at them.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::PeerId;
use super::admission::Room;
use super::label::Sender;
use super::rota::{JobId, Rota, Ticket};

/// A queue whose oldest job has waited this long is backlogged. Its oldest askers are then the
/// likeliest to give up before their answer is ready.
const BACKLOGGED: Duration = Duration::from_millis(500);

/// A quick request that proves slow costs its queue one more for each of these, up to a limit.
const SLOW_STEP: Duration = Duration::from_millis(10);
const MAX_SLOW_COST: u32 = 256;

/// A request that has run this long may never end, so nothing waits for it any longer.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(10);

const PILLAR_COST: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    SignIn,
    /// Minions' writes and small reads.
    Minion,
    Other,
    Unreadable,
    /// Downloads of minions that are known to read their replies at once.
    FastDownload,
    Download,
    /// Requests that can keep a worker long before they even run: those that wait on disk, and
    /// large ones from someone who has not signed in. They get half of the workers at most.
    Bulk,
    Pillar,
    /// Sign-ins whose asker has gone. They still run, because a sign-in records a key.
    Leftover,
}

impl Class {
    const ALL: [Self; 9] = [
        Self::SignIn,
        Self::Minion,
        Self::Other,
        Self::Unreadable,
        Self::FastDownload,
        Self::Download,
        Self::Bulk,
        Self::Pillar,
        Self::Leftover,
    ];

    /// Queues that wait together get turns in inverse proportion to this.
    fn cost(self) -> u64 {
        match self {
            Self::SignIn | Self::Minion | Self::Other => 1,
            Self::Unreadable | Self::FastDownload | Self::Download | Self::Bulk => 8,
            Self::Pillar | Self::Leftover => PILLAR_COST,
        }
    }

    /// The room that its replies need.
    pub fn needs(self) -> Room {
        match self {
            Self::Download => Room::All,
            Self::FastDownload => Room::FastDownloads,
            Self::Pillar => Room::Pillars,
            _ => Room::SmallReplies,
        }
    }
}

#[derive(Debug, Default)]
struct Queue {
    rota: Rota,
    /// When its next turn comes, on the pool's `clock`.
    due: u64,
    turns: u64,
}

#[derive(Debug, Default)]
pub struct Pool {
    /// The last is used first: its caches are warm.
    idle: VecDeque<PeerId>,
    queues: [Queue; Class::ALL.len()],
    /// The virtual time of self-clocked fair queueing.
    clock: u64,
    /// Sign-ins only compute. While pillars wait, they get no more workers than there are cores.
    cores: usize,
    workers: usize,
    /// The workers that have a sign-in or a bulk request, and since when.
    signing_in: BTreeMap<PeerId, Instant>,
    in_bulk: BTreeMap<PeerId, Instant>,
}

impl Pool {
    pub fn new(cores: usize) -> Self {
        Self {
            cores,
            ..Self::default()
        }
    }

    /// A new worker may still be loading its modules, so it is the last resort.
    pub fn add_worker(&mut self, worker: PeerId) {
        self.idle.push_front(worker);
        self.workers += 1;
    }

    pub fn remove_worker(&mut self, worker: PeerId) {
        self.idle.retain(|&idle| idle != worker);
        self.workers -= 1;
        self.signing_in.remove(&worker);
        self.end_bulk(worker);
    }

    /// Stops counting `worker` towards the limit on bulk requests.
    pub fn end_bulk(&mut self, worker: PeerId) {
        self.in_bulk.remove(&worker);
    }

    /// Takes back a worker that spent `took` on a job of `class`.
    pub fn return_worker(&mut self, worker: PeerId, class: Class, took: Duration) {
        self.idle.push_back(worker);
        self.signing_in.remove(&worker);
        self.end_bulk(worker);
        let steps = (1..=MAX_SLOW_COST).take_while(|&step| SLOW_STEP * step <= took);
        if class.cost() < PILLAR_COST {
            self.queues[class as usize].due += steps.count() as u64;
        }
    }

    pub fn push(&mut self, class: Class, sender: &Sender, ticket: Ticket) {
        let queue = &mut self.queues[class as usize];
        if queue.rota.is_empty() {
            queue.due = self.clock + class.cost();
        }
        if class == Class::SignIn {
            // A fresh sign-in must not wait for the stale ones of a whole round.
            queue.rota.push(sender, ticket);
        } else {
            queue.rota.push_behind(sender, ticket);
        }
    }

    pub fn remove(&mut self, class: Class, sender: &Sender, ticket: Ticket) {
        self.queues[class as usize].rota.remove(sender, ticket);
    }

    /// Pairs an idle worker with the job whose turn it is.
    pub fn pop(&mut self, now: Instant, room: Room) -> Option<(PeerId, JobId)> {
        self.idle.back()?;
        for running in [&mut self.signing_in, &mut self.in_bulk] {
            running.retain(|_, since| now - *since < HANG_TIMEOUT);
        }
        let bulk_yields = self.in_bulk.len() >= (self.workers / 2).max(1);
        let sign_ins_yield = self.signing_in.len() >= self.cores
            && !self.queues[Class::Pillar as usize].rota.is_empty();
        let (class, queue) = (Class::ALL.into_iter().zip(&mut self.queues))
            .filter(|(_, queue)| !queue.rota.is_empty())
            .filter(|&(class, _)| !(class == Class::SignIn && sign_ins_yield))
            .filter(|&(class, _)| !(class == Class::Bulk && bulk_yields) && class.needs() <= room)
            .min_by_key(|(_, queue)| queue.due)?;
        let worker = self.idle.pop_back()?;
        if class == Class::SignIn {
            self.signing_in.insert(worker, now);
        } else if class == Class::Bulk {
            self.in_bulk.insert(worker, now);
        }
        self.clock = self.clock.max(queue.due);
        queue.due = self.clock + class.cost();
        queue.turns += 1;
        let prefers_fresh = match class {
            Class::Pillar => true,
            // Sign-ins have no minion to share rounds by, so the oldest gets a share of turns.
            Class::SignIn => queue.turns % 4 != 0,
            // A newcomer may be fast, and must not wait for thousands who may be slow.
            Class::Download => queue.turns % 2 != 0,
            _ => false,
        };
        let job = (queue.rota).pop(|asked_at| prefers_fresh && now - asked_at >= BACKLOGGED);
        Some((worker, job.expect("the queue is not empty")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Under the oldest protocol, file reads name no minion and share the queue of job returns.
    #[test]
    fn a_stream_of_nameless_requests_starves_no_minion() {
        const RETURNS: [JobId; 3] = [1, 2, 3];
        let (now, mut pool) = (Instant::now(), Pool::new(1));
        let ticket = |job| Ticket { asked_at: now, job };
        for job in RETURNS {
            pool.push(Class::Minion, &Sender::Minion("web".into()), ticket(job));
        }
        let mut served = Vec::new();
        for job in 10..40 {
            pool.push(Class::Minion, &Sender::Connection(job), ticket(job));
            if job >= 13 {
                pool.add_worker(0);
                served.push(pool.pop(now, Room::All).unwrap().1);
            }
        }
        assert!(RETURNS.iter().all(|job| served.contains(job)), "{served:?}");
    }
}
