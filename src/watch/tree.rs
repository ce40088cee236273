//! The watch tree: the beacon's picture of the file system, with one tree of nodes for each rule.
//!
//! # Kinds of node
//!
//! For the path `/srv/app` with `recurse`:
//!
//! ```text
//! /                 Ancestor, and the rule's top node
//!   srv             Ancestor
//!     app           Root
//!       conf        Subdirectory
//!         app.ini   no node, only an entry in its directory's node
//! ```
//!
//! # States of a node
//!
//! ```text
//!         created          scanned
//! (start) -------> PENDING -------> LIVE <--------------------+
//!                   |   ^           |  |                      | MOVED_TO
//!       scan failed |   | retry     |  | MOVED_FROM, or       |
//!                   v   |           |  | renamed over         |
//!                  BLOCKED          |  +----------------> DETACHED
//!                                   |                         |
//!    overflow, mount, or the path   v                         | left the tree,
//!    leads to another inode       STALE --scanned--> LIVE     | or expired
//!                                                             v
//! any state --- deleted, or its rule is removed ---------> (removed)
//! ```
//!
//! | State | Fields | Meaning |
//! |---|---|---|
//! | Pending | `pending_scan` | Waits for its first scan, and has no watch yet |
//! | Live | `watch` | Its events update the tree and are reported |
//! | Stale | `is_stale`, `pending_scan` | Its events are ignored until it has been scanned |
//! | Blocked | `is_blocked`, `pending_scan` | Its last scan failed, and will be retried |
//! | Detached | no `parent` | A subdirectory between the events of a rename |
//!
//! The diagram shows the usual transitions. The states are flags and not an enum because they can
//! overlap: any scan can fail, a node in any state can be invalidated or detached, and a live node
//! has a pending scan after its rule has changed.
//!
//! # No cycles
//!
//! The tree cannot hold a cycle. Only this module writes the links between nodes, and it keeps a
//! node's `parent` and that parent's entry consistent. A link is made either to a new node, or by
//! [`Tree::attach`], which accepts only a node that has no parent and is not above its new parent.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::ops::{Index, IndexMut};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use slotmap::{SlotMap, new_key_type};

use super::os::disk::{self, FileTime, Stamp};
use super::os::inbox::WatchId;
use super::rule::{Rule, Segment};

new_key_type! {
    pub struct NodeId;
}

/// Where a node is, relative to its rule's configured path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    /// A directory above the configured path. Only the next component of that path matters in it.
    Ancestor,
    /// The watch root: the configured path, or one match of its wildcards.
    Root,
    /// A directory below a root.
    Subdirectory,
}

/// What a scan of a node reports. A scan watches and lists the node's path, and updates the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scan {
    /// Nothing. The scan only sets the baseline, as when watching starts.
    Silent,
    /// Every difference from the tree, and every file with a timestamp from this time on.
    Since(FileTime),
    /// Everything, because the directory has just been created.
    Full,
}

impl Scan {
    /// The scan that reports everything that either scan would.
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Full, _) | (_, Self::Full) => Self::Full,
            (Self::Since(one), Self::Since(other)) => Self::Since(one.min(other)),
            (Self::Silent, scan) | (scan, Self::Silent) => scan,
        }
    }
}

/// Identifies the inode that the last scan found at the path of an ancestor or a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InodeId {
    pub device: u64,
    pub inode: u64,
    pub is_dir: bool,
}

impl InodeId {
    pub fn of(meta: &Metadata) -> Self {
        Self {
            device: meta.dev(),
            inode: meta.ino(),
            is_dir: meta.is_dir(),
        }
    }
}

/// How a file or directory arrived at a root's path. It is kept from the event until the root's
/// scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Created { is_closed: bool },
    Renamed { is_dir: bool, over_another: bool },
}

/// A name that resolving a node's symlink looks up, with the watch on that name's directory.
#[derive(Debug)]
pub struct SymlinkHop {
    pub watch: WatchId,
    pub path: PathBuf,
}

