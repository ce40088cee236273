//! Tracks the listings and file reads of this process's beacons, so that no beacon reports them.
//!
//! The kernel reports our reads like anyone else's, to every beacon whose mask has `open`, `access`
//! or `close_nowrite`. So each time such a beacon takes its events, it also collects the paths that
//! were read meanwhile, and drops the read events on those. No lock is held during a read, because
//! one that hangs must not block other beacons.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use crate::sys::fork::{PerProcess, lock};

type ReadLogs = Mutex<Vec<Weak<Mutex<ReadLog>>>>;

/// The log of every [`ReadTracker`] in this process.
fn all_logs() -> &'static ReadLogs {
    static LOGS: PerProcess<ReadLogs> = PerProcess::new();
    LOGS.get_or_init(ReadLogs::default)
}

/// Files and directories that we read. They are kept by inode, because beacons may reach one by
/// different paths, and by path, because it may be gone by the time of the lookup.
#[derive(Debug, Default)]
pub struct ReadPaths {
    inodes: HashSet<(u64, u64)>,
    paths: HashSet<PathBuf>,
}

impl ReadPaths {
    fn add(&mut self, read: &Read) {
        self.inodes.extend(read.inode);
        self.paths.insert(read.path.clone());
    }

    fn add_all(&mut self, other: &Self) {
        self.inodes.extend(&other.inodes);
        self.paths.extend(other.paths.iter().cloned());
    }

    pub fn contains(&self, path: &Path) -> bool {
        !self.paths.is_empty()
            && (self.paths.contains(path)
                || inode(path).is_some_and(|id| self.inodes.contains(&id)))
    }
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|meta| (meta.dev(), meta.ino()))
}

#[derive(Debug)]
struct Read {
    inode: Option<(u64, u64)>,
    path: PathBuf,
}

/// The reads that one tracker has not collected yet.
#[derive(Debug)]
struct ReadLog {
    in_progress: Vec<Arc<Read>>,
    finished: ReadPaths,
    collector: Waker,
}

/// Runs `function`, which opens, reads and closes `path`, and records that for every tracker.
pub fn track<T>(path: &Path, function: impl FnOnce() -> T) -> T {
    let logs: Vec<_> = {
        let mut all_logs = lock(all_logs());
        all_logs.retain(|log| log.strong_count() > 0);
        all_logs.iter().filter_map(Weak::upgrade).collect()
    };
    if logs.is_empty() {
        return function();
    }
    let read = Arc::new(Read {
        inode: inode(path),
        path: path.to_owned(),
    });
    for log in &logs {
        lock(log).in_progress.push(Arc::clone(&read));
    }
    let result = function();
    for log in &logs {
        let mut log = lock(log);
        log.in_progress.retain(|other| !Arc::ptr_eq(other, &read));
        log.finished.add(&read);
        log.collector.wake_by_ref();
    }
    result
}

/// Records every read in this process until it is dropped.
#[derive(Debug)]
pub struct ReadTracker(Arc<Mutex<ReadLog>>);

impl ReadTracker {
    /// `collector` is woken after each read. Until that is collected, it hides other processes'
    /// reads of the same path too.
    pub fn new(collector: Waker) -> Self {
        let log = Arc::new(Mutex::new(ReadLog {
            in_progress: Vec::new(),
            finished: ReadPaths::default(),
            collector,
        }));
        lock(all_logs()).push(Arc::downgrade(&log));
        Self(log)
    }

    /// Runs `take_events`, and adds to `paths` each read that may have caused some of those events.
    pub fn collect<T>(&self, paths: &mut ReadPaths, take_events: impl FnOnce() -> T) -> T {
        paths.add_all(&std::mem::take(&mut lock(&self.0).finished));
        let result = take_events();
        // These reads overlap with `take_events`. They stay in the log, because the next call may
        // get more of their events.
        let log = lock(&self.0);
        paths.add_all(&log.finished);
        for read in &log.in_progress {
            paths.add(read);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_in_progress_is_tracked_and_blocks_no_other() {
        let (tracker, mut paths) = (
            ReadTracker::new(Waker::noop().clone()),
            ReadPaths::default(),
        );
        let (slow, other) = (Path::new("/no/such/slow"), Path::new("/no/such/other"));
        track(slow, || {
            track(other, || ());
            tracker.collect(&mut paths, || ());
        });
        assert!(paths.contains(slow) && paths.contains(other));
    }
}
