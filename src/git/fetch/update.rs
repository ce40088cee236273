//! One update of one remote, from taking the lock to publishing.
//!
//! This file does the I/O. Whether to fetch and how long to wait is decided in [`super::policy`].

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::announce::Announcer;
use super::context::Context;
use super::download::{self, Download};
use super::gc::GcTask;
use super::outcome::{FetchReport, Outcome};
use super::policy::{CacheFacts, FetchPolicy, FetchReason, PROBE_TIMEOUT};
use super::verify::{self, Moves, Trust};
use super::{shallow, short_listing, submodules};
use crate::git::cache::health::{Failure, HealthChange};
use crate::git::cache::manifest::Manifest;
use crate::git::cache::objects;
use crate::git::cache::staging::StagingRepo;
use crate::git::cache::store::Cache;
use crate::git::cache::verification::Refusals;
use crate::git::config::Settings;
use crate::git::error::with_path;
use crate::git::fs::unique_name;
use crate::git::net::FetchControl;
use crate::git::spec::redact::without_login;
use crate::git::spec::refspec::{Refs, Refspecs, Selection};
use crate::git::spec::url::Address;
use crate::git::{Error, Result};
use crate::lock::{Attempt, Holder, Lock, LockGuard};

const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// An update to be run: of which remote, and why.
pub struct FetchJob {
    pub settings: Arc<Settings>,
    pub cache: Cache,
    pub reason: FetchReason,
    pub announcer: Announcer,
}

impl FetchJob {
    pub(super) fn policy(&self) -> FetchPolicy<'_> {
        FetchPolicy {
            reason: &self.reason,
            timeout: self.settings.timeout,
        }
    }

    pub(super) fn run(&self, control: &Arc<FetchControl>) -> FetchReport {
        let update = Update {
            job: self,
            refspecs: self.refspecs(&self.settings.refspecs),
            context: Context {
                settings: &self.settings,
                cache: &self.cache,
                control,
                notices: RefCell::default(),
            },
            health_change: Cell::default(),
            dead_holder: Cell::default(),
            refusals: RefCell::default(),
        };
        let outcome = update.run();
        let sanitize = |message: String| self.settings.sanitize(&message);
        let notices = update.context.notices.take();
        FetchReport {
            outcome: outcome.unwrap_or_else(|error| Outcome::Failed(sanitize(error.to_string()))),
            notices: notices.into_iter().map(sanitize).collect(),
            health_change: update.health_change.get(),
            dead_holder: update.dead_holder.take(),
            refusals: update.refusals.take(),
        }
    }

    /// With signers, annotated tags are fetched too, since they may hold the signature.
    fn refspecs(&self, specs: &[impl AsRef<str>]) -> Refspecs {
        Refspecs::parse(specs).with_tag_objects(self.cache.signers().is_some())
    }

    /// Writes the result to the health file, unless it says nothing about the remote.
    ///
    /// `duration` is how long the update held the lock. A failure to write is ignored.
    pub(super) fn record_result(
        &self,
        duration: Duration,
        error: Option<&Error>,
    ) -> Option<HealthChange> {
        if self.settings.is_guest || matches!(self.reason, FetchReason::StockClone { .. }) {
            return None;
        }
        // A duration of zero means that the update never had the lock, and so aborted no fetch.
        if matches!(error, Some(Error::ReaderTimeout)) && !duration.is_zero() {
            self.cache.record_reader_timeout();
        }
        if matches!(error, Some(Error::ReaderTimeout | Error::Cancelled)) {
            return None;
        }
        let failure = error.map(|error| Failure {
            message: self.settings.sanitize(&error.to_string()),
            stalled: matches!(error, Error::Stalled(_)),
            at: SystemTime::now(),
        });
        self.cache.record_health(duration, failure).ok()?
    }
}

/// The state of a running [`FetchJob`].
struct Update<'a> {
    job: &'a FetchJob,
    refspecs: Refspecs,
    context: Context<'a>,
    health_change: Cell<Option<HealthChange>>,
    dead_holder: Cell<Option<Holder>>,
    refusals: RefCell<Refusals>,
}

/// What an update starts from, once it holds the lock.
#[derive(Clone, Copy)]
struct Start<'a> {
    published: Option<&'a Manifest>,
    /// `None` if the remote has no signers.
    trust: Option<&'a Trust<'a>>,
    guard: &'a LockGuard,
}

