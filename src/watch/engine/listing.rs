//! Compares a directory's listing with what was known of it, and reports the difference.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;

use inotify::EventMask;

use super::{Engine, Health};
use crate::watch::disk::{Moment, Name};
use crate::watch::long_path::ShortPath;
use crate::watch::mask::of_kind;
use crate::watch::tree::{Entry, Node, NodeId, Role, Visit};

impl Engine {
    pub(super) fn settle_directory(&mut self, id: NodeId, names: Vec<Name>, visit: Visit) {
        let node = &mut self.tree[id];
        let was_listed = node.entries().is_some();
        let takes_new_dirs = node.rule.auto_add && visit != Visit::Silent;
        let descends = node.rule.recurse || node.role == Role::Inner;
        node.mark_listed(names.len());
        for name in vanished(node, &names) {
            self.report_vanished(id, &name);
        }

        for (Name { name, is_dir }, meta) in with_metadata(&self.tree[id], names, visit) {
            let known = self.tree[id].entry(&name);
            let is_new = known.is_none()
                && match visit {
                    Visit::Silent => false,
                    Visit::Since(since) if !was_listed => meta
                        .as_ref()
                        .is_some_and(|meta| birth(meta).is_since(since)),
                    Visit::Since(_) | Visit::Fresh => true,
                };
            if is_new {
                self.report_new(id, &name, is_dir, meta.as_deref());
            } else if let (Visit::Since(since), Some(meta), false) = (visit, &meta, is_dir) {
                self.report_if_changed(id, &name, meta, since);
            }

            let is_wanted = is_dir && (descends || (is_new && takes_new_dirs));
            match known {
                Some(Entry { node: Some(_), .. }) => {}
                // Without `auto_add`, only a change of config takes in a directory passed over.
                Some(_) if !(is_wanted && visit == Visit::Silent) => {}
                _ if is_wanted => {
                    let child = self.tree.add_child(id, &name, is_dir);
                    self.tree[child].visit = Some(if is_new { Visit::Fresh } else { visit });
                }
                _ => self.tree.add_name(id, name, is_dir),
            }
        }
    }

    fn report_new(&mut self, id: NodeId, name: &OsStr, is_dir: bool, meta: Option<&Metadata>) {
        let node = &mut self.tree[id];
        let is_older_than_its_directory = || {
            let born = (meta.and_then(Moment::born), node.metadata().ok());
            matches!(born, (Some(file), Some(dir)) if file < birth(&dir))
        };
        if node.rule.mask.wants(EventMask::MOVED_TO) && is_older_than_its_directory() {
            return (self.reporter).entry(node, name, of_kind(EventMask::MOVED_TO, is_dir));
        }
        let change = self.or_rename(id, EventMask::CREATE, EventMask::MOVED_TO);
        let node = &mut self.tree[id];
        self.reporter.entry(node, name, of_kind(change, is_dir));
        if !is_dir && meta.is_none_or(Metadata::is_file) {
            if meta.is_none_or(|meta| meta.len() > 0) {
                self.reporter.entry(node, name, EventMask::MODIFY);
            }
            self.reporter.entry(node, name, EventMask::CLOSE_WRITE);
        }
        if let Some(meta) = meta {
            self.report_attributes(id, name, meta);
        }
    }

    /// A repair cannot tell `change` from `rename`, so it says whichever is asked for.
    fn or_rename(&self, id: NodeId, change: EventMask, rename: EventMask) -> EventMask {
        if self.health == Health::Repairing && !self.tree[id].rule.mask.wants(change) {
            rename
        } else {
            change
        }
    }

    /// Reports if something other than a write was the last to touch a file.
    pub(super) fn report_attributes(&mut self, id: NodeId, name: &OsStr, meta: &Metadata) {
        if Moment::changed(meta) != Moment::written(meta) {
            let change = of_kind(EventMask::ATTRIB, meta.is_dir());
            self.reporter.entry(&mut self.tree[id], name, change);
        }
    }

    pub(super) fn report_if_changed(
        &mut self,
        id: NodeId,
        name: &OsStr,
        meta: &Metadata,
        since: Moment,
    ) {
        if Moment::changed(meta).is_since(since) {
            // Even if the time of writing is old, for anyone can set that back.
            self.reporter.rewritten(&mut self.tree[id], name);
            self.report_attributes(id, name, meta);
        }
    }

    /// Reports that `name` is gone, and before that all that we knew to be in it.
    fn report_vanished(&mut self, id: NodeId, name: &OsStr) {
        let entry = self.tree.take_entry(id, name).expect("it was known");
        let change = self.or_rename(id, EventMask::DELETE, EventMask::MOVED_FROM);
        if let Some(child) = entry.node {
            self.report_contents(child, change);
            self.forget(child);
        }
        let change = of_kind(change, entry.is_dir);
        self.reporter.entry(&mut self.tree[id], name, change);
    }

    /// Reports `change` for all that we know to be below `id`, from the bottom up.
    pub(super) fn report_contents(&mut self, id: NodeId, change: EventMask) {
        for below in self.tree.subtree(id).into_iter().rev() {
            let dir = &mut self.tree[below];
            for (name, entry) in dir.entries().cloned().unwrap_or_default() {
                (self.reporter).entry(dir, &name, of_kind(change, entry.is_dir));
            }
        }
    }
}

/// The entries of `dir` that are not among `names`. In a step, their kind is of no account.
pub fn vanished(dir: &Node, names: &[Name]) -> Vec<Box<OsStr>> {
    let Some(entries) = dir.entries().filter(|entries| !entries.is_empty()) else {
        return Vec::new();
    };
    let kind = |is_dir| is_dir && dir.role != Role::Step;
    let listed: HashSet<_> = names.iter().map(|it| (&it.name, kind(it.is_dir))).collect();
    (entries.iter())
        .filter(|&(name, entry)| !listed.contains(&(name, kind(entry.is_dir))))
        .map(|(name, _)| name.clone())
        .collect()
}

/// Adds what a visit needs to know in order to report, with the oldest file first.
fn with_metadata(dir: &Node, names: Vec<Name>, visit: Visit) -> Vec<(Name, Option<Box<Metadata>>)> {
    let mut all: Vec<_> = names.into_iter().map(|name| (name, None)).collect();
    if visit != Visit::Silent
        && let Ok(path) = ShortPath::to(&dir.path)
    {
        for (listed, meta) in &mut all {
            *meta = (fs::symlink_metadata(path.join(&*listed.name)).ok()).map(Box::new);
        }
        all.sort_by_key(|(_, meta)| meta.as_deref().map(|meta| (birth(meta), meta.ino())));
    }
    all
}

fn birth(meta: &Metadata) -> Moment {
    Moment::born(meta).unwrap_or_else(|| Moment::changed(meta))
}
