//! A repository's object database: opening it, walking the object graph, and writing packs.

use std::collections::{HashSet, VecDeque};
use std::io;
use std::path::Path;

use git2::{ErrorClass, ObjectType, Odb, OdbLookupFlags, Oid, PackBuilder, Repository};

use crate::git::config::Depth;
use crate::git::{Error, Result};

/// Opens only a repository's objects, and not its config or refs. That is quick, and damage to
/// those other files cannot make it fail.
pub fn open(repository: &Path) -> Result<Repository> {
    let odb = Odb::new()?;
    let objects = repository.join("objects");
    let objects = objects.to_str();
    odb.add_disk_alternate(objects.ok_or_else(|| Error::refused("cachedir is not UTF-8"))?)?;
    Ok(Repository::from_odb(odb)?)
}

pub fn empty() -> Result<Repository> {
    Ok(Repository::from_odb(Odb::new()?)?)
}

pub fn has(odb: &Odb, id: Oid) -> bool {
    odb.exists_ext(id, OdbLookupFlags::NO_REFRESH)
}

pub fn is_commit(odb: &Odb, id: Oid) -> bool {
    has(odb, id) && matches!(odb.read_header(id), Ok((_, ObjectType::Commit)))
}

/// A reachability walk, like `git rev-list --objects`. It visits each object of `source` once, and
/// stops at the objects that `known` has.
pub struct Walk<'a, F> {
    source: &'a Repository,
    known: &'a Repository,
    /// Called for each commit and tree. An error ends the walk.
    on_step: F,
    seen: HashSet<Oid>,
    /// Whether to descend into submodules whose commits are in `source` too.
    submodules: bool,
    depth: Option<Depth>,
}

impl<'a, F: Fn() -> Result<()>> Walk<'a, F> {
    pub fn new(source: &'a Repository, known: &'a Repository, on_step: F) -> Self {
        Self {
            source,
            known,
            on_step,
            seen: HashSet::new(),
            submodules: false,
            depth: None,
        }
    }

    pub fn with_submodules(self, submodules: bool) -> Self {
        Self { submodules, ..self }
    }

    pub fn with_depth(self, depth: Option<Depth>) -> Self {
        Self { depth, ..self }
    }

    /// Calls `visit` for each object that is reachable from `roots`. Fails if one is missing,
    /// unless it is a parent commit: the source may be a shallow clone.
    ///
    /// A root is usually a commit, but may be any object. `visit` gets the end of each object's
    /// path, which helps the pack builder to find deltas.
    pub fn run(
        &mut self,
        roots: impl IntoIterator<Item = Oid>,
        mut visit: impl FnMut(Oid, Option<&str>) -> Result<()>,
    ) -> Result<()> {
        let (source, known) = (self.source.odb()?, self.known.odb()?);
        let mut is_new = |id| self.seen.insert(id) && !has(&known, id);
        // Breadth first, so that each commit is first seen at its shortest distance from a tip.
        let (mut commits, mut trees) = (VecDeque::new(), Vec::new());
        let mut roots: VecDeque<_> = roots.into_iter().collect();
        while let Some(id) = roots.pop_front() {
            if !is_new(id) {
                continue;
            }
            match source.read_header(id)?.1 {
                ObjectType::Commit => commits.push_back((id, 1_u32)),
                ObjectType::Tree => trees.push((id, String::new())),
                ObjectType::Blob => visit(id, None)?,
                ObjectType::Tag => {
                    visit(id, None)?;
                    roots.push_back(self.source.find_tag(id)?.target_id());
                }
                ObjectType::Any => {}
            }
        }
        loop {
            (self.on_step)()?;
            if let Some((id, folder)) = trees.pop() {
                visit(id, Some(&folder))?;
                for entry in &self.source.find_tree(id)? {
                    let id = entry.id();
                    let path = || path_end(&folder, entry.name().unwrap_or_default());
                    match entry.kind() {
                        Some(ObjectType::Tree) if is_new(id) => trees.push((id, path())),
                        Some(ObjectType::Blob) if is_new(id) => {
                            if !source.exists(id) {
                                return Err(Error::Refused(format!("object {id} is missing")));
                            }
                            visit(id, Some(&path()))?;
                        }
                        Some(ObjectType::Commit)
                            if self.submodules && is_commit(&source, id) && is_new(id) =>
                        {
                            commits.push_back((id, 1));
                        }
                        _ => {}
                    }
                }
            } else if let Some((id, level)) = commits.pop_front() {
                let commit = self.source.find_commit(id)?;
                visit(id, None)?;
                if self.depth.is_none_or(|depth| level < depth.get().into()) {
                    let parents = commit.parent_ids();
                    let present = parents.filter(|&id| is_new(id) && source.exists(id));
                    commits.extend(present.map(|id| (id, level + 1)));
                }
                if is_new(commit.tree_id()) {
                    trees.push((commit.tree_id(), String::new()));
                }
            } else {
                return Ok(());
            }
        }
    }
}

/// The last 16 characters of a path. The pack builder groups objects by those, and ignores the
/// rest.
fn path_end(folder: &str, name: &str) -> String {
    let path = format!("{folder}/{name}");
    let start = path.char_indices().nth_back(15).map_or(0, |(at, _)| at);
    path[start..].to_owned()
}

/// Writes `pack` and its index into `folder`, unless it is empty.
pub fn write_pack(mut pack: PackBuilder, folder: &Path) -> Result<()> {
    if pack.object_count() > 0 {
        let written = pack.write(folder, 0);
        written.map_err(|error| explain_write_error(error.into(), folder))?;
    }
    Ok(())
}

/// Adds the folder and a hint to an error from writing a pack's index.
///
/// libgit2 names no file in such an error, and at times no cause: its message is then "no error",
/// or is left over from an earlier lookup.
pub fn explain_write_error(error: Error, folder: &Path) -> Error {
    let Error::Git(cause) = &error else {
        return error;
    };
    let hint = match cause.class() {
        ErrorClass::Os if cause.message().starts_with("failed to write out file") => "",
        ErrorClass::None | ErrorClass::Odb | ErrorClass::Reference => " (is the disk full?)",
        _ => return error,
    };
    let folder = folder.display();
    let detail = (cause.class() != ErrorClass::None).then(|| format!(": {error}"));
    let detail = detail.unwrap_or_default();
    io::Error::other(format!(
        "failed to write a pack in `{folder}`{hint}{detail}"
    ))
    .into()
}
