//! The handle that the minion's loop holds. It supervises the worker thread.
//!
//! All file system calls are the thread's, so a slow disk or a hung mount holds up the loop for
//! [`PATIENCE`] at most.

use std::io;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::backlog::{Budget, Report};
use super::outbox::Outbox;
use super::text::quote;
use super::worker::{Config, Order, Turn, WorkerHandle};
use crate::sys::fork::lock;

const PATIENCE: Duration = Duration::from_secs(1);
/// A thread that takes longer than this over one tick counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Watcher {
    /// None once it has been closed.
    worker: Option<WorkerHandle>,
    config: Config,
    /// When the tick was ordered that the thread has not answered yet.
    busy_since: Option<Instant>,
    /// The config has changed since then.
    has_unread_config: bool,
    /// The thread is stuck, or it is dead and no other could be started.
    is_stalled: bool,
    restarts: usize,
    is_in_state_run: bool,
    outbox: Arc<Mutex<Outbox>>,
}

impl Watcher {
    pub fn start() -> io::Result<Self> {
        let outbox = Arc::default();
        Ok(Self {
            worker: Some(WorkerHandle::spawn(Arc::clone(&outbox), None)?),
            config: Config::default(),
            busy_since: None,
            has_unread_config: false,
            is_stalled: false,
            restarts: 0,
            is_in_state_run: false,
            outbox,
        })
    }

    /// Takes effect with the next tick.
    pub fn configure(&mut self, config: Config) {
        self.has_unread_config |= self.busy_since.is_some() && config != self.config;
        self.config = config.clone();
        if let Some(worker) = &self.worker {
            worker.send(Order::Configure(config));
        }
    }

    /// Catches up with every change so far, and returns what the log should be told.
    pub fn tick(&mut self, turn: Turn) -> Vec<String> {
        self.supervise();
        // A thread that is stuck is neither waited for again nor left a pile of orders.
        if let (Some(worker), None) = (&self.worker, self.busy_since) {
            let ordered_at = Instant::now();
            worker.send(Order::Tick(turn));
            match worker.answer(PATIENCE) {
                Ok(is_in_state_run) => self.is_in_state_run = is_in_state_run,
                Err(_) => self.busy_since = Some(ordered_at),
            }
        }
        let mut outbox = lock(&self.outbox);
        if turn == Turn::Due {
            outbox.backlog.fall_due();
        }
        std::mem::take(&mut outbox.warnings)
    }

    /// Finds out what has become of a thread that did not answer the last tick in time.
    fn supervise(&mut self) {
        let (Some(worker), Some(busy_since)) = (&mut self.worker, self.busy_since) else {
            return;
        };
        match worker.answer(Duration::ZERO) {
            Ok(_) => {
                (self.busy_since, self.has_unread_config) = (None, false);
                if std::mem::take(&mut self.is_stalled) {
                    let seconds = busy_since.elapsed().as_secs();
                    self.warn(format!("works again, after a stall of {seconds} seconds"));
                }
            }
            Err(RecvTimeoutError::Disconnected) => {
                if let Some(panic) = worker.take_panic() {
                    self.warn(format!(
                        "has lost its thread to a bug in saltext-hotpath: {panic}"
                    ));
                }
                self.restart();
            }
            Err(RecvTimeoutError::Timeout) if busy_since.elapsed() < STALL_TIMEOUT => {}
            // With the same config, a new thread would only get stuck in the same place.
            Err(RecvTimeoutError::Timeout) if self.has_unread_config => self.restart(),
            Err(RecvTimeoutError::Timeout) => self.report_stall(),
        }
    }

    fn report_stall(&mut self) {
        if std::mem::replace(&mut self.is_stalled, true) {
            return;
        }
        let path = lock(&self.outbox).last_access.clone();
        let place = path.map_or(String::new(), |it| format!(", last at {}", quote(&*it)));
        self.warn(format!(
            "is stalled and reports no changes: its thread has made no progress for {} seconds\
             {place}. Look for a mount that hangs",
            STALL_TIMEOUT.as_secs()
        ));
    }

