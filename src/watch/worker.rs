//! The thread that runs an [`Engine`]. A panic ends it, and the `Watcher` starts another.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::engine::Engine;
use super::outbox::Outbox;
use super::rule::Rule;
use crate::sys;
use crate::sys::fork::{PrivateFd, lock};

/// A tree of this many directories is watched by the end of the first tick.
const VISITS_IN_A_TICK: usize = 1024;
/// Lets a flood gather, so that one wake-up serves many events. The kernel's queue lasts longer.
const NAP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 2_000_000,
};

#[derive(Clone, Debug, Default, PartialEq)]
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
pub enum Order {
    Configure(Config),
    Tick(Turn),
    #[cfg(test)]
    Run(fn()),
}

/// The minion's end of a worker. Once it is dropped, the thread ends as soon as it can.
#[derive(Debug)]
pub struct WorkerHandle {
    /// None once the thread has been told to end.
    orders: Option<Sender<Order>>,
    bell: Arc<PrivateFd<OwnedFd>>,
    /// For each tick, whether a state run is going on.
    answers: Receiver<bool>,
    thread: Option<JoinHandle<()>>,
}

impl WorkerHandle {
    /// With an `overflow_warning`, its first events say that earlier ones were lost.
    pub fn spawn(outbox: Arc<Mutex<Outbox>>, overflow_warning: Option<String>) -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let bell = Arc::new(PrivateFd::create(|| Ok(eventfd(0, flags)?))?);
        let (orders, to_obey) = mpsc::channel();
        let (to_answer, answers) = mpsc::channel();
        let worker = Worker {
            engine: None,
            overflow_warning,
            config: Config::default(),
            bell: Arc::clone(&bell),
            outbox,
            orders: to_obey,
            answers: to_answer,
        };
        Ok(Self {
            orders: Some(orders),
            bell,
            answers,
            thread: Some(sys::thread::spawn("hotpath-watch", || worker.run())?),
        })
    }

    pub fn send(&self, order: Order) {
        // If the thread is dead, `answer` says so.
        if let Some(orders) = &self.orders
            && orders.send(order).is_ok()
        {
            self.ring();
        }
    }

    /// Waits for the end of a tick. `Disconnected` means that the thread has ended.
    pub fn answer(&self, timeout: Duration) -> Result<bool, RecvTimeoutError> {
        self.answers.recv_timeout(timeout)
    }

    /// The message of the panic that has ended the thread. Only the first call gets it.
    pub fn take_panic(&mut self) -> Option<String> {
        let panic = self.thread.take()?.join().err()?;
        let message = (panic.downcast_ref::<String>().map(String::as_str))
            .or_else(|| panic.downcast_ref::<&str>().copied());
        Some(message.unwrap_or("a panic").to_owned())
    }

    pub fn stop(&mut self) {
        self.orders = None;
        self.ring();
    }

    fn ring(&self) {
        // It can only fail by being rung already.
        let _ = rustix::io::write(&**self.bell, &1_u64.to_ne_bytes());
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Worker {
    /// None while the kernel has no instance to give.
    engine: Option<Engine>,
    overflow_warning: Option<String>,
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
                #[cfg(test)]
                Ok(Order::Run(function)) => function(),
                Err(TryRecvError::Empty) => self.work_or_wait(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn configure(&mut self, config: Config) {
        lock(&self.outbox).backlog.set_bound(config.backlog);
        if let Some(engine) = &mut self.engine {
            engine.configure(&config.rules, config.job_folder.as_deref());
        }
        self.config = config;
    }

    fn tick(&mut self, turn: Turn) {
        if self.engine.is_none() {
            self.start_engine();
        }
        if let Some(engine) = &mut self.engine {
            engine.retry();
            engine.look_around();
            engine.advance(VISITS_IN_A_TICK);
            if turn != Turn::Waiting {
                engine.tell_of_state_run(turn == Turn::StateRun);
            }
            if turn == Turn::Due {
                engine.rearm();
            }
        }
        lock(&self.outbox).watches = self.engine.as_ref().map_or(0, Engine::watches);
        let is_in_state_run = self.engine.as_ref().is_some_and(Engine::is_in_state_run);
        // If nobody listens, the next order is to end.
        let _ = self.answers.send(is_in_state_run);
    }

    fn start_engine(&mut self) {
        let engine = match Engine::new(Arc::clone(&self.outbox)) {
            Ok(engine) => self.engine.insert(engine),
            Err(error) => return lock(&self.outbox).cannot_start(&error),
        };
        engine.configure(&self.config.rules, self.config.job_folder.as_deref());
        if let Some(warning) = self.overflow_warning.take() {
            engine.announce_overflow(warning);
        }
    }

    fn work_or_wait(&mut self) {
        if let Some(engine) = self.engine.as_mut().filter(|it| it.has_visits_to_make()) {
            return engine.advance(1);
        }
        let bell = PollFd::from_borrowed_fd(self.bell.as_fd(), PollFlags::IN);
        let mut sources = vec![bell];
        sources.extend((self.engine.as_ref()).map(|engine| PollFd::new(engine, PollFlags::IN)));
        // After an error, as after any wake-up, we look at both and come back.
        let _ = poll(&mut sources, None);
        let _ = poll(&mut sources[..1], Some(&NAP));
        let _ = rustix::io::read(&**self.bell, &mut [0; 8]);
        if let Some(engine) = &mut self.engine {
            engine.advance(0);
        }
    }
}
