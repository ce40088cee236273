//! What an update's thread shares with the thread that watches over it.

use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::pace::Progress;
use super::{Error, Result, socket};
use crate::sys::fork::{PrivateFd, lock};

pub type Socket = PrivateFd<TcpStream>;

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Stalled(Duration),
    Impatient,
    Cancelled,
}

#[derive(Debug, Default)]
pub struct Link {
    ending: OnceLock<Ending>,
    turn: OnceLock<Instant>,
    shorter_limit: OnceLock<Duration>,
    deadline: Mutex<Option<Instant>>,
    waits_on_remote: AtomicBool,
    steps: AtomicU64,
    pack_bytes: AtomicU64,
    sockets: Mutex<Vec<Weak<Socket>>>,
}

impl Link {
    /// Notes that the update has the lock from now on.
    pub fn take_turn(&self) {
        let _ = self.turn.set(Instant::now());
    }

    pub fn turn(&self) -> Option<Instant> {
        self.turn.get().copied()
    }

    /// For how long the update has had the lock.
    pub fn age(&self) -> Duration {
        self.turn().map_or(Duration::ZERO, |turn| turn.elapsed())
    }

    pub fn shorten_stall_limit(&self, limit: Duration) {
        let _ = self.shorter_limit.set(limit);
    }

    pub fn shorter_stall_limit(&self) -> Option<Duration> {
        self.shorter_limit.get().copied()
    }

    /// Sets a time past which the remote is not waited for, even if it makes progress.
    pub fn set_deadline(&self, deadline: Instant) {
        *lock(&self.deadline) = Some(deadline);
    }

    pub fn is_late(&self, now: Instant) -> bool {
        lock(&self.deadline).is_some_and(|deadline| now > deadline)
            && self.waits_on_remote.load(Relaxed)
    }

    /// Runs `work` under the stall limit. If it was ended, that is its error, whatever it says.
    pub fn watched<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.step()?;
        self.pack_bytes.store(0, Relaxed);
        self.waits_on_remote.store(true, Relaxed);
        let result = work();
        self.waits_on_remote.store(false, Relaxed);
        self.step().and(result)
    }

    /// Shows that the update is alive, and fails if it should stop.
    pub fn step(&self) -> Result<()> {
        self.check()?;
        self.steps.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        match self.ending.get() {
            None => Ok(()),
            Some(&Ending::Stalled(limit)) => Err(Error::Stalled(limit)),
            Some(Ending::Impatient) => Err(Error::Impatient),
            Some(Ending::Cancelled) => Err(Error::Cancelled),
        }
    }

    /// The measure to fall back on, where the kernel does not count a socket's bytes.
    pub fn set_pack_bytes(&self, bytes: usize) {
        self.pack_bytes.store(bytes as u64, Relaxed);
    }

    pub fn attach(&self, socket: &Arc<Socket>) {
        let mut sockets = lock(&self.sockets);
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(socket));
        // libgit2 bounds its redirects and retries, so this cannot go on for ever.
        self.steps.fetch_add(1, Relaxed);
    }

    pub fn progress(&self) -> Progress {
        if !self.waits_on_remote.load(Relaxed) {
            self.steps.fetch_add(1, Relaxed);
        }
        let sockets = self.open_sockets();
        let bytes: u64 = sockets.iter().map(|it| socket::bytes_received(it)).sum();
        Progress {
            bytes: bytes.max(self.pack_bytes.load(Relaxed)),
            steps: self.steps.load(Relaxed),
        }
    }

    /// Wakes the update from any wait on the network, and makes it fail.
    pub fn end(&self, why: Ending) {
        let _ = self.ending.set(why);
        for socket in self.open_sockets() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn open_sockets(&self) -> Vec<Arc<Socket>> {
        let sockets = lock(&self.sockets);
        sockets.iter().filter_map(Weak::upgrade).collect()
    }
}
