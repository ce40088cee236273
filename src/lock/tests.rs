//! Tests of the lock on the real kernel. The Python tests cover killed processes, git and stock
//! Salt.

use std::fs::File;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::SystemTime;

use tempfile::TempDir;

use super::*;
use crate::sys::fork::holds_in_child;

fn lock_in(folder: &TempDir, name: &str) -> Lock {
    Lock::new(folder.path().join(name)).machine("here")
}

fn fixture() -> (TempDir, Lock) {
    let folder = TempDir::new().unwrap();
    let lock = lock_in(&folder, "update.lk");
    (folder, lock)
}

/// Tries to acquire the lock, and runs `meanwhile` instead of each sleep.
fn attempt(lock: &Lock, mut meanwhile: impl FnMut(Duration)) -> Attempt {
    let mut sleep = |duration| {
        meanwhile(duration);
        Ok(())
    };
    lock.acquire_with(&mut sleep).unwrap()
}

fn take(lock: &Lock) -> LockGuard {
    match attempt(lock, |_| ()) {
        Attempt::Taken(guard) => guard,
        Attempt::Busy(holder) => panic!("{holder}"),
    }
}

fn state(lock: &Lock) -> Option<State> {
    lock.holder().unwrap().map(|holder| holder.state)
}

fn write_live_stock_lock(lock: &Lock) {
    fs::write(lock.path(), format!("{}\nhere\n", std::process::id())).unwrap();
}

#[test]
fn the_file_starts_with_stocks_lines_and_is_removed_with_the_guard() {
    let (folder, lock) = fixture();
    let guard = take(&lock);
    let expected = format!("{}\nhere\nhotpath-lock 1 held\n", std::process::id());
    assert_eq!(fs::read_to_string(lock.path()).unwrap(), expected);
    assert_eq!(guard.predecessor(), None);
    drop(guard);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_file_created_without_o_tmpfile_locks_too() {
    let (_folder, lock) = fixture();
    let create = || LockFile::create_then_fill(lock.path(), &LockContent::held(7, "here")).unwrap();
    let file = create().unwrap();
    assert!(create().is_none());
    assert_eq!(state(&lock), Some(State::Running));
    drop(file);
    assert_eq!(take(&lock).predecessor().unwrap().pid, Some(7));
}

#[test]
fn threads_that_release_or_abandon_never_overlap() {
    let (_folder, lock) = fixture();
    let (inside, turns) = (AtomicU32::new(0), AtomicU32::new(0));
    let contend = || {
        while turns.load(SeqCst) < 2000 {
            if let Attempt::Taken(guard) = attempt(&lock, |_| thread::sleep(POLL_INTERVAL / 100)) {
                let others = inside.fetch_add(1, SeqCst);
                thread::yield_now();
                inside.fetch_sub(1, SeqCst);
                assert_eq!(others, 0);
                if turns.fetch_add(1, SeqCst) % 3 == 0 {
                    guard.abandon();
                }
            }
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(contend);
        }
    });
}

#[test]
fn a_forked_child_neither_holds_nor_releases_the_lock() {
    let (_folder, lock) = fixture();
    let mut guard = Some(take(&lock));
    assert!(holds_in_child(|| !guard.take().unwrap().is_held()));
    assert!(guard.as_ref().unwrap().is_held());
    assert_eq!(state(&lock), Some(State::Running));
}

#[test]
fn a_cleared_holder_leaves_its_successor_alone() {
    let (_folder, lock) = fixture();
    let cleared = take(&lock);
    fs::remove_file(lock.path()).unwrap();
    let successor = take(&lock);
    assert!(!cleared.is_held());
    drop(cleared);
    assert!(successor.is_held());
}

#[test]
fn a_manual_lock_outlasts_its_guard() {
    let (_folder, lock) = fixture();
    take(&lock).make_manual().unwrap();
    assert!(matches!(lock.acquire(), Ok(Attempt::Busy(holder)) if holder.state == State::Manual));
}

#[test]
fn a_blank_file_is_taken_over_after_the_grace_period() {
    let (_folder, lock) = fixture();
    File::create(lock.path()).unwrap();
    let mut waited = Duration::ZERO;
    let outcome = attempt(&lock, |duration| waited += duration);
    assert!(matches!(outcome, Attempt::Taken(_)));
    assert_eq!(waited, BLANK_GRACE_PERIOD + SETTLE_TIME);
}

