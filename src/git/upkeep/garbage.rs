//! Estimates how many bytes an update leaves unreachable. It reads only the commits that the
//! update adds or drops, and the trees that the dropped ones changed.

use std::collections::HashSet;

use fs_err as fs;
use git2::{ObjectType, Oid, Repository, Tree};

use super::pack_index::PackIndex;
use super::refcounts::RefCounts;
use crate::git::link::Link;
use crate::git::manifest::Manifest;
use crate::git::store::{self, Incoming, Store};
use crate::git::{Result, objects};

/// The file of a published repository that holds its [`RefCounts`]. Readers do not use it.
const REFCOUNTS: &str = "refcounts";

/// About what a pack's entry takes besides its content.
const ENTRY_OVERHEAD: u64 = 20;

/// Returns the counts of `next`, and adds to its `garbage` what it drops of `before`.
pub fn account(
    store: &Store,
    link: &Link,
    before: Option<&Manifest>,
    incoming: &Incoming,
    next: &mut Manifest,
) -> Result<RefCounts> {
    let repository = objects::open(incoming.folder())?;
    let Some(before) = before else {
        return count_all(&repository, link, next);
    };
    let folder = store.repository(before);
    let old_repository = objects::open(&folder)?;
    let stored = fs::read_to_string(folder.join(REFCOUNTS)).ok();
    let mut counts = match stored.and_then(|text| RefCounts::decode(&text)) {
        Some(counts) => counts,
        None => count_all(&old_repository, link, before)?,
    };

    let (old_odb, tips) = (old_repository.odb()?, next.tips());
    let mut old_tips = before.tips();
    let parents = |id| held_parents(&repository, link, id);
    for &tip in tips.difference(&old_tips) {
        counts.add_tip(tip, |id| objects::has(&old_odb, id), parents)?;
    }
    let mut dropped = HashSet::new();
    for (name, tip) in &before.refs {
        if tips.contains(tip) || !old_tips.remove(tip) {
            continue;
        }
        // After a rebase, a squash or a merge, these still hold most of the dropped commits' files.
        let survivors = [next.refs.get(name).copied(), next.main_tip()];
        for commit in counts.remove_tip(*tip, parents)? {
            let mut bases = parents(commit)?;
            bases.extend(survivors.iter().flatten());
            add_changed_objects(&repository, commit, &bases, &mut dropped)?;
        }
    }
    let bytes = packed_size(incoming, before, dropped)?;
    next.garbage = next.garbage.saturating_add(bytes);
    Ok(counts)
}

/// Counts the whole history of `manifest`.
pub fn count_all(repository: &Repository, link: &Link, manifest: &Manifest) -> Result<RefCounts> {
    let mut counts = RefCounts::default();
    for tip in manifest.tips() {
        counts.add_tip(tip, |_| false, |id| held_parents(repository, link, id))?;
    }
    Ok(counts)
}

pub fn save(store: &Store, published: &Manifest, counts: &RefCounts) -> Result<()> {
    let path = store.repository(published).join(REFCOUNTS);
    Ok(store::replace(&path, counts.encode().as_bytes())?)
}

/// A shallow repository lacks some parents.
fn held_parents(repository: &Repository, link: &Link, id: Oid) -> Result<Vec<Oid>> {
    link.step()?;
    let (odb, commit) = (repository.odb()?, repository.find_commit(id)?);
    let held = commit.parent_ids().filter(|&id| objects::has(&odb, id));
    Ok(held.collect())
}

/// Adds `commit`, and each of its trees and blobs that none of `bases` has at the same path.
fn add_changed_objects(
    repository: &Repository,
    commit: Oid,
    bases: &[Oid],
    found: &mut HashSet<Oid>,
) -> Result<()> {
    let root = |&id: &Oid| Ok(repository.find_commit(id)?.tree_id());
    let base_roots = bases.iter().map(root).collect::<Result<Vec<_>>>()?;
    let mut pending = vec![(root(&commit)?, base_roots)];
    found.insert(commit);
    while let Some((tree, bases)) = pending.pop() {
        if bases.contains(&tree) || !found.insert(tree) {
            continue;
        }
        let read = |&id: &Oid| Ok(repository.find_tree(id)?);
        let bases = bases.iter().map(read).collect::<Result<Vec<Tree>>>()?;
        for entry in &read(&tree)? {
            let namesakes = bases.iter().filter_map(|base| {
                let namesake = base.get_name_bytes(entry.name_bytes())?;
                (namesake.kind() == entry.kind()).then(|| namesake.id())
            });
            if namesakes.clone().any(|id| id == entry.id()) {
                continue;
            }
            match entry.kind() {
                Some(ObjectType::Tree) => pending.push((entry.id(), namesakes.collect())),
                Some(ObjectType::Blob) => drop(found.insert(entry.id())),
                _ => {}
            }
        }
    }
    Ok(())
}

/// About how many bytes the objects `ids` take in the packs that `incoming` has from `before`.
fn packed_size(incoming: &Incoming, before: &Manifest, ids: HashSet<Oid>) -> Result<u64> {
    let (mut remaining, mut total) = (Vec::from_iter(ids), 0_u64);
    for (name, pack_size) in before.packs() {
        if remaining.is_empty() {
            break;
        }
        let (index, mut bytes) = (PackIndex::open(&incoming.packs(), name)?, 0_u64);
        for id in std::mem::take(&mut remaining) {
            match index.entry_size(id)? {
                Some(size) => bytes = bytes.saturating_add(size + ENTRY_OVERHEAD),
                None => remaining.push(id),
            }
        }
        // Entries are measured before compression, so their sum can exceed the pack.
        total += bytes.min(pack_size);
    }
    Ok(total)
}