/// A name in a listed directory. Only a name that is watched, or leads to a root, has a node.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub is_dir: bool,
    pub node: Option<NodeId>,
    /// A rename put this file over another file of the same name.
    pub has_replaced: bool,
    /// Under `catch_up`, the file's stamp if it is known, and has not changed since.
    pub stamp: Option<Stamp>,
}

pub type Entries = HashMap<Box<OsStr>, Entry>;

#[derive(Debug)]
#[allow(clippy::struct_excessive_bools)] // The flags can overlap: see the module's doc.
pub struct Node {
    pub rule: Arc<Rule>,
    pub kind: NodeKind,
    /// The number of components in `path`. Renames below a root do not update it.
    depth: usize,
    /// `None` for the node of `/`, and between the two events of a rename.
    parent: Option<NodeId>,
    pub path: Arc<Path>,
    pub watch: Option<WatchId>,
    pub hops: Vec<SymlinkHop>,
    /// `None` until the directory has been listed. An ancestor keeps only the names that match its
    /// segment.
    entries: Option<Entries>,

    /// The scan that this node needs, if any.
    pub pending_scan: Option<Scan>,
    /// The node is in the scan queue.
    pub is_queued: bool,
    /// The path could not be watched or listed, and the node waits for a retry.
    pub is_blocked: bool,
    /// The pending scan is such a retry.
    pub is_retry: bool,
    /// The watch may be on an inode that has left the path, or events were lost. The node's events
    /// are ignored until it has been scanned.
    pub is_stale: bool,
    /// The round in which a `oneshot` watch fired. The watch is silent for the rest of that round.
    pub oneshot_fired_in: Option<u64>,

    /// This ancestor contains a name that is spelled exactly like its wildcard, which is therefore
    /// taken literally.
    pub is_literal: bool,
    /// A root has disappeared from this ancestor, so the next one to arrive counts as a
    /// replacement.
    pub has_lost_root: bool,
    pub inode_id: Option<InodeId>,
    pub arrival: Option<Arrival>,
    /// Under `details`, the path from which a rename brought that arrival.
    pub moved_from: Option<Arc<Path>>,
}

impl Node {
    fn new(rule: Arc<Rule>, depth: usize, path: Arc<Path>) -> Self {
        Self {
            kind: match depth.cmp(&rule.segments.len()) {
                Ordering::Less => NodeKind::Ancestor,
                Ordering::Equal => NodeKind::Root,
                Ordering::Greater => NodeKind::Subdirectory,
            },
            rule,
            depth,
            parent: None,
            path,
            watch: None,
            hops: Vec::new(),
            entries: None,
            pending_scan: None,
            is_queued: false,
            is_blocked: false,
            is_retry: false,
            is_stale: false,
            oneshot_fired_in: None,
            is_literal: false,
            has_lost_root: false,
            inode_id: None,
            arrival: None,
            moved_from: None,
        }
    }

    /// The component of the configured path that this ancestor looks for.
    pub fn segment(&self) -> &Segment {
        &self.rule.segments[self.depth]
    }

    pub fn looks_for(&self, name: &OsStr) -> bool {
        if self.is_literal {
            self.segment().name == name
        } else {
            self.segment().matches(name)
        }
    }

    pub fn is_parent_of_root(&self) -> bool {
        self.depth + 1 == self.rule.segments.len()
    }

    /// Whether this is an ancestor or a root at which no scan has found anything yet.
    pub fn is_unscanned(&self) -> bool {
        match self.kind {
            NodeKind::Ancestor => self.entries.is_none(),
            NodeKind::Root => self.inode_id.is_none(),
            NodeKind::Subdirectory => false,
        }
    }

    pub fn follows_links(&self) -> bool {
        match self.kind {
            NodeKind::Ancestor => true,
            NodeKind::Root => !self.rule.mask.dont_follow,
            NodeKind::Subdirectory => false,
        }
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        disk::stat(&self.path, self.follows_links())
    }

