//! A lock while we have it.

use std::io;
use std::path::{Path, PathBuf};

use super::file::LockFile;
use super::holder::Holder;
use super::leftovers::Tidied;
use super::record::{Kind, Record};
use crate::sys::fork::ProcessLocal;

/// Possession of a lock, until this is dropped or the process ends.
///
/// In a forked child it holds nothing and releases nothing.
#[derive(Debug)]
pub struct Hold {
    file: ProcessLocal<Option<LockFile>>,
    path: PathBuf,
    machine: String,
    predecessor: Option<Holder>,
    pub(super) tidied: Tidied,
    pub(super) resumed: bool,
}

impl Hold {
    pub(super) fn new(file: LockFile, machine: &str, predecessor: Option<Holder>) -> Self {
        Self {
            path: file.path().to_owned(),
            file: ProcessLocal::new(Some(file)),
            machine: machine.to_owned(),
            predecessor,
            tidied: Tidied::default(),
            resumed: false,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The dead holder from whom the lock was taken over. Its work may be half done.
    pub fn predecessor(&self) -> Option<&Holder> {
        self.predecessor.as_ref()
    }

    /// Git's own lock files that were removed from the repository.
    pub fn removed(&self) -> &[PathBuf] {
        &self.tidied.removed
    }

    /// Git's own lock files that are still in the way, each with the pid of a git that may own it.
    pub fn kept(&self) -> &[(PathBuf, i32)] {
        &self.tidied.kept
    }

    /// Whether this ended a recovery that an earlier holder had to put off. The work of the one
    /// who died may still be half done.
    pub fn resumed(&self) -> bool {
        self.resumed
    }

    /// False in a forked child, and once an operator has cleared the lock.
    pub fn is_held(&self) -> bool {
        self.file()
            .is_some_and(|file| file.is_current().unwrap_or(false))
    }

    /// Leaves the lock standing until someone removes its file.
    pub fn make_manual(mut self) -> io::Result<()> {
        if let Some(file) = self.file() {
            file.write(&Record {
                kind: Kind::Manual,
                ..Record::held(std::process::id(), &self.machine)
            })?;
            file.sync()?;
        }
        self.take_file();
        Ok(())
    }

    /// Lets go as a dying holder would, so that the next one knows that the work was cut short.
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

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(file) = self.take_file() {
            // A file that cannot be removed is free all the same: it loses its kernel lock.
            drop(file.remove());
        }
    }
}
