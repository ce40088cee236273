//! File system queries: timestamps, directory listings and symlink resolution.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::long_path::ShortPath;
use super::own_reads;

/// The kernel's limit on the symlinks followed in one path lookup. See `path_resolution(7)`.
const MAX_SYMLINKS: usize = 40;

/// A time on the clock that the kernel uses for file timestamps, `CLOCK_REALTIME_COARSE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileTime {
    seconds: i64,
    nanos: i64,
}

impl FileTime {
    /// The current time. No file that changes from now on gets an earlier timestamp.
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self {
            seconds: now.tv_sec,
            nanos: now.tv_nsec,
        }
    }

    /// When the file's content or attributes last changed. Unlike the mtime, no user can set it.
    pub fn ctime(meta: &Metadata) -> Self {
        Self {
            seconds: meta.ctime(),
            nanos: meta.ctime_nsec(),
        }
    }

    /// The earliest time that is later than the file's ctime and not in the past. A ctime from then
    /// on proves a further change.
    pub fn after_ctime(meta: &Metadata) -> Self {
        let changed = Self::ctime(meta);
        Self::now().max(Self {
            nanos: changed.nanos + 1,
            ..changed
        })
    }

    pub fn mtime(meta: &Metadata) -> Self {
        Self {
            seconds: meta.mtime(),
            nanos: meta.mtime_nsec(),
        }
    }

    /// When the file was created, if the file system records that.
    pub fn btime(meta: &Metadata) -> Option<Self> {
        let age = meta.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(Self {
            seconds: age.as_secs().try_into().ok()?,
            nanos: age.subsec_nanos().into(),
        })
    }

    /// Whether this timestamp may be from `since` or later. Some file systems round down to whole
    /// seconds.
    pub fn is_since(self, since: Self) -> bool {
        self >= since || (self.nanos == 0 && self.seconds == since.seconds)
    }
}

impl From<(i64, i64)> for FileTime {
    fn from((seconds, nanos): (i64, i64)) -> Self {
        Self { seconds, nanos }
    }
}

impl From<FileTime> for (i64, i64) {
    fn from(time: FileTime) -> Self {
        (time.seconds, time.nanos)
    }
}

/// A hash of a file's inode number, size and ctime. It changes whenever the file does, even if the
/// writer puts the mtime back. Inventories store it, so its formula is part of their format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(NonZeroU32);

impl Stamp {
    /// Matches no file. It marks a change that has not been reported.
    pub const UNREPORTED: Self = Self(NonZeroU32::MIN);

    pub fn of(meta: &Metadata) -> Self {
        let digest = Sha256::new()
            .chain_update(meta.ino().to_le_bytes())
            .chain_update(meta.len().to_le_bytes())
            .chain_update(meta.ctime().to_le_bytes())
            .chain_update(meta.ctime_nsec().to_le_bytes())
            .finalize();
        let hash = u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]);
        Self(Self::UNREPORTED.0.saturating_add(hash.max(1)))
    }

    /// `None` if the file has changed so recently that a further change could get the same ctime.
    pub fn if_settled(meta: &Metadata) -> Option<Self> {
        let (ctime, now) = (FileTime::ctime(meta), FileTime::now());
        let is_recent = ctime.is_since(now) && ctime.seconds <= now.seconds + 1;
        (!is_recent).then(|| Self::of(meta))
    }
}

impl Serialize for Stamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Stamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        NonZeroU32::deserialize(deserializer).map(Self)
    }
}

/// One name in a directory listing.
#[derive(Debug)]
pub struct ListedEntry {
    pub name: Box<OsStr>,
    pub is_dir: bool,
}

/// Like [`fs::symlink_metadata`], for a path of any length.
pub fn lstat(path: &Path) -> io::Result<Metadata> {
    fs::symlink_metadata(&*ShortPath::to(path)?)
}

