//! Follows a directory's node from its old name to its new one.
//!
//! The kernel reports `RENAME_EXCHANGE` of `a` and `b` with the events of `mv a b; mv b a`. So when
//! a name that was renamed over is renamed in turn, the events do not say which of its two owners
//! has left. A watched directory says so itself, with `MOVE_SELF`. In every other case the disk
//! decides: see `verify`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::Arc;

use inotify::EventMask;

use super::{Engine, User};
use crate::watch::kernel::{KernelEvent, WatchId};
use crate::watch::mask::NAMING;
use crate::watch::tree::{NodeId, Visit};

/// Why a directory's node has no parent.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Cause {
    /// It is the subject of the rename with this cookie.
    Moving(u32),
    /// Something was renamed to its name, in this parent. It is deleted, or about to be exchanged.
    Replaced(NodeId, Box<OsStr>),
}

#[derive(Debug, Default)]
struct Waiting {
    /// One for each rule and path that leads to the directory. Some may have been removed since.
    nodes: Vec<NodeId>,
    has_seen_a_tick: bool,
}

/// The nodes that have lost their names, and wait for an event to say what became of them.
#[derive(Debug, Default)]
pub struct Detached(HashMap<Cause, Waiting>);

impl Detached {
    fn add(&mut self, cause: Cause, id: NodeId) {
        let waiting = self.0.entry(cause).or_default();
        waiting.nodes.push(id);
        waiting.has_seen_a_tick = false;
    }

    /// The nodes that were renamed over at `name` in `parent`, oldest first.
    fn take_replaced(&mut self, parent: NodeId, name: &OsStr) -> Vec<NodeId> {
        let waiting = self.0.remove(&Cause::Replaced(parent, name.into()));
        waiting.unwrap_or_default().nodes
    }
}

impl Engine {
    /// Handles `MOVED_FROM` in the directory `id`. `later` are the events that follow it.
    pub(super) fn moved_from(&mut self, id: NodeId, event: &KernelEvent, later: &[KernelEvent]) {
        self.verify_later(id, &event.name);
        let Some(entry) = self.tree[id].entry(&event.name) else {
            return;
        };
        let watch = entry.node.and_then(|node| self.tree[node].watch);
        let leaving = if !entry.has_replaced || watch.is_some_and(|it| moves(it, event, later)) {
            self.tree.take_entry(id, &event.name);
            entry.node
        } else if event.change.contains(EventMask::ISDIR) {
            // The entry stays until the disk has been asked.
            self.other_owner(id, &event.name, entry.node)
        } else {
            None
        };
        if entry.has_replaced || self.has_several_paths(id) {
            for node in [entry.node, leaving].into_iter().flatten() {
                self.verify_subtree_later(node);
            }
        }
        if let Some(node) = leaving {
            self.detached.add(Cause::Moving(event.cookie), node);
        }
    }

    /// The node to send to the new name, if `present`, which has `name` now, may have stayed.
    fn other_owner(&mut self, id: NodeId, name: &OsStr, present: Option<NodeId>) -> Option<NodeId> {
        let replaced = self.detached.take_replaced(id, name).pop();
        let replaced = replaced.filter(|&node| self.tree.get(node).is_some());
        let other = replaced.or_else(|| present.map(|_| self.tree.add_detached(id, name)))?;
        // If `present` is the one that has left, the scan that it waits for is due there.
        if let Some(scan) = present.and_then(|node| self.tree[node].visit)
            && self.tree[other].entries().is_none()
        {
            self.agenda.owe(&mut self.tree, other, scan);
        }
        Some(other)
    }

    /// Handles `MOVED_TO` in the directory `id`.
    pub(super) fn moved_to(&mut self, id: NodeId, event: &KernelEvent) {
        let name = &*event.name;
        let former = self.tree.take_entry(id, name);
        if former.is_some() {
            // These were replaced earlier, and had no second rename to take them away.
            for node in self.detached.take_replaced(id, name) {
                self.drop_replaced(node);
            }
        }
        if let Some(node) = former.and_then(|entry| entry.node) {
            self.detached.add(Cause::Replaced(id, name.into()), node);
        }

        if event.change.contains(EventMask::ISDIR) {
            self.take_in_directory(id, name, event.cookie);
            self.verify_later(id, name);
        } else {
            self.tree.add_name(id, name.into(), false);
            let node = &mut self.tree[id];
            if former.is_some() && !node.rule.mask.wants(EventMask::MOVED_TO) {
                self.reporter.rewritten(node, name);
            }
        }
        if former.is_some() {
            self.tree[id].mark_replaced(name);
        }
    }

