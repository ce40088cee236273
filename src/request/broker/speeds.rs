//! Remembers which minions read their downloads at once, so that those never queue behind slow ones.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use super::label::Sender;

/// A smaller reply may fit the kernel's buffers, and then leaves at once whoever it is for.
const LARGE: usize = 256 << 10;
/// A fast minion reads a reply within this time for each MiB or part of one.
const TIME_PER_MIB: Duration = Duration::from_secs(1);

/// Entries go once they have seen no download for a whole generation.
const GENERATION: Duration = Duration::from_secs(600);
const MAX_GENERATION_SIZE: usize = 20_000;

#[derive(Debug, Default)]
pub struct Speeds {
    is_fast: BTreeMap<Sender, bool>,
    last_generation: BTreeMap<Sender, bool>,
    began_at: Option<Instant>,
}

impl Speeds {
    pub fn is_fast(&self, sender: &Sender) -> bool {
        self.get(sender) == Some(true)
    }

    /// A minion counts as slow while a large reply is on its way, and after it has given up on one.
    pub fn note_start(&mut self, sender: &Sender, size: usize) {
        let is_fast = size < LARGE && self.get(sender).unwrap_or(true);
        self.set(sender, is_fast);
    }

    pub fn note_end(&mut self, sender: &Sender, size: usize, took: Duration) {
        if size >= LARGE {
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
        (self
            .is_fast
            .get(sender)
            .or_else(|| self.last_generation.get(sender)))
        .copied()
    }

    fn set(&mut self, sender: &Sender, is_fast: bool) {
        self.is_fast.insert(sender.clone(), is_fast);
    }
}
