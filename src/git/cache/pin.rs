//! Pins: kernel locks that keep a snapshot from being removed while a reader uses it.
//!
//! A pin is an open file description lock (see fcntl(2)) on one byte of an empty file. A hash of
//! the snapshot's name chooses the byte. NFS and Gluster share byte-range locks between hosts,
//! whereas a lock on a folder stays on one host. Taking a pin writes nothing, so it works on a full
//! disk.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_short};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::sys::fork::PrivateFd;

/// The file whose bytes are locked. It is created when it is first needed.
pub struct PinFile(PathBuf);

/// A held lock. Dropping it releases the lock.
#[derive(Debug)]
pub struct Pin {
    _file: PrivateFd<File>,
}

impl Pin {
    /// Pins a snapshot of the legacy layout, in that layout's way: with flock(2) on its folder.
    pub fn legacy(folder: &Path) -> Option<Self> {
        let file = PrivateFd::open(|| File::open(folder)).ok()?;
        file.try_lock_shared().ok()?;
        Some(Self { _file: file })
    }
}

/// Removes a snapshot of the legacy layout, unless a reader holds a [`Pin::legacy`] on it.
pub fn remove_unless_pinned(folder: &Path) {
    if let Ok(lock) = PrivateFd::open(|| File::open(folder))
        && !matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
    {
        let _ = fs::remove_dir_all(folder);
    }
}

impl PinFile {
    pub fn new(file: PathBuf) -> Self {
        Self(file)
    }

    /// Takes a shared lock on `name`. Returns `None` if someone holds it exclusively.
    pub fn shared(&self, name: &str) -> io::Result<Option<Pin>> {
        self.try_lock(name, libc::F_RDLCK)
    }

    /// Takes an exclusive lock on `name`. Returns `None` if anyone holds it, even in this process.
    pub fn exclusive(&self, name: &str) -> io::Result<Option<Pin>> {
        self.try_lock(name, libc::F_WRLCK)
    }

    fn try_lock(&self, name: &str, kind: c_int) -> io::Result<Option<Pin>> {
        // A shared lock needs read access, and an exclusive lock needs write access.
        let mut options = fs_err::File::options();
        options.read(true).write(true).create(true).truncate(false);
        let file = PrivateFd::open(|| Ok(options.open(&self.0)?.into_file()))?;

        let hash = Sha256::digest(name);
        // SAFETY: the struct holds only integers.
        let mut range: libc::flock = unsafe { std::mem::zeroed() };
        range.l_type = c_short::try_from(kind).expect("lock types are small");
        // Some NFS servers accept no offset above 31 bits. A hash collision only delays a removal.
        range.l_start = i32::from_le_bytes([hash[0], hash[1], hash[2], hash[3] >> 2]).into();
        range.l_len = 1;
        // SAFETY: the descriptor is open, and this command takes a pointer to that struct.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) } == 0 {
            return Ok(Some(Pin { _file: file }));
        }
        let error = io::Error::last_os_error();
        if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
            return Ok(None);
        }
        let message = format!("failed to lock `{}`: {error}", self.0.display());
        Err(io::Error::new(error.kind(), message))
    }
}
