//! The local transport, for a path or a `file://` URL.
//!
//! libgit2 has one too, but if the repository has an annotated tag, it copies the whole tree again
//! for a one-line commit.

use std::path::Path;

use git2::{ObjectType, Oid, Repository, RepositoryOpenFlags};

use super::control::FetchControl;
use crate::git::Result;
use crate::git::cache::objects::{self, Walk};
use crate::git::cache::staging::StagingRepo;
use crate::git::config::Depth;
use crate::git::spec::refspec::{Advertisement, HEAD, Refspecs, TAGS};

/// Lists `HEAD`, the branches, the tags, and the other refs that `refspecs` match.
pub fn list_refs(path: &Path, refspecs: &Refspecs) -> Result<Advertisement> {
    let repository = open(path)?;
    let mut advertised = Advertisement::default();
    let (head, odb) = (repository.find_reference(HEAD)?, repository.odb()?);
    let default_branch = head.symbolic_target().ok().flatten();
    advertised.default_branch = default_branch.map(str::to_owned);
    for reference in repository.references()?.chain([Ok(head)]) {
        let reference = reference?;
        // A symbolic ref may be dangling, as `HEAD` is in an empty repository.
        let target = reference.target_peel().or(reference.target());
        let target = target.or_else(|| reference.resolve().ok()?.target());
        let (Ok(name), Some(mut target)) = (reference.name(), target) else {
            continue;
        };
        if !name.starts_with("refs/heads/") {
            if !(name == HEAD || name.starts_with(TAGS) || refspecs.wants(name)) {
                continue;
            }
            if odb.read_header(target)?.1 == ObjectType::Tag {
                target = reference.peel(ObjectType::Any)?.id();
            }
            let tag = reference.target().filter(|&own| own != target);
            (advertised.tag_objects).extend(tag.map(|tag| (name.to_owned(), tag)));
        }
        advertised.refs.insert(name.to_owned(), target);
    }
    Ok(advertised)
}

/// Packs into `staging` the objects that are reachable from `tips` and are not in `known`.
pub fn copy_pack(
    path: &Path,
    tips: impl IntoIterator<Item = Oid>,
    depth: Option<Depth>,
    known: &Repository,
    staging: &StagingRepo,
    control: &FetchControl,
) -> Result<()> {
    let source = control.transfer(|| open(path))?;
    let mut walk = Walk::new(&source, known, || control.step()).with_depth(depth);
    // Given the whole repository, the builder would list all its refs again to look for tags.
    let objects_only = Repository::from_odb(source.odb()?)?;
    let mut pack = objects_only.packbuilder()?;
    let insert = |id, path: Option<&str>| Ok(pack.insert_object(id, path)?);
    control.transfer(|| walk.run(tips, insert))?;
    objects::write_pack(pack, &staging.packs())
}

/// Opens the repository at `path` or, as git does, at `<path>.git`.
fn open(path: &Path) -> Result<Repository> {
    let open =
        |path: &Path| Repository::open_ext(path, RepositoryOpenFlags::NO_SEARCH, None::<&Path>);
    let mut with_suffix = path.as_os_str().to_owned();
    with_suffix.push(".git");
    Ok(open(path).or_else(|error| open(with_suffix.as_ref()).map_err(|_| error))?)
}
