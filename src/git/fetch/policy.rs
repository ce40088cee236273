//! The fetch policy: whether an update goes ahead, and how long it may keep its caller waiting.
//!
//! A *reader* is a process that is answering a request, such as a worker that compiles pillar. It
//! may fetch what it lacks, but it must not hang on a remote, and a crowd of readers must not fetch
//! one after the other. Two types enforce that:
//!
//! - [`FetchPolicy`] decides for one update, from the [`CacheFacts`] that all processes share.
//! - [`LookupBackoff`] is one process's exponential back-off for refs that its caches lack.
//!
//! Nothing here does I/O or reads a clock, so the tests run in simulated time.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::outcome::Outcome;
use crate::git::cache::health::{Failure, FetchHealth};
use crate::git::config::Depth;
use crate::lock::{Holder, State};

/// How long a reader waits if it has nothing to serve. A minion waits 60 seconds for its pillar.
const READER_TIMEOUT: Duration = Duration::from_secs(20);
/// The time in which a healthy remote answers. A reader that has a fallback waits no longer.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long readers leave a remote alone after it has stalled, or after a reader has timed out.
const COOLDOWN: Duration = Duration::from_secs(300);

/// Each pause between two lookups is this many times the last, or the duration of the lookup.
const BACKOFF_FACTOR: u32 = 20;
/// The longest pause between two lookups of one ref.
const MAX_REF_PAUSE: Duration = Duration::from_secs(300);
/// The longest pause in all lookups on a remote, after one that it did not answer.
const MAX_REMOTE_PAUSE: Duration = Duration::from_secs(60);
/// Minions choose the names that are looked up, so only this many back-offs are remembered.
const MAX_BACKOFFS: usize = 1024;

/// Why an update is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FetchReason {
    /// The update interval has passed. An update that is already running is good enough.
    Scheduled,
    /// Someone ran a command and waits for it. An update that is already running may have begun
    /// before their push, so this one runs after it.
    Explicit,
    /// A reader refreshes the cache in passing, whether or not it lacks anything.
    Opportunistic,
    /// A reader has no usable cache.
    EmptyCache,
    /// A reader lacks this ref. There is a fetch only if the remote turns out to have it.
    MissingRef { name: String, has_fallback: bool },
    /// A reader lacks a commit that may lie beyond the cache's depth.
    Unshallow,
    /// Stock Salt's clone at this path is newer than the cache, and is fetched from instead.
    Import(PathBuf),
    /// Something needs stock Salt's clone. The fetch goes there, and leaves the cache alone.
    StockClone {
        folder: PathBuf,
        depth: Option<Depth>,
    },
}

impl FetchReason {
    pub(super) fn is_for_reader(&self) -> bool {
        !matches!(self, Self::Scheduled | Self::Explicit | Self::Import(_))
    }
}

/// What the files in a remote's cache say about its updates, by any process.
#[derive(Clone, Debug, Default)]
pub struct CacheFacts {
    pub health: FetchHealth,
    /// Whether there is a manifest.
    pub is_published: bool,
    /// Whether what is published is not shallow. Only [`FetchReason::Unshallow`] needs this.
    pub has_full_history: bool,
    /// When the whole history was first requested.
    pub full_history_requested: Option<SystemTime>,
    /// When a holder of the update lock last reported progress.
    pub last_progress: Option<SystemTime>,
    /// When a reader last aborted a fetch because it took too long.
    pub last_reader_timeout: Option<SystemTime>,
}

impl CacheFacts {
    /// Whether the update of `holder` has made no progress for longer than a healthy remote needs.
    /// A reader then does not ask the remote, which would hang too.
    pub fn is_hung(&self, holder: &Holder, now: SystemTime) -> bool {
        holder.state == State::Running
            && self.time_without_progress(holder.age, now) > PROBE_TIMEOUT
    }

    /// Whether a reader has lately timed out on a fetch, and no update has succeeded since.
    ///
    /// Other readers then do not try. They would time out in turn, and keep the lock from the
    /// scheduled update, which alone has the time to finish.
    pub fn is_left_to_schedule(&self, now: SystemTime) -> bool {
        self.last_reader_timeout.is_some_and(|time| {
            is_recent(time, COOLDOWN, now) && self.health.last_success < Some(time)
        })
    }

