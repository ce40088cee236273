//! One remote's folder in the cache.
//!
//! ```text
//! manifest            what is published
//! repo-<id>/          the bare repository that the manifest names
//! blobs/              files that the file server has been asked for
//! snapshots/          folders that pillar has been asked for
//! incoming-<id>/      the repository that an update is building
//! update.lk  health  imported  progress  given-up  history-wanted
//! ```
//!
//! The first layout kept blobs and snapshots for each edition, as `blobs-<edition>` and `tree-<edition>-*`.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use fs_err::{self as fs, File};
use git2::Repository;

use super::manifest::{Manifest, Stamp};
use super::refspec::{HEAD, Refs};
use super::snapshot::Snapshots;
use super::{Result, blobs, digest, error, legacy};
use crate::sys::owner::Owner;

pub const DRAFT: &str = "draft-";
const MANIFEST: &str = "manifest";
const DAMAGED: &str = "damaged";
const GIVEN_UP: &str = "given-up";
const HEALTH: &str = "health";
const HISTORY_WANTED: &str = "history-wanted";
const IMPORTED: &str = "imported";
const INCOMING: &str = "incoming-";
const PROGRESS: &str = "progress";
const PACKS: &str = "objects/pack";

/// For how long an [`Epoch`] is trusted, since a kill may fall between a publication and its mark.
const EPOCH_LIFE: Duration = Duration::from_millis(100);

/// A span in which no remote of a role has published. It lets a request that goes through many
/// remotes make one system call, and not one for each.
#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    mark: Option<SystemTime>,
    seen: Instant,
}

impl Epoch {
    pub fn lasts_until(self, later: Self) -> bool {
        self.mark.is_some() && self.mark == later.mark && later.seen < self.seen + EPOCH_LIFE
    }
}

#[derive(Debug)]
pub struct Store {
    folder: PathBuf,
    manifest: PathBuf,
}

impl Store {
    pub fn new(folder: PathBuf) -> Self {
        let manifest = folder.join(MANIFEST);
        Self { folder, manifest }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Pillar holds secrets, so the folder is its owner's alone.
    pub fn create(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700);
        let created = Owner::of(&self.folder).run(|| builder.create(&self.folder))?;
        created.map_err(|it| error::at(&self.folder, &it))
    }

    pub fn lock_path(&self) -> PathBuf {
        self.folder.join("update.lk")
    }

    pub fn repository(&self, manifest: &Manifest) -> PathBuf {
        self.folder.join(&manifest.repository)
    }

    pub fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub fn snapshots(&self) -> Snapshots {
        Snapshots::new(self.folder.join("snapshots"))
    }

    /// Differs after each publication. It costs one system call.
    pub fn version(&self) -> Option<(u64, Stamp)> {
        let metadata = fs::metadata(&self.manifest).ok()?;
        Some((metadata.ino(), stamp(&metadata)))
    }

    pub fn epoch(&self) -> Epoch {
        Epoch {
            seen: Instant::now(),
            mark: modified(self.role_folder()),
        }
    }

    fn role_folder(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    /// Nothing if there is none, or it is damaged.
    ///
    /// One that we may not read counts as damaged, so that the next update replaces it. Root's
    /// commands once published such files in the cache of a master that is not root.
    pub fn manifest(&self) -> io::Result<Option<Manifest>> {
        use io::ErrorKind::{NotFound, PermissionDenied};
        match fs::read(&self.manifest) {
            Ok(bytes) => Ok(Manifest::decode(&String::from_utf8_lossy(&bytes))),
            Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether the repository is as it was published, and no reader has found otherwise.
    pub fn is_intact(&self, manifest: &Manifest) -> bool {
        let repository = self.repository(manifest);
        !repository.join(DAMAGED).exists()
            && is_standing(&repository)
            && pack_files(&repository).is_ok_and(|files| files == manifest.files)
    }

    /// Asks the next update to fetch everything again. The report goes with its repository.
    pub fn report_damage(&self, manifest: &Manifest) {
        let report = self.repository(manifest).join(DAMAGED);
        let _ = Owner::of(&self.folder).run(|| File::create(report));
    }

    pub fn health_path(&self) -> PathBuf {
        self.folder.join(HEALTH)
    }

    /// The bytes in all its files. What an update removes meanwhile is left out.
    pub fn size(&self) -> u64 {
        let (mut folders, mut bytes) = (vec![self.folder.clone()], 0);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(metadata) if metadata.is_dir() => folders.push(entry.path()),
                    // An update links to the packs that it keeps.
                    Ok(metadata) => bytes += metadata.len() / metadata.nlink().max(1),
                    Err(_) => {}
                }
            }
        }
        bytes
    }

