//! The broker's statistics, and the detection of overload.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a wait counts as recent.
const RECENT: Duration = Duration::from_secs(60);

/// Overload begins once the oldest request's wait has stayed at `LONG_WAIT` or more for `ONSET`.
const LONG_WAIT: Duration = Duration::from_secs(1);
const ONSET: Duration = Duration::from_secs(5);
/// Overload ends once that wait has stayed below `SHORT_WAIT` for `RECOVERY`.
const SHORT_WAIT: Duration = Duration::from_millis(500);
const RECOVERY: Duration = Duration::from_secs(10);

/// Counters since the broker started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub requests: u64,
    pub skipped: u64,
    pub joined: u64,
    pub writes_refused: u64,
    pub workers_lost: u64,
    pub connections_refused: u64,
}

/// A snapshot of the broker's state. `_broker/report.py` documents each field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    pub peers: usize,
    pub workers: usize,
    pub busy_workers: usize,
    pub queued: usize,
    pub oldest_wait: Duration,
    pub recent_wait: Duration,
    pub memory_wait: Duration,
    pub memory: usize,
    pub memory_limit: usize,
    pub disk: usize,
    pub is_overloaded: bool,
    pub totals: Totals,
}

/// The longest wait of the last minute, as a sliding-window maximum.
#[derive(Debug, Default)]
pub struct RecentWaits {
    since_last_sample: Duration,
    /// Each sample is newer and shorter than the one before it, so the first is the maximum.
    samples: VecDeque<(Instant, Duration)>,
}

impl RecentWaits {
    pub fn note(&mut self, wait: Duration) {
        self.since_last_sample = self.since_last_sample.max(wait);
    }

    /// Ends the current sample, and returns the window's maximum.
    pub fn sample(&mut self, now: Instant) -> Duration {
        let latest = std::mem::take(&mut self.since_last_sample);
        self.samples
            .retain(|&(at, wait)| now - at < RECENT && wait > latest);
        self.samples.push_back((now, latest));
        self.samples[0].1
    }
}

/// Tells a standing queue from a burst. Hysteresis keeps the result from flapping.
#[derive(Debug, Default)]
pub struct OverloadDetector {
    is_overloaded: bool,
    /// Start of the current run of samples that are past the threshold for a change of state.
    past_threshold_since: Option<Instant>,
}

impl OverloadDetector {
    /// Takes how long the oldest request has waited for a worker or for memory, and returns whether
    /// the broker is overloaded.
    pub fn sample(&mut self, now: Instant, wait: Duration) -> bool {
        let (is_past_threshold, hold_time) = if self.is_overloaded {
            (wait < SHORT_WAIT, RECOVERY)
        } else {
            (wait >= LONG_WAIT, ONSET)
        };
        self.past_threshold_since =
            is_past_threshold.then(|| self.past_threshold_since.unwrap_or(now));
        let has_changed = |since: &mut Instant| now - *since >= hold_time;
        self.is_overloaded ^= self.past_threshold_since.take_if(has_changed).is_some();
        self.is_overloaded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the state changes, given one wait in milliseconds for each second.
    fn changes(waits: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let (start, mut overload) = (Instant::now(), OverloadDetector::default());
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
    fn a_fluctuating_standing_queue_is_one_overload() {
        let fluctuating = [0, 0, 0, 700, 0, 1500].repeat(100);
        let waits = [&[2000; 6][..], &fluctuating, &[0; 60]].concat();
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
