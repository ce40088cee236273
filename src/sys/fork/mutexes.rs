//! The locks that linked-in libraries take for themselves.
//!
//! libgit2 and OpenSSL guard their process-wide state with locks. One that another thread holds
//! during a fork stays locked in the child for good. So `build.rs` has the linker route their
//! locking through this file, and a fork waits for a moment in which no such lock is held.
//!
//! libgit2 holds some of its locks while it reads files, so on a hung filesystem that moment never
//! comes. A fork then goes ahead, and in the child an attempt to take one of those locks fails.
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

/// How long a fork waits for holders. They need microseconds, unless the filesystem hangs.
const HOLD_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(100);
/// libgit2 nests no more than half as many locks.
const MAX_NESTED_LOCKS: usize = 8;
/// Some of libgit2's callers take only a negative status for a failure.
const FAILED: c_int = -1;

/// The locks of a thread that has called [`guard_library_locks`].
#[derive(Default)]
pub(super) struct ThreadLocks {
    /// How many it holds, or is about to. Only the thread itself writes this.
    count: AtomicUsize,
    /// The addresses of those that it holds, and null in the other slots.
    held: [AtomicPtr<c_void>; MAX_NESTED_LOCKS],
    /// Whether a fork has given up waiting for its present locks, so that no other fork need wait.
    is_stuck: AtomicBool,
}

pub(super) type Threads = MutexGuard<'static, Vec<Weak<ThreadLocks>>>;

static THREADS: Mutex<Vec<Weak<ThreadLocks>>> = Mutex::new(Vec::new());
/// How many threads are about to fork. Meanwhile no thread takes its first lock.
static FORKS: AtomicUsize = AtomicUsize::new(0);
/// The locks that were held when this process was forked. Null if there are none, and never freed.
static ORPHANED: AtomicPtr<Vec<*mut c_void>> = AtomicPtr::new(null_mut());

thread_local! {
    static OWN: RefCell<Option<Arc<ThreadLocks>>> = const { RefCell::new(None) };
}

/// From now on, a fork waits while this thread holds one of a library's locks.
///
/// The thread must not wait on a library's condition variable, as libzmq's threads do.
pub fn guard_library_locks() {
    super::register_handlers();
    OWN.with_borrow_mut(|own| {
        own.get_or_insert_with(|| {
            let (own, mut threads) = (Arc::default(), lock(&THREADS));
            threads.retain(|thread| thread.strong_count() > 0);
            threads.push(Arc::downgrade(&own));
            own
        });
    });
}

/// As [`guard_library_locks`], but only during `work`. This is for Python's threads, which may go
/// on to call libzmq.
pub fn with_guarded_library_locks<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<ThreadLocks>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            OWN.set(self.0.take());
        }
    }
    let _restore = Restore(OWN.take());
    guard_library_locks();
    work()
}

pub(super) fn before_fork() -> Threads {
    FORKS.fetch_add(1, SeqCst);
    let (threads, start) = (lock(&THREADS), Instant::now());
    for holder in threads.iter().filter_map(Weak::upgrade) {
        while holder.count.load(SeqCst) > 0 && !holder.is_stuck.load(SeqCst) {
            if start.elapsed() > HOLD_TIMEOUT {
                holder.is_stuck.store(true, SeqCst);
            }
            thread::sleep(PAUSE);
        }
    }
    threads
}

pub(super) fn after_fork_in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

pub(super) fn after_fork_in_child(threads: &Threads) {
    FORKS.store(0, SeqCst);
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
    /// Counts one more lock. Before the first, this waits for any fork to end.
    fn enter(&self) {
        let count = self.count.load(Relaxed);
        if count > 0 {
            return self.count.store(count.saturating_add(1), Relaxed);
        }
        self.is_stuck.store(false, Relaxed);
        self.count.store(1, SeqCst);
        while FORKS.load(SeqCst) > 0 {
            self.count.store(0, SeqCst);
            thread::sleep(PAUSE);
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

/// Does nothing on a thread that is not guarded, or that is ending.
fn with_own(action: impl FnOnce(&ThreadLocks)) {
    let _ = OWN.try_with(|own| own.try_borrow().map(|own| own.as_deref().map(action)));
}

fn locking(address: *mut c_void, lock: impl FnOnce() -> c_int) -> c_int {
    if is_orphaned(address) {
        return FAILED;
    }
    with_own(ThreadLocks::enter);
    let status = lock();
    with_own(|own| match status {
        0 => own.replace_held(null_mut(), address),
        _ => own.leave(),
    });
    status
}

fn unlocking(address: *mut c_void, unlock: impl FnOnce() -> c_int) -> c_int {
    if is_orphaned(address) {
        return FAILED;
    }
    let status = unlock();
    with_own(|own| {
        own.replace_held(address, null_mut());
        own.leave();
    });
    status
}

macro_rules! wrap {
    ($($wrapper:ident: $around:ident($real:ident);)*) => {$(
        unsafe extern "C" {
            fn $real(lock: *mut c_void) -> c_int;
        }

        // If it were exported, another library's wrapper could take its place.
        std::arch::global_asm!(concat!(".hidden ", stringify!($wrapper)));

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $wrapper(lock: *mut c_void) -> c_int {
            // SAFETY: the caller meant to make this call.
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
    fn a_fork_waits_until_a_watched_thread_has_let_go() {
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
            assert!(OWN.with_borrow(Option::is_none));
        });
        is_locked.recv().unwrap();
        // SAFETY: the child has its own copy.
        assert!(holds_in_child(|| unsafe {
            libc::pthread_mutex_trylock(&raw mut MUTEX)
        } == 0));
        holder.join().unwrap();
    }

    /// It runs in a process of its own, since a stuck holder would delay other tests' forks.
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
            (0..30).all(|_| holds_in_child(check)) && start.elapsed() < 30 * HOLD_TIMEOUT
        }));
    }
}
