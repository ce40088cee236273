//! The inotify beacon's worker thread, which runs an [`Engine`] and takes commands by channel.
//!
//! A panic ends the thread, and the `Watcher` starts another.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::engine::Engine;
use super::queue::outbox::Outbox;
use super::rule::Rule;
use crate::sys;
use crate::sys::fork::{PrivateFd, lock};

/// Bounds how long a tick blocks the minion's loop. The remaining scans run between ticks.
const MAX_SCANS_PER_TICK: usize = 1024;
/// The pause between a wake-up and the read, so that one read gets many events of a burst. The
/// kernel's queue takes longer than this to fill.
const BATCHING_DELAY: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 2_000_000,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub rules: Vec<Rule>,
    /// Salt's folder of running jobs, if the changes made during state runs are to be dropped.
    pub job_folder: Option<PathBuf>,
    /// The bound on the events that wait for Salt.
    pub backlog: usize,
}

/// What Salt did with the beacon in one tick of the minion's loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TickKind {
    /// Nothing, because the beacon's interval has not passed.
    Waiting,
    /// Salt asked for events.
    Due,
    /// The beacon was due, but Salt skipped it because of a state run.
    StateRun,
}

#[derive(Debug)]
pub enum Command {
    Configure(Config),
    Tick(TickKind),
    #[cfg(test)]
    Run(fn()),
}

/// The `Watcher`'s end of a worker. Dropping it ends the thread as soon as possible.
#[derive(Debug)]
pub struct WorkerHandle {
    /// `None` once the thread has been told to stop.
    commands: Option<Sender<Command>>,
    waker: Arc<PrivateFd<OwnedFd>>,
    /// One reply for each finished tick: whether a state run is active.
    replies: Receiver<bool>,
    thread: Option<JoinHandle<()>>,
}

impl WorkerHandle {
    /// Starts a worker. With an `overflow_warning`, it logs that warning and begins with
    /// `IN_Q_OVERFLOW` events.
    pub fn spawn(outbox: Arc<Mutex<Outbox>>, overflow_warning: Option<String>) -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let waker = Arc::new(PrivateFd::create(|| Ok(eventfd(0, flags)?))?);
        let (commands, command_receiver) = mpsc::channel();
        let (reply_sender, replies) = mpsc::channel();
        let worker = Worker {
            engine: None,
            overflow_warning,
            config: Config::default(),
            waker: Arc::clone(&waker),
            outbox,
            commands: command_receiver,
            replies: reply_sender,
        };
        Ok(Self {
            commands: Some(commands),
            waker,
            replies,
            thread: Some(sys::thread::spawn("hotpath-watch", || worker.run())?),
        })
    }

    pub fn send(&self, command: Command) {
        // If the thread has died, `wait_for_reply` reports that.
        if let Some(commands) = &self.commands
            && commands.send(command).is_ok()
        {
            self.wake();
        }
    }

    /// Waits for the end of a tick. `Disconnected` means that the thread has ended.
    pub fn wait_for_reply(&self, timeout: Duration) -> Result<bool, RecvTimeoutError> {
        self.replies.recv_timeout(timeout)
    }

    /// The message of the panic that has ended the thread. Only the first call gets it.
    pub fn take_panic(&mut self) -> Option<String> {
        let panic = self.thread.take()?.join().err()?;
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or_else(|| panic.downcast_ref::<&str>().copied());
        Some(message.unwrap_or("a panic").to_owned())
    }

    pub fn stop(&mut self) {
        self.commands = None;
        self.wake();
    }

    fn wake(&self) {
        // The write fails only if the eventfd's counter is full, which wakes the worker too.
        let _ = rustix::io::write(&**self.waker, &1_u64.to_ne_bytes());
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Worker {
    /// `None` until the kernel has granted an inotify instance.
    engine: Option<Engine>,
    overflow_warning: Option<String>,
    config: Config,
    waker: Arc<PrivateFd<OwnedFd>>,
    outbox: Arc<Mutex<Outbox>>,
    commands: Receiver<Command>,
    /// Declared last so that it is dropped last: a closed channel proves that the inotify instance
    /// is closed.
    replies: Sender<bool>,
}

impl Worker {
    fn run(mut self) {
        loop {
            match self.commands.try_recv() {
                Ok(Command::Configure(config)) => self.configure(config),
                Ok(Command::Tick(kind)) => self.tick(kind),
                #[cfg(test)]
                Ok(Command::Run(function)) => function(),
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

    fn tick(&mut self, kind: TickKind) {
        if self.engine.is_none() {
            self.start_engine();
        }
        if let Some(engine) = &mut self.engine {
            engine.retry();
            engine.poll_for_changes();
            engine.advance(MAX_SCANS_PER_TICK);
            if kind != TickKind::Waiting {
                engine.set_salt_reports_state_run(kind == TickKind::StateRun);
            }
            if kind == TickKind::Due {
                engine.rearm_oneshot();
            }
        }
        lock(&self.outbox).watches = self.engine.as_ref().map_or(0, Engine::watch_count);
        let is_in_state_run = self.engine.as_ref().is_some_and(Engine::is_in_state_run);
        // If the handle is gone, the next `try_recv` ends the thread.
        let _ = self.replies.send(is_in_state_run);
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

    /// Runs one batch of scans if any is pending. Otherwise sleeps until an event or a command
    /// arrives.
    fn work_or_wait(&mut self) {
        if let Some(engine) = self
            .engine
            .as_mut()
            .filter(|engine| engine.has_scans_to_run())
        {
            return engine.advance(1);
        }
        let waker = PollFd::from_borrowed_fd(self.waker.as_fd(), PollFlags::IN);
        let mut sources = vec![waker];
        sources.extend(
            self.engine
                .as_ref()
                .map(|engine| PollFd::new(engine, PollFlags::IN)),
        );
        // A failed poll is a spurious wake-up: both sources are checked, and the loop comes back
        // here.
        let _ = poll(&mut sources, None);
        let _ = poll(&mut sources[..1], Some(&BATCHING_DELAY));
        let _ = rustix::io::read(&**self.waker, &mut [0; 8]);
        if let Some(engine) = &mut self.engine {
            engine.advance(0);
        }
    }
}
