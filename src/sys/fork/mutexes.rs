//! Keeps a fork from leaving the linked libraries' pthread locks locked in the child.
//!
//! libgit2 and OpenSSL protect their global state with mutexes and read-write locks. A lock that
//! another thread holds during a fork stays locked in the child forever. So `build.rs` uses the
//! linker's `--wrap` option to route their locking through this file, and a fork waits until no
//! guarded thread holds such a lock.
//!
//! libgit2 holds some locks while it reads files, so on a hung filesystem that wait would never
//! end. After a timeout the fork goes ahead. In the child, taking one of the locks that were still
//! held then fails instead of hanging.
//!
//! C calls these functions, so nothing here may panic.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::lock;

/// How long a fork waits for locks to be released. That takes microseconds, unless a filesystem
/// hangs.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// libgit2 holds at most half this many locks at once.
const MAX_NESTED_LOCKS: usize = 8;
/// The status of a refused lock call. It is not an errno, because some callers in libgit2 treat
/// only a negative status as a failure.
const FAILED: c_int = -1;

/// The locks of a thread that has called [`guard_library_locks`].
#[derive(Default)]
pub(super) struct ThreadLocks {
    /// How many locks the thread holds or is acquiring. Only the thread itself writes this.
    count: AtomicUsize,
    /// The addresses of the locks that the thread holds. Unused slots are null.
    held: [AtomicPtr<c_void>; MAX_NESTED_LOCKS],
    /// Whether a fork has timed out on the thread's current locks. Later forks then do not wait for
    /// them.
    is_stuck: AtomicBool,
}

pub(super) type Threads = MutexGuard<'static, Vec<Weak<ThreadLocks>>>;

static THREADS: Mutex<Vec<Weak<ThreadLocks>>> = Mutex::new(Vec::new());
/// How many threads are about to fork. While this is not zero, a guarded thread that holds no lock
/// waits before it takes one.
static PENDING_FORKS: AtomicUsize = AtomicUsize::new(0);
/// The locks that were held when this process was forked. Null if there are none, and never freed.
static ORPHANED: AtomicPtr<Vec<*mut c_void>> = AtomicPtr::new(null_mut());

thread_local! {
    static THREAD_LOCKS: RefCell<Option<Arc<ThreadLocks>>> = const { RefCell::new(None) };
}

/// From now on, a fork waits while this thread holds one of a library's locks.
///
/// The thread must not wait on a library's condition variable, as libzmq's threads do.
pub fn guard_library_locks() {
    super::register_handlers();
    THREAD_LOCKS.with_borrow_mut(|locks| {
        locks.get_or_insert_with(|| {
            let (locks, mut threads) = (Arc::default(), lock(&THREADS));
            threads.retain(|thread| thread.strong_count() > 0);
            threads.push(Arc::downgrade(&locks));
            locks
        });
    });
}

/// Like [`guard_library_locks`], but only for the duration of `work`. Use this on Python's threads,
/// which may call libzmq afterwards.
pub fn with_guarded_library_locks<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<ThreadLocks>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            THREAD_LOCKS.set(self.0.take());
        }
    }
    let _restore = Restore(THREAD_LOCKS.take());
    guard_library_locks();
    work()
}