    /// Time since the lock holder last made progress, capped at `span`.
    fn time_without_progress(&self, span: Duration, now: SystemTime) -> Duration {
        let elapsed = self.last_progress.map(|time| now.duration_since(time));
        elapsed.and_then(Result::ok).unwrap_or(span).min(span)
    }

    /// The failure of the last update, if that was a stall.
    fn stall(&self) -> Option<&Failure> {
        self.health.current_failure().filter(|last| last.stalled)
    }

    fn recent_stall(&self, max_age: Duration, now: SystemTime) -> Option<&Failure> {
        self.stall().filter(|last| is_recent(last.at, max_age, now))
    }
}

/// A time in the future is not recent: the clock was set back, and readers must not wait that out.
fn is_recent(time: SystemTime, max_age: Duration, now: SystemTime) -> bool {
    now.duration_since(time).is_ok_and(|age| age < max_age)
}

/// The decisions for one update.
#[derive(Clone, Copy, Debug)]
pub struct FetchPolicy<'a> {
    pub reason: &'a FetchReason,
    /// `hotpath_git_timeout`.
    pub timeout: Duration,
}

impl FetchPolicy<'_> {
    /// How long the transfer may go without progress.
    pub fn stall_limit(&self) -> Duration {
        match self.reason {
            FetchReason::EmptyCache => self.timeout.min(READER_TIMEOUT),
            _ => self.timeout,
        }
    }

    /// The stall limit of an update that has waited for the lock.
    ///
    /// If the update before it stalled, the wait counts against the limit. The remote may be back,
    /// so it gets a try, but the caller does not sit through the whole limit twice.
    pub fn stall_limit_after(&self, facts: &CacheFacts, waited: Duration) -> Duration {
        let limit = self.stall_limit();
        match facts.stall() {
            Some(_) => limit.saturating_sub(waited).max(PROBE_TIMEOUT).min(limit),
            None => limit,
        }
    }

    /// How long a reader waits for a fetch, even one that makes progress.
    pub fn reader_timeout(&self) -> Duration {
        match self.reason {
            FetchReason::MissingRef { has_fallback, .. } if *has_fallback => PROBE_TIMEOUT,
            _ => READER_TIMEOUT,
        }
    }

    /// Whether to go on waiting for the update lock, which `holder` has.
    pub fn keeps_waiting(
        &self,
        facts: &CacheFacts,
        holder: &Holder,
        waited: Duration,
        now: SystemTime,
    ) -> bool {
        if holder.state == State::Manual {
            return false;
        }
        match self.reason {
            FetchReason::Scheduled
            | FetchReason::Opportunistic
            | FetchReason::StockClone { .. } => false,
            // A holder that stalls needs a little longer than its stall limit to release the lock.
            FetchReason::Explicit => {
                facts.time_without_progress(waited, now)
                    < self.timeout.saturating_add(PROBE_TIMEOUT)
            }
            FetchReason::Import(_) => !facts.is_published && waited < READER_TIMEOUT,
            FetchReason::EmptyCache | FetchReason::MissingRef { .. } | FetchReason::Unshallow => {
                waited.max(holder.age) < self.reader_timeout() && facts.stall().is_none()
            }
        }
    }

    /// The outcome for a reader that asked at `asked`, if another update makes its fetch pointless.
    ///
    /// Without this, a crowd of readers would fetch, or hang, one after the other.
    pub fn reusable_outcome(
        &self,
        facts: &CacheFacts,
        asked: SystemTime,
        now: SystemTime,
    ) -> Option<Outcome> {
        let cooldown = match self.reason {
            FetchReason::Scheduled
            | FetchReason::Explicit
            | FetchReason::Import(_)
            | FetchReason::StockClone { .. } => return None,
            FetchReason::Unshallow => {
                return self
                    .skips_unshallow(facts, now)
                    .then_some(Outcome::Unchanged);
            }
            FetchReason::Opportunistic | FetchReason::MissingRef { .. } => COOLDOWN,
            // This reader has nothing to serve, so it tries again sooner.
            FetchReason::EmptyCache => self.timeout,
        };
        if let Some(stall) = facts.recent_stall(cooldown, now) {
            return Some(Outcome::Failed(stall.message.clone()));
        }
        let began = facts.health.last_success?;
        (asked < began && began <= now).then_some(Outcome::Unchanged)
    }

    /// Whether the whole history has arrived, or is left to scheduled updates after a failed try.
    fn skips_unshallow(&self, facts: &CacheFacts, now: SystemTime) -> bool {
        let failure = facts.health.current_failure();
        facts.has_full_history
            || failure.is_some_and(|failure| Some(failure.at) >= facts.full_history_requested)
            || facts.recent_stall(self.timeout, now).is_some()
            || facts.is_left_to_schedule(now)
    }
}

