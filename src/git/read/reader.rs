//! A lock-free reader of one remote's cache.
//!
//! Reads are optimistic. If an update removes the repository during a read, the read fails, and is
//! retried on the newly published one.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use git2::Oid;

use super::by_id::SignedIds;
use super::layout::Layout;
use super::open_cache::{OpenCache, try_zeroed};
use super::snapshot::{Snapshot, Snapshots};
use super::{export, legacy, tree};
use crate::git::cache::freshness::FreshnessToken;
use crate::git::cache::manifest::RefKinds;
use crate::git::cache::store::{Cache, ManifestVersion};
use crate::git::spec::digest;
use crate::git::{Error, Result};
use crate::sys::fork::with_guarded_library_locks;
use crate::sys::owner::Owner;

/// How often a read is retried because an update has removed its repository.
const MAX_RETRIES: usize = 20;

/// Shared by all readers, so that a remote's revisions stay distinct when its reader is swapped.
static NEXT_REVISION: AtomicU64 = AtomicU64::new(1);

pub struct Reader {
    cache: Cache,
    submodules: bool,
    /// The version of the manifest that was last read.
    version: Option<ManifestVersion>,
    /// The token under which `version` was last found to be current.
    checked_under: Option<FreshnessToken>,
    open: Option<OpenCache>,
    /// Changes with each manifest that is read.
    revision: u64,
    /// For each blob that has been hashed, the algorithm and the digest.
    digests: HashMap<Oid, (String, String)>,
}

impl Reader {
    pub fn new(cache: Cache, submodules: bool) -> Self {
        Self {
            cache,
            submodules,
            version: None,
            checked_under: None,
            open: None,
            revision: 0,
            digests: HashMap::new(),
        }
    }

