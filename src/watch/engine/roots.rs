//! Reports the files and directories that appear at a configured path, leave it, or replace each
//! other.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use inotify::EventMask;

use super::Engine;
use super::lookahead::Lookahead;
use crate::watch::mask::with_dir_flag;
use crate::watch::os::inbox::KernelEvent;
use crate::watch::tree::{Arrival, InodeId, NodeId, NodeKind, Scan};

/// How the inode at a root's path left it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Deleted,
    Moved,
    Replaced,
}

impl Engine {
    /// Handles an event for a name in an ancestor of a root.
    pub(super) fn on_ancestor_event(&mut self, id: NodeId, event: &KernelEvent) {
        let (name, change) = (&*event.name, event.change);
        if !self.tree[id].looks_for(name) {
            return;
        }
        let known = self.tree[id].entry(name).and_then(|entry| entry.node);
        let is_dir = change.contains(EventMask::ISDIR);
        if change.contains(EventMask::DELETE) {
            self.remove_from_ancestor(id, name, Departure::Deleted);
        } else if change.contains(EventMask::MOVED_FROM) {
            self.verify_later(id, name);
            // Right after a rename over `name`, this may be the second half of an exchange.
            let has_replaced = self.tree[id]
                .entry(name)
                .is_some_and(|entry| entry.has_replaced);
            if !has_replaced || known.is_some_and(|child| self.accepts_events(child)) {
                self.remove_from_ancestor(id, name, Departure::Moved);
            }
        } else if change.contains(EventMask::CREATE) {
            self.remove_from_ancestor(id, name, Departure::Moved);
            let child = self.tree.add_child(id, name, is_dir);
            self.report_arrival(child, change, Arrival::Created { is_closed: false });
            let scan = if is_dir {
                self.silent_if_muted(Scan::Full)
            } else {
                // The new name may be a symlink, whose target is not new.
                self.scan_since_arrival(&self.tree[child].path)
            };
            self.scan_queue.request(&mut self.tree, child, scan);
        } else if change.contains(EventMask::MOVED_TO) {
            let child = known.unwrap_or_else(|| self.tree.add_child(id, name, is_dir));
            if known.is_some() {
                self.tree[id].mark_replaced(name);
            }
            if self.tree[child].kind == NodeKind::Root {
                let over_another = known.is_some() || self.tree[id].has_lost_root;
                self.report_departure(child, Departure::Replaced);
                self.report_arrival(
                    child,
                    change,
                    Arrival::Renamed {
                        is_dir,
                        over_another,
                    },
                );
            }
            self.invalidate(child, self.scan_since_arrival(&self.tree[child].path));
        } else if let Some(child) = known
            && change.contains(EventMask::CLOSE_WRITE)
            && let Some(Arrival::Created { is_closed }) = &mut self.tree[child].arrival
        {
            *is_closed = true;
        }
    }

    fn report_arrival(&mut self, id: NodeId, change: EventMask, arrival: Arrival) {
        let node = &mut self.tree[id];
        if node.kind == NodeKind::Root
            && (change.contains(EventMask::ISDIR) || !node.rule.mask.onlydir)
        {
            node.arrival = Some(arrival);
            node.moved_from.clone_from(&self.reporter.moved_from);
            self.reporter.report_self(node, change);
        }
    }

    /// Removes `name` from the ancestor `id`, and reports the departure of every root below that
    /// name.
    pub(super) fn remove_from_ancestor(&mut self, id: NodeId, name: &OsStr, departure: Departure) {
        let Some(child) = self.tree.take_entry(id, name).and_then(|entry| entry.node) else {
            return;
        };
        let ancestor = &mut self.tree[id];
        ancestor.has_lost_root |= ancestor.segment().name == name;
        for below in self.tree.subtree(child) {
            if self.tree[below].kind == NodeKind::Root {
                self.report_departure(below, departure);
            }
        }
        self.forget(child);
    }

