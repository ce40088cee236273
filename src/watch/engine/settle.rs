//! The half of a visit that brings the tree up to date and reports the difference.

use std::fs::Metadata;

use super::agenda::BATCH;
use super::listing::vanished;
use super::lookahead::Lookahead;
use super::roots::Departure;
use super::survey::Survey;
use super::{Engine, Health, RAISE_BACKLOG};
use crate::sys::fork::lock;
use crate::watch::backlog::Origin;
use crate::watch::disk::{Moment, Name};
use crate::watch::tree::{NodeId, Occupant, Role, Visit};

/// Listing this many names takes about as long as the rest of a visit.
const NAMES_FOR_A_VISIT: usize = 32;

impl Engine {
    /// Makes one batch of visits, and returns how much work that was, in visits.
    pub(super) fn make_visits(&mut self) -> usize {
        let may_report = self.may_report();
        let is_repair = may_report && self.health != Health::Sound;
        if is_repair {
            self.health = Health::Repairing;
        }
        let checks = self.check_names();
        if !checks.is_empty() {
            self.read();
        }
        let batch = self.agenda.next_batch(&mut self.tree, may_report);
        let mut work = 1;
        let mut surveys = Vec::with_capacity(batch.len());
        for some in batch.chunks(BATCH) {
            for &id in some {
                if self.can_be_visited(id) {
                    let survey = self.survey(id);
                    // The paths in a config are few, and all watched in the first tick.
                    work += usize::from(self.tree[id].role == Role::Inner);
                    work += survey.names.as_ref().map_or(0, Vec::len) / NAMES_FOR_A_VISIT;
                    surveys.push((id, survey));
                }
            }
            self.read();
        }

        let events = std::mem::take(&mut self.unhandled.events);
        let lookahead = Lookahead::new(&events);
        self.apply_checks(checks, &lookahead);
        for (id, survey) in surveys {
            if self.tree.get(id).is_none() {
                self.discard(id, survey);
            } else if self.is_about_to_move(id, &lookahead) {
                // We may have looked at something else.
                self.discard(id, survey);
                self.agenda.queue(&mut self.tree, id);
            } else {
                self.settle(id, survey, &lookahead);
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
            // The results of one batch may wait beyond the bound, but they must not pile up.
            self.overflow(RAISE_BACKLOG);
        }
        work
    }

    /// If not, whatever puts that right gives the node its turn again.
    fn can_be_visited(&mut self, id: NodeId) -> bool {
        let Some(node) = self.tree.get(id).filter(|node| node.visit.is_some()) else {
            return false;
        };
        if node.role == Role::Inner && node.rule.excludes_all_in(&node.path) {
            self.tree[id].visit = None;
            self.unwatch(id);
            self.forget_contents(id);
            return false;
        }
        self.tree.is_attached(id)
            && !node
                .parent()
                .is_some_and(|parent| self.tree[parent].is_deaf)
    }

    pub(super) fn is_about_to_move(&self, id: NodeId, lookahead: &Lookahead) -> bool {
        self.tree.lineage(id).any(|node| {
            node.parent()
                .is_some_and(|it| lookahead.renames(self.tree[it].watch, node.name()))
        })
    }

    fn settle(&mut self, id: NodeId, survey: Survey, lookahead: &Lookahead) {
        self.note_access(&self.tree[id].path);
        let was_watched = self.tree[id].watch.is_some();
        self.unwatch(id);
        let node = &mut self.tree[id];
        (node.watch, node.hops) = (survey.watch, survey.hops);
        let visit = node.visit.take().expect("it was owed when it was surveyed");
        self.reporter.is_muted = visit == Visit::Silent;
        node.is_deaf = false;

        let mut names = survey.names;
        if let Some(names) = &mut names {
            lookahead.rewind(node, names);
        }
        let is_sound = survey.fault.is_none();
        match node.role {
            Role::Step if is_sound || names.is_some() => {
                node.occupant = survey.meta.as_ref().map(Occupant::of);
                if !was_watched {
                    self.check_unheard(id, visit);
                }
                self.settle_step(id, names.take().unwrap_or_default(), visit);
            }
            Role::Root if is_sound || survey.meta.is_some() => {
                self.settle_root(id, survey.meta.as_ref(), visit, lookahead);
            }
            // Its parent's next events say what became of it.
            Role::Inner if is_sound && names.is_none() => node.visit = Some(visit),
            _ => {}
        }
        if let Some(names) = names {
            self.settle_directory(id, names, visit);
        }

        let is_retried = std::mem::take(&mut self.tree[id].is_retried);
        if let Some(fault) = survey.fault {
            self.put_off(id, visit, survey.meta.as_ref());
            lock(&self.reporter.outbox).cannot_watch(&self.tree[id].path, &fault);
        } else if is_retried {
            // What was in its way was likely in the way of others.
            self.agenda.retry(&mut self.tree, 2);
        }
        for child in self.tree[id].children().collect::<Vec<_>>() {
            self.agenda.queue(&mut self.tree, child);
        }
    }

    /// Keeps what is left of `visit` for a later try, which must not report the same again.
    fn put_off(&mut self, id: NodeId, visit: Visit, meta: Option<&Metadata>) {
        let node = &self.tree[id];
        let later = match meta {
            _ if node.is_unseen() => visit,
            Some(meta) if !meta.is_dir() => Visit::Since(Moment::after(meta)),
            _ if visit == Visit::Silent || node.role == Role::Step => Visit::Since(Moment::now()),
            _ => visit,
        };
        self.agenda.block(&mut self.tree, id, later);
    }

    /// With no watch on the step `id`, nothing told us if a name in it came to mean something else.
    fn check_unheard(&mut self, id: NodeId, visit: Visit) {
        for child in self.tree[id].children().collect::<Vec<_>>() {
            let node = &self.tree[child];
            if node.occupant != node.metadata().ok().as_ref().map(Occupant::of) {
                self.distrust(child, visit);
            }
        }
    }

    fn settle_step(&mut self, id: NodeId, mut names: Vec<Name>, visit: Visit) {
        let step = &mut self.tree[id];
        step.is_literal |= names.iter().any(|it| *it.name == step.segment().name);
        names.retain(|listed| step.looks_for(&listed.name));
        step.mark_listed(0);
        for name in vanished(step, &names) {
            self.drop_from_step(id, &name, Departure::Deleted);
        }
        for Name { name, is_dir } in names {
            if self.tree[id].entry(&name).is_none() {
                let child = self.tree.add_child(id, &name, is_dir);
                self.tree[child].visit = Some(visit);
            }
        }
    }
}
