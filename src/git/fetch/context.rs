//! What the steps of one update share: the remote's settings and cache, and the means to publish.

use std::cell::RefCell;
use std::sync::Arc;

use crate::git::cache::manifest::Manifest;
use crate::git::cache::staging::StagingRepo;
use crate::git::cache::store::Cache;
use crate::git::config::{Depth, Settings};
use crate::git::net::{FetchControl, Transport};
use crate::git::read::blobs;
use crate::git::read::snapshot::Snapshots;
use crate::git::{Error, Result};
use crate::lock::LockGuard;

pub struct Context<'a> {
    pub settings: &'a Settings,
    pub cache: &'a Cache,
    pub control: &'a Arc<FetchControl>,
    pub notices: RefCell<Vec<String>>,
}

impl Context<'_> {
    /// Adds a warning for the operator to the update's report.
    pub fn notice(&self, text: String) {
        self.notices.borrow_mut().push(text);
    }

    pub fn transport(&self) -> Transport<'_> {
        Transport {
            settings: self.settings,
            control: self.control,
            notices: &self.notices,
        }
    }

    /// The depth that applies now. There is none once the whole history has been requested, and
    /// none with submodules, which name their commits by id.
    pub fn depth(&self) -> Option<Depth> {
        let depth = self.settings.depth?;
        let needs_history =
            self.settings.submodules || self.cache.full_history_requested().is_some();
        (!needs_history).then_some(depth)
    }

    /// Publishes `staging` and removes what it replaces, unless the update has been aborted or has
    /// lost its lock.
    pub fn publish(
        &self,
        staging: StagingRepo,
        next: Manifest,
        guard: &LockGuard,
    ) -> Result<Manifest> {
        self.control.check()?;
        if !guard.is_held() {
            return Err(Error::refused("its lock was cleared during the update"));
        }
        let published = self.cache.publish(staging, next)?;
        let _ = blobs::prune_if_due(self.cache, &published);
        self.sweep(Some(&published));
        Ok(published)
    }

    /// Removes what neither `manifest` nor a reader needs. The caller holds the update lock.
    pub fn sweep(&self, manifest: Option<&Manifest>) {
        let snapshots = Snapshots::of(self.cache);
        self.cache.sweep(manifest, || snapshots.has_served_any());
        if let Some(manifest) = manifest {
            snapshots.sweep(manifest);
        }
    }
}
