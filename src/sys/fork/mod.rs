//! Fork safety.
//!
//! Salt forks for every job and worker, and the child goes on running Python. It inherits our
//! descriptors and memory but none of our threads, so it must not keep the first open, nor use or
//! drop what the second describes. Three types see to that:
//!
//! - [`ProcessLocal`] is a value that only the process that made it can reach or drop.
//! - [`PrivateFd`] is also closed in every child, before `fork` returns there.
//! - [`PerProcess`] is a `static` that each process makes anew.
//!
//! A child also closes every socket, eventfd and epoll instance that a linked-in library opened,
//! the standard library included. So whatever owns one must be out of a child's reach too.
//!
//! A fork never waits for a file to be opened or closed: on a hung filesystem that has no end.
#![allow(unsafe_code)]

mod descriptor;
mod libraries;
mod mutexes;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use descriptor::PrivateFd;
pub use mutexes::{guard_library_locks, with_guarded_library_locks};

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

/// How many forks lie between this process and the first. Unlike a pid, it is never reused.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// How many forks this process has begun. It changes only while [`DESCRIPTORS`] is locked.
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

/// What a child must close. No fork happens while this is locked, so its holder must not block.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// What the forking thread has locked, so that the child finds none of it half changed.
struct ForkGuards {
    threads: mutexes::Threads,
    descriptors: [Descriptors; 2],
}

thread_local! {
    // With a destructor, this would panic in a fork that an exit handler makes.
    static GUARDS: Cell<Option<ManuallyDrop<ForkGuards>>> = const { Cell::new(None) };
}

/// Locks a mutex whether or not a holder panicked: that panic has been reported already.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

// A panic in one of these three handlers would abort the process, so they call nothing that can.
extern "C" fn before_fork() {
    // First, since the holder of a library's lock may need to close a descriptor.
    let threads = mutexes::before_fork();
    let descriptors = [lock(&DESCRIPTORS), lock(&libraries::DESCRIPTORS)];
    FORK_COUNT.fetch_add(1, Ordering::Relaxed);
    GUARDS.set(Some(ManuallyDrop::new(ForkGuards {
        threads,
        descriptors,
    })));
}

extern "C" fn after_fork_in_parent() {
    drop(GUARDS.take().map(ManuallyDrop::into_inner));
    mutexes::after_fork_in_parent();
}

extern "C" fn after_fork_in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Some(guards) = GUARDS.take().map(ManuallyDrop::into_inner) {
        mutexes::after_fork_in_child(&guards.threads);
        // Both locks are released here, because `close` takes the second.
        let [ours, theirs] = guards.descriptors.map(|mut set| std::mem::take(&mut *set));
        for &descriptor in ours.union(&theirs) {
            // SAFETY: its owner belongs to an earlier generation, so it is never used or dropped.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Registers the fork handlers. First use does too, but a fork in the midst of that would leave
/// the child waiting for it to finish. So call this while no other thread can fork.
pub fn prepare() -> io::Result<()> {
    match register_handlers() {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Returns the status of `pthread_atfork`, which fails only for lack of memory.
fn register_handlers() -> i32 {
    static STATUS: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handlers are plain functions, and Python never unloads an extension.
    *STATUS.get_or_init(|| unsafe {
        libc::pthread_atfork(
            Some(before_fork),
            Some(after_fork_in_parent),
            Some(after_fork_in_child),
        )
    })
}

fn generation() -> u64 {
    register_handlers();
    GENERATION.load(Ordering::Relaxed)
}

/// Keeps every thread from forking until the result is dropped.
fn hold_forks() -> Descriptors {
    register_handlers();
    lock(&DESCRIPTORS)
}

/// A value that a forked child can neither reach nor drop.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    generation: u64,
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self {
            generation: generation(),
            value: Some(value),
        }
    }

    /// The value, unless this process inherited it.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.is_ours())
    }

    /// The value, unless this process inherited it.
    pub fn get_mut(&mut self) -> Option<&mut T> {
        let is_ours = self.is_ours();
        self.value.as_mut().filter(|_| is_ours)
    }

    fn is_ours(&self) -> bool {
        self.generation == GENERATION.load(Ordering::Relaxed)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.is_ours() {
            std::mem::forget(self.value.take());
        }
    }
}

/// A `static` that each process makes on first use and keeps until it exits.
#[derive(Debug)]
pub struct PerProcess<T: 'static>(Mutex<Option<ProcessLocal<&'static T>>>);

impl<T> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// This process's value. Forks are held off during `init`, so it must neither block nor open
    /// a [`PrivateFd`].
    pub fn get_or_init(&self, init: impl FnOnce() -> T) -> &'static T {
        // A child must not inherit the slot locked.
        let _no_forks = hold_forks();
        let mut slot = lock(&self.0);
        if let Some(value) = slot.as_ref().and_then(ProcessLocal::get) {
            return value;
        }
        let value = &*Box::leak(Box::new(init()));
        *slot = Some(ProcessLocal::new(value));
        value
    }
}

/// Runs `check` in a forked child and returns its verdict.
#[cfg(test)]
pub(crate) fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child leaves through `_exit` and never returns into the test harness.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "fork failed");
        if child == 0 {
            let verdict = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit(i32::from(!verdict.unwrap_or(false)));
        }
        let mut status = 0;
        libc::waitpid(child, &raw mut status, 0) == child && status == 0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_child_neither_reaches_nor_drops_a_local_value() {
        let shared = Arc::new(());
        let local = ProcessLocal::new(Arc::clone(&shared));
        assert!(local.get().is_some());
        assert!(holds_in_child(|| {
            let hidden = local.get().is_none();
            drop(local);
            hidden && Arc::strong_count(&shared) == 2
        }));
        assert_eq!(Arc::strong_count(&shared), 1);
    }

    #[test]
    fn each_process_makes_its_own_static() {
        static VALUE: PerProcess<&str> = PerProcess::new();
        assert_eq!(*VALUE.get_or_init(|| "parent"), "parent");
        assert!(holds_in_child(|| *VALUE.get_or_init(|| "child") == "child"));
        assert_eq!(*VALUE.get_or_init(|| "again"), "parent");
    }
}
