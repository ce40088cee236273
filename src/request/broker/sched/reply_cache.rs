//! A cache of rendered pillars, for retries that arrive just after the render has ended.
//!
//! Entries are evicted first in, first out: when their TTL has passed, or when the cache is full.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::request::broker::classify::PillarKey;
use crate::request::broker::storage::Body;

/// The estimated bytes of bookkeeping for one entry.
const OVERHEAD: usize = 1024;

#[derive(Debug)]
pub struct ReplyCache {
    ttl: Duration,
    capacity: usize,
    size: usize,
    replies: BTreeMap<PillarKey, Body>,
    by_age: VecDeque<(Instant, PillarKey)>,
}

impl ReplyCache {
    pub fn new(ttl: Duration, capacity: usize) -> Self {
        Self {
            ttl,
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

    /// Evicts the entries that are too old, and then the oldest until the rest fit.
    pub fn expire(&mut self, now: Instant) {
        while let Some((cached_at, key)) = self.by_age.front() {
            if now - *cached_at < self.ttl && self.size <= self.capacity {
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