    fn take_in_directory(&mut self, id: NodeId, name: &OsStr, cookie: u32) {
        let rule = Arc::clone(&self.tree[id].rule);
        let moving = self.detached.0.get_mut(&Cause::Moving(cookie));
        let was_watched = moving.is_some();
        let attached = moving.and_then(|Waiting { nodes, .. }| {
            let index = (nodes.iter()).position(|&node| self.tree.attach(id, name, node))?;
            Some(nodes.remove(index))
        });
        let Some(moved) = attached else {
            let scan = self.since_arrival_at(&self.tree[id].path.join(name));
            // Under another rule it had a watch, which a rename must not cost it.
            let is_watched = rule.auto_add || (rule.recurse && was_watched);
            return self.add_entry(id, name, true, is_watched.then_some(scan));
        };
        if self.has_several_paths(id) {
            self.verify_subtree_later(moved);
        }
        for below in self.tree.subtree(moved) {
            let node = &self.tree[below];
            // Under its new path it may be excluded, or be so no longer.
            match (node.watch.is_some(), rule.excludes_all_in(&node.path)) {
                (true, true) => self.agenda.owe(&mut self.tree, below, Visit::Silent),
                (false, false) => {
                    let visit = self.unless_muted(Visit::Since(self.horizon));
                    self.agenda.owe(&mut self.tree, below, visit);
                }
                _ => self.agenda.queue(&mut self.tree, below),
            }
        }
    }

    /// Whether the rule of `id` also reaches that directory by another path, as through a bind
    /// mount. Each path may have other mounts below it, and a rename does not say which it took.
    fn has_several_paths(&self, id: NodeId) -> bool {
        let node = &self.tree[id];
        let users = node.watch.map_or(&[][..], |watch| self.kernel.users(watch));
        users.iter().any(|&user| {
            matches!(user, User::Node(other)
                if other != id && Arc::ptr_eq(&self.tree[other].rule, &node.rule))
        })
    }

    /// For each tick. A node that has waited from one tick to the next will get no event.
    pub(super) fn expire_detached(&mut self) {
        self.drop_detached_if(|waiting| std::mem::replace(&mut waiting.has_seen_a_tick, true));
    }

    pub(super) fn drop_all_detached(&mut self) {
        self.drop_detached_if(|_| true);
    }

    /// Frees the records of the renames that are over.
    pub(super) fn prune_detached(&mut self) {
        let is_alive = |&node: &NodeId| self.tree.get(node).is_some();
        (self.detached.0).retain(|_, waiting| waiting.nodes.iter().any(is_alive));
    }

    fn drop_detached_if(&mut self, mut is_over: impl FnMut(&mut Waiting) -> bool) {
        let over = self.detached.0.extract_if(|_, waiting| is_over(waiting));
        for (cause, waiting) in over.collect::<Vec<_>>() {
            for node in waiting.nodes {
                match cause {
                    Cause::Moving(_) => self.forget(node),
                    Cause::Replaced(..) => self.drop_replaced(node),
                }
            }
        }
    }

    fn drop_replaced(&mut self, id: NodeId) {
        if self.tree.get(id).is_some() {
            self.bury(id);
        }
    }
}

/// Whether the directory `watch` is the subject of the rename that starts with `moved_from`.
///
/// The kernel keeps the old parent locked until it has queued the subject's `MOVE_SELF`, so no
/// other change to that parent's names can come first.
fn moves(watch: WatchId, moved_from: &KernelEvent, later: &[KernelEvent]) -> bool {
    let is_another_change = |event: &KernelEvent| {
        event.watch == moved_from.watch
            && event.change.intersects(NAMING)
            && event.cookie != moved_from.cookie
    };
    (later.iter().take_while(|event| !is_another_change(event)))
        .any(|event| event.watch == watch && event.change.contains(EventMask::MOVE_SELF))
}
