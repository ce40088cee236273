//! Fork safety, built on `pthread_atfork`. `docs/internals/fork.md` has the whole design.
//!
//! Salt forks for every job and worker, and the child goes on running Python without an `exec`. The
//! child inherits our descriptors and memory, but none of our threads. It must close those
//! descriptors, and must neither use nor drop the values that own them. Three types ensure that:
//!
//! - [`ProcessLocal`] is a value that only the process that created it can access or drop.
//! - [`PrivateFd`] is a descriptor that is also closed in every child, before `fork` returns there.
//! - [`PerProcess`] is a `static` that each process initialises for itself.
//!
//! A child also closes every socket, eventfd and epoll instance that a linked library opened,
//! including Rust's standard library. So a value that owns one must be in a [`ProcessLocal`] or a
//! [`PerProcess`] too.
//!
//! A fork never waits for a file to be opened or closed, which can take forever on a hung
//! filesystem.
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

/// The number of forks between the original process and this one. It tells a child from its
/// ancestors, which a pid cannot do reliably because pids are reused.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// The number of forks that this process has started. It changes only while [`DESCRIPTORS`] is
/// locked.
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

/// The descriptors of all [`PrivateFd`]s, which a child must close. A fork waits for this mutex, so
/// its holder must not block.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// The mutexes that the forking thread holds across the fork, so that the child sees consistent
/// data.
struct ForkGuards {
    threads: mutexes::Threads,
    descriptors: [Descriptors; 2],
}

thread_local! {
    // `ManuallyDrop` avoids a thread-local destructor. With one, a fork from an exit handler would
    // panic, because the thread-local would already be destroyed.
    static GUARDS: Cell<Option<ManuallyDrop<ForkGuards>>> = const { Cell::new(None) };
}

/// Locks a mutex and ignores poisoning, since the panic that caused it has already been reported.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

// A panic in one of these three handlers would abort the process, so they call nothing that can
// panic.
extern "C" fn before_fork() {
    // Wait for the libraries' locks first, because their holders may need to close a descriptor.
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
        // Release both mutexes before closing anything, because our `close` wrapper locks the
        // second.
        let [private, of_libraries] = guards.descriptors.map(|mut set| std::mem::take(&mut *set));
        for &descriptor in private.union(&of_libraries) {
            // SAFETY: its owner belongs to an earlier generation, so it is never used or dropped.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Registers the fork handlers. Call this while no other thread can fork.
///
/// The handlers are also registered on first use. But if another thread forked during that
/// registration, the child would wait forever for it to finish.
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

/// Blocks forks in every thread until the result is dropped.
fn block_forks() -> Descriptors {
    register_handlers();
    lock(&DESCRIPTORS)
}

/// A value that a forked child can neither access nor drop. The child leaks its copy.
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
        self.value.as_ref().filter(|_| self.is_from_this_process())
    }

    /// The value, unless this process inherited it.
    pub fn get_mut(&mut self) -> Option<&mut T> {
        let is_from_this_process = self.is_from_this_process();
        self.value.as_mut().filter(|_| is_from_this_process)
    }

    fn is_from_this_process(&self) -> bool {
        self.generation == GENERATION.load(Ordering::Relaxed)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.is_from_this_process() {
            std::mem::forget(self.value.take());
        }
    }
}

/// A `static` that each process initialises on first use, and keeps until it exits.
#[derive(Debug)]
pub struct PerProcess<T: 'static>(Mutex<Option<ProcessLocal<&'static T>>>);

impl<T> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Returns this process's value. Forks are blocked during `init`, so `init` must not block, and
    /// must not create a [`PrivateFd`], which would deadlock.
    pub fn get_or_init(&self, init: impl FnOnce() -> T) -> &'static T {
        // A child must not inherit the slot's mutex in its locked state.
        let _no_forks = block_forks();
        let mut slot = lock(&self.0);
        if let Some(value) = slot.as_ref().and_then(ProcessLocal::get) {
            return value;
        }
        let value = &*Box::leak(Box::new(init()));
        *slot = Some(ProcessLocal::new(value));
        value
    }
}

/// Runs `check` in a forked child, and returns whether it returned true there.
#[cfg(test)]
pub(crate) fn holds_in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child leaves through `_exit` and never returns into the test harness.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0, "fork failed");
        if child == 0 {
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit(i32::from(!result.unwrap_or(false)));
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
    fn a_child_neither_accesses_nor_drops_a_process_local_value() {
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
