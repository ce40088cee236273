//! Where the workers' time went in the last minute: to which commands, and for whom.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::heavy_hitters::{HeavyHitters, Usage};
use crate::request::broker::classify::Command;

const WINDOW: Duration = Duration::from_secs(60);
/// The window slides by one period at a time.
const PERIOD: Duration = Duration::from_secs(10);
const MAX_CONSUMERS: usize = 10;

/// Whom a request's time is charged to: its verified minion, or else its address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Minion(Arc<str>),
    Address(Option<IpAddr>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Consumer {
    pub source: Source,
    pub time: Duration,
    pub requests: u64,
    /// The command that took most of `time`.
    pub command: Command,
}

#[derive(Debug)]
struct Period {
    start: Instant,
    by_command: BTreeMap<Command, Duration>,
    by_source: HeavyHitters<(Source, Command)>,
}

#[derive(Debug, Default)]
pub struct WorkerTime {
    /// Oldest first.
    periods: VecDeque<Period>,
}

impl WorkerTime {
    pub fn add(&mut self, now: Instant, source: Source, command: Command, usage: Usage) {
        let is_over = |period: &Period| now - period.start >= PERIOD;
        if self.periods.back().is_none_or(is_over) {
            self.expire(now);
            self.periods.push_back(Period {
                start: now,
                by_command: BTreeMap::new(),
                by_source: HeavyHitters::new(),
            });
        }
        let period = self.periods.back_mut().expect("a period has begun");
        *period.by_command.entry(command).or_default() += usage.time;
        period.by_source.add((source, command), usage);
    }

    pub fn expire(&mut self, now: Instant) {
        self.periods
            .retain(|period| now - period.start < WINDOW + PERIOD / 2);
    }

    pub fn of_command(&self, command: Command) -> Duration {
        let periods = self.periods.iter();
        periods
            .filter_map(|period| period.by_command.get(&command))
            .sum()
    }

    /// The sources that took the most time, in that order.
    pub fn top_consumers(&self) -> Vec<Consumer> {
        let mut merged = BTreeMap::<_, Usage>::new();
        for period in &self.periods {
            for (key, usage) in period.by_source.iter() {
                *merged.entry(key).or_default() += usage;
            }
        }
        let mut consumers: Vec<_> = Vec::from_iter(merged)
            .chunk_by(|((one, _), _), ((next, _), _)| one == next)
            .filter_map(|commands| {
                let ((source, command), _) = commands.iter().max_by_key(|(_, usage)| usage.time)?;
                Some(Consumer {
                    source: source.clone(),
                    time: commands.iter().map(|(_, usage)| usage.time).sum(),
                    requests: commands.iter().map(|(_, usage)| usage.requests).sum(),
                    command: *command,
                })
            })
            .collect();
        consumers.sort_by_key(|consumer| Reverse(consumer.time));
        consumers.truncate(MAX_CONSUMERS);
        consumers
    }
}
