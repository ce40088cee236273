//! The manifest: the file that names a cache's published repository and lists its refs. No I/O.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use git2::Oid;

use super::verification::{RefusedRef, Verification};
use crate::git::fs::FileStamp;
use crate::git::spec::digest;
use crate::git::spec::refspec::{BRANCHES, HEAD, Refs, TAGS};

const HEADER: &str = "hotpath-git-manifest 1\n";
/// Version 2 adds the [`Verification`]. Only a manifest that has one is written in it.
const VERIFIED_HEADER: &str = "hotpath-git-manifest 2\n";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// The name of the bare repository's folder.
    pub repository: String,
    /// A random id that changes whenever what is served does. Its key in the file is `edition`.
    pub generation: String,
    /// Hash of the remote's ref advertisement when `refs` was fetched. Empty if the last update
    /// left work undone, so that the next one is not skipped.
    pub fingerprint: String,
    /// Whether old commits may be missing. Only a fetch with a depth can build on a shallow
    /// repository.
    pub shallow: bool,
    pub default_branch: Option<String>,
    /// Every ref points to a commit.
    pub refs: Refs,
    /// The repository's pack and index files, with stamps that reveal damage without reading them.
    pub files: BTreeMap<String, FileStamp>,
    /// The size of the packs after the last full repack or clone. Publishing replaces a zero with
    /// the current size. Its key in the file is `tidy-size`.
    pub repacked_size: u64,
    /// An estimate of the bytes in packs that are no longer reachable from any ref.
    pub garbage: u64,
    /// Present if every ref has been verified against the remote's signers.
    pub verification: Option<Verification>,
}

/// The kinds of ref that a name may resolve to, in order of preference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefKinds(Vec<RefKind>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefKind {
    Branch,
    Tag,
    Commit,
}

impl RefKinds {
    /// Parses Salt's `ref_types`.
    pub fn parse(words: &[String]) -> Self {
        let kind = |word: &String| match word.as_str() {
            "branch" => Some(RefKind::Branch),
            "tag" => Some(RefKind::Tag),
            "sha" => Some(RefKind::Commit),
            _ => None,
        };
        Self(words.iter().filter_map(kind).collect())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = RefKind> {
        self.0.iter().copied()
    }
}

impl RefKind {
    fn prefix(self) -> Option<&'static str> {
        match self {
            Self::Branch => Some(BRANCHES),
            Self::Tag => Some(TAGS),
            Self::Commit => None,
        }
    }
}

impl Manifest {
    /// The commit of the branch or tag `name`.
    pub fn resolve(&self, kind: RefKind, name: &str) -> Option<Oid> {
        self.refs.get(&[kind.prefix()?, name].concat()).copied()
    }

    /// The commit of `HEAD`, or of a qualified name such as `origin/main`.
    pub fn resolve_qualified(&self, name: &str) -> Option<Oid> {
        let is_qualified = name == HEAD || name.contains('/');
        let prefixes = ["", "refs/", "refs/remotes/"].into_iter();
        prefixes
            .filter(|_| is_qualified)
            .find_map(|prefix| self.refs.get(&[prefix, name].concat()).copied())
    }

    /// The commits of the branch, the tag and the qualified ref that `name` may mean.
    pub fn commits_named(&self, name: &str) -> impl Iterator<Item = Oid> + use<> {
        let [branch, tag] = [RefKind::Branch, RefKind::Tag].map(|kind| self.resolve(kind, name));
        [branch, tag, self.resolve_qualified(name)]
            .into_iter()
            .flatten()
    }

    /// The short names of the branches and tags among `kinds`.
    pub fn ref_names(&self, kinds: &RefKinds) -> Vec<String> {
        let prefixes = kinds.iter().filter_map(RefKind::prefix);
        let under = |prefix| {
            self.refs
                .keys()
                .filter_map(move |name| name.strip_prefix(prefix))
        };
        prefixes.flat_map(under).map(str::to_owned).collect()
    }

    /// The commits that refs point to.
    pub fn tips(&self) -> HashSet<Oid> {
        self.refs.values().copied().collect()
    }

    /// The commit that others most likely share history and files with: the tip of the default
    /// branch, or else of any ref.
    pub fn main_tip(&self) -> Option<Oid> {
        let tip = self.refs.get(HEAD).or_else(|| self.refs.values().next());
        tip.copied()
    }

