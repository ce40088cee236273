//! The option `catch_up`: reports how the first scans differ from the previous run's inventory.
//!
//! A directory is compared when it is first listed, so its offline changes come before its events.
//! Its listing is then removed from the inventory. A directory that has none there was not watched
//! before, and reports nothing.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use super::Engine;
use super::listing::ListedFile;
use crate::watch::inventory::{Inventory, KnownFile, Listing, RuleInventory};
use crate::watch::mask::with_dir_flag;
use crate::watch::os::disk;
use crate::watch::queue::backlog::Origin;
use crate::watch::tree::NodeId;

#[derive(Debug, Default)]
pub struct CatchUp {
    /// What has not been compared yet, by the rule's top node.
    pub remaining: HashMap<NodeId, RuleInventory>,
    /// The first scans are not done. Afterwards only the paths of blocked nodes remain.
    pub is_comparing: bool,
}

impl Engine {
    /// Makes the first scans report their differences from `inventory`. None may have run yet.
    pub fn catch_up_from(&mut self, Inventory(mut rules): Inventory) {
        for &top in &self.tops {
            let rule = &self.tree[top].rule;
            if rule.audit.catch_up
                && let Some(index) = rules.iter().position(|known| known.path == rule.path)
            {
                self.catch_up.remaining.insert(top, rules.remove(index));
                self.catch_up.is_comparing = true;
            }
        }
    }

    /// Whether the first scans are running, and some rule has `catch_up`.
    pub fn is_catching_up(&self) -> bool {
        self.scan_queue.has_silent_scans() && self.catch_up_tops().next().is_some()
    }

    /// What is left of the inventory for the rule of `id`.
    fn remaining_for(&mut self, id: NodeId) -> Option<&mut RuleInventory> {
        if self.catch_up.remaining.is_empty() {
            return None;
        }
        self.catch_up.remaining.get_mut(&self.tree.top_of(id))
    }

    /// Whether the inventory has a listing for the subdirectory `name` of `id`.
    pub(super) fn was_watched_before(&mut self, id: NodeId, name: &OsStr) -> bool {
        let dir = Arc::clone(&self.tree[id].path);
        self.remaining_for(id)
            .is_some_and(|known| known.directories.contains_key(&dir.join(name)))
    }

    /// Runs `report`, whose events are marked as offline. A state run does not drop them.
    fn offline(&mut self, report: impl FnOnce(&mut Self)) {
        let was_muted = std::mem::take(&mut self.reporter.is_muted);
        self.reporter.is_offline = true;
        report(self);
        (self.reporter.is_muted, self.reporter.is_offline) = (was_muted, false);
    }

    /// Compares what the first scan has found at the root `id`.
    pub(super) fn catch_up_root(&mut self, id: NodeId, meta: &Metadata) {
        let (path, is_comparing) = (Arc::clone(&self.tree[id].path), self.catch_up.is_comparing);
        let Some(RuleInventory { roots, .. }) = self.remaining_for(id) else {
            return;
        };
        let (known, since) = (roots.files.remove(path.as_os_str()), roots.since);
        let (itself, is_dir) = (OsStr::new(""), meta.is_dir());
        self.offline(|engine| match known {
            Some(known) if known.is_dir == is_dir => {
                if !is_dir && known.has_changed(meta, since) {
                    engine.report_changed(id, itself, meta);
                }
            }
            None if !is_comparing => {}
            _ => {
                if let Some(known) = known {
                    engine.report_deleted(id, &path, itself, known);
                }
                engine.report_created(id, itself, is_dir, Some(meta));
            }
        });
    }

    /// Compares the first listing of the directory `id`. Returns false if there is nothing to
    /// compare it with.
    pub(super) fn catch_up_directory(&mut self, id: NodeId, files: &[ListedFile]) -> bool {
        let dir = Arc::clone(&self.tree[id].path);
        let before = self
            .remaining_for(id)
            .and_then(|known| known.directories.remove(&*dir));
        let Some(Listing {
            since,
            files: mut before,
        }) = before
        else {
            return false;
        };
        self.offline(|engine| {
            for (listed, meta) in files {
                let (name, meta) = (&*listed.name, meta.as_deref());
                match before.remove(name) {
                    Some(known) if known.is_dir == listed.is_dir => {
                        if let Some(meta) = meta
                            && !known.is_dir
                            && known.has_changed(meta, since)
                        {
                            engine.report_changed(id, name, meta);
                        }
                    }
                    other_kind => {
                        if let Some(known) = other_kind {
                            engine.report_deleted(id, &dir, name, known);
                        }
                        engine.report_created(id, name, listed.is_dir, meta);
                    }
                }
            }
            for (name, known) in before {
                // A file that is being renamed over right now is missing from a rewound listing.
                match disk::lstat(&dir.join(&*name)) {
                    Ok(meta) if !known.is_dir && !meta.is_dir() => {
                        engine.report_changed(id, &name, &meta);
                    }
                    _ => engine.report_deleted(id, &dir, &name, known),
                }
            }
        });
        true
    }

