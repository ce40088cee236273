//! Tells the directory listings of this process's beacons from everyone else's.
//!
//! The kernel reports our listing like any other, to every beacon that asks for `open`, `access`
//! or `close_nowrite`. So each read of such a beacon's events comes with the listings that may have
//! caused some. No lock is held during a listing: one that hangs must stop no other beacon.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use crate::sys::fork::{PerProcess, lock};

type Inboxes = Mutex<Vec<Weak<Mutex<Inbox>>>>;

fn inboxes() -> &'static Inboxes {
    static INBOXES: PerProcess<Inboxes> = PerProcess::new();
    INBOXES.get_or_init(Inboxes::default)
}

/// Directories that we listed: by inode, as beacons may reach one by different paths, and by path,
/// as one may be gone by the time that we ask.
#[derive(Debug, Default)]
pub struct Listed {
    inodes: HashSet<(u64, u64)>,
    paths: HashSet<PathBuf>,
}

impl Listed {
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

#[derive(Debug, Default)]
struct Inbox {
    under_way: Vec<Arc<Listing>>,
    finished: Listed,
}

/// Runs `list`, which opens, reads and closes `dir`.
pub fn listing<T>(dir: &Path, list: impl FnOnce() -> T) -> T {
    let listeners: Vec<_> = {
        let mut inboxes = lock(inboxes());
        inboxes.retain(|inbox| inbox.strong_count() > 0);
        inboxes.iter().filter_map(Weak::upgrade).collect()
    };
    if listeners.is_empty() {
        return list();
    }
    let listing = Arc::new(Listing {
        inode: inode(dir),
        path: dir.to_owned(),
    });
    for inbox in &listeners {
        lock(inbox).under_way.push(Arc::clone(&listing));
    }
    let result = list();
    for inbox in &listeners {
        let mut inbox = lock(inbox);
        inbox.under_way.retain(|it| !Arc::ptr_eq(it, &listing));
        inbox.finished.add(&listing);
    }
    result
}

/// Hears of each listing for as long as it lives.
#[derive(Debug)]
pub struct Listener(Arc<Mutex<Inbox>>);

impl Listener {
    pub fn new() -> Self {
        let inbox = Arc::default();
        lock(inboxes()).push(Arc::downgrade(&inbox));
        Self(inbox)
    }

    /// Runs `read`, and adds to `listed` each listing whose events it may have got.
    pub fn reading<T>(&self, listed: &mut Listed, read: impl FnOnce() -> T) -> T {
        listed.add_all(&std::mem::take(&mut lock(&self.0).finished));
        let result = read();
        // These overlap with `read`, so the next one may get more of their events.
        let inbox = lock(&self.0);
        listed.add_all(&inbox.finished);
        for listing in &inbox.under_way {
            listed.add(listing);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_that_has_not_ended_is_known_and_holds_up_nobody() {
        let (listener, mut listed) = (Listener::new(), Listed::default());
        let (slow, other) = (Path::new("/no/such/slow"), Path::new("/no/such/other"));
        listing(slow, || {
            listing(other, || ());
            listener.reading(&mut listed, || ());
        });
        assert!(listed.contains(slow) && listed.contains(other));
    }
}
