//! Moves a directory's node from its old name to its new one, so that it keeps its watches.
//!
//! The kernel reports a `RENAME_EXCHANGE` of `a` and `b` with the same events as `mv a b; mv b a`.
//! So when a name that was just renamed over is itself renamed, the events do not say which of the
//! two files has left. A watched directory settles that with its own `MOVE_SELF`. Every other case
//! is checked against the disk: see `verify`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;

use inotify::EventMask;

use super::{Engine, Subscriber};
use crate::watch::mask::NAME_CHANGES;
use crate::watch::os::inbox::{KernelEvent, WatchId};
use crate::watch::tree::{NodeId, Scan};

/// Why a directory's node has no parent.
#[derive(Debug, PartialEq, Eq, Hash)]
enum DetachReason {
    /// The directory is being moved by the rename with this cookie.
    Moving(u32),
    /// Another directory was renamed to its name in this parent. So it was deleted, or is the other
    /// half of an exchange.
    Replaced(NodeId, Box<OsStr>),
}

#[derive(Debug, Default)]
struct DetachedGroup {
    /// One node for each rule and path that leads to the directory. Some may have been removed
    /// since.
    nodes: Vec<NodeId>,
    has_waited_one_tick: bool,
}

/// The nodes that have lost their names, and wait for the event that says where they went.
#[derive(Debug, Default)]
pub struct DetachedNodes(HashMap<DetachReason, DetachedGroup>);

impl DetachedNodes {
    fn add(&mut self, reason: DetachReason, id: NodeId) {
        let group = self.0.entry(reason).or_default();
        group.nodes.push(id);
        group.has_waited_one_tick = false;
    }

    /// The nodes that were renamed over at `name` in `parent`, oldest first.
    fn take_replaced(&mut self, parent: NodeId, name: &OsStr) -> Vec<NodeId> {
        let group = self.0.remove(&DetachReason::Replaced(parent, name.into()));
        group.unwrap_or_default().nodes
    }
}

impl Engine {
    /// Handles `MOVED_FROM` in the directory `id`. `later` are the events that follow it.
    pub(super) fn on_moved_from(&mut self, id: NodeId, event: &KernelEvent, later: &[KernelEvent]) {
        self.verify_later(id, &event.name);
        let Some(entry) = self.tree[id].entry(&event.name) else {
            return;
        };
        let watch = entry.node.and_then(|node| self.tree[node].watch);
        let leaving = if !entry.has_replaced
            || watch.is_some_and(|watch| is_subject_of_rename(watch, event, later))
        {
            self.tree.take_entry(id, &event.name);
            entry.node
        } else if event.change.contains(EventMask::ISDIR) {
            // The entry stays until the name has been verified against the disk.
            self.other_node_of_name(id, &event.name, entry.node)
        } else {
            None
        };
        if entry.has_replaced || self.has_several_paths(id) {
            for node in [entry.node, leaving].into_iter().flatten() {
                self.verify_subtree_later(node);
            }
        }
        if let Some(node) = leaving {
            self.detached.add(DetachReason::Moving(event.cookie), node);
        }
    }

    /// Chooses the node to move to the new name when `present`, the current node of `name`, may
    /// have stayed in an exchange. That is the node which `present` replaced, or else a new one.
    fn other_node_of_name(
        &mut self,
        id: NodeId,
        name: &OsStr,
        present: Option<NodeId>,
    ) -> Option<NodeId> {
        let replaced = self.detached.take_replaced(id, name).pop();
        let replaced = replaced.filter(|&node| self.tree.get(node).is_some());
        let other = replaced.or_else(|| present.map(|_| self.tree.add_detached(id, name)))?;
        // If it was `present` that left after all, its pending scan is needed at the new name.
        if let Some(scan) = present.and_then(|node| self.tree[node].pending_scan)
            && self.tree[other].entries().is_none()
        {
            self.scan_queue.request(&mut self.tree, other, scan);
        }
        Some(other)
    }

    /// Handles `MOVED_TO` in the directory `id`.
    pub(super) fn on_moved_to(&mut self, id: NodeId, event: &KernelEvent) {
        let name = &*event.name;
        let former = self.tree.take_entry(id, name);
        if former.is_some() {
            // These nodes were replaced earlier. No second rename followed, so they were deleted,
            // not exchanged.
            for node in self.detached.take_replaced(id, name) {
                self.drop_replaced(node);
            }
        }
        if let Some(node) = former.and_then(|entry| entry.node) {
            self.detached
                .add(DetachReason::Replaced(id, name.into()), node);
        }

        if event.change.contains(EventMask::ISDIR) {
            self.attach_moved_directory(id, name, event.cookie);
            self.verify_later(id, name);
        } else {
            self.tree.add_name(id, name.into(), false);
            let node = &mut self.tree[id];
            if former.is_some() && !node.rule.mask.wants(EventMask::MOVED_TO) {
                self.reporter.report_rewrite(node, name);
            }
        }
        if former.is_some() {
            self.tree[id].mark_replaced(name);
        }
    }