impl Update<'_> {
    fn run(&self) -> Result<Outcome> {
        let Context { cache, control, .. } = self.context;
        let reader_timeout = self.job.policy().reader_timeout();
        match &self.job.reason {
            FetchReason::MissingRef { name, .. } => {
                let start = Instant::now();
                control.set_deadline(start + PROBE_TIMEOUT);
                if let Some(outcome) = self.probe(name)? {
                    return Ok(outcome);
                }
                if self.facts().is_left_to_schedule(SystemTime::now()) {
                    return Err(Error::ReaderTimeout);
                }
                control.set_deadline(start + reader_timeout);
            }
            FetchReason::Unshallow => {
                cache.request_full_history()?;
                control.set_deadline(Instant::now() + reader_timeout);
            }
            FetchReason::StockClone { folder, depth } => {
                self.context.transport().fetch_into_clone(folder, *depth)?;
                return Ok(Outcome::Changed);
            }
            _ => {}
        }

        let locked = self.take_lock();
        let guard = match locked.inspect_err(|error| self.record_result(Some(error)))? {
            ControlFlow::Continue(guard) => guard,
            ControlFlow::Break(outcome) => return Ok(outcome),
        };
        control.mark_locked();
        self.job.announcer.settle(cache);
        let result = self.verify_and_sync(&guard);
        if let FetchReason::Import(_) = &self.job.reason {
            cache.record_import();
            return result;
        }
        // The result is recorded while the lock is held, because the next holder acts on it.
        self.record_result(result.as_ref().err());
        result
    }

    fn record_result(&self, error: Option<&Error>) {
        let duration = self.context.control.time_locked();
        let change = self.job.record_result(duration, error);
        self.health_change.set(change);
    }

    /// Reads what the policy needs. Read the clock after this, so that no fact lies in the future.
    fn facts(&self) -> CacheFacts {
        let cache = self.context.cache;
        CacheFacts {
            health: cache.health(),
            is_published: match (&self.job.reason, cache.signers()) {
                // Without a manifest there is nothing to verify, and so nothing to wait for.
                (FetchReason::Import(source), Some(_)) if source == cache.folder() => {
                    cache.manifest_version().is_none() || cache.refused_refs().is_some()
                }
                (FetchReason::Import(_), Some(_)) => cache.refused_refs().is_some(),
                _ => cache.manifest_version().is_some(),
            },
            // A manifest can be large, and no other reason needs it.
            has_full_history: self.job.reason == FetchReason::Unshallow
                && matches!(cache.manifest(), Ok(Some(manifest)) if !manifest.shallow),
            full_history_requested: cache.full_history_requested(),
            last_progress: cache.last_progress(),
            last_reader_timeout: cache.last_reader_timeout(),
        }
    }

    /// The outcome of another update that makes this one, requested at `asked`, pointless.
    fn reusable_outcome(&self, asked: SystemTime) -> Option<Outcome> {
        // This spares the frequent scheduled updates the reading of the facts.
        if !self.job.reason.is_for_reader() {
            return None;
        }
        let policy = self.job.policy();
        policy.reusable_outcome(&self.facts(), asked, SystemTime::now())
    }

    fn update_lock(&self) -> Result<Lock> {
        let Context {
            cache, settings, ..
        } = self.context;
        Ok(cache.update_lock(settings.global_lock)?)
    }

    /// Lists the remote's refs without the lock. `None` means that `name` needs a fetch.
    ///
    /// So a ref that does not exist costs a reader neither a wait for the lock nor a fetch.
    fn probe(&self, name: &str) -> Result<Option<Outcome>> {
        if let Some(outcome) = self.reusable_outcome(SystemTime::now()) {
            return Ok(Some(outcome));
        }
        let lock = self.update_lock()?;
        let holder = lock.holder();
        if let Some(holder) = holder.map_err(|error| with_path(lock.path(), &error))?
            && self.facts().is_hung(&holder, SystemTime::now())
        {
            return Ok(Some(Outcome::Locked(holder)));
        }
        let address = self
            .context
            .transport()
            .resolve(&self.context.settings.url)?;
        let selection = download::list_refs(&self.context, &address, &self.refspecs)?;
        let published = self.context.cache.manifest()?;
        let has_changed =
            published.is_none_or(|manifest| manifest.fingerprint != self.fingerprint(&selection));
        let needs_fetch = has_changed && selection.may_provide(name);
        Ok((!needs_fetch).then_some(Outcome::Unchanged))
    }

    /// Waits for the update lock for as long as the policy allows. `Break` ends the update.
    fn take_lock(&self) -> Result<ControlFlow<Outcome, LockGuard>> {
        let (policy, control, lock) =
            (self.job.policy(), self.context.control, self.update_lock()?);
        let (asked, start) = (SystemTime::now(), Instant::now());
        let mut has_waited = false;
        let guard = loop {
            let attempt = lock.acquire()?;
            if let Attempt::Taken(guard) = &attempt {
                self.dead_holder.set(guard.predecessor().cloned());
            }
            if let Some(outcome) = self.reusable_outcome(asked) {
                return Ok(ControlFlow::Break(outcome));
            }
            let holder = match attempt {
                Attempt::Taken(guard) => break guard,
                Attempt::Busy(holder) => holder,
            };
            if !policy.keeps_waiting(&self.facts(), &holder, start.elapsed(), SystemTime::now()) {
                return Ok(ControlFlow::Break(Outcome::Locked(holder)));
            }
            control.check()?;
            thread::sleep(LOCK_RETRY_INTERVAL);
            has_waited = true;
        };
        if has_waited {
            control.shorten_stall_limit(policy.stall_limit_after(&self.facts(), start.elapsed()));
        }
        Ok(ControlFlow::Continue(guard))
    }

    /// Applies any change of the signers to what is published, and then fetches or imports.
    fn verify_and_sync(&self, guard: &LockGuard) -> Result<Outcome> {
        let trust = Trust::read(&self.context)?;
        let (mut published, mut has_changed) = (self.context.cache.manifest()?, false);
        if let Some(old) = &published {
            self.refusals
                .replace(Refusals::standing(old.refused_refs()));
            if let Some(trust) = &trust
                && let Some((staging, next)) = trust.reverify(old)?
            {
                let new = self.publish(staging, next, guard)?;
                has_changed = new.refs != old.refs || !self.context.cache.may_serve(old);
                published = Some(new);
            }
        }
        let start = Start {
            published: published.as_ref(),
            trust: trust.as_ref(),
            guard,
        };
        let outcome = match &self.job.reason {
            FetchReason::Import(clone) => self.import(clone, start)?,
            _ => self.fetch(start)?,
        };
        Ok(match outcome {
            Outcome::Unchanged if has_changed => Outcome::Changed,
            outcome => outcome,
        })
    }

    fn fetch(&self, start: Start) -> Result<Outcome> {
        let context = &self.context;
        let address = context.transport().resolve(&context.settings.url)?;
        let sync = || self.sync_from(&address, &self.refspecs, start);
        match sync() {
            Err(error) if shallow::is_unsupported(&error) => {
                context.notice("its server knows no depth, so the whole history is fetched".into());
                context.cache.request_full_history()?;
                sync()
            }
            result => result,
        }
    }

    /// Fills the cache from stock Salt's `clone` of the same remote.
    fn import(&self, clone: &Path, start: Start) -> Result<Outcome> {
        // Importing the cache itself only verifies it.
        if clone == self.context.cache.folder() {
            return Ok(Outcome::Unchanged);
        }
        // A named remote keeps its folder in stock's cache when its URL changes.
        let config = git2::Config::open(&clone.join("config"))?;
        let origin = without_login(&config.get_string("remote.origin.url")?);
        if origin != without_login(&self.context.settings.url) {
            return Ok(Outcome::Unchanged);
        }
        let same_names = self.job.refspecs(&[
            "refs/remotes/origin/*:refs/remotes/origin/*",
            "refs/tags/*:refs/tags/*",
            "^HEAD",
        ]);
        self.sync_from(&Address::Local(clone.to_owned()), &same_names, start)
    }

    /// Makes the cache match the repository at `address`, and publishes it if the refs differ.
    fn sync_from(&self, address: &Address, refspecs: &Refspecs, start: Start) -> Result<Outcome> {
        let (context, cache) = (&self.context, self.context.cache);
        let is_import = matches!(self.job.reason, FetchReason::Import(_));
        let (published, guard) = (start.published, start.guard);
        context.sweep(published);
        let intact = published.filter(|found| cache.is_intact(found));
        if intact.is_none() && cache.manifest_version().is_some() {
            context.notice("its cache is damaged, so it is fetched anew".into());
        }

        // `base` is the publication to build on. Only a shallow fetch can build on a shallow one.
        let mut depth = context.depth().filter(|_| !is_import);
        let mut base = intact.filter(|intact| !intact.shallow || depth.is_some());
        let (mut listed, mut previous_tips) = (None, Vec::new());
        if base.is_some() || depth.is_some() {
            let selection = self.list_refs(address, refspecs)?;
            if selection.needs_history() {
                (depth, base) = (None, base.filter(|base| !base.shallow));
            }
            if let Some(base) = base {
                if base.fingerprint == self.fingerprint(&selection) {
                    return Ok(Outcome::Unchanged);
                }
                previous_tips = verify::previous_tips(base, &selection);
            }
            listed = Some(selection);
        }

        let staging = cache.create_staging()?;
        if let Some(base) = base {
            staging.link_all_packs(&cache.repository_folder(base))?;
        }
        let download = Download {
            address,
            refspecs,
            depth,
            listed,
            previous_tips,
        };
        let selection = download.run(context, &staging)?;
        let mut gc_roots: Vec<_> = selection.wanted.values().copied().collect();
        let mut next = Manifest {
            fingerprint: self.fingerprint(&selection),
            shallow: match address {
                Address::Local(clone) if is_import => clone.join("shallow").exists(),
                _ => depth.is_some(),
            },
            default_branch: selection.default_branch.clone(),
            verification: None,
            ..base.cloned().unwrap_or_default()
        };
        if let Some(trust) = start.trust {
            let targets = selection.followed.into_iter().chain(selection.wanted);
            trust.choose_refs(
                targets.collect(),
                Moves::Allowed,
                published,
                &staging,
                &mut next,
            )?;
        } else {
            next.refs = refs_to_commits(selection, base, &staging)?;
        }
        let mut changed = false;
        if context.settings.submodules && is_import {
            // Stock's clone has no submodules, so the next update must not be skipped.
            next.fingerprint.clear();
        } else if context.settings.submodules {
            let chosen = next.refs.clone();
            changed |=
                submodules::fetch_missing(context, &staging, &mut next, base, &mut gc_roots)?;
            verify::restore_tags(base, &chosen, &mut next);
        }
        gc_roots.extend(
            next.verification
                .iter()
                .flat_map(|found| found.tags.values()),
        );
        changed |= intact.is_none_or(|old| {
            (&old.refs, &old.default_branch) != (&next.refs, &next.default_branch)
        });
        if changed || base.is_none() {
            next.generation = unique_name();
        }

        let gc = GcTask::prepare(context, base, &staging, &mut next);
        gc.finish(self.publish(staging, next, guard)?, &gc_roots, guard);
        Ok(if changed {
            Outcome::Changed
        } else {
            Outcome::Unchanged
        })
    }

    fn list_refs(&self, address: &Address, refspecs: &Refspecs) -> Result<Selection> {
        let Address::Verbatim(url) = address else {
            return download::list_refs(&self.context, address, refspecs);
        };
        let is_scheduled = self.job.reason == FetchReason::Scheduled;
        let advertised = short_listing::list_refs(&self.context, url, refspecs, is_scheduled)?;
        Ok(refspecs.select(&advertised))
    }

    /// Each publication that may move a ref goes through here.
    fn publish(&self, staging: StagingRepo, next: Manifest, guard: &LockGuard) -> Result<Manifest> {
        let announcer = &self.job.announcer;
        let published = announcer.publish(&self.context, staging, next, guard)?;
        self.refusals.borrow_mut().after = published.refused_refs();
        Ok(published)
    }

    /// The value of [`Manifest::fingerprint`] after a complete update to `selection`.
    fn fingerprint(&self, selection: &Selection) -> String {
        let suffix = if self.context.settings.submodules {
            submodules::COMPLETE_SUFFIX
        } else {
            '0'
        };
        // Once the signers are removed, the fingerprint differs, so the refused refs are published.
        let prefix = self.context.cache.signers().map_or("", |_| "v");
        format!("{prefix}{}{suffix}", selection.fingerprint())
    }
}

/// The selected refs that point to a commit in `staging`. Other refs cannot be saltenvs.
fn refs_to_commits(
    selection: Selection,
    base: Option<&Manifest>,
    staging: &StagingRepo,
) -> Result<Refs> {
    let repository = objects::open(staging.folder())?;
    let odb = repository.odb()?;
    let old_tips = base.map(Manifest::tips).unwrap_or_default();
    let refs = selection.followed.into_iter().chain(selection.wanted);
    Ok(refs
        .filter(|&(_, id)| old_tips.contains(&id) || objects::is_commit(&odb, id))
        .collect())
}
