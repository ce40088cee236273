//! Finds the keys that take the most time among any number of keys, in bounded memory.
//!
//! This is the Misra-Gries summary, with weights. A key that has taken over `1 / KEPT` of all the
//! time is always in it, and its time is too low by at most that share. Nothing is overstated, so
//! no key is blamed for another's time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

/// At most this many keys survive a purge, which comes when there are twice as many.
pub const KEPT: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub time: Duration,
    pub requests: u64,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.requests += other.requests;
    }
}

#[derive(Debug, Default)]
struct Counter {
    /// Since the key last entered the summary.
    usage: Usage,
    /// That time, less what each purge has taken. The key leaves when none is left.
    credit: Duration,
}

#[derive(Debug)]
pub struct HeavyHitters<K>(BTreeMap<K, Counter>);

impl<K: Ord> HeavyHitters<K> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn add(&mut self, key: K, usage: Usage) {
        let counter = self.0.entry(key).or_default();
        counter.usage += usage;
        counter.credit += usage.time;
        if self.0.len() == 2 * KEPT {
            self.purge();
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, Usage)> {
        self.0.iter().map(|(key, counter)| (key, counter.usage))
    }

    fn purge(&mut self) {
        let mut credits: Vec<_> = self.0.values().map(|counter| counter.credit).collect();
        let (_, &mut median, _) = credits.select_nth_unstable_by_key(KEPT, |&time| Reverse(time));
        self.0.retain(|_, counter| {
            counter.credit = counter.credit.saturating_sub(median);
            !counter.credit.is_zero()
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(20))]

        #[test]
        fn no_time_is_overstated_and_little_is_missed(
            requests in vec((prop_oneof![1 => 0..3u32, 9 => any::<u32>()], 0..1000u64), 0..3000),
        ) {
            let (mut summary, mut exact) = (HeavyHitters::new(), BTreeMap::<_, Duration>::new());
            for (key, milliseconds) in requests {
                let time = Duration::from_millis(milliseconds);
                summary.add(key, Usage { time, requests: 1 });
                *exact.entry(key).or_default() += time;
                prop_assert!(summary.0.len() < 2 * KEPT);
            }
            let error = exact.values().sum::<Duration>() / u32::try_from(KEPT).unwrap();
            for (key, time) in exact {
                let found = summary.0.get(&key).map_or(Duration::ZERO, |counter| counter.usage.time);
                prop_assert!(found <= time && time <= found + error);
            }
        }
    }
}
