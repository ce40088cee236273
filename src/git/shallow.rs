//! Fetching only the newest commits of each ref from a server.

use std::collections::HashSet;
use std::num::NonZeroU16;

use git2::{Oid, Repository};

use super::{Error, Result, objects};

/// How many commits of each ref's history are kept.
pub type Depth = NonZeroU16;

/// Whether the server cannot do this. libgit2 tells that only in words.
pub fn is_unsupported(error: &Error) -> bool {
    matches!(error, Error::Git(it) if it.message().ends_with("support shallow"))
}

/// The commits behind which a server that is offered `haves` must assume that we have nothing:
/// those that lack a parent, and those at `depth`, where the search stops.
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
