//! Refspecs, as in git-fetch(1): which of a remote's refs are kept, and under which local names.

use std::collections::BTreeMap;
use std::fmt::Write;

use git2::Oid;

use super::digest;

pub const HEAD: &str = "HEAD";
pub const BRANCHES: &str = "refs/remotes/origin/";
pub const TAGS: &str = "refs/tags/";

/// Full ref names and their targets. Tags are peeled to the object that they point to.
pub type Refs = BTreeMap<String, Oid>;

/// The refs that a remote advertises.
#[derive(Debug, Default)]
pub struct Advertisement {
    pub refs: Refs,
    /// The annotated tags' own objects, by the names that they have in `refs`.
    pub tag_objects: Refs,
    /// The full name of the branch that the remote's `HEAD` points to.
    pub default_branch: Option<String>,
}

/// The refs that the refspecs select from an [`Advertisement`], under their local names.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The refs that a refspec matches. Their objects are fetched.
    pub wanted: Refs,
    /// `HEAD`, and tags that no refspec matches. As in git, each is kept if its commit is fetched
    /// anyway.
    pub followed: Refs,
    /// The tag objects of the annotated tags in `wanted`, by their local names.
    pub tag_objects: Refs,
    /// Whether `HEAD` is at no branch's tip.
    is_detached: bool,
    pub default_branch: Option<String>,
}

impl Selection {
    pub fn target(&self, name: &str) -> Option<Oid> {
        let target = self.wanted.get(name).or_else(|| self.followed.get(name));
        target.copied()
    }

    /// Whether a fetch of these refs might bring a ref or a commit called `name`.
    pub fn may_provide(&self, name: &str) -> bool {
        let is_named = |full: &String| {
            full.strip_suffix(name)
                .is_some_and(|start| start.is_empty() || start.ends_with('/'))
        };
        name.bytes().all(|byte| byte.is_ascii_hexdigit())
            || self.wanted.keys().chain(self.followed.keys()).any(is_named)
    }

    /// Whether only the whole history can tell which of the `followed` refs to keep.
    pub fn needs_history(&self) -> bool {
        self.followed
            .keys()
            .any(|name| name != HEAD || self.is_detached)
    }

    /// A hash of the selection. An update that finds the same hash has nothing to do.
    pub fn fingerprint(&self) -> String {
        let mut text = format!("{:?}", self.default_branch);
        for (mark, refs) in [('+', &self.wanted), ('?', &self.followed)] {
            for (name, target) in refs {
                let _ = write!(text, "\n{mark}{name} {target}");
            }
        }
        digest::short_hash(&text)
    }
}

#[derive(Clone, Debug)]
pub struct Refspecs {
    /// Source and destination patterns. All are forced, so that force pushes are followed.
    mappings: Vec<(String, String)>,
    /// The patterns of negative refspecs, which start with `^`.
    exclusions: Vec<String>,
    wants_tag_objects: bool,
}

impl Refspecs {
    pub fn parse<T: AsRef<str>>(specs: &[T]) -> Self {
        let (mut mappings, mut exclusions) = (Vec::new(), Vec::new());
        for spec in specs.iter().map(|spec| spec.as_ref().trim()) {
            if let Some(pattern) = spec.strip_prefix('^') {
                exclusions.push(pattern.to_owned());
            } else if let Some((from, to)) = spec.trim_start_matches('+').split_once(':') {
                mappings.push((from.to_owned(), to.to_owned()));
            }
        }
        Self {
            mappings,
            exclusions,
            wants_tag_objects: false,
        }
    }

    /// If `wanted`, the target of an annotated tag that a refspec matches is the tag's own object.
    pub fn with_tag_objects(mut self, wanted: bool) -> Self {
        self.wants_tag_objects = wanted;
        self
    }

    /// The object to fetch for the advertised ref `name`, which leads to `peeled`.
    pub fn wanted_object(&self, advertised: &Advertisement, name: &str, peeled: Oid) -> Oid {
        let tag = advertised.tag_objects.get(name);
        *tag.filter(|_| self.wants_tag_objects).unwrap_or(&peeled)
    }

