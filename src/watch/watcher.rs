//! The inotify beacon's handle in the minion's loop. It supervises the worker.
//!
//! The worker makes all file system calls, so a slow disk or a hung mount blocks the loop for at
//! most [`TICK_TIMEOUT`].

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::queue::backlog::{ByteBudget, Report};
use super::queue::outbox::Outbox;
use super::text::quote;
use super::worker::{Command, Config, TickKind, TickReply, WorkerHandle};
use crate::journal::Mirror;
use crate::sys::fork::lock;

/// How long the minion's loop waits for the worker to finish a tick.
const TICK_TIMEOUT: Duration = Duration::from_secs(1);
/// The same during the first scans of `catch_up`, which look at every file.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(50);
/// A worker that takes longer than this for one tick counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Watcher {
    /// `None` after [`Self::close`] or [`Self::finish_stop`].
    worker: Option<WorkerHandle>,
    config: Config,
    /// When the tick was sent that [`Self::tick`] has yet to wait for.
    tick_begun_at: Option<Instant>,
    /// When the tick was sent that the worker did not finish in time.
    busy_since: Option<Instant>,
    /// The config has changed since `busy_since`, so the worker has not seen it.
    has_pending_config: bool,
    /// The worker is stuck, or it has died and no new thread could be started.
    is_stalled: bool,
    restarts: usize,
    last_reply: TickReply,
    outbox: Arc<Mutex<Outbox>>,
}

impl Watcher {
    pub fn start() -> io::Result<Self> {
        let outbox = Arc::default();
        Ok(Self {
            worker: Some(WorkerHandle::spawn(Arc::clone(&outbox), None)?),
            config: Config::default(),
            tick_begun_at: None,
            busy_since: None,
            has_pending_config: false,
            is_stalled: false,
            restarts: 0,
            last_reply: TickReply::default(),
            outbox,
        })
    }

    /// Copies each event that enters the backlog from now on to the journal.
    pub fn set_mirror(&self, mirror: Mirror) {
        lock(&self.outbox).backlog.set_mirror(mirror);
    }

    /// Takes effect with the next tick.
    pub fn configure(&mut self, config: Config) {
        self.has_pending_config |= self.busy_since.is_some() && config != self.config;
        self.last_reply.is_catching_up |= config.catches_up() && config.rules != self.config.rules;
        self.config = config.clone();
        if let Some(worker) = &self.worker {
            worker.send(Command::Configure(config));
        }
    }

    /// Starts the work of [`Self::tick`] and returns at once, so that many beacons can do theirs
    /// side by side.
    pub fn begin_tick(&mut self, kind: TickKind) {
        self.supervise();
        // While the worker is busy with an earlier tick, do not wait again or queue more ticks.
        if let (Some(worker), None, None) = (&self.worker, self.busy_since, self.tick_begun_at) {
            self.tick_begun_at = Some(Instant::now());
            worker.send(Command::Tick(kind));
        }
    }

    /// Lets the worker catch up with every change so far. Returns the warnings to log.
    pub fn tick(&mut self, kind: TickKind) -> Vec<String> {
        self.begin_tick(kind);
        if let (Some(worker), Some(begun_at)) = (&self.worker, self.tick_begun_at.take()) {
            let timeout = if self.last_reply.is_catching_up {
                CATCH_UP_TIMEOUT
            } else {
                TICK_TIMEOUT
            };
            match worker.wait_for_reply(timeout.saturating_sub(begun_at.elapsed())) {
                Ok(reply) => self.last_reply = reply,
                Err(_) => self.busy_since = Some(begun_at),
            }
        }
        let mut outbox = lock(&self.outbox);
        if kind == TickKind::Due {
            outbox.backlog.mark_due();
        }
        std::mem::take(&mut outbox.warnings)
    }

