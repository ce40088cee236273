//! Removing the files that the file server has unpacked, once no ref has them any more.
//!
//! Each is named by its blob's id and outlasts updates, so it needs no free space to be served again.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use fs_err as fs;
use git2::Oid;

use super::Result;
use super::manifest::Manifest;
use super::store;
use super::tree::{Node, Trees};

/// Says how much the last pruning kept, and the size of the packs after the repack before it.
const RECORD: &str = "pruned";
const MARK: &str = "hotpath-git-pruned 1\n";

/// Growth that is never worth a pruning.
const SLACK: u64 = 256 << 10;
const BLOCK: u64 = 4096;

/// Pruning walks the trees of all refs, so it waits until `folder` has doubled in size or the
/// repository has been repacked.
pub fn prune_if_due(folder: &Path, repository: &Path, manifest: &Manifest) -> Result<()> {
    let mut sizes = HashMap::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let (false, Ok(metadata)) = (name == RECORD, entry.metadata()) {
            sizes.insert(name, metadata.len().next_multiple_of(BLOCK));
        }
    }
    let (kept, packed) = read_record(folder).unwrap_or_default();
    let total: u64 = sizes.values().sum();
    if total <= kept.saturating_mul(2).saturating_add(SLACK) && packed == manifest.tidy_size {
        return Ok(());
    }

    let mut unused: HashSet<Oid> = sizes.keys().filter_map(|it| it.parse().ok()).collect();
    strike_used(&Trees::open(repository, true)?, manifest, &mut unused)?;
    sizes.retain(|name, _| {
        let is_used = name.parse().is_ok_and(|id| !unused.contains(&id));
        is_used || fs::remove_file(folder.join(name)).is_err()
    });
    let kept: u64 = sizes.values().sum();
    let record = format!("{MARK}{kept} {}", manifest.tidy_size);
    Ok(store::replace(&folder.join(RECORD), record.as_bytes())?)
}

fn read_record(folder: &Path) -> Option<(u64, u64)> {
    let text = fs::read_to_string(folder.join(RECORD)).ok()?;
    let (kept, packed) = text.strip_prefix(MARK)?.split_once(' ')?;
    Some((kept.parse().ok()?, packed.parse().ok()?))
}

/// Takes out of `blobs` each one that the tip of a ref has.
fn strike_used(trees: &Trees, manifest: &Manifest, blobs: &mut HashSet<Oid>) -> Result<()> {
    let mut seen = HashSet::new();
    for &commit in manifest.refs.values() {
        if blobs.is_empty() {
            break;
        }
        let mut folders = vec![trees.top(commit)?];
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
