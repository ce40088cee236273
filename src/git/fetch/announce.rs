//! Leaves a record of each change in the master's spool, for the event `salt/hotpath/git/updated`.
//!
//! A record is written before the publication, as `<time>-<entry>-<cache>.<generation>.pending`,
//! and renamed after it. If the process is killed in between, the next update sees from the
//! manifest's generation whether the change took place. The update lock keeps the records in
//! order. `_monitoring/git_changes.py` reads them.

use std::cell::LazyCell;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use fs_err::os::unix::fs::OpenOptionsExt;
use fs_err::{self as fs, File};
use git2::Oid;

use super::changes::{Comparison, RefChange, State, View};
use super::context::Context;
use crate::git::Result;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::staging::StagingRepo;
use crate::git::cache::store::Cache;
use crate::git::read::by_id::SignedIds;
use crate::git::read::link_index::LinkIndex;
use crate::git::read::tree::Trees;
use crate::lock::LockGuard;

const FORMAT: &str = "hotpath-git-change 1";
/// With this many files in the spool, an entry's further changes share one record with no refs.
const MAX_WAITING: usize = 1000;

/// One entry of the config that is served from the cache.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Copied into the record, for its reader.
    pub label: String,
    pub views: Vec<View>,
}

/// Where an update announces its changes, and for which entries. The default announces nothing.
#[derive(Clone, Debug, Default)]
pub struct Announcer {
    pub spool: PathBuf,
    /// The extension that a record gets once its change is published.
    pub extension: String,
    pub entries: Vec<Entry>,
}

impl Announcer {
    /// As [`Context::publish`], and announces how `next` differs from what is published.
    pub(super) fn publish(
        &self,
        context: &Context,
        staging: StagingRepo,
        next: Manifest,
        guard: &LockGuard,
    ) -> Result<Manifest> {
        if !self.entries.is_empty()
            && let Err(error) = self.record(context, &staging, &next)
        {
            context.notice(format!("no event will say what changed: {error}"));
        }
        let published = context.publish(staging, next, guard)?;
        self.settle(context.cache);
        Ok(published)
    }

    /// Releases the cache's pending records if their change is published, and else removes them.
    /// The caller holds the update lock.
    pub(super) fn settle(&self, cache: &Cache) {
        if self.entries.is_empty() {
            return;
        }
        let (own, published) = (cache_name(cache), LazyCell::new(|| cache.manifest()));
        for file in fs::read_dir(&self.spool).into_iter().flatten().flatten() {
            let name = file.file_name();
            if let Some(name) = name.to_string_lossy().strip_suffix(".pending")
                && let Some((stem, generation)) = name.split_once('.')
                && stem.ends_with(&own)
                && let Ok(published) = &*published
            {
                let current = published.as_ref().map(|manifest| &*manifest.generation);
                let _ = if current == Some(generation) {
                    let released = format!("{stem}.{}", self.extension);
                    fs::rename(file.path(), self.spool.join(released))
                } else {
                    fs::remove_file(file.path())
                };
            }
        }
    }

    fn record(&self, context: &Context, staging: &StagingRepo, next: &Manifest) -> Result<()> {
        let (cache, submodules) = (context.cache, context.settings.submodules);
        let old = cache.manifest()?;
        if old
            .as_ref()
            .is_some_and(|old| old.generation == next.generation)
        {
            return Ok(());
        }
        let state = |manifest, folder: &Path| -> Result<State> {
            let mut trees = Trees::open(folder, submodules)?;
            trees.signed_ids = SignedIds::of(cache, manifest);
            Ok(State { manifest, trees })
        };
        // With submodules, a tree's id does not say which links it has: that depends on the cache.
        let links_file = (!submodules).then(|| cache.folder().join("links"));
        let old = old
            .as_ref()
            .map(|old| state(old, &cache.repository_folder(old)));
        let mut comparison = Comparison {
            old: old.transpose()?,
            new: state(next, staging.folder())?,
            links: (links_file.as_deref().map(LinkIndex::load)).unwrap_or_default(),
        };
        let is_full = fs::read_dir(&self.spool)?.count() >= MAX_WAITING;
        let time = SystemTime::now().duration_since(UNIX_EPOCH);
        let time = time.unwrap_or_default();
        for (index, entry) in self.entries.iter().enumerate() {
            let (mut changes, mut is_truncated) = comparison.run(&entry.views);
            if changes.is_empty() {
                continue;
            }
            let mut order = format!("{:020}", time.as_nanos());
            if is_full {
                (order, changes, is_truncated) = ("overflow".into(), Vec::new(), true);
            }
            let name = format!("{order}-{index}-{}.{}", cache_name(cache), next.generation);
            let rows: Vec<_> = changes.iter().map(row).collect();
            let record = (FORMAT, time.as_secs_f64(), &entry.label, rows, is_truncated);
            let bytes = rmp_serde::to_vec(&record).map_err(io::Error::other)?;
            write_private(&self.spool.join(name + ".pending"), &bytes)?;
        }
        if let Some(file) = links_file {
            let _ = comparison.links.save(&file);
        }
        Ok(())
    }
}

/// The role and the hash, which together tell a cache from all others.
fn cache_name(cache: &Cache) -> String {
    let names = cache.folder().iter().rev().take(2);
    let names: Vec<_> = names.map(|name| name.to_string_lossy()).collect();
    names.join("-")
}

fn row(change: &RefChange) -> impl serde::Serialize {
    let [old, new] = [change.old, change.new].map(|id| id.as_ref().map(Oid::to_string));
    let names = (change.view, &change.requested, &change.serving);
    (names, old, new, &change.paths, change.is_truncated)
}

/// Leaves no file if it fails.
fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut options = File::options();
    options.write(true).create_new(true).mode(0o600);
    let written = io::Write::write_all(&mut options.open(path)?, bytes);
    written.inspect_err(|_| drop(fs::remove_file(path)))
}
