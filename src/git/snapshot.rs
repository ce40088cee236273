//! Commits as folders of real files, for pillar.
//!
//! ```text
//! pins                     the locks of readers, writers and sweeps
//! <key>-<id>/files/        a sparse checkout; the key is a hash of all that decides its content
//! <key>-<id>/mount/        a link to the root at the mountpoint, if there is one
//! <key>-<id>/inventory     written last
//! served-<hash>            which snapshot was last served for one ref and layout
//! ```
//!
//! The first reader that needs a snapshot writes it, while the others wait. Unchanged files are hard
//! links into the one before. A snapshot is never changed: a damaged one gets a successor with the
//! same key. It is removed once no reader has it pinned and no `served-` file names it.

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
use super::manifest::{Manifest, RefKind};
use super::pins::{Pin, Pins};
use super::tree::Node;
use super::view::Edition;
use super::{Error, Result, digest, legacy, store};

const FILES: &str = "files";
const MOUNT: &str = "mount";
const PINS: &str = "pins";
const SERVED: &str = "served-";
const SERVED_MARK: &str = "hotpath-git-served 1\n";

/// How long a reader waits for another to write a snapshot, before it writes one of its own.
const WRITER_TIMEOUT: Duration = Duration::from_secs(20);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// How long the snapshot of a ref that still exists is kept unused. The config may have changed.
const MAX_IDLE: Duration = DAY.saturating_mul(30);

/// Which part of a commit goes where.
#[derive(Debug, Default)]
pub struct Layout {
    pub root: String,
    pub mountpoint: String,
    /// Keeps equal snapshots apart, since Salt tells pillar remotes by their folders.
    pub label: String,
}

impl Layout {
    fn key(&self, subject: &str) -> String {
        digest::key([subject, &self.root, &self.mountpoint, &self.label].join("\0"))
    }
}

/// A folder that no update changes or removes for as long as this lives.
#[derive(Debug)]
pub struct Snapshot {
    name: String,
    folder: PathBuf,
    path: PathBuf,
    /// `None` if the lock failed. Then [`Snapshot::damage`] is all that guards a reader.
    _pin: Option<Pin>,
}

impl Snapshot {
    /// The snapshot of the first layout in `folder`, if it is intact.
    pub(super) fn of_old_release(folder: PathBuf) -> Option<Self> {
        let snapshot = Self {
            name: legacy::PREFIX.into(),
            _pin: Some(legacy::pin(&folder)?.into()),
            path: folder.join(FILES),
            folder,
        };
        snapshot.damage().is_none().then_some(snapshot)
    }

    /// The folder to use as a pillar root.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first path that is not as it was written, if there is one.
    pub fn damage(&self) -> Option<PathBuf> {
        if self.name == legacy::PREFIX {
            return legacy::damage(&self.folder);
        }
        let Some(inventory) = Inventory::read(&self.folder) else {
            return Some(self.folder.join(inventory::FILE));
        };
        let checker = Checker::new(&self.folder);
        let damaged = inventory.records().find(|it| !checker.is_intact(it))?;
        Some(self.folder.join(damaged.path))
    }
}

/// The snapshots of one remote.
pub struct Snapshots {
    folder: PathBuf,
    pins: Pins,
}

/// The content of a `served-` file. Its time says when it was last used.
struct Served {
    snapshot: String,
    /// A hash of the commit and of all else that it was checked out with. While that is the same,
    /// a reader need not walk the tree to learn which snapshot it needs.
    inputs: String,
    commit: String,
    reference: String,
}

impl Served {
    fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = fs::read(path)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.strip_prefix(SERVED_MARK).unwrap_or_default();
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
        store::replace(path, [SERVED_MARK, &lines].concat().as_bytes())
    }

    /// False for a branch or tag whose name only looks like an id, such as `2024`.
    fn is_of_commit_id(&self) -> bool {
        (self.commit).starts_with(&self.reference.to_ascii_lowercase())
    }
}

impl Snapshots {
    pub fn new(folder: PathBuf) -> Self {
        let pins = Pins::new(folder.join(PINS));
        Self { folder, pins }
    }