    pub fn record_progress(&self) {
        let write = || fs::write(self.folder.join(PROGRESS), "hotpath-git-progress 1\n");
        let _ = Owner::of(&self.folder).run(write);
    }

    /// How long ago a lengthy update last came further.
    pub fn since_progress(&self) -> Option<Duration> {
        modified(&self.folder.join(PROGRESS))?.elapsed().ok()
    }

    pub fn record_giving_up(&self) {
        let _ = fs::write(self.folder.join(GIVEN_UP), "hotpath-git-given-up 1\n");
    }

    /// When a reader last broke off a fetch because it took too long.
    pub fn given_up(&self) -> Option<SystemTime> {
        modified(&self.folder.join(GIVEN_UP))
    }

    /// Has this and every later update fetch the whole history, whatever the depth.
    pub fn want_history(&self) -> io::Result<()> {
        match self.history_wanted() {
            Some(_) => Ok(()),
            None => fs::write(
                self.folder.join(HISTORY_WANTED),
                "hotpath-git-history-wanted 1\n",
            ),
        }
    }

    /// Since when.
    pub fn history_wanted(&self) -> Option<SystemTime> {
        modified(&self.folder.join(HISTORY_WANTED))
    }

    pub fn record_import(&self) {
        let _ = fs::write(self.folder.join(IMPORTED), "hotpath-git-imported 1\n");
    }

    /// When this cache last took anything in, or tried to from stock's.
    pub fn last_filled(&self) -> Option<SystemTime> {
        modified(&self.manifest).max(modified(&self.folder.join(IMPORTED)))
    }

    /// Makes `incoming` what readers see, in one step that a power cut cannot undo by half.
    pub fn publish(&self, incoming: Incoming, mut manifest: Manifest) -> Result<Manifest> {
        incoming.write_refs(&manifest.refs)?;
        manifest.files = pack_files(&incoming.0)?;
        if manifest.tidy_size == 0 {
            manifest.tidy_size = manifest.size();
        }
        manifest.repository = format!("repo-{}", digest::unique());
        let packs = incoming.packs();
        for name in manifest.files.keys() {
            File::open(packs.join(name))?.sync_all()?;
        }
        let draft = incoming.0.join(MANIFEST);
        let mut file = File::create(&draft)?;
        file.write_all(manifest.encode().as_bytes())?;
        // The kernel's own file times are too coarse to tell two quick publications apart.
        file.set_modified(SystemTime::now())?;
        file.sync_all()?;

        let repository = self.repository(&manifest);
        fs::rename(&incoming.0, &repository)?;
        drop(incoming);
        fs::rename(repository.join(MANIFEST), &self.manifest)?;
        let _ = File::open(self.role_folder()).and_then(|it| it.set_modified(SystemTime::now()));
        let _ = blobs::prune_if_due(&self.blobs(), &repository, &manifest);
        Ok(manifest)
    }

