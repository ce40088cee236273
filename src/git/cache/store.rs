//! The layout of one remote's cache folder, and atomic publication in it.
//!
//! ```text
//! manifest            names the published repository, and lists its refs
//! repo-<id>/          the published bare repository
//! incoming-<id>/      the staging repository of an update
//! blobs/              the files that the file server has unpacked
//! snapshots/          the checkouts that pillar reads
//! verify-<id>/        the files of a signature check that is running
//! update.lk           the update lock
//! health              how the last updates went
//! default-branch      what `fetch/short_listing.rs` remembers
//! imported, progress, given-up, history-wanted
//!                     marker files, of which only the modification time is read
//! ```
//!
//! The legacy layout kept blobs and snapshots for each generation, as `blobs-<generation>` and
//! `tree-<generation>-*`.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fs_err::{self as fs, File};

use super::freshness::FreshnessToken;
use super::health::{Failure, FetchHealth, HealthChange};
use super::manifest::Manifest;
use super::pin;
use super::staging::{self, StagingRepo, pack_files};
use super::verification::RefusedRef;
use crate::git::Result;
use crate::git::error::with_path;
use crate::git::fs::{FileStamp, file_stamp, modified, repository_exists, unique_name};
use crate::git::signing::{Signers, WORKSPACE_PREFIX};
use crate::git::spec::digest;
use crate::git::spec::refspec::HEAD;
use crate::lock::Lock;
use crate::sys::owner::Owner;

/// The layout's version is part of the path, so incompatible releases never share a cache.
const LAYOUT: &str = "git-v1";

const MANIFEST: &str = "manifest";
const DAMAGED: &str = "damaged";
const GIVEN_UP: &str = "given-up";
const HEALTH: &str = "health";
const HISTORY_WANTED: &str = "history-wanted";
const IMPORTED: &str = "imported";
const PROGRESS: &str = "progress";

/// A reader checks a signature without the update lock, so a sweep spares its folder for this long.
const MAX_WORKSPACE_AGE: Duration = Duration::from_secs(120);

/// The inode number and the stamp of the manifest file. Each publication changes it.
pub type ManifestVersion = (u64, FileStamp);

/// The location of one remote's cache. It holds no open file, and the folder need not exist.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
    /// Kept ready, because readers check this file on each request.
    manifest: PathBuf,
    signers: Option<Arc<Signers>>,
}

impl Cache {
    /// `root` is normally `<cachedir>/hotpath`. `identity` tells the remotes of one `role` apart.
    pub fn new(root: &Path, role: &str, identity: &str) -> Self {
        let folder = Self::role_folder(root, role).join(digest::short_hash(identity));
        let manifest = folder.join(MANIFEST);
        Self {
            folder,
            manifest,
            signers: None,
        }
    }

    /// With `signers`, updates publish only what those have signed, and readers see nothing else.
    #[must_use]
    pub fn with_signers(self, signers: Option<Signers>) -> Self {
        let signers = signers.map(Arc::new);
        Self { signers, ..self }
    }

    pub fn signers(&self) -> Option<&Signers> {
        self.signers.as_deref()
    }

    /// Whether a reader may use `manifest`. If not, it must behave as if nothing were published.
    pub fn may_serve(&self, manifest: &Manifest) -> bool {
        let verified_by = manifest.verification.as_ref().map(|found| &*found.signers);
        (self.signers()).is_none_or(|signers| verified_by == Some(signers.id()))
    }

    /// What the signers have refused. `None` if there are none, or they have verified nothing.
    pub fn refused_refs(&self) -> Option<Vec<RefusedRef>> {
        let manifest = self.signers().and_then(|_| self.manifest().ok()?)?;
        self.may_serve(&manifest).then(|| manifest.refused_refs())
    }

    /// The folder that holds the caches of all the remotes of `role`.
    pub fn role_folder(root: &Path, role: &str) -> PathBuf {
        root.join(LAYOUT).join(role)
    }