#[test]
fn a_blank_file_that_gets_filled_is_respected() {
    let (_folder, lock) = fixture();
    File::create(lock.path()).unwrap();
    let outcome = attempt(&lock, |_| write_live_stock_lock(&lock));
    assert!(matches!(outcome, Attempt::Busy(_)));
}

#[test]
fn we_yield_to_stock_when_both_reclaim_at_once() {
    let (_folder, lock) = fixture();
    take(&lock).abandon();
    let outcome = attempt(&lock, |_| {
        fs::remove_file(lock.path()).unwrap();
        write_live_stock_lock(&lock);
    });
    assert!(matches!(outcome, Attempt::Busy(_)));
    assert_eq!(state(&lock), Some(State::Running));
}

#[test]
fn an_interrupted_takeover_is_left_to_the_next_holder() {
    let (_folder, lock) = fixture();
    take(&lock).abandon();
    let outcome = lock.acquire_with(&mut |_| Err(io::ErrorKind::Interrupted.into()));
    assert!(outcome.is_err());
    assert!(take(&lock).predecessor().is_some());
}

#[test]
fn nothing_is_written_through_a_link() {
    let (folder, lock) = fixture();
    let other = folder.path().join("other");
    fs::write(&other, "precious").unwrap();
    std::os::unix::fs::symlink(&other, lock.path()).unwrap();
    assert!(lock.acquire().is_err());
    fs::remove_file(lock.path()).unwrap();
    fs::hard_link(&other, lock.path()).unwrap();
    assert!(take(&lock).is_held());
    assert_eq!(fs::read_to_string(&other).unwrap(), "precious");
}

const UPDATE_LOCKS: [&str; 3] = ["packed-refs.new", "refs/tags/a/b.lock", "shallow.lock"];
const CHECKOUT_LOCKS: [&str; 2] = ["index.lock", "refs/heads/main.lock"];

/// The update lock of a repository that is full of git's lock files, each `age` old.
fn repository_with_git_locks(age: Duration) -> (TempDir, Lock) {
    let (folder, lock) = fixture();
    let git_dir = folder.path().join(".git");
    let unrelated = ["refs/tags/v1", "hooks/Cargo.lock"];
    for name in UPDATE_LOCKS.iter().chain(&CHECKOUT_LOCKS).chain(&unrelated) {
        let path = git_dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = File::create(path).unwrap();
        file.set_modified(SystemTime::now() - age).unwrap();
    }
    (folder, lock.for_repository(git_dir, Operation::Update))
}

fn assert_removes(folder: &TempDir, lock: &Lock, names: &[&str]) {
    let git_dir = folder.path().join(".git");
    let mut expected: Vec<_> = names.iter().map(|name| git_dir.join(name)).collect();
    let mut removed = take(lock).removed_git_locks().to_vec();
    expected.sort();
    removed.sort();
    assert_eq!(removed, expected);
    assert!(!removed.iter().any(|path| path.exists()));
}

#[test]
fn a_death_under_either_lock_clears_all_of_gits_locks() {
    for name in ["update.lk", "checkout.lk"] {
        let (folder, lock) = repository_with_git_locks(Duration::ZERO);
        take(&lock_in(&folder, name)).abandon();
        assert_removes(
            &folder,
            &lock,
            &[&UPDATE_LOCKS[..], &CHECKOUT_LOCKS].concat(),
        );
    }
}

#[test]
fn a_running_checkout_keeps_its_git_locks() {
    let (folder, lock) = repository_with_git_locks(Duration::from_secs(3600));
    take(&lock_in(&folder, "update.lk")).abandon();
    let _checkout = take(&lock_in(&folder, "checkout.lk"));
    assert_removes(&folder, &lock, &UPDATE_LOCKS);
}

#[test]
fn without_a_dead_holder_only_old_git_locks_are_removed() {
    let (folder, lock) = repository_with_git_locks(Duration::ZERO);
    assert_removes(&folder, &lock, &[]);
    let (folder, lock) = repository_with_git_locks(Duration::from_secs(60));
    assert_removes(&folder, &lock, &UPDATE_LOCKS);
}
