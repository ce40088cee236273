//! Garbage collection, like `git gc --auto`: merging small packs, and pruning unreachable objects.
//!
//! It keeps the cache near the size of the repository, at a cost that is proportional to what
//! changed. It runs after the update has been published, and publishes the same refs again with
//! other packs. So it never fails an update: each error becomes a notice.

mod garbage;
mod pack_index;
mod refcounts;
mod thresholds;

use git2::Oid;

use self::refcounts::RefCounts;
use super::context::Context;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::objects::{self, Walk};
use crate::git::cache::staging::StagingRepo;
use crate::git::{Error, Result};
use crate::lock::LockGuard;

/// The garbage collection that follows one update.
pub struct GcTask<'a> {
    context: &'a Context<'a>,
    before: Option<&'a Manifest>,
    /// The counts to save. If they are not saved, the next update counts the whole history again.
    counts: Option<RefCounts>,
}

impl<'a> GcTask<'a> {
    /// Adds to `next`, which is about to replace `before`, an estimate of the garbage that this
    /// leaves.
    pub fn prepare(
        context: &'a Context,
        before: Option<&'a Manifest>,
        staging: &StagingRepo,
        next: &mut Manifest,
    ) -> Self {
        let counts = garbage::account(context, before, staging, next);
        Self {
            context,
            before,
            counts: or_notice(context, "checked for dropped commits", counts),
        }
    }

    /// Runs after the publication. Pruning keeps what is reachable from the refs or from `roots`.
    pub fn finish(mut self, mut published: Manifest, roots: &[Oid], guard: &LockGuard) {
        let context = self.context;
        if let Some(before) = self.before {
            let has_new_depth = published.shallow && !before.shallow;
            if has_new_depth || thresholds::needs_pruning(&published) {
                let pruned = self.prune(&mut published, roots, guard);
                or_notice(context, "repacked", pruned);
            }
            // This runs even if pruning has failed: a merge needs less space, and bounds the number
            // of open packs.
            or_notice(context, "repacked", self.merge(&mut published, guard));
        }
        if let Some(counts) = &self.counts {
            let saved = garbage::save(context.cache, &published, counts);
            or_notice(context, "checked for dropped commits", saved);
        }
    }

    /// Writes everything that is reachable into one new pack, and publishes that.
    fn prune(&mut self, published: &mut Manifest, roots: &[Oid], guard: &LockGuard) -> Result<()> {
        let context = self.context;
        let folder = context.cache.repository_folder(published);
        // Without this check, every push would repack the history only to fill the disk.
        let needed = published
            .repacked_size
            .min(published.size().saturating_sub(published.garbage));
        if let Ok(disk) = rustix::fs::statvfs(&folder)
            && disk.f_blocks > 0
            && disk.f_bavail.saturating_mul(disk.f_frsize) < needed
        {
            let folder = context.cache.folder().display();
            return Err(Error::Refused(format!(
                "that needs about {needed} bytes free in {folder}"
            )));
        }

        let (source, nothing) = (objects::open(&folder)?, objects::empty()?);
        let mut walk = Walk::new(&source, &nothing, || context.control.step())
            .with_submodules(context.settings.submodules)
            .with_depth(context.depth().filter(|_| published.shallow));
        let staging = context.cache.create_staging()?;
        let odb = source.odb()?;
        let others = roots.iter().filter(|&&id| objects::has(&odb, id));
        let all_roots = published.refs.values().chain(others).copied();
        let mut pack = source.packbuilder()?;
        walk.run(all_roots, |id, path| Ok(pack.insert_object(id, path)?))?;
        objects::write_pack(pack, &staging.packs())?;
        let counts = garbage::count_all(
            &objects::open(staging.folder())?,
            context.control,
            published,
        )?;
        let next = Manifest {
            repacked_size: 0,
            garbage: 0,
            ..published.clone()
        };
        *published = self.context.publish(staging, next, guard)?;
        self.counts = Some(counts);
        Ok(())
    }

    /// Combines the smallest packs into one, if there are too many. Unreachable objects are kept.
    fn merge(&self, published: &mut Manifest, guard: &LockGuard) -> Result<()> {
        let names = thresholds::packs_to_merge(published);
        if names.is_empty() {
            return Ok(());
        }
        let cache = self.context.cache;
        let (merged, staging) = (cache.create_staging()?, cache.create_staging()?);
        for (name, _) in published.packs() {
            let into = if names.contains(&name) {
                &merged
            } else {
                &staging
            };
            into.link_pack(&cache.repository_folder(published), name)?;
        }
        let source = objects::open(merged.folder())?;
        let kept = objects::open(staging.folder())?;
        let (source_odb, kept_odb, mut ids) = (source.odb()?, kept.odb()?, Vec::new());
        source_odb.foreach(|&id| {
            // A fetched pack has copies of the older objects on which its deltas build. Skip those.
            ids.extend(Some(id).filter(|&id| !objects::has(&kept_odb, id)));
            true
        })?;
        // The walk only supplies the objects' paths, which give better deltas, so its errors are
        // ignored.
        let mut pack = source.packbuilder()?;
        let commits = ids
            .iter()
            .filter(|&&id| objects::is_commit(&source_odb, id));
        let _ = Walk::new(&source, &kept, || self.context.control.step())
            .run(commits.copied(), |id, path| {
                Ok(pack.insert_object(id, path)?)
            });
        for id in ids {
            pack.insert_object(id, None)?;
        }
        objects::write_pack(pack, &staging.packs())?;
        *published = self.context.publish(staging, published.clone(), guard)?;
        Ok(())
    }
}

fn or_notice<T>(context: &Context, task: &str, result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error| context.notice(format!("its cache could not be {task}: {error}")))
        .ok()
}
