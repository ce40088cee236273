//! Rendered pillars, kept for a moment in case their request is sent again.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::body::Body;
use super::label::PillarKey;

/// What the bookkeeping for one pillar is taken to cost, beside its bytes.
const OVERHEAD: usize = 1024;

#[derive(Debug)]
pub struct Kept {
    lifetime: Duration,
    capacity: usize,
    size: usize,
    replies: BTreeMap<PillarKey, Body>,
    by_age: VecDeque<(Instant, PillarKey)>,
}

impl Kept {
    pub fn new(lifetime: Duration, capacity: usize) -> Self {
        Self {
            lifetime,
            capacity,
            size: 0,
            replies: BTreeMap::new(),
            by_age: VecDeque::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn get(&mut self, now: Instant, key: &PillarKey) -> Option<Body> {
        self.expire(now);
        self.replies.get(key).cloned()
    }

    pub fn insert(&mut self, now: Instant, key: PillarKey, reply: Body) {
        if self.replies.contains_key(&key) {
            return;
        }
        self.size += OVERHEAD + reply.len();
        self.by_age.push_back((now, key.clone()));
        self.replies.insert(key, reply);
        self.expire(now);
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some((kept_at, key)) = self.by_age.front() {
            if now - *kept_at < self.lifetime && self.size <= self.capacity {
                return;
            }
            if let Some(reply) = self.replies.remove(key) {
                self.size -= OVERHEAD + reply.len();
            }
            self.by_age.pop_front();
        }
        self.by_age.shrink_to_fit();
    }
}
