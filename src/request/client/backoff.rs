//! Truncated exponential back-off with jitter.

use std::time::Duration;

/// A retry delay that starts at `initial` and doubles with each consecutive failure, up to `max`.
#[derive(Debug, Clone, Copy)]
pub struct Backoff {
    pub initial: Duration,
    pub max: Duration,
}

impl Backoff {
    /// The delay after this many consecutive `failures`. A `jitter` from 0 to 1 shortens it by up
    /// to half, so that clients which failed together do not retry together.
    pub fn delay(self, failures: u32, jitter: f64) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else {
            return Duration::ZERO;
        };
        let full = self.initial.saturating_mul(2_u32.saturating_pow(doublings));
        let full = full.min(self.max);
        full.saturating_sub(full.mul_f64(jitter / 2.0))
    }

    /// A random number generator for jitter. The pid is part of its seed, so that the forked
    /// children of one parent get different sequences.
    pub fn rng() -> fastrand::Rng {
        fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_the_limit_and_jitter_takes_off_at_most_half() {
        let backoff = Backoff {
            initial: Duration::from_secs(2),
            max: Duration::from_secs(10),
        };
        let delays = |jitter| [0, 1, 2, 3, 4, u32::MAX].map(|n| backoff.delay(n, jitter).as_secs());
        assert_eq!(delays(0.0), [0, 2, 4, 8, 10, 10]);
        assert_eq!(delays(1.0), [0, 1, 2, 4, 5, 5]);
    }
}