pub(super) fn before_fork() -> Threads {
    PENDING_FORKS.fetch_add(1, SeqCst);
    let (threads, start) = (lock(&THREADS), Instant::now());
    for holder in threads.iter().filter_map(Weak::upgrade) {
        while holder.count.load(SeqCst) > 0 && !holder.is_stuck.load(SeqCst) {
            if start.elapsed() > UNLOCK_TIMEOUT {
                holder.is_stuck.store(true, SeqCst);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
    threads
}

pub(super) fn after_fork_in_parent() {
    PENDING_FORKS.fetch_sub(1, SeqCst);
}

pub(super) fn after_fork_in_child(threads: &Threads) {
    PENDING_FORKS.store(0, SeqCst);
    let mut orphaned = Vec::new();
    for holder in threads.iter().filter_map(Weak::upgrade) {
        // The thread does not exist here, so the child's own forks must not wait for it.
        holder.is_stuck.store(true, SeqCst);
        let addresses = holder.held.iter().map(|slot| slot.load(Relaxed));
        orphaned.extend(addresses.filter(|address| !address.is_null()));
    }
    if !orphaned.is_empty() {
        ORPHANED.store(Box::into_raw(Box::new(orphaned)), SeqCst);
    }
}

fn is_orphaned(address: *mut c_void) -> bool {
    // SAFETY: the list is never changed or freed.
    unsafe { ORPHANED.load(SeqCst).as_ref() }.is_some_and(|locks| locks.contains(&address))
}

impl ThreadLocks {
    /// Counts a lock that the thread is about to take. If the thread holds no other lock, this
    /// first waits for pending forks to finish.
    fn enter(&self) {
        let count = self.count.load(Relaxed);
        if count > 0 {
            return self.count.store(count.saturating_add(1), Relaxed);
        }
        self.is_stuck.store(false, Relaxed);
        self.count.store(1, SeqCst);
        while PENDING_FORKS.load(SeqCst) > 0 {
            self.count.store(0, SeqCst);
            thread::sleep(POLL_INTERVAL);
            self.count.store(1, SeqCst);
        }
    }

    fn leave(&self) {
        let count = self.count.load(Relaxed);
        self.count.store(count.saturating_sub(1), SeqCst);
    }

    /// Puts `new` in the first slot that has `old`.
    fn replace_held(&self, old: *mut c_void, new: *mut c_void) {
        if let Some(slot) = self.held.iter().find(|slot| slot.load(Relaxed) == old) {
            slot.store(new, Relaxed);
        }
    }
}

/// Runs `action` on this thread's record of locks. Does nothing if the thread is not guarded, or is
/// exiting.
fn with_thread_locks(action: impl FnOnce(&ThreadLocks)) {
    let _ =
        THREAD_LOCKS.try_with(|locks| locks.try_borrow().map(|locks| locks.as_deref().map(action)));
}

fn locking(address: *mut c_void, lock: impl FnOnce() -> c_int) -> c_int {
    if is_orphaned(address) {
        return FAILED;
    }
    with_thread_locks(ThreadLocks::enter);
    let status = lock();
    with_thread_locks(|locks| match status {
        0 => locks.replace_held(null_mut(), address),
        _ => locks.leave(),
    });
    status
}

fn unlocking(address: *mut c_void, unlock: impl FnOnce() -> c_int) -> c_int {
    if is_orphaned(address) {
        return FAILED;
    }
    let status = unlock();
    with_thread_locks(|locks| {
        locks.replace_held(address, null_mut());
        locks.leave();
    });
    status
}

macro_rules! wrap {
    ($($wrapper:ident: $around:ident($real:ident);)*) => {$(
        unsafe extern "C" {
            fn $real(lock: *mut c_void) -> c_int;
        }

        // If the wrapper were exported, another library's wrapper of the same name could replace
        // it.
        std::arch::global_asm!(concat!(".hidden ", stringify!($wrapper)));

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $wrapper(lock: *mut c_void) -> c_int {
            // SAFETY: this forwards the caller's own call, with its argument.
            $around(lock, || unsafe { $real(lock) })
        }
    )*};
}

wrap! {
    __wrap_pthread_mutex_lock: locking(__real_pthread_mutex_lock);
    __wrap_pthread_mutex_unlock: unlocking(__real_pthread_mutex_unlock);
    __wrap_pthread_rwlock_rdlock: locking(__real_pthread_rwlock_rdlock);
    __wrap_pthread_rwlock_wrlock: locking(__real_pthread_rwlock_wrlock);
    __wrap_pthread_rwlock_unlock: unlocking(__real_pthread_rwlock_unlock);
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::sys::fork::holds_in_child;

    #[test]
    fn a_fork_waits_until_a_guarded_thread_has_unlocked() {
        static mut MUTEX: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
        let (locked, is_locked) = mpsc::channel();
        // SAFETY: the mutex is initialised, and its holder unlocks it.
        let holder = thread::spawn(move || unsafe {
            with_guarded_library_locks(|| {
                libc::pthread_mutex_lock(&raw mut MUTEX);
                locked.send(()).unwrap();
                thread::sleep(Duration::from_millis(100));
                libc::pthread_mutex_unlock(&raw mut MUTEX);
            });
            assert!(THREAD_LOCKS.with_borrow(Option::is_none));
        });
        is_locked.recv().unwrap();
        // SAFETY: the child has its own copy.
        assert!(holds_in_child(|| unsafe {
            libc::pthread_mutex_trylock(&raw mut MUTEX)
        } == 0));
        holder.join().unwrap();
    }

    /// The test runs in a child process, since a stuck holder would delay other tests' forks.
    #[test]
    fn a_stuck_holder_delays_one_fork_and_hangs_no_child() {
        static mut HELD: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
        static mut FREE: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;
        // SAFETY: both mutexes are initialised.
        let take = |mutex| unsafe { libc::pthread_mutex_lock(mutex) };
        assert!(holds_in_child(|| {
            let (locked, is_locked) = mpsc::channel();
            thread::spawn(move || {
                guard_library_locks();
                locked.send(take(&raw mut HELD)).unwrap();
                loop {
                    thread::park();
                }
            });
            assert_eq!(is_locked.recv(), Ok(0));
            let check = || take(&raw mut HELD) == FAILED && take(&raw mut FREE) == 0;
            let start = Instant::now();
            (0..30).all(|_| holds_in_child(check)) && start.elapsed() < 30 * UNLOCK_TIMEOUT
        }));
    }
}
