//! Shallow fetches, which get only the newest commits of each ref.

use std::collections::HashSet;

use git2::{Oid, Repository};

use crate::git::cache::objects;
use crate::git::config::Depth;
use crate::git::{Error, Result};

/// Whether `error` says that the server does not support shallow fetches. Neither libgit2 nor git
/// has a code for it.
pub fn is_unsupported(error: &Error) -> bool {
    match error {
        Error::Git(cause) => cause.message().ends_with("support shallow"),
        Error::Command(text) => text.contains("does not support shallow"),
        _ => false,
    }
}

/// The shallow boundary for `haves`: the commits whose parents the server must assume that we lack.
/// Those are the commits with a missing parent, and those at `depth`, where the search stops.
pub fn boundary(repository: &Repository, haves: &[Oid], depth: Depth) -> Result<Vec<Oid>> {
    let odb = repository.odb()?;
    let mut seen: HashSet<_> = haves.iter().copied().collect();
    let (mut level, mut boundary) = (haves.to_vec(), Vec::new());
    for _ in 1..depth.get() {
        for id in std::mem::take(&mut level) {
            let commit = repository.find_commit(id)?;
            if commit.parent_ids().all(|id| objects::has(&odb, id)) {
                level.extend(commit.parent_ids().filter(|&id| seen.insert(id)));
            } else {
                boundary.push(id);
            }
        }
    }
    boundary.extend(level);
    Ok(boundary)
}