    /// Checks on a worker that did not finish its last tick in time: it has recovered, died or
    /// stalled.
    fn supervise(&mut self) {
        let (Some(worker), Some(busy_since)) = (&self.worker, self.busy_since) else {
            return;
        };
        match worker.wait_for_reply(Duration::ZERO) {
            Ok(reply) => {
                self.last_reply = reply;
                (self.busy_since, self.has_pending_config) = (None, false);
                if std::mem::take(&mut self.is_stalled) {
                    let seconds = busy_since.elapsed().as_secs();
                    self.warn(format!("works again, after a stall of {seconds} seconds"));
                }
            }
            Err(RecvTimeoutError::Disconnected) => {
                if let Some(panic) = worker.take_panic() {
                    self.warn(format!("has lost its thread to {panic}"));
                }
                self.restart();
            }
            Err(RecvTimeoutError::Timeout) if busy_since.elapsed() < STALL_TIMEOUT => {}
            // With the same config, a new thread would only get stuck in the same place.
            Err(RecvTimeoutError::Timeout) if self.has_pending_config => self.restart(),
            Err(RecvTimeoutError::Timeout) => self.report_stall(),
        }
    }

    fn report_stall(&mut self) {
        if std::mem::replace(&mut self.is_stalled, true) {
            return;
        }
        let path = lock(&self.outbox).last_access.clone();
        let location = path.map_or(String::new(), |path| format!(", last at {}", quote(&*path)));
        self.warn(format!(
            "is stalled and reports no changes: its thread has made no progress for {} seconds\
             {location}. Look for a mount that hangs",
            STALL_TIMEOUT.as_secs()
        ));
    }

    /// Replaces the worker. The backlog is kept, and an overflow event is appended to it.
    fn restart(&mut self) {
        let warning = "has started over with a new thread, and may have missed changes".to_owned();
        // The new worker gets a new outbox, because a stuck thread may wake up and write to the old
        // one.
        let outbox = Arc::default();
        match WorkerHandle::spawn(Arc::clone(&outbox), Some(warning)) {
            Ok(worker) => {
                *lock(&outbox) = std::mem::take(&mut *lock(&self.outbox));
                worker.send(Command::Configure(self.config.clone()));
                (self.worker, self.outbox) = (Some(worker), outbox);
                (self.busy_since, self.has_pending_config) = (None, false);
                self.is_stalled = false;
                self.restarts += 1;
            }
            Err(error) => {
                self.is_stalled = true;
                let warning = format!("cannot start a new thread and keeps trying: {error}");
                lock(&self.outbox).warn_once(warning);
            }
        }
    }

    fn warn(&self, warning: String) {
        lock(&self.outbox).warnings.push(warning);
    }

    /// Removes the oldest due events that fit `budget`, and returns them with their cost. Returns
    /// none during a state run.
    pub fn take(&self, budget: ByteBudget) -> (Vec<Report>, usize) {
        if self.last_reply.is_in_state_run {
            return (Vec::new(), 0);
        }
        lock(&self.outbox).take(budget)
    }