    /// The snapshot of `commit`, for which `reference` stands. `None` if the commit lacks the root.
    pub fn obtain(
        &self,
        edition: &mut Edition,
        reference: &str,
        commit: Oid,
        layout: &Layout,
    ) -> Result<Option<Snapshot>> {
        let served = self.served_path(reference, layout);
        let last = Served::read(&served).ok().flatten();
        // A submodule that arrives late changes the edition, but not the commit.
        let (rules, version) = (Rules::of_host(), &edition.manifest.edition);
        let submodules = edition.trees.has_submodules();
        let inputs = digest::key(format!("{commit} {version} {submodules} {:?}", rules.host));
        if last.as_ref().is_some_and(|it| it.inputs == inputs)
            && let Some(snapshot) = last
                .as_ref()
                .and_then(|it| self.reopen(it, &served, layout))
        {
            return Ok(Some(snapshot));
        }

        // A compile that began before a push must not take the record back to its older commit.
        let is_latest = {
            let mut commits = commits_named(&edition.manifest, reference).peekable();
            commits.peek().is_none() || commits.any(|it| it == commit)
        };
        let Some(mut checkout) = Checkout::plan(&edition.trees, commit, &layout.root, rules)?
        else {
            if is_latest {
                let _ = fs::remove_file(served);
            }
            return Ok(None);
        };
        edition.warnings.append(&mut checkout.warnings);
        let key = layout.key(&checkout.key());
        let base = last.as_ref().map(|it| it.snapshot.as_str());

        let mut write = || {
            match fs::create_dir(&self.folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => created?,
            }
            let _writing = self.wait_for_writer(&key);
            match self.find(&key, layout) {
                Some(found) => Ok(found),
                None => self.write(edition, &checkout, &key, layout, base),
            }
        };
        let snapshot = self.find(&key, layout).map_or_else(&mut write, Ok)?;
        let record = Served {
            snapshot: snapshot.name.clone(),
            inputs,
            commit: commit.to_string(),
            reference: reference.to_owned(),
        };
        if is_latest {
            self.record(&record, &served, last.as_ref(), layout)?;
        }
        Ok(Some(snapshot))
    }

    /// Fails only if `last` stays on record as the last good snapshot. A sweep would then remove
    /// the new one, so serving that now could mean going back to an older commit later.
    fn record(
        &self,
        record: &Served,
        path: &Path,
        last: Option<&Served>,
        layout: &Layout,
    ) -> io::Result<()> {
        let is_fallback = |last: &Served| {
            last.snapshot != record.snapshot && self.reopen(last, path, layout).is_some()
        };
        match record.write(path) {
            Ok(()) => self.remove_unused(),
            Err(error) if last.is_some_and(is_fallback) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    /// The snapshot that was last served for `reference`, if it is intact. This needs no free space.
    pub fn last_served(&self, reference: &str, layout: &Layout) -> Option<Snapshot> {
        let served = self.served_path(reference, layout);
        self.reopen(&Served::read(&served).ok()??, &served, layout)
    }

    fn reopen(&self, record: &Served, record_path: &Path, layout: &Layout) -> Option<Snapshot> {
        let snapshot = self.open(&record.snapshot, layout)?;
        mark_used(record_path);
        snapshot.damage().is_none().then_some(snapshot)
    }

    /// Removes the snapshots of refs that are gone, and all that nobody needs.
    pub fn sweep(&self, manifest: &Manifest) {
        for name in self.names().filter(|it| it.starts_with(SERVED)) {
            let path = self.folder.join(name);
            let Ok(served) = Served::read(&path) else {
                continue;
            };
            let max_idle = match served {
                Some(it) if commits_named(manifest, &it.reference).next().is_some() => MAX_IDLE,
                Some(it) if it.is_of_commit_id() => DAY,
                _ => Duration::ZERO,
            };
            if idle_time(&path) >= max_idle {
                let _ = fs::remove_file(path);
            }
        }
        self.remove_unused();
    }

    pub fn has_served_any(&self) -> bool {
        self.names().any(|it| it.starts_with(SERVED))
    }

    fn served_path(&self, reference: &str, layout: &Layout) -> PathBuf {
        (self.folder).join(format!("{SERVED}{}", layout.key(reference)))
    }

    fn names(&self) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|it| it.file_name().into_string().ok())
    }

    fn snapshot_names(&self) -> impl Iterator<Item = String> {
        self.names()
            .filter(|it| it != PINS && !it.starts_with(SERVED))
    }

