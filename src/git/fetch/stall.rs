//! Stall detection by a minimum transfer rate, like curl's `--speed-limit` and `--speed-time`.
//!
//! It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use crate::git::net::Progress;

/// A transfer that averages fewer bytes a second than this, for the whole limit, has stalled.
const MIN_RATE: u64 = 512;

#[derive(Debug)]
pub struct StallDetector {
    /// How long the fetch may go without enough progress.
    pub limit: Duration,
    window_start: Instant,
    /// The counters at `window_start`.
    baseline: Progress,
}

impl StallDetector {
    pub fn new(limit: Duration, now: Instant) -> Self {
        Self {
            limit,
            window_start: now,
            baseline: Progress::default(),
        }
    }

    /// When the fetch last made enough progress to restart the limit.
    pub fn last_progress(&self) -> Instant {
        self.window_start
    }

    /// Takes a sample of the fetch's counters.
    pub fn is_stalled(&mut self, now: Instant, progress: Progress) -> bool {
        let quota = MIN_RATE.saturating_mul(self.limit.as_secs().max(1));
        let received = progress.bytes.saturating_sub(self.baseline.bytes);
        if received >= quota || progress.steps != self.baseline.steps {
            (self.window_start, self.baseline) = (now, progress);
        }
        now.duration_since(self.window_start) >= self.limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a day-long fetch, at these rates per second, counts as stalled.
    fn stalls_at(bytes: u64, steps: u64) -> Option<u64> {
        let start = Instant::now();
        let mut detector = StallDetector::new(Duration::from_secs(60), start);
        (1..86_400).find(|&second| {
            let progress = Progress {
                bytes: bytes * second,
                steps: steps * second,
            };
            detector.is_stalled(start + Duration::from_secs(second), progress)
        })
    }

    #[test]
    fn a_silent_or_too_slow_transfer_stalls_at_the_limit() {
        assert_eq!(stalls_at(0, 0), Some(60));
        assert_eq!(stalls_at(MIN_RATE - 1, 0), Some(60));
    }

    #[test]
    fn a_fetch_that_makes_progress_never_stalls() {
        assert_eq!(stalls_at(MIN_RATE, 0), None);
        assert_eq!(stalls_at(0, 1), None);
    }
}