    pub fn name(&self) -> &OsStr {
        // Not `file_name`, which is `None` for a configured `..`.
        self.path
            .components()
            .next_back()
            .map_or(OsStr::new(""), |name| name.as_os_str())
    }

    /// The path of `name` in this directory, or of the node itself if `name` is empty.
    pub fn path_of(&self, name: &OsStr) -> PathBuf {
        if name.is_empty() {
            self.path.to_path_buf()
        } else {
            self.path.join(name)
        }
    }

    pub fn entry(&self, name: &OsStr) -> Option<Entry> {
        self.entries.as_ref()?.get(name).copied()
    }

    pub fn parent(&self) -> Option<NodeId> {
        self.parent
    }

    /// Whether this is a subdirectory that has lost its name in a rename, and has no new name yet.
    pub fn is_detached(&self) -> bool {
        self.parent.is_none() && self.kind == NodeKind::Subdirectory
    }

    /// `None` until the directory has been listed.
    pub fn entries(&self) -> Option<&Entries> {
        self.entries.as_ref()
    }

    pub fn mark_listed(&mut self, capacity: usize) {
        self.entries
            .get_or_insert_with(|| Entries::with_capacity(capacity));
    }

    pub fn mark_replaced(&mut self, name: &OsStr) {
        if let Some(entry) = self
            .entries
            .as_mut()
            .and_then(|entries| entries.get_mut(name))
        {
            entry.has_replaced = true;
        }
    }

    pub fn children(&self) -> impl Iterator<Item = NodeId> {
        self.entries
            .iter()
            .flat_map(Entries::values)
            .filter_map(|entry| entry.node)
    }
}

#[derive(Debug, Default)]
pub struct Tree(SlotMap<NodeId, Node>);

impl Tree {
    /// Adds the *top* node of a rule's tree, which stands for `/`.
    pub fn add_top(&mut self, rule: Arc<Rule>) -> NodeId {
        self.0.insert(Node::new(rule, 0, Path::new("/").into()))
    }

    /// Adds a name that has no node.
    pub fn add_name(&mut self, parent: NodeId, name: Box<OsStr>, is_dir: bool) {
        self.link(parent, name, is_dir, None);
    }

    pub fn add_child(&mut self, parent: NodeId, name: &OsStr, is_dir: bool) -> NodeId {
        let child = self.add_detached(parent, name);
        self.link(parent, name.into(), is_dir, Some(child));
        child
    }

    /// Adds a detached node, as if it had just been renamed away from `name` in `parent`.
    pub fn add_detached(&mut self, parent: NodeId, name: &OsStr) -> NodeId {
        let above = &self[parent];
        let (rule, path) = (Arc::clone(&above.rule), above.path.join(name).into());
        self.0.insert(Node::new(rule, above.depth + 1, path))
    }

    /// Attaches the detached directory `id` as `name` in `parent`, and updates the paths of its
    /// subtree. Returns false and does nothing if `id` is attached, belongs to another rule, or
    /// would end up below itself.
    #[must_use]
    pub fn attach(&mut self, parent: NodeId, name: &OsStr, id: NodeId) -> bool {
        let fits = self.get(id).is_some_and(|node| {
            node.is_detached()
                && Arc::ptr_eq(&node.rule, &self[parent].rule)
                && !self.ancestry(parent).any(|above| std::ptr::eq(above, node))
        });
        if fits {
            self.link(parent, name.into(), true, Some(id));
            self[id].path = self[parent].path.join(name).into();
            for below in self.subtree(id).into_iter().skip(1) {
                let above = self[below].parent.expect("a descendant has a parent");
                self[below].path = self[above].path.join(self[below].name()).into();
            }
        }
        fits
    }

    fn link(&mut self, parent: NodeId, name: Box<OsStr>, is_dir: bool, node: Option<NodeId>) {
        let entry = Entry {
            is_dir,
            node,
            has_replaced: false,
            stamp: None,
        };
        let entries = self[parent].entries.get_or_insert_default();
        let former = entries.insert(name, entry).and_then(|entry| entry.node);
        assert!(
            former.is_none(),
            "an entry's node must be detached before its name is reused"
        );
        if let Some(node) = node {
            self[node].parent = Some(parent);
        }
    }