/// Like [`fs::metadata`] with `follow`, and otherwise like [`lstat`].
pub fn stat(path: &Path, follow: bool) -> io::Result<Metadata> {
    if follow {
        fs::metadata(&*ShortPath::to(path)?)
    } else {
        lstat(path)
    }
}

/// Opens `dir` and passes it to `read`. No beacon of this process reports that access.
fn with_open_dir<T>(
    dir: &Path,
    follow: bool,
    read: impl FnOnce(OwnedFd) -> io::Result<T>,
) -> io::Result<T> {
    let mut flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, !follow);
    let path = ShortPath::to(dir)?;
    own_reads::track(dir, || read(open_keeping_atime(&path, flags)?))
}

/// Updating the atime would cost a disk write for each file, and show our read to an auditor.
pub fn open_keeping_atime(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let open = |flags| rustix::fs::open(path, flags, Mode::empty());
    // Only root and the owner may use `O_NOATIME`.
    Ok(match open(flags | OFlags::NOATIME) {
        Err(Errno::PERM) => open(flags),
        opened => opened,
    }?)
}

/// Waits until every create, delete or rename that is in progress in `dir` has queued its inotify
/// events.
///
/// The kernel queues the events before it unlocks the directory, and reading the directory takes
/// the same lock.
pub fn wait_for_changes_in(dir: &Path) {
    // A directory that cannot be read is gone or has no watch, so there is nothing to wait for.
    let _ = with_open_dir(dir, true, |dir| {
        RawDir::new(&dir, &mut [MaybeUninit::uninit(); 512]).next();
        Ok(())
    });
}

/// Lists `dir`. A symlink to a directory does not count as a directory.
pub fn list(dir: &Path, follow: bool) -> io::Result<Vec<ListedEntry>> {
    with_open_dir(dir, follow, |dir| {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut entries = RawDir::new(&dir, &mut buffer);
        let mut names = Vec::new();
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name == "." || name == ".." {
                continue;
            }
            let kind = match entry.file_type() {
                FileType::Unknown => rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)
                    .map_or(FileType::Unknown, |stat| {
                        FileType::from_raw_mode(stat.st_mode)
                    }),
                known => known,
            };
            names.push(ListedEntry {
                name: name.into(),
                is_dir: kind == FileType::Directory,
            });
        }
        Ok(names)
    })
}

/// If `link` is a symlink, resolves it one component at a time. Calls `on_lookup` with each
/// directory and name on the way, just before that name is looked up.
pub fn trace_link(link: &Path, mut on_lookup: impl FnMut(&Path, &OsStr)) {
    let (Ok(mut rest), Some(parent)) = (fs::read_link(link), link.parent()) else {
        return;
    };
    let Ok(mut dir) = parent.canonicalize() else {
        return;
    };
    let mut links = 0;
    while links < MAX_SYMLINKS {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return };
        let mut after: PathBuf = parts.collect();
        match part {
            Component::RootDir => dir = "/".into(),
            Component::ParentDir => _ = dir.pop(),
            Component::Normal(name) => {
                on_lookup(&dir, name);
                match fs::read_link(dir.join(name)) {
                    Ok(target) => {
                        links += 1;
                        after = target.join(after);
                    }
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => dir.push(name),
                    Err(_) => return,
                }
            }
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
}

/// Whether `error` only means that the path does not lead to a file of the expected type.
pub fn is_not_found(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)
    )
}

#[cfg(test)]
mod tests {
    use std::fs::{File, FileTimes};

    use super::*;

    #[test]
    fn listing_leaves_the_access_time_alone() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("file"), "").unwrap();
        let long_ago = FileTimes::new().set_accessed(UNIX_EPOCH);
        File::open(&dir).unwrap().set_times(long_ago).unwrap();
        assert_eq!(list(dir.path(), false).unwrap().len(), 1);
        assert_eq!(fs::metadata(&dir).unwrap().atime(), 0);
    }
}
