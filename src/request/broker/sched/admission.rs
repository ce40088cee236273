//! Admission control: while memory is short, decides which requests are read and which may start.
//!
//! Only the bytes in memory count, never a size that a client has announced. The store moves bodies
//! to disk, so these limits are reached only while the disk is full or slower than the network.
//!
//! Half-read requests could then fill the memory so that none can finish, which is a deadlock. To
//! prevent it, reading stops well below the limit, and a few requests at a time get a *reservation*
//! for the rest of their size.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::request::broker::limits::{MAX_SMALL_REQUEST, MemoryLimit, READ_SIZE};
use crate::request::broker::peer_id::PeerId;

/// The size that is expected of a download's reply: Salt's default `file_buffer_size`.
const TYPICAL_DOWNLOAD_SIZE: usize = 1 << 20;

/// An upload is fast if it averages this many bytes a second, not counting its first `FAST_GRACE`.
const FAST_RATE: u128 = 1 << 20;
const FAST_GRACE: Duration = Duration::from_secs(1);

/// How long memory must stay full before slow uploads get reservations. A working disk frees memory
/// sooner.
const RESERVE_AFTER: Duration = Duration::from_millis(500);

/// The bytes that requests and replies take in memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryUsage {
    pub requests: usize,
    pub replies: usize,
    /// The part of `replies` that is in the reply cache.
    pub cached: usize,
}

impl MemoryUsage {
    pub fn total(self) -> usize {
        self.requests + self.replies
    }
}

/// How much memory is left for replies, expressed as the kinds of request that may start. Each
/// level includes the levels before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Headroom {
    SmallReplies,
    Pillars,
    FastDownloads,
    All,
}

/// An upload's priority, highest first. As memory fills, a higher priority is paused later and
/// resumed sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Small,
    Fast,
    Slow,
    /// No byte of the upload has been read, and its connection still has an earlier request or
    /// reply in progress.
    Pipelined,
}

/// A request whose size has been announced, and whose body has not been read in full.
#[derive(Clone, Copy, Debug)]
pub struct Upload {
    pub size: usize,
    pub received: usize,
    pub age: Duration,
    pub is_pipelined: bool,
}

/// A paused upload. The order of the fields is the order in which uploads resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Waiter {
    priority: Priority,
    missing: usize,
    since: Instant,
    client: PeerId,
}

/// Memory that is set aside so that one upload can finish.
#[derive(Clone, Copy, Debug)]
struct Reservation {
    size: usize,
    used: usize,
}

#[derive(Debug)]
pub struct Admission {
    limit: MemoryLimit,
    queue: BTreeSet<Waiter>,
    waiters: BTreeMap<PeerId, Waiter>,
    reservations: BTreeMap<PeerId, Reservation>,
    /// The sums over `reservations`.
    reserved: Reservation,
    /// Start of the current period without memory for slow uploads.
    full_since: Option<Instant>,
}

impl Admission {
    pub fn new(limit: MemoryLimit) -> Self {
        Self {
            limit,
            queue: BTreeSet::new(),
            waiters: BTreeMap::new(),
            reservations: BTreeMap::new(),
            reserved: Reservation { size: 0, used: 0 },
            full_since: None,
        }
    }

