//! The repository into which `git fetch` runs. It borrows the staging repository's packs.
//!
//! Whatever else git or a remote helper writes, such as `FETCH_HEAD`, is removed with it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use fs_err::os::unix::fs::symlink;
use fs_err::{self as fs, File};
use git2::Oid;
use tempfile::TempDir;

use super::invocation::REMOTE;
use crate::git::Result;
use crate::git::cache::staging::StagingRepo;
use crate::git::net::control::FetchControl;
use crate::git::net::local;
use crate::git::net::request::{PackRequest, write_ids};
use crate::sys::fork::PrivateFd;
use crate::sys::owner::{Owner, as_process_user};

pub struct ScratchRepo {
    /// It is `None` only during the drop.
    parts: Option<(StagingRepo, Option<TempDir>)>,
}

impl ScratchRepo {
    /// Creates a repository whose next fetch asks for `wants`, and offers the request's `haves`.
    ///
    /// It is inside `staging`, where a sweep finds it after a kill. But root's git must neither write
    /// into another user's cache nor obey files there, so it gets a temporary folder of root's.
    pub fn create(
        staging: &StagingRepo,
        wants: &BTreeSet<Oid>,
        request: &PackRequest,
    ) -> Result<Self> {
        as_process_user(|| {
            let mut builder = tempfile::Builder::new();
            let builder = builder.prefix("hotpath-git-");
            let builder = builder.permissions(Permissions::from_mode(0o700));
            let is_foreign = Owner::of(staging.folder()) != Owner::Current;
            let private = is_foreign.then(|| builder.tempdir()).transpose()?;
            let parent = private.as_ref().map_or(staging.folder(), TempDir::path);
            let repository = StagingRepo::create(parent)?;
            describe_fetch(&repository, wants, request)?;
            borrow_packs(repository.folder(), staging)?;
            Ok(Self {
                parts: Some((repository, private)),
            })
        })?
    }

    fn repository(&self) -> &StagingRepo {
        &self.parts.as_ref().expect("it has not been dropped").0
    }

    pub fn folder(&self) -> &Path {
        self.repository().folder()
    }

    /// Replaces all that was fetched with one pack, if there are loose objects. Dumb HTTP and some
    /// remote helpers write those, whatever git's config says.
    pub fn pack_loose_objects(
        &self,
        wants: &BTreeSet<Oid>,
        request: &PackRequest,
        control: &FetchControl,
    ) -> Result<()> {
        let (repository, folder) = (self.repository(), self.folder());
        let mut entries = fs::read_dir(folder.join("objects"))?.flatten();
        if !entries.any(|entry| entry.file_name().len() == 2) {
            return Ok(());
        }
        let (packed, tips) = (StagingRepo::create(folder)?, wants.iter().copied());
        local::copy_pack(folder, tips, request.depth, request.known, &packed, control)?;
        fs::remove_dir_all(repository.packs())?;
        Ok(fs::rename(packed.packs(), repository.packs())?)
    }

    /// Gives `staging` each fetched pack and its index.
    pub fn move_packs(self, staging: &StagingRepo) -> Result<()> {
        if matches!(self.parts, Some((_, None))) {
            return staging.link_all_packs(self.folder());
        }
        // Root reads each file, and the cache's owner writes the copy.
        for entry in as_process_user(|| fs::read_dir(self.repository().packs()))?? {
            let entry = entry?;
            let (from, to) = (entry.path(), staging.packs().join(entry.file_name()));
            let kind = from.extension().unwrap_or_default();
            if (kind == "pack" || kind == "idx") && !to.exists() {
                let source = as_process_user(|| PrivateFd::open(|| File::open(&from)))??;
                io::copy(&mut &*source, &mut *PrivateFd::open(|| File::create(&to))?)?;
            }
        }
        Ok(())
    }
}

impl Drop for ScratchRepo {
    fn drop(&mut self) {
        let _ = as_process_user(|| drop(self.parts.take()));
    }
}

/// Writes the wants as refspecs, the haves as refs, and the shallow boundary. A command line could
/// not hold many wants, and `git fetch --stdin` needs git 2.29.
fn describe_fetch(
    repository: &StagingRepo,
    wants: &BTreeSet<Oid>,
    request: &PackRequest,
) -> Result<()> {
    let mut config = format!("[core]\n\tbare = true\n[remote \"{REMOTE}\"]\n");
    for id in wants {
        let _ = writeln!(config, "\tfetch = {id}");
    }
    // git asks the server to list the refs that its refspecs name, or all if they name none.
    config += "\tfetch = refs/hotpath-none/*:refs/hotpath-none/*\n";
    fs::write(repository.folder().join("config"), config)?;
    repository.write_refs(&request.have_refs())?;
    if !request.shallow.is_empty() {
        write_ids(&repository.folder().join("shallow"), request.shallow)?;
    }
    Ok(())
}

/// Makes the packs of `staging` an alternate object store of `repository`.
///
/// If the alternate were the staging repository's own `objects` folder, git would run a second git
/// in that repository to list its refs.
fn borrow_packs(repository: &Path, staging: &StagingRepo) -> io::Result<()> {
    fs::create_dir(repository.join("borrowed"))?;
    let packs = std::path::absolute(staging.packs())?;
    symlink(packs, repository.join("borrowed/pack"))?;
    fs::create_dir(repository.join("objects/info"))?;
    fs::write(repository.join("objects/info/alternates"), "../borrowed\n")
}
