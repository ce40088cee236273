//! Decides when to prune the cache, and which packs to merge (as `git repack --geometric` does). No
//! I/O.

use super::pack_index;
use crate::git::cache::manifest::Manifest;

/// Each pack costs every reader a descriptor, and every lookup a search.
const MAX_PACKS: usize = 8;

/// Garbage or growth of up to this many bytes never causes a repack.
const SLACK: u64 = 64 << 10;

/// Packing one object takes about as long as packing this many bytes.
const OBJECT_COST: u64 = 2 << 10;

/// A history of this many objects is repacked in about a second.
const SHORT_HISTORY: u64 = 10_000;

/// Whether to repack everything that is reachable, and drop the rest.
pub fn needs_pruning(manifest: &Manifest) -> bool {
    let (size, garbage) = (manifest.size(), manifest.garbage);
    // Growth is a proxy for the garbage that is not counted: history beyond the depth, and what
    // submodules drop. Without a depth there is little of that, and a long history is slow to
    // repack, so more growth is allowed.
    let allowance = if manifest.shallow {
        0
    } else {
        let counts = manifest.packs().map(|(name, _)| objects_in(manifest, name));
        counts.max().unwrap_or(0).saturating_sub(SHORT_HISTORY) * OBJECT_COST / 2
    };
    let growth = size.saturating_sub(manifest.repacked_size);
    garbage > size.saturating_sub(garbage) / 2 + SLACK
        || growth > manifest.repacked_size / 2 + SLACK + allowance
}

/// The packs to merge, if there are too many: the three that are cheapest to repack, and each
/// further one that costs no more than those before it together.
pub fn packs_to_merge(manifest: &Manifest) -> Vec<&str> {
    let cost = |(name, size)| (size + objects_in(manifest, name) * OBJECT_COST, name);
    let mut packs: Vec<_> = manifest.packs().map(cost).collect();
    if packs.len() <= MAX_PACKS {
        return Vec::new();
    }
    packs.sort_unstable();
    let (required, mut names, mut total) = (packs.len() - MAX_PACKS + 2, Vec::new(), 0);
    for (cost, name) in packs {
        if names.len() >= required && cost > total {
            break;
        }
        names.push(name);
        total += cost;
    }
    names
}

fn objects_in(manifest: &Manifest, pack: &str) -> u64 {
    let index = manifest.files.get(&format!("{pack}.idx"));
    index.map_or(0, |&(length, _)| pack_index::object_count(length))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn add_pack(manifest: &mut Manifest, name: &str, size: u64, objects: u64) {
        let files = [("pack", size), ("idx", 1072 + 28 * objects)];
        let named = files.map(|(kind, length)| (format!("{name}.{kind}"), (length, 0)));
        manifest.files.extend(named);
    }

    /// A cache of 30,000 small commits.
    fn long_history() -> Manifest {
        let mut manifest = Manifest {
            repacked_size: 10 * MIB,
            ..Manifest::default()
        };
        add_pack(&mut manifest, "history", 10 * MIB, 120_000);
        manifest
    }

    #[test]
    fn over_many_pushes_an_object_is_merged_a_few_times_and_the_history_never() {
        const PUSHES: u64 = 2000;
        let (mut manifest, mut rewritten) = (long_history(), 0);
        for number in 0..PUSHES {
            add_pack(&mut manifest, &number.to_string(), 400, 4);
            assert!(!needs_pruning(&manifest));
            let names = packs_to_merge(&manifest).into_iter().map(str::to_owned);
            let mut objects = 0;
            for name in names.collect::<Vec<_>>() {
                assert_ne!(name, "history");
                objects += objects_in(&manifest, &name);
                manifest
                    .files
                    .retain(|file, _| !file.starts_with(&format!("{name}.")));
            }
            if objects > 0 {
                add_pack(&mut manifest, &format!("m{number}"), objects * 100, objects);
            }
            rewritten += objects;
            assert!(manifest.packs().count() <= MAX_PACKS);
        }
        assert!(rewritten / (PUSHES * 4) < 8, "{rewritten}");
    }

    #[test]
    fn big_files_do_not_cause_a_long_history_to_be_repacked() {
        let mut manifest = long_history();
        for number in 0..8 {
            add_pack(&mut manifest, &number.to_string(), 4 * MIB, 3);
        }
        assert!(!needs_pruning(&manifest));
        assert!(!packs_to_merge(&manifest).contains(&"history"));
    }

    #[test]
    fn garbage_of_half_the_rest_is_pruned() {
        let mut manifest = long_history();
        manifest.garbage = 3 * MIB;
        assert!(!needs_pruning(&manifest));
        manifest.garbage = 4 * MIB;
        assert!(needs_pruning(&manifest));
    }

    #[test]
    fn a_short_history_is_repacked_when_it_has_grown_by_half() {
        let mut manifest = long_history();
        add_pack(&mut manifest, "history", 10 * MIB, SHORT_HISTORY);
        add_pack(&mut manifest, "new", 6 * MIB, 3);
        assert!(needs_pruning(&manifest));
    }

    #[test]
    fn growth_is_pruned_soon_with_a_depth_and_late_without() {
        let mut manifest = long_history();
        add_pack(&mut manifest, "new", 6 * MIB, 3);
        assert!(!needs_pruning(&manifest));
        assert!(needs_pruning(&Manifest {
            shallow: true,
            ..manifest.clone()
        }));
        add_pack(&mut manifest, "huge", 200 * MIB, 3);
        assert!(needs_pruning(&manifest));
    }
}
