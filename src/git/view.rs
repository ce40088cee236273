//! One process's reading of one remote's cache. It takes no lock that an update holds.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use git2::Oid;

use super::manifest::{Manifest, RefKind, RefKinds, Stamp};
use super::snapshot::{self, Layout, Snapshot};
use super::store::{self, Epoch, Store};
use super::tree::{self, Trees};
use super::{Error, Result, digest, export, legacy};
use crate::sys::fork::with_guarded_library_locks;
use crate::sys::owner::Owner;

/// How often a read starts again because an update has swept its repository away.
const MOST_RETRIES: usize = 20;

pub struct View {
    store: Store,
    submodules: bool,
    version: Option<(u64, Stamp)>,
    /// In which `version` was last found to be the newest.
    epoch: Option<Epoch>,
    edition: Option<Edition>,
    /// Grows with each manifest that is read.
    revision: u64,
    digests: HashMap<Oid, (String, String)>,
}

/// One manifest, and what has been opened and unpacked under it.
pub struct Edition {
    pub manifest: Manifest,
    pub trees: Trees,
    blobs: PathBuf,
    /// The files in `blobs` that this process knows to be right.
    checked: HashMap<Oid, Stamp>,
    pub warnings: Vec<String>,
}

impl View {
    pub(super) fn new(store: Store, submodules: bool) -> Self {
        Self {
            store,
            submodules,
            version: None,
            epoch: None,
            edition: None,
            revision: 0,
            digests: HashMap::new(),
        }
    }

    fn catch_up(&mut self, version: Option<(u64, Stamp)>) -> Result<()> {
        if version == self.version {
            return Ok(());
        }
        match self.store.manifest()? {
            Some(manifest) => {
                // The old packs are closed first, so that the descriptors never double.
                self.edition = None;
                self.edition = Some(Edition {
                    trees: Trees::open(&self.store.repository(&manifest), self.submodules)?,
                    blobs: self.store.blobs(),
                    checked: HashMap::new(),
                    warnings: Vec::new(),
                    manifest,
                });
            }
            None if version.is_none() => self.edition = None,
            // It is damaged, and the one that we have is the last good one.
            None => {}
        }
        self.version = version;
        self.digests.clear();
        self.revision += 1;
        Ok(())
    }

    /// Runs `read` on what is published, if anything is.
    pub(super) fn read<T>(
        &mut self,
        mut read: impl FnMut(&mut Edition) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut retries = 0..MOST_RETRIES;
        loop {
            let version = self.store.version();
            let result = (self.catch_up(version))
                .and_then(|()| self.edition.as_mut().map_or(Ok(None), &mut read));
            let Err(error @ (Error::Git(_) | Error::Io(_))) = result else {
                return result;
            };
            if retries.next().is_some() && self.store.version() != version {
                continue;
            }
            if let (Error::Git(_), Some(edition)) = (&error, &self.edition) {
                self.store.report_damage(&edition.manifest);
                return Err(Error::Refused(format!(
                    "its cache is damaged, and the next update will mend it ({error})"
                )));
            }
            return Err(error);
        }
    }

    /// As [`View::read`], but it looks for a new publication only once in each epoch.
    pub(super) fn read_in<T>(
        &mut self,
        epoch: Epoch,
        mut read: impl FnMut(&mut Edition) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.epoch.is_some_and(|it| it.lasts_until(epoch))
            && let Some(Ok(found)) = self.edition.as_mut().map(&mut read)
        {
            return Ok(found);
        }
        let found = self.read(read);
        self.epoch = found.is_ok().then_some(epoch);
        found
    }

    /// Changes whenever the refs may have. Nothing, if nothing is published.
    pub fn revision(&mut self) -> Result<Option<u64>> {
        Ok(self.read(|_| Ok(Some(())))?.map(|()| self.revision))
    }

    /// The names of the branches and tags.
    pub fn names(&mut self, kinds: &RefKinds) -> Result<Vec<String>> {
        let found = self.read(|edition| Ok(Some(edition.manifest.names(kinds))))?;
        Ok(found.unwrap_or_default())
    }

    pub fn commit(
        &mut self,
        name: &str,
        kinds: &RefKinds,
        configured: bool,
    ) -> Result<Option<Oid>> {
        self.read(|edition| edition.commit(name, kinds, configured))
    }

    /// Whether `name` may be the id of a commit that is too old to have been fetched.
    pub fn may_hide(&mut self, name: &str, kinds: &RefKinds) -> Result<bool> {
        if !tree::may_be_commit_id(name) {
            return Ok(false);
        }
        let hides = |it: &mut Edition| it.may_hide(name, kinds).map(Some);
        Ok(self.read(hides)?.unwrap_or(false))
    }

    /// The snapshot of `commit`, for which `reference` stands. `None` if the commit lacks the root.
    pub fn snapshot(
        &mut self,
        reference: &str,
        commit: Oid,
        layout: &Layout,
    ) -> Result<Option<Snapshot>> {
        let snapshots = self.store.snapshots();
        let obtain = |it: &mut Edition| snapshots.obtain(it, reference, commit, layout).map(Some);
        self.write_as(Owner::of(self.store.folder()), obtain)
    }

    /// As [`View::read`], for work that writes a whole tree. It runs without the GIL, so another
    /// thread may fork while it holds one of libgit2's locks.
    fn write_as<T: Send>(
        &mut self,
        owner: Owner,
        write: impl FnMut(&mut Edition) -> Result<Option<T>> + Send,
    ) -> Result<T> {
        let written = owner.run(|| with_guarded_library_locks(|| self.read(write)))??;
        written.ok_or_else(cleared)
    }

