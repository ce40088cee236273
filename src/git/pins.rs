//! Kernel locks on names, shared by every host that mounts the cache.
//!
//! Each name stands for one byte of an empty regular file. NFS and Gluster pass a lock on a byte
//! range to their server, whereas a lock on a folder stays on one host. The file is opened for
//! reading and writing, since a shared lock needs the first and an exclusive lock the second.
//! Taking a lock writes nothing, so it works on a full disk.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_short};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use fs_err::File;
use sha2::{Digest, Sha256};

use crate::sys::fork::PrivateFd;

pub struct Pins(PathBuf);

/// Dropping it releases the lock.
#[derive(Debug)]
pub struct Pin {
    _file: PrivateFd<std::fs::File>,
}

impl From<PrivateFd<std::fs::File>> for Pin {
    fn from(locked: PrivateFd<std::fs::File>) -> Self {
        Self { _file: locked }
    }
}

impl Pins {
    pub fn new(file: PathBuf) -> Self {
        Self(file)
    }

    /// Returns `None` if someone has `name` exclusively.
    pub fn shared(&self, name: &str) -> io::Result<Option<Pin>> {
        self.try_lock(name, libc::F_RDLCK)
    }

    /// Returns `None` if anyone else has `name`, even in this process.
    pub fn exclusive(&self, name: &str) -> io::Result<Option<Pin>> {
        self.try_lock(name, libc::F_WRLCK)
    }

    fn try_lock(&self, name: &str, kind: c_int) -> io::Result<Option<Pin>> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let file = PrivateFd::open(|| Ok(options.open(&self.0)?.into_file()))?;

        let hash = Sha256::digest(name);
        // SAFETY: the struct holds only integers.
        let mut range: libc::flock = unsafe { std::mem::zeroed() };
        range.l_type = c_short::try_from(kind).expect("lock types are small");
        // Some NFS servers take no offset above 31 bits. A collision only delays a removal.
        range.l_start = (i32::from_le_bytes([hash[0], hash[1], hash[2], hash[3] >> 2])).into();
        range.l_len = 1;
        // SAFETY: the descriptor is open, and this command takes a pointer to that struct.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) } == 0 {
            return Ok(Some(file.into()));
        }
        let error = io::Error::last_os_error();
        if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
            return Ok(None);
        }
        let message = format!("failed to lock `{}`: {error}", self.0.display());
        Err(io::Error::new(error.kind(), message))
    }
}
