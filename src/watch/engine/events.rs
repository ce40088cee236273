//! Applies inotify events to the tree, in the order in which the kernel queued them.

use std::ffi::OsStr;
use std::path::Path;

use inotify::EventMask;

use super::{BACKLOG_ADVICE, Engine, Subscriber, Unhandled};
use crate::watch::mask::{NAME_CHANGES, READS};
use crate::watch::os::disk::{self, FileTime};
use crate::watch::os::inbox::KernelEvent;
use crate::watch::queue::backlog::Origin;
use crate::watch::tree::{NodeId, NodeKind, Scan};

impl Engine {
    pub(super) fn handle_events(&mut self) {
        let unhandled = std::mem::take(&mut self.unhandled);
        if let Some(runs) = &mut self.state_runs {
            runs.forget_dead();
        }
        let mut subscribers = Vec::new();
        for (index, event) in unhandled.events.iter().enumerate() {
            if event.change.contains(EventMask::Q_OVERFLOW) {
                self.overflow("raise the sysctl fs.inotify.max_queued_events");
                continue;
            }
            self.reporter.is_muted = self.is_in_state_run();
            self.reporter.moved_from = self.rename_sources.find(event);
            subscribers.extend_from_slice(self.inotify.subscribers(event.watch));
            for subscriber in subscribers.drain(..) {
                match subscriber {
                    Subscriber::Node(id) if self.accepts_events(id) => {
                        self.on_node_event(id, &unhandled, index);
                    }
                    Subscriber::SymlinkHop(id) if self.accepts_events(id) => {
                        self.on_hop_event(id, event);
                    }
                    Subscriber::StateRuns => self.on_job_folder_event(event),
                    Subscriber::Node(_) | Subscriber::SymlinkHop(_) => {}
                }
            }
            self.reporter.moved_from = None;
            if self.reporter.flush(Origin::Kernel) {
                self.overflow(BACKLOG_ADVICE);
            }
        }
        self.prune_detached();
        self.handled_until = unhandled.emptied_at.unwrap_or(self.handled_until);
    }

    /// Whether the node `id` still exists and is not stale.
    pub(super) fn accepts_events(&self, id: NodeId) -> bool {
        self.tree.get(id).is_some_and(|node| !node.is_stale)
    }

    /// Returns `scan`, or a silent scan if the current event happened during a state run.
    pub(super) fn silent_if_muted(&self, scan: Scan) -> Scan {
        if self.reporter.is_muted {
            Scan::Silent
        } else {
            scan
        }
    }

    /// The scan that reports what has changed since an existing file or directory was moved or
    /// linked to `path`.
    pub(super) fn scan_since_arrival(&self, path: &Path) -> Scan {
        self.note_access(&path.into());
        // A rename sets the ctime of what it moves. So the ctime is the time of arrival, unless a
        // later write has set both ctime and mtime.
        let arrived_at = disk::lstat(path)
            .ok()
            .filter(|meta| meta.is_symlink() || FileTime::ctime(meta) > FileTime::mtime(meta))
            .map(|meta| FileTime::ctime(&meta));
        self.silent_if_muted(Scan::Since(arrived_at.unwrap_or(self.handled_until)))
    }

    fn on_job_folder_event(&mut self, event: &KernelEvent) {
        if event.change.contains(EventMask::IGNORED) {
            self.unwatch_state_runs();
        } else if let Some(runs) = &mut self.state_runs {
            runs.on_event(event.change, &event.name);
        }
    }

    /// Invalidates `id` if a name that its symlink resolves through has changed.
    fn on_hop_event(&mut self, id: NodeId, event: &KernelEvent) {
        let mut hops = self.tree[id].hops.iter();
        if event.change.intersects(NAME_CHANGES)
            && let Some(hop) = hops
                .find(|hop| hop.watch == event.watch && hop.path.file_name() == Some(&event.name))
        {
            self.invalidate(id, self.scan_since_arrival(&hop.path));
        }
    }