    /// Reports that the inode at the root `id` has left that path.
    fn report_departure(&mut self, id: NodeId, departure: Departure) {
        let node = &mut self.tree[id];
        let (inode_id, arrival) = (node.inode_id.take(), node.arrival.take());
        if let Some(Arrival::Created { is_closed: true } | Arrival::Renamed { is_dir: false, .. }) =
            arrival
        {
            self.reporter.report_rewrite(node, OsStr::new(""));
        }
        let (path_change, inode_change) = match departure {
            Departure::Deleted => (EventMask::DELETE, EventMask::DELETE_SELF),
            Departure::Moved => (EventMask::MOVED_FROM, EventMask::MOVE_SELF),
            Departure::Replaced => (EventMask::empty(), EventMask::DELETE_SELF),
        };
        if inode_id.is_some() || arrival.is_some() {
            let is_dir =
                inode_id.map_or(node.pending_scan == Some(Scan::Full), |inode| inode.is_dir);
            self.reporter
                .report_self(node, with_dir_flag(path_change, is_dir));
        }
        if inode_id.is_some() {
            self.reporter.report_self(node, inode_change);
            self.reporter.report_self(node, EventMask::IGNORED);
        }
    }

    /// Compares the inode that a scan found at the root `id` with the previous one, and reports the
    /// difference.
    pub(super) fn reconcile_root(
        &mut self,
        id: NodeId,
        found: Option<&Metadata>,
        scan: Scan,
        lookahead: &Lookahead,
    ) {
        let Some(meta) = found else {
            self.report_departure(id, Departure::Deleted);
            return self.forget_contents(id);
        };
        if scan == Scan::Silent && self.tree[id].is_unscanned() {
            self.catch_up_root(id, meta);
        }
        self.note_scanned(id, OsStr::new(""), meta, scan);
        self.reporter.moved_from = self.tree[id].moved_from.take();
        self.compare_root(id, meta, scan, lookahead);
        self.reporter.moved_from = None;
    }

    fn compare_root(&mut self, id: NodeId, meta: &Metadata, scan: Scan, lookahead: &Lookahead) {
        let inode_id = InodeId::of(meta);
        let former = self.tree[id].inode_id;
        if former == Some(inode_id) {
            if let (Scan::Since(since), false) = (scan, inode_id.is_dir) {
                self.report_if_changed(id, OsStr::new(""), meta, since);
            }
            return;
        }

        let arrival = self.tree[id].arrival.take();
        self.report_departure(id, Departure::Replaced);
        self.forget_contents(id);
        self.tree[id].inode_id = Some(inode_id);
        let replaces = former.is_some()
            || matches!(
                arrival,
                Some(Arrival::Renamed {
                    over_another: true,
                    ..
                })
            );
        let node = &mut self.tree[id];
        let is_announced = match arrival {
            Some(Arrival::Created { .. }) => true,
            Some(Arrival::Renamed { .. }) => node.rule.mask.wants(EventMask::MOVED_TO),
            None => false,
        };
        if !is_announced && (inode_id.is_dir || !replaces) {
            self.reporter
                .report_self(node, with_dir_flag(EventMask::CREATE, inode_id.is_dir));
        }
        if replaces && !inode_id.is_dir {
            self.reporter.report_self(node, EventMask::ATTRIB);
        }
        match arrival {
            _ if inode_id.is_dir => {}
            // Neither a symlink nor a hard link, so the file started empty and its creator will
            // close it.
            Some(Arrival::Created { is_closed }) if node.hops.is_empty() && meta.nlink() == 1 => {
                self.report_first_write(id, meta, is_closed, lookahead);
            }
            _ => self.reporter.report_rewrite(node, OsStr::new("")),
        }
    }

    /// Reports what was done to a new file before its own watch was in place.
    fn report_first_write(
        &mut self,
        id: NodeId,
        meta: &Metadata,
        is_closed: bool,
        lookahead: &Lookahead,
    ) {
        let node = &self.tree[id];
        let ancestor = &self.tree[node.parent().expect("a new root is in a directory")];
        let is_written = meta.len() > 0 || ancestor.has_lost_root;
        let is_closed = is_closed
            || (lookahead.closes(ancestor.watch, node.name())
                && !lookahead.closes(node.watch, OsStr::new("")));
        if is_written {
            self.reporter
                .report_self(&mut self.tree[id], EventMask::MODIFY);
        }
        if is_closed {
            self.reporter
                .report_self(&mut self.tree[id], EventMask::CLOSE_WRITE);
        }
        self.report_attributes(id, OsStr::new(""), meta);
    }
}