    pub fn select(&self, advertised: &Advertisement) -> Selection {
        let mut selection = Selection::default();
        for (name, &target) in &advertised.refs {
            if self.excludes(name) {
                continue;
            }
            let mut local = self.local_names(name).peekable();
            if local.peek().is_none() && (name == HEAD || name.starts_with(TAGS)) {
                selection.followed.insert(name.clone(), target);
            }
            let target = self.wanted_object(advertised, name, target);
            let tag = advertised.tag_objects.get(name);
            for name in local {
                selection
                    .tag_objects
                    .extend(tag.map(|&tag| (name.clone(), tag)));
                selection.wanted.insert(name, target);
            }
        }
        selection.wanted.remove(&format!("{BRANCHES}{HEAD}"));
        let is_tip = |id| {
            advertised
                .refs
                .iter()
                .any(|(name, tip)| name.starts_with("refs/heads/") && tip == id)
        };
        selection.is_detached = advertised.refs.get(HEAD).is_some_and(|id| !is_tip(id));
        selection.default_branch = advertised
            .default_branch
            .iter()
            .flat_map(|name| self.local_names(name))
            .find_map(|name| name.strip_prefix(BRANCHES).map(str::to_owned));
        selection
    }

    /// Whether a refspec matches the remote's ref `name`, and none excludes it.
    pub fn wants(&self, name: &str) -> bool {
        !self.excludes(name) && self.local_names(name).next().is_some()
    }

    pub fn match_only_branches_and_tags(&self) -> bool {
        self.mappings.iter().all(|(from, _)| is_branch_or_tag(from))
    }

    fn excludes(&self, name: &str) -> bool {
        self.exclusions
            .iter()
            .any(|pattern| match_wildcard(pattern, name).is_some())
    }

    fn local_names<'a>(&'a self, name: &'a str) -> impl Iterator<Item = String> + 'a {
        let local = self.mappings.iter().filter_map(move |(from, to)| {
            let is_short_for = |prefix| name.strip_prefix(prefix) == Some(from);
            let is_short = ["refs/", TAGS, "refs/heads/"].into_iter().any(is_short_for);
            let middle = match_wildcard(from, name).or(is_short.then_some(""))?;
            Some(to.replacen('*', middle, 1))
        });
        local.filter(|name| name.starts_with("refs/") && !name.contains([' ', '\n']))
    }
}

/// Whether the remote's ref of this full `name` is a branch or a tag.
pub fn is_branch_or_tag(name: &str) -> bool {
    name.starts_with("refs/heads/") || name.starts_with(TAGS)
}

/// What the `*` in `pattern` stands for, if `name` matches.
fn match_wildcard<'a>(pattern: &str, name: &'a str) -> Option<&'a str> {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start)?.strip_suffix(end),
        None => (pattern == name).then_some(""),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn select(specs: &[&str]) -> Selection {
        let names = [
            "HEAD",
            "refs/heads/main",
            "refs/heads/x/y",
            "refs/pull/1/head",
            "refs/tags/v1",
        ];
        Refspecs::parse(specs).select(&Advertisement {
            refs: names.map(|name| (name.to_owned(), Oid::ZERO_SHA1)).into(),
            default_branch: Some("refs/heads/main".into()),
            ..Advertisement::default()
        })
    }

    #[test]
    fn patterns_short_names_and_exclusions_apply() {
        let selection = select(&[
            "+refs/pull/*/head:refs/remotes/origin/pr/*",
            "main:refs/remotes/origin/trunk",
            "refs/heads/x/*:refs/remotes/origin/*",
            "^refs/heads/x/y",
        ]);
        let (pull, trunk) = ("refs/remotes/origin/pr/1", "refs/remotes/origin/trunk");
        assert!(selection.wanted.keys().eq([pull, trunk]));
        assert!(selection.followed.keys().eq(["HEAD", "refs/tags/v1"]));
        assert_eq!(selection.default_branch.as_deref(), Some("trunk"));
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn any_refspec_yields_names_that_a_manifest_can_hold(spec in r"[+^]?(refs/)?[a-z*/]{0,4}:?(refs/)?[aé* \n]{0,4}") {
            for name in select(&[&spec]).wanted.keys() {
                prop_assert!(name.starts_with("refs/") && !name.contains([' ', '\n']));
            }
        }
    }
}