    /// The folder that libgit2 is given in place of the user's home.
    pub fn libgit2_home(root: &Path, is_guest: bool) -> PathBuf {
        let name = if is_guest { "guest-home" } else { "home" };
        root.join(LAYOUT).join(name)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn parent_folder(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    pub fn repository_folder(&self, manifest: &Manifest) -> PathBuf {
        self.folder.join(&manifest.repository)
    }

    pub fn blobs_folder(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn snapshots_folder(&self) -> PathBuf {
        self.folder.join("snapshots")
    }

    /// The lock that an update holds. With `is_global`, other machines may share the cache.
    ///
    /// This creates the cache's folder. Pillar holds secrets, so only the owner may enter it.
    pub fn update_lock(&self, is_global: bool) -> io::Result<Lock> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700);
        let created = Owner::of(&self.folder).run(|| builder.create(&self.folder))?;
        created.map_err(|error| with_path(&self.folder, &error))?;
        Ok(Lock::new(self.folder.join("update.lk")).global(is_global))
    }

    /// `None` if nothing is published. This costs one system call.
    pub fn manifest_version(&self) -> Option<ManifestVersion> {
        let metadata = fs::metadata(&self.manifest).ok()?;
        Some((metadata.ino(), file_stamp(&metadata)))
    }

    /// A token that covers every remote of this remote's role.
    pub fn freshness_token(&self) -> FreshnessToken {
        FreshnessToken::read(self.parent_folder())
    }

    /// The published manifest, or `None` if it is missing or damaged.
    ///
    /// A manifest that this user may not read counts as damaged, so that the next update replaces
    /// it. With an earlier release, root's commands left such files for a master that is not root.
    pub fn manifest(&self) -> io::Result<Option<Manifest>> {
        use io::ErrorKind::{NotFound, PermissionDenied};
        match fs::read(&self.manifest) {
            Ok(bytes) => Ok(Manifest::decode(&String::from_utf8_lossy(&bytes))),
            Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether the repository's packs are as they were published, and no reader has reported damage.
    pub fn is_intact(&self, manifest: &Manifest) -> bool {
        let repository = self.repository_folder(manifest);
        !repository.join(DAMAGED).exists()
            && repository_exists(&repository)
            && pack_files(&repository).is_ok_and(|files| files == manifest.files)
    }

    /// Makes the next update fetch everything again. The marker is inside the damaged repository,
    /// so it is removed with that.
    pub fn report_damage(&self, manifest: &Manifest) {
        let marker = self.repository_folder(manifest).join(DAMAGED);
        let _ = Owner::of(&self.folder).run(|| File::create(marker));
    }

    pub fn health(&self) -> FetchHealth {
        FetchHealth::read(&self.folder.join(HEALTH))
    }

    /// Adds an update that has just ended to the health file.
    pub fn record_health(
        &self,
        duration: Duration,
        failure: Option<Failure>,
    ) -> io::Result<Option<HealthChange>> {
        FetchHealth::record(&self.folder.join(HEALTH), duration, failure)
    }

    /// The total size of the cache's files. Those that an update removes meanwhile are skipped.
    pub fn size(&self) -> u64 {
        let (mut folders, mut bytes) = (vec![self.folder.clone()], 0);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(metadata) if metadata.is_dir() => folders.push(entry.path()),
                    // Packs and snapshots share files by hard links, which must count only once.
                    Ok(metadata) => bytes += metadata.len() / metadata.nlink().max(1),
                    Err(_) => {}
                }
            }
        }
        bytes
    }

    /// Tells the processes that wait for the update lock that its holder is making progress.
    pub fn record_progress(&self) {
        let write = || fs::write(self.folder.join(PROGRESS), "hotpath-git-progress 1\n");
        let _ = Owner::of(&self.folder).run(write);
    }

    /// When a long update last reported progress.
    pub fn last_progress(&self) -> Option<SystemTime> {
        modified(&self.folder.join(PROGRESS))
    }

    pub fn record_reader_timeout(&self) {
        let _ = fs::write(self.folder.join(GIVEN_UP), "hotpath-git-given-up 1\n");
    }

    /// When a reader last aborted a fetch because it took too long.
    pub fn last_reader_timeout(&self) -> Option<SystemTime> {
        modified(&self.folder.join(GIVEN_UP))
    }

    /// Makes this and every later update fetch the whole history, whatever the configured depth.
    pub fn request_full_history(&self) -> io::Result<()> {
        if self.full_history_requested().is_some() {
            return Ok(());
        }
        let marker = self.folder.join(HISTORY_WANTED);
        fs::write(marker, "hotpath-git-history-wanted 1\n")
    }

