//! Handles the kernel's events.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use super::lookahead::is_exchange;
use super::{Engine, Unhandled, User};
use crate::watch::backlog::Merging;
use crate::watch::disk::Moment;
use crate::watch::kernel::KernelEvent;
use crate::watch::mask::{NAMING, READING};
use crate::watch::tree::{Entry, NodeId, Role, Visit};

impl Engine {
    pub(super) fn handle_events(&mut self) {
        let unhandled = std::mem::take(&mut self.unhandled);
        if let Some(runs) = &mut self.state_runs {
            runs.forget_dead();
        }
        let mut users = Vec::new();
        for (index, event) in unhandled.events.iter().enumerate() {
            if event.change.contains(EventMask::Q_OVERFLOW) {
                self.overflow("raise the sysctl fs.inotify.max_queued_events");
                continue;
            }
            self.reporter.is_muted = self.is_in_state_run();
            users.extend_from_slice(self.kernel.users(event.watch));
            for user in users.drain(..) {
                match user {
                    User::Node(id) if self.hears(id) => self.at_node(id, &unhandled, index),
                    User::Hop(id) if self.hears(id) => self.at_hop(id, event),
                    User::StateRuns => self.at_job_folder(event),
                    User::Node(_) | User::Hop(_) => {}
                }
            }
            if self.reporter.flush(Merging::default()) {
                self.overflow("raise the setting hotpath_inotify_backlog");
            }
        }
        // With no watch, nothing more will say where they went.
        self.forget_moving(|node| node.watch.is_none() || node.is_deaf);
        self.horizon = unhandled.emptied_at.unwrap_or(self.horizon);
    }

    pub(super) fn hears(&self, id: NodeId) -> bool {
        self.tree.get(id).is_some_and(|node| !node.is_deaf)
    }

    /// `visit`, unless its cause is part of a state run.
    pub(super) fn unless_muted(&self, visit: Visit) -> Visit {
        if self.reporter.is_muted {
            Visit::Silent
        } else {
            visit
        }
    }

    /// A visit that finds what has changed since something older was put at `path`.
    pub(super) fn since_arrival_at(&self, path: &Path) -> Visit {
        // A rename stamps what it moves. Only a later change of content hides that stamp.
        let stamp = fs::symlink_metadata(path)
            .ok()
            .filter(|meta| meta.is_symlink() || Moment::changed(meta) > Moment::written(meta))
            .map(|meta| Moment::changed(&meta));
        self.unless_muted(Visit::Since(stamp.unwrap_or(self.horizon)))
    }

    fn at_job_folder(&mut self, event: &KernelEvent) {
        if event.change.contains(EventMask::IGNORED) {
            self.unwatch_state_runs();
        } else if let Some(runs) = &mut self.state_runs {
            runs.notice(event.change, &event.name);
        }
    }

    fn at_hop(&mut self, id: NodeId, event: &KernelEvent) {
        let mut hops = self.tree[id].hops.iter();
        if event.change.intersects(NAMING)
            && let Some(hop) = hops
                .find(|hop| hop.watch == event.watch && hop.path.file_name() == Some(&event.name))
        {
            self.distrust(id, self.since_arrival_at(&hop.path));
        }
    }

    fn at_node(&mut self, id: NodeId, unhandled: &Unhandled, index: usize) {
        let event = &unhandled.events[index];
        let node = &self.tree[id];
        let path = || node.path.join(&*event.name);
        if event.change.intersects(READING)
            && event.change.contains(EventMask::ISDIR)
            && unhandled.own_listings.contains(&path())
        {
            return;
        }
        let mut has_looked = false;
        let stays = event.change.contains(EventMask::MOVED_FROM)
            && is_exchange(&unhandled.events, index, || {
                has_looked = true;
                fs::symlink_metadata(path()).is_ok()
            });
        let role = node.role;
        if has_looked {
            // The directory itself may have moved since, so check its names once we know where.
            let visit = self.unless_muted(Visit::Since(Moment::NEVER));
            self.agenda.owe(&mut self.tree, id, visit);
        }
        match role {
            _ if event.name.is_empty() => self.at_itself(id, event.change),
            Role::Step if !stays => self.in_step(id, event),
            Role::Step => {}
            _ if stays => (self.reporter).entry(&mut self.tree[id], &event.name, event.change),
            _ => self.in_directory(id, event),
        }
    }