/// Limits how often one process asks remotes for refs that their caches lack.
///
/// The back-off scales with the lookup's duration, so a slow remote is asked rarely. It applies to
/// each ref and, after a lookup that got no answer, to the whole remote.
#[derive(Debug, Default)]
pub struct LookupBackoff {
    /// By cache folder and ref. The entry without a ref is that of the whole remote.
    entries: HashMap<(PathBuf, Option<String>), Backoff>,
    /// Counts the accesses, to find the least recently used entry.
    accesses: u64,
}

#[derive(Debug, Default)]
struct Backoff {
    /// The pause that follows the next answered lookup.
    next_pause: Duration,
    not_before: Option<Instant>,
    /// Start of the current run of lookups that got no answer.
    unanswered_since: Option<SystemTime>,
    last_access: u64,
}

impl Backoff {
    fn is_due(&self, now: Instant) -> bool {
        self.not_before.is_none_or(|time| now >= time)
    }
}

/// A lookup that [`LookupBackoff::begin`] has allowed.
#[derive(Clone, Debug)]
pub struct Lookup {
    cache: PathBuf,
    name: String,
    began: Instant,
    /// The same moment by the wall clock, to compare with the health file.
    asked: SystemTime,
}

impl LookupBackoff {
    /// Allows a lookup of the ref `name`, unless the ref or the remote is backed off.
    pub fn begin(
        &mut self,
        cache: &Path,
        name: &str,
        now: Instant,
        wall_time: SystemTime,
    ) -> Option<Lookup> {
        if !self.entry(cache, Some(name)).is_due(now) {
            return None;
        }
        if !self.entry(cache, None).is_due(now) {
            let entry = self.entry(cache, Some(name));
            entry.unanswered_since.get_or_insert(wall_time);
            return None;
        }
        Some(Lookup {
            cache: cache.to_owned(),
            name: name.to_owned(),
            began: now,
            asked: wall_time,
        })
    }

    /// Records the end of `lookup`. It is `answered` if the remote said whether it has the ref,
    /// and any fetch that followed succeeded.
    pub fn finish(&mut self, lookup: &Lookup, answered: bool, now: Instant) {
        let scaled_duration = now.duration_since(lookup.began) * BACKOFF_FACTOR;
        let entry = self.entry(&lookup.cache, Some(&lookup.name));
        if !answered {
            entry.unanswered_since.get_or_insert(lookup.asked);
            let remote = self.entry(&lookup.cache, None);
            remote.not_before = Some(now + scaled_duration.min(MAX_REMOTE_PAUSE));
            return;
        }
        // The first pause is zero: people ask, notice that they have not pushed, and ask again.
        let pause = entry.next_pause;
        let next_pause = if pause.is_zero() {
            scaled_duration
        } else {
            pause * BACKOFF_FACTOR
        };
        entry.not_before = Some(now + pause);
        entry.next_pause = next_pause.min(MAX_REF_PAUSE);
        entry.unanswered_since = None;
    }

    /// Whether the cache's lack of the ref `name` can be believed: its last lookup was answered, or
    /// an update that began after the lookups started to fail has succeeded.
    pub fn is_conclusive(&mut self, cache: &Path, name: &str, health: &FetchHealth) -> bool {
        let unanswered_since = self.entry(cache, Some(name)).unanswered_since;
        unanswered_since.is_none() || unanswered_since < health.last_success
    }

    fn entry(&mut self, cache: &Path, name: Option<&str>) -> &mut Backoff {
        let key = (cache.to_owned(), name.map(str::to_owned));
        if self.entries.len() >= MAX_BACKOFFS && !self.entries.contains_key(&key) {
            let oldest = self.entries.values().map(|entry| entry.last_access).min();
            self.entries
                .retain(|_, entry| Some(entry.last_access) != oldest);
        }
        self.accesses += 1;
        let entry = self.entries.entry(key).or_default();
        entry.last_access = self.accesses;
        entry
    }
}

#[cfg(test)]
mod tests;