    fn report_created(&mut self, id: NodeId, name: &OsStr, is_dir: bool, meta: Option<&Metadata>) {
        self.report_new(id, name, is_dir, meta);
        let node = &self.tree[id];
        let path = node.path_of(name);
        if is_dir
            && (name.is_empty() || node.rule.recurse || node.rule.auto_add)
            && let Some(known) = self.remaining_for(id)
        {
            // Against an empty listing, everything in the directory is new.
            known
                .directories
                .insert(path, Listing::empty(known.roots.since));
        }
    }

    /// Reports that `name` is gone from `dir`, after everything that was below it. `id` is any node
    /// of the rule.
    fn report_deleted(&mut self, id: NodeId, dir: &Arc<Path>, name: &OsStr, known: KnownFile) {
        if known.is_dir {
            self.report_contents_deleted(id, &dir.join(name));
        }
        let change = self.change_or_rename(id, EventMask::DELETE, EventMask::MOVED_FROM);
        let change = with_dir_flag(change, known.is_dir);
        self.reporter
            .report_gone(&self.tree[id].rule, dir, name, change);
    }

    fn report_contents_deleted(&mut self, id: NodeId, dir: &Path) {
        let change = self.change_or_rename(id, EventMask::DELETE, EventMask::MOVED_FROM);
        let listings = self.remaining_for(id).map(|known| known.take_subtree(dir));
        for (dir, listing) in listings.unwrap_or_default() {
            let dir = dir.into();
            for (name, known) in listing.files {
                let change = with_dir_flag(change, known.is_dir);
                self.reporter
                    .report_gone(&self.tree[id].rule, &dir, &name, change);
            }
        }
    }

    /// Once the first scans are done, reports the paths that none of them has found.
    pub(super) fn finish_catch_up(&mut self) {
        if !self.catch_up.is_comparing
            || self.scan_queue.has_silent_scans()
            || self.scan_queue.has_reporting_scans()
        {
            return;
        }
        self.catch_up.is_comparing = false;
        for top in self.catch_up.remaining.keys().copied().collect::<Vec<_>>() {
            self.offline(|engine| engine.report_missing(top));
            self.keep_only_blocked(top);
        }
        self.is_inventory_outdated = true;
        self.reporter.flush(Origin::Scan);
    }

    fn report_missing(&mut self, top: NodeId) {
        let is_missing =
            |path: &Path| disk::stat(path, true).is_err_and(|error| disk::is_not_found(&error));
        let Some(known) = self.remaining_for(top) else {
            return;
        };
        let roots = known
            .roots
            .files
            .extract_if(|path, _| is_missing(Path::new(path)));
        for (path, known) in roots.collect::<Vec<_>>() {
            self.report_deleted(top, &Path::new(&path).into(), OsStr::new(""), known);
        }
        // These directories were deleted or renamed after their parents had been compared.
        let directories = self.catch_up.remaining[&top].directories.keys();
        for dir in directories
            .filter(|dir| is_missing(dir))
            .cloned()
            .collect::<Vec<_>>()
        {
            self.report_contents_deleted(top, &dir);
        }
    }

    /// Keeps what a retry of a blocked node may still compare, and drops the rest.
    fn keep_only_blocked(&mut self, top: NodeId) {
        let nodes = self.tree.subtree(top).into_iter().map(|id| &self.tree[id]);
        let blocked: HashSet<&Path> = nodes
            .filter(|node| node.is_blocked && node.entries().is_none())
            .map(|node| &*node.path)
            .collect();
        let is_blocked = |path: &Path| path.ancestors().any(|above| blocked.contains(above));
        if blocked.is_empty() {
            self.catch_up.remaining.remove(&top);
        } else if let Some(known) = self.catch_up.remaining.get_mut(&top) {
            known
                .roots
                .files
                .retain(|path, _| is_blocked(Path::new(path)));
            known.directories.retain(|path, _| is_blocked(path));
        }
    }
}
