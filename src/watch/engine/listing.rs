//! Compares a directory's listing with the names in its node, and reports the difference as events.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;

use inotify::EventMask;

use super::{Engine, SyncState};
use crate::watch::mask::with_dir_flag;
use crate::watch::os::disk::{FileTime, ListedEntry};
use crate::watch::os::long_path::ShortPath;
use crate::watch::tree::{Entry, Node, NodeId, NodeKind, Scan};

/// A listed name, with its metadata if the scan needs that and the file still exists.
pub type ListedFile = (ListedEntry, Option<Box<Metadata>>);

impl Engine {
    pub(super) fn reconcile_directory(&mut self, id: NodeId, names: Vec<ListedEntry>, scan: Scan) {
        let node = &mut self.tree[id];
        let was_listed = node.entries().is_some();
        let auto_add = node.rule.auto_add;
        let descends = node.rule.recurse || node.kind == NodeKind::Subdirectory;
        node.mark_listed(names.len());
        for name in vanished(node, &names) {
            self.report_vanished(id, &name);
        }

        let files = with_metadata(&self.tree[id], names, scan);
        let has_caught_up = !was_listed && self.catch_up_directory(id, &files);
        let scan = if has_caught_up { Scan::Silent } else { scan };
        for (ListedEntry { name, is_dir }, meta) in files {
            let known = self.tree[id].entry(&name);
            let is_new = known.is_none()
                && match scan {
                    Scan::Silent => false,
                    Scan::Since(since) if !was_listed => meta
                        .as_ref()
                        .is_some_and(|meta| creation_time(meta).is_since(since)),
                    Scan::Since(_) | Scan::Full => true,
                };
            if is_new {
                self.report_new(id, &name, is_dir, meta.as_deref());
            } else if let (Scan::Since(since), Some(meta), false) = (scan, &meta, is_dir) {
                self.report_if_changed(id, &name, meta, since);
            }

            let is_wanted = is_dir
                && (descends || (auto_add && (is_new || self.was_watched_before(id, &name))));
            let to_stamp = meta.map(|meta| (name.clone(), meta));
            match known {
                Some(Entry { node: Some(_), .. }) => {}
                // Without `auto_add`, a known but unwatched directory gets a node only when the
                // config changes.
                Some(_) if !(is_wanted && scan == Scan::Silent) => {}
                _ if is_wanted => {
                    let child = self.tree.add_child(id, &name, is_dir);
                    self.tree[child].pending_scan = Some(if is_new { Scan::Full } else { scan });
                }
                _ => self.tree.add_name(id, name, is_dir),
            }
            if let Some((name, meta)) = to_stamp {
                self.note_scanned(id, &name, &meta, scan);
            }
        }
    }

    /// Reports the events that a watch would have seen when `name` was created or moved in.
    pub(super) fn report_new(
        &mut self,
        id: NodeId,
        name: &OsStr,
        is_dir: bool,
        meta: Option<&Metadata>,
    ) {
        let node = &mut self.tree[id];
        let is_older_than_its_directory = || {
            let born = (meta.and_then(FileTime::btime), node.metadata().ok());
            matches!(born, (Some(file), Some(dir)) if file < creation_time(&dir))
        };
        if node.rule.mask.wants(EventMask::MOVED_TO) && is_older_than_its_directory() {
            return self.reporter.report_entry(
                node,
                name,
                with_dir_flag(EventMask::MOVED_TO, is_dir),
            );
        }
        let change = self.change_or_rename(id, EventMask::CREATE, EventMask::MOVED_TO);
        let node = &mut self.tree[id];
        self.reporter
            .report_entry(node, name, with_dir_flag(change, is_dir));
        if !is_dir && meta.is_none_or(Metadata::is_file) {
            if meta.is_none_or(|meta| meta.len() > 0) {
                self.reporter.report_entry(node, name, EventMask::MODIFY);
            }
            self.reporter
                .report_entry(node, name, EventMask::CLOSE_WRITE);
        }
        if let Some(meta) = meta {
            self.report_attributes(id, name, meta);
        }
    }

