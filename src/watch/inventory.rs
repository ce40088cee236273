//! The *inventory* of `catch_up`: what a beacon knew of its paths, and its stored form.
//!
//! A file is the msgpack of `(FORMAT, rules)`, followed by the SHA-256 of those bytes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::os::disk::{FileTime, Stamp};

const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KnownFile {
    pub is_dir: bool,
    pub stamp: Option<Stamp>,
}

impl KnownFile {
    /// `since` is that of the file's [`Listing`].
    pub fn has_changed(self, meta: &Metadata, since: FileTime) -> bool {
        match self.stamp {
            Some(stamp) => stamp != Stamp::of(meta),
            None => FileTime::ctime(meta).is_since(since),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    /// The changes before this time have been reported. It stands in for a missing stamp.
    pub since: FileTime,
    pub files: HashMap<Box<OsStr>, KnownFile>,
}

impl Listing {
    pub fn empty(since: FileTime) -> Self {
        let files = HashMap::new();
        Self { since, files }
    }
}

/// The part of an inventory for one configured path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleInventory {
    pub path: PathBuf,
    /// What was at the configured path, or matched its wildcards, by whole path.
    pub roots: Listing,
    /// The directories that were watched. In this order, each is followed by its descendants.
    pub directories: BTreeMap<PathBuf, Listing>,
}

impl RuleInventory {
    /// Removes the listings of `dir` and of all below it, and returns them deepest first.
    pub fn take_subtree(&mut self, dir: &Path) -> Vec<(PathBuf, Listing)> {
        let from_dir = self
            .directories
            .range(dir.to_owned()..)
            .map(|(path, _)| path);
        let paths: Vec<_> = from_dir
            .take_while(|path| path.starts_with(dir))
            .cloned()
            .collect();
        let deepest_first = paths.iter().rev();
        deepest_first
            .filter_map(|path| self.directories.remove_entry(path))
            .collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory(pub Vec<RuleInventory>);

type StoredListing<Text> = ((i64, i64), Vec<(Text, bool, Option<Stamp>)>);
type StoredRule<Text> = (Text, StoredListing<Text>, Vec<(Text, StoredListing<Text>)>);

impl Inventory {
    pub fn file_count(&self) -> usize {
        let listings = self
            .0
            .iter()
            .flat_map(|rule| rule.directories.values().chain([&rule.roots]));
        listings.map(|listing| listing.files.len()).sum()
    }

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let rules = self.0.iter().map(|rule| {
            let directories = rule.directories.iter();
            let directories =
                directories.map(|(path, listing)| (Bytes(path.as_ref()), stored(listing)));
            (
                Bytes(rule.path.as_ref()),
                stored(&rule.roots),
                directories.collect(),
            )
        });
        let rules: Vec<StoredRule<Bytes>> = rules.collect();
        let mut bytes = rmp_serde::to_vec(&(FORMAT, rules)).map_err(io::Error::other)?;
        bytes.extend(Sha256::digest(&bytes));
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let (body, digest) = bytes.split_at(bytes.len().saturating_sub(Sha256::output_size()));
        if *Sha256::digest(body) != *digest {
            return Err(io::Error::other("it is damaged"));
        }
        let (format, _): (u32, IgnoredAny) =
            rmp_serde::from_slice(body).map_err(io::Error::other)?;
        if format != FORMAT {
            return Err(io::Error::other(format!(
                "it has the unknown format {format}"
            )));
        }
        let (_, rules): (u32, Vec<StoredRule<&[u8]>>) =
            rmp_serde::from_slice(body).map_err(io::Error::other)?;
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let rules = rules
            .into_iter()
            .map(|(configured, roots, directories)| RuleInventory {
                path: path(configured),
                roots: loaded(roots),
                directories: directories
                    .into_iter()
                    .map(|(dir, listing)| (path(dir), loaded(listing)))
                    .collect(),
            });
        Ok(Self(rules.collect()))
    }
}

fn stored(listing: &Listing) -> StoredListing<Bytes<'_>> {
    let files = listing.files.iter();
    let files = files.map(|(name, file)| (Bytes(name), file.is_dir, file.stamp));
    (listing.since.into(), files.collect())
}

fn loaded((since, files): StoredListing<&[u8]>) -> Listing {
    let file =
        |(name, is_dir, stamp)| (OsStr::from_bytes(name).into(), KnownFile { is_dir, stamp });
    Listing {
        since: since.into(),
        files: files.into_iter().map(file).collect(),
    }
}

/// A name as a msgpack `bin`. By default serde writes an array of numbers.
struct Bytes<'a>(&'a OsStr);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn inventory(names: &[Vec<u8>]) -> Inventory {
        let files = names.iter().map(|name| {
            let (is_dir, stamp) = (
                name.len() % 2 == 0,
                (name.len() % 3 == 0).then_some(Stamp::UNREPORTED),
            );
            (OsStr::from_bytes(name).into(), KnownFile { is_dir, stamp })
        });
        let listing = Listing {
            since: (1, 2).into(),
            files: files.collect(),
        };
        Inventory(vec![RuleInventory {
            path: "/w".into(),
            roots: listing.clone(),
            directories: [("/w/a".into(), listing)].into(),
        }])
    }

    fn with_digest(mut body: Vec<u8>) -> Vec<u8> {
        body.extend(Sha256::digest(&body));
        body
    }

    #[test]
    fn a_later_format_is_named() {
        let bytes = with_digest(rmp_serde::to_vec(&(2, "anything")).unwrap());
        let error = Inventory::decode(&bytes).unwrap_err();
        assert_eq!(error.to_string(), "it has the unknown format 2");
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_names_round_trip_and_any_damage_is_found(
            names in vec(vec(any::<u8>(), 0..9), 0..9), at: Index, flipped in 1..=u8::MAX,
        ) {
            let mut bytes = inventory(&names).encode().unwrap();
            prop_assert_eq!(Inventory::decode(&bytes).unwrap(), inventory(&names));
            let at = at.index(bytes.len());
            prop_assert!(Inventory::decode(&bytes[..at]).is_err());
            bytes[at] ^= flipped;
            prop_assert!(Inventory::decode(&bytes).is_err());
            // With a fitting digest the damage reaches the parser, which must not panic.
            bytes.truncate(bytes.len() - Sha256::output_size());
            let _ = Inventory::decode(&with_digest(bytes));
        }
    }
}
