//! Fetching from a repository on this machine.
//!
//! libgit2's own way copies a whole tree again for a one-line commit, if there is an annotated tag.

use std::path::Path;

use git2::{ObjectType, Repository, RepositoryOpenFlags};

use super::Result;
use super::refspec::{Advertisement, HEAD, Refspecs, TAGS};

pub fn open(path: &Path) -> Result<Repository> {
    let open =
        |path: &Path| Repository::open_ext(path, RepositoryOpenFlags::NO_SEARCH, None::<&Path>);
    let mut with_suffix = path.as_os_str().to_owned();
    with_suffix.push(".git");
    Ok(open(path).or_else(|error| open(with_suffix.as_ref()).map_err(|_| error))?)
}

/// Lists `HEAD`, the branches, the tags, and the other refs that `refspecs` take.
pub fn advertisement(repository: &Repository, refspecs: &Refspecs) -> Result<Advertisement> {
    let mut offer = Advertisement::default();
    let (head, odb) = (repository.find_reference(HEAD)?, repository.odb()?);
    let follows = head.symbolic_target().ok().flatten();
    offer.default_branch = follows.map(str::to_owned);
    for reference in repository.references()?.chain([Ok(head)]) {
        let reference = reference?;
        // A symbolic ref may lead nowhere, as `HEAD` does in an empty repository.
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
        }
        offer.refs.insert(name.to_owned(), target);
    }
    Ok(offer)
}