    /// Whether more of `upload` may be read. If not, `client` waits until `resume` returns its id.
    pub fn admit(
        &mut self,
        now: Instant,
        client: PeerId,
        upload: Upload,
        usage: MemoryUsage,
    ) -> bool {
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

    /// Counts `count` bytes against the client's reservation, if it has one.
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

    /// The priority of the client's upload, or `None` if the client is not waiting for memory.
    pub fn waiting_priority(&self, client: PeerId) -> Option<Priority> {
        self.waiters.get(&client).map(|waiter| waiter.priority)
    }

    /// The unused bytes of the client's reservation.
    pub fn reserved_for(&self, client: PeerId) -> usize {
        self.reservations
            .get(&client)
            .map_or(0, |reservation| reservation.size - reservation.used)
    }

    /// Ends the wait of the clients that may be read again, and returns them.
    pub fn resume(&mut self, now: Instant, mut usage: MemoryUsage) -> Vec<PeerId> {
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
                // Count the client's next read in advance. Otherwise one free byte would resume all
                // the waiting clients.
                usage.requests += waiter.missing.clamp(MAX_SMALL_REQUEST, READ_SIZE);
            } else {
                let (size, used) = (waiter.missing, 0);
                self.reservations
                    .insert(waiter.client, Reservation { size, used });
                self.reserved.size += size;
            }
        }
        resumed
    }

    pub fn longest_wait(&self, now: Instant) -> Duration {
        let waits = self.queue.iter().map(|waiter| now - waiter.since);
        waits.max().unwrap_or_default()
    }

    /// Which kinds of request may start, given the memory that is left for their replies.
    ///
    /// `running` is the number of running downloads whose minions may be slow to read them.
    pub fn reply_headroom(&self, usage: MemoryUsage, running: usize) -> Headroom {
        let unsent = usage.replies.saturating_sub(usage.cached);
        // If queued requests fill the memory, only running them frees it. So a full memory stops
        // downloads and pillars only if replies take a real share of it.
        if self.committed(usage) >= self.limit.sixteenths(15)
            && unsent + running * TYPICAL_DOWNLOAD_SIZE >= self.limit.sixteenths(1)
        {
            return Headroom::SmallReplies;
        }
        if unsent + running * TYPICAL_DOWNLOAD_SIZE < self.limit.sixteenths(3) {
            Headroom::All
        } else if unsent < self.limit.sixteenths(6) {
            Headroom::FastDownloads
        } else if unsent < self.limit.sixteenths(8) {
            Headroom::Pillars
        } else {
            Headroom::SmallReplies
        }
    }

    fn priority(&self, upload: Upload) -> Priority {
        let expected = upload.age.saturating_sub(FAST_GRACE).as_millis() * FAST_RATE / 1000;
        if upload.is_pipelined && upload.received == 0 {
            Priority::Pipelined
        } else if upload.size <= MAX_SMALL_REQUEST {
            Priority::Small
        } else if upload.received as u128 >= expected && upload.size <= self.limit.sixteenths(2) {
            Priority::Fast
        } else {
            Priority::Slow
        }
    }

    fn has_room(&self, priority: Priority, usage: MemoryUsage) -> bool {
        let share = match priority {
            Priority::Small => return self.committed(usage) < self.limit.0,
            Priority::Fast => 6,
            Priority::Slow => 4,
            Priority::Pipelined => 3,
        };
        usage.requests.saturating_sub(self.reserved.used) < self.limit.sixteenths(share)
            && self.committed(usage) < self.limit.sixteenths(15)
    }

    fn can_reserve(&self, now: Instant, waiter: Waiter, usage: MemoryUsage) -> bool {
        let stays_full = self
            .full_since
            .is_some_and(|since| now - since >= RESERVE_AFTER);
        // Slow uploads hold their reservations for long, so they get a smaller share than the
        // others.
        let share = match waiter.priority {
            Priority::Pipelined => return false,
            Priority::Slow if !stays_full => return false,
            Priority::Slow if self.reservations.is_empty() => {
                let fits = usage.total() + waiter.missing <= self.limit.sixteenths(15);
                // Only a request that could not finish otherwise gets more than the usual share.
                return fits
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

    /// The bytes in use, plus those that are reserved and not yet used.
    fn committed(&self, usage: MemoryUsage) -> usize {
        usage.total() + self.reserved.size - self.reserved.used
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const LIMIT: MemoryLimit = MemoryLimit(256 << 20);
    const STEP: Duration = Duration::from_millis(50);

    struct Peer {
        size: usize,
        bytes_per_step: usize,
        received: usize,
        since: Instant,
    }

    /// Simulated uploads to a broker without a disk. A request is freed once it is complete.
    struct Network {
        admission: Admission,
        peers: BTreeMap<PeerId, Peer>,
        last_peer: PeerId,
        now: Instant,
        usage: MemoryUsage,
    }

    impl Network {
        fn new() -> Self {
            Self {
                admission: Admission::new(LIMIT),
                peers: BTreeMap::new(),
                last_peer: 0,
                now: Instant::now(),
                usage: MemoryUsage::default(),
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
                while peer.received < end && self.admission.waiting_priority(id).is_none() {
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
    fn an_announced_size_takes_no_memory() {
        let mut network = Network::new();
        (0..10_000).for_each(|_| _ = network.connect(LIMIT.max_request_size(), 20));
        (0..100).for_each(|_| network.step());
        assert!(network.time_of_upload(LIMIT.max_request_size()) < Duration::from_secs(2));
    }

    #[test]
    fn unread_replies_stop_downloads_first_and_small_replies_never() {
        let headroom_with = |sixteenths, cached, running| {
            let (replies, cached) = (LIMIT.sixteenths(sixteenths), LIMIT.sixteenths(cached));
            let usage = MemoryUsage {
                requests: 0,
                replies,
                cached,
            };
            Admission::new(LIMIT).reply_headroom(usage, running)
        };
        let headroom = |sixteenths, cached| headroom_with(sixteenths, cached, 0);
        assert_eq!(headroom_with(2, 0, 16), Headroom::FastDownloads);
        assert_eq!([headroom(2, 0), headroom(4, 2)], [Headroom::All; 2]);
        assert_eq!(
            [headroom(3, 0), headroom(6, 0), headroom(16, 0)],
            [
                Headroom::FastDownloads,
                Headroom::Pillars,
                Headroom::SmallReplies
            ]
        );
    }

    #[test]
    fn queued_requests_that_fill_the_memory_can_start() {
        let headroom = |replies| {
            let usage = MemoryUsage {
                requests: LIMIT.0,
                replies,
                cached: 0,
            };
            Admission::new(LIMIT).reply_headroom(usage, 0)
        };
        assert_eq!(
            [headroom(0), headroom(MAX_SMALL_REQUEST)],
            [Headroom::All; 2]
        );
        assert_eq!(headroom(LIMIT.sixteenths(1)), Headroom::SmallReplies);
    }

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn any_uploads_finish_within_the_limit(
            peers in vec((prop_oneof![1..1usize << 25, 1..=LIMIT.max_request_size()], 22..30u32), 1..40),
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
