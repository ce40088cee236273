//! Handles the kernel's events.

use std::ffi::OsStr;
use std::path::Path;

use inotify::EventMask;

use super::{Engine, RAISE_BACKLOG, Unhandled, User};
use crate::watch::backlog::Origin;
use crate::watch::disk::{self, Moment};
use crate::watch::kernel::KernelEvent;
use crate::watch::mask::{NAMING, READING};
use crate::watch::tree::{NodeId, Role, Visit};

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
            if self.reporter.flush(Origin::Kernel) {
                self.overflow(RAISE_BACKLOG);
            }
        }
        self.prune_detached();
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
        self.note_access(&path.into());
        // A rename stamps what it moves. Only a later change of content hides that stamp.
        let stamp = disk::lstat(path)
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
        if event.change.intersects(READING)
            && event.change.contains(EventMask::ISDIR)
            && unhandled
                .own_listings
                .contains(&node.path.join(&*event.name))
        {
            return;
        }
        match node.role {
            _ if event.name.is_empty() => self.at_itself(id, event.change),
            Role::Step => self.in_step(id, event),
            _ => self.in_directory(id, event, &unhandled.events[index + 1..]),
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
        if node.is_detached() && change.intersects(EventMask::MOVE_SELF | EventMask::IGNORED) {
            // A new name would have come by now: it has left the tree, or has been deleted.
            self.forget(id);
        } else if change.contains(EventMask::UNMOUNT) {
            self.forget_volume(id);
        } else if change.contains(EventMask::IGNORED) {
            // After an unmount there is something else at the path.
            self.unwatch(id);
            self.distrust(id, self.unless_muted(Visit::Since(self.horizon)));
        }
    }

    fn in_directory(&mut self, id: NodeId, event: &KernelEvent, later: &[KernelEvent]) {
        let (name, change) = (&*event.name, event.change);
        if change.intersects(EventMask::CREATE | EventMask::DELETE)
            && let Some(child) = self.tree.take_entry(id, name).and_then(|entry| entry.node)
        {
            self.bury(child);
        }
        let node = &mut self.tree[id];
        if change.intersects(NAMING) || !node.rule.mask.excl_unlink || node.entry(name).is_some() {
            self.reporter.entry(node, name, change);
        }

        if change.contains(EventMask::CREATE) {
            let is_dir = change.contains(EventMask::ISDIR);
            let is_watched = is_dir && node.rule.auto_add;
            let scan = is_watched.then(|| self.unless_muted(Visit::Fresh));
            self.add_entry(id, name, is_dir, scan);
        } else if change.contains(EventMask::MOVED_FROM) {
            self.moved_from(id, event, later);
        } else if change.contains(EventMask::MOVED_TO) {
            self.moved_to(id, event);
        }
    }

    /// Forgets a deleted directory. The kernel is slow to end the watch of one that is in use.
    pub(super) fn bury(&mut self, id: NodeId) {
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

    /// Adds `name` to the directory `id`. With a `scan`, it gets a node, which is owed that scan.
    pub(super) fn add_entry(
        &mut self,
        id: NodeId,
        name: &OsStr,
        is_dir: bool,
        scan: Option<Visit>,
    ) {
        if let Some(scan) = scan {
            let child = self.tree.add_child(id, name, is_dir);
            self.agenda.owe(&mut self.tree, child, scan);
        } else {
            self.tree.add_name(id, name.into(), is_dir);
        }
    }
}
