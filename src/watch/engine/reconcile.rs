//! The second half of a scan: updates the tree from a [`ScanResult`], and reports the difference.

use std::fs::Metadata;

use super::listing::vanished;
use super::lookahead::Lookahead;
use super::roots::Departure;
use super::scan::ScanResult;
use super::scan_queue::SCAN_BATCH_SIZE;
use super::{BACKLOG_ADVICE, Engine, SyncState};
use crate::sys::fork::lock;
use crate::watch::os::disk::{FileTime, ListedEntry};
use crate::watch::queue::backlog::Origin;
use crate::watch::queue::outbox::is_out_of_watches;
use crate::watch::tree::{InodeId, NodeId, NodeKind, Scan};

/// Listing this many names takes about as long as the rest of a scan.
const NAMES_PER_SCAN: usize = 32;

impl Engine {
    /// Runs one batch of scans. Returns the work done, in units of one small directory's scan.
    pub(super) fn run_scan_batch(&mut self) -> usize {
        let may_report = self.may_report();
        let is_repair = may_report && self.sync_state != SyncState::InSync;
        if is_repair {
            self.sync_state = SyncState::Repairing;
        }
        let checks = self.check_names();
        if !checks.is_empty() {
            self.read();
        }
        let may_walk = self.may_walk();
        let batch = self
            .scan_queue
            .next_batch(&mut self.tree, may_report, may_walk);
        let mut work = 1;
        let mut results = Vec::with_capacity(batch.len());
        for chunk in batch.chunks(SCAN_BATCH_SIZE) {
            for &id in chunk {
                if self.can_be_scanned(id) {
                    let found = self.scan_path(id);
                    // Ancestors and roots do not count: they are few, and all must be watched in
                    // the first tick.
                    work += usize::from(self.tree[id].kind == NodeKind::Subdirectory);
                    work += found.names.as_ref().map_or(0, Vec::len) / NAMES_PER_SCAN;
                    results.push((id, found));
                }
            }
            self.read();
        }

        let events = std::mem::take(&mut self.unhandled.events);
        let lookahead = Lookahead::new(&events);
        self.apply_checks(checks, &lookahead);
        for (id, found) in results {
            if self.tree.get(id).is_none() {
                self.discard(id, found);
            } else if self.is_about_to_move(id, &lookahead) {
                // The path has changed meanwhile, so the scan may have seen another directory.
                self.discard(id, found);
                self.scan_queue.enqueue(&mut self.tree, id);
            } else {
                self.reconcile(id, found, &lookahead);
            }
        }
        self.unhandled.events = events;

        let was_over_bound = lock(&self.reporter.outbox).backlog.is_over_bound();
        let origin = if is_repair {
            Origin::Repair
        } else {
            Origin::Scan
        };
        if self.reporter.flush(origin) && was_over_bound {
            // One batch of scans may take the backlog over its bound. A second one is an overflow,
            // or the deferred changes could grow without limit.
            self.overflow(BACKLOG_ADVICE);
        }
        work
    }

    /// Whether `id` can be scanned now. A node that is detached or has a stale parent cannot, and
    /// is queued again when that ends. An excluded directory loses its watch and contents here.
    fn can_be_scanned(&mut self, id: NodeId) -> bool {
        let Some(node) = self.tree.get(id).filter(|node| node.pending_scan.is_some()) else {
            return false;
        };
        if node.kind == NodeKind::Subdirectory && node.rule.excludes_all_in(&node.path) {
            self.tree[id].pending_scan = None;
            self.unwatch(id);
            self.forget_contents(id);
            return false;
        }
        self.tree.is_attached(id)
            && !node
                .parent()
                .is_some_and(|parent| self.tree[parent].is_stale)
    }

    /// Whether an unhandled event creates, deletes or renames any component of the path of `id`.
    pub(super) fn is_about_to_move(&self, id: NodeId, lookahead: &Lookahead) -> bool {
        self.tree.ancestry(id).any(|node| {
            node.parent()
                .is_some_and(|parent| lookahead.changes_name(self.tree[parent].watch, node.name()))
        })
    }