    fn reopen_if_changed(&mut self, version: Option<ManifestVersion>) -> Result<()> {
        if version == self.version {
            return Ok(());
        }
        match self.cache.manifest()? {
            Some(manifest) if !self.cache.may_serve(&manifest) => self.open = None,
            Some(manifest) => {
                // The old packs are closed first, so that the number of descriptors never doubles.
                self.open = None;
                self.open = Some(OpenCache::open(&self.cache, manifest, self.submodules)?);
            }
            None if version.is_none() => self.open = None,
            // The manifest on disk is damaged, so keep serving the last good one.
            None => {}
        }
        self.version = version;
        self.digests.clear();
        self.revision = NEXT_REVISION.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Runs `read` on the latest publication. Returns `None` if nothing is published.
    fn read<T>(
        &mut self,
        mut read: impl FnMut(&mut OpenCache) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut retries = 0..MAX_RETRIES;
        loop {
            let version = self.cache.manifest_version();
            let result = self
                .reopen_if_changed(version)
                .and_then(|()| self.open.as_mut().map_or(Ok(None), &mut read));
            let Err(error @ (Error::Git(_) | Error::Io(_))) = result else {
                return result;
            };
            if retries.next().is_some() && self.cache.manifest_version() != version {
                continue;
            }
            if let (Error::Git(_), Some(open)) = (&error, &self.open) {
                self.cache.report_damage(&open.manifest);
                return Err(Error::Refused(format!(
                    "its cache is damaged, and the next update will mend it ({error})"
                )));
            }
            return Err(error);
        }
    }

    /// As [`Reader::read`], but skips the check of the manifest if `token` rules out a publication.
    pub(super) fn read_with_token<T>(
        &mut self,
        token: FreshnessToken,
        mut read: impl FnMut(&mut OpenCache) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.checked_under.is_some_and(|old| old.is_valid_at(token))
            && let Some(Ok(found)) = self.open.as_mut().map(&mut read)
        {
            return Ok(found);
        }
        let found = self.read(read);
        self.checked_under = found.is_ok().then_some(token);
        found
    }

    /// A number that changes whenever the refs may have changed. `None` if nothing is published.
    pub fn revision(&mut self) -> Result<Option<u64>> {
        Ok(self.read(|_| Ok(Some(())))?.map(|()| self.revision))
    }

    /// The names of the branches and tags.
    pub fn ref_names(&mut self, kinds: &RefKinds) -> Result<Vec<String>> {
        let found = self.read(|open| Ok(Some(open.manifest.ref_names(kinds))))?;
        Ok(found.unwrap_or_default())
    }

    /// Resolves `name`. Only a `configured` name may be `HEAD` or qualified, as in `origin/main`.
    pub fn commit(
        &mut self,
        name: &str,
        kinds: &RefKinds,
        configured: bool,
    ) -> Result<Option<Oid>> {
        self.read(|open| open.commit(name, kinds, configured))
    }

    /// Whether `name` may be the id of a commit that a shallow cache has not fetched.
    pub fn may_be_beyond_depth(&mut self, name: &str, kinds: &RefKinds) -> Result<bool> {
        if !tree::may_be_commit_id(name) {
            return Ok(false);
        }
        let found = self.read(|open| open.may_be_beyond_depth(name, kinds).map(Some))?;
        Ok(found.unwrap_or(false))
    }

    /// The snapshot of `commit`, to which `reference` resolved. `None` if the commit lacks the root.
    pub fn snapshot(
        &mut self,
        reference: &str,
        commit: Oid,
        layout: &Layout,
    ) -> Result<Option<Snapshot>> {
        let snapshots = Snapshots::of(&self.cache);
        self.write_as(Owner::of(self.cache.folder()), |open| {
            snapshots.obtain(open, reference, commit, layout).map(Some)
        })
    }

    /// As [`Reader::read`], for work that writes a whole tree as `owner`.
    ///
    /// That may run in a thread of its own, which must guard libgit2's locks against a fork too.
    fn write_as<T: Send>(
        &mut self,
        owner: Owner,
        write: impl FnMut(&mut OpenCache) -> Result<Option<T>> + Send,
    ) -> Result<T> {
        let written = owner.run(|| with_guarded_library_locks(|| self.read(write)))??;
        written.ok_or_else(cleared_error)
    }

    /// The snapshot that was last served for `reference`. It needs no repository and no free space.
    pub fn last_snapshot(&self, reference: &str, layout: &Layout) -> Option<Snapshot> {
        let legacy_snapshot = || {
            let manifest = &self.open.as_ref()?.manifest;
            let commit = manifest.commits_named(reference).next();
            let commit = commit.or_else(|| reference.parse().ok())?;
            let name = legacy::name(&manifest.generation, commit, layout, self.submodules);
            Snapshot::open_legacy(self.cache.folder().join(name))
        };
        let snapshots = Snapshots::of(&self.cache);
        let last = Owner::of(self.cache.folder()).run(|| snapshots.last_served(reference, layout));
        let last = last.ok().flatten();
        if self.cache.signers().is_some() {
            // The snapshot may be from before the setting, or of a key that has been removed.
            let (snapshot, commit) = last?;
            let signed = self.open.as_ref()?.trees.commit(&commit).ok()?;
            return signed.map(|_| snapshot);
        }
        last.map(|(snapshot, _)| snapshot).or_else(legacy_snapshot)
    }

    /// Atomically replaces the folder `target` with a checkout of `commit`.
    pub fn export(&mut self, commit: Oid, target: &Path) -> Result<()> {
        let owner = Owner::of(target.parent().unwrap_or(target));
        self.write_as(owner, |open| export::export(open, commit, target).map(Some))
    }

    /// Up to `length` bytes of a blob that [`Saltenv::find`](crate::git::Saltenv::find) has found.
    pub fn chunk(&mut self, blob: Oid, offset: u64, length: u64) -> Result<Vec<u8>> {
        if let Some(open) = &self.open
            && let Some(chunk) = open.unpacked_chunk(blob, offset, length)
        {
            return Ok(chunk);
        }
        self.with_content(blob, |content| {
            let clamp = |at: u64| usize::try_from(at).unwrap_or(usize::MAX).min(content.len());
            let part = &content[clamp(offset)..clamp(offset.saturating_add(length))];
            let mut chunk = try_zeroed(part.len())?;
            chunk.copy_from_slice(part);
            Ok(chunk)
        })?
    }

    /// The result of an earlier [`Reader::digest`], if it is still remembered.
    pub fn cached_digest(&self, blob: Oid, algorithm: &str) -> Option<String> {
        let (used_algorithm, digest) = self.digests.get(&blob)?;
        (used_algorithm == algorithm).then(|| digest.clone())
    }

    /// Hashes a blob's content. `None` if the algorithm is not built in.
    pub fn digest(&mut self, blob: Oid, algorithm: &str) -> Result<Option<String>> {
        let digest = self.with_content(blob, |content| digest::by_name(algorithm, content))?;
        if let Some(digest) = &digest {
            let entry = (algorithm.to_owned(), digest.clone());
            self.digests.insert(blob, entry);
        }
        Ok(digest)
    }

    /// Prefers the repository in which the blob was just found: a newer one may have pruned it.
    fn with_content<T>(&mut self, blob: Oid, work: impl Fn(&[u8]) -> T) -> Result<T> {
        let read = |open: &mut OpenCache| Ok(Some(work(open.trees.blob(blob)?.content())));
        match self.open.as_mut().map(read) {
            Some(Ok(Some(value))) => Ok(value),
            _ => self.read(read)?.ok_or_else(cleared_error),
        }
    }

    /// The warnings for the operator that reads have collected since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let Some(open) = &mut self.open else {
            return Vec::new();
        };
        let of_ids = open
            .trees
            .signed_ids
            .iter()
            .flat_map(SignedIds::take_warnings);
        open.warnings.drain(..).chain(of_ids).collect()
    }
}

fn cleared_error() -> Error {
    io::Error::other("its cache has been cleared").into()
}
