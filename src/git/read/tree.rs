//! Path resolution and traversal in a commit's trees. No path or symlink can lead outside the
//! commit.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use git2::{Blob, ErrorCode, ObjectType, Oid, Repository, TreeEntry};

use super::by_id::SignedIds;
use crate::git::cache::objects;
use crate::git::fs::repository_exists;
use crate::git::{Error, Result};

pub const MAX_LINKS: u32 = 100;
pub const MAX_PATH_LENGTH: usize = 4096;
/// Guards against a git bomb: a few small trees that repeat each other can expand to billions of
/// files.
pub const MAX_ENTRIES: usize = 5_000_000;
const LINK_MODE: i32 = 0o120_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Folder(Oid),
    File {
        blob: Oid,
        mode: i32,
    },
    Link(Oid),
    /// A submodule whose commit is not in the cache. A checkout has an empty folder there.
    Submodule,
}

/// The result of resolving a path.
#[derive(Debug)]
pub enum Resolved {
    Found(Target),
    /// The path does not exist, and would not in a checkout on disk either.
    Missing,
    /// In a checkout on disk, the path could lead to something that is not part of the commit.
    Outside,
}

#[derive(Debug)]
pub struct Target {
    /// Never a link.
    pub node: Node,
    /// The canonical path: it has no link, `.` or `..` in it.
    pub path: Vec<u8>,
    pub followed_link: bool,
}

impl Resolved {
    pub fn found(self) -> Option<Target> {
        match self {
            Self::Found(target) => Some(target),
            _ => None,
        }
    }

    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Found(target) if matches!(target.node, Node::Folder(_) | Node::Submodule))
    }
}

/// Whether the canonical `path` is `folder` or lies under it.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    folder.is_empty() || matches!(path.strip_prefix(folder), Some([] | [b'/', ..]))
}

/// The path of `name` in `folder`, which is empty for the top.
pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    let slash: &[u8] = if folder.is_empty() { b"" } else { b"/" };
    [folder, slash, name].concat()
}

/// A bound on the work of a traversal. Once it has been passed, every further step fails.
pub struct Budget(Cell<Option<usize>>);

impl Budget {
    pub fn new(amount: usize) -> Self {
        Self(Cell::new(Some(amount)))
    }

    pub fn spend(&self, amount: usize) -> Result<()> {
        let left = self.0.get().and_then(|left| left.checked_sub(amount));
        self.0.set(left);
        left.map(drop)
            .ok_or_else(|| Error::refused("too much has changed"))
    }

    /// Charges for keeping a long path, so that the bound holds for memory too.
    pub fn spend_on_path(&self, path: &[u8]) -> Result<()> {
        self.spend(path.len() / 64)
    }
}

