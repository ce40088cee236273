//! Where the links of one commit are.
//!
//! Finding them takes a walk of the whole tree. So the index is kept in the cache, and is moved
//! from one commit to the next at the cost of their difference.

use std::collections::BTreeSet;
use std::io;
use std::ops::Bound::{Included, Unbounded};
use std::path::Path;

use git2::Oid;

use super::tree::{Budget, MAX_PATH_LENGTH, Node, Trees, join};
use crate::git::Result;
use crate::git::fs::write_atomically;

const FORMAT: &str = "hotpath-git-links 1";

/// The format's name, the tree's id and the paths.
type Stored = (String, String, BTreeSet<Vec<u8>>);

#[derive(Clone, Default)]
pub struct LinkIndex {
    /// The root tree that `paths` describes.
    tree: Option<Oid>,
    /// The links, and the submodules that are still to be fetched. Like a link, such a submodule
    /// can change while its folder's id does not.
    paths: BTreeSet<Vec<u8>>,
}

impl LinkIndex {
    /// An empty index if `file` is missing or damaged.
    pub fn load(file: &Path) -> Self {
        let read = || {
            let (format, tree, paths): Stored =
                rmp_serde::from_slice(&fs_err::read(file).ok()?).ok()?;
            let tree = Some(tree.parse().ok()?);
            (format == FORMAT).then_some(Self { tree, paths })
        };
        read().unwrap_or_default()
    }

    pub fn save(&self, file: &Path) -> io::Result<()> {
        let Some(tree) = self.tree else {
            return Ok(());
        };
        let bytes = rmp_serde::to_vec(&(FORMAT, tree.to_string(), &self.paths));
        write_atomically(file, &bytes.map_err(io::Error::other)?)
    }

    /// Whether the canonical `path` is a link, or a folder with one somewhere under it.
    pub fn has_any_at(&self, path: &[u8]) -> bool {
        if self.paths.is_empty() {
            return false;
        }
        let prefix = join(path, b"");
        let mut later = self.paths.range::<[u8], _>((Included(&*prefix), Unbounded));
        self.paths.contains(path) || later.next().is_some_and(|link| link.starts_with(&prefix))
    }

    /// The index of `commit`.
    pub fn moved_to(&self, trees: &Trees, commit: Oid, budget: &Budget) -> Result<Self> {
        let tree = trees.root_tree(commit)?;
        // The tree of this index may have been pruned.
        (self.clone().apply(trees, tree, budget))
            .or_else(|_| Self::default().apply(trees, tree, budget))
    }

    fn apply(mut self, trees: &Trees, tree: Oid, budget: &Budget) -> Result<Self> {
        let mut pending = vec![(Vec::new(), [self.tree.replace(tree), Some(tree)])];
        while let Some((folder, [old, new])) = pending.pop() {
            if old == new || folder.len() >= MAX_PATH_LENGTH {
                continue;
            }
            for (name, nodes) in Trees::pair((trees, old), (trees, new), budget)? {
                if nodes[0] == nodes[1] || matches!(nodes, [None, Some(Node::File { .. })]) {
                    continue;
                }
                let path = join(&folder, &name);
                budget.spend_on_path(&path)?;
                match nodes[1] {
                    Some(Node::Link(_)) => self.paths.insert(path.clone()),
                    Some(Node::Submodule) if trees.has_submodules() => {
                        self.paths.insert(path.clone())
                    }
                    _ => self.paths.remove(&path),
                };
                let subtrees = nodes.map(|node| match node {
                    Some(Node::Folder(tree)) => Some(tree),
                    _ => None,
                });
                pending.push((path, subtrees));
            }
        }
        Ok(self)
    }
}
