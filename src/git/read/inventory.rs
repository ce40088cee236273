//! A snapshot's inventory: the `lstat` data of each path, as in git's index.
//!
//! Comparing that with the disk detects damage without reading any file.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_err as fs;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};

use crate::git::error::with_path;
use crate::git::fs::write_atomically;
use crate::git::spec::digest;

pub const FILE: &str = "inventory";
const HEADER: &[u8] = b"hotpath-git-inventory 1\0";

/// Entries of the form `<key> <stat> <path>`, each ended by a NUL.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inventory(Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// The checkout's key for this entry. Two files with the same key have the same content.
    pub key: &'a [u8],
    stat: &'a [u8],
    /// Relative to the snapshot's folder.
    pub path: &'a Path,
}

impl Inventory {
    /// Returns `None` if the snapshot in `folder` is unfinished, or its inventory is damaged.
    pub fn read(folder: &Path) -> Option<Self> {
        Self::decode(&fs::read(folder.join(FILE)).ok()?)
    }

    /// Writes the inventory, which marks the snapshot as complete.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        write_atomically(&folder.join(FILE), &self.encode())
    }

    /// Adds an entry for `path` in `folder`, as it is on disk now.
    pub fn add(&mut self, folder: &Path, path: &Path, key: &str) -> io::Result<()> {
        let full_path = folder.join(path);
        let found =
            rustix::fs::lstat(&full_path).map_err(|errno| with_path(&full_path, &errno.into()))?;
        let (key, stat) = (key.as_bytes(), format_stat(&found));
        self.push(Entry {
            key,
            stat: stat.as_bytes(),
            path,
        });
        Ok(())
    }

    pub fn push(&mut self, entry: Entry) {
        let path = entry.path.as_os_str().as_bytes();
        for part in [entry.key, b" ", entry.stat, b" ", path, b"\0"] {
            self.0.extend(part);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.0.split(|&byte| byte == 0).filter_map(|entry| {
            let mut fields = entry.splitn(3, |&byte| byte == b' ');
            Some(Entry {
                key: fields.next()?,
                stat: fields.next()?,
                path: Path::new(OsStr::from_bytes(fields.next()?)),
            })
        })
    }

    fn encode(&self) -> Vec<u8> {
        [HEADER, &self.0, digest::short_hash(&self.0).as_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let body = bytes.strip_prefix(HEADER)?;
        let end = body
            .iter()
            .rposition(|&byte| byte == 0)
            .map_or(0, |at| at + 1);
        let (entries, sum) = body.split_at(end);
        (digest::short_hash(entries).as_bytes() == sum).then(|| Self(entries.to_vec()))
    }
}

/// Compares entries with the disk. It holds the snapshot's folder open, because each compile checks
/// every file twice, and the kernel resolves a short relative path much faster than the full one.
pub struct Checker(Option<OwnedFd>);

impl Checker {
    pub fn new(folder: &Path) -> Self {
        Self(rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok())
    }

    pub fn is_intact(&self, entry: &Entry) -> bool {
        self.0.as_ref().is_some_and(|folder| {
            let found = rustix::fs::statat(folder, entry.path, AtFlags::SYMLINK_NOFOLLOW);
            found.is_ok_and(|found| format_stat(&found).as_bytes() == entry.stat)
        })
    }
}

/// The file type, the owner's read and execute bits and, except for a folder, the size and the
/// modification time.
///
/// The time is in whole seconds, which every filesystem and backup preserves.
fn format_stat(found: &Stat) -> String {
    let mode = found.st_mode & 0o170_500;
    if FileType::from_raw_mode(mode) == FileType::Directory {
        format!("{mode:o}")
    } else {
        format!("{mode:o},{},{}", found.st_size, found.st_mtime)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn it_round_trips_and_any_damage_is_detected(
            names in prop::collection::btree_set("[a-c \né]{1,4}", 0..4),
            offset: prop::sample::Index,
        ) {
            let (folder, mut inventory) = (tempfile::tempdir().unwrap(), Inventory::default());
            for name in &names {
                fs::write(folder.path().join(name), name).unwrap();
                inventory.add(folder.path(), Path::new(name), "key").unwrap();
            }
            let mut bytes = inventory.encode();
            let decoded = Inventory::decode(&bytes).unwrap();
            prop_assert!(decoded.entries().map(|entry| entry.path).eq(names.iter().map(Path::new)));
            let checker = Checker::new(folder.path());
            prop_assert!(decoded.entries().all(|entry| checker.is_intact(&entry)));

            let offset = offset.index(bytes.len());
            prop_assert_eq!(Inventory::decode(&bytes[..offset]), None);
            bytes[offset] ^= 1;
            prop_assert_eq!(Inventory::decode(&bytes), None);
        }
    }
}