    /// Replaces the thread. The backlog is kept, and an overflow event follows it.
    fn restart(&mut self) {
        let warning = "has started over with a new thread, and may have missed changes".to_owned();
        // A stuck thread may wake up later, and must then not reach the backlog.
        let outbox = Arc::default();
        match WorkerHandle::spawn(Arc::clone(&outbox), Some(warning)) {
            Ok(worker) => {
                *lock(&outbox) = std::mem::take(&mut *lock(&self.outbox));
                worker.send(Order::Configure(self.config.clone()));
                (self.worker, self.outbox) = (Some(worker), outbox);
                (self.busy_since, self.has_unread_config) = (None, false);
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

    /// The oldest due events that fit `budget`, and their cost. A state run holds them back.
    pub fn take(&self, budget: Budget) -> (Vec<Report>, usize) {
        if self.is_in_state_run {
            return (Vec::new(), 0);
        }
        lock(&self.outbox).take(budget)
    }

    /// What `hotpath.status` shows.
    pub fn figures(&self) -> [(&'static str, usize); 7] {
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

    /// Ends the thread. Unless it is stalled, waits until the inotify instance has been given back.
    pub fn close(&mut self) {
        if let Some(mut worker) = self.worker.take().filter(|_| !self.is_stalled) {
            worker.stop();
            while worker.answer(PATIENCE).is_ok() {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;
    use crate::watch::{Options, Rule};

    struct Rig {
        folder: TempDir,
        watcher: Watcher,
        changes: Vec<String>,
        warnings: Vec<String>,
    }

    impl Rig {
        fn new() -> Self {
            let mut rig = Self {
                folder: tempfile::tempdir().unwrap(),
                watcher: Watcher::start().unwrap(),
                changes: Vec::new(),
                warnings: Vec::new(),
            };
            let options = Options {
                path: rig.folder.path().into(),
                ..Options::default()
            };
            rig.watcher.configure(Config {
                rules: vec![Rule::new(&options).unwrap()],
                job_folder: None,
                backlog: 100,
            });
            rig.tick_until(|rig| rig.watcher.busy_since.is_none());
            rig
        }

        fn on_the_thread(&self, function: fn()) {
            let worker = self.watcher.worker.as_ref().unwrap();
            worker.send(Order::Run(function));
        }

        fn tick_until(&mut self, is_done: impl Fn(&Self) -> bool) {
            for _ in 0..6000 {
                self.warnings.extend(self.watcher.tick(Turn::Due));
                let reports = self.watcher.take(Budget::ALL).0.into_iter();
                self.changes.extend(reports.map(|it| it.change));
                if is_done(self) {
                    return;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            panic!("{:?} {:?}", self.changes, self.warnings);
        }

        fn assert_starts_over(&mut self) {
            self.tick_until(|rig| !rig.changes.is_empty() && rig.watcher.busy_since.is_none());
            fs::write(self.folder.path().join("f"), "").unwrap();
            self.tick_until(|rig| rig.changes.len() > 1);
            assert_eq!(self.changes, ["IN_Q_OVERFLOW", "IN_CREATE"]);
            assert_eq!((self.watcher.restarts, self.watcher.is_stalled), (1, false));
        }
    }

    #[test]
    fn a_dead_thread_is_logged_and_replaced_with_an_overflow() {
        let mut rig = Rig::new();
        rig.on_the_thread(|| panic!("a test's panic"));
        rig.assert_starts_over();
        assert!(rig.warnings[0].ends_with("a test's panic"));
    }

    #[test]
    fn a_stalled_thread_is_logged_once_and_replaced_for_a_new_config() {
        static GATE: Mutex<()> = Mutex::new(());
        let mut rig = Rig::new();
        let _closed = lock(&GATE);
        rig.on_the_thread(|| drop(lock(&GATE)));
        rig.tick_until(|rig| rig.watcher.busy_since.is_some());
        rig.watcher.busy_since = Instant::now().checked_sub(STALL_TIMEOUT);
        for _ in 0..3 {
            rig.tick_until(|rig| rig.watcher.is_stalled);
        }
        assert_eq!(rig.warnings.len(), 1);
        assert!(rig.warnings[0].starts_with("is stalled"));

        rig.watcher.configure(Config {
            backlog: 200,
            ..rig.watcher.config.clone()
        });
        rig.assert_starts_over();
    }
}