    fn at_itself(&mut self, id: NodeId, change: EventMask) {
        let node = &mut self.tree[id];
        let is_reported = match node.role {
            Role::Step => false,
            // These are about the inode. The parent knows what became of the path.
            Role::Root => !change
                .intersects(EventMask::DELETE_SELF | EventMask::MOVE_SELF | EventMask::IGNORED),
            Role::Inner => true,
        };
        if is_reported {
            self.reporter.itself(node, change);
        }
        if change.contains(EventMask::UNMOUNT) {
            self.forget_volume(id);
        } else if change.contains(EventMask::IGNORED) {
            // After an unmount there is something else at the path.
            self.unwatch(id);
            self.distrust(id, self.unless_muted(Visit::Since(self.horizon)));
        } else if change.contains(EventMask::MOVE_SELF)
            && let Some(index) = self.moving.iter().position(|&(_, moving)| moving == id)
        {
            // The second half of the rename would have come by now: it has left the tree.
            self.moving.swap_remove(index);
            self.forget(id);
        }
    }

    fn in_directory(&mut self, id: NodeId, event: &KernelEvent) {
        let (name, change) = (&*event.name, event.change);
        let node = &mut self.tree[id];
        if !change.intersects(NAMING) {
            if !node.rule.mask.excl_unlink || node.entry(name).is_some() {
                self.reporter.entry(node, name, change);
            }
            return;
        }

        let former = node.take_entry(name);
        if let Some(child) = former.and_then(|entry| entry.node) {
            if change.contains(EventMask::MOVED_FROM) {
                self.tree[child].parent = None;
                self.moving.push((event.cookie, child));
            } else {
                self.bury(child);
            }
        }
        self.reporter.entry(&mut self.tree[id], name, change);

        let is_dir = change.contains(EventMask::ISDIR);
        if change.contains(EventMask::CREATE) {
            self.add_entry(id, name, is_dir, self.unless_muted(Visit::Fresh));
        } else if change.contains(EventMask::MOVED_TO) && is_dir {
            self.take_in_directory(id, name, event.cookie);
        } else if change.contains(EventMask::MOVED_TO) {
            let node = &mut self.tree[id];
            node.set_entry(name.into(), Entry { is_dir, node: None });
            if former.is_some() && !node.rule.mask.wants(EventMask::MOVED_TO) {
                self.reporter.rewritten(node, name);
            }
        }
    }

    /// Forgets a deleted directory. The kernel is slow to end the watch of one that is in use.
    fn bury(&mut self, id: NodeId) {
        if self.tree[id].is_deaf && self.tree[id].visit != Some(Visit::Silent) {
            // It was emptied while it waited for a repair.
            self.report_contents(id, EventMask::DELETE);
        }
        let node = &mut self.tree[id];
        if node.watch.is_some() {
            self.reporter.itself(node, EventMask::DELETE_SELF);
            self.reporter.itself(node, EventMask::IGNORED);
        }
        self.forget(id);
    }

    fn add_entry(&mut self, id: NodeId, name: &OsStr, is_dir: bool, visit: Visit) {
        if is_dir && self.tree[id].rule.auto_add {
            let child = self.tree.add_child(id, name, is_dir);
            self.agenda.owe(&mut self.tree, child, visit);
        } else {
            self.tree[id].set_entry(name.into(), Entry { is_dir, node: None });
        }
    }

    fn take_in_directory(&mut self, id: NodeId, name: &OsStr, cookie: u32) {
        let rule = Arc::clone(&self.tree[id].rule);
        let known = (self.moving.iter()).position(|&(other, node)| {
            other == cookie && Arc::ptr_eq(&self.tree[node].rule, &rule)
        });
        let Some(index) = known else {
            let visit = self.since_arrival_at(&self.tree[id].path.join(name));
            return self.add_entry(id, name, true, visit);
        };
        let (_, moved) = self.moving.swap_remove(index);
        self.tree.adopt(id, name, moved);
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
}