    /// Removes `name` from `parent`. The entry's node is then detached, and the caller must attach
    /// or remove it.
    pub fn take_entry(&mut self, parent: NodeId, name: &OsStr) -> Option<Entry> {
        let entry = self[parent].entries.as_mut()?.remove(name)?;
        if let Some(node) = entry.node {
            self[node].parent = None;
        }
        Some(entry)
    }

    /// Resets `id` to not listed. Returns its children, which are then detached.
    #[must_use]
    pub fn take_entries(&mut self, id: NodeId) -> Vec<NodeId> {
        let children: Vec<_> = self[id].children().collect();
        for &child in &children {
            self[child].parent = None;
        }
        self[id].entries = None;
        children
    }

    /// The stamp of `name` in the directory `id`, or of `id` itself if `name` is empty.
    pub fn stamp_mut(&mut self, id: NodeId, name: &OsStr) -> Option<&mut Option<Stamp>> {
        if name.is_empty() {
            let (parent, name) = (self[id].parent?, self[id].name().to_owned());
            return self.stamp_mut(parent, &name);
        }
        Some(&mut self[id].entries.as_mut()?.get_mut(name)?.stamp)
    }

    pub fn stamp_of(&self, id: NodeId) -> Option<Stamp> {
        self[self[id].parent?].entry(self[id].name())?.stamp
    }

    /// The top node of the rule of `id`, provided that `id` is attached.
    pub fn top_of(&self, id: NodeId) -> NodeId {
        let upwards = std::iter::successors(Some(id), |&below| self[below].parent);
        upwards.last().unwrap_or(id)
    }

    /// Whether `id` is connected to a top node. If not, its path is out of date.
    pub fn is_attached(&self, id: NodeId) -> bool {
        !self.ancestry(id).any(Node::is_detached)
    }

    /// `id` and all its descendants, parents first.
    pub fn subtree(&self, id: NodeId) -> Vec<NodeId> {
        let mut nodes = vec![id];
        let mut next = 0;
        while let Some(&parent) = nodes.get(next) {
            nodes.extend(self[parent].children());
            next += 1;
        }
        nodes
    }

    /// The node `id`, its parent, and so on up.
    pub fn ancestry(&self, id: NodeId) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(&self[id]), |node| Some(&self[node.parent?]))
    }

    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.0.get(id)
    }

    /// Removes `id` and its descendants, and returns them. The parent keeps the name, with no node.
    pub fn remove(&mut self, id: NodeId) -> Vec<(NodeId, Node)> {
        let mut removed = Vec::new();
        if let Some(node) = self.get(id) {
            if let Some(parent) = node.parent {
                let name: Box<OsStr> = node.name().into();
                let entry = self
                    .take_entry(parent, &name)
                    .expect("a parent has an entry for each child");
                self.add_name(parent, name, entry.is_dir);
            }
            let subtree = self.subtree(id).into_iter();
            removed.extend(subtree.filter_map(|below| Some((below, self.0.remove(below)?))));
        }
        removed
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.0[id]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.0[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::watch::Options;

    #[test]
    fn a_node_is_attached_neither_below_itself_nor_twice() {
        let options = Options {
            path: "/".into(),
            ..Options::default()
        };
        let (mut tree, name) = (Tree::default(), OsStr::new);
        let top = tree.add_top(Arc::new(Rule::new(&options).unwrap()));
        let outer = tree.add_child(top, name("outer"), true);
        let inner = tree.add_child(outer, name("inner"), true);
        assert!(!tree.attach(top, name("again"), inner));
        tree.take_entry(top, name("outer"));
        assert!(!tree.attach(inner, name("loop"), outer));
        assert!(!tree.attach(outer, name("loop"), outer));
        assert!(tree.attach(top, name("new"), outer));
        assert_eq!(*tree[inner].path, *Path::new("/new/inner"));
    }
}