    /// When the whole history was first requested.
    pub fn full_history_requested(&self) -> Option<SystemTime> {
        modified(&self.folder.join(HISTORY_WANTED))
    }

    /// Notes an attempt to import stock's clone, so that it is not repeated at each start.
    pub fn record_import(&self) {
        let _ = fs::write(self.folder.join(IMPORTED), "hotpath-git-imported 1\n");
    }

    /// The time of the last publication, or of the last attempt to import if that is later.
    pub fn last_filled(&self) -> Option<SystemTime> {
        modified(&self.manifest).max(modified(&self.folder.join(IMPORTED)))
    }

    pub fn create_staging(&self) -> Result<StagingRepo> {
        StagingRepo::create(&self.folder)
    }

    /// Makes `staging` the repository that readers see, and returns the completed manifest.
    ///
    /// The packs and the manifest are synced first, so after a power cut readers find either the
    /// old state or the new one.
    pub fn publish(&self, staging: StagingRepo, mut manifest: Manifest) -> Result<Manifest> {
        staging.write_refs(&manifest.refs)?;
        manifest.files = pack_files(staging.folder())?;
        if manifest.repacked_size == 0 {
            manifest.repacked_size = manifest.size();
        }
        manifest.repository = format!("repo-{}", unique_name());
        let packs = staging.packs();
        for name in manifest.files.keys() {
            File::open(packs.join(name))?.sync_all()?;
        }
        let mut file = File::create(staging.folder().join(MANIFEST))?;
        file.write_all(manifest.encode().as_bytes())?;
        // The kernel's own file times are too coarse to tell two quick publications apart.
        file.set_modified(SystemTime::now())?;
        file.sync_all()?;

        let repository = self.repository_folder(&manifest);
        fs::rename(staging.folder(), &repository)?;
        drop(staging);
        fs::rename(repository.join(MANIFEST), &self.manifest)?;
        // This invalidates the readers' freshness tokens.
        let role_folder = File::open(self.parent_folder());
        let _ = role_folder.and_then(|folder| folder.set_modified(SystemTime::now()));
        Ok(manifest)
    }

    /// Removes replaced repositories and leftovers. Only the holder of the update lock may call it.
    ///
    /// Without a manifest, only staging repositories are removed: running readers may still serve
    /// from the last manifest that they read. A legacy snapshot of the current generation stays for
    /// as long as `has_new_snapshots` is false, because it is pillar's last good one.
    pub fn sweep(&self, manifest: Option<&Manifest>, has_new_snapshots: impl Fn() -> bool) {
        let is_last_good = |legacy_snapshot: &str| {
            manifest.is_some_and(|manifest| legacy_snapshot.contains(&manifest.generation))
                && !has_new_snapshots()
        };
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name(), entry.path());
            let name = name.to_string_lossy();
            if name.starts_with(WORKSPACE_PREFIX) {
                let age = modified(&path).and_then(|time| time.elapsed().ok());
                if age.is_some_and(|age| age > MAX_WORKSPACE_AGE) {
                    let _ = fs::remove_dir_all(path);
                }
                continue;
            }
            let is_replaced = manifest.is_some_and(|manifest| name != manifest.repository);
            if !(is_replaced || name.starts_with(staging::PREFIX)) {
                continue;
            }
            match name.split_once('-').map(|(kind, _)| kind) {
                Some("tree") if is_last_good(&name) => {}
                Some("tree") => pin::remove_unless_pinned(&path),
                // Legacy blobs are taken over, unless root left a folder that we cannot write to.
                Some("blobs")
                    if owner(&path) == owner(&self.folder)
                        && fs::rename(&path, self.blobs_folder()).is_ok() => {}
                Some("repo" | "blobs" | "incoming") => {
                    // `HEAD` goes first, so that readers can tell a removal from a missing object.
                    let _ = fs::remove_file(path.join(HEAD));
                    let _ = fs::remove_dir_all(path);
                }
                Some("draft") => drop(fs::remove_file(path)),
                _ => {}
            }
        }
    }
}

fn owner(path: &Path) -> Option<u32> {
    Some(fs::metadata(path).ok()?.uid())
}
