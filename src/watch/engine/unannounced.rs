//! Finds the paths that have come to mean something else with no event to say so: through a mount,
//! or because another host has made them.

use std::fs;
use std::path::PathBuf;

use super::{Engine, RAISE_BACKLOG, User};
use crate::watch::backlog::Origin;
use crate::watch::disk::{self, Moment};
use crate::watch::tree::{Node, NodeId, Occupant, Role, Visit};

/// Keeps an idle tick cheap, however many paths there are.
const NODES_IN_A_PATROL: usize = 64;

/// Goes round the steps and roots, a few in each tick, to look for the paths that are missing.
#[derive(Debug)]
pub struct Patrol {
    ahead: Vec<NodeId>,
    round_began: Moment,
    last_round_began: Moment,
}

impl Patrol {
    pub fn new() -> Self {
        Self {
            ahead: Vec::new(),
            round_began: Moment::now(),
            last_round_began: Moment::now(),
        }
    }
}

impl Engine {
    /// For each tick, so that a host which mounts all the time costs no more than one look a tick.
    pub fn look_around(&mut self) {
        self.follow_mounts(self.is_in_state_run());
        self.patrol();
        self.reporter.is_muted = self.is_in_state_run();
        self.expire_detached();
        if self.reporter.flush(Origin::Kernel) {
            self.overflow(RAISE_BACKLOG);
        }
    }

    pub(super) fn follow_mounts(&mut self, is_muted: bool) {
        let since = std::mem::replace(&mut self.mounts_checked_at, Moment::now());
        if !self.mounts.have_changed() {
            return;
        }
        let points = self.mounts.changed_points();
        let (mut ahead, mut suspects) = (self.tops.clone(), Vec::new());
        while let Some(id) = ahead.pop() {
            suspects.push(id);
            match self.tree[id].role {
                Role::Step => ahead.extend(self.tree[id].children()),
                _ => suspects.extend(self.directories_at(id, &points)),
            }
        }
        self.revisit(suspects, since, is_muted, Self::is_displaced);
    }

    /// The nodes below `root` that are at any of `points`, which are free of symlinks.
    fn directories_at(&self, root: NodeId, points: &[PathBuf]) -> Vec<NodeId> {
        if points.is_empty() || self.tree[root].children().next().is_none() {
            return Vec::new();
        }
        let Ok(real) = self.tree[root].path.canonicalize() else {
            return Vec::new();
        };
        let node_at = |point: &PathBuf| {
            let mut names = point.strip_prefix(&real).ok()?.iter();
            names.try_fold(root, |id, name| self.tree[id].entry(name)?.node)
        };
        points.iter().filter_map(node_at).collect()
    }

    fn patrol(&mut self) {
        let patrol = &mut self.patrol;
        if patrol.ahead.is_empty() {
            patrol.ahead.extend(&self.tops);
            patrol.last_round_began = std::mem::replace(&mut patrol.round_began, Moment::now());
        }
        let mut suspects = Vec::new();
        for _ in 0..NODES_IN_A_PATROL {
            let Some(id) = patrol.ahead.pop() else { break };
            suspects.push(id);
            if let Some(step) = self.tree.get(id).filter(|node| node.role == Role::Step) {
                patrol.ahead.extend(step.children());
            }
        }
        let (since, is_muted) = (patrol.last_round_began, self.is_in_state_run());
        self.revisit(suspects, since, is_muted, Self::has_turned_up);
    }

    /// Visits those of `suspects` that are outdated, with all below them.
    fn revisit(
        &mut self,
        mut suspects: Vec<NodeId>,
        since: Moment,
        is_muted: bool,
        is_outdated: fn(&mut Self, NodeId) -> bool,
    ) {
        suspects.retain(|&id| self.hears(id) && is_outdated(self, id));
        if suspects.is_empty() {
            return;
        }
        // An event that is on its way tells more than a visit can.
        self.read();
        self.handle_events();
        let visit = if is_muted {
            Visit::Silent
        } else {
            Visit::Since(since)
        };
        for id in suspects {
            if self.hears(id) && is_outdated(self, id) {
                self.forget_volume(id);
                self.distrust(id, visit);
            }
        }
    }

    /// The names that a mount hides or shows were not deleted or made. A root's visit sees to that.
    pub(super) fn forget_volume(&mut self, id: NodeId) {
        if self.tree[id].role == Role::Inner {
            self.forget_contents(id);
        }
    }

    /// Whether the path of `id` leads elsewhere than its watch. Unlike its occupant, the watch also
    /// tells of a mount that came in the midst of a visit.
    pub(super) fn is_displaced(&mut self, id: NodeId) -> bool {
        let node = &self.tree[id];
        if node.watch.is_none() && (node.visit.is_some() || node.role == Role::Inner) {
            return false;
        }
        self.note_access(&node.path);
        let found = self.place_watch(id);
        let node = &self.tree[id];
        match found {
            Ok(watch) => {
                self.kernel.release(watch, &User::Node(id));
                node.watch != Some(watch)
            }
            Err(error) if disk::is_absence(&error) => node.watch.is_some(),
            Err(_) => node.occupant != node.metadata().ok().as_ref().map(Occupant::of),
        }
    }

    /// Whether the name that a step waits for, or the target of a dangling link, is there now.
    fn has_turned_up(&mut self, id: NodeId) -> bool {
        let node = &self.tree[id];
        match node.watch {
            _ if node.visit.is_some() => false,
            Some(_) => node.role == Role::Step && self.has_missed_its_name(node),
            None => !node.hops.is_empty() && self.is_displaced(id),
        }
    }

    fn has_missed_its_name(&self, step: &Node) -> bool {
        if step.children().next().is_some() {
            return false;
        }
        self.note_access(&step.path);
        fs::symlink_metadata(step.path.join(&step.segment().name)).is_ok()
    }
}
