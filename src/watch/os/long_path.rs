//! Access to paths that are longer than `PATH_MAX`.
//!
//! The leading directories are opened piece by piece with `O_PATH`, and the rest of the path is
//! addressed through `/proc/self/fd/`.

use std::borrow::Cow;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, openat};

/// The kernel accepts a path of this length even with a slash and one more name appended.
const MAX_SHORT_BYTES: usize = libc::PATH_MAX as usize - 257;
/// Each node of the tree stores its whole path, so without these limits a runaway `mkdir a; cd a`
/// would take memory quadratic in its depth. No event could carry a longer path either.
const MAX_BYTES: usize = 128 * 1024;
const MAX_DEPTH: usize = 1024;

/// A short alias of a long path. It is valid until it is dropped.
#[derive(Debug)]
pub struct ShortPath<'a> {
    path: Cow<'a, Path>,
    _start: Option<OwnedFd>,
}

impl<'a> ShortPath<'a> {
    /// Beyond the limits, or without `/proc`, the result is `path` itself, which the kernel will
    /// refuse.
    pub fn to(path: &'a Path) -> io::Result<Self> {
        let unchanged = Self {
            path: path.into(),
            _start: None,
        };
        let length = path.as_os_str().len();
        if length <= MAX_SHORT_BYTES || length > MAX_BYTES || path.iter().count() > MAX_DEPTH {
            return Ok(unchanged);
        }
        let (mut start, mut rest) = (None::<OwnedFd>, PathBuf::new());
        for name in path {
            if rest.as_os_str().len() > MAX_SHORT_BYTES / 2 {
                let from = start.as_ref().map_or(CWD, AsFd::as_fd);
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                start = Some(openat(from, &rest, flags, Mode::empty())?);
                rest.clear();
            }
            rest.push(name);
        }
        let link = start
            .as_ref()
            .map(|dir| format!("/proc/self/fd/{}", dir.as_raw_fd()));
        Ok(match link.map(PathBuf::from).filter(|link| link.exists()) {
            Some(link) => Self {
                path: link.join(rest).into(),
                _start: start,
            },
            None => unchanged,
        })
    }
}

impl Deref for ShortPath<'_> {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}