    /// A repair or a catch-up cannot tell a create or delete from a rename. It reports `change` if
    /// the mask has that, and otherwise `rename`.
    pub(super) fn change_or_rename(
        &self,
        id: NodeId,
        change: EventMask,
        rename: EventMask,
    ) -> EventMask {
        let is_in_doubt = self.sync_state == SyncState::Repairing || self.reporter.is_offline;
        if is_in_doubt && !self.tree[id].rule.mask.wants(change) {
            rename
        } else {
            change
        }
    }

    /// Reports `IN_ATTRIB` if the file's last change was not a write.
    pub(super) fn report_attributes(&mut self, id: NodeId, name: &OsStr, meta: &Metadata) {
        if FileTime::ctime(meta) != FileTime::mtime(meta) {
            let change = with_dir_flag(EventMask::ATTRIB, meta.is_dir());
            self.reporter.report_entry(&mut self.tree[id], name, change);
        }
    }

    pub(super) fn report_if_changed(
        &mut self,
        id: NodeId,
        name: &OsStr,
        meta: &Metadata,
        since: FileTime,
    ) {
        if FileTime::ctime(meta).is_since(since) {
            self.report_changed(id, name, meta);
        }
    }

    pub(super) fn report_changed(&mut self, id: NodeId, name: &OsStr, meta: &Metadata) {
        // Report a write even if the mtime is old, because any writer can set the mtime back.
        self.reporter.report_rewrite(&mut self.tree[id], name);
        self.report_attributes(id, name, meta);
    }

    /// Reports that `name` is gone, after everything that was known to be below it.
    fn report_vanished(&mut self, id: NodeId, name: &OsStr) {
        let entry = self
            .tree
            .take_entry(id, name)
            .expect("a vanished name has an entry");
        let change = self.change_or_rename(id, EventMask::DELETE, EventMask::MOVED_FROM);
        if let Some(child) = entry.node {
            self.report_contents(child, change);
            self.forget(child);
        }
        let change = with_dir_flag(change, entry.is_dir);
        self.reporter.report_entry(&mut self.tree[id], name, change);
    }

    /// Reports `change` for every known name below `id`, deepest first.
    pub(super) fn report_contents(&mut self, id: NodeId, change: EventMask) {
        for below in self.tree.subtree(id).into_iter().rev() {
            let dir = &mut self.tree[below];
            for (name, entry) in dir.entries().cloned().unwrap_or_default() {
                self.reporter
                    .report_entry(dir, &name, with_dir_flag(change, entry.is_dir));
            }
        }
    }
}

/// The entries of `dir` that are not among `names`. A file that became a directory, or the reverse,
/// counts as vanished, except in an ancestor.
pub fn vanished(dir: &Node, names: &[ListedEntry]) -> Vec<Box<OsStr>> {
    let Some(entries) = dir.entries().filter(|entries| !entries.is_empty()) else {
        return Vec::new();
    };
    let kind = |is_dir| is_dir && dir.kind != NodeKind::Ancestor;
    let listed: HashSet<_> = names
        .iter()
        .map(|listed| (&listed.name, kind(listed.is_dir)))
        .collect();
    entries
        .iter()
        .filter(|&(name, entry)| !listed.contains(&(name, kind(entry.is_dir))))
        .map(|(name, _)| name.clone())
        .collect()
}

/// Pairs each name with its metadata, oldest file first. A silent scan needs no metadata, except
/// for `catch_up`.
fn with_metadata(dir: &Node, names: Vec<ListedEntry>, scan: Scan) -> Vec<ListedFile> {
    let mut entries: Vec<_> = names.into_iter().map(|name| (name, None)).collect();
    if (scan != Scan::Silent || dir.rule.audit.catch_up)
        && let Ok(path) = ShortPath::to(&dir.path)
    {
        for (listed, meta) in &mut entries {
            *meta = fs::symlink_metadata(path.join(&*listed.name))
                .ok()
                .map(Box::new);
        }
        entries.sort_by_cached_key(|(_, meta)| {
            meta.as_deref()
                .map(|meta| (creation_time(meta), meta.ino()))
        });
    }
    entries
}

fn creation_time(meta: &Metadata) -> FileTime {
    FileTime::btime(meta).unwrap_or_else(|| FileTime::ctime(meta))
}
