//! What we know of the file system: for each rule, a tree of paths that starts at `/`.
//!
//! It cannot hold a cycle. Only this module writes the links between nodes, and it keeps a node's
//! `parent` and that parent's entry in step. A link is made either to a new node, or by
//! [`Tree::attach`], which takes only a node that has no parent and is not above the new one.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::ops::{Index, IndexMut};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use slotmap::{SlotMap, new_key_type};

use super::disk::Moment;
use super::kernel::WatchId;
use super::long_path::ShortPath;
use super::rule::{Rule, Segment};

new_key_type! {
    pub struct NodeId;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A directory on the way to a configured path. Only the next name in it matters.
    Step,
    /// The configured path, or one match of its wildcards.
    Root,
    /// A directory below a root.
    Inner,
}

/// A look at a node's path that is owed, and what to report of its findings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    /// Nothing: this is where watching starts.
    Silent,
    /// What differs from what we knew, and what is stamped with this time or a later one.
    Since(Moment),
    /// Everything: it has just been made.
    Fresh,
}

impl Visit {
    /// The visit that reports all that either would.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Fresh, _) | (_, Self::Fresh) => Self::Fresh,
            (Self::Since(one), Self::Since(other)) => Self::Since(one.min(other)),
            (Self::Silent, visit) | (visit, Self::Silent) => visit,
        }
    }
}

/// The inode that was at the path of a step or a root at the last visit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupant {
    pub device: u64,
    pub inode: u64,
    pub is_dir: bool,
}

impl Occupant {
    pub fn of(meta: &Metadata) -> Self {
        Self {
            device: meta.dev(),
            inode: meta.ino(),
            is_dir: meta.is_dir(),
        }
    }
}

/// How something came to a root's path, from then until its visit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Created { is_closed: bool },
    Renamed { is_dir: bool, over_another: bool },
}

/// A name that a node's symlink leads through.
#[derive(Debug)]
pub struct Hop {
    pub watch: WatchId,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub is_dir: bool,
    pub node: Option<NodeId>,
    /// It took this name from another file, by a rename.
    pub has_replaced: bool,
}

pub type Entries = HashMap<Box<OsStr>, Entry>;

#[derive(Debug)]
#[allow(clippy::struct_excessive_bools)] // No two of them depend on each other.
pub struct Node {
    pub rule: Arc<Rule>,
    pub role: Role,
    /// The number of names in `path`, up to the root.
    depth: usize,
    /// None at the top, and between the two halves of a rename.
    parent: Option<NodeId>,
    pub path: Arc<Path>,
    pub watch: Option<WatchId>,
    pub hops: Vec<Hop>,
    /// None until the directory has been listed. A step keeps only the names that match.
    entries: Option<Entries>,

    pub visit: Option<Visit>,
    pub is_queued: bool,
    /// It could not be watched or listed, and waits for another try.
    pub is_blocked: bool,
    /// This visit is such a try.
    pub is_retried: bool,
    /// Its watch may be on something that has left the path, so its events count for nothing.
    pub is_deaf: bool,
    /// The round in which a `oneshot` watch had its event.
    pub spent_in: Option<u64>,

    /// A step holds a name that is spelled just like its wildcard.
    pub is_literal: bool,
    /// A step has lost a root, so the next one takes the place of another.
    pub has_lost_root: bool,
    pub occupant: Option<Occupant>,
    pub arrival: Option<Arrival>,
}

impl Node {
    fn new(rule: Arc<Rule>, depth: usize, path: Arc<Path>) -> Self {
        Self {
            role: match depth.cmp(&rule.segments.len()) {
                Ordering::Less => Role::Step,
                Ordering::Equal => Role::Root,
                Ordering::Greater => Role::Inner,
            },
            rule,
            depth,
            parent: None,
            path,
            watch: None,
            hops: Vec::new(),
            entries: None,
            visit: None,
            is_queued: false,
            is_blocked: false,
            is_retried: false,
            is_deaf: false,
            spent_in: None,
            is_literal: false,
            has_lost_root: false,
            occupant: None,
            arrival: None,
        }
    }

    /// The name that a step looks for.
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

    pub fn is_last_step(&self) -> bool {
        self.depth + 1 == self.rule.segments.len()
    }

    /// Whether no visit has yet told what is at a step or a root.
    pub fn is_unseen(&self) -> bool {
        match self.role {
            Role::Step => self.entries.is_none(),
            Role::Root => self.occupant.is_none(),
            Role::Inner => false,
        }
    }

