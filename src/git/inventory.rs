//! The list of all that a snapshot holds, by which damage shows without reading a file.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_err as fs;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat};

use super::{digest, error, store};

pub const FILE: &str = "inventory";
const MARK: &[u8] = b"hotpath-git-inventory 1\0";

/// Records of the form `<source> <stamp> <path>`, each ended by a NUL.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inventory(Vec<u8>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// What it was made from.
    pub source: &'a [u8],
    stamp: &'a [u8],
    /// Within the snapshot's folder.
    pub path: &'a Path,
}

impl Inventory {
    /// Returns `None` if the snapshot in `folder` is unfinished, or its inventory is damaged.
    pub fn read(folder: &Path) -> Option<Self> {
        Self::decode(&fs::read(folder.join(FILE)).ok()?)
    }

    /// This completes the snapshot.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        store::replace(&folder.join(FILE), &self.encode())
    }

    /// Records what is at `path` in `folder` now.
    pub fn add(&mut self, folder: &Path, path: &Path, source: &str) -> io::Result<()> {
        let full_path = folder.join(path);
        let found =
            rustix::fs::lstat(&full_path).map_err(|it| error::at(&full_path, &it.into()))?;
        let (source, stamp) = (source.as_bytes(), stamp(&found));
        self.push(Record {
            source,
            stamp: stamp.as_bytes(),
            path,
        });
        Ok(())
    }

    pub fn push(&mut self, record: Record) {
        let path = record.path.as_os_str().as_bytes();
        for part in [record.source, b" ", record.stamp, b" ", path, b"\0"] {
            self.0.extend(part);
        }
    }

    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.0.split(|&byte| byte == 0).filter_map(|record| {
            let mut fields = record.splitn(3, |&byte| byte == b' ');
            Some(Record {
                source: fields.next()?,
                stamp: fields.next()?,
                path: Path::new(OsStr::from_bytes(fields.next()?)),
            })
        })
    }

    fn encode(&self) -> Vec<u8> {
        [MARK, &self.0, digest::key(&self.0).as_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let body = bytes.strip_prefix(MARK)?;
        let end = body.iter().rposition(|&it| it == 0).map_or(0, |at| at + 1);
        let (records, sum) = body.split_at(end);
        (digest::key(records).as_bytes() == sum).then(|| Self(records.to_vec()))
    }
}

/// A snapshot's folder, held open. Each compile looks at every file in it twice, and a short path
/// from here costs the kernel much less than the full one.
pub struct Checker(Option<OwnedFd>);

impl Checker {
    pub fn new(folder: &Path) -> Self {
        Self(rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok())
    }

    pub fn is_intact(&self, record: &Record) -> bool {
        self.0.as_ref().is_some_and(|folder| {
            let found = rustix::fs::statat(folder, record.path, AtFlags::SYMLINK_NOFOLLOW);
            found.is_ok_and(|it| stamp(&it).as_bytes() == record.stamp)
        })
    }
}

/// The type, the owner's rights to read and run, and for all but folders the size and the time.
///
/// The time is in whole seconds, which every filesystem and backup keeps.
fn stamp(found: &Stat) -> String {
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
        fn it_comes_back_whole_or_not_at_all(
            names in prop::collection::btree_set("[a-c \né]{1,4}", 0..4),
            place: prop::sample::Index,
        ) {
            let (folder, mut inventory) = (tempfile::tempdir().unwrap(), Inventory::default());
            for name in &names {
                fs::write(folder.path().join(name), name).unwrap();
                inventory.add(folder.path(), Path::new(name), "source").unwrap();
            }
            let mut bytes = inventory.encode();
            let decoded = Inventory::decode(&bytes).unwrap();
            prop_assert!(decoded.records().map(|it| it.path).eq(names.iter().map(Path::new)));
            let checker = Checker::new(folder.path());
            prop_assert!(decoded.records().all(|it| checker.is_intact(&it)));

            let place = place.index(bytes.len());
            prop_assert_eq!(Inventory::decode(&bytes[..place]), None);
            bytes[place] ^= 1;
            prop_assert_eq!(Inventory::decode(&bytes), None);
        }
    }
}
