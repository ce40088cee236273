//! Keeps the stamps of the files under `catch_up` current, and takes the inventory from the tree.
//!
//! A scan stamps each file. An event only removes the stamp, which costs no system call, and the
//! file is stamped again when the inventory is taken.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::time::Duration;

use inotify::EventMask;

use super::{Engine, Subscriber};
use crate::watch::inventory::{Inventory, KnownFile, Listing, RuleInventory};
use crate::watch::mask::{EDITS, NAME_CHANGES};
use crate::watch::os::disk::{self, Stamp};
use crate::watch::tree::{Entries, Node, NodeId, NodeKind, Scan};

/// Bounds the time that taking an inventory takes. The other files are judged by their ctime.
const MAX_STAMPED_AT_ONCE: usize = 10_000;
/// The coarse clock is past any file's timestamp after this time: two ticks at its slowest rate.
const SETTLING_TIME: Duration = Duration::from_millis(20);

impl Engine {
    /// Notes an event for `name` in the node `id`, or for the node itself if `name` is empty.
    pub(super) fn note_change(&mut self, id: NodeId, name: &OsStr, change: EventMask) {
        let node = &self.tree[id];
        let rule = &node.rule;
        if !(rule.audit.catch_up && change.intersects(NAME_CHANGES | EDITS)) {
            return;
        }
        self.is_inventory_outdated = self.is_inventory_outdated
            || match node.kind {
                NodeKind::Ancestor => node.looks_for(name),
                _ => !(rule.has_excludes() && rule.excludes(&node.path_of(name))),
            };
        // With only `close_write`, a write is not reported until the file is closed.
        let awaits_close = change == EventMask::MODIFY
            && rule.mask.wants(EventMask::CLOSE_WRITE)
            && !rule.mask.wants(EventMask::MODIFY);
        if node.kind != NodeKind::Ancestor
            && let Some(stamp) = self.tree.stamp_mut(id, name)
            && !(change == EventMask::ATTRIB && *stamp == Some(Stamp::UNREPORTED))
        {
            *stamp = awaits_close.then_some(Stamp::UNREPORTED);
        }
    }

    /// Stamps a file that a scan has seen. `name` is as for [`Self::note_change`].
    pub(super) fn note_scanned(&mut self, id: NodeId, name: &OsStr, meta: &Metadata, scan: Scan) {
        if self.tree[id].rule.audit.catch_up
            && !meta.is_dir()
            && let Some(stamp) = self.tree.stamp_mut(id, name)
            && !(scan == Scan::Silent && *stamp == Some(Stamp::UNREPORTED))
        {
            *stamp = Stamp::if_settled(meta);
        }
    }

    pub fn is_inventory_outdated(&self) -> bool {
        self.is_inventory_outdated
    }

    /// Whether any event has been reported since the last call.
    pub fn take_has_reported(&mut self) -> bool {
        std::mem::take(&mut self.reporter.has_reported)
    }

    /// Records the files as far as their changes have been reported. `None` while it is not known
    /// yet what is at each configured path.
    pub fn take_inventory(&mut self) -> Option<Inventory> {
        if self.scan_queue.has_new_paths() {
            return None;
        }
        let are_all_settled = self.stamp_files();
        // A new stamp may include a change whose event is still queued. That event removes it.
        self.advance(0);
        self.is_inventory_outdated = !are_all_settled;
        Some(self.inventory())
    }

    /// Like [`Self::take_inventory`], for an engine that will handle no more events. It leaves
    /// whatever changes meanwhile to the next run, so that each change is reported by only one.
    pub fn take_last_inventory(&mut self) -> Option<Inventory> {
        if self.scan_queue.has_new_paths() {
            return None;
        }
        if !self.stamp_files() {
            std::thread::sleep(SETTLING_TIME);
            self.stamp_files();
        }
        self.read();
        for event in std::mem::take(&mut self.unhandled).events {
            if event.change.contains(EventMask::Q_OVERFLOW) {
                return None;
            }
            for &subscriber in self.inotify.subscribers(event.watch) {
                if let Subscriber::Node(id) = subscriber
                    && event.change.intersects(NAME_CHANGES | EDITS)
                    && let Some(stamp) = self.tree.stamp_mut(id, &event.name)
                {
                    *stamp = Some(Stamp::UNREPORTED);
                }
            }
        }
        Some(self.inventory())
    }

