//! Tracks the directory listings that this process's beacons make, so that no beacon reports them.
//!
//! The kernel reports our listings like anyone else's, to every beacon whose mask has `open`,
//! `access` or `close_nowrite`. So each time such a beacon reads its events, it also collects the
//! directories that were listed meanwhile, and drops the read events on those. No lock is held
//! during a listing, because a listing that hangs must not block other beacons.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use crate::sys::fork::{PerProcess, lock};

type ListingLogs = Mutex<Vec<Weak<Mutex<ListingLog>>>>;

/// The log of every [`ListingTracker`] in this process.
fn all_logs() -> &'static ListingLogs {
    static LOGS: PerProcess<ListingLogs> = PerProcess::new();
    LOGS.get_or_init(ListingLogs::default)
}

/// Directories that we listed. They are kept by inode, because beacons may reach one directory by
/// different paths, and by path, because the directory may be gone by the time of the lookup.
#[derive(Debug, Default)]
pub struct ListedDirs {
    inodes: HashSet<(u64, u64)>,
    paths: HashSet<PathBuf>,
}

impl ListedDirs {
    fn add(&mut self, listing: &Listing) {
        self.inodes.extend(listing.inode);
        self.paths.insert(listing.path.clone());
    }

    fn add_all(&mut self, other: &Self) {
        self.inodes.extend(&other.inodes);
        self.paths.extend(other.paths.iter().cloned());
    }

    pub fn contains(&self, dir: &Path) -> bool {
        !self.paths.is_empty()
            && (self.paths.contains(dir) || inode(dir).is_some_and(|id| self.inodes.contains(&id)))
    }
}

fn inode(dir: &Path) -> Option<(u64, u64)> {
    fs::metadata(dir).ok().map(|meta| (meta.dev(), meta.ino()))
}

#[derive(Debug)]
struct Listing {
    inode: Option<(u64, u64)>,
    path: PathBuf,
}

/// The listings that one tracker has not collected yet.
#[derive(Debug, Default)]
struct ListingLog {
    in_progress: Vec<Arc<Listing>>,
    finished: ListedDirs,
}

/// Runs `list`, which opens, reads and closes `dir`, and records that listing for every tracker.
pub fn track<T>(dir: &Path, list: impl FnOnce() -> T) -> T {
    let logs: Vec<_> = {
        let mut all_logs = lock(all_logs());
        all_logs.retain(|log| log.strong_count() > 0);
        all_logs.iter().filter_map(Weak::upgrade).collect()
    };
    if logs.is_empty() {
        return list();
    }
    let listing = Arc::new(Listing {
        inode: inode(dir),
        path: dir.to_owned(),
    });
    for log in &logs {
        lock(log).in_progress.push(Arc::clone(&listing));
    }
    let result = list();
    for log in &logs {
        let mut log = lock(log);
        log.in_progress
            .retain(|other| !Arc::ptr_eq(other, &listing));
        log.finished.add(&listing);
    }
    result
}

/// Records every listing in this process until it is dropped.
#[derive(Debug)]
pub struct ListingTracker(Arc<Mutex<ListingLog>>);

impl ListingTracker {
    pub fn new() -> Self {
        let log = Arc::default();
        lock(all_logs()).push(Arc::downgrade(&log));
        Self(log)
    }

    /// Runs `read`, which reads inotify events, and adds to `listed` each listing that may have
    /// caused some of them.
    pub fn during_read<T>(&self, listed: &mut ListedDirs, read: impl FnOnce() -> T) -> T {
        listed.add_all(&std::mem::take(&mut lock(&self.0).finished));
        let result = read();
        // These listings overlap with `read`. They stay in the log, because the next read may get
        // more of their events.
        let log = lock(&self.0);
        listed.add_all(&log.finished);
        for listing in &log.in_progress {
            listed.add(listing);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_in_progress_is_tracked_and_blocks_no_other() {
        let (tracker, mut listed) = (ListingTracker::new(), ListedDirs::default());
        let (slow, other) = (Path::new("/no/such/slow"), Path::new("/no/such/other"));
        track(slow, || {
            track(other, || ());
            tracker.during_read(&mut listed, || ());
        });
        assert!(listed.contains(slow) && listed.contains(other));
    }
}
