//! Checks each name that a rename has touched against the disk, and scans again where they differ.
//!
//! A directory's own watch keeps its names right wherever it moves. So the tree is right if each
//! renamed name leads to the directory that its node watches, however the events were understood.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;

use super::Engine;
use super::lookahead::Lookahead;
use super::roots::Departure;
use crate::watch::disk;
use crate::watch::tree::{NodeId, Role, Visit};

/// Names to check, by directory, each with the scan to make if it is wrong.
pub type Unverified = HashMap<(NodeId, Box<OsStr>), Visit>;

/// What the disk said of one name.
#[derive(Debug)]
pub struct Check {
    dir: NodeId,
    name: Box<OsStr>,
    scan: Visit,
    outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    /// The disk agrees with the tree, or cannot be asked.
    Agrees,
    Absent,
    /// Something is there that the tree does not have there.
    Other {
        is_dir: bool,
    },
}

impl Engine {
    pub(super) fn verify_later(&mut self, dir: NodeId, name: &OsStr) {
        self.add_unverified(
            dir,
            name.into(),
            self.unless_muted(Visit::Since(self.horizon)),
        );
    }

    /// A watch is placed by path. One that was placed during an exchange may be on the other side.
    pub(super) fn verify_subtree_later(&mut self, id: NodeId) {
        for below in self.tree.subtree(id).into_iter().skip(1) {
            let node = &self.tree[below];
            let (parent, name) = (node.parent(), node.name().to_owned());
            self.verify_later(parent.expect("it was reached from its parent"), &name);
        }
    }

    fn add_unverified(&mut self, dir: NodeId, name: Box<OsStr>, scan: Visit) {
        let earlier = self.unverified.entry((dir, name)).or_insert(scan);
        *earlier = earlier.and(scan);
    }

    /// Asks the disk about every unverified name. The kernel's queue must be read after this.
    pub(super) fn check_names(&mut self) -> Vec<Check> {
        let mut checks = Vec::new();
        let mut suspect_dirs = HashSet::new();
        for ((dir, name), scan) in std::mem::take(&mut self.unverified) {
            if !self.hears(dir) {
                // It is gone, or all of it will be scanned.
                continue;
            }
            if !self.tree.is_attached(dir) {
                self.distrust(dir, scan);
                continue;
            }
            let outcome = self.check_name(dir, &name);
            if outcome != Outcome::Agrees {
                suspect_dirs.extend(self.tree.lineage(dir).map(|node| node.path.clone()));
            }
            checks.push(Check {
                dir,
                name,
                scan,
                outcome,
            });
        }
        // A change shows on disk a moment before its event is queued. That is no disagreement.
        for dir in suspect_dirs {
            disk::await_changes_in(&dir);
        }
        checks
    }

    fn check_name(&mut self, dir: NodeId, name: &OsStr) -> Outcome {
        let node = &self.tree[dir];
        self.note_access(&node.path);
        let entry = node.entry(name);
        let is_dir = match disk::lstat(&node.path.join(name)) {
            Ok(meta) => meta.is_dir(),
            Err(error) if disk::is_absence(&error) && entry.is_some() => return Outcome::Absent,
            Err(_) => return Outcome::Agrees,
        };
        let agrees = match entry {
            None => false,
            // Whatever arrives in a step is scanned.
            Some(_) if node.role == Role::Step => true,
            Some(entry) => {
                entry.is_dir == is_dir
                    && !(entry.node).is_some_and(|it| self.hears(it) && self.is_displaced(it))
            }
        };
        if agrees {
            Outcome::Agrees
        } else {
            Outcome::Other { is_dir }
        }
    }

    /// Corrects the tree where `checks` found it wrong.
    pub(super) fn apply_checks(&mut self, checks: Vec<Check>, lookahead: &Lookahead) {
        for check in checks {
            let Some(dir) = self.tree.get(check.dir) else {
                continue;
            };
            if lookahead.renames(dir.watch, &check.name)
                || self.is_about_to_move(check.dir, lookahead)
            {
                // The disk was ahead of the tree, so the check says nothing.
                self.add_unverified(check.dir, check.name, check.scan);
            } else if check.outcome != Outcome::Agrees {
                self.correct(&check);
            }
        }
    }

    fn correct(&mut self, check: &Check) {
        let (dir, name) = (check.dir, &*check.name);
        let node = &self.tree[dir];
        let descends = node.role == Role::Step || node.rule.recurse || node.rule.auto_add;
        let is_step = node.role == Role::Step;
        let mut scan = check.scan;
        if is_step {
            self.reporter.is_muted = scan == Visit::Silent;
            self.drop_from_step(dir, name, Departure::Moved);
        } else if let Some(wrong) = self.tree.take_entry(dir, name).and_then(|entry| entry.node) {
            scan = self.tree[wrong].visit.map_or(scan, |owed| owed.and(scan));
            self.forget(wrong);
        }
        if let Outcome::Other { is_dir } = check.outcome {
            let has_node = descends && (is_dir || is_step);
            self.add_entry(dir, name, is_dir, has_node.then_some(scan));
        }
    }
}
