//! What one publication changes in what is served: for each ref, its two commits and the paths.
//!
//! This runs before the publication, after which the old commits may be pruned. It never fails:
//! what cannot be read, or passes a bound, is marked as truncated.

use std::collections::BTreeSet;

use git2::Oid;

use super::submodules::COMPLETE_SUFFIX;
use crate::git::Error;
use crate::git::cache::manifest::{Manifest, RefKinds};
use crate::git::read::diff::{Diff, LinkReach, Side};
use crate::git::read::link_index::LinkIndex;
use crate::git::read::open_cache::resolve;
use crate::git::read::tree::{Budget, Trees};
use crate::git::spec::refspec::{BRANCHES, HEAD, TAGS};

/// Far more than an event holds, because Python has yet to drop the excluded saltenvs.
const MAX_REFS: usize = 2000;
const MAX_PATHS: usize = 1000;
const MAX_PATH_BYTES: usize = 256 << 10;
/// How many tree entries the comparisons may read, and as many again for finding links.
const MAX_STEPS: usize = 1_000_000;

/// How an environment is served from a remote.
#[derive(Clone, Debug)]
pub struct View {
    /// `None` stands for one environment for each branch and tag.
    pub reference: Option<String>,
    /// The branches and tags that are no such environment. `HEAD` excludes the default branch.
    pub excluded: Vec<String>,
    pub fallback: Option<String>,
    pub kinds: RefKinds,
    pub root: String,
    pub reach: LinkReach,
}

pub struct RefChange {
    /// The index of its view.
    pub view: usize,
    /// The view's reference, or the name of the branch or tag.
    pub requested: String,
    /// The ref that serves it: that one, the fallback or the default branch.
    pub serving: String,
    pub old: Option<Oid>,
    pub new: Option<Oid>,
    pub paths: Vec<String>,
    pub is_truncated: bool,
}

/// A publication, and its objects.
pub struct State<'a> {
    pub manifest: &'a Manifest,
    pub trees: Trees,
}

impl State<'_> {
    /// The ref that serves `name`, and its commit.
    fn resolve<'a>(&'a self, view: &'a View, name: &'a str) -> Option<(&'a str, Oid)> {
        let find = |name: &'a str, configured| {
            let commit = resolve(self.manifest, &self.trees, name, &view.kinds, configured);
            let default_branch = self.manifest.default_branch.as_deref();
            let serving = default_branch.filter(|_| name == HEAD).unwrap_or(name);
            Some((serving, commit.ok()??))
        };
        find(name, view.reference.is_some()).or_else(|| find(view.fallback.as_ref()?, true))
    }

    fn side(&self, commit: Option<Oid>) -> Side<'_> {
        let trees = &self.trees;
        Side { trees, commit }
    }
}

pub struct Comparison<'a> {
    /// `None` before the first fetch.
    pub old: Option<State<'a>>,
    pub new: State<'a>,
    pub links: LinkIndex,
}

impl Comparison<'_> {
    /// The changes of `views`, and whether some are left out. Earlier views get the bounds first.
    pub fn run(&mut self, views: &[View]) -> (Vec<RefChange>, bool) {
        let mut changes = Vec::new();
        for (index, view) in views.iter().enumerate() {
            let names = match &view.reference {
                Some(name) => BTreeSet::from([name.as_str()]),
                None => self.changed_names(view),
            };
            let compare = |name| self.ref_change(index, view, name);
            changes.extend(names.into_iter().filter_map(compare));
        }
        // A new or deleted ref has every path, so it would leave little for the refs that moved.
        changes.sort_by_key(|change| {
            let has_moved = change.old.is_some() && change.new.is_some();
            let is_by_name = views[change.view].reference.is_none();
            (change.old == change.new, is_by_name, !has_moved)
        });
        let first_left_out = changes.get(MAX_REFS);
        let is_truncated = first_left_out.is_some_and(|change| change.old != change.new);
        changes.truncate(MAX_REFS);

        let budgets = [MAX_STEPS, MAX_STEPS, MAX_PATH_BYTES].map(Budget::new);
        for change in &mut changes {
            self.add_paths(change, &views[change.view], &budgets);
        }
        changes.retain(|change| change.old != change.new || !change.paths.is_empty());
        (changes, is_truncated)
    }

    /// Whether a ref can change without moving, because one of its submodules has arrived.
    fn may_gain_submodules(&self) -> bool {
        let was_incomplete = |old: &State| !old.manifest.fingerprint.ends_with(COMPLETE_SUFFIX);
        self.new.trees.has_submodules() && self.old.as_ref().is_some_and(was_incomplete)
    }

    /// The branches and tags that may have changed, of those that `view` serves by name.
    fn changed_names(&self, view: &View) -> BTreeSet<&str> {
        let (old, new) = (self.old.as_ref().map(|old| old.manifest), self.new.manifest);
        let is_excluded = |name: &str| {
            let is_default = new.default_branch.as_deref() == Some(name);
            let mut excluded = view.excluded.iter();
            excluded.any(|other| other == name || (is_default && other == HEAD))
        };
        let may_gain_submodules = self.may_gain_submodules();
        let manifests = old.into_iter().chain([new]);
        manifests
            .flat_map(|manifest| manifest.refs.keys())
            .filter(|&name| {
                may_gain_submodules || old.and_then(|old| old.refs.get(name)) != new.refs.get(name)
            })
            .filter_map(|name| name.strip_prefix(BRANCHES).or(name.strip_prefix(TAGS)))
            .filter(|name| !is_excluded(name))
            .collect()
    }

    fn ref_change(&self, index: usize, view: &View, name: &str) -> Option<RefChange> {
        let before = self.old.as_ref().and_then(|old| old.resolve(view, name));
        let after = self.new.resolve(view, name);
        let [old, new] = [before, after].map(|found| found.map(|(_, commit)| commit));
        let (serving, _) = after.or(before)?;
        (old != new || self.may_gain_submodules()).then(|| RefChange {
            view: index,
            requested: name.to_owned(),
            serving: serving.to_owned(),
            old,
            new,
            paths: Vec::new(),
            is_truncated: false,
        })
    }

    fn add_paths(&mut self, change: &mut RefChange, view: &View, budgets: &[Budget; 3]) {
        let [link_steps, steps, bytes] = budgets;
        let old = self.old.as_ref().unwrap_or(&self.new);
        if let (Some(commit), Some(_)) = (change.old, change.new) {
            match self.links.moved_to(&old.trees, commit, link_steps) {
                Ok(links) => self.links = links,
                Err(_) => change.is_truncated = true,
            }
        }
        let diff = Diff {
            old: old.side(change.old),
            new: self.new.side(change.new),
            root: &view.root,
            reach: view.reach,
            links: &self.links,
        };
        let result = diff.run(steps, |path| {
            if change.paths.len() == MAX_PATHS {
                return Err(Error::refused("too many paths have changed"));
            }
            bytes.spend(path.len())?;
            change.paths.push(path.to_owned());
            Ok(())
        });
        change.is_truncated |= result.is_err();
        change.paths.sort();
    }
}
