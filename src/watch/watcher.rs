//! The thread that runs an [`Engine`], and the handle that the minion's loop holds.
//!
//! All file system calls are the thread's, so a slow disk or a hung mount holds up the loop for
//! [`PATIENCE`] at most.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::backlog::{Budget, Report};
use super::engine::Engine;
use super::outbox::Outbox;
use super::rule::Rule;
use crate::background;
use crate::fork::{PrivateFd, lock};

const PATIENCE: Duration = Duration::from_secs(1);
/// A tree of this many directories is watched by the end of the first tick.
const VISITS_IN_A_TICK: usize = 1024;
/// Lets a flood gather, so that one wake-up serves many events. The kernel's queue lasts longer.
const NAP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 2_000_000,
};

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub rules: Vec<Rule>,
    /// Salt's folder of running jobs, if the changes made during state runs are to be dropped.
    pub job_folder: Option<PathBuf>,
    /// The most events that wait for Salt.
    pub backlog: usize,
}

/// What Salt has done with the beacon in a tick of its loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Nothing: its interval has not passed.
    Waiting,
    /// It asked for events.
    Due,
    /// It would have, but for a state run.
    StateRun,
}

#[derive(Debug)]
enum Order {
    Configure(Config),
    Tick(Turn),
}

#[derive(Debug)]
pub struct Watcher {
    /// None once the thread has been told to end.
    orders: Option<Sender<Order>>,
    bell: Arc<PrivateFd<OwnedFd>>,
    /// For each tick, whether a state run is going on.
    answers: Receiver<bool>,
    unanswered: usize,
    is_in_state_run: bool,
    outbox: Arc<Mutex<Outbox>>,
}

impl Watcher {
    pub fn start() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let bell = Arc::new(PrivateFd::open(|| Ok(eventfd(0, flags)?))?);
        let outbox = Arc::new(Mutex::new(Outbox::new(0)));
        let (orders, to_obey) = mpsc::channel();
        let (to_answer, answers) = mpsc::channel();
        let worker = Worker {
            engine: None,
            has_crashed: false,
            config: Config::default(),
            bell: Arc::clone(&bell),
            outbox: Arc::clone(&outbox),
            orders: to_obey,
            answers: to_answer,
        };
        background::spawn("hotpath-watch", || worker.run())?;
        Ok(Self {
            orders: Some(orders),
            bell,
            answers,
            unanswered: 0,
            is_in_state_run: false,
            outbox,
        })
    }

    /// Takes effect with the next tick.
    pub fn configure(&self, config: Config) {
        self.send(Order::Configure(config));
    }

    /// Catches up with every change so far, and returns what the log should be told.
    pub fn tick(&mut self, turn: Turn) -> Vec<String> {
        self.unanswered -= self.answers.try_iter().count();
        // A thread that is stuck is neither waited for again nor left a pile of orders.
        if self.unanswered == 0 {
            self.send(Order::Tick(turn));
            match self.answers.recv_timeout(PATIENCE) {
                Ok(is_in_state_run) => self.is_in_state_run = is_in_state_run,
                Err(_) => self.unanswered = 1,
            }
        }
        let mut outbox = lock(&self.outbox);
        if turn == Turn::Due {
            outbox.backlog.fall_due();
        }
        std::mem::take(&mut outbox.warnings)
    }

    /// The oldest due events that fit `budget`, and their cost. A state run holds them back.
    pub fn take(&self, budget: Budget) -> (Vec<Report>, usize) {
        if self.is_in_state_run {
            return (Vec::new(), 0);
        }
        lock(&self.outbox).backlog.take(budget)
    }

    /// What `hotpath.status` shows.
    pub fn figures(&self) -> [(&'static str, usize); 4] {
        let outbox = lock(&self.outbox);
        [
            ("watches", outbox.watches),
            ("backlog", outbox.backlog.waiting()),
            ("overflows", outbox.overflows),
            ("limit_hits", outbox.limit_hits),
        ]
    }

    /// Ends the thread, and waits until the inotify instance has been given back.
    pub fn close(&mut self) {
        self.orders = None;
        self.ring();
        while self.answers.recv_timeout(PATIENCE) != Err(RecvTimeoutError::Disconnected)
            && self.unanswered > 0
        {
            self.unanswered -= 1;
        }
    }

    fn send(&self, order: Order) {
        if let Some(orders) = &self.orders {
            orders.send(order).expect("the thread outlives its orders");
            self.ring();
        }
    }

    fn ring(&self) {
        // It can only fail by being rung already.
        let _ = rustix::io::write(&**self.bell, &1_u64.to_ne_bytes());
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.orders = None;
        self.ring();
    }
}

