//! An open lock file, and the kernel lock on it.
//!
//! The kernel lock is an open file description lock (`F_OFD_SETLK` in fcntl(2)). Unlike a classic
//! POSIX lock, it excludes other threads too, and survives when the process closes another
//! descriptor for the same file. Unlike `flock`, it can be tested without being taken.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_short};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use super::content::LockContent;
use crate::sys::fork::PrivateFd;
use crate::sys::owner::Owner;

/// The `statfs` types of filesystems that one machine mounts at a time.
const LOCAL_FILESYSTEMS: [u32; 11] = [
    0x0000_3434, // nilfs
    0x0000_ef53, // ext2, ext3, ext4
    0x0102_1994, // tmpfs
    0x2fc1_2fc1, // zfs
    0x3153_464a, // jfs
    0x5846_5342, // xfs
    0x794c_7630, // overlayfs
    0x8584_58f6, // ramfs
    0x9123_683e, // btrfs
    0xca45_1a4e, // bcachefs
    0xf2f5_2010, // f2fs
];

#[derive(Debug)]
pub struct LockFile {
    file: PrivateFd<File>,
    path: PathBuf,
    writable: bool,
}

impl LockFile {
    /// Opens the file at `path`, if there is one.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        // We may write to the file, so do not follow a symlink, and do not block on a FIFO.
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let opened =
            Self::open_as(path, path, flags | OFlags::RDWR).or_else(|error| match error.kind() {
                ErrorKind::PermissionDenied => Self::open_as(path, path, flags),
                _ => Err(error),
            });
        none_on(ErrorKind::NotFound, opened)
    }

    /// Creates the file with its content and its kernel lock. Returns `None` if the file exists.
    pub fn create(path: &Path, content: &LockContent) -> io::Result<Option<Self>> {
        // Create it as the folder's owner: if a command run by root dies with the lock, an
        // unprivileged master must be able to take the file over.
        Owner::of(path.parent().unwrap_or(path)).run(|| {
            match Self::create_atomically(path, content) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    Self::create_then_fill(path, content)
                }
                created => Ok(created.ok()),
            }
        })?
    }

    /// Locks and fills an unnamed `O_TMPFILE`, and then links it, so that no crash leaves a blank
    /// file.
    fn create_atomically(path: &Path, content: &LockContent) -> io::Result<Self> {
        let folder = path.parent().unwrap_or(path);
        let this = Self::open_as(path, folder, OFlags::TMPFILE | OFlags::RDWR)?;
        this.try_lock()?;
        this.write(content)?;
        let unnamed = format!("/proc/self/fd/{}", this.file.as_raw_fd());
        rustix::fs::linkat(CWD, unnamed, CWD, path, AtFlags::SYMLINK_FOLLOW)?;
        Ok(this)
    }

    /// The fallback for filesystems without `O_TMPFILE`, such as NFS.
    pub(super) fn create_then_fill(path: &Path, content: &LockContent) -> io::Result<Option<Self>> {
        let created = Self::open_as(path, path, OFlags::CREATE | OFlags::EXCL | OFlags::RDWR);
        let Some(this) = none_on(ErrorKind::AlreadyExists, created)? else {
            return Ok(None);
        };
        let fill = || {
            // If this process stalled after creating the file, another may have taken it over.
            if !(this.try_lock()? && this.is_current()?) {
                return Ok(false);
            }
            this.write(content)?;
            this.sync().map(|()| true)
        };
        let filled = fill().inspect_err(|_| drop(this.remove()))?;
        Ok(filled.then_some(this))
    }

    fn open_as(path: &Path, target: &Path, flags: OFlags) -> io::Result<Self> {
        let mode = Mode::from_raw_mode(0o644);
        let open = || Ok(rustix::fs::open(target, flags | OFlags::CLOEXEC, mode)?.into());
        Ok(Self {
            file: PrivateFd::open(open)?,
            path: path.to_owned(),
            writable: flags.contains(OFlags::RDWR),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> io::Result<LockContent> {
        let mut buffer = [0; 512];
        let length = self.file.read_at(&mut buffer, 0)?;
        Ok(LockContent::parse(&buffer[..length]))
    }

    /// Overwrites and then truncates, so that a reader never sees an empty file.
    pub fn write(&self, content: &LockContent) -> io::Result<()> {
        let content = content.to_string();
        self.file.write_all_at(content.as_bytes(), 0)?;
        self.file.set_len(content.len() as u64)
    }

    /// Makes the content visible to other machines, and safe from a power cut.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn age(&self) -> io::Result<Duration> {
        let written = self.file.metadata()?.modified()?;
        Ok(written.elapsed().unwrap_or_default())
    }

    /// False if the file is not writable by this user, or is hard-linked to another name.
    pub fn can_be_rewritten(&self) -> io::Result<bool> {
        Ok(self.writable && self.file.metadata()?.nlink() <= 1)
    }

    /// Whether the lock's path still refers to this open file.
    pub fn is_current(&self) -> io::Result<bool> {
        let Some(named) = none_on(ErrorKind::NotFound, fs::symlink_metadata(&self.path))? else {
            return Ok(false);
        };
        let open = self.file.metadata()?;
        Ok((named.dev(), named.ino()) == (open.dev(), open.ino()))
    }

    /// Removes this file, but never one that has taken its place.
    pub fn remove(&self) -> io::Result<()> {
        if self.is_current()? {
            none_on(ErrorKind::NotFound, fs::remove_file(&self.path))?;
        }
        Ok(())
    }

    /// Removes a dead holder's file that we cannot open for writing, and so cannot take the kernel
    /// lock on. `flock` needs no write access, and ensures that only one contender removes the
    /// file.
    pub fn remove_unwritable(&self) -> io::Result<()> {
        match self.file.try_lock() {
            Ok(()) => self.remove(),
            Err(fs::TryLockError::WouldBlock) => Ok(()),
            Err(fs::TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn is_on_local_filesystem(&self) -> io::Result<bool> {
        let kind = u32::try_from(rustix::fs::fstatfs(&*self.file)?.f_type);
        Ok(kind.is_ok_and(|kind| LOCAL_FILESYSTEMS.contains(&kind)))
    }

    pub fn try_lock(&self) -> io::Result<bool> {
        match self.fcntl_lock(libc::F_OFD_SETLK, libc::F_WRLCK) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            result => result.map(|_| true),
        }
    }

    pub fn is_locked_by_another(&self) -> io::Result<bool> {
        Ok(self.fcntl_lock(libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK)
    }

    /// Runs an fcntl(2) lock command on the whole file, and returns the lock type that the kernel
    /// reports.
    fn fcntl_lock(&self, command: c_int, kind: c_int) -> io::Result<c_int> {
        // SAFETY: the struct holds only integers. Zeroes in it mean "from the start to the end".
        let mut range: libc::flock = unsafe { std::mem::zeroed() };
        range.l_type = c_short::try_from(kind).expect("lock types are small");
        // SAFETY: the descriptor is open, and lock commands take a pointer to this struct.
        if unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut range) } == 0 {
            return Ok(range.l_type.into());
        }
        let error = io::Error::last_os_error();
        Err(match error.raw_os_error() {
            Some(libc::ENOLCK | libc::EINVAL | libc::ENOSYS | libc::EOPNOTSUPP) => {
                io::Error::new(ErrorKind::Unsupported, error)
            }
            _ => error,
        })
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // Unlock explicitly. Closing would leave the lock held while a newly forked child still has
        // its copy of the descriptor open.
        drop(self.fcntl_lock(libc::F_OFD_SETLK, libc::F_UNLCK));
    }
}

/// Turns one expected kind of error into `None`.
fn none_on<T>(expected: ErrorKind, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == expected => Ok(None),
        result => result.map(Some),
    }
}
