//! What the broker tells of itself, and when it calls itself overloaded.
//!
//! It does no I/O and reads no clock.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a wait counts as recent.
const RECENT: Duration = Duration::from_secs(60);

/// Overload begins once some request has always been waiting `LONG_WAIT`, for `ONSET`.
const LONG_WAIT: Duration = Duration::from_secs(1);
const ONSET: Duration = Duration::from_secs(5);
/// It ends once none has been waiting `SHORT_WAIT`, for `RECOVERY`.
const SHORT_WAIT: Duration = Duration::from_millis(500);
const RECOVERY: Duration = Duration::from_secs(10);

/// Counts since the broker began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub requests: u64,
    pub skipped: u64,
    pub joined: u64,
    pub records_refused: u64,
    pub workers_lost: u64,
    pub connections_refused: u64,
}

/// A snapshot. `_broker/report.py` says what each figure means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    pub peers: usize,
    pub workers: usize,
    pub busy_workers: usize,
    pub queued: usize,
    pub oldest_wait: Duration,
    pub recent_wait: Duration,
    pub memory: usize,
    pub memory_limit: usize,
    pub disk: usize,
    pub is_overloaded: bool,
    pub totals: Totals,
}

/// The longest wait of the last minute.
#[derive(Debug, Default)]
pub struct RecentWaits {
    since_last_sample: Duration,
    samples: VecDeque<(Instant, Duration)>,
}

impl RecentWaits {
    pub fn note(&mut self, wait: Duration) {
        self.since_last_sample = self.since_last_sample.max(wait);
    }

    pub fn sample(&mut self, now: Instant) -> Duration {
        let latest = std::mem::take(&mut self.since_last_sample);
        (self.samples).retain(|&(at, wait)| now - at < RECENT && wait > latest);
        self.samples.push_back((now, latest));
        self.samples[0].1
    }
}

/// Tells a standing queue from a burst, and does not flap.
#[derive(Debug, Default)]
pub struct Overload {
    is_on: bool,
    /// Since when every sample has spoken for a change.
    doubted_since: Option<Instant>,
}

impl Overload {
    /// Takes how long the oldest request has waited for a worker or for memory.
    pub fn sample(&mut self, now: Instant, wait: Duration) -> bool {
        let (is_doubted, patience) = if self.is_on {
            (wait < SHORT_WAIT, RECOVERY)
        } else {
            (wait >= LONG_WAIT, ONSET)
        };
        self.doubted_since = is_doubted.then(|| self.doubted_since.unwrap_or(now));
        let has_changed = |since: &mut Instant| now - *since >= patience;
        self.is_on ^= self.doubted_since.take_if(has_changed).is_some();
        self.is_on
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the verdict changes, given one wait in milliseconds for each second.
    fn changes(waits: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let (start, mut overload) = (Instant::now(), Overload::default());
        let mut changes = Vec::new();
        for (second, wait) in (0..).zip(waits) {
            let now = start + Duration::from_secs(second);
            if overload.sample(now, Duration::from_millis(wait)) != (changes.len() % 2 == 1) {
                changes.push(second);
            }
        }
        changes
    }

    #[test]
    fn bursts_are_not_overload() {
        assert!(changes([0, 1000, 2000, 3000, 4000, 5000].repeat(100)).is_empty());
    }

    #[test]
    fn a_standing_queue_is_one_overload_however_it_wavers() {
        let wavering = [0, 0, 0, 700, 0, 1500].repeat(100);
        let waits = [&[2000; 6][..], &wavering, &[0; 60]].concat();
        assert_eq!(changes(waits), [5, 616]);
    }

    #[test]
    fn a_wait_is_recent_for_a_minute() {
        let (start, mut waits) = (Instant::now(), RecentWaits::default());
        let mut sample = |second, wait| {
            waits.note(Duration::from_secs(wait));
            waits.note(Duration::ZERO);
            waits.sample(start + Duration::from_secs(second)).as_secs()
        };
        let history = [(0, 1), (1, 9), (30, 4), (60, 0), (61, 0), (90, 0)];
        let longest = history.map(|(second, wait)| sample(second, wait));
        assert_eq!(longest, [1, 9, 9, 9, 4, 0]);
    }
}
