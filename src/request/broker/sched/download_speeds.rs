//! Tracks which minions read their downloads quickly, so that they never queue behind slow ones.
//!
//! The table is a two-generation cache, which approximates LRU eviction.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use crate::request::broker::classify::Sender;

/// Only a reply of this size shows a minion's speed. A smaller one may fit in the kernel's socket
/// buffer, and is then sent at once even to a slow minion.
const MIN_MEASURED_SIZE: usize = 256 << 10;
/// A fast minion reads a reply within this time for each MiB or part of one.
const TIME_PER_MIB: Duration = Duration::from_secs(1);

/// An entry is evicted once its minion has downloaded nothing for a whole generation.
const GENERATION: Duration = Duration::from_secs(600);
const MAX_GENERATION_SIZE: usize = 20_000;

#[derive(Debug, Default)]
pub struct DownloadSpeeds {
    is_fast: BTreeMap<Sender, bool>,
    last_generation: BTreeMap<Sender, bool>,
    began_at: Option<Instant>,
}

impl DownloadSpeeds {
    pub fn is_fast(&self, sender: &Sender) -> bool {
        self.get(sender) == Some(true)
    }

    /// Records that a reply is being sent. A minion counts as slow until it has read a large reply
    /// in time, so it stays slow if it disconnects first.
    pub fn note_start(&mut self, sender: &Sender, size: usize) {
        let is_fast = size < MIN_MEASURED_SIZE && self.get(sender).unwrap_or(true);
        self.set(sender, is_fast);
    }

    pub fn note_end(&mut self, sender: &Sender, size: usize, took: Duration) {
        if size >= MIN_MEASURED_SIZE {
            let allowed = TIME_PER_MIB.as_millis() * size.div_ceil(1 << 20) as u128;
            self.set(sender, took.as_millis() <= allowed);
        }
    }

    pub fn expire(&mut self, now: Instant) {
        let age = now - *self.began_at.get_or_insert(now);
        if age >= GENERATION || self.is_fast.len() >= MAX_GENERATION_SIZE {
            self.last_generation = mem::take(&mut self.is_fast);
            self.began_at = Some(now);
        }
    }

    fn get(&self, sender: &Sender) -> Option<bool> {
        self.is_fast
            .get(sender)
            .or_else(|| self.last_generation.get(sender))
            .copied()
    }

    fn set(&mut self, sender: &Sender, is_fast: bool) {
        self.is_fast.insert(sender.clone(), is_fast);
    }
}
