//! Lets root write into another user's folder as that user, with setfsuid(2).
//!
//! A packaged master runs as the user `salt`, but `salt-ssh` and Salt's Python API run as root and
//! update the master's git cache too. Files that they created as root would be unusable for the
//! master.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io, panic, thread};

use rustix::fs::Mode;
use rustix::process::{getegid, geteuid, umask};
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
            Some(metadata) if metadata.uid() != 0 => Self::Other {
                uid: metadata.uid(),
                gid: metadata.gid(),
            },
            _ => Self::Current,
        }
    }

    /// Runs `body` so that it, and each thread that it starts, creates files as this owner.
    ///
    /// For another user, `body` runs in a short-lived thread with that user's filesystem ids. So
    /// Python's threads never change identity, and nothing needs to be restored.
    pub fn run<T: Send>(self, body: impl FnOnce() -> T + Send) -> io::Result<T> {
        let Self::Other { uid, gid } = self else {
            return Ok(body());
        };
        thread::scope(|scope| {
            let as_owner = || switch_thread_to(uid, gid).map(|()| body());
            let thread = thread::Builder::new().spawn_scoped(scope, as_owner)?;
            thread
                .join()
                .unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }
}

/// Runs `body` with the process's own identity, even in a thread that [`Owner::run`] has switched.
pub fn as_process_user<T>(body: impl FnOnce() -> T) -> io::Result<T> {
    // SAFETY: both take a plain number and change only the calling thread. They return the old ids.
    let (uid, gid) = unsafe {
        (
            libc::setfsuid(geteuid().as_raw()).cast_unsigned(),
            libc::setfsgid(getegid().as_raw()).cast_unsigned(),
        )
    };
    let result = body();
    if geteuid().is_root() && !matches!(uid, 0 | u32::MAX) {
        switch_thread_to(uid, gid)?;
    }
    Ok(result)
}

fn switch_thread_to(uid: u32, gid: u32) -> io::Result<()> {
    // SAFETY: both take a plain number and change only the calling thread.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
    }
    // Changing the filesystem uid drops root's file capabilities. Restore the one for reading,
    // which root's SSH keys and local repositories need. Do not restore writing: a symlink planted
    // by the folder's owner could then redirect root's writes.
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
