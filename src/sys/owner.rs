//! Lets root write into another user's folder without leaving files that the user cannot use.
//!
//! A packaged master runs as the user `salt`, but `salt-ssh` and Salt's Python API stay root, and
//! they update the master's git cache too.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io, panic, thread};

use rustix::fs::Mode;
use rustix::process::{geteuid, umask};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, set_capabilities, unshare_unsafe};

/// The user to whom new files in a folder must belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The user of this process.
    Current,
    /// This process is root, and the folder is another user's.
    Other { uid: u32, gid: u32 },
}

impl Owner {
    /// The owner of `folder`, or of its nearest ancestor that exists.
    pub fn of(folder: &Path) -> Self {
        if !geteuid().is_root() {
            return Self::Current;
        }
        match folder.ancestors().find_map(|path| fs::metadata(path).ok()) {
            Some(found) if found.uid() != 0 => Self::Other {
                uid: found.uid(),
                gid: found.gid(),
            },
            _ => Self::Current,
        }
    }

    /// Runs `body` so that it, and each thread that it starts, writes files as this owner.
    ///
    /// Another user's identity is taken on in a short-lived thread, so Python's threads never have
    /// it and there is nothing to restore.
    pub fn run<T: Send>(self, body: impl FnOnce() -> T + Send) -> io::Result<T> {
        let Self::Other { uid, gid } = self else {
            return Ok(body());
        };
        thread::scope(|scope| {
            let as_owner = || switch_thread_to(uid, gid).map(|()| body());
            let thread = thread::Builder::new().spawn_scoped(scope, as_owner)?;
            thread.join().unwrap_or_else(|it| panic::resume_unwind(it))
        })
    }
}

fn switch_thread_to(uid: u32, gid: u32) -> io::Result<()> {
    // SAFETY: both take a plain number and change only the calling thread.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
    // The switch drops root's rights over files. Reading is restored, for root's SSH keys and local
    // repositories. Writing is not, or a link planted by the owner could redirect root's writes.
    let mut sets = capabilities(None)?;
    sets.effective |= sets.permitted & CapabilitySet::DAC_READ_SEARCH;
    set_capabilities(None, sets)?;
    // SAFETY: `FS` gives this thread its own umask and working folder, and touches no descriptor.
    // Containers may forbid the call, and then root's umask applies.
    if unsafe { unshare_unsafe(UnshareFlags::FS) }.is_ok() {
        umask(Mode::WGRP | Mode::WOTH);
    }
    Ok(())
}
