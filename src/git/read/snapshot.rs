//! Snapshots: immutable, content-addressed checkouts from which pillar is compiled.
//!
//! ```text
//! pins                     the file that readers, writers and sweeps lock
//! <key>-<id>/files/        a sparse checkout; the key is a hash of its content and layout
//! <key>-<id>/mount/        a link to the root at the mountpoint, if there is one
//! <key>-<id>/inventory     the list of its files, which is written last
//! served-<hash>            which snapshot was last served for one ref and layout
//! ```
//!
//! The first reader that needs a snapshot writes it, while the others wait. Unchanged files are
//! hard links into the previous snapshot. A snapshot is never changed: a damaged one is replaced by
//! a new one with the same key. It is removed once no reader has it pinned and no `served-` file
//! names it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use fs_err as fs;
use git2::Oid;

use super::checkout::{self, Checkout};
use super::filters::Rules;
use super::inventory::{self, Checker, Inventory};
use super::layout::Layout;
use super::legacy;
use super::open_cache::OpenCache;
use super::tree::Node;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::pin::{Pin, PinFile};
use crate::git::cache::store::Cache;
use crate::git::fs::{DRAFT_PREFIX, modified, unique_name, write_atomically};
use crate::git::spec::digest;
use crate::git::{Error, Result};

const FILES: &str = "files";
const MOUNT: &str = "mount";
const PINS: &str = "pins";
const SERVED_PREFIX: &str = "served-";
const SERVED_HEADER: &str = "hotpath-git-served 1\n";

/// How long a reader waits for another to write a snapshot, before it writes one of its own.
const WRITER_TIMEOUT: Duration = Duration::from_secs(20);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// How long the unused snapshot of a ref that still exists is kept. The config may no longer name
/// it.
const MAX_IDLE: Duration = DAY.saturating_mul(30);

/// A pinned snapshot. No update changes or removes its folder for as long as this value lives.
#[derive(Debug)]
pub struct Snapshot {
    name: String,
    folder: PathBuf,
    path: PathBuf,
    /// `None` if locking failed. The reader then relies on [`Snapshot::damage`] to notice a
    /// removal.
    _pin: Option<Pin>,
}

impl Snapshot {
    /// Opens the snapshot of the legacy layout in `folder`, if it is intact.
    pub(super) fn open_legacy(folder: PathBuf) -> Option<Self> {
        let snapshot = Self {
            name: legacy::PREFIX.into(),
            _pin: Some(Pin::legacy(&folder)?),
            path: folder.join(FILES),
            folder,
        };
        snapshot.damage().is_none().then_some(snapshot)
    }

    /// The folder to use as a pillar root.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first path that has been changed or removed since it was written, if there is one.
    pub fn damage(&self) -> Option<PathBuf> {
        if self.name == legacy::PREFIX {
            return legacy::damage(&self.folder);
        }
        let Some(inventory) = Inventory::read(&self.folder) else {
            return Some(self.folder.join(inventory::FILE));
        };
        let checker = Checker::new(&self.folder);
        let damaged = inventory
            .entries()
            .find(|entry| !checker.is_intact(entry))?;
        Some(self.folder.join(damaged.path))
    }
}

/// The snapshots of one remote.
pub struct Snapshots {
    folder: PathBuf,
    pins: PinFile,
}

/// The content of a `served-` file. The file's modification time says when it was last used.
struct Served {
    snapshot: String,
    /// A hash of the commit and of the other inputs of its checkout. While that stays the same, a
    /// reader knows which snapshot it needs without walking the tree.
    inputs: String,
    commit: String,
    reference: String,
}

