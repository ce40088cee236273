//! Decides who goes on while memory is short: which requests are read, and which may run.
//!
//! Only bytes that are held count, never bytes that were announced. The store keeps their number
//! low by moving bodies to disk, so all of this matters only while the disk is slower than the
//! network, or full.
//!
//! Requests that are half read could then fill the memory with none able to finish. So they stop
//! early, and a few at a time get a *reservation* for the rest of their size.
//!
//! It does no I/O and reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::PeerId;

/// A request up to this size is small.
pub const SMALL: usize = 16 << 10;
/// The most that is read from one peer in one turn of the event loop.
pub const READ_SIZE: usize = 256 << 10;

/// Salt's default `file_buffer_size`.
const USUAL_DOWNLOAD: usize = 1 << 20;

/// An upload is fast while it averages this many bytes a second, or is younger than the grace.
const FAST_RATE: u128 = 1 << 20;
const FAST_GRACE: Duration = Duration::from_secs(1);

/// A disk that works frees memory sooner than this, and then slow uploads need no reservation.
const RESERVE_AFTER: Duration = Duration::from_millis(500);

/// The memory setting, and how it is shared out.
#[derive(Clone, Copy, Debug)]
pub struct Limit(pub usize);

impl Limit {
    pub fn largest_request(self) -> usize {
        self.sixteenths(8)
    }

    pub fn for_kept_pillars(self) -> usize {
        self.sixteenths(2)
    }

    pub fn spool_threshold(self) -> usize {
        self.sixteenths(2)
    }

    pub fn for_unverified(self) -> usize {
        self.sixteenths(2)
    }

    pub fn sixteenths(self, count: usize) -> usize {
        self.0 / 16 * count
    }
}

/// The bytes in memory now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub requests: usize,
    pub replies: usize,
    /// The part of `replies` that is only kept for retries.
    pub kept: usize,
}

impl Usage {
    pub fn total(self) -> usize {
        self.requests + self.replies
    }
}

/// Which requests may start, by the replies that there is room for. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    SmallReplies,
    Pillars,
    FastDownloads,
    All,
}

/// Earlier ones are read for longer as memory fills, and resume first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Small,
    Fast,
    Slow,
    /// Not begun, on a connection that still has a request or a reply under way.
    Pipelined,
}

/// A request that has been announced, and not read in full.
#[derive(Clone, Copy, Debug)]
pub struct Upload {
    pub size: usize,
    pub received: usize,
    pub age: Duration,
    pub is_pipelined: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Waiter {
    priority: Priority,
    missing: usize,
    since: Instant,
    client: PeerId,
}

#[derive(Clone, Copy, Debug)]
struct Reservation {
    size: usize,
    used: usize,
}

#[derive(Debug)]
pub struct Admission {
    limit: Limit,
    queue: BTreeSet<Waiter>,
    waiters: BTreeMap<PeerId, Waiter>,
    reservations: BTreeMap<PeerId, Reservation>,
    /// The sums over `reservations`.
    reserved: Reservation,
    /// Since when there has been no room for slow uploads.
    full_since: Option<Instant>,
}

impl Admission {
    pub fn new(limit: Limit) -> Self {
        Self {
            limit,
            queue: BTreeSet::new(),
            waiters: BTreeMap::new(),
            reservations: BTreeMap::new(),
            reserved: Reservation { size: 0, used: 0 },
            full_since: None,
        }
    }

    /// Whether more of `upload` may be read. If not, its client waits until `resume` names it.
    pub fn admit(&mut self, now: Instant, client: PeerId, upload: Upload, usage: Usage) -> bool {
        let waiter = Waiter {
            priority: self.priority(upload),
            missing: upload.size - upload.received,
            since: now,
            client,
        };
        if self.reservations.contains_key(&client) || self.has_room(waiter.priority, usage) {
            return true;
        }
        self.waiters.insert(client, waiter);
        self.queue.insert(waiter);
        false
    }

    pub fn note_read(&mut self, client: PeerId, count: usize) {
        if let Some(reservation) = self.reservations.get_mut(&client) {
            reservation.used += count;
            self.reserved.used += count;
        }
    }

    /// Ends a client's wait or reservation.
    pub fn forget(&mut self, client: PeerId) {
        if let Some(waiter) = self.waiters.remove(&client) {
            self.queue.remove(&waiter);
        }
        if let Some(reservation) = self.reservations.remove(&client) {
            self.reserved.size -= reservation.size;
            self.reserved.used -= reservation.used;
        }
    }