    /// Each pack's name, without its extension, and its size.
    pub fn packs(&self) -> impl Iterator<Item = (&str, u64)> {
        self.files
            .iter()
            .filter_map(|(name, stamp)| Some((name.strip_suffix(".pack")?, stamp.0)))
    }

    /// The total size of the packs.
    pub fn size(&self) -> u64 {
        self.packs().map(|(_, size)| size).sum()
    }

    /// The refs that are not at the remote's target, since no trusted key has signed that.
    pub fn refused_refs(&self) -> Vec<RefusedRef> {
        let verification = self.verification.as_ref();
        verification.map_or_else(Vec::new, |found| found.refused_refs(&self.refs))
    }

    pub fn encode(&self) -> String {
        let header = match &self.verification {
            Some(verification) => format!("{VERIFIED_HEADER}{verification}"),
            None => HEADER.to_owned(),
        };
        let mut text = format!(
            "{header}repository {}\nedition {}\nfingerprint {}\ntidy-size {}\ngarbage {}\n",
            self.repository, self.generation, self.fingerprint, self.repacked_size, self.garbage
        );
        if self.shallow {
            text.push_str("shallow\n");
        }
        if let Some(branch) = &self.default_branch {
            let _ = writeln!(text, "default-branch {branch}");
        }
        for (name, (length, time)) in &self.files {
            let _ = writeln!(text, "file {name} {length} {time}");
        }
        for (name, commit) in &self.refs {
            let _ = writeln!(text, "ref {name} {commit}");
        }
        digest::append_checksum(&text)
    }

    /// `None` if the text is damaged or has another format version.
    pub fn decode(text: &str) -> Option<Self> {
        let body = digest::strip_checksum(text)?;
        let mut manifest = Self::default();
        let verified = body.strip_prefix(VERIFIED_HEADER);
        manifest.verification = verified.map(|_| Verification::default());
        for line in verified
            .or(body.strip_prefix(HEADER))?
            .split_terminator('\n')
        {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["repository", name] => manifest.repository = name.into(),
                ["edition", name] => manifest.generation = name.into(),
                ["fingerprint", sum] => manifest.fingerprint = sum.into(),
                ["tidy-size", bytes] => manifest.repacked_size = bytes.parse().ok()?,
                ["garbage", bytes] => manifest.garbage = bytes.parse().ok()?,
                ["shallow"] => manifest.shallow = true,
                ["default-branch", name] => manifest.default_branch = Some(name.into()),
                ["file", name, length, time] => {
                    let stamp = (length.parse().ok()?, time.parse().ok()?);
                    manifest.files.insert(name.into(), stamp);
                }
                ["ref", name, commit] => {
                    manifest.refs.insert(name.into(), commit.parse().ok()?);
                }
                ref words => manifest.verification.as_mut()?.decode_line(words)?,
            }
        }
        Some(manifest)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::git::cache::verification::Refusal;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn it_round_trips_and_any_damage_is_detected(
            names in prop::collection::vec("refs/(sum|[a-zé\u{2028}/]{1,6})", 0..4),
            size: u64,
            offset: prop::sample::Index,
        ) {
            let refusal = Refusal {
                object: Oid::ZERO_SHA1,
                commit: Oid::ZERO_SHA1,
                reason: "is not signed".into(),
            };
            let manifest = Manifest {
                verification: names.last().map(|name| Verification {
                    tags: [(name.clone(), Oid::ZERO_SHA1)].into(),
                    refused: [(name.clone(), refusal)].into(),
                    ..Verification::default()
                }),
                default_branch: names.first().cloned(),
                refs: names.into_iter().map(|name| (name, Oid::ZERO_SHA1)).collect(),
                files: [("a.pack".into(), (size, 7))].into(),
                garbage: size,
                shallow: size % 2 == 0,
                ..Manifest::default()
            };
            let text = manifest.encode();
            prop_assert_eq!(Manifest::decode(&text), Some(manifest));

            let mut bytes = text.into_bytes();
            let offset = offset.index(bytes.len());
            prop_assert_eq!(Manifest::decode(&String::from_utf8_lossy(&bytes[..offset])), None);
            bytes[offset] ^= 1;
            prop_assert_eq!(Manifest::decode(&String::from_utf8_lossy(&bytes)), None);
        }
    }
}