impl Served {
    fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = fs::read(path)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.strip_prefix(SERVED_HEADER).unwrap_or_default();
        Ok(match lines.splitn(4, '\n').collect::<Vec<_>>()[..] {
            [snapshot, inputs, commit, reference] => Some(Self {
                snapshot: snapshot.into(),
                inputs: inputs.into(),
                commit: commit.into(),
                reference: reference.into(),
            }),
            _ => None,
        })
    }

    fn write(&self, path: &Path) -> io::Result<()> {
        let lines = [&*self.snapshot, &self.inputs, &self.commit, &self.reference].join("\n");
        write_atomically(path, [SERVED_HEADER, &lines].concat().as_bytes())
    }

    /// Whether the reference was a commit id, and not a branch or tag that looks like one, such as
    /// `2024`.
    fn is_of_commit_id(&self) -> bool {
        self.commit
            .starts_with(&self.reference.to_ascii_lowercase())
    }
}

impl Snapshots {
    pub fn of(cache: &Cache) -> Self {
        let folder = cache.snapshots_folder();
        let pins = PinFile::new(folder.join(PINS));
        Self { folder, pins }
    }

    /// Finds or writes the snapshot of `commit`, to which `reference` resolved. Returns `None` if
    /// the commit lacks the layout's root.
    pub(super) fn obtain(
        &self,
        cache: &mut OpenCache,
        reference: &str,
        commit: Oid,
        layout: &Layout,
    ) -> Result<Option<Snapshot>> {
        let served_path = self.served_path(reference, layout);
        let last = Served::read(&served_path).ok().flatten();
        // The generation is an input, because a submodule that arrives late does not change the
        // commit.
        let (rules, generation) = (Rules::of_host(), &cache.manifest.generation);
        let submodules = cache.trees.has_submodules();
        let inputs = digest::short_hash(format!(
            "{commit} {generation} {submodules} {:?}",
            rules.host
        ));
        if last.as_ref().is_some_and(|last| last.inputs == inputs)
            && let Some(snapshot) = last
                .as_ref()
                .and_then(|last| self.reopen(last, &served_path, layout))
        {
            return Ok(Some(snapshot));
        }

        // A compile that began before a push must not point the `served-` file back at its older
        // commit.
        let is_latest = {
            let mut commits = cache.manifest.commits_named(reference).peekable();
            commits.peek().is_none() || commits.any(|id| id == commit)
        };
        let Some(mut checkout) = Checkout::plan(&cache.trees, commit, &layout.root, rules)? else {
            if is_latest {
                let _ = fs::remove_file(served_path);
            }
            return Ok(None);
        };
        cache.warnings.append(&mut checkout.warnings);
        let key = layout.key(&checkout.key());
        let base = last.as_ref().map(|last| last.snapshot.as_str());

        let mut write = || {
            match fs::create_dir(&self.folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => created?,
            }
            let _writing = self.wait_for_writer(&key);
            match self.find(&key, layout) {
                Some(found) => Ok(found),
                None => self.write(cache, &checkout, &key, layout, base),
            }
        };
        let snapshot = self.find(&key, layout).map_or_else(&mut write, Ok)?;
        let served = Served {
            snapshot: snapshot.name.clone(),
            inputs,
            commit: commit.to_string(),
            reference: reference.to_owned(),
        };
        if is_latest {
            self.mark_served(&served, &served_path, last.as_ref(), layout)?;
        }
        Ok(Some(snapshot))
    }

