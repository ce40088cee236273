//! Keeping the cache near the size of the repository, at a cost that follows what changed.
//!
//! Upkeep never fails an update. It publishes only other packs of the same refs, and only after
//! the update has been published. Whatever goes wrong here becomes a notice.

mod garbage;
mod pack_index;
mod policy;
mod refcounts;

use git2::Oid;

use self::refcounts::RefCounts;
use super::manifest::Manifest;
use super::objects::{self, Walk};
use super::store::Incoming;
use super::update::Update;
use super::{Error, Result};
use crate::lock::LockGuard;

/// The upkeep of one update.
pub struct Upkeep<'a> {
    update: &'a Update<'a>,
    before: Option<&'a Manifest>,
    /// If these are not saved, the next update counts the whole history again.
    counts: Option<RefCounts>,
}

impl<'a> Upkeep<'a> {
    /// Notes in `next`, which is about to replace `before`, how much garbage that leaves.
    pub fn prepare(
        update: &'a Update,
        before: Option<&'a Manifest>,
        incoming: &Incoming,
        next: &mut Manifest,
    ) -> Self {
        let counts = garbage::account(&update.remote.store, update.link, before, incoming, next);
        Self {
            update,
            before,
            counts: or_notice(update, "checked for dropped commits", counts),
        }
    }

    /// Follows the publication of `now`. Pruning keeps its refs, and the other objects `wanted`.
    pub fn finish(mut self, mut now: Manifest, wanted: &[Oid], hold: &LockGuard) {
        let update = self.update;
        if let Some(before) = self.before {
            let has_new_depth = now.shallow && !before.shallow;
            if has_new_depth || policy::needs_pruning(&now) {
                let pruned = self.prune(&mut now, wanted, hold);
                or_notice(update, "repacked", pruned);
            }
            // Also if pruning has failed: a merge needs less room, and bounds the descriptors.
            or_notice(update, "repacked", self.merge(&mut now, hold));
        }
        if let Some(counts) = &self.counts {
            let saved = garbage::save(&update.remote.store, &now, counts);
            or_notice(update, "checked for dropped commits", saved);
        }
    }

    fn prune(&mut self, now: &mut Manifest, wanted: &[Oid], hold: &LockGuard) -> Result<()> {
        let (remote, link) = (self.update.remote, self.update.link);
        let folder = remote.store.repository(now);
        // Without this check, every push would repack the history only to fill the disk.
        let needed = now.tidy_size.min(now.size().saturating_sub(now.garbage));
        if let Ok(disk) = rustix::fs::statvfs(&folder)
            && disk.f_blocks > 0
            && disk.f_bavail.saturating_mul(disk.f_frsize) < needed
        {
            let folder = remote.store.folder().display();
            return Err(Error::Refused(format!(
                "that needs about {needed} bytes free in {folder}"
            )));
        }

        let (source, nothing) = (objects::open(&folder)?, objects::empty()?);
        let mut walk = Walk::new(&source, &nothing, link)
            .with_submodules(remote.settings.submodules)
            .with_depth(remote.depth().filter(|_| now.shallow));
        let incoming = Incoming::new(&remote.store)?;
        let odb = source.odb()?;
        let others = wanted.iter().filter(|&&id| objects::has(&odb, id));
        let roots = now.refs.values().chain(others).copied();
        let mut pack = source.packbuilder()?;
        walk.from(roots, |id, path| Ok(pack.insert_object(id, path)?))?;
        objects::write(pack, &incoming.packs())?;
        let counts = garbage::count_all(&objects::open(incoming.folder())?, link, now)?;
        let next = Manifest {
            tidy_size: 0,
            garbage: 0,
            ..now.clone()
        };
        *now = self.update.publish(incoming, next, hold)?;
        self.counts = Some(counts);
        Ok(())
    }

    fn merge(&self, now: &mut Manifest, hold: &LockGuard) -> Result<()> {
        let names = policy::packs_to_merge(now);
        if names.is_empty() {
            return Ok(());
        }
        let store = &self.update.remote.store;
        let (merged, incoming) = (Incoming::new(store)?, Incoming::new(store)?);
        for (name, _) in now.packs() {
            let into = if names.contains(&name) {
                &merged
            } else {
                &incoming
            };
            into.adopt(&store.repository(now), name)?;
        }
        let source = objects::open(merged.folder())?;
        let kept = objects::open(incoming.folder())?;
        let (source_odb, kept_odb, mut ids) = (source.odb()?, kept.odb()?, Vec::new());
        source_odb.foreach(|&id| {
            // A fetched pack holds copies of the older objects that its deltas build on.
            ids.extend(Some(id).filter(|&id| !objects::has(&kept_odb, id)));
            true
        })?;
        // The walk only finds the objects' paths, which make for better deltas, so it may fail.
        let mut pack = source.packbuilder()?;
        let commits = ids
            .iter()
            .filter(|&&id| objects::is_commit(&source_odb, id));
        let _ = Walk::new(&source, &kept, self.update.link).from(commits.copied(), |id, path| {
            Ok(pack.insert_object(id, path)?)
        });
        for id in ids {
            pack.insert_object(id, None)?;
        }
        objects::write(pack, &incoming.packs())?;
        *now = self.update.publish(incoming, now.clone(), hold)?;
        Ok(())
    }
}

fn or_notice<T>(update: &Update, task: &str, result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error| update.notice(format!("its cache could not be {task}: {error}")))
        .ok()
}