pub fn may_be_commit_id(name: &str) -> bool {
    (4..=40).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The trees and blobs of a published repository.
pub struct Trees {
    repository: Repository,
    folder: PathBuf,
    submodules: bool,
    /// If set, a commit is found by its id only if this admits it.
    pub signed_ids: Option<SignedIds>,
}

impl Trees {
    pub fn open(folder: &Path, submodules: bool) -> Result<Self> {
        Ok(Self {
            repository: objects::open(folder)?,
            folder: folder.to_owned(),
            submodules,
            signed_ids: None,
        })
    }

    pub fn has_submodules(&self) -> bool {
        self.submodules
    }

    /// Opens the repository again, for a caller that changes its settings.
    pub fn reopen(&self) -> Result<Repository> {
        objects::open(&self.folder)
    }

    pub fn blob(&self, id: Oid) -> Result<Blob<'_>> {
        Ok(self.repository.find_blob(id)?)
    }

    /// The commit whose id starts with `digits`, if exactly one does.
    pub fn commit(&self, digits: &str) -> Result<Option<Oid>> {
        if !may_be_commit_id(digits) {
            return Ok(None);
        }
        match self.repository.find_commit_by_prefix(digits) {
            Ok(commit) => Ok(match &self.signed_ids {
                Some(ids) if !ids.admits(&self.repository, commit.id())? => None,
                _ => Some(commit.id()),
            }),
            Err(error) if matches!(error.code(), ErrorCode::NotFound | ErrorCode::Ambiguous) => {
                self.not_found()
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The result for an object that was not found: an error if an update has removed the whole
    /// repository meanwhile, so that the reader retries.
    fn not_found<T>(&self) -> Result<Option<T>> {
        if repository_exists(&self.folder) {
            Ok(None)
        } else {
            Err(git2::Error::from_str("the cached repository is gone").into())
        }
    }

    pub fn root_tree(&self, commit: Oid) -> Result<Oid> {
        Ok(self.repository.find_commit(commit)?.tree_id())
    }

    fn node(&self, entry: &TreeEntry) -> Result<Option<Node>> {
        let (id, mode) = (entry.id(), entry.filemode());
        if !is_safe(entry.name_bytes()) {
            return Ok(None);
        }
        Ok(match entry.kind() {
            Some(ObjectType::Tree) => Some(Node::Folder(id)),
            Some(ObjectType::Blob) if mode == LINK_MODE => Some(Node::Link(id)),
            Some(ObjectType::Blob) => Some(Node::File { blob: id, mode }),
            Some(ObjectType::Commit) if !self.submodules => Some(Node::Submodule),
            Some(ObjectType::Commit) => {
                if !objects::is_commit(&self.repository.odb()?, id) {
                    return self.not_found::<()>().map(|_| Some(Node::Submodule));
                }
                Some(Node::Folder(self.root_tree(id)?))
            }
            _ => None,
        })
    }

    pub fn child(&self, folder: Oid, name: &[u8]) -> Result<Option<Node>> {
        let tree = self.repository.find_tree(folder)?;
        let entry = tree.get_name_bytes(name);
        entry.map_or(Ok(None), |entry| self.node(&entry))
    }

    pub fn children(&self, folder: Oid) -> Result<Vec<Node>> {
        let tree = self.repository.find_tree(folder)?;
        let nodes = tree
            .iter()
            .filter_map(|entry| self.node(&entry).transpose());
        nodes.collect()
    }

    /// The entries of two folders by name. Either may be missing, or be in another repository.
    pub fn pair(
        old: (&Self, Option<Oid>),
        new: (&Self, Option<Oid>),
        budget: &Budget,
    ) -> Result<BTreeMap<Vec<u8>, [Option<Node>; 2]>> {
        let mut pairs = BTreeMap::<_, [_; 2]>::new();
        for (side, (trees, folder)) in [old, new].into_iter().enumerate() {
            let Some(folder) = folder else { continue };
            budget.spend(1)?;
            let tree = trees.repository.find_tree(folder)?;
            budget.spend(tree.len())?;
            for entry in &tree {
                pairs.entry(entry.name_bytes().to_vec()).or_default()[side] = trees.node(&entry)?;
            }
        }
        Ok(pairs)
    }

    /// Follows `path` and the links on it, as the kernel would in a checkout.
    pub fn resolve(&self, commit: Oid, path: &[u8]) -> Result<Resolved> {
        self.resolve_visiting(commit, path, |_, _| {})
    }

    /// As [`Trees::resolve`], and calls `visit` with the canonical path of each entry on the way.
    pub fn resolve_visiting(
        &self,
        commit: Oid,
        path: &[u8],
        mut visit: impl FnMut(&[u8], Node),
    ) -> Result<Resolved> {
        fn backwards(path: &[u8]) -> impl Iterator<Item = &[u8]> {
            path.rsplit(|&byte| byte == b'/')
        }
        let mut remaining: Vec<_> = backwards(path).map(Cow::Borrowed).collect();
        let (mut node, mut here) = (Node::Folder(self.root_tree(commit)?), Vec::new());
        // Each folder above `here`, and the length of its path.
        let mut parents = Vec::new();
        let mut link_count = 0;
        while let Some(name) = remaining.pop() {
            let child = match (node, &name[..]) {
                (Node::File { .. } | Node::Link(_), _) => return Ok(Resolved::Missing),
                (_, b"" | b".") => continue,
                (_, b"..") => {
                    let Some((parent, length)) = parents.pop() else {
                        return Ok(Resolved::Outside);
                    };
                    node = parent;
                    here.truncate(length);
                    continue;
                }
                (Node::Folder(folder), _) => self.child(folder, &name)?,
                (Node::Submodule, _) => None,
            };
            let Some(child) = child else {
                // A winrepo checkout has a `.git`, and its operator may add the missing folder,
                // through which a later `..` could then escape.
                let may_escape = !is_safe(&name) || remaining.iter().any(|name| **name == *b"..");
                return Ok(if may_escape {
                    Resolved::Outside
                } else {
                    Resolved::Missing
                });
            };
            let length = here.len();
            if length > 0 {
                here.push(b'/');
            }
            here.extend(&*name);
            visit(&here, child);
            let Node::Link(id) = child else {
                parents.push((node, length));
                node = child;
                continue;
            };
            here.truncate(length);
            let link = self.blob(id)?;
            let target = link.content();
            let is_relative = target.first().is_some_and(|&first| first != b'/');
            link_count += 1;
            if link_count > MAX_LINKS
                || !is_relative
                || target.len() >= MAX_PATH_LENGTH
                || target.contains(&0)
            {
                return Ok(Resolved::Outside);
            }
            remaining.extend(backwards(target).map(|name| Cow::Owned(name.to_vec())));
        }
        Ok(Resolved::Found(Target {
            node,
            path: here,
            followed_link: link_count > 0,
        }))
    }

    /// Follows `path` lexically, as stock's file server does before Salt 3008.6. Only the last
    /// component may be a link, and `..` in its target cancels the component before it, whatever
    /// that is.
    pub fn resolve_lexically(&self, commit: Oid, path: &[u8]) -> Result<Option<Node>> {
        let (mut names, mut rest) = (Vec::new(), path.to_vec());
        for _ in 0..MAX_LINKS {
            for name in rest.split(|&byte| byte == b'/') {
                match name {
                    b"" | b"." => {}
                    b".." if names.pop().is_some() => {}
                    b".." => return Ok(None),
                    _ => names.push(name.to_vec()),
                }
            }
            let mut node = Some(Node::Folder(self.root_tree(commit)?));
            for name in &names {
                let Some(Node::Folder(folder)) = node else {
                    return Ok(None);
                };
                node = self.child(folder, name)?;
            }
            let Some(Node::Link(id)) = node else {
                return Ok(node);
            };
            names.pop();
            rest = self.blob(id)?.content().to_vec();
            if rest.starts_with(b"/") || rest.len() >= MAX_PATH_LENGTH {
                break;
            }
        }
        Ok(None)
    }

    /// Visits everything under `folder`, each folder before its contents. Links are not followed.
    pub fn walk(
        &self,
        folder: Oid,
        prefix: &[u8],
        mut visit: impl FnMut(&[u8], Node) -> Result<()>,
    ) -> Result<()> {
        let mut folders = vec![(folder, prefix.to_vec())];
        let mut count = 0;
        while let Some((folder, mut path)) = folders.pop() {
            if !path.is_empty() {
                path.push(b'/');
            }
            let (start, first_child) = (path.len(), folders.len());
            for entry in &self.repository.find_tree(folder)? {
                path.truncate(start);
                path.extend(entry.name_bytes());
                count += 1;
                if count > MAX_ENTRIES {
                    return Err(Error::Refused(format!(
                        "the commit has over {MAX_ENTRIES} files"
                    )));
                }
                if let Some(node) = self.node(&entry)?.filter(|_| path.len() < MAX_PATH_LENGTH) {
                    visit(&path, node)?;
                    if let Node::Folder(id) = node {
                        folders.push((id, path.clone()));
                    }
                }
            }
            // This keeps the output nearly sorted, which makes the caller's sort faster.
            folders[first_child..].reverse();
        }
        Ok(())
    }
}

/// Whether git itself would check out an entry of this name.
fn is_safe(name: &[u8]) -> bool {
    !(matches!(name, b"" | b"." | b"..")
        || name.eq_ignore_ascii_case(b".git")
        || name.contains(&b'/'))
}

/// A warning for the operator, if `content` is a Git LFS pointer.
pub fn lfs_warning(path: &str, content: &[u8]) -> Option<String> {
    (content.len() < 1024 && content.starts_with(b"version https://git-lfs.github.com/spec/"))
        .then(|| format!("{path:?} is a Git LFS pointer, which is served in place of the file"))
}
