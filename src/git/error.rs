//! The git provider's error type.
//!
//! Python logs each message after the remote's name, so "its" in a message means "the remote's".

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
    /// The `git` command has failed. This quotes its last lines.
    #[error("{0}")]
    Command(String),
    /// The transfer made no progress for this long.
    #[error(
        "timed out: the remote sent next to nothing for {} seconds (hotpath_git_timeout)",
        .0.as_secs()
    )]
    Stalled(Duration),
    /// A reader ran out of time. This does not count against the remote, which may only be slow.
    #[error("a reader could wait no longer, so the fetch is left to the next update")]
    ReaderTimeout,
    #[error("the update was cancelled")]
    Cancelled,
    /// The config, the server or the repository asks for something that is invalid or unsafe.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(super) fn refused(reason: impl Into<String>) -> Self {
        Self::Refused(reason.into())
    }
}

/// Adds the path to an error from a call that `fs_err` does not wrap.
pub(super) fn with_path(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("`{}`: {error}", path.display()))
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}
