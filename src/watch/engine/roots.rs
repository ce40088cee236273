//! Follows what is at a configured path as things come, go and replace each other there.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use inotify::EventMask;

use super::Engine;
use super::lookahead::Lookahead;
use crate::watch::kernel::KernelEvent;
use crate::watch::mask::of_kind;
use crate::watch::tree::{Arrival, NodeId, Occupant, Role, Visit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Deleted,
    Moved,
    Replaced,
}

impl Engine {
    /// Handles an event in a directory on the way to a root.
    pub(super) fn in_step(&mut self, id: NodeId, event: &KernelEvent) {
        let (name, change) = (&*event.name, event.change);
        if !self.tree[id].looks_for(name) {
            return;
        }
        let known = self.tree[id].entry(name).and_then(|entry| entry.node);
        let is_dir = change.contains(EventMask::ISDIR);
        if change.contains(EventMask::DELETE) {
            self.drop_from_step(id, name, Departure::Deleted);
        } else if change.contains(EventMask::MOVED_FROM) {
            self.verify_later(id, name);
            // Right after a rename over `name`, this may be the second half of an exchange.
            let has_replaced = self.tree[id].entry(name).is_some_and(|it| it.has_replaced);
            if !has_replaced || known.is_some_and(|child| self.hears(child)) {
                self.drop_from_step(id, name, Departure::Moved);
            }
        } else if change.contains(EventMask::CREATE) {
            self.drop_from_step(id, name, Departure::Moved);
            let child = self.tree.add_child(id, name, is_dir);
            self.arrive(child, change, Arrival::Created { is_closed: false });
            let visit = if is_dir {
                self.unless_muted(Visit::Fresh)
            } else {
                // If it is a symlink, what it leads to is not new.
                self.since_arrival_at(&self.tree[child].path)
            };
            self.agenda.owe(&mut self.tree, child, visit);
        } else if change.contains(EventMask::MOVED_TO) {
            let child = known.unwrap_or_else(|| self.tree.add_child(id, name, is_dir));
            if known.is_some() {
                self.tree[id].mark_replaced(name);
            }
            if self.tree[child].role == Role::Root {
                let over_another = known.is_some() || self.tree[id].has_lost_root;
                self.vacate(child, Departure::Replaced);
                self.arrive(
                    child,
                    change,
                    Arrival::Renamed {
                        is_dir,
                        over_another,
                    },
                );
            }
            self.distrust(child, self.since_arrival_at(&self.tree[child].path));
        } else if let Some(child) = known
            && change.contains(EventMask::CLOSE_WRITE)
            && let Some(Arrival::Created { is_closed }) = &mut self.tree[child].arrival
        {
            *is_closed = true;
        }
    }

    fn arrive(&mut self, id: NodeId, change: EventMask, arrival: Arrival) {
        let node = &mut self.tree[id];
        if node.role == Role::Root && (change.contains(EventMask::ISDIR) || !node.rule.mask.onlydir)
        {
            node.arrival = Some(arrival);
            self.reporter.itself(node, change);
        }
    }

    /// Forgets `name` in the step `id`, with every root that was reached through it.
    pub(super) fn drop_from_step(&mut self, id: NodeId, name: &OsStr, departure: Departure) {
        let Some(child) = self.tree.take_entry(id, name).and_then(|entry| entry.node) else {
            return;
        };
        let step = &mut self.tree[id];
        step.has_lost_root |= step.segment().name == name;
        for below in self.tree.subtree(child) {
            if self.tree[below].role == Role::Root {
                self.vacate(below, departure);
            }
        }
        self.forget(child);
    }

    /// Reports that what was at the root `id` is there no longer.
    fn vacate(&mut self, id: NodeId, departure: Departure) {
        let node = &mut self.tree[id];
        let (occupant, arrival) = (node.occupant.take(), node.arrival.take());
        if let Some(Arrival::Created { is_closed: true } | Arrival::Renamed { is_dir: false, .. }) =
            arrival
        {
            self.reporter.rewritten(node, OsStr::new(""));
        }
        let (of_path, of_inode) = match departure {
            Departure::Deleted => (EventMask::DELETE, EventMask::DELETE_SELF),
            Departure::Moved => (EventMask::MOVED_FROM, EventMask::MOVE_SELF),
            Departure::Replaced => (EventMask::empty(), EventMask::DELETE_SELF),
        };
        if occupant.is_some() || arrival.is_some() {
            let is_dir = occupant.map_or(node.visit == Some(Visit::Fresh), |it| it.is_dir);
            self.reporter.itself(node, of_kind(of_path, is_dir));
        }
        if occupant.is_some() {
            self.reporter.itself(node, of_inode);
            self.reporter.itself(node, EventMask::IGNORED);
        }
    }

    /// Compares what a visit found at the root `id` with what was there before.
    pub(super) fn settle_root(
        &mut self,
        id: NodeId,
        found: Option<&Metadata>,
        visit: Visit,
        lookahead: &Lookahead,
    ) {
        let Some(meta) = found else {
            self.vacate(id, Departure::Deleted);
            return self.forget_contents(id);
        };
        let occupant = Occupant::of(meta);
        let former = self.tree[id].occupant;
        if former == Some(occupant) {
            if let (Visit::Since(since), false) = (visit, occupant.is_dir) {
                self.report_if_changed(id, OsStr::new(""), meta, since);
            }
            return;
        }

        let arrival = self.tree[id].arrival.take();
        self.vacate(id, Departure::Replaced);
        self.forget_contents(id);
        self.tree[id].occupant = Some(occupant);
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
        if !is_announced && (occupant.is_dir || !replaces) {
            (self.reporter).itself(node, of_kind(EventMask::CREATE, occupant.is_dir));
        }
        if replaces && !occupant.is_dir {
            self.reporter.itself(node, EventMask::ATTRIB);
        }
        match arrival {
            _ if occupant.is_dir => {}
            // Not through a link of either kind, so it was empty at first and its maker closes it.
            Some(Arrival::Created { is_closed }) if node.hops.is_empty() && meta.nlink() == 1 => {
                self.report_first_write(id, meta, is_closed, lookahead);
            }
            _ => self.reporter.rewritten(node, OsStr::new("")),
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
        let step = &self.tree[node.parent().expect("a new root is in a directory")];
        let is_written = meta.len() > 0 || step.has_lost_root;
        let is_closed = is_closed
            || (lookahead.closes(step.watch, node.name())
                && !lookahead.closes(node.watch, OsStr::new("")));
        if is_written {
            self.reporter.itself(&mut self.tree[id], EventMask::MODIFY);
        }
        if is_closed {
            (self.reporter).itself(&mut self.tree[id], EventMask::CLOSE_WRITE);
        }
        self.report_attributes(id, OsStr::new(""), meta);
    }
}