    /// The priority with which `client` waits, if it does.
    pub fn waits_as(&self, client: PeerId) -> Option<Priority> {
        self.waiters.get(&client).map(|waiter| waiter.priority)
    }

    pub fn reserved_for(&self, client: PeerId) -> usize {
        (self.reservations.get(&client)).map_or(0, |it| it.size - it.used)
    }

    /// Takes the waiting clients that may be read again.
    pub fn resume(&mut self, now: Instant, mut usage: Usage) -> Vec<PeerId> {
        let is_full = !self.has_room(Priority::Slow, usage);
        self.full_since = is_full.then(|| self.full_since.unwrap_or(now));
        let mut resumed = Vec::new();
        while let Some(&waiter) = self.queue.first() {
            let has_room = self.has_room(waiter.priority, usage);
            if !has_room && !self.can_reserve(now, waiter, usage) {
                break;
            }
            self.forget(waiter.client);
            resumed.push(waiter.client);
            if has_room {
                // Expecting its next read, so that the first free byte does not wake them all.
                usage.requests += waiter.missing.clamp(SMALL, READ_SIZE);
            } else {
                let (size, used) = (waiter.missing, 0);
                (self.reservations).insert(waiter.client, Reservation { size, used });
                self.reserved.size += size;
            }
        }
        resumed
    }

    pub fn longest_wait(&self, now: Instant) -> Duration {
        let waits = self.queue.iter().map(|waiter| now - waiter.since);
        waits.max().unwrap_or_default()
    }

    /// `running` is how many downloads are running for minions that may be slow.
    pub fn room_for_replies(&self, usage: Usage, running: usize) -> Room {
        let unsent = usage.replies.saturating_sub(usage.kept);
        // When queued requests are what fills the memory, only running them frees it.
        if self.committed(usage) >= self.limit.sixteenths(15)
            && unsent + running * USUAL_DOWNLOAD >= self.limit.sixteenths(1)
        {
            return Room::SmallReplies;
        }
        if unsent + running * USUAL_DOWNLOAD < self.limit.sixteenths(3) {
            Room::All
        } else if unsent < self.limit.sixteenths(6) {
            Room::FastDownloads
        } else if unsent < self.limit.sixteenths(8) {
            Room::Pillars
        } else {
            Room::SmallReplies
        }
    }

    fn priority(&self, upload: Upload) -> Priority {
        let expected = upload.age.saturating_sub(FAST_GRACE).as_millis() * FAST_RATE / 1000;
        if upload.is_pipelined && upload.received == 0 {
            Priority::Pipelined
        } else if upload.size <= SMALL {
            Priority::Small
        } else if upload.received as u128 >= expected && upload.size <= self.limit.sixteenths(2) {
            Priority::Fast
        } else {
            Priority::Slow
        }
    }

    fn has_room(&self, priority: Priority, usage: Usage) -> bool {
        let share = match priority {
            Priority::Small => return self.committed(usage) < self.limit.0,
            Priority::Fast => 6,
            Priority::Slow => 4,
            Priority::Pipelined => 3,
        };
        usage.requests.saturating_sub(self.reserved.used) < self.limit.sixteenths(share)
            && self.committed(usage) < self.limit.sixteenths(15)
    }

    fn can_reserve(&self, now: Instant, waiter: Waiter, usage: Usage) -> bool {
        let stays_full = self
            .full_since
            .is_some_and(|since| now - since >= RESERVE_AFTER);
        // Slow uploads keep their reservations for long, so they must leave room for the others.
        let share = match waiter.priority {
            Priority::Pipelined => return false,
            Priority::Slow if !stays_full => return false,
            Priority::Slow if self.reservations.is_empty() => {
                let whole = usage.total() + waiter.missing <= self.limit.sixteenths(15);
                // Only a request that could not finish otherwise gets more than the usual share.
                return whole
                    && (waiter.missing > self.limit.sixteenths(2)
                        || usage.requests < self.limit.sixteenths(8));
            }
            Priority::Slow => 8,
            Priority::Small | Priority::Fast => 10,
        };
        let unused = self.reserved.size - self.reserved.used;
        usage.requests + unused + waiter.missing <= self.limit.sixteenths(share)
            && self.committed(usage) + waiter.missing <= self.limit.sixteenths(15)
    }

