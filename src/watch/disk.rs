//! What the file system says now, and when it says that things happened.

use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::long_path::ShortPath;
use super::own_reads;

/// The kernel's own limit on the symlinks in one lookup.
const MOST_LINKS: usize = 40;

/// A time on the clock that stamps files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    seconds: i64,
    nanos: i64,
}

impl Moment {
    /// No file that changes from now on gets an earlier stamp.
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self {
            seconds: now.tv_sec,
            nanos: now.tv_nsec,
        }
    }

    /// When anything about the file last changed. Unlike the others, no user can set it.
    pub fn changed(meta: &Metadata) -> Self {
        Self {
            seconds: meta.ctime(),
            nanos: meta.ctime_nsec(),
        }
    }

    /// The earliest stamp that a further change to the file can be told by.
    pub fn after(meta: &Metadata) -> Self {
        let changed = Self::changed(meta);
        Self::now().max(Self {
            nanos: changed.nanos + 1,
            ..changed
        })
    }

    pub fn written(meta: &Metadata) -> Self {
        Self {
            seconds: meta.mtime(),
            nanos: meta.mtime_nsec(),
        }
    }

    /// When the file was made, where the file system knows.
    pub fn born(meta: &Metadata) -> Option<Self> {
        let age = meta.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(Self {
            seconds: age.as_secs().try_into().ok()?,
            nanos: age.subsec_nanos().into(),
        })
    }

    /// Whether this stamp may be from `since` or later. Some file systems keep whole seconds.
    pub fn is_since(self, since: Self) -> bool {
        self >= since || (self.nanos == 0 && self.seconds == since.seconds)
    }
}

#[derive(Debug)]
pub struct Name {
    pub name: Box<OsStr>,
    pub is_dir: bool,
}

/// Like [`fs::symlink_metadata`], for a path of any length.
pub fn lstat(path: &Path) -> io::Result<Metadata> {
    fs::symlink_metadata(&*ShortPath::to(path)?)
}

/// Opens `dir` for `read`, which no beacon of this process will report.
fn reading<T>(
    dir: &Path,
    follow: bool,
    read: impl FnOnce(OwnedFd) -> io::Result<T>,
) -> io::Result<T> {
    let mut flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, !follow);
    let path = ShortPath::to(dir)?;
    own_reads::listing(dir, || {
        let open = |flags| rustix::fs::open(&*path, flags, Mode::empty());
        // A new access time would be a write for each directory. Only root or the owner may decline.
        read(match open(flags | OFlags::NOATIME) {
            Err(Errno::PERM) => open(flags),
            opened => opened,
        }?)
    })
}

/// Returns once each change to the names in `dir` that is under way has queued its events.
///
/// The kernel queues them before it unlocks the directory, and reading it takes that lock.
pub fn await_changes_in(dir: &Path) {
    // A directory that cannot be read is gone, or has no watch.
    let _ = reading(dir, true, |dir| {
        RawDir::new(&dir, &mut [MaybeUninit::uninit(); 512]).next();
        Ok(())
    });
}

/// The names in `dir`. A symlink is never a directory here.
pub fn list(dir: &Path, follow: bool) -> io::Result<Vec<Name>> {
    reading(dir, follow, |dir| {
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
            names.push(Name {
                name: name.into(),
                is_dir: kind == FileType::Directory,
            });
        }
        Ok(names)
    })
}

/// If `link` is a symlink, calls `passing` with each directory and name that it leads through,
/// just before that name is looked up.
pub fn trace_link(link: &Path, mut passing: impl FnMut(&Path, &OsStr)) {
    let (Ok(mut rest), Some(parent)) = (fs::read_link(link), link.parent()) else {
        return;
    };
    let Ok(mut dir) = parent.canonicalize() else {
        return;
    };
    let mut links = 0;
    while links < MOST_LINKS {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return };
        let mut after: PathBuf = parts.collect();
        match part {
            Component::RootDir => dir = "/".into(),
            Component::ParentDir => _ = dir.pop(),
            Component::Normal(name) => {
                passing(&dir, name);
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

/// Whether `error` only says that nothing of the right kind is at the path.
pub fn is_absence(error: &io::Error) -> bool {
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
