//! What can go wrong.

use std::io;
use std::path::Path;
use std::time::Duration;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message())]
    Git(#[from] git2::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("timed out: it sent next to nothing for {} seconds (hotpath_git_timeout)", .0.as_secs())]
    Stalled(Duration),
    /// It says nothing about the remote, which may only be slow.
    #[error("a reader could wait no longer, so it is left to the next update")]
    Impatient,
    #[error("the update was cancelled")]
    Cancelled,
    /// We will not do what the config, the server or the repository asks.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(super) fn refused(reason: impl Into<String>) -> Self {
        Self::Refused(reason.into())
    }
}

/// Adds the path to an error from a call that `fs_err` does not wrap.
pub(super) fn at(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("`{}`: {error}", path.display()))
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}
