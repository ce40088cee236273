//! Garbage collection of the files that the file server has unpacked.
//!
//! Each file is named by its blob's id and outlasts updates, so serving it again needs no free
//! space. It is removed once the tip of no ref has that blob.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use fs_err as fs;
use git2::Oid;

use super::tree::{Node, Trees};
use crate::git::Result;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::store::Cache;
use crate::git::fs::write_atomically;

/// The state file: the bytes that the last pruning kept, and the manifest's `repacked_size` then.
const STATE_FILE: &str = "pruned";
const HEADER: &str = "hotpath-git-pruned 1\n";

/// Growth of up to this many bytes never causes a pruning.
const SLACK: u64 = 256 << 10;
const BLOCK_SIZE: u64 = 4096;

/// Prunes if the folder has doubled in size or the repository has been repacked. It waits for that
/// because pruning walks the trees of all refs.
pub fn prune_if_due(cache: &Cache, manifest: &Manifest) -> Result<()> {
    let folder = &cache.blobs_folder();
    let mut sizes = HashMap::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let (false, Ok(metadata)) = (name == STATE_FILE, entry.metadata()) {
            sizes.insert(name, metadata.len().next_multiple_of(BLOCK_SIZE));
        }
    }
    let (kept, packed) = read_state(folder).unwrap_or_default();
    let total: u64 = sizes.values().sum();
    if total <= kept.saturating_mul(2).saturating_add(SLACK) && packed == manifest.repacked_size {
        return Ok(());
    }

    let mut unused: HashSet<Oid> = sizes.keys().filter_map(|name| name.parse().ok()).collect();
    let trees = Trees::open(&cache.repository_folder(manifest), true)?;
    retain_unused(&trees, manifest, &mut unused)?;
    sizes.retain(|name, _| {
        let is_used = name.parse().is_ok_and(|id| !unused.contains(&id));
        is_used || fs::remove_file(folder.join(name)).is_err()
    });
    let kept: u64 = sizes.values().sum();
    let state = format!("{HEADER}{kept} {}", manifest.repacked_size);
    Ok(write_atomically(
        &folder.join(STATE_FILE),
        state.as_bytes(),
    )?)
}

fn read_state(folder: &Path) -> Option<(u64, u64)> {
    let text = fs::read_to_string(folder.join(STATE_FILE)).ok()?;
    let (kept, packed) = text.strip_prefix(HEADER)?.split_once(' ')?;
    Some((kept.parse().ok()?, packed.parse().ok()?))
}

/// Removes from `blobs` each blob that is in the tip of a ref.
fn retain_unused(trees: &Trees, manifest: &Manifest, blobs: &mut HashSet<Oid>) -> Result<()> {
    let mut seen = HashSet::new();
    for &commit in manifest.refs.values() {
        if blobs.is_empty() {
            break;
        }
        let mut folders = vec![trees.root_tree(commit)?];
        while let Some(folder) = folders.pop() {
            if !seen.insert(folder) {
                continue;
            }
            for node in trees.children(folder)? {
                match node {
                    Node::Folder(id) => folders.push(id),
                    Node::File { blob, .. } => drop(blobs.remove(&blob)),
                    Node::Link(_) | Node::Submodule => {}
                }
            }
        }
    }
    Ok(())
}
