//! Verifies each renamed name against the disk, and rescans where the tree is wrong.
//!
//! A directory's own watch keeps its list of names correct wherever the directory moves. So the
//! tree is correct if each renamed name leads to the directory that its node watches, however the
//! ambiguous events were interpreted.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;

use super::Engine;
use super::lookahead::Lookahead;
use super::roots::Departure;
use crate::watch::os::disk;
use crate::watch::tree::{NodeId, NodeKind, Scan};

/// The names to verify, with their directories, and the scan to run for each if the tree is wrong.
pub type Unverified = HashMap<(NodeId, Box<OsStr>), Scan>;

/// The result of verifying one name.
#[derive(Debug)]
pub struct NameCheck {
    dir: NodeId,
    name: Box<OsStr>,
    scan: Scan,
    result: CheckResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CheckResult {
    /// The disk agrees with the tree, or cannot be read.
    Agrees,
    Absent,
    /// The name exists, but is not the file or directory that the tree has there.
    Other {
        is_dir: bool,
    },
}

impl Engine {
    pub(super) fn verify_later(&mut self, dir: NodeId, name: &OsStr) {
        self.add_unverified(
            dir,
            name.into(),
            self.silent_if_muted(Scan::Since(self.handled_until)),
        );
    }

    /// Marks every node below `id` for verification. Watches are added by path, so one that was
    /// added during an exchange may be on the other directory's subtree.
    pub(super) fn verify_subtree_later(&mut self, id: NodeId) {
        for below in self.tree.subtree(id).into_iter().skip(1) {
            let node = &self.tree[below];
            let (parent, name) = (node.parent(), node.name().to_owned());
            self.verify_later(parent.expect("a descendant has a parent"), &name);
        }
    }

    fn add_unverified(&mut self, dir: NodeId, name: Box<OsStr>, scan: Scan) {
        let earlier = self.unverified.entry((dir, name)).or_insert(scan);
        *earlier = earlier.merge(scan);
    }

    /// Checks every unverified name against the disk. The caller must read the kernel's queue
    /// before it applies the results.
    pub(super) fn check_names(&mut self) -> Vec<NameCheck> {
        let mut checks = Vec::new();
        let mut suspect_dirs = HashSet::new();
        for ((dir, name), scan) in std::mem::take(&mut self.unverified) {
            if !self.accepts_events(dir) {
                // The directory is gone, or is stale and will be scanned in full.
                continue;
            }
            if !self.tree.is_attached(dir) {
                self.invalidate(dir, scan);
                continue;
            }
            let result = self.check_name(dir, &name);
            if result != CheckResult::Agrees {
                suspect_dirs.extend(self.tree.ancestry(dir).map(|node| node.path.clone()));
            }
            checks.push(NameCheck {
                dir,
                name,
                scan,
                result,
            });
        }
        // A change is visible on disk just before its event is queued. Wait for such events, so
        // that they are not mistaken for errors in the tree.
        for dir in suspect_dirs {
            disk::wait_for_changes_in(&dir);
        }
        checks
    }

    fn check_name(&mut self, dir: NodeId, name: &OsStr) -> CheckResult {
        let node = &self.tree[dir];
        self.note_access(&node.path);
        let entry = node.entry(name);
        let is_dir = match disk::lstat(&node.path.join(name)) {
            Ok(meta) => meta.is_dir(),
            Err(error) if disk::is_not_found(&error) && entry.is_some() => {
                return CheckResult::Absent;
            }
            Err(_) => return CheckResult::Agrees,
        };
        let agrees = match entry {
            None => false,
            // A name that arrives in an ancestor node is always scanned, so it needs no check.
            Some(_) if node.kind == NodeKind::Ancestor => true,
            Some(entry) => {
                entry.is_dir == is_dir
                    && !entry.node.is_some_and(|child| {
                        self.accepts_events(child) && self.is_watch_outdated(child)
                    })
            }
        };
        if agrees {
            CheckResult::Agrees
        } else {
            CheckResult::Other { is_dir }
        }
    }

    /// Corrects the tree where `checks` found it wrong.
    pub(super) fn apply_checks(&mut self, checks: Vec<NameCheck>, lookahead: &Lookahead) {
        for check in checks {
            let Some(dir) = self.tree.get(check.dir) else {
                continue;
            };
            if lookahead.changes_name(dir.watch, &check.name)
                || self.is_about_to_move(check.dir, lookahead)
            {
                // Unhandled events have changed this name since, so the check is void and must be
                // repeated.
                self.add_unverified(check.dir, check.name, check.scan);
            } else if check.result != CheckResult::Agrees {
                self.correct(&check);
            }
        }
    }

    fn correct(&mut self, check: &NameCheck) {
        let (dir, name) = (check.dir, &*check.name);
        let node = &self.tree[dir];
        let descends = node.kind == NodeKind::Ancestor || node.rule.recurse || node.rule.auto_add;
        let is_ancestor = node.kind == NodeKind::Ancestor;
        let mut scan = check.scan;
        if is_ancestor {
            self.reporter.is_muted = scan == Scan::Silent;
            self.remove_from_ancestor(dir, name, Departure::Moved);
        } else if let Some(wrong) = self.tree.take_entry(dir, name).and_then(|entry| entry.node) {
            scan = self.tree[wrong]
                .pending_scan
                .map_or(scan, |pending| pending.merge(scan));
            self.forget(wrong);
        }
        if let CheckResult::Other { is_dir } = check.result {
            let has_node = descends && (is_dir || is_ancestor);
            self.add_entry(dir, name, is_dir, has_node.then_some(scan));
        }
    }
}
