//! A request for a pack, which is the same for both transports.

use std::path::Path;

use fs_err as fs;
use git2::{Oid, Repository};

use crate::git::Result;
use crate::git::config::Depth;
use crate::git::spec::refspec::{Refs, Refspecs};

/// What to ask a server for, in the terms of gitprotocol-pack(5).
pub struct PackRequest<'a> {
    /// Selects the refs whose objects are wanted.
    pub refspecs: &'a Refspecs,
    pub depth: Option<Depth>,
    /// The objects that the staging repository already has. They are not asked for.
    pub known: &'a Repository,
    /// The commits to send as `have` lines. No others are sent.
    pub haves: &'a [Oid],
    /// With a depth, the commits to send as `shallow` lines: their parents may be missing.
    pub shallow: &'a [Oid],
}

impl PackRequest<'_> {
    /// The `haves` as refs, which is how both libgit2 and git take them.
    pub(super) fn have_refs(&self) -> Refs {
        let have_ref = |&id: &Oid| (format!("refs/haves/{id}"), id);
        self.haves.iter().map(have_ref).collect()
    }
}

/// Writes a file with one id on each line, such as a repository's `shallow`.
pub fn write_ids(path: &Path, ids: &[Oid]) -> Result<()> {
    let lines: String = ids.iter().map(|id| id.to_string() + "\n").collect();
    Ok(fs::write(path, lines)?)
}