    /// Pins a snapshot, unless a sweep is removing it. It need not exist.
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
        let names = self.names().filter(|it| it.starts_with(key));
        (names.filter_map(|it| self.open(&it, layout))).find(|it| it.damage().is_none())
    }

    /// The lock only spares work, so a reader goes on without it if it cannot be had.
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
        edition: &mut Edition,
        checkout: &Checkout,
        key: &str,
        layout: &Layout,
        last: Option<&str>,
    ) -> Result<Snapshot> {
        // A new branch has no snapshot before it, but most of its files are those of another.
        let newest = || {
            let time =
                |name: &String| store::modified(&self.folder.join(name).join(inventory::FILE));
            self.snapshot_names().max_by_key(time)
        };
        let base = last.map(str::to_owned).or_else(newest);
        let base = base.and_then(|name| self.open(&name, layout));

        let name = format!("{key}-{}", digest::unique());
        let snapshot = (self.open(&name, layout))
            .ok_or_else(|| Error::Refused(format!("the new snapshot {name} is locked")))?;
        fs::create_dir(&snapshot.folder)?;
        let write = |edition| {
            let base = base.as_ref().map(|it| it.folder.as_path());
            let mut inventory = write_files(edition, checkout, &snapshot.folder, base)?;
            write_mount(layout, &snapshot.folder, &mut inventory)?;
            Ok(inventory.write(&snapshot.folder)?)
        };
        write(edition).inspect_err(|_: &Error| drop(fs::remove_dir_all(&snapshot.folder)))?;
        Ok(snapshot)
    }

    fn remove_unused(&self) {
        let Ok(served) = self.served_names() else {
            return;
        };
        for name in self.snapshot_names().filter(|it| !served.contains(it)) {
            let path = self.folder.join(&name);
            if name.starts_with(store::DRAFT) {
                // It is a `served-` file in the making, or what a killed process left of one.
                if idle_time(&path) > DAY {
                    let _ = fs::remove_file(path);
                }
            } else if let Ok(Some(_removing)) = self.pins.exclusive(&name)
                // Its writer may have recorded it, and let go of it, since the first look.
                && self.served_names().is_ok_and(|it| !it.contains(&name))
            {
                let _ = fs::remove_file(path.join(inventory::FILE));
                let _ = fs::remove_dir_all(path);
            }
        }
    }

    /// Fails if a record cannot be read, since its snapshot must not be taken for unused.
    fn served_names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(SERVED) {
                names.extend(Served::read(&entry.path())?.map(|it| it.snapshot));
            }
        }
        Ok(names)
    }
}

/// Writes `checkout` into the snapshot `folder`, sharing the intact files of the snapshot `base`.
fn write_files(
    edition: &mut Edition,
    checkout: &Checkout,
    folder: &Path,
    base: Option<&Path>,
) -> Result<Inventory> {
    let old = base.and_then(Inventory::read).unwrap_or_default();
    let old: HashMap<_, _> = old.records().map(|it| (it.path, it)).collect();
    let base = base.map(|it| (it, Checker::new(it)));
    let share = |path: &Path, source: &str| {
        let ((base, checker), &record) = base.as_ref().zip(old.get(path))?;
        let is_shared = record.source == source.as_bytes()
            && checker.is_intact(&record)
            && fs::hard_link(base.join(path), folder.join(path)).is_ok();
        is_shared.then_some(record)
    };

    let (mut inventory, top) = (Inventory::default(), folder.join(FILES));
    checkout::create_folder(&top)?;
    inventory.add(folder, Path::new(FILES), "folder")?;
    let mut writer = checkout.writer(&edition.trees)?;
    for (path, node) in checkout.entries() {
        let (inner, source) = (Path::new(FILES).join(path), checkout.source(path, node));
        if let Node::File { .. } = node
            && let Some(record) = share(&inner, &source)
        {
            inventory.push(record);
        } else {
            writer.write(&top, path, node)?;
            inventory.add(folder, &inner, &source)?;
        }
    }
    edition.warnings.append(&mut writer.warnings);
    Ok(inventory)
}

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
    (store::modified(path).and_then(|it| it.elapsed().ok())).unwrap_or_default()
}

fn mark_used(served: &Path) {
    if idle_time(served) > DAY / 24 {
        let _ = fs::File::open(served).and_then(|it| it.set_modified(SystemTime::now()));
    }
}

/// The commits of the branch, the tag and the full ref that `name` may stand for.
pub fn commits_named(manifest: &Manifest, name: &str) -> impl Iterator<Item = Oid> + use<> {
    let [branch, tag] = [RefKind::Branch, RefKind::Tag].map(|kind| manifest.named(kind, name));
    [branch, tag, manifest.spelled_out(name)]
        .into_iter()
        .flatten()
}