    /// The snapshot that was last served for `reference`. It needs no repository and no free space.
    pub fn last_snapshot(&self, reference: &str, layout: &Layout) -> Option<Snapshot> {
        let of_old_release = || {
            let manifest = &self.edition.as_ref()?.manifest;
            let commit = snapshot::commits_named(manifest, reference).next();
            let commit = commit.or_else(|| reference.parse().ok())?;
            let name = legacy::name(&manifest.edition, commit, layout, self.submodules);
            Snapshot::of_old_release(self.store.folder().join(name))
        };
        let snapshots = self.store.snapshots();
        let last = Owner::of(self.store.folder()).run(|| snapshots.last_served(reference, layout));
        last.ok().flatten().or_else(of_old_release)
    }

    /// Makes `target` a checkout of `commit`, in one step.
    pub fn export(&mut self, commit: Oid, target: &Path) -> Result<()> {
        let export = |it: &mut Edition| export::export(it, commit, target).map(Some);
        self.write_as(Owner::of(target.parent().unwrap_or(target)), export)
    }

    /// Up to `length` bytes of a blob that [`super::Saltenv::find`] has found.
    pub fn chunk(&mut self, blob: Oid, offset: u64, length: u64) -> Result<Vec<u8>> {
        let unpacked = self
            .edition
            .as_ref()
            .and_then(|it| it.unpacked_chunk(blob, offset, length));
        if let Some(chunk) = unpacked {
            return Ok(chunk);
        }
        self.with_content(blob, |content| {
            let clamp = |at: u64| usize::try_from(at).unwrap_or(usize::MAX).min(content.len());
            let part = &content[clamp(offset)..clamp(offset.saturating_add(length))];
            let mut chunk = buffer(part.len())?;
            chunk.copy_from_slice(part);
            Ok(chunk)
        })?
    }

    /// Nothing, if we lack the algorithm.
    pub fn digest(&mut self, blob: Oid, algorithm: &str) -> Result<Option<String>> {
        if let Some((_, digest)) = self.digests.get(&blob).filter(|it| it.0 == algorithm) {
            return Ok(Some(digest.clone()));
        }
        let digest = self.with_content(blob, |content| digest::named(algorithm, content))?;
        if let Some(digest) = &digest {
            self.digests
                .insert(blob, (algorithm.to_owned(), digest.clone()));
        }
        Ok(digest)
    }

    /// Prefers the repository in which the blob was just found: a newer one may have pruned it.
    fn with_content<T>(&mut self, blob: Oid, work: impl Fn(&[u8]) -> T) -> Result<T> {
        let read = |it: &mut Edition| Ok(Some(work(it.trees.blob(blob)?.content())));
        match self.edition.as_mut().map(read) {
            Some(Ok(Some(value))) => Ok(value),
            _ => self.read(read)?.ok_or_else(cleared),
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        let edition = self.edition.as_mut();
        edition.map_or_else(Vec::new, |it| std::mem::take(&mut it.warnings))
    }
}

impl Edition {
    /// Only a `configured` name may be `HEAD` or spelled out: a minion could otherwise reach an
    /// excluded saltenv by another name.
    pub fn commit(&self, name: &str, kinds: &RefKinds, configured: bool) -> Result<Option<Oid>> {
        for kind in kinds.iter() {
            let commit = match kind {
                RefKind::Commit => self.trees.commit(name)?,
                _ => self.manifest.named(kind, name),
            };
            if commit.is_some() {
                return Ok(commit);
            }
        }
        Ok(self.manifest.spelled_out(name).filter(|_| configured))
    }

    pub fn may_hide(&self, name: &str, kinds: &RefKinds) -> Result<bool> {
        Ok(self.manifest.shallow
            && tree::may_be_commit_id(name)
            && kinds.iter().any(|it| it == RefKind::Commit)
            && self.commit(name, kinds, false)?.is_none())
    }

    /// Returns the path of a file with the blob's content. If the disk is full there is none, and
    /// the blob is served all the same.
    pub fn unpack(&mut self, id: Oid, name: &str) -> Result<PathBuf> {
        let path = self.blobs.join(id.to_string());
        let stamp = || fs::metadata(&path).ok().map(|it| store::stamp(&it));
        let found = stamp();
        if found.is_some() && found.as_ref() == self.checked.get(&id) {
            return Ok(path);
        }
        let blob = self.trees.blob(id)?;
        let content = blob.content();
        let is_right = found.is_some() && fs::read(&path).is_ok_and(|held| held == content);
        if !is_right {
            self.warnings.extend(tree::lfs_warning(name, content));
        }
        let write = || {
            let _ = fs::create_dir(&self.blobs);
            store::replace(&path, content)
        };
        let is_held = is_right || Owner::of(&self.blobs).run(write).flatten().is_ok();
        self.checked.remove(&id);
        if is_held {
            self.checked.extend(stamp().map(|stamp| (id, stamp)));
        }
        Ok(path)
    }

    fn unpacked_chunk(&self, id: Oid, offset: u64, length: u64) -> Option<Vec<u8>> {
        let &(size, _) = self.checked.get(&id)?;
        let length = length.min(size.saturating_sub(offset));
        let mut chunk = buffer(usize::try_from(length).ok()?).ok()?;
        if length > 0 {
            let file = File::open(self.blobs.join(id.to_string())).ok()?;
            file.read_exact_at(&mut chunk, offset).ok()?;
        }
        Some(chunk)
    }
}

/// Zeroed bytes, or an error if there is no memory for them: a repository decides how many.
fn buffer(length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length)?;
    bytes.resize(length, 0);
    Ok(bytes)
}

fn cleared() -> Error {
    io::Error::other("its cache has been cleared").into()
}
