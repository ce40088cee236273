//! The RAII guard of an acquired lock.

use std::io;
use std::path::{Path, PathBuf};

use super::content::{Kind, LockContent};
use super::file::LockFile;
use super::holder::Holder;
use super::recovery::Cleanup;
use crate::sys::fork::ProcessLocal;

/// Holds a lock until the guard is dropped or the process ends.
///
/// A forked child's copy of the guard does not hold the lock, and dropping that copy does nothing.
#[derive(Debug)]
pub struct LockGuard {
    file: ProcessLocal<Option<LockFile>>,
    path: PathBuf,
    machine: String,
    predecessor: Option<Holder>,
    pub(super) cleanup: Cleanup,
    pub(super) finished_deferred_recovery: bool,
}

impl LockGuard {
    pub(super) fn new(file: LockFile, machine: &str, predecessor: Option<Holder>) -> Self {
        Self {
            path: file.path().to_owned(),
            file: ProcessLocal::new(Some(file)),
            machine: machine.to_owned(),
            predecessor,
            cleanup: Cleanup::default(),
            finished_deferred_recovery: false,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The dead holder from which the lock was taken over. Its operation may be half done.
    pub fn predecessor(&self) -> Option<&Holder> {
        self.predecessor.as_ref()
    }

    /// Git's stale lock files that were removed during the acquisition.
    pub fn removed_git_locks(&self) -> &[PathBuf] {
        &self.cleanup.removed
    }

    /// Git's lock files that still block this operation, each with the pid of a git that may own
    /// it.
    pub fn kept_git_locks(&self) -> &[(PathBuf, i32)] {
        &self.cleanup.kept
    }

    /// Whether this acquisition completed a recovery that an earlier holder had to defer. The dead
    /// holder's operation may still be half done.
    pub fn finished_deferred_recovery(&self) -> bool {
        self.finished_deferred_recovery
    }

    /// False in a forked child, and once an operator has cleared the lock.
    pub fn is_held(&self) -> bool {
        self.file()
            .is_some_and(|file| file.is_current().unwrap_or(false))
    }

    /// Turns the lock into a manual lock, which stays in force until someone removes the file.
    pub fn make_manual(mut self) -> io::Result<()> {
        if let Some(file) = self.file() {
            file.write(&LockContent {
                kind: Kind::Manual,
                ..LockContent::held(std::process::id(), &self.machine)
            })?;
            file.sync()?;
        }
        self.take_file();
        Ok(())
    }

    /// Releases the kernel lock but leaves the file, as a crash would, so that the next holder
    /// recovers from the interrupted operation.
    pub fn abandon(mut self) {
        self.take_file();
    }

    fn file(&self) -> Option<&LockFile> {
        self.file.get()?.as_ref()
    }

    fn take_file(&mut self) -> Option<LockFile> {
        self.file.get_mut()?.take()
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        if let Some(file) = self.take_file() {
            // If the file cannot be removed, the lock is still free, because its kernel lock ends.
            drop(file.remove());
        }
    }
}
