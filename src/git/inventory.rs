//! The list of all that a snapshot holds, by which damage shows without reading a file.

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fs_err as fs;

use super::{digest, store};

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
        let stamp = stamp(&fs::symlink_metadata(folder.join(path))?);
        write!(self.0, "{source} {stamp} ")?;
        self.0.extend(path.as_os_str().as_bytes());
        self.0.write_all(b"\0")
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

impl Record<'_> {
    pub fn is_intact(&self, folder: &Path) -> bool {
        let found = std::fs::symlink_metadata(folder.join(self.path));
        found.is_ok_and(|it| stamp(&it).as_bytes() == self.stamp)
    }
}

/// The type, the owner's rights to read and run, and for all but folders the size and the time.
///
/// The time is in whole seconds, which every filesystem and backup keeps.
fn stamp(metadata: &Metadata) -> String {
    let mode = metadata.mode() & 0o170_500;
    if metadata.is_dir() {
        format!("{mode:o}")
    } else {
        format!("{mode:o},{},{}", metadata.len(), metadata.mtime())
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
            prop_assert!(decoded.records().all(|it| it.is_intact(folder.path())));

            let place = place.index(bytes.len());
            prop_assert_eq!(Inventory::decode(&bytes[..place]), None);
            bytes[place] ^= 1;
            prop_assert_eq!(Inventory::decode(&bytes), None);
        }
    }
}