    /// Removes what neither `manifest` nor a reader needs. Only the lock's holder may call this.
    ///
    /// Without a manifest, running readers may still serve from the last one that they read.
    pub fn sweep(&self, manifest: Option<&Manifest>) {
        let is_last_good = |old_snapshot: &str| {
            manifest.is_some_and(|it| old_snapshot.contains(&it.edition))
                && !self.snapshots().has_served_any()
        };
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name(), entry.path());
            let name = name.to_string_lossy();
            let is_replaced = manifest.is_some_and(|it| name != it.repository);
            if !(is_replaced || name.starts_with(INCOMING)) {
                continue;
            }
            match name.split_once('-').map(|(kind, _)| kind) {
                Some("tree") if is_last_good(&name) => {}
                Some("tree") => legacy::remove_unless_pinned(&path),
                // Root may have left one that a master with another user cannot write to.
                Some("blobs")
                    if owner(&path) == owner(&self.folder)
                        && fs::rename(&path, self.blobs()).is_ok() => {}
                Some("repo" | "blobs" | "incoming") => {
                    let _ = fs::remove_file(path.join(HEAD));
                    let _ = fs::remove_dir_all(path);
                }
                Some("draft") => drop(fs::remove_file(path)),
                _ => {}
            }
        }
        if let Some(manifest) = manifest {
            self.snapshots().sweep(manifest);
        }
    }
}

/// A repository that is being built. Dropping it removes it.
#[derive(Debug)]
pub struct Incoming(PathBuf);

impl Incoming {
    pub fn new(store: &Store) -> Result<Self> {
        let incoming = Self(store.folder.join(format!("{INCOMING}{}", digest::unique())));
        fs::create_dir(&incoming.0)?;
        fs::create_dir_all(incoming.packs())?;
        fs::create_dir(incoming.0.join("refs"))?;
        fs::write(incoming.0.join(HEAD), "ref: refs/heads/unused\n")?;
        fs::write(incoming.0.join("config"), "[core]\n\tbare = true\n")?;
        Ok(incoming)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn packs(&self) -> PathBuf {
        self.0.join(PACKS)
    }

    pub fn open(&self) -> Result<Repository> {
        Ok(Repository::open_bare(&self.0)?)
    }

    /// Shares the pack `name` of another repository.
    pub fn adopt(&self, repository: &Path, name: &str) -> Result<()> {
        for file in [format!("{name}.pack"), format!("{name}.idx")] {
            let (from, to) = (repository.join(PACKS).join(&file), self.packs().join(&file));
            if !to.exists() && fs::hard_link(&from, &to).is_err() {
                fs::copy(from, to)?;
            }
        }
        Ok(())
    }

    pub fn adopt_all(&self, repository: &Path) -> Result<()> {
        let files = pack_files(repository)?;
        let mut names = files.keys().filter_map(|name| name.strip_suffix(".pack"));
        names.try_for_each(|name| self.adopt(repository, name))
    }

    /// Readers take refs from the manifest. These tell a server what we have, and let git look in.
    pub fn write_refs(&self, refs: &Refs) -> Result<()> {
        let mut text = Vec::new();
        for (name, commit) in refs.iter().filter(|(name, _)| *name != HEAD) {
            writeln!(text, "{commit} {name}")?;
        }
        Ok(replace(&self.0.join("packed-refs"), &text)?)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// False from the moment that a sweep starts on a repository.
pub fn is_standing(repository: &Path) -> bool {
    repository.join(HEAD).exists()
}

/// Writes a file so that no reader sees a part of it.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_file_name(format!("{DRAFT}{}", digest::unique()));
    fs::write(&draft, content)
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

pub fn stamp(metadata: &Metadata) -> Stamp {
    let time = metadata.modified().unwrap_or(UNIX_EPOCH);
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    (metadata.len(), since_epoch.as_nanos())
}

pub fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|it| it.modified()).ok()
}

fn owner(path: &Path) -> Option<u32> {
    fs::metadata(path).map(|it| it.uid()).ok()
}

fn pack_files(repository: &Path) -> io::Result<BTreeMap<String, Stamp>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(repository.join(PACKS))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        files.insert(name, stamp(&entry.metadata()?));
    }
    Ok(files)
}
