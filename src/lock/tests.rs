//! The lock against the real kernel. Deaths, git and stock Salt are in the Python tests.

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

/// Asks for the lock, running `meanwhile` in place of each wait.
fn attempt(lock: &Lock, mut meanwhile: impl FnMut(Duration)) -> Attempt {
    let mut pause = |duration| {
        meanwhile(duration);
        Ok(())
    };
    lock.acquire_with(&mut pause).unwrap()
}

fn take(lock: &Lock) -> Hold {
    match attempt(lock, |_| ()) {
        Attempt::Taken(hold) => hold,
        Attempt::Busy(holder) => panic!("{holder}"),
    }
}

fn state(lock: &Lock) -> Option<State> {
    lock.holder().unwrap().map(|holder| holder.state)
}

fn write_as_living_stock(lock: &Lock) {
    fs::write(lock.path(), format!("{}\nhere\n", std::process::id())).unwrap();
}

#[test]
fn the_file_starts_as_stocks_does_and_goes_with_the_hold() {
    let (folder, lock) = fixture();
    let hold = take(&lock);
    let expected = format!("{}\nhere\nhotpath-lock 1 held\n", std::process::id());
    assert_eq!(fs::read_to_string(lock.path()).unwrap(), expected);
    assert_eq!(hold.predecessor(), None);
    drop(hold);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_file_made_in_two_steps_is_as_good() {
    let (_folder, lock) = fixture();
    let create = || LockFile::create_then_fill(lock.path(), &Record::held(7, "here")).unwrap();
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
            if let Attempt::Taken(hold) = attempt(&lock, |_| thread::sleep(POLL / 100)) {
                let others = inside.fetch_add(1, SeqCst);
                thread::yield_now();
                inside.fetch_sub(1, SeqCst);
                assert_eq!(others, 0);
                if turns.fetch_add(1, SeqCst) % 3 == 0 {
                    hold.abandon();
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
fn a_child_neither_has_nor_drops_the_lock() {
    let (_folder, lock) = fixture();
    let mut hold = Some(take(&lock));
    assert!(holds_in_child(|| !hold.take().unwrap().is_held()));
    assert!(hold.as_ref().unwrap().is_held());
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
fn a_manual_lock_outlasts_its_hold() {
    let (_folder, lock) = fixture();
    take(&lock).make_manual().unwrap();
    assert!(matches!(lock.acquire(), Ok(Attempt::Busy(it)) if it.state == State::Manual));
}

#[test]
fn a_blank_file_is_taken_after_the_grace() {
    let (_folder, lock) = fixture();
    File::create(lock.path()).unwrap();
    let mut waited = Duration::ZERO;
    let outcome = attempt(&lock, |duration| waited += duration);
    assert!(matches!(outcome, Attempt::Taken(_)));
    assert_eq!(waited, BLANK_GRACE + SETTLE);
}

#[test]
fn a_blank_file_that_gets_filled_is_respected() {
    let (_folder, lock) = fixture();
    File::create(lock.path()).unwrap();
    let outcome = attempt(&lock, |_| write_as_living_stock(&lock));
    assert!(matches!(outcome, Attempt::Busy(_)));
}

#[test]
fn we_yield_to_stock_when_both_reclaim_at_once() {
    let (_folder, lock) = fixture();
    take(&lock).abandon();
    let outcome = attempt(&lock, |_| {
        fs::remove_file(lock.path()).unwrap();
        write_as_living_stock(&lock);
    });
    assert!(matches!(outcome, Attempt::Busy(_)));
    assert_eq!(state(&lock), Some(State::Running));
}

#[test]
fn an_interrupted_takeover_is_left_to_the_next() {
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

const OF_UPDATES: [&str; 3] = ["packed-refs.new", "refs/tags/a/b.lock", "shallow.lock"];
const OF_CHECKOUTS: [&str; 2] = ["index.lock", "refs/heads/main.lock"];

/// The update lock of a repository that is full of git's lock files, each `age` old.
fn littered(age: Duration) -> (TempDir, Lock) {
    let (folder, lock) = fixture();
    let git_dir = folder.path().join(".git");
    let innocent = ["refs/tags/v1", "hooks/Cargo.lock"];
    for name in OF_UPDATES.iter().chain(&OF_CHECKOUTS).chain(&innocent) {
        let path = git_dir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = File::create(path).unwrap();
        file.set_modified(SystemTime::now() - age).unwrap();
    }
    (folder, lock.guarding(git_dir, Work::Update))
}

fn assert_removes(folder: &TempDir, lock: &Lock, names: &[&str]) {
    let git_dir = folder.path().join(".git");
    let mut expected: Vec<_> = names.iter().map(|name| git_dir.join(name)).collect();
    let mut removed = take(lock).removed().to_vec();
    expected.sort();
    removed.sort();
    assert_eq!(removed, expected);
    assert!(!removed.iter().any(|path| path.exists()));
}

#[test]
fn a_death_under_either_lock_clears_all_of_gits_locks() {
    for name in ["update.lk", "checkout.lk"] {
        let (folder, lock) = littered(Duration::ZERO);
        take(&lock_in(&folder, name)).abandon();
        assert_removes(&folder, &lock, &[&OF_UPDATES[..], &OF_CHECKOUTS].concat());
    }
}

#[test]
fn a_running_checkout_keeps_its_git_locks() {
    let (folder, lock) = littered(Duration::from_secs(3600));
    take(&lock_in(&folder, "update.lk")).abandon();
    let _checkout = take(&lock_in(&folder, "checkout.lk"));
    assert_removes(&folder, &lock, &OF_UPDATES);
}

#[test]
fn with_no_death_only_old_git_locks_go() {
    let (folder, lock) = littered(Duration::ZERO);
    assert_removes(&folder, &lock, &[]);
    let (folder, lock) = littered(Duration::from_secs(60));
    assert_removes(&folder, &lock, &OF_UPDATES);
}
