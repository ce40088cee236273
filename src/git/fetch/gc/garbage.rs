//! Estimates how many bytes an update leaves unreachable. It reads only the commits that the
//! update adds or drops, and the trees that the dropped ones changed.

use std::collections::HashSet;

use fs_err as fs;
use git2::{ObjectType, Oid, Repository, Tree};

use super::pack_index::PackIndex;
use super::refcounts::RefCounts;
use crate::git::Result;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::objects;
use crate::git::cache::staging::StagingRepo;
use crate::git::cache::store::Cache;
use crate::git::fetch::context::Context;
use crate::git::fs::write_atomically;
use crate::git::net::FetchControl;

/// The file of a published repository that holds its [`RefCounts`]. Readers do not use it.
const REFCOUNTS: &str = "refcounts";

/// The approximate size of a pack entry, apart from its content.
const ENTRY_OVERHEAD: u64 = 20;

/// Returns the reference counts for `next`, and adds the size of what it drops from `before` to its
/// `garbage`.
pub fn account(
    context: &Context,
    before: Option<&Manifest>,
    staging: &StagingRepo,
    next: &mut Manifest,
) -> Result<RefCounts> {
    let (repository, control) = (objects::open(staging.folder())?, context.control);
    let Some(before) = before else {
        return count_all(&repository, control, next);
    };
    let folder = context.cache.repository_folder(before);
    let old_repository = objects::open(&folder)?;
    let stored = fs::read_to_string(folder.join(REFCOUNTS)).ok();
    let mut counts = match stored.and_then(|text| RefCounts::decode(&text)) {
        Some(counts) => counts,
        None => count_all(&old_repository, control, before)?,
    };

    let (old_odb, tips) = (old_repository.odb()?, next.tips());
    let mut old_tips = before.tips();
    let parents = |id| present_parents(&repository, control, id);
    for &tip in tips.difference(&old_tips) {
        counts.add_tip(tip, |id| objects::has(&old_odb, id), parents)?;
    }
    let mut dropped = HashSet::new();
    for (name, tip) in &before.refs {
        if tips.contains(tip) || !old_tips.remove(tip) {
            continue;
        }
        // After a rebase, a squash or a merge, these commits still have most of the dropped files.
        let survivors = [next.refs.get(name).copied(), next.main_tip()];
        for commit in counts.remove_tip(*tip, parents)? {
            let mut bases = parents(commit)?;
            bases.extend(survivors.iter().flatten());
            add_changed_objects(&repository, commit, &bases, &mut dropped)?;
        }
    }
    let bytes = packed_size(staging, before, dropped)?;
    next.garbage = next.garbage.saturating_add(bytes);
    Ok(counts)
}

/// Counts the whole history of `manifest`.
pub fn count_all(
    repository: &Repository,
    control: &FetchControl,
    manifest: &Manifest,
) -> Result<RefCounts> {
    let mut counts = RefCounts::default();
    for tip in manifest.tips() {
        counts.add_tip(
            tip,
            |_| false,
            |id| present_parents(repository, control, id),
        )?;
    }
    Ok(counts)
}

pub fn save(cache: &Cache, published: &Manifest, counts: &RefCounts) -> Result<()> {
    let path = cache.repository_folder(published).join(REFCOUNTS);
    Ok(write_atomically(&path, counts.encode().as_bytes())?)
}

/// The parents of a commit that are in the repository. A shallow one lacks some.
fn present_parents(repository: &Repository, control: &FetchControl, id: Oid) -> Result<Vec<Oid>> {
    control.step()?;
    let (odb, commit) = (repository.odb()?, repository.find_commit(id)?);
    let present = commit.parent_ids().filter(|&id| objects::has(&odb, id));
    Ok(present.collect())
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
            let counterparts = bases.iter().filter_map(|base| {
                let counterpart = base.get_name_bytes(entry.name_bytes())?;
                (counterpart.kind() == entry.kind()).then(|| counterpart.id())
            });
            if counterparts.clone().any(|id| id == entry.id()) {
                continue;
            }
            match entry.kind() {
                Some(ObjectType::Tree) => pending.push((entry.id(), counterparts.collect())),
                Some(ObjectType::Blob) => drop(found.insert(entry.id())),
                _ => {}
            }
        }
    }
    Ok(())
}

/// The approximate size of the objects `ids` in the packs that `staging` shares with `before`.
fn packed_size(staging: &StagingRepo, before: &Manifest, ids: HashSet<Oid>) -> Result<u64> {
    let (mut remaining, mut total) = (Vec::from_iter(ids), 0_u64);
    for (name, pack_size) in before.packs() {
        if remaining.is_empty() {
            break;
        }
        let (index, mut bytes) = (PackIndex::open(&staging.packs(), name)?, 0_u64);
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
