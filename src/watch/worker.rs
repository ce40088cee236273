//! An inotify beacon's *worker*: the task that runs its [`Engine`] and takes commands by channel.
//!
//! A panic ends the task, and the `Watcher` starts another.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::engine::Engine;
use super::inventory_file::InventoryFile;
use super::os::instances::{Group, Reader};
use super::pool::{NextStep, Task};
use super::queue::outbox::Outbox;
use super::rule::Rule;
use super::text::quote;
use crate::sys::fork::lock;

/// Bounds how long a tick blocks the minion's loop. The remaining scans run between ticks.
const MAX_SCANS_PER_TICK: usize = 1024;
/// How long a stop goes on with the scans and checksums that are pending.
const STOP_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub rules: Vec<Rule>,
    /// Salt's folder of running jobs, if the changes made during state runs are to be dropped.
    pub job_folder: Option<PathBuf>,
    /// The bound on the events that wait for Salt.
    pub backlog: usize,
    /// The file for the inventory of `catch_up`. It is deleted if no rule has that option.
    pub inventory: Option<PathBuf>,
}

impl Config {
    pub fn catches_up(&self) -> bool {
        self.rules.iter().any(|rule| rule.audit.catch_up)
    }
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
    /// The minion is stopping: put every change so far into the backlog, and write the inventory.
    Stop,
    /// The beacon has left the config. An inventory that is kept is not brought up to date, because
    /// the events that wait are dropped.
    Close {
        keeps_inventory: bool,
    },
    #[cfg(test)]
    Run(fn()),
}

/// The beacon's state at the end of a tick.
#[derive(Clone, Copy, Debug, Default)]
pub struct TickReply {
    pub is_in_state_run: bool,
    /// The first scans of a path with `catch_up` are not done.
    pub is_catching_up: bool,
}

/// The `Watcher`'s end of a worker. Dropping it ends the worker as soon as possible.
#[derive(Debug)]
pub struct WorkerHandle {
    /// `None` only while this is being dropped.
    commands: Option<Sender<Command>>,
    replies: Receiver<TickReply>,
    task: Arc<Task>,
}

impl WorkerHandle {
    /// Starts a worker. With an `overflow_warning`, it logs that warning and begins with
    /// `IN_Q_OVERFLOW` events.
    pub fn spawn(outbox: Arc<Mutex<Outbox>>, overflow_warning: Option<String>) -> io::Result<Self> {
        let (commands, command_receiver) = mpsc::channel();
        let (reply_sender, replies) = mpsc::channel();
        let mut worker = Worker {
            engine: None,
            inventory_file: None,
            overflow_warning,
            config: Config::default(),
            reader: Reader::shared()?,
            outbox,
            commands: command_receiver,
            replies: reply_sender,
        };
        Ok(Self {
            commands: Some(commands),
            replies,
            task: Task::new(move |waker| worker.step(waker))?,
        })
    }

    pub fn send(&self, command: Command) {
        // If the worker has died, `wait_for_reply` reports that.
        if let Some(commands) = &self.commands
            && commands.send(command).is_ok()
        {
            Arc::clone(&self.task).wake();
        }
    }

    /// Waits for the end of a tick. `Disconnected` means that the worker has ended.
    pub fn wait_for_reply(&self, timeout: Duration) -> Result<TickReply, RecvTimeoutError> {
        self.replies.recv_timeout(timeout)
    }

    /// Waits until the worker has ended and given up its inotify instance, or until `deadline`.
    pub fn wait_for_end(&self, deadline: Instant) {
        let time_left = || deadline.saturating_duration_since(Instant::now());
        while self.wait_for_reply(time_left()).is_ok() {}
    }

    /// Describes the panic that has ended the worker. Only the first call gets it.
    pub fn take_panic(&self) -> Option<String> {
        self.task.take_panic()
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        self.commands = None;
        Arc::clone(&self.task).wake();
    }
}

struct Worker {
    /// `None` until the beacon has an inotify instance.
    engine: Option<Engine>,
    /// `None` unless the engine has a rule with `catch_up`.
    inventory_file: Option<InventoryFile>,
    overflow_warning: Option<String>,
    config: Config,
    reader: Arc<Reader>,
    outbox: Arc<Mutex<Outbox>>,
    commands: Receiver<Command>,
    /// Declared last so that it is dropped last: a closed channel proves that the engine is gone.
    replies: Sender<TickReply>,
}