    fn reconcile(&mut self, id: NodeId, found: ScanResult, lookahead: &Lookahead) {
        self.note_access(&self.tree[id].path);
        let was_watched = self.tree[id].watch.is_some();
        self.unwatch(id);
        let node = &mut self.tree[id];
        (node.watch, node.hops) = (found.watch, found.hops);
        let scan = node
            .pending_scan
            .take()
            .expect("only nodes with a pending scan are scanned");
        self.reporter.is_muted = scan == Scan::Silent;
        node.is_stale = false;

        let mut names = found.names;
        if let Some(names) = &mut names {
            lookahead.rewind(node, names);
        }
        let has_no_error = found.error.is_none();
        // Without a watch, the retries still find the changes to a file or to an ancestor's names.
        let is_visible = names.is_some() || found.meta.as_ref().is_some_and(|meta| !meta.is_dir());
        self.obstacles.remove(&id);
        self.is_inventory_outdated |= node.rule.audit.catch_up && (has_no_error || !node.is_retry);
        match node.kind {
            NodeKind::Ancestor if has_no_error || names.is_some() => {
                node.inode_id = found.meta.as_ref().map(InodeId::of);
                if !was_watched {
                    self.invalidate_replaced_children(id, scan);
                }
                self.reconcile_ancestor(id, names.take().unwrap_or_default(), scan);
            }
            NodeKind::Root if has_no_error || found.meta.is_some() => {
                self.reconcile_root(id, found.meta.as_ref(), scan, lookahead);
            }
            // The directory is gone. Its parent's next events will say where it went.
            NodeKind::Subdirectory if has_no_error && names.is_none() => {
                node.pending_scan = Some(scan);
            }
            _ => {}
        }
        if let Some(names) = names {
            self.reconcile_directory(id, names, scan);
        }

        let is_retry = std::mem::take(&mut self.tree[id].is_retry);
        if let Some(error) = found.error {
            self.retry_later(id, scan, found.meta.as_ref());
            lock(&self.reporter.outbox).cannot_watch(&self.tree[id].path, &error);
            if !is_visible && !is_out_of_watches(&error) {
                self.obstacles.insert(id, error);
            }
        } else if is_retry {
            // The obstacle, such as the limit on watches, has probably gone for other nodes too.
            self.scan_queue.retry(&mut self.tree, 2);
        }
        for child in self.tree[id].children().collect::<Vec<_>>() {
            self.scan_queue.enqueue(&mut self.tree, child);
        }
    }

    /// Blocks `id` until a retry, with a scan that will not repeat what this one has reported.
    fn retry_later(&mut self, id: NodeId, scan: Scan, meta: Option<&Metadata>) {
        let node = &self.tree[id];
        let later = match meta {
            _ if node.is_unscanned() => scan,
            Some(meta) if !meta.is_dir() => Scan::Since(FileTime::after_ctime(meta)),
            _ if scan == Scan::Silent || node.kind == NodeKind::Ancestor => {
                Scan::Since(FileTime::now())
            }
            _ => scan,
        };
        self.scan_queue.block(&mut self.tree, id, later);
    }

    /// Invalidates the children of the ancestor `id` whose inode has changed. The ancestor had no
    /// watch, so no event reported that.
    fn invalidate_replaced_children(&mut self, id: NodeId, scan: Scan) {
        for child in self.tree[id].children().collect::<Vec<_>>() {
            let node = &self.tree[child];
            if node.inode_id != node.metadata().ok().as_ref().map(InodeId::of) {
                self.invalidate(child, scan);
            }
        }
    }

    fn reconcile_ancestor(&mut self, id: NodeId, mut names: Vec<ListedEntry>, scan: Scan) {
        let ancestor = &mut self.tree[id];
        ancestor.is_literal |= names
            .iter()
            .any(|listed| *listed.name == ancestor.segment().name);
        names.retain(|listed| ancestor.looks_for(&listed.name));
        ancestor.mark_listed(0);
        for name in vanished(ancestor, &names) {
            self.remove_from_ancestor(id, &name, Departure::Deleted);
        }
        for ListedEntry { name, is_dir } in names {
            if self.tree[id].entry(&name).is_none() {
                let child = self.tree.add_child(id, &name, is_dir);
                self.tree[child].pending_scan = Some(scan);
            }
        }
    }
}