struct Worker {
    /// None while the kernel has no instance to give.
    engine: Option<Engine>,
    has_crashed: bool,
    config: Config,
    bell: Arc<PrivateFd<OwnedFd>>,
    outbox: Arc<Mutex<Outbox>>,
    orders: Receiver<Order>,
    /// Dropped last, which tells that all else has been.
    answers: Sender<bool>,
}

impl Worker {
    fn run(mut self) {
        loop {
            match self.orders.try_recv() {
                Ok(Order::Configure(config)) => self.configure(config),
                Ok(Order::Tick(turn)) => self.tick(turn),
                Err(TryRecvError::Empty) => self.work_or_wait(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn configure(&mut self, config: Config) {
        lock(&self.outbox).backlog.set_bound(config.backlog);
        self.config = config;
        self.drive(|engine, config| engine.configure(&config.rules, config.job_folder.as_deref()));
    }

    fn tick(&mut self, turn: Turn) {
        if self.engine.is_none() {
            self.start_engine();
        }
        self.drive(|engine, _| {
            engine.retry();
            engine.look_around();
            engine.advance(VISITS_IN_A_TICK);
            if turn != Turn::Waiting {
                engine.tell_of_state_run(turn == Turn::StateRun);
            }
            if turn == Turn::Due {
                engine.rearm();
            }
        });
        lock(&self.outbox).watches = self.engine.as_ref().map_or(0, Engine::watches);
        let is_in_state_run = self.engine.as_ref().is_some_and(Engine::is_in_state_run);
        // If nobody listens, the next order is to end.
        let _ = self.answers.send(is_in_state_run);
    }

    fn start_engine(&mut self) {
        match Engine::new(Arc::clone(&self.outbox)) {
            Ok(engine) => self.engine = Some(engine),
            Err(error) => return lock(&self.outbox).cannot_start(&error),
        }
        let has_crashed = std::mem::take(&mut self.has_crashed);
        self.drive(|engine, config| {
            engine.configure(&config.rules, config.job_folder.as_deref());
            if has_crashed {
                engine.announce_overflow("it started over after a bug in saltext-hotpath");
            }
        });
    }

    fn work_or_wait(&mut self) {
        if self.engine.as_ref().is_some_and(Engine::has_visits_to_make) {
            return self.drive(|engine, _| engine.advance(1));
        }
        let bell = PollFd::from_borrowed_fd(self.bell.as_fd(), PollFlags::IN);
        let mut sources = vec![bell];
        sources.extend((self.engine.as_ref()).map(|engine| PollFd::new(engine, PollFlags::IN)));
        // After an error, as after any wake-up, we look at both and come back.
        let _ = poll(&mut sources, None);
        let _ = poll(&mut sources[..1], Some(&NAP));
        let _ = rustix::io::read(&**self.bell, &mut [0; 8]);
        self.drive(|engine, _| engine.advance(0));
    }

    /// A panic costs the engine, and the next tick starts another.
    fn drive(&mut self, work: impl FnOnce(&mut Engine, &Config)) {
        if let Some(engine) = &mut self.engine
            && catch_unwind(AssertUnwindSafe(|| work(engine, &self.config))).is_err()
        {
            self.engine = None;
            self.has_crashed = true;
        }
    }
}
