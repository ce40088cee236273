//! The state that a fetching thread shares with its supervisor: progress, limits and cancellation.

use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::git::{Error, Result};
use crate::sys::fork::{PrivateFd, lock};
use crate::sys::tcp_info;

pub type Socket = PrivateFd<TcpStream>;

#[derive(Clone, Copy, Debug)]
pub enum AbortReason {
    /// The transfer made no progress for this long.
    Stalled(Duration),
    /// The deadline of the reader that started the fetch has passed.
    ReaderTimeout,
    Cancelled,
}

/// Two counters that grow while a fetch makes progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The bytes received in the current transfer.
    pub bytes: u64,
    /// Units of local work, such as starting a phase or resolving a delta.
    pub steps: u64,
}

/// The fetching thread reports its progress here, and the supervisor reads it and may abort.
#[derive(Debug, Default)]
pub struct FetchControl {
    abort_reason: OnceLock<AbortReason>,
    locked_at: OnceLock<Instant>,
    shorter_stall_limit: OnceLock<Duration>,
    deadline: Mutex<Option<Instant>>,
    is_transferring: AtomicBool,
    steps: AtomicU64,
    reported_bytes: AtomicU64,
    sockets: Mutex<Vec<Weak<Socket>>>,
}

impl FetchControl {
    /// Notes that the update has just taken the update lock.
    pub fn mark_locked(&self) {
        let _ = self.locked_at.set(Instant::now());
    }

    pub fn locked_at(&self) -> Option<Instant> {
        self.locked_at.get().copied()
    }

    /// How long ago the update took the lock, or zero if it has not.
    pub fn time_locked(&self) -> Duration {
        self.locked_at().map_or(Duration::ZERO, |at| at.elapsed())
    }

    pub fn shorten_stall_limit(&self, limit: Duration) {
        let _ = self.shorter_stall_limit.set(limit);
    }

    pub fn shorter_stall_limit(&self) -> Option<Duration> {
        self.shorter_stall_limit.get().copied()
    }

    /// Sets a time after which a transfer is aborted, even if it makes progress.
    pub fn set_deadline(&self, deadline: Instant) {
        *lock(&self.deadline) = Some(deadline);
    }

    /// Whether a transfer is running past the deadline. Local work is always allowed to finish.
    pub fn is_past_deadline(&self, now: Instant) -> bool {
        lock(&self.deadline).is_some_and(|deadline| now > deadline)
            && self.is_transferring.load(Relaxed)
    }

    /// Runs `work`, which depends on the remote, under the stall limit and the deadline.
    ///
    /// After an abort, the reason for the abort replaces whatever `work` returns.
    pub(super) fn transfer<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.step()?;
        self.reported_bytes.store(0, Relaxed);
        self.is_transferring.store(true, Relaxed);
        let result = work();
        self.is_transferring.store(false, Relaxed);
        self.step().and(result)
    }

    /// Counts one unit of local work, and fails if the update has been aborted.
    pub fn step(&self) -> Result<()> {
        self.check()?;
        self.steps.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Fails if the update has been aborted.
    pub fn check(&self) -> Result<()> {
        match self.abort_reason.get() {
            None => Ok(()),
            Some(&AbortReason::Stalled(limit)) => Err(Error::Stalled(limit)),
            Some(AbortReason::ReaderTimeout) => Err(Error::ReaderTimeout),
            Some(AbortReason::Cancelled) => Err(Error::Cancelled),
        }
    }

    /// Reports the size of the transfer so far, for when no socket of ours counts its bytes.
    pub(super) fn set_bytes(&self, bytes: u64) {
        self.reported_bytes.store(bytes, Relaxed);
    }

    /// Registers a connected socket, so that its bytes count and an abort shuts it down.
    pub(super) fn attach(&self, socket: &Arc<Socket>) {
        let mut sockets = lock(&self.sockets);
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(socket));
        // Connecting counts as progress. libgit2 bounds its redirects and retries, so a server
        // cannot use this to keep a fetch alive for ever.
        self.steps.fetch_add(1, Relaxed);
    }

    /// Samples the counters. Outside a transfer each sample shows progress, so that only the remote
    /// can cause a stall.
    pub fn progress(&self) -> Progress {
        if !self.is_transferring.load(Relaxed) {
            self.steps.fetch_add(1, Relaxed);
        }
        let received = |socket: &Arc<Socket>| tcp_info::bytes_received(socket.as_fd());
        let bytes: u64 = self.open_sockets().iter().filter_map(received).sum();
        Progress {
            bytes: bytes.max(self.reported_bytes.load(Relaxed)),
            steps: self.steps.load(Relaxed),
        }
    }

    /// Wakes the update from any wait on the network, and makes it fail. The first reason stands.
    pub fn abort(&self, reason: AbortReason) {
        let _ = self.abort_reason.set(reason);
        for socket in self.open_sockets() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn open_sockets(&self) -> Vec<Arc<Socket>> {
        let sockets = lock(&self.sockets);
        sockets.iter().filter_map(Weak::upgrade).collect()
    }
}