    fn committed(&self, usage: Usage) -> usize {
        usage.total() + self.reserved.size - self.reserved.used
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const LIMIT: Limit = Limit(256 << 20);
    const STEP: Duration = Duration::from_millis(50);

    struct Peer {
        size: usize,
        bytes_per_step: usize,
        received: usize,
        since: Instant,
    }

    /// Uploads to a broker that has no disk. A request is freed once it is whole.
    struct Network {
        admission: Admission,
        peers: BTreeMap<PeerId, Peer>,
        last_peer: PeerId,
        now: Instant,
        usage: Usage,
    }

    impl Network {
        fn new() -> Self {
            Self {
                admission: Admission::new(LIMIT),
                peers: BTreeMap::new(),
                last_peer: 0,
                now: Instant::now(),
                usage: Usage::default(),
            }
        }

        fn connect(&mut self, size: usize, bytes_per_second: usize) -> PeerId {
            let peer = Peer {
                size,
                bytes_per_step: bytes_per_second / 20,
                received: 0,
                since: self.now,
            };
            self.last_peer += 1;
            self.peers.insert(self.last_peer, peer);
            self.last_peer
        }

        fn step(&mut self) {
            self.now += STEP;
            self.admission.resume(self.now, self.usage);
            self.peers.retain(|&id, peer| {
                let end = peer.size.min(peer.received + peer.bytes_per_step);
                while peer.received < end && self.admission.waits_as(id).is_none() {
                    let upload = Upload {
                        size: peer.size,
                        received: peer.received,
                        age: self.now - peer.since,
                        is_pipelined: false,
                    };
                    if self.admission.admit(self.now, id, upload, self.usage) {
                        let count = READ_SIZE.min(end - peer.received);
                        self.admission.note_read(id, count);
                        peer.received += count;
                        self.usage.requests += count;
                        assert!(self.usage.total() <= LIMIT.0);
                    }
                }
                if peer.received == peer.size {
                    self.admission.forget(id);
                    self.usage.requests -= peer.size;
                }
                peer.received < peer.size
            });
        }

        fn time_of_upload(&mut self, size: usize) -> Duration {
            let (start, id) = (self.now, self.connect(size, 100 << 20));
            while self.peers.contains_key(&id) {
                self.step();
                assert!(self.now - start < Duration::from_secs(60));
            }
            self.now - start
        }
    }

    #[test]
    fn slow_uploads_all_finish_and_never_delay_a_fast_one() {
        for count in [40, 400] {
            let mut network = Network::new();
            (0..count).for_each(|_| _ = network.connect(5_000_000, 64_000));
            let start = network.now;
            while !network.peers.is_empty() {
                (0..100).for_each(|_| network.step());
                for size in [300, 6_000_000] {
                    assert!(network.time_of_upload(size) <= 4 * STEP);
                }
                assert!(network.now - start < Duration::from_secs(3600));
            }
        }
    }

    #[test]
    fn an_announcement_costs_nothing() {
        let mut network = Network::new();
        (0..10_000).for_each(|_| _ = network.connect(LIMIT.largest_request(), 20));
        (0..100).for_each(|_| network.step());
        assert!(network.time_of_upload(LIMIT.largest_request()) < Duration::from_secs(2));
    }

    #[test]
    fn unread_replies_stop_downloads_first_and_small_replies_never() {
        let room_with = |sixteenths, kept, running| {
            let (replies, kept) = (LIMIT.sixteenths(sixteenths), LIMIT.sixteenths(kept));
            let usage = Usage {
                requests: 0,
                replies,
                kept,
            };
            Admission::new(LIMIT).room_for_replies(usage, running)
        };
        let room = |sixteenths, kept| room_with(sixteenths, kept, 0);
        assert_eq!(room_with(2, 0, 16), Room::FastDownloads);
        assert_eq!([room(2, 0), room(4, 2)], [Room::All; 2]);
        assert_eq!(
            [room(3, 0), room(6, 0), room(16, 0)],
            [Room::FastDownloads, Room::Pillars, Room::SmallReplies]
        );
    }

    #[test]
    fn queued_requests_that_fill_the_memory_can_start() {
        let room = |replies| {
            let usage = Usage {
                requests: LIMIT.0,
                replies,
                kept: 0,
            };
            Admission::new(LIMIT).room_for_replies(usage, 0)
        };
        assert_eq!([room(0), room(SMALL)], [Room::All; 2]);
        assert_eq!(room(LIMIT.sixteenths(1)), Room::SmallReplies);
    }

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn any_uploads_finish_within_the_limit(
            peers in vec((prop_oneof![1..1usize << 25, 1..=LIMIT.largest_request()], 22..30u32), 1..40),
        ) {
            let mut network = Network::new();
            for (size, rate) in peers {
                network.connect(size, 1 << rate);
                network.step();
            }
            (0..30_000).for_each(|_| network.step());
            prop_assert!(network.peers.is_empty());
            prop_assert_eq!(network.admission.committed(network.usage), 0);
        }
    }
}