    /// Writes the `served-` file at `path`.
    ///
    /// A failure matters only if the file still names `last`, another intact snapshot. A sweep
    /// would then remove the new snapshot, so serving it now could mean going back to an older
    /// commit later.
    fn mark_served(
        &self,
        served: &Served,
        path: &Path,
        last: Option<&Served>,
        layout: &Layout,
    ) -> io::Result<()> {
        let is_fallback = |last: &Served| {
            last.snapshot != served.snapshot && self.reopen(last, path, layout).is_some()
        };
        match served.write(path) {
            Ok(()) => self.remove_unused(),
            Err(error) if last.is_some_and(is_fallback) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    /// The snapshot that was last served for `reference`, if it is intact, and its commit. This
    /// needs no free space.
    pub fn last_served(&self, reference: &str, layout: &Layout) -> Option<(Snapshot, String)> {
        let served_path = self.served_path(reference, layout);
        let served = Served::read(&served_path).ok()??;
        Some((self.reopen(&served, &served_path, layout)?, served.commit))
    }

    fn reopen(&self, served: &Served, served_path: &Path, layout: &Layout) -> Option<Snapshot> {
        let snapshot = self.open(&served.snapshot, layout)?;
        mark_used(served_path);
        snapshot.damage().is_none().then_some(snapshot)
    }

    /// Removes the snapshots of deleted refs, and those that have long been unused.
    pub fn sweep(&self, manifest: &Manifest) {
        for name in self.names().filter(|name| name.starts_with(SERVED_PREFIX)) {
            let path = self.folder.join(name);
            let Ok(served) = Served::read(&path) else {
                continue;
            };
            let max_idle = match served {
                Some(served) if manifest.commits_named(&served.reference).next().is_some() => {
                    MAX_IDLE
                }
                Some(served) if served.is_of_commit_id() => DAY,
                _ => Duration::ZERO,
            };
            if idle_time(&path) >= max_idle {
                let _ = fs::remove_file(path);
            }
        }
        self.remove_unused();
    }

    pub fn has_served_any(&self) -> bool {
        self.names().any(|name| name.starts_with(SERVED_PREFIX))
    }

    fn served_path(&self, reference: &str, layout: &Layout) -> PathBuf {
        self.folder
            .join(format!("{SERVED_PREFIX}{}", layout.key(reference)))
    }

    fn names(&self) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    fn snapshot_names(&self) -> impl Iterator<Item = String> {
        self.names()
            .filter(|name| name != PINS && !name.starts_with(SERVED_PREFIX))
    }

    /// Pins the snapshot `name`, which need not exist yet. Returns `None` if a sweep is removing
    /// it.
    fn open(&self, name: &str, layout: &Layout) -> Option<Snapshot> {
        let pin = match self.pins.shared(name) {
            Ok(None) => return None,
            pin => pin.ok().flatten(),
        };
        let folder = self.folder.join(name);
        let path = match (layout.mountpoint.as_str(), layout.root.as_str()) {
            ("", "") => folder.join(FILES),
            ("", root) => folder.join(FILES).join(root),
            _ => folder.join(MOUNT),
        };
        Some(Snapshot {
            name: name.to_owned(),
            folder,
            path,
            _pin: pin,
        })
    }

    fn find(&self, key: &str, layout: &Layout) -> Option<Snapshot> {
        let names = self.names().filter(|name| name.starts_with(key));
        names
            .filter_map(|name| self.open(&name, layout))
            .find(|snapshot| snapshot.damage().is_none())
    }

    /// Takes the right to write the snapshot `key`. The lock only avoids duplicate work, so the
    /// caller goes on without it after a timeout or an error.
    fn wait_for_writer(&self, key: &str) -> Option<Pin> {
        let deadline = Instant::now() + WRITER_TIMEOUT;
        loop {
            match self.pins.exclusive(key).ok()? {
                None if Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
                pin => return pin,
            }
        }
    }

    fn write(
        &self,
        cache: &mut OpenCache,
        checkout: &Checkout,
        key: &str,
        layout: &Layout,
        last: Option<&str>,
    ) -> Result<Snapshot> {
        // A new branch has no previous snapshot, but shares most of its files with other branches.
        let newest = || {
            let time = |name: &String| modified(&self.folder.join(name).join(inventory::FILE));
            self.snapshot_names().max_by_key(time)
        };
        let base = last.map(str::to_owned).or_else(newest);
        let base = base.and_then(|name| self.open(&name, layout));

        let name = format!("{key}-{}", unique_name());
        let snapshot = self
            .open(&name, layout)
            .ok_or_else(|| Error::Refused(format!("the new snapshot {name} is locked")))?;
        fs::create_dir(&snapshot.folder)?;
        let write = |cache| {
            let base = base.as_ref().map(|base| base.folder.as_path());
            let mut inventory = write_files(cache, checkout, &snapshot.folder, base)?;
            write_mount(layout, &snapshot.folder, &mut inventory)?;
            Ok(inventory.write(&snapshot.folder)?)
        };
        write(cache).inspect_err(|_: &Error| drop(fs::remove_dir_all(&snapshot.folder)))?;
        Ok(snapshot)
    }

    fn remove_unused(&self) {
        let Ok(served) = self.served_names() else {
            return;
        };
        for name in self.snapshot_names().filter(|name| !served.contains(name)) {
            let path = self.folder.join(&name);
            if name.starts_with(DRAFT_PREFIX) {
                // This is a `served-` file that is being written, or that a killed process left
                // behind.
                if idle_time(&path) > DAY {
                    let _ = fs::remove_file(path);
                }
            } else if let Ok(Some(_removing)) = self.pins.exclusive(&name)
                // The writer may have recorded and unpinned it since `served` was read.
                && self.served_names().is_ok_and(|names| !names.contains(&name))
            {
                let _ = fs::remove_file(path.join(inventory::FILE));
                let _ = fs::remove_dir_all(path);
            }
        }
    }

    /// The snapshots that `served-` files name. Fails if one of those files cannot be read, because
    /// its snapshot must not be taken for unused.
    fn served_names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry
                .file_name()
                .to_string_lossy()
                .starts_with(SERVED_PREFIX)
            {
                names.extend(Served::read(&entry.path())?.map(|served| served.snapshot));
            }
        }
        Ok(names)
    }
}

