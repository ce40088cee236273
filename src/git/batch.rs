//! Several updates at once, each in a thread, under a stall limit.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::link::{Ending, Link};
use super::pace::Pace;
use super::update::{self, Outcome, Report};
use super::{Error, Occasion, Remote};
use crate::sys::owner::Owner;
use crate::sys::{self, fork};

const TICK: Duration = Duration::from_millis(50);

/// How long to wait for a thread that was told to end. Nothing can wake it from a name lookup or a
/// dead network filesystem, so after this it is left to end when it can.
const GRACE: Duration = Duration::from_secs(1);

/// How often, at most, an update tells those who wait for it that it makes progress.
const PULSE: Duration = Duration::from_secs(1);

struct Running {
    remote: Arc<Remote>,
    thread: JoinHandle<()>,
    link: Arc<Link>,
    pace: Pace,
    pulsed: Option<Instant>,
    told_to_end: Option<Instant>,
}

impl Running {
    /// Ends the update if it takes too long. Returns why, once its thread is to be left behind.
    fn watch(&mut self, now: Instant) -> Option<Error> {
        if let Some(told) = self.told_to_end {
            return self.link.check().err().filter(|_| now > told + GRACE);
        }
        self.pace.limit = self.link.shorter_stall_limit().unwrap_or(self.pace.limit);
        if self.pace.is_stalled(now, self.link.progress()) {
            self.link.end(Ending::Stalled(self.pace.limit));
        } else if self.link.is_late(now) {
            self.link.end(Ending::Impatient);
        } else {
            self.pulse();
            return None;
        }
        self.told_to_end = Some(now);
        None
    }

    /// The first second does not count, since even a fetch that hangs gets as far as connecting.
    fn pulse(&mut self) {
        let (last, progress) = (self.pulsed.or(self.link.turn()), self.pace.last_progress());
        if last.is_some_and(|last| progress > last + PULSE) {
            self.pulsed = Some(progress);
            self.remote.store.record_progress();
        }
    }
}

/// Nothing starts or times out unless someone calls [`Batch::advance`]. Dropping it cancels it.
pub struct Batch {
    waiting: VecDeque<(usize, (Arc<Remote>, Occasion))>,
    running: BTreeMap<usize, Running>,
    most_at_once: usize,
    sender: Sender<(usize, Report)>,
    reports: Receiver<(usize, Report)>,
}

impl Batch {
    pub fn new(updates: Vec<(Arc<Remote>, Occasion)>, most_at_once: usize) -> Self {
        let (sender, reports) = channel();
        Self {
            waiting: updates.into_iter().enumerate().collect(),
            running: BTreeMap::new(),
            most_at_once: most_at_once.max(1),
            sender,
            reports,
        }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Waits a moment. Returns the updates that ended, each with its place in the batch.
    pub fn advance(&mut self) -> Vec<(usize, Report)> {
        let mut ended = Vec::new();
        while self.running.len() < self.most_at_once
            && let Some((index, (remote, occasion))) = self.waiting.pop_front()
        {
            if let Err(error) = self.start(index, Arc::clone(&remote), occasion) {
                ended.push((index, failed(&remote, &Link::default(), &error.into())));
            }
        }
        if !self.running.is_empty() {
            ended.extend(self.collect());
        }

        let now = Instant::now();
        self.running.retain(|&index, it| {
            let error = it.watch(now);
            ended.extend(
                error
                    .iter()
                    .map(|error| (index, failed(&it.remote, &it.link, error))),
            );
            error.is_none()
        });
        ended
    }

    fn start(&mut self, index: usize, remote: Arc<Remote>, why: Occasion) -> io::Result<()> {
        let limit = why.stall_limit(&remote);
        let link = Arc::new(Link::default());
        let (watched, sender) = (Arc::clone(&link), self.sender.clone());
        let updated = Arc::clone(&remote);
        let work = move || {
            fork::guard_library_locks();
            let report = catch_unwind(AssertUnwindSafe(|| update::run(&updated, &why, &watched)));
            let bug = |_| {
                failed(
                    &updated,
                    &watched,
                    &Error::refused("a bug in saltext-hotpath"),
                )
            };
            let _ = sender.send((index, report.unwrap_or_else(bug)));
        };
        // The new thread goes on writing as the owner, who need not be the same for every remote.
        let thread =
            Owner::of(remote.folder()).run(|| sys::thread::spawn("hotpath-git", work))??;
        let pace = Pace::new(limit, Instant::now());
        self.running.insert(
            index,
            Running {
                remote,
                thread,
                link,
                pace,
                pulsed: None,
                told_to_end: None,
            },
        );
        Ok(())
    }

    fn collect(&mut self) -> Vec<(usize, Report)> {
        let first = self.reports.recv_timeout(TICK).ok();
        let reports = first.into_iter().chain(self.reports.try_iter());
        // The process may exit next, which frees OpenSSL under a thread that is still ending.
        let mut join = |index| self.running.remove(&index).map(|it| it.thread.join());
        reports.filter(|report| join(report.0).is_some()).collect()
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        for running in self.running.values() {
            running.link.end(Ending::Cancelled);
        }
        let start = Instant::now();
        while !self.running.is_empty() && start.elapsed() < GRACE {
            self.collect();
        }
    }
}

/// For an update that cannot report on itself.
fn failed(remote: &Remote, link: &Link, error: &Error) -> Report {
    let change = Owner::of(remote.folder()).run(|| remote.record(link.age(), Some(error)));
    Report {
        outcome: Outcome::Failed(error.to_string()),
        notices: Vec::new(),
        change: change.ok().flatten(),
        dead_holder: None,
    }
}