    pub fn follows_links(&self) -> bool {
        match self.role {
            Role::Step => true,
            Role::Root => !self.rule.mask.dont_follow,
            Role::Inner => false,
        }
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        let path = ShortPath::to(&self.path)?;
        if self.follows_links() {
            fs::metadata(&*path)
        } else {
            fs::symlink_metadata(&*path)
        }
    }

    pub fn name(&self) -> &OsStr {
        // Not `file_name`, which has none for a configured `..`.
        (self.path.components().next_back()).map_or(OsStr::new(""), |name| name.as_os_str())
    }

    pub fn entry(&self, name: &OsStr) -> Option<Entry> {
        self.entries.as_ref()?.get(name).copied()
    }

    pub fn parent(&self) -> Option<NodeId> {
        self.parent
    }

    /// Whether it is a directory that has lost its name in a rename, and has no new one yet.
    pub fn is_detached(&self) -> bool {
        self.parent.is_none() && self.role == Role::Inner
    }

    /// None until the directory has been listed.
    pub fn entries(&self) -> Option<&Entries> {
        self.entries.as_ref()
    }

    pub fn mark_listed(&mut self, capacity: usize) {
        (self.entries).get_or_insert_with(|| Entries::with_capacity(capacity));
    }

    pub fn mark_replaced(&mut self, name: &OsStr) {
        if let Some(entry) = self.entries.as_mut().and_then(|it| it.get_mut(name)) {
            entry.has_replaced = true;
        }
    }

    pub fn children(&self) -> impl Iterator<Item = NodeId> {
        (self.entries.iter().flat_map(Entries::values)).filter_map(|entry| entry.node)
    }
}

#[derive(Debug, Default)]
pub struct Tree(SlotMap<NodeId, Node>);

impl Tree {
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

    /// Adds a node like one that has just left `name` in `parent`.
    pub fn add_detached(&mut self, parent: NodeId, name: &OsStr) -> NodeId {
        let above = &self[parent];
        let (rule, path) = (Arc::clone(&above.rule), above.path.join(name).into());
        self.0.insert(Node::new(rule, above.depth + 1, path))
    }

    /// Puts the detached directory `id` at `name` in `parent`, with new paths for all in it.
    /// Returns false, and does nothing, if `id` does not belong there: above all, below itself.
    #[must_use]
    pub fn attach(&mut self, parent: NodeId, name: &OsStr, id: NodeId) -> bool {
        let fits = self.get(id).is_some_and(|node| {
            node.is_detached()
                && Arc::ptr_eq(&node.rule, &self[parent].rule)
                && !self.lineage(parent).any(|above| std::ptr::eq(above, node))
        });
        if fits {
            self.link(parent, name.into(), true, Some(id));
            self[id].path = self[parent].path.join(name).into();
            for below in self.subtree(id).into_iter().skip(1) {
                let above = self[below].parent.expect("it was reached from its parent");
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
        };
        let entries = self[parent].entries.get_or_insert_default();
        let former = entries.insert(name, entry).and_then(|entry| entry.node);
        assert!(
            former.is_none(),
            "a name's node is taken before it is reused"
        );
        if let Some(node) = node {
            self[node].parent = Some(parent);
        }
    }

    /// Takes `name` out of `parent`. Its node is then detached, and the caller's to attach or remove.
    pub fn take_entry(&mut self, parent: NodeId, name: &OsStr) -> Option<Entry> {
        let entry = self[parent].entries.as_mut()?.remove(name)?;
        if let Some(node) = entry.node {
            self[node].parent = None;
        }
        Some(entry)
    }

    /// Makes `id` as if it had never been listed. Returns its children, which are then detached.
    #[must_use]
    pub fn take_entries(&mut self, id: NodeId) -> Vec<NodeId> {
        let children: Vec<_> = self[id].children().collect();
        for &child in &children {
            self[child].parent = None;
        }
        self[id].entries = None;
        children
    }

    /// Whether a top leads to `id`, so that its path means something.
    pub fn is_attached(&self, id: NodeId) -> bool {
        !self.lineage(id).any(Node::is_detached)
    }

    /// `id` and all below it, parents first.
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
    pub fn lineage(&self, id: NodeId) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(&self[id]), |node| Some(&self[node.parent?]))
    }

    pub fn get(&self, id: NodeId) -> Option<&Node> {
        self.0.get(id)
    }

    /// Removes `id` and all below it, and returns them. Its parent keeps just the name.
    pub fn remove(&mut self, id: NodeId) -> Vec<(NodeId, Node)> {
        let mut removed = Vec::new();
        if let Some(node) = self.get(id) {
            if let Some(parent) = node.parent {
                let name: Box<OsStr> = node.name().into();
                let entry = self.take_entry(parent, &name).expect("its parent has it");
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