/// Writes `checkout` into the snapshot `folder`. Files that are the same and intact in the snapshot
/// `base` are hard-linked.
fn write_files(
    cache: &mut OpenCache,
    checkout: &Checkout,
    folder: &Path,
    base: Option<&Path>,
) -> Result<Inventory> {
    let old = base.and_then(Inventory::read).unwrap_or_default();
    let old: HashMap<_, _> = old.entries().map(|entry| (entry.path, entry)).collect();
    let base = base.map(|base| (base, Checker::new(base)));
    let share = |path: &Path, key: &str| {
        let ((base, checker), &entry) = base.as_ref().zip(old.get(path))?;
        let is_shared = entry.key == key.as_bytes()
            && checker.is_intact(&entry)
            && fs::hard_link(base.join(path), folder.join(path)).is_ok();
        is_shared.then_some(entry)
    };

    let (mut inventory, top) = (Inventory::default(), folder.join(FILES));
    checkout::create_folder(&top)?;
    inventory.add(folder, Path::new(FILES), "folder")?;
    let mut writer = checkout.writer(&cache.trees)?;
    for (path, node) in checkout.entries() {
        let (inner, key) = (Path::new(FILES).join(path), checkout.entry_key(path, node));
        if let Node::File { .. } = node
            && let Some(entry) = share(&inner, &key)
        {
            inventory.push(entry);
        } else {
            writer.write(&top, path, node)?;
            inventory.add(folder, &inner, &key)?;
        }
    }
    cache.warnings.append(&mut writer.warnings);
    Ok(inventory)
}

/// Creates the symlink through which the root appears at the mountpoint.
fn write_mount(layout: &Layout, folder: &Path, inventory: &mut Inventory) -> Result<()> {
    if layout.mountpoint.is_empty() {
        return Ok(());
    }
    let mountpoint = Path::new(&layout.mountpoint);
    if mountpoint.is_absolute() || mountpoint.iter().any(|name| name == "..") {
        return Err(Error::refused(
            "its mountpoint leads out of the pillar tree",
        ));
    }
    let link = Path::new(MOUNT).join(mountpoint);
    fs::create_dir_all(folder.join(link.parent().unwrap_or(&link)))?;
    let upwards: PathBuf = mountpoint.iter().map(|_| "..").collect();
    fs::os::unix::fs::symlink(upwards.join(FILES).join(&layout.root), folder.join(&link))?;
    Ok(inventory.add(folder, &link, "mount")?)
}

fn idle_time(path: &Path) -> Duration {
    modified(path)
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

/// Touches a `served-` file, at most once an hour.
fn mark_used(served: &Path) {
    if idle_time(served) > DAY / 24 {
        let _ = fs::File::open(served).and_then(|file| file.set_modified(SystemTime::now()));
    }
}
