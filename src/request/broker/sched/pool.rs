//! One worker pool: its idle workers, and a queue for each class of request.
//!
//! The queues share the workers by self-clocked fair queueing, a form of weighted fair queueing.
//! Each queue has a finish tag in virtual time. The queue with the lowest tag is served next, and
//! its tag then advances by the cost of its class.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::admission::Headroom;
use super::round_robin::{QueueEntry, RoundRobinQueue, TaskId};
use crate::request::broker::classify::Sender;
use crate::request::broker::peer_id::PeerId;

/// A queue is backlogged once its oldest task has waited this long. The oldest tasks are then the
/// likeliest to time out before their replies are ready, so some classes serve the newest first
/// (adaptive LIFO).
const BACKLOG_THRESHOLD: Duration = Duration::from_millis(500);

/// When a request of a cheap class proves slow, its queue is charged 1 more for each `SLOW_STEP`
/// that the request ran, up to `MAX_SLOW_COST`.
const SLOW_STEP: Duration = Duration::from_millis(10);
const MAX_SLOW_COST: u32 = 256;

/// A request that has run this long may never end, so other requests stop waiting for it.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(10);

const PILLAR_COST: u64 = 256;

/// The queue in which a task waits.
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
    /// Requests that can occupy a worker for long before they even run: those that are on disk, and
    /// large ones from a client that has not signed in. They get at most half of the workers.
    Bulk,
    Pillar,
    /// Sign-ins whose client has disconnected. They still run, because a sign-in stores the
    /// minion's key.
    AbandonedSignIn,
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
        Self::AbandonedSignIn,
    ];

    /// The virtual time that one task costs. Busy queues get turns in inverse proportion to it.
    fn cost(self) -> u64 {
        match self {
            Self::SignIn | Self::Minion | Self::Other => 1,
            Self::Unreadable | Self::FastDownload | Self::Download | Self::Bulk => 8,
            Self::Pillar | Self::AbandonedSignIn => PILLAR_COST,
        }
    }

    /// The headroom without which no task of this class starts.
    pub fn required_headroom(self) -> Headroom {
        match self {
            Self::Download => Headroom::All,
            Self::FastDownload => Headroom::FastDownloads,
            Self::Pillar => Headroom::Pillars,
            _ => Headroom::SmallReplies,
        }
    }
}

#[derive(Debug, Default)]
struct Queue {
    tasks: RoundRobinQueue,
    /// The virtual time of the queue's next turn.
    finish_tag: u64,
    turns: u64,
}

#[derive(Debug, Default)]
pub struct Pool {
    /// Used as a stack, because the worker that ran last has warm caches.
    idle: VecDeque<PeerId>,
    queues: [Queue; Class::ALL.len()],
    /// The finish tag of the latest turn.
    virtual_time: u64,
    /// Sign-ins are CPU-bound, so while pillars wait they get no more workers than there are cores.
    cores: usize,
    workers: usize,
    /// The workers that are running a sign-in, with the start time of each.
    signing_in: BTreeMap<PeerId, Instant>,
    /// The workers that are running a bulk request, with the start time of each.
    in_bulk: BTreeMap<PeerId, Instant>,
}

impl Pool {
    pub fn new(cores: usize) -> Self {
        Self {
            cores,
            ..Self::default()
        }
    }

    /// A new worker may still be loading Salt's modules, so it is used last.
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

    /// Marks `worker` as idle, after it ran a task of `class` for the duration `took`.
    pub fn return_worker(&mut self, worker: PeerId, class: Class, took: Duration) {
        self.idle.push_back(worker);
        self.signing_in.remove(&worker);
        self.end_bulk(worker);
        let steps = (1..=MAX_SLOW_COST).take_while(|&step| SLOW_STEP * step <= took);
        if class.cost() < PILLAR_COST {
            self.queues[class as usize].finish_tag += steps.count() as u64;
        }
    }

    pub fn push(&mut self, class: Class, sender: &Sender, entry: QueueEntry) {
        let queue = &mut self.queues[class as usize];
        if queue.tasks.is_empty() {
            queue.finish_tag = self.virtual_time + class.cost();
        }
        if class == Class::SignIn {
            // A new sign-in joins the current round, so that it need not wait for a whole round of
            // stale ones.
            queue.tasks.push(sender, entry);
        } else {
            queue.tasks.push_behind(sender, entry);
        }
    }

    pub fn remove(&mut self, class: Class, sender: &Sender, entry: QueueEntry) {
        self.queues[class as usize].tasks.remove(sender, entry);
    }

    pub fn tasks_of(&self, class: Class, sender: &Sender) -> Vec<TaskId> {
        self.queues[class as usize].tasks.tasks_of(sender)
    }

    /// Takes an idle worker and the task whose turn it is.
    pub fn pop(&mut self, now: Instant, headroom: Headroom) -> Option<(PeerId, TaskId)> {
        self.idle.back()?;
        for running in [&mut self.signing_in, &mut self.in_bulk] {
            running.retain(|_, since| now - *since < HANG_TIMEOUT);
        }
        let bulk_yields = self.in_bulk.len() >= (self.workers / 2).max(1);
        let sign_ins_yield = self.signing_in.len() >= self.cores
            && !self.queues[Class::Pillar as usize].tasks.is_empty();
        let (class, queue) = Class::ALL
            .into_iter()
            .zip(&mut self.queues)
            .filter(|(_, queue)| !queue.tasks.is_empty())
            .filter(|&(class, _)| !(class == Class::SignIn && sign_ins_yield))
            .filter(|&(class, _)| {
                !(class == Class::Bulk && bulk_yields) && class.required_headroom() <= headroom
            })
            .min_by_key(|(_, queue)| queue.finish_tag)?;
        let worker = self.idle.pop_back()?;
        if class == Class::SignIn {
            self.signing_in.insert(worker, now);
        } else if class == Class::Bulk {
            self.in_bulk.insert(worker, now);
        }
        self.virtual_time = self.virtual_time.max(queue.finish_tag);
        queue.finish_tag = self.virtual_time + class.cost();
        queue.turns += 1;
        let prefers_newest = match class {
            Class::Pillar => true,
            // A sign-in names no verified minion, so the round robin cannot stop new sign-ins from
            // starving old ones. The oldest therefore gets every fourth turn.
            Class::SignIn => queue.turns % 4 != 0,
            // A new downloader may be fast, and must not wait behind thousands that may be slow.
            Class::Download => queue.turns % 2 != 0,
            _ => false,
        };
        let task = queue
            .tasks
            .pop(|requested_at| prefers_newest && now - requested_at >= BACKLOG_THRESHOLD);
        Some((worker, task.expect("the queue is not empty")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Under the oldest protocol, file reads name no minion and share the queue of job returns.
    #[test]
    fn a_stream_of_anonymous_requests_starves_no_minion() {
        const RETURNS: [TaskId; 3] = [1, 2, 3];
        let (now, mut pool) = (Instant::now(), Pool::new(1));
        let entry = |task| QueueEntry {
            requested_at: now,
            task,
        };
        for task in RETURNS {
            pool.push(Class::Minion, &Sender::Minion("web".into()), entry(task));
        }
        let mut served = Vec::new();
        for task in 10..40 {
            pool.push(Class::Minion, &Sender::Connection(task), entry(task));
            if task >= 13 {
                pool.add_worker(0);
                served.push(pool.pop(now, Headroom::All).unwrap().1);
            }
        }
        assert!(
            RETURNS.iter().all(|task| served.contains(task)),
            "{served:?}"
        );
    }
}