    /// The counters that `hotpath.status` shows, under their keys there.
    pub fn stats(&self) -> [(&'static str, usize); 7] {
        let outbox = lock(&self.outbox);
        [
            ("watches", outbox.watches),
            ("backlog", outbox.backlog.waiting()),
            ("deferred", outbox.backlog.deferred()),
            ("overflows", outbox.overflows),
            ("limit_hits", outbox.limit_hits),
            ("stalled", self.is_stalled.into()),
            ("restarts", self.restarts),
        ]
    }

    /// A few of the paths that could not be watched at the last tick, each with its error.
    pub fn obstacles(&self) -> BTreeMap<String, String> {
        lock(&self.outbox).obstacles.clone()
    }

    /// Tells the worker that the minion is stopping, and returns at once.
    pub fn begin_stop(&mut self) {
        if let Some(worker) = &self.worker {
            worker.send(Command::Stop);
        }
    }

    /// Waits until the worker has put every change so far into the backlog, but not past `deadline`
    /// and not if it is stalled. Returns the warnings to log.
    pub fn finish_stop(&mut self, deadline: Instant) -> Vec<String> {
        self.end_worker(Command::Stop, deadline);
        std::mem::take(&mut lock(&self.outbox).warnings)
    }

    /// Drops the watches of a beacon that has left the config.
    pub fn close(&mut self, keeps_inventory: bool) {
        let command = Command::Close { keeps_inventory };
        self.end_worker(command, Instant::now() + TICK_TIMEOUT);
    }

    fn end_worker(&mut self, command: Command, deadline: Instant) {
        if let Some(worker) = self.worker.take() {
            if self.is_stalled {
                // By the time that it resumes, the inventory may be another worker's.
                return;
            }
            worker.send(command);
            worker.wait_for_end(deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;
    use crate::watch::{Options, Rule};

    struct Fixture {
        folder: TempDir,
        watcher: Watcher,
        changes: Vec<String>,
        warnings: Vec<String>,
    }

    impl Fixture {
        fn new() -> Self {
            let mut fixture = Self {
                folder: tempfile::tempdir().unwrap(),
                watcher: Watcher::start().unwrap(),
                changes: Vec::new(),
                warnings: Vec::new(),
            };
            let options = Options {
                path: fixture.folder.path().into(),
                ..Options::default()
            };
            fixture.watcher.configure(Config {
                rules: vec![Rule::new(&options).unwrap()],
                job_folder: None,
                backlog: 100,
                inventory: None,
            });
            fixture.tick_until(|fixture| fixture.watcher.busy_since.is_none());
            fixture
        }

        fn run_on_worker(&self, function: fn()) {
            let worker = self.watcher.worker.as_ref().unwrap();
            worker.send(Command::Run(function));
        }

        fn tick_until(&mut self, is_done: impl Fn(&Self) -> bool) {
            for _ in 0..6000 {
                self.warnings.extend(self.watcher.tick(TickKind::Due));
                let reports = self.watcher.take(ByteBudget::ALL).0.into_iter();
                self.changes.extend(reports.map(|report| report.change));
                if is_done(self) {
                    return;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            panic!("{:?} {:?}", self.changes, self.warnings);
        }

        fn assert_restarts(&mut self) {
            self.tick_until(|fixture| {
                !fixture.changes.is_empty() && fixture.watcher.busy_since.is_none()
            });
            fs::write(self.folder.path().join("f"), "").unwrap();
            self.tick_until(|fixture| fixture.changes.len() > 1);
            assert_eq!(self.changes, ["IN_Q_OVERFLOW", "IN_CREATE"]);
            assert_eq!((self.watcher.restarts, self.watcher.is_stalled), (1, false));
        }
    }

    #[test]
    fn a_dead_thread_is_logged_and_replaced_with_an_overflow() {
        let mut fixture = Fixture::new();
        fixture.run_on_worker(|| panic!("a test's panic"));
        fixture.assert_restarts();
        assert!(fixture.warnings[0].ends_with("a test's panic"));
    }

    #[test]
    fn a_stalled_thread_is_logged_once_and_replaced_for_a_new_config() {
        static BLOCKER: Mutex<()> = Mutex::new(());
        let mut fixture = Fixture::new();
        let _held = lock(&BLOCKER);
        fixture.run_on_worker(|| drop(lock(&BLOCKER)));
        fixture.tick_until(|fixture| fixture.watcher.busy_since.is_some());
        fixture.watcher.busy_since = Instant::now().checked_sub(STALL_TIMEOUT);
        for _ in 0..3 {
            fixture.tick_until(|fixture| fixture.watcher.is_stalled);
        }
        assert_eq!(fixture.warnings.len(), 1);
        assert!(fixture.warnings[0].starts_with("is stalled"));

        fixture.watcher.configure(Config {
            backlog: 200,
            ..fixture.watcher.config.clone()
        });
        fixture.assert_restarts();
    }
}
