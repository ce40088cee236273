//! Polls for the changes that inotify does not report: mounts, unmounts, and paths that another
//! host creates on a network file system.

use std::fs;
use std::path::PathBuf;

use super::{BACKLOG_ADVICE, Engine, Subscriber};
use crate::watch::os::disk::{self, FileTime};
use crate::watch::queue::backlog::Origin;
use crate::watch::tree::{InodeId, Node, NodeId, NodeKind, Scan};

/// Keeps an idle tick cheap, however many paths there are.
const MAX_POLLED_PER_TICK: usize = 64;

/// Cycles through the ancestors and roots, a few in each tick, to see whether a missing path has
/// appeared.
#[derive(Debug)]
pub struct Poller {
    /// The stack of nodes that this cycle has yet to check.
    remaining: Vec<NodeId>,
    cycle_started_at: FileTime,
    previous_cycle_started_at: FileTime,
}

impl Poller {
    pub fn new() -> Self {
        Self {
            remaining: Vec::new(),
            cycle_started_at: FileTime::now(),
            previous_cycle_started_at: FileTime::now(),
        }
    }
}

impl Engine {
    /// Polls the mount table and the missing paths, and expires detached nodes. It is called once
    /// in each tick, so a host that mounts all the time costs only one check for each tick.
    pub fn poll_for_changes(&mut self) {
        self.follow_mounts(self.is_in_state_run());
        self.poll_missing_paths();
        self.reporter.is_muted = self.is_in_state_run();
        self.expire_detached();
        if self.reporter.flush(Origin::Kernel) {
            self.overflow(BACKLOG_ADVICE);
        }
    }

    /// If the mount table has changed, rescans the nodes whose path now leads to another inode.
    pub(super) fn follow_mounts(&mut self, is_muted: bool) {
        let since = std::mem::replace(&mut self.mounts_checked_at, FileTime::now());
        if !self.mounts.have_changed() {
            return;
        }
        let points = self.mounts.changed_points();
        let (mut remaining, mut candidates) = (self.tops.clone(), Vec::new());
        while let Some(id) = remaining.pop() {
            candidates.push(id);
            match self.tree[id].kind {
                NodeKind::Ancestor => remaining.extend(self.tree[id].children()),
                _ => candidates.extend(self.directories_at(id, &points)),
            }
        }
        self.rescan_outdated(candidates, since, is_muted, Self::is_watch_outdated);
    }

    /// The nodes below `root` that are at any of the mount `points`, which are canonical paths.
    fn directories_at(&self, root: NodeId, points: &[PathBuf]) -> Vec<NodeId> {
        if points.is_empty() || self.tree[root].children().next().is_none() {
            return Vec::new();
        }
        let Ok(real_path) = self.tree[root].path.canonicalize() else {
            return Vec::new();
        };
        let node_at = |point: &PathBuf| {
            let mut names = point.strip_prefix(&real_path).ok()?.iter();
            names.try_fold(root, |id, name| self.tree[id].entry(name)?.node)
        };
        points.iter().filter_map(node_at).collect()
    }

    fn poll_missing_paths(&mut self) {
        let poller = &mut self.poller;
        if poller.remaining.is_empty() {
            poller.remaining.extend(&self.tops);
            poller.previous_cycle_started_at =
                std::mem::replace(&mut poller.cycle_started_at, FileTime::now());
        }
        let mut candidates = Vec::new();
        for _ in 0..MAX_POLLED_PER_TICK {
            let Some(id) = poller.remaining.pop() else {
                break;
            };
            candidates.push(id);
            if let Some(ancestor) = self
                .tree
                .get(id)
                .filter(|node| node.kind == NodeKind::Ancestor)
            {
                poller.remaining.extend(ancestor.children());
            }
        }
        let (since, is_muted) = (poller.previous_cycle_started_at, self.is_in_state_run());
        self.rescan_outdated(candidates, since, is_muted, Self::has_appeared);
    }

    /// Invalidates each of `candidates` that is outdated, with its descendants.
    fn rescan_outdated(
        &mut self,
        mut candidates: Vec<NodeId>,
        since: FileTime,
        is_muted: bool,
        is_outdated: fn(&mut Self, NodeId) -> bool,
    ) {
        candidates.retain(|&id| self.accepts_events(id) && is_outdated(self, id));
        if candidates.is_empty() {
            return;
        }
        // A queued event describes the change better than a scan can, so handle those first.
        self.read();
        self.handle_events();
        let scan = if is_muted {
            Scan::Silent
        } else {
            Scan::Since(since)
        };
        for id in candidates {
            if self.accepts_events(id) && is_outdated(self, id) {
                self.forget_contents_after_mount(id);
                self.invalidate(id, scan);
            }
        }
    }

    /// Forgets a subdirectory's names, so that those which a mount hides or reveals are not
    /// reported as deleted or created. For a root, `reconcile_root` does this.
    pub(super) fn forget_contents_after_mount(&mut self, id: NodeId) {
        if self.tree[id].kind == NodeKind::Subdirectory {
            self.forget_contents(id);
        }
    }

    /// Whether the path of `id` now leads to another inode than its watch is on. Comparing watches,
    /// unlike comparing `inode_id`, also catches a mount that happened in the middle of a scan.
    pub(super) fn is_watch_outdated(&mut self, id: NodeId) -> bool {
        let node = &self.tree[id];
        if node.watch.is_none()
            && (node.pending_scan.is_some() || node.kind == NodeKind::Subdirectory)
        {
            return false;
        }
        self.note_access(&node.path);
        let found = self.place_watch(id);
        let node = &self.tree[id];
        match found {
            Ok(watch) => {
                self.inotify.release(watch, &Subscriber::Node(id));
                node.watch != Some(watch)
            }
            Err(error) if disk::is_not_found(&error) => node.watch.is_some(),
            Err(_) => node.inode_id != node.metadata().ok().as_ref().map(InodeId::of),
        }
    }

    /// Whether the name that an ancestor waits for, or the target of a dangling symlink, exists
    /// now.
    fn has_appeared(&mut self, id: NodeId) -> bool {
        let node = &self.tree[id];
        match node.watch {
            _ if node.pending_scan.is_some() => false,
            Some(_) => node.kind == NodeKind::Ancestor && self.has_unnoticed_child(node),
            None => !node.hops.is_empty() && self.is_watch_outdated(id),
        }
    }

    fn has_unnoticed_child(&self, ancestor: &Node) -> bool {
        if ancestor.children().next().is_some() {
            return false;
        }
        self.note_access(&ancestor.path);
        fs::symlink_metadata(ancestor.path.join(&ancestor.segment().name)).is_ok()
    }
}
