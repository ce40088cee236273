//! The snapshots of the first layout: `tree-<edition>-<key>/files`, with a list of sizes in `seal`.
//!
//! One is served only if its successor cannot be written, as after an upgrade on a full disk.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use git2::Oid;

use super::digest;
use super::snapshot::Layout;
use crate::sys::fork::PrivateFd;

pub const PREFIX: &str = "tree-";
const SEAL_MARK: &[u8] = b"hotpath-git-seal 1\0";

pub fn name(edition: &str, commit: Oid, layout: &Layout, submodules: bool) -> String {
    let Layout {
        root,
        mountpoint,
        label,
    } = layout;
    let layout =
        format!("Layout {{ root: {root:?}, mountpoint: {mountpoint:?}, label: {label:?} }}");
    let key = digest::key(format!("{commit} {layout} {submodules}"));
    format!("{PREFIX}{edition}-{key}")
}

/// The first path that is not as it was written, if there is one.
pub fn damage(folder: &Path) -> Option<PathBuf> {
    let seal = fs::read(folder.join("seal")).unwrap_or_default();
    let Some(records) = (seal.strip_prefix(SEAL_MARK)).and_then(|it| it.strip_suffix(b"end"))
    else {
        return Some(folder.join("seal"));
    };
    records.split(|&byte| byte == 0).find_map(|record| {
        let (size, path) = record.split_at(record.iter().position(|&byte| byte == b' ')?);
        let path = folder.join("files").join(OsStr::from_bytes(&path[1..]));
        let found = fs::symlink_metadata(&path).map(|it| it.len().to_string());
        (!found.is_ok_and(|it| it.as_bytes() == size)).then_some(path)
    })
}

/// That release pins a snapshot with a shared lock on its folder, and so do we for these.
pub fn pin(folder: &Path) -> Option<PrivateFd<File>> {
    let pin = PrivateFd::open(|| File::open(folder)).ok()?;
    pin.try_lock_shared().ok().map(|()| pin)
}

pub fn remove_unless_pinned(folder: &Path) {
    if let Ok(lock) = PrivateFd::open(|| File::open(folder))
        && !matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
    {
        let _ = fs::remove_dir_all(folder);
    }
}
