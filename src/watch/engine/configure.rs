//! Applies a new config. A path that is in both the old and the new config is watched without a
//! gap.

use std::path::Path;
use std::sync::Arc;

use super::Engine;
use crate::watch::mask::READS;
use crate::watch::os::own_reads::ReadTracker;
use crate::watch::rule::Rule;
use crate::watch::state_runs::StateRuns;
use crate::watch::tree::{NodeId, NodeKind, Scan};

impl Engine {
    /// Replaces the rules. With a `job_folder`, the changes made during state runs are dropped.
    pub fn configure(&mut self, rules: &[Rule], job_folder: Option<&Path>) {
        // The events so far are handled under the old rules.
        self.advance(0);
        self.drop_all_detached();

        if rules.iter().any(|rule| rule.mask.wants(READS)) {
            self.own_reads
                .get_or_insert_with(|| ReadTracker::new(self.waker.clone()));
        } else {
            self.own_reads = None;
        }
        self.mounts
            .keep_list(rules.iter().any(|rule| rule.recurse || rule.auto_add));
        if self.state_runs.as_ref().map(StateRuns::folder) != job_folder {
            self.unwatch_state_runs();
            self.state_runs = job_folder.map(|folder| StateRuns::new(folder.into()));
            self.watch_state_runs();
        }

        let mut old = std::mem::take(&mut self.tops);
        for rule in rules {
            let same_path = |&top: &NodeId| self.tree[top].rule.path == rule.path;
            let top = if let Some(index) = old.iter().position(same_path) {
                let top = old.remove(index);
                self.change_rule(top, rule);
                top
            } else {
                let top = self.tree.add_top(Arc::new(rule.clone()));
                self.scan_queue.request(&mut self.tree, top, Scan::Silent);
                top
            };
            self.tops.push(top);
        }
        for top in old {
            self.forget(top);
        }
        let catches_up = |top| {
            self.tree
                .get(top)
                .is_some_and(|node| node.rule.audit.catch_up)
        };
        self.catch_up.remaining.retain(|&top, _| catches_up(top));
        self.is_inventory_outdated = true;
        self.rename_sources
            .keep(rules.iter().any(|rule| rule.audit.details));
    }

    fn change_rule(&mut self, top: NodeId, rule: &Rule) {
        let old = &self.tree[top].rule;
        if **old == *rule {
            return;
        }
        let stops_descending = !rule.recurse && (old.recurse || (old.auto_add && !rule.auto_add));
        let rule = Arc::new(rule.clone());
        for id in self.tree.subtree(top) {
            if self.tree.get(id).is_none() {
                continue;
            }
            if stops_descending && self.tree[id].kind == NodeKind::Root {
                self.forget_subdirectories(id);
            }
            let node = &mut self.tree[id];
            node.rule = Arc::clone(&rule);
            node.pending_scan.get_or_insert(Scan::Silent);
        }
        self.scan_queue.enqueue(&mut self.tree, top);
    }

    fn forget_subdirectories(&mut self, id: NodeId) {
        for child in self.tree[id].children().collect::<Vec<_>>() {
            self.forget(child);
        }
    }
}
