//! Runs updates in parallel, one thread each, and supervises them as a watchdog.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::outcome::{FetchReport, Outcome};
use super::stall::StallDetector;
use super::update::FetchJob;
use crate::git::Error;
use crate::git::cache::verification::Refusals;
use crate::git::net::{AbortReason, FetchControl};
use crate::sys::owner::Owner;
use crate::sys::{self, fork};

/// The longest that [`FetchPool::advance`] waits for an update to end.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How long to wait for the thread of an aborted update. Nothing can wake a thread from a DNS
/// lookup or a dead network filesystem, so after this time it is abandoned.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

/// The least time between two writes of the progress marker, which waiting processes read.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

struct Running {
    job: Arc<FetchJob>,
    thread: JoinHandle<()>,
    control: Arc<FetchControl>,
    stall: StallDetector,
    last_heartbeat: Option<Instant>,
    aborted_at: Option<Instant>,
}

impl Running {
    /// Aborts the update if it takes too long. Returns its error once its thread must be abandoned.
    fn supervise(&mut self, now: Instant) -> Option<Error> {
        if let Some(aborted_at) = self.aborted_at {
            let is_stuck = now > aborted_at + ABORT_TIMEOUT;
            return self.control.check().err().filter(|_| is_stuck);
        }
        if let Some(limit) = self.control.shorter_stall_limit() {
            self.stall.limit = limit;
        }
        if self.stall.is_stalled(now, self.control.progress()) {
            self.control.abort(AbortReason::Stalled(self.stall.limit));
        } else if self.control.is_past_deadline(now) {
            self.control.abort(AbortReason::ReaderTimeout);
        } else {
            self.heartbeat();
            return None;
        }
        self.aborted_at = Some(now);
        None
    }

    /// Writes the progress marker, if the update holds the lock and has made progress.
    ///
    /// The first second does not count, because even a fetch that hangs gets as far as connecting.
    fn heartbeat(&mut self) {
        let last = self.last_heartbeat.or(self.control.locked_at());
        let progress = self.stall.last_progress();
        if last.is_some_and(|last| progress > last + HEARTBEAT_INTERVAL) {
            self.last_heartbeat = Some(progress);
            self.job.cache.record_progress();
        }
    }
}

/// A list of updates to run. Each is known by its index in that list.
///
/// Updates start and time out only in [`FetchPool::advance`]. Dropping the pool cancels them.
pub struct FetchPool {
    waiting: VecDeque<(usize, Arc<FetchJob>)>,
    running: BTreeMap<usize, Running>,
    max_parallel: usize,
    sender: Sender<(usize, FetchReport)>,
    reports: Receiver<(usize, FetchReport)>,
}

impl FetchPool {
    pub fn new(jobs: impl IntoIterator<Item = FetchJob>, max_parallel: usize) -> Self {
        let (sender, reports) = channel();
        Self {
            waiting: jobs.into_iter().map(Arc::new).enumerate().collect(),
            running: BTreeMap::new(),
            max_parallel: max_parallel.max(1),
            sender,
            reports,
        }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Starts and supervises updates, and waits briefly. Returns those that ended, by index.
    pub fn advance(&mut self) -> Vec<(usize, FetchReport)> {
        let mut ended = Vec::new();
        while self.running.len() < self.max_parallel
            && let Some((index, job)) = self.waiting.pop_front()
        {
            if let Err(error) = self.start(index, &job) {
                ended.push((index, report_failure(&job, Duration::ZERO, &error.into())));
            }
        }
        if !self.running.is_empty() {
            ended.extend(self.collect());
        }

        let now = Instant::now();
        self.running.retain(|&index, running| {
            let Some(error) = running.supervise(now) else {
                return true;
            };
            let duration = running.control.time_locked();
            ended.push((index, report_failure(&running.job, duration, &error)));
            false
        });
        ended
    }

    fn start(&mut self, index: usize, job: &Arc<FetchJob>) -> io::Result<()> {
        let control = Arc::new(FetchControl::default());
        let work = {
            let (job, control, sender) = (job.clone(), control.clone(), self.sender.clone());
            move || {
                fork::guard_library_locks();
                let report = catch_unwind(AssertUnwindSafe(|| job.run(&control)));
                let report = report.unwrap_or_else(|_| {
                    let error = Error::refused("a bug in saltext-hotpath");
                    report_failure(&job, control.time_locked(), &error)
                });
                let _ = sender.send((index, report));
            }
        };
        // The new thread inherits the owner's identity, which may differ from remote to remote.
        let owner = Owner::of(job.cache.folder());
        let thread = owner.run(|| sys::thread::spawn("hotpath-git", work))??;
        let running = Running {
            job: Arc::clone(job),
            thread,
            control,
            stall: StallDetector::new(job.policy().stall_limit(), Instant::now()),
            last_heartbeat: None,
            aborted_at: None,
        };
        self.running.insert(index, running);
        Ok(())
    }

    /// Waits briefly for reports. Those of abandoned threads are dropped.
    fn collect(&mut self) -> Vec<(usize, FetchReport)> {
        let first = self.reports.recv_timeout(POLL_INTERVAL).ok();
        let reports = first.into_iter().chain(self.reports.try_iter());
        // Each thread is joined, because the process may exit next, and that would free OpenSSL's
        // state under a thread that is still ending.
        let mut join = |index| Some(self.running.remove(&index)?.thread.join());
        reports
            .filter(|(index, _)| join(*index).is_some())
            .collect()
    }
}

impl Drop for FetchPool {
    fn drop(&mut self) {
        for running in self.running.values() {
            running.control.abort(AbortReason::Cancelled);
        }
        let start = Instant::now();
        while !self.running.is_empty() && start.elapsed() < ABORT_TIMEOUT {
            self.collect();
        }
    }
}

/// Records and reports the failure of an update whose thread did not start, panicked or is stuck.
fn report_failure(job: &FetchJob, duration: Duration, error: &Error) -> FetchReport {
    let change = Owner::of(job.cache.folder()).run(|| job.record_result(duration, Some(error)));
    FetchReport {
        outcome: Outcome::Failed(error.to_string()),
        notices: Vec::new(),
        health_change: change.ok().flatten(),
        dead_holder: None,
        refusals: Refusals::default(),
    }
}
