//! A series of durations: a histogram of all of them, and the percentiles of the latest.

use std::collections::VecDeque;
use std::time::Duration;

/// The histogram's upper bounds, which are inclusive, as in Prometheus.
pub const BUCKET_BOUNDS: [Duration; 17] = {
    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }
    [
        ms(1),
        ms(2),
        ms(5),
        ms(10),
        ms(25),
        ms(50),
        ms(100),
        ms(250),
        ms(500),
        ms(1000),
        ms(2500),
        ms(5000),
        ms(10_000),
        ms(30_000),
        ms(60_000),
        ms(120_000),
        ms(300_000),
    ]
};

/// The percentiles are those of this many durations, so that they follow a change in the load.
const MAX_LATEST: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Distribution {
    /// The 50th, 90th, 99th and 100th percentile of the latest durations, if there is any.
    pub percentiles: Option<[Duration; 4]>,
    pub sum: Duration,
    /// For each of `BUCKET_BOUNDS`, how many durations were no longer.
    pub buckets: [u64; BUCKET_BOUNDS.len()],
}

#[derive(Debug, Default)]
pub struct Durations {
    latest: VecDeque<Duration>,
    /// Its `percentiles` are cleared by each new duration, and computed on demand.
    distribution: Distribution,
}

impl Durations {
    pub fn add(&mut self, duration: Duration) {
        if self.latest.len() == MAX_LATEST {
            self.latest.pop_front();
        }
        self.latest.push_back(duration);
        let distribution = &mut self.distribution;
        distribution.percentiles = None;
        distribution.sum += duration;
        let first = BUCKET_BOUNDS.partition_point(|&bound| bound < duration);
        for count in &mut distribution.buckets[first..] {
            *count += 1;
        }
    }

    pub fn distribution(&mut self) -> Distribution {
        if self.distribution.percentiles.is_none() && !self.latest.is_empty() {
            let mut sorted = Vec::from(self.latest.clone());
            sorted.sort_unstable();
            let nearest_rank = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
            self.distribution.percentiles = Some([50, 90, 99, 100].map(nearest_rank));
        }
        self.distribution.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn percentiles(durations: &mut Durations) -> Option<[u128; 4]> {
        let percentiles = durations.distribution().percentiles?;
        Some(percentiles.map(|duration| duration.as_millis()))
    }

    #[test]
    fn percentiles_follow_the_latest_durations_and_the_histogram_keeps_all() {
        let mut durations = Durations::default();
        assert_eq!(percentiles(&mut durations), None);
        durations.add(Duration::from_secs(999));
        assert_eq!(percentiles(&mut durations), Some([999_000; 4]));
        for milliseconds in (1..=1000).rev() {
            durations.add(Duration::from_millis(milliseconds));
        }
        assert_eq!(percentiles(&mut durations), Some([500, 900, 990, 1000]));
        let Distribution { sum, buckets, .. } = durations.distribution();
        assert_eq!(sum, Duration::from_millis(999_000 + 500_500));
        let expected = BUCKET_BOUNDS.map(|bound| bound.as_millis().min(1000));
        assert_eq!(buckets.map(u128::from), expected);
    }
}
