//! The one file that says what a cache holds. No I/O.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use git2::Oid;

use super::digest;
use super::refspec::{BRANCHES, HEAD, Refs, TAGS};

const MARK: &str = "hotpath-git-manifest 1\n";

/// A file's length and its time of modification in nanoseconds.
pub type Stamp = (u64, u128);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// The name of the bare repository's folder.
    pub repository: String,
    /// Changes when what is served does. Readers file what they unpack under it.
    pub edition: String,
    /// Of the advertisement that `refs` is true to. Empty if the last update left work undone.
    pub fingerprint: String,
    /// Whether old commits may be missing, so that only a fetch with a depth can build on it.
    pub shallow: bool,
    pub default_branch: Option<String>,
    /// Each one names a commit.
    pub refs: Refs,
    /// The repository's pack and index files, so that damage shows without reading them.
    pub files: BTreeMap<String, Stamp>,
    /// The bytes in packs when they last held nothing needless. Publishing fills in a zero.
    pub tidy_size: u64,
    /// About how many bytes no ref leads to any more.
    pub garbage: u64,
}

/// What a name may stand for, in order of preference.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefKinds(Vec<RefKind>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefKind {
    Branch,
    Tag,
    Commit,
}

impl RefKinds {
    /// Takes the words of Salt's `ref_types`.
    pub fn parse(words: &[String]) -> Self {
        let kind = |word: &String| match word.as_str() {
            "branch" => Some(RefKind::Branch),
            "tag" => Some(RefKind::Tag),
            "sha" => Some(RefKind::Commit),
            _ => None,
        };
        Self(words.iter().filter_map(kind).collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = RefKind> {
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
    pub fn named(&self, kind: RefKind, name: &str) -> Option<Oid> {
        self.refs.get(&[kind.prefix()?, name].concat()).copied()
    }

    /// The commit of `HEAD`, or of a name that is spelled out, as in `origin/main`.
    pub fn spelled_out(&self, name: &str) -> Option<Oid> {
        let is_spelled_out = name == HEAD || name.contains('/');
        let prefixes = ["", "refs/", "refs/remotes/"].into_iter();
        (prefixes.filter(|_| is_spelled_out))
            .find_map(|prefix| self.refs.get(&[prefix, name].concat()).copied())
    }

    pub fn names(&self, kinds: &RefKinds) -> Vec<String> {
        let prefixes = kinds.iter().filter_map(RefKind::prefix);
        let under = |prefix| (self.refs.keys()).filter_map(move |name| name.strip_prefix(prefix));
        prefixes.flat_map(under).map(str::to_owned).collect()
    }

    /// The commits that refs point to.
    pub fn tips(&self) -> HashSet<Oid> {
        self.refs.values().copied().collect()
    }

    /// The commit that others are likeliest to share history and files with: that of the default
    /// branch, or else of any ref.
    pub fn main_tip(&self) -> Option<Oid> {
        let tip = self.refs.get(HEAD).or_else(|| self.refs.values().next());
        tip.copied()
    }

    /// Each pack's name, without its extension, and its size.
    pub fn packs(&self) -> impl Iterator<Item = (&str, u64)> {
        (self.files.iter()).filter_map(|(name, stamp)| Some((name.strip_suffix(".pack")?, stamp.0)))
    }

    pub fn size(&self) -> u64 {
        self.packs().map(|(_, size)| size).sum()
    }

    pub fn encode(&self) -> String {
        let mut text = format!(
            "{MARK}repository {}\nedition {}\nfingerprint {}\ntidy-size {}\ngarbage {}\n",
            self.repository, self.edition, self.fingerprint, self.tidy_size, self.garbage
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
        digest::seal(&text)
    }

    /// Nothing, if the text is damaged or of another version.
    pub fn decode(text: &str) -> Option<Self> {
        let body = digest::unseal(text)?;
        let mut manifest = Self::default();
        for line in body.strip_prefix(MARK)?.split_terminator('\n') {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["repository", name] => manifest.repository = name.into(),
                ["edition", name] => manifest.edition = name.into(),
                ["fingerprint", sum] => manifest.fingerprint = sum.into(),
                ["tidy-size", bytes] => manifest.tidy_size = bytes.parse().ok()?,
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
                _ => return None,
            }
        }
        Some(manifest)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn it_comes_back_whole_or_not_at_all(
            names in prop::collection::vec("refs/(sum|[a-zé\u{2028}/]{1,6})", 0..4),
            size: u64,
            place: prop::sample::Index,
        ) {
            let manifest = Manifest {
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
            let place = place.index(bytes.len());
            prop_assert_eq!(Manifest::decode(&String::from_utf8_lossy(&bytes[..place])), None);
            bytes[place] ^= 1;
            prop_assert_eq!(Manifest::decode(&String::from_utf8_lossy(&bytes)), None);
        }
    }
}
