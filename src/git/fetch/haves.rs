//! Chooses the `have` lines of git's protocol: the commits that the server is told we already have.
//!
//! By default libgit2 sorts all refs by date in quadratic time, offers the 20 newest commits, and
//! stops once the server knows one of them. After a push to a quiet branch, the server then sends
//! that branch's whole history again. So libgit2 is shown only the few commits chosen here.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::iter;

use git2::{Oid, Repository};

use crate::git::cache::manifest::Manifest;

/// libgit2 would spend a round trip on the 20th, and ignore those after it.
const MAX_HAVES: usize = 19;

/// The distances behind a replaced tip at which commits are offered, in case the server has pruned
/// it.
const ANCESTOR_DISTANCES: [usize; 5] = [1, 4, 16, 64, 256];

/// The commits of `before` on which an update most likely builds: the old tips of the refs that
/// move, the default branch, and the tips of deleted refs. `new_tip` looks up a ref's next commit.
pub fn previous_tips(before: &Manifest, new_tip: impl Fn(&str) -> Option<Oid>) -> Vec<Oid> {
    let (mut moved, mut deleted) = (Vec::new(), Vec::new());
    for (name, &old) in &before.refs {
        match new_tip(name) {
            Some(new) if new != old => moved.push(old),
            None => deleted.push(old),
            Some(_) => {}
        }
    }
    let moved = distinct(moved, MAX_HAVES - 1);
    let tips = moved.into_iter().chain(before.main_tip()).chain(deleted);
    distinct(tips, MAX_HAVES)
}

/// Chooses, in this order: `preferred`, ancestors of the first of those, and the newest of the
/// `advertised` commits, which we must have.
pub fn choose(repository: &Repository, preferred: &[Oid], advertised: HashSet<Oid>) -> Vec<Oid> {
    let read = |id: Oid| repository.find_commit(id).ok();
    let first = preferred.first().and_then(|&id| read(id));
    let ancestors = iter::successors(first, |commit| read(commit.parent_id(0).ok()?))
        .enumerate()
        .filter(|(distance, _)| ANCESTOR_DISTANCES.contains(distance))
        .map(|(_, commit)| commit.id())
        .take(ANCESTOR_DISTANCES.len());

    let with_age = |id| Some((Reverse(read(id)?.time().seconds()), id));
    let mut newest: Vec<_> = advertised.into_iter().filter_map(with_age).collect();
    newest.sort_unstable();
    let newest = newest.into_iter().map(|(_, id)| id);
    let candidates = preferred.iter().copied().chain(ancestors).chain(newest);
    distinct(candidates, MAX_HAVES)
}

fn distinct(ids: impl IntoIterator<Item = Oid>, limit: usize) -> Vec<Oid> {
    let mut seen = HashSet::new();
    let unseen = ids.into_iter().filter(|&id| seen.insert(id));
    unseen.take(limit).collect()
}
