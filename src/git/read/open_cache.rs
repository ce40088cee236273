//! One published state of a cache, opened for reading: its manifest and its repository.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use git2::Oid;

use super::by_id::SignedIds;
use super::tree::{self, Trees};
use crate::git::Result;
use crate::git::cache::manifest::{Manifest, RefKind, RefKinds};
use crate::git::cache::store::Cache;
use crate::git::fs::{FileStamp, file_stamp, write_atomically};
use crate::sys::owner::Owner;

pub struct OpenCache {
    pub manifest: Manifest,
    pub trees: Trees,
    blobs_folder: PathBuf,
    /// The unpacked files whose content this process has verified, with their stamps at that time.
    verified: HashMap<Oid, FileStamp>,
    /// What reads have found that the operator should be told.
    pub warnings: Vec<String>,
}

impl OpenCache {
    pub fn open(cache: &Cache, manifest: Manifest, submodules: bool) -> Result<Self> {
        let mut trees = Trees::open(&cache.repository_folder(&manifest), submodules)?;
        trees.signed_ids = SignedIds::of(cache, &manifest);
        Ok(Self {
            trees,
            blobs_folder: cache.blobs_folder(),
            verified: HashMap::new(),
            warnings: Vec::new(),
            manifest,
        })
    }

    /// See [`resolve`].
    pub fn commit(&self, name: &str, kinds: &RefKinds, configured: bool) -> Result<Option<Oid>> {
        resolve(&self.manifest, &self.trees, name, kinds, configured)
    }

    /// Whether `name` may be the id of a commit that this shallow cache has not fetched.
    pub fn may_be_beyond_depth(&self, name: &str, kinds: &RefKinds) -> Result<bool> {
        Ok(self.manifest.shallow
            && tree::may_be_commit_id(name)
            && kinds.iter().any(|kind| kind == RefKind::Commit)
            && self.commit(name, kinds, false)?.is_none())
    }

    /// Writes the blob to a file unless it is there already, and returns that file's path.
    ///
    /// On a full disk the file does not exist, and the blob is served from the pack instead.
    pub fn unpack(&mut self, id: Oid, name: &str) -> Result<PathBuf> {
        let path = self.blobs_folder.join(id.to_string());
        let read_stamp = || Some(file_stamp(&fs::metadata(&path).ok()?));
        let stamp = read_stamp();
        if stamp.is_some() && stamp.as_ref() == self.verified.get(&id) {
            return Ok(path);
        }
        let blob = self.trees.blob(id)?;
        let content = blob.content();
        let is_correct = stamp.is_some() && fs::read(&path).is_ok_and(|found| found == content);
        if !is_correct {
            self.warnings.extend(tree::lfs_warning(name, content));
        }
        let folder = &self.blobs_folder;
        let write = || {
            let _ = fs::create_dir(folder);
            write_atomically(&path, content)
        };
        let is_on_disk = is_correct || Owner::of(folder).run(write).flatten().is_ok();
        self.verified.remove(&id);
        if is_on_disk {
            self.verified.extend(read_stamp().map(|stamp| (id, stamp)));
        }
        Ok(path)
    }

    /// Up to `length` bytes of the blob's unpacked file. `None` if that is missing or unverified.
    pub fn unpacked_chunk(&self, id: Oid, offset: u64, length: u64) -> Option<Vec<u8>> {
        let &(size, _) = self.verified.get(&id)?;
        let length = length.min(size.saturating_sub(offset));
        let mut chunk = try_zeroed(usize::try_from(length).ok()?).ok()?;
        if length > 0 {
            let file = File::open(self.blobs_folder.join(id.to_string())).ok()?;
            file.read_exact_at(&mut chunk, offset).ok()?;
        }
        Some(chunk)
    }
}

/// Resolves `name` as the first of `kinds` that matches.
///
/// Only a name from the config may be `HEAD` or qualified, as in `origin/main`. Otherwise a minion
/// could reach an excluded saltenv by another name.
pub fn resolve(
    manifest: &Manifest,
    trees: &Trees,
    name: &str,
    kinds: &RefKinds,
    configured: bool,
) -> Result<Option<Oid>> {
    for kind in kinds.iter() {
        let commit = match kind {
            RefKind::Commit => trees.commit(name)?,
            _ => manifest.resolve(kind, name),
        };
        if commit.is_some() {
            return Ok(commit);
        }
    }
    Ok(manifest.resolve_qualified(name).filter(|_| configured))
}

/// Allocates a buffer whose size a repository decides, so a lack of memory is an error and no abort.
pub fn try_zeroed(length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length)?;
    bytes.resize(length, 0);
    Ok(bytes)
}
