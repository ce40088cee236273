//! The priority queue of the nodes that need a scan.

use std::collections::VecDeque;

use crate::watch::tree::{NodeId, NodeKind, Scan, Tree};

/// The kernel's queue is read after this many scans, so that it does not overflow meanwhile.
pub const SCAN_BATCH_SIZE: usize = 64;

/// One queue for each priority, from the highest to the lowest.
#[derive(Debug, Default)]
pub struct ScanQueue {
    /// New directories. They all go into one batch, so that overlapping rules find a new file
    /// together and report it once.
    full: Vec<NodeId>,
    /// The ancestors and roots of newly configured paths.
    new_paths: VecDeque<NodeId>,
    /// The [`Scan::Since`] scans, as after an overflow, a mount or a rename.
    rescans: VecDeque<NodeId>,
    /// The subdirectories of newly configured paths. There can be very many, so they come last.
    initial_walk: VecDeque<NodeId>,
    /// The nodes whose scan failed, oldest first.
    blocked: VecDeque<NodeId>,
}

impl ScanQueue {
    pub fn has_silent_scans(&self) -> bool {
        !(self.new_paths.is_empty() && self.initial_walk.is_empty())
    }

    pub fn has_new_paths(&self) -> bool {
        !self.new_paths.is_empty()
    }

    pub fn has_reporting_scans(&self) -> bool {
        !(self.full.is_empty() && self.rescans.is_empty())
    }

    /// Merges `scan` into the pending scan of `id`, and queues the node.
    pub fn request(&mut self, tree: &mut Tree, id: NodeId, scan: Scan) {
        let node = &mut tree[id];
        node.pending_scan = Some(
            node.pending_scan
                .map_or(scan, |pending| pending.merge(scan)),
        );
        self.enqueue(tree, id);
    }

    /// Queues `id` if it has a pending scan and is not queued already.
    pub fn enqueue(&mut self, tree: &mut Tree, id: NodeId) {
        let node = &mut tree[id];
        let Some(scan) = node.pending_scan.filter(|_| !node.is_queued) else {
            return;
        };
        node.is_queued = true;
        match (scan, node.kind) {
            (Scan::Full, _) => self.full.push(id),
            (Scan::Since(_), _) => self.rescans.push_front(id),
            (Scan::Silent, NodeKind::Subdirectory) => self.initial_walk.push_back(id),
            (Scan::Silent, _) => self.new_paths.push_back(id),
        }
    }

    /// Removes the next nodes to scan. Unless `may_report`, they are only nodes with silent scans.
    /// Unless `may_walk`, they are not those of the initial walk.
    pub fn next_batch(&mut self, tree: &mut Tree, may_report: bool, may_walk: bool) -> Vec<NodeId> {
        let mut batch = Vec::new();
        if may_report {
            batch = std::mem::take(&mut self.full);
        }
        let rescans = Some(&mut self.rescans).filter(|_| may_report);
        for queue in [
            Some(&mut self.new_paths),
            rescans,
            Some(&mut self.initial_walk).filter(|_| may_walk),
        ]
        .into_iter()
        .flatten()
        {
            let room = SCAN_BATCH_SIZE.saturating_sub(batch.len());
            batch.extend(queue.drain(..room.min(queue.len())));
        }
        batch.retain(|&id| tree.get(id).is_some());
        for &id in &batch {
            tree[id].is_queued = false;
        }
        batch
    }

    /// Keeps `scan` pending until [`Self::retry`] queues the node again.
    pub fn block(&mut self, tree: &mut Tree, id: NodeId, scan: Scan) {
        tree[id].pending_scan = Some(scan);
        if !std::mem::replace(&mut tree[id].is_blocked, true) {
            self.blocked.push_back(id);
        }
    }

    /// Queues the `count` nodes that have been blocked longest.
    pub fn retry(&mut self, tree: &mut Tree, mut count: usize) {
        while count > 0
            && let Some(id) = self.blocked.pop_front()
        {
            if tree.get(id).is_some() {
                tree[id].is_blocked = false;
                tree[id].is_retry = true;
                self.enqueue(tree, id);
                count -= 1;
            }
        }
    }
}
