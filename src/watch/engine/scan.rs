//! The first half of a scan: adds the watches for a node's path, and then reads that path.
//!
//! In that order, each change is either in the listing or has an event. `reconcile` is the second
//! half.

use std::fs::{self, Metadata};
use std::io;

use inotify::{EventMask, WatchMask};

use super::{Engine, Subscriber};
use crate::watch::mask::{EDITS, NAME_CHANGES};
use crate::watch::os::disk::{self, ListedEntry};
use crate::watch::os::inbox::WatchId;
use crate::watch::os::instance::Interest;
use crate::watch::tree::{Node, NodeId, NodeKind, SymlinkHop};

/// What a scan found at a node's path. The node is subscribed to these watches as well as its old
/// ones, until the result is reconciled or discarded.
#[derive(Debug, Default)]
pub struct ScanResult {
    pub watch: Option<WatchId>,
    pub hops: Vec<SymlinkHop>,
    /// Set only for an ancestor or a root.
    pub meta: Option<Metadata>,
    /// Set only for a directory.
    pub names: Option<Vec<ListedEntry>>,
    /// Why a field above is missing, unless the reason is that the path does not exist.
    pub error: Option<io::Error>,
}

impl ScanResult {
    /// Like `result.ok()`, but keeps any error other than "not found" in `self.error`.
    fn record_error<T>(&mut self, result: io::Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(error) if disk::is_not_found(&error) => {}
            Err(error) => self.error = Some(error),
        }
        None
    }
}

impl Engine {
    pub(super) fn scan_path(&mut self, id: NodeId) -> ScanResult {
        let node = &self.tree[id];
        self.note_access(&node.path);
        let mut found = ScanResult::default();
        if node.follows_links() {
            disk::trace_link(&node.path, |dir, name| {
                let interest = Interest {
                    changes: EventMask::empty(),
                    for_name: Some((name, NAME_CHANGES)),
                    flags: WatchMask::ONLYDIR,
                };
                let watch = self
                    .inotify
                    .watch(dir, interest, Subscriber::SymlinkHop(id));
                if let Some(watch) = found.record_error(watch) {
                    let path = dir.join(name);
                    found.hops.push(SymlinkHop { watch, path });
                }
            });
        }
        found.watch = found.record_error(self.place_watch(id));

        let node = &self.tree[id];
        if node.kind == NodeKind::Ancestor {
            // List the ancestor even if it cannot be watched, because the nodes below it may be
            // watchable.
            found.names = found.record_error(matching_names(node));
            found.meta = node.metadata().ok();
            return found;
        }
        if node.kind == NodeKind::Root {
            let meta = node.metadata();
            found.meta = found
                .record_error(meta)
                .filter(|meta| meta.is_dir() || !node.rule.mask.onlydir);
        }
        let is_dir = node.kind == NodeKind::Subdirectory
            || found.meta.as_ref().is_some_and(Metadata::is_dir);
        if is_dir && found.watch.is_some() {
            found.names = found.record_error(disk::list(&node.path, node.follows_links()));
        }
        found
    }

    /// Watches the inode that is at the path of `id` now. The caller must keep or release that
    /// watch.
    pub(super) fn place_watch(&mut self, id: NodeId) -> io::Result<WatchId> {
        let node = &self.tree[id];
        self.inotify
            .watch(&node.path, interest(node), Subscriber::Node(id))
    }

    pub(super) fn discard(&mut self, id: NodeId, found: ScanResult) {
        self.release(id, found.watch, found.hops);
    }
}

/// What a node needs from its watch: the events for the tree, and those that the rule asks for.
fn interest(node: &Node) -> Interest<'_> {
    let (mask, audit) = (node.rule.mask, node.rule.audit);
    let configured = mask.changes & EventMask::from_bits_truncate(libc::IN_ALL_EVENTS);
    let (mut changes, mut for_name) = (EventMask::empty(), None);
    if node.kind == NodeKind::Ancestor {
        let mut for_segment = NAME_CHANGES;
        if node.is_parent_of_root() {
            // Only the parent directory's watch sees a new file being closed before the file has
            // its own watch.
            for_segment |= configured & EventMask::CLOSE_WRITE;
            // A rename to the configured path begins under another name.
            changes.set(EventMask::MOVED_FROM, audit.details);
        }
        if node.segment().is_wildcard() {
            changes |= for_segment;
        } else {
            for_name = Some((node.segment().name.as_os_str(), for_segment));
        }
    } else {
        changes = NAME_CHANGES | EventMask::MOVE_SELF | configured;
        if audit.catch_up && mask.wants(EDITS) {
            // Every edit changes the file's stamp, which would pass for an offline change.
            changes |= EDITS;
        }
    }
    let mut flags = WatchMask::empty();
    flags.set(WatchMask::DONT_FOLLOW, !node.follows_links());
    flags.set(
        WatchMask::ONLYDIR,
        node.kind != NodeKind::Root || mask.onlydir,
    );
    Interest {
        changes,
        for_name,
        flags,
    }
}

/// The names in an ancestor that match its segment. If a name is spelled exactly like the wildcard,
/// only that name matches.
fn matching_names(ancestor: &Node) -> io::Result<Vec<ListedEntry>> {
    let segment = ancestor.segment();
    match fs::symlink_metadata(ancestor.path.join(&segment.name)) {
        Ok(meta) => Ok(vec![ListedEntry {
            name: segment.name.as_os_str().into(),
            is_dir: meta.is_dir(),
        }]),
        Err(_) if segment.is_wildcard() && !ancestor.is_literal => {
            let mut names = disk::list(&ancestor.path, true)?;
            names.retain(|listed| segment.matches(&listed.name));
            Ok(names)
        }
        Err(error) if disk::is_not_found(&error) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}
