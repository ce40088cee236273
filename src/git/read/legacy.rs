//! Reads snapshots of the legacy layout: `tree-<generation>-<key>/files`, with its file sizes in
//! `seal`.
//!
//! Such a snapshot is served only if its replacement cannot be written, as after an upgrade on a
//! full disk.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use git2::Oid;

use super::layout::Layout;
use crate::git::spec::digest;

pub const PREFIX: &str = "tree-";
const SEAL_HEADER: &[u8] = b"hotpath-git-seal 1\0";

/// The name of a snapshot's folder. The hashed text must stay exactly as that layout had it.
pub fn name(generation: &str, commit: Oid, layout: &Layout, submodules: bool) -> String {
    let Layout {
        root,
        mountpoint,
        label,
    } = layout;
    let layout =
        format!("Layout {{ root: {root:?}, mountpoint: {mountpoint:?}, label: {label:?} }}");
    let key = digest::short_hash(format!("{commit} {layout} {submodules}"));
    format!("{PREFIX}{generation}-{key}")
}

/// The first path whose size differs from what was written, if there is one.
pub fn damage(folder: &Path) -> Option<PathBuf> {
    let seal = fs::read(folder.join("seal")).unwrap_or_default();
    let Some(entries) = seal
        .strip_prefix(SEAL_HEADER)
        .and_then(|body| body.strip_suffix(b"end"))
    else {
        return Some(folder.join("seal"));
    };
    entries.split(|&byte| byte == 0).find_map(|entry| {
        let (size, path) = entry.split_at(entry.iter().position(|&byte| byte == b' ')?);
        let path = folder.join("files").join(OsStr::from_bytes(&path[1..]));
        let found = fs::symlink_metadata(&path).map(|metadata| metadata.len().to_string());
        (!found.is_ok_and(|length| length.as_bytes() == size)).then_some(path)
    })
}