    /// The top nodes of the rules that have `catch_up`.
    pub(super) fn catch_up_tops(&self) -> impl Iterator<Item = NodeId> {
        let tops = self.tops.iter().copied();
        tops.filter(|&top| self.tree[top].rule.audit.catch_up)
    }

    /// Stamps the files that have no stamp. Returns false if some have changed too recently.
    fn stamp_files(&mut self) -> bool {
        let (mut unstamped, mut are_all_settled) = (Vec::new(), true);
        for id in self.catch_up_tops().flat_map(|top| self.tree.subtree(top)) {
            let node = &self.tree[id];
            if node.kind == NodeKind::Ancestor || node.pending_scan.is_some() {
                continue;
            }
            if node.inode_id.is_some_and(|inode| !inode.is_dir) && self.tree.stamp_of(id).is_none()
            {
                unstamped.push((id, Box::default()));
            }
            let entries = node.entries().into_iter().flatten();
            let files = entries.filter(|(_, entry)| !entry.is_dir && entry.stamp.is_none());
            let room = MAX_STAMPED_AT_ONCE.saturating_sub(unstamped.len());
            unstamped.extend(files.take(room).map(|(name, _)| (id, name.clone())));
        }
        for (id, name) in unstamped {
            let node = &self.tree[id];
            self.note_access(&node.path);
            let meta = disk::stat(
                &node.path_of(&name),
                name.is_empty() && node.follows_links(),
            );
            if let (Some(stamp), Ok(meta)) = (self.tree.stamp_mut(id, &name), meta) {
                *stamp = Stamp::if_settled(&meta);
                are_all_settled &= stamp.is_some();
            }
        }
        are_all_settled
    }

    fn inventory(&self) -> Inventory {
        Inventory(
            self.catch_up_tops()
                .map(|top| self.inventory_of(top))
                .collect(),
        )
    }

    /// What has not been compared yet is carried over from the previous inventory.
    fn inventory_of(&self, top: NodeId) -> RuleInventory {
        let remaining = self.catch_up.remaining.get(&top).cloned();
        let mut inventory = remaining.unwrap_or_else(|| RuleInventory {
            path: self.tree[top].rule.path.clone(),
            roots: Listing::empty(self.handled_until),
            directories: BTreeMap::new(),
        });
        if inventory.roots.files.is_empty() {
            inventory.roots.since = self.handled_until;
        }
        for id in self.tree.subtree(top) {
            let node = &self.tree[id];
            let mut listing = self.empty_listing_of(node);
            if let (NodeKind::Root, Some(inode)) = (node.kind, node.inode_id) {
                let (is_dir, stamp) = (inode.is_dir, self.tree.stamp_of(id));
                let roots = &mut inventory.roots;
                roots
                    .files
                    .insert(node.path.as_os_str().into(), KnownFile { is_dir, stamp });
                roots.since = roots.since.min(listing.since);
            }
            // A new directory that has not been scanned gets an empty listing, so that the next run
            // reports its contents.
            if node.kind != NodeKind::Ancestor
                && (node.entries().is_some() || node.pending_scan == Some(Scan::Full))
            {
                let entries = node.entries().into_iter().flatten();
                listing.files.extend(entries.map(|(name, entry)| {
                    let (is_dir, stamp) = (entry.is_dir, entry.stamp);
                    (name.clone(), KnownFile { is_dir, stamp })
                }));
                inventory
                    .directories
                    .insert(node.path.to_path_buf(), listing);
            }
        }
        inventory
    }

    fn empty_listing_of(&self, node: &Node) -> Listing {
        let mut listing = Listing::empty(match node.pending_scan {
            Some(Scan::Since(since)) => since,
            _ => self.handled_until,
        });
        listing
            .files
            .reserve(node.entries().map_or(0, Entries::len));
        listing
    }
}
