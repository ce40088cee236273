//! Which of the paths that are served differ between two commits.
//!
//! Equal trees are skipped, unless they hold a link, whose target may have changed. A
//! [`LinkIndex`] says where the links are.

use std::collections::VecDeque;

use git2::Oid;

use super::link_index::LinkIndex;
use super::tree::{Budget, MAX_PATH_LENGTH, Node, Trees, is_within, join};
use crate::git::Result;

/// Where a link may lead, and still be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkReach {
    /// Within the root, which must not be a link itself.
    Root,
    /// As `Root`, and also to a file anywhere in the repository.
    AnyFile,
    Repository,
}

/// One of the two commits. Without a commit, nothing is served.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub trees: &'a Trees,
    pub commit: Option<Oid>,
}

pub struct Diff<'a> {
    pub old: Side<'a>,
    pub new: Side<'a>,
    pub root: &'a str,
    pub reach: LinkReach,
    /// The links of the old commit.
    pub links: &'a LinkIndex,
}

/// A folder that is served.
struct Folder {
    tree: Oid,
    /// Its canonical path.
    path: Vec<u8>,
    /// The canonical paths of the links that led here.
    chain: Vec<Vec<u8>>,
}

/// What one side serves at a path.
#[derive(Default)]
struct Served {
    link: Option<Oid>,
    file: Option<Node>,
    folder: Option<Folder>,
}

impl Diff<'_> {
    /// Calls `report` with each file or link that differs, relative to the root, the shallowest
    /// first. Names that are not UTF-8 are left out, as in a listing.
    pub fn run(&self, budget: &Budget, mut report: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let (old_root, new_root) = (self.root_of(self.old)?, self.root_of(self.new)?);
        let root = old_root.as_ref().or(new_root.as_ref());
        let root = root.map(|folder| folder.path.clone()).unwrap_or_default();
        let mut pending = VecDeque::from([(Vec::new(), old_root, new_root)]);
        while let Some((prefix, old, new)) = pending.pop_front() {
            let tree = |folder: &Option<Folder>| folder.as_ref().map(|folder| folder.tree);
            let old_tree = (self.old.trees, tree(&old));
            for (name, nodes) in Trees::pair(old_tree, (self.new.trees, tree(&new)), budget)? {
                let has_links = |old: &Folder| self.links.has_any_at(&join(&old.path, &name));
                if nodes[0] == nodes[1] && !old.as_ref().is_some_and(has_links) {
                    continue;
                }
                let path = join(&prefix, &name);
                let Some(text) = str::from_utf8(&path)
                    .ok()
                    .filter(|_| path.len() < MAX_PATH_LENGTH)
                else {
                    continue;
                };
                budget.spend_on_path(&path)?;
                let before = self.serve(self.old, old.as_ref(), &name, nodes[0], &root, budget)?;
                let after = self.serve(self.new, new.as_ref(), &name, nodes[1], &root, budget)?;
                if (before.link, before.file) != (after.link, after.file) {
                    report(text)?;
                }
                if self.may_differ(before.folder.as_ref(), after.folder.as_ref()) {
                    pending.push_back((path, before.folder, after.folder));
                }
            }
        }
        Ok(())
    }

    fn may_differ(&self, old: Option<&Folder>, new: Option<&Folder>) -> bool {
        match (old, new) {
            (None, None) => false,
            (Some(old), Some(new)) => old.tree != new.tree || self.links.has_any_at(&old.path),
            _ => true,
        }
    }

    fn root_of(&self, side: Side) -> Result<Option<Folder>> {
        let Some(commit) = side.commit else {
            return Ok(None);
        };
        let target = side.trees.resolve(commit, self.root.as_bytes())?.found();
        let may_be_link = self.reach == LinkReach::Repository;
        let target = target.filter(|target| may_be_link || !target.followed_link);
        Ok(target.and_then(|target| match target.node {
            Node::Folder(tree) => Some(Folder {
                tree,
                path: target.path,
                chain: Vec::new(),
            }),
            _ => None,
        }))
    }

    /// What `side` serves for `node`, which is the entry `name` of `parent`.
    fn serve(
        &self,
        side: Side,
        parent: Option<&Folder>,
        name: &[u8],
        node: Option<Node>,
        root: &[u8],
        budget: &Budget,
    ) -> Result<Served> {
        let mut served = Served::default();
        let (Some(commit), Some(parent), Some(mut node)) = (side.commit, parent, node) else {
            return Ok(served);
        };
        let (mut path, mut chain) = (join(&parent.path, name), parent.chain.clone());
        budget.spend(chain.len())?;
        if let Node::Link(id) = node {
            served.link = Some(id);
            let mut steps = 0;
            let resolved = side
                .trees
                .resolve_visiting(commit, &path, |_, _| steps += 1)?;
            budget.spend(steps)?;
            let Some(target) = resolved.found() else {
                return Ok(served);
            };
            let may_leave_root = match self.reach {
                LinkReach::Root => false,
                LinkReach::AnyFile => chain.is_empty() && matches!(target.node, Node::File { .. }),
                LinkReach::Repository => true,
            };
            chain.push(path);
            let is_loop = chain.iter().any(|link| is_within(link, &target.path));
            if is_loop || !(may_leave_root || is_within(&target.path, root)) {
                return Ok(served);
            }
            (node, path) = (target.node, target.path);
        }
        match node {
            Node::File { .. } => served.file = Some(node),
            Node::Folder(tree) => served.folder = Some(Folder { tree, path, chain }),
            Node::Link(_) | Node::Submodule => {}
        }
        Ok(served)
    }
}
