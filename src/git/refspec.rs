//! Which of a remote's refs we keep, and under what names. No I/O.

use std::collections::BTreeMap;
use std::fmt::Write;

use git2::Oid;

use super::digest;

pub const HEAD: &str = "HEAD";
pub const BRANCHES: &str = "refs/remotes/origin/";
pub const TAGS: &str = "refs/tags/";

/// Names and what they point to. Tags are peeled.
pub type Refs = BTreeMap<String, Oid>;

/// What a remote says that it has.
#[derive(Debug, Default)]
pub struct Advertisement {
    pub refs: Refs,
    /// The full name of the branch that its `HEAD` follows.
    pub default_branch: Option<String>,
}

/// What we take from an [`Advertisement`], under our names.
#[derive(Debug, Default)]
pub struct Selection {
    pub wanted: Refs,
    /// Tags that no refspec names, and `HEAD`. Like git, we keep those whose commit comes anyway.
    pub followed: Refs,
    /// Whether `HEAD` is at no branch's tip.
    is_detached: bool,
    pub default_branch: Option<String>,
}

impl Selection {
    pub fn target(&self, name: &str) -> Option<Oid> {
        let target = self.wanted.get(name).or_else(|| self.followed.get(name));
        target.copied()
    }

    /// Whether fetching it might bring a ref or a commit of this name.
    pub fn may_bring(&self, name: &str) -> bool {
        let is_named = |full: &String| {
            (full.strip_suffix(name)).is_some_and(|start| start.is_empty() || start.ends_with('/'))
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

    pub fn fingerprint(&self) -> String {
        let mut text = format!("{:?}", self.default_branch);
        for (mark, refs) in [('+', &self.wanted), ('?', &self.followed)] {
            for (name, target) in refs {
                let _ = write!(text, "\n{mark}{name} {target}");
            }
        }
        digest::key(&text)
    }
}

#[derive(Clone, Debug)]
pub struct Refspecs {
    /// Every one is forced: we serve what the remote has, however it got there.
    mappings: Vec<(String, String)>,
    exclusions: Vec<String>,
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
        }
    }

    pub fn select(&self, offer: &Advertisement) -> Selection {
        let mut selection = Selection::default();
        for (name, &target) in &offer.refs {
            if self.excludes(name) {
                continue;
            }
            let mut ours = self.names_for(name).peekable();
            if ours.peek().is_none() && (name == HEAD || name.starts_with(TAGS)) {
                selection.followed.insert(name.clone(), target);
            }
            selection.wanted.extend(ours.map(|name| (name, target)));
        }
        selection.wanted.remove(&format!("{BRANCHES}{HEAD}"));
        let is_tip =
            |id| (offer.refs.iter()).any(|it| it.0.starts_with("refs/heads/") && it.1 == id);
        selection.is_detached = offer.refs.get(HEAD).is_some_and(|id| !is_tip(id));
        selection.default_branch = (offer.default_branch.iter())
            .flat_map(|name| self.names_for(name))
            .find_map(|name| name.strip_prefix(BRANCHES).map(str::to_owned));
        selection
    }

    /// Whether a refspec takes the remote's ref `name`.
    pub fn wants(&self, name: &str) -> bool {
        !self.excludes(name) && self.names_for(name).next().is_some()
    }

    fn excludes(&self, name: &str) -> bool {
        self.exclusions.iter().any(|it| star(it, name).is_some())
    }

    fn names_for<'a>(&'a self, name: &'a str) -> impl Iterator<Item = String> + 'a {
        let ours = self.mappings.iter().filter_map(move |(from, to)| {
            let is_short_for = |prefix| name.strip_prefix(prefix) == Some(from);
            let is_short = ["refs/", TAGS, "refs/heads/"].into_iter().any(is_short_for);
            let middle = star(from, name).or(is_short.then_some(""))?;
            Some(to.replacen('*', middle, 1))
        });
        ours.filter(|name| name.starts_with("refs/") && !name.contains([' ', '\n']))
    }
}

/// What the `*` in `pattern` stands for, if `name` matches.
fn star<'a>(pattern: &str, name: &'a str) -> Option<&'a str> {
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