    fn on_node_event(&mut self, id: NodeId, unhandled: &Unhandled, index: usize) {
        let event = &unhandled.events[index];
        let node = &self.tree[id];
        if event.change.intersects(READS)
            && unhandled.own_reads.contains(&node.path_of(&event.name))
        {
            return;
        }
        self.rename_sources.note(&node.path, event);
        self.note_change(id, &event.name, event.change);
        match self.tree[id].kind {
            _ if event.name.is_empty() => self.on_self_event(id, event.change),
            NodeKind::Ancestor => self.on_ancestor_event(id, event),
            _ => self.on_directory_event(id, event, &unhandled.events[index + 1..]),
        }
    }

    /// Handles an event without a name, which is about the watched inode itself.
    fn on_self_event(&mut self, id: NodeId, change: EventMask) {
        let node = &mut self.tree[id];
        let is_reported = match node.kind {
            NodeKind::Ancestor => false,
            // These events are about the inode. The parent's events say what became of the path.
            NodeKind::Root => !change
                .intersects(EventMask::DELETE_SELF | EventMask::MOVE_SELF | EventMask::IGNORED),
            NodeKind::Subdirectory => true,
        };
        if is_reported {
            self.reporter.report_self(node, change);
        }
        if node.is_detached() && change.intersects(EventMask::MOVE_SELF | EventMask::IGNORED) {
            // `MOVED_TO` would have come by now, so the directory has left the tree or was deleted.
            self.forget(id);
        } else if change.contains(EventMask::UNMOUNT) {
            self.forget_contents_after_mount(id);
        } else if change.contains(EventMask::IGNORED) {
            // The kernel has removed the watch. After an unmount, another inode is at the path.
            self.unwatch(id);
            self.invalidate(id, self.silent_if_muted(Scan::Since(self.handled_until)));
        }
    }

    /// Handles an event for a name in a root or a subdirectory. `later` are the events that follow
    /// it.
    fn on_directory_event(&mut self, id: NodeId, event: &KernelEvent, later: &[KernelEvent]) {
        let (name, change) = (&*event.name, event.change);
        if change.intersects(EventMask::CREATE | EventMask::DELETE)
            && let Some(child) = self.tree.take_entry(id, name).and_then(|entry| entry.node)
        {
            self.remove_deleted(child);
        }
        let node = &mut self.tree[id];
        if change.intersects(NAME_CHANGES)
            || !node.rule.mask.excl_unlink
            || node.entry(name).is_some()
        {
            self.reporter.report_entry(node, name, change);
        }

        if change.contains(EventMask::CREATE) {
            let is_dir = change.contains(EventMask::ISDIR);
            let is_watched = is_dir && node.rule.auto_add;
            let scan = is_watched.then(|| self.silent_if_muted(Scan::Full));
            self.add_entry(id, name, is_dir, scan);
        } else if change.contains(EventMask::MOVED_FROM) {
            self.on_moved_from(id, event, later);
        } else if change.contains(EventMask::MOVED_TO) {
            self.on_moved_to(id, event);
        }
    }

    /// Removes the node of a deleted directory, and reports the end of its watch. The kernel would
    /// delay those events for as long as the directory is in use.
    pub(super) fn remove_deleted(&mut self, id: NodeId) {
        if self.tree[id].is_stale && self.tree[id].pending_scan != Some(Scan::Silent) {
            // The node was stale, so the deletions of its contents were not reported.
            self.report_contents(id, EventMask::DELETE);
        }
        let node = &mut self.tree[id];
        if node.watch.is_some() {
            self.reporter.report_self(node, EventMask::DELETE_SELF);
            self.reporter.report_self(node, EventMask::IGNORED);
        }
        self.forget(id);
    }

    /// Adds `name` to the directory `id`. With a `scan`, the name gets a node, which is queued for
    /// that scan.
    pub(super) fn add_entry(&mut self, id: NodeId, name: &OsStr, is_dir: bool, scan: Option<Scan>) {
        if let Some(scan) = scan {
            let child = self.tree.add_child(id, name, is_dir);
            self.scan_queue.request(&mut self.tree, child, scan);
        } else {
            self.tree.add_name(id, name.into(), is_dir);
        }
    }
}