    fn attach_moved_directory(&mut self, id: NodeId, name: &OsStr, cookie: u32) {
        let rule = Arc::clone(&self.tree[id].rule);
        let moving = self.detached.0.get_mut(&DetachReason::Moving(cookie));
        let was_watched = moving.is_some();
        let attached = moving.and_then(|DetachedGroup { nodes, .. }| {
            let index = nodes
                .iter()
                .position(|&node| self.tree.attach(id, name, node))?;
            Some(nodes.remove(index))
        });
        let Some(moved) = attached else {
            let scan = self.scan_since_arrival(&self.tree[id].path.join(name));
            // A directory that was watched under another rule must not lose its watch by a rename.
            let is_watched = rule.auto_add || (rule.recurse && was_watched);
            return self.add_entry(id, name, true, is_watched.then_some(scan));
        };
        if self.has_several_paths(id) {
            self.verify_subtree_later(moved);
        }
        for below in self.tree.subtree(moved) {
            let node = &self.tree[below];
            // The new path may be excluded where the old one was not, or the reverse.
            match (node.watch.is_some(), rule.excludes_all_in(&node.path)) {
                (true, true) => self.scan_queue.request(&mut self.tree, below, Scan::Silent),
                (false, false) => {
                    let scan = self.silent_if_muted(Scan::Since(self.handled_until));
                    self.scan_queue.request(&mut self.tree, below, scan);
                }
                _ => self.scan_queue.enqueue(&mut self.tree, below),
            }
        }
    }

    /// Whether the rule of `id` also reaches that directory by another path, as through a bind
    /// mount. Each path may have different mounts below it, and a rename's events do not say which
    /// path was used.
    fn has_several_paths(&self, id: NodeId) -> bool {
        let node = &self.tree[id];
        let subscribers = node
            .watch
            .map_or(&[][..], |watch| self.inotify.subscribers(watch));
        subscribers.iter().any(|&subscriber| {
            matches!(subscriber, Subscriber::Node(other)
                if other != id && Arc::ptr_eq(&self.tree[other].rule, &node.rule))
        })
    }

    /// Drops the nodes that have been detached since the previous tick: no event will come for
    /// them. Call it once in each tick.
    pub(super) fn expire_detached(&mut self) {
        self.drop_detached_if(|group| std::mem::replace(&mut group.has_waited_one_tick, true));
    }

    pub(super) fn drop_all_detached(&mut self) {
        self.drop_detached_if(|_| true);
    }

    /// Frees the groups whose nodes have all been attached again or removed.
    pub(super) fn prune_detached(&mut self) {
        let is_alive = |&node: &NodeId| self.tree.get(node).is_some();
        self.detached
            .0
            .retain(|_, group| group.nodes.iter().any(is_alive));
    }

    fn drop_detached_if(&mut self, mut is_expired: impl FnMut(&mut DetachedGroup) -> bool) {
        let expired = self.detached.0.extract_if(|_, group| is_expired(group));
        for (reason, group) in expired.collect::<Vec<_>>() {
            for node in group.nodes {
                match reason {
                    DetachReason::Moving(_) => self.forget(node),
                    DetachReason::Replaced(..) => self.drop_replaced(node),
                }
            }
        }
    }

    fn drop_replaced(&mut self, id: NodeId) {
        if self.tree.get(id).is_some() {
            self.remove_deleted(id);
        }
    }
}

/// Whether the directory `watch` is the subject of the rename that starts with `moved_from`.
///
/// The kernel keeps the old parent locked until it has queued the subject's `MOVE_SELF`, so no
/// other change to that parent's names can come first.
fn is_subject_of_rename(watch: WatchId, moved_from: &KernelEvent, later: &[KernelEvent]) -> bool {
    let is_another_change = |event: &KernelEvent| {
        event.watch == moved_from.watch
            && event.change.intersects(NAME_CHANGES)
            && event.cookie != moved_from.cookie
    };
    later
        .iter()
        .take_while(|event| !is_another_change(event))
        .any(|event| event.watch == watch && event.change.contains(EventMask::MOVE_SELF))
}
