//! Empties a winrepo checkout that no trusted key vouches for, since `file_roots` serves it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use fs_err as fs;
use git2::Index;

use crate::git::Result;
use crate::sys::owner::Owner;

/// Removes the files that git tracks in `checkout`, ours or stock's. The operator's own files stay.
pub fn withdraw(checkout: &Path) -> Result<()> {
    // A missing index counts as an empty one.
    let index = Index::open(&checkout.join(".git/index"))?;
    let paths: Vec<_> = index.iter().map(|entry| entry.path).collect();
    let remove_all = || {
        let mut paths = paths.iter().map(|path| Path::new(OsStr::from_bytes(path)));
        paths.try_for_each(|path| remove(checkout, path))
    };
    Ok(Owner::of(checkout).run(remove_all)??)
}

/// Removes one file, unless the way to it leaves the checkout or leads through a link.
fn remove(checkout: &Path, path: &Path) -> io::Result<()> {
    let is_plain = |part| matches!(part, Component::Normal(_));
    let is_link = |folder: &Path| folder != Path::new("") && checkout.join(folder).is_symlink();
    if !path.components().all(is_plain) || path.ancestors().skip(1).any(is_link) {
        return Ok(());
    }
    match fs::remove_file(checkout.join(path)) {
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) => {
            Err(error)
        }
        _ => Ok(()),
    }
}