impl Worker {
    /// Obeys the commands that are waiting. If there are none, handles the events so far and runs
    /// one batch of scans.
    fn step(&mut self, waker: &Waker) -> NextStep {
        let mut had_command = false;
        loop {
            match self.commands.try_recv() {
                Ok(Command::Configure(config)) => self.configure(config),
                Ok(Command::Tick(kind)) => self.tick(kind, waker),
                Ok(Command::Stop) => {
                    self.stop();
                    return NextStep::Never;
                }
                Ok(Command::Close { keeps_inventory }) => {
                    if !keeps_inventory {
                        self.delete_inventory();
                    }
                    return NextStep::Never;
                }
                #[cfg(test)]
                Ok(Command::Run(function)) => function(),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return NextStep::Never,
            }
            had_command = true;
        }
        let Some(engine) = &mut self.engine else {
            return NextStep::WhenWoken;
        };
        if !had_command {
            engine.advance(1);
        }
        if engine.has_scans_to_run() {
            NextStep::Soon
        } else {
            NextStep::WhenWoken
        }
    }

    fn configure(&mut self, config: Config) {
        lock(&self.outbox).backlog.set_bound(config.backlog);
        self.config = config;
        if let Some(engine) = &mut self.engine {
            engine.configure(&self.config.rules, self.config.job_folder.as_deref());
            self.configure_inventory();
        }
    }

    fn configure_inventory(&mut self) {
        if !self.config.catches_up() {
            self.delete_inventory();
        } else if let (None, Some(path)) = (&self.inventory_file, &self.config.inventory) {
            let file = InventoryFile::new(path.clone(), Arc::clone(&self.outbox));
            self.inventory_file = Some(file.expect("the pool exists, since it runs this worker"));
        }
    }

    fn delete_inventory(&mut self) {
        if let Some(file) = self.inventory_file.take() {
            file.cancel_writes();
        }
        if let Some(path) = &self.config.inventory {
            // Usually there is no such file.
            let _ = fs::remove_file(path);
        }
    }

    fn tick(&mut self, kind: TickKind, waker: &Waker) {
        if self.engine.is_none() {
            self.start_engine(waker);
        }
        let mut reply = TickReply::default();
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
            reply.is_in_state_run = engine.is_in_state_run();
            reply.is_catching_up = engine.is_catching_up();
            let obstacles = engine.obstacles();
            lock(&self.outbox).obstacles = obstacles;
        }
        lock(&self.outbox).watches = self.engine.as_ref().map_or(0, Engine::watch_count);
        // If the handle is gone, the next `try_recv` ends the worker. It may have been replaced, so
        // it must not write the inventory any more.
        if self.replies.send(reply).is_ok() {
            self.update_inventory();
        }
    }

    fn start_engine(&mut self, waker: &Waker) {
        let is_file = |rule: &Rule| {
            lock(&self.outbox).last_access = Some(rule.path.as_path().into());
            rule.path.is_file()
        };
        let group = if self.config.rules.iter().all(is_file) {
            Group::Files
        } else {
            Group::Directories
        };
        let mut engine = match self.reader.instances.lease(group, waker.clone()) {
            Ok(lease) => Engine::new(Arc::clone(&self.outbox), lease, waker.clone()),
            Err(error) => return lock(&self.outbox).cannot_start(&error),
        };
        engine.configure(&self.config.rules, self.config.job_folder.as_deref());
        self.configure_inventory();
        if let Some(file) = &self.inventory_file {
            match file.read() {
                Ok(inventory) => engine.catch_up_from(inventory),
                Err(error) => engine.announce_overflow(format!(
                    "cannot tell what changed while the minion was down, because it cannot use {}: {error}",
                    quote(file.path())
                )),
            }
        }
        if let Some(warning) = self.overflow_warning.take() {
            engine.announce_overflow(warning);
        }
        self.engine = Some(engine);
    }

    fn update_inventory(&mut self) {
        let (Some(engine), Some(file)) = (&mut self.engine, &mut self.inventory_file) else {
            return;
        };
        if file.is_ready()
            && (engine.is_inventory_outdated() || file.is_behind())
            && !(engine.is_catching_up() || engine.awaits_checksums())
            && let Some(inventory) = engine.take_inventory()
        {
            file.write_later(inventory, engine.take_has_reported());
        }
        file.write_if_due();
    }

    fn stop(&mut self) {
        let Some(engine) = &mut self.engine else {
            return;
        };
        let deadline = Instant::now() + STOP_GRACE;
        engine.advance(0);
        while Instant::now() < deadline {
            if !engine.has_scans_to_run() {
                if !engine.awaits_checksums() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            engine.advance(1);
        }
        engine.abandon_checksums();
        if let Some(file) = self.inventory_file.take()
            && (engine.is_inventory_outdated() || file.is_behind())
            && let Some(inventory) = engine.take_last_inventory()
        {
            file.write_now(inventory);
        }
    }
}
