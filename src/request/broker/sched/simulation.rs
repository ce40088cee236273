//! The scheduler's tests, in simulated time: single cases, random histories and thundering herds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;

use super::admission::Headroom;
use super::pool::HANG_TIMEOUT;
use super::reply_cache::ReplyCache;
use super::scheduler::{RENDER_TIMEOUT, ReplyTo, Scheduler};
use crate::request::broker::classify::{
    Command, KeyEpoch, Kind, Label, PillarKey, Sender, WriteStream,
};
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::storage::Body;

const PILLAR: Kind = Kind::Pillar;
const RETURN: Kind = Kind::Write(None);
const EVENT: Kind = Kind::Write(Some(WriteStream::Events));
const CORES: usize = 2;
const CACHE_TTL: Duration = Duration::from_secs(5);

const MAX_UNVERIFIED_SIZE: usize = 1 << 20;

fn request_number(body: &Body) -> u64 {
    u64::from_be_bytes(*body.chunk_at(0).unwrap().from(0).first_chunk().unwrap())
}

/// A scheduler and its clock. Each request's body starts with a number that identifies it.
struct Master {
    scheduler: Scheduler,
    now: Instant,
    headroom: Headroom,
    /// The key epoch of the next pillar requests.
    epoch: Option<KeyEpoch>,
    /// How many bytes follow the number in the next requests' bodies.
    padding: usize,
}

impl Master {
    fn new(workers: PeerId) -> Self {
        let mut scheduler = Scheduler::new(
            1,
            CORES,
            ReplyCache::new(CACHE_TTL, 1 << 20),
            MAX_UNVERIFIED_SIZE,
        );
        for worker in (0..workers).rev() {
            scheduler.add_worker(worker, 0);
        }
        Self {
            scheduler,
            now: Instant::now(),
            headroom: Headroom::All,
            epoch: Some(0),
            padding: 0,
        }
    }

    /// Submits a request, and returns whether it was answered or refused at once.
    fn submit(&mut self, client: PeerId, minion: u64, kind: Kind, request: u64) -> bool {
        let is_signed_in = !matches!(kind, Kind::SignIn | Kind::Unreadable);
        let sender = if is_signed_in {
            Sender::Minion(minion.to_string().into())
        } else {
            Sender::Connection(client)
        };
        let reply_to = ReplyTo {
            client,
            ..ReplyTo::default()
        };
        let label = Label {
            kind,
            command: Command::OTHER,
            sender,
            address: None,
            pool: 0,
            is_signed_in,
            read_failure: None,
            pillar_key: self
                .epoch
                .filter(|_| kind == PILLAR)
                .map(|epoch| PillarKey {
                    epoch,
                    request: request.to_be_bytes().into(),
                }),
        };
        let body = Body::of(&request.to_be_bytes());
        body.append(&vec![0; self.padding]).unwrap();
        !self.scheduler.has_room_for(&label, &body)
            || self
                .scheduler
                .submit(self.now, reply_to, label, body)
                .is_some()
    }

    fn start(&mut self) -> Option<(PeerId, u64)> {
        let start = self.scheduler.dispatch(self.now, self.headroom)?;
        Some((start.worker, request_number(&start.body)))
    }

    fn start_all(&mut self) -> Vec<u64> {
        std::iter::from_fn(|| self.start())
            .map(|(_, request)| request)
            .collect()
    }

    fn finish(&mut self, worker: PeerId, succeeded: bool) -> Vec<PeerId> {
        let task = self
            .scheduler
            .finish(self.now, worker, succeeded.then(|| Body::of(&[])));
        let recipients = task.into_iter().flat_map(|task| task.recipients);
        recipients.map(|reply_to| reply_to.client).collect()
    }

    fn read_a_mib(&mut self, sender: &Sender, took: Duration) {
        self.scheduler.note_download_start(sender, 1 << 20);
        self.scheduler.note_download_end(sender, 1 << 20, took);
    }

    fn run_one(&mut self) -> Option<u64> {
        let (worker, request) = self.start()?;
        self.finish(worker, true);
        Some(request)
    }

    fn run_all(&mut self) -> Vec<u64> {
        std::iter::from_fn(|| self.run_one()).collect()
    }
}

#[test]
fn only_read_only_requests_are_dropped_when_their_client_leaves() {
    let mut master = Master::new(1);
    let kinds = [
        PILLAR,
        Kind::Download,
        Kind::Read,
        RETURN,
        Kind::Other,
        Kind::SignIn,
    ];
    for (request, kind) in (0..).zip(kinds) {
        master.submit(1, 1, kind, request);
    }
    master.scheduler.abandon_requests(1);
    assert_eq!(master.run_all(), [3, 4, 5]);
    assert!(master.scheduler.is_empty());
}

#[test]
fn a_retry_joins_a_running_pillar_and_a_late_one_gets_the_cached_reply() {
    let mut master = Master::new(2);
    master.submit(1, 1, PILLAR, 7);
    let (worker, _) = master.start().unwrap();
    master.scheduler.abandon_requests(1);
    master.submit(2, 1, PILLAR, 7);
    assert_eq!(master.start(), None);
    assert_eq!(master.finish(worker, true), [1, 2]);

    assert!(master.submit(3, 1, PILLAR, 7));
    master.epoch = Some(1);
    assert!(!master.submit(4, 1, PILLAR, 7), "a key has changed");
    master.epoch = Some(0);
    master.now += CACHE_TTL;
    assert!(!master.submit(5, 1, PILLAR, 7));
}

#[test]
fn a_hung_render_is_started_once_more_and_the_first_to_end_answers() {
    for winner in 0..2 {
        let mut master = Master::new(3);
        master.submit(1, 1, PILLAR, 7);
        let mut workers = vec![master.start().unwrap().0];
        master.scheduler.abandon_requests(1);
        master.submit(2, 1, PILLAR, 7);
        for _ in 0..5 {
            master.now += RENDER_TIMEOUT;
            master.scheduler.expire(master.now);
            workers.extend(master.start().map(|(worker, _)| worker));
        }
        assert_eq!(workers.len(), 2);
        assert_eq!(master.finish(workers[winner], true), [2]);
        assert!(master.finish(workers[1 - winner], true).is_empty());
        master.scheduler.expire(master.now + CACHE_TTL);
        assert!(master.scheduler.is_empty());
    }
}

#[test]
fn a_failed_pillar_is_not_cached_and_only_pillars_are_joined() {
    let mut master = Master::new(1);
    master.submit(1, 1, PILLAR, 7);
    master.start();
    master.finish(0, false);
    assert!(!master.submit(1, 1, PILLAR, 7));
    master.epoch = None;
    for kind in [PILLAR, Kind::Read, RETURN, Kind::Other, Kind::SignIn] {
        master.submit(2, 1, kind, 7);
        master.submit(3, 1, kind, 7);
    }
    assert_eq!(master.run_all().len(), 11);
}

#[test]
fn sign_ins_and_returns_pass_pillars_which_go_newest_first_once_backlogged() {
    for (wait, pillars) in [(0, [1, 2, 3]), (2, [3, 2, 1])] {
        let mut master = Master::new(1);
        for (minion, kind) in (1..).zip([PILLAR, PILLAR, PILLAR, Kind::SignIn, RETURN]) {
            master.submit(minion, minion, kind, minion);
        }
        master.now += Duration::from_secs(wait);
        assert_eq!(master.run_all(), [&[4, 5], &pillars[..]].concat());
    }
}

#[test]
fn sign_ins_get_one_worker_per_core_while_pillars_wait() {
    let mut master = Master::new(5);
    master.submit(9, 9, PILLAR, 9);
    for client in 1..6 {
        master.submit(client, client, Kind::SignIn, client);
    }
    assert_eq!(master.start_all(), [1, 2, 9, 3, 4]);
}

#[test]
fn a_flooding_minion_starves_nobody() {
    for (flood, victim, max_turns) in [
        (PILLAR, PILLAR, 2),
        (Kind::Read, RETURN, 2),
        (Kind::Read, PILLAR, 257),
        (RETURN, RETURN, 2),
        (Kind::Download, PILLAR, 33),
        (Kind::Unreadable, Kind::Other, 1),
    ] {
        let mut master = Master::new(1);
        (1..50).for_each(|request| _ = master.submit(100 + request, 1, flood, request));
        master.submit(2, 2, victim, 0);
        let served = (50..50 + max_turns).any(|request| {
            master.now += Duration::from_secs(1);
            master.submit(1, 1, flood, request);
            master.run_one() == Some(0)
        });
        assert!(served, "{flood:?} starved {victim:?}");
    }
}

#[test]
fn only_a_connection_a_minions_events_and_one_files_upload_keep_their_order() {
    let upload = |path| Kind::Write(Some(WriteStream::Upload(path)));
    for (first, (client, minion, second), waits) in [
        (RETURN, (2, 1, RETURN), false),
        (RETURN, (2, 1, EVENT), false),
        (EVENT, (2, 1, RETURN), false),
        (EVENT, (2, 2, EVENT), false),
        (upload(1), (2, 1, upload(2)), false),
        (upload(1), (2, 2, upload(1)), false),
        (RETURN, (1, 1, RETURN), true),
        (RETURN, (1, 1, EVENT), true),
        (EVENT, (2, 1, EVENT), true),
        (upload(1), (2, 1, upload(1)), true),
    ] {
        let mut master = Master::new(2);
        master.submit(1, 1, first, 1);
        master.submit(client, minion, second, 2);
        assert_eq!(
            master.start_all() == [1],
            waits,
            "{first:?}, then {second:?}"
        );
    }
}

#[test]
fn a_write_that_hangs_is_passed_and_the_rest_keep_their_order() {
    let mut master = Master::new(3);
    (1..5).for_each(|request| _ = master.submit(request / 2, 1, EVENT, request));
    assert_eq!(master.start_all(), [1]);
    assert!(
        master
            .scheduler
            .expire(master.now + HANG_TIMEOUT / 2)
            .is_empty()
    );
    assert_eq!(master.start(), None);

    master.now += HANG_TIMEOUT;
    assert_eq!(master.scheduler.expire(master.now).len(), 1);
    let (worker, request) = master.start().unwrap();
    assert_eq!((request, master.start()), (2, None));
    master.finish(worker, true);
    assert_eq!(master.run_all(), [3, 4]);
}

#[test]
fn a_fast_or_new_downloader_passes_thousands_of_slow_ones() {
    let mut master = Master::new(1);
    let fast = Sender::Minion("0".into());
    master.read_a_mib(&fast, Duration::from_millis(10));
    (2..4000).for_each(|minion| _ = master.submit(minion, minion, Kind::Download, minion));
    master.now += Duration::from_secs(1);
    for minion in [1, 0, 0, 0] {
        master.submit(minion, minion, Kind::Download, minion);
        assert!((0..2).any(|_| master.run_one() == Some(minion)));
    }

    master.headroom = Headroom::FastDownloads;
    master.submit(0, 0, Kind::Download, 0);
    master.submit(1, 1, PILLAR, 1);
    assert_eq!(master.run_all(), [0, 1]);
    master.read_a_mib(&fast, Duration::from_secs(40));
    master.submit(0, 0, Kind::Download, 0);
    assert_eq!(master.start(), None);
}

#[test]
fn queued_downloads_follow_their_minions_speed() {
    let mut master = Master::new(1);
    let minion = Sender::Minion("0".into());
    master.read_a_mib(&minion, Duration::from_millis(10));
    master.headroom = Headroom::FastDownloads;
    (0..3).for_each(|request| _ = master.submit(request, 0, Kind::Download, request));
    assert_eq!(master.run_one(), Some(0));

    master.scheduler.note_download_start(&minion, 1 << 20);
    assert_eq!(master.start(), None);
    master.read_a_mib(&minion, Duration::from_millis(10));
    assert_eq!(master.run_all(), [1, 2]);
}

#[test]
fn large_unverified_requests_get_half_of_the_workers_and_a_bounded_queue() {
    let mut master = Master::new(5);
    master.padding = MAX_UNVERIFIED_SIZE / 4;
    let refused = (0..100).filter(|&client| master.submit(client, 0, Kind::Unreadable, client));
    assert_eq!(refused.count(), 96);
    assert_eq!(master.start_all(), [0, 1]);
    master.now += HANG_TIMEOUT;
    assert_eq!(master.start_all(), [2, 3]);

    let mut master = Master::new(1);
    for client in 0..10_000 {
        assert!(!master.submit(client, 0, Kind::SignIn, client));
        master.scheduler.abandon_requests(client);
    }
    let queued = master.scheduler.unanswered();
    assert!(queued < 1000 && queued + master.scheduler.take_dropped() == 10_000);
}

#[test]
fn only_a_write_has_its_time_in_the_queue_taken_off_its_age() {
    for (kind, seconds) in [(RETURN, 9), (Kind::Other, 0), (PILLAR, 0)] {
        let mut master = Master::new(1);
        master.submit(1, 1, kind, 1);
        let start = master
            .scheduler
            .dispatch(master.now + Duration::from_secs(9), Headroom::All);
        assert_eq!(start.unwrap().queued_for.as_secs(), seconds);
    }
}

#[test]
fn a_dead_worker_costs_only_a_request_that_it_may_have_begun() {
    let mut master = Master::new(3);
    master.submit(1, 1, RETURN, 1);
    master.submit(1, 1, RETURN, 2);
    let (worker, _) = master.start().unwrap();
    assert!(master.scheduler.remove_worker(worker, false).is_empty());
    let (worker, request) = master.start().unwrap();
    assert_eq!(
        (request, master.scheduler.remove_worker(worker, true).len()),
        (1, 1)
    );
    assert_eq!(master.run_all(), [2]);
}

#[test]
fn a_large_request_that_kills_its_readers_fails_and_a_small_one_is_tried_again() {
    for (padding, workers_lost) in [(2 << 20, 3), (0, 9)] {
        let mut master = Master::new(9);
        master.padding = padding;
        master.submit(1, 1, RETURN, 1);
        let mut failed = Vec::new();
        while let Some((worker, _)) = master.start() {
            failed.extend(master.scheduler.remove_worker(worker, false));
        }
        assert_eq!(master.scheduler.totals.workers_lost, workers_lost);
        assert_eq!(failed.len() + master.scheduler.unanswered(), 1);
        assert_eq!(failed.is_empty(), padding == 0);
    }
}

#[test]
fn statistics_follow_a_backlog_from_its_start_to_its_end() {
    let mut master = Master::new(2);
    let after = |master: &mut Master, seconds| {
        let each_second = (0..seconds).map(|_| {
            master.now += Duration::from_secs(1);
            master.scheduler.statistics(master.now, Duration::ZERO)
        });
        each_second.reduce(|_, latest| latest).unwrap()
    };
    master.submit(1, 1, Kind::Read, 0);
    assert!(!after(&mut master, 9).is_overloaded, "workers are starting");
    master.run_all();

    (1..3).for_each(|request| _ = master.submit(1, 1, RETURN, request));
    let (worker, _) = master.start().unwrap();
    let held = after(&mut master, 20);
    assert_eq!((held.workers, held.busy_workers, held.queued), (2, 1, 1));
    assert_eq!(
        (held.oldest_wait.as_secs(), held.is_overloaded),
        (20, false)
    );

    master.scheduler.remove_worker(1 - worker, true);
    for (client, request) in [(2, 7), (3, 7), (4, 8)] {
        master.submit(client, request, PILLAR, request);
    }
    assert!(!after(&mut master, 5).is_overloaded);
    assert!(after(&mut master, 1).is_overloaded);

    master.scheduler.abandon_requests(4);
    master.finish(worker, true);
    master.run_all();
    assert!(after(&mut master, 10).is_overloaded);
    let end = after(&mut master, 1);
    assert_eq!((end.queued, end.is_overloaded), (0, false));
    assert_eq!(
        (end.oldest_wait.as_secs(), end.recent_wait.as_secs()),
        (0, 26)
    );
    let totals = end.totals;
    assert_eq!(
        (
            totals.requests,
            totals.joined,
            totals.skipped,
            totals.workers_lost
        ),
        (6, 1, 1, 1)
    );
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn writes_run_once_and_events_in_order_and_nothing_is_left_behind(
        steps in vec((0..10usize, 0..4u64, 0..3u64), 0..150),
    ) {
        const FIRST_WRITE: u64 = 1000;
        let mut master = Master::new(3);
        let mut running = BTreeMap::new();
        let (mut sent, mut ended) = (Vec::new(), Vec::new());
        let minion_of = |write: u64| write / FIRST_WRITE;
        let drain = (0..450).map(|step| (8, 0, step % 3));
        for (number, (step, client, choice)) in (0..).zip(steps.into_iter().chain(drain)) {
            master.now += Duration::from_millis(100);
            match step {
                0..4 => _ = master.submit(client, choice, [PILLAR, Kind::Read, Kind::SignIn, Kind::Other][step], choice),
                4 | 5 => {
                    let write = (choice + 1) * FIRST_WRITE + number;
                    sent.push(write);
                    master.submit(client, choice, EVENT, write);
                }
                6 => master.scheduler.abandon_requests(client),
                7 => _ = master.submit(client, choice, RETURN, choice),
                _ => {
                    ended.extend(running.remove(&choice).filter(|&request| request >= FIRST_WRITE));
                    master.finish(choice, true);
                }
            }
            while let Some((worker, request)) = master.start() {
                prop_assert_eq!(running.insert(worker, request), None);
            }
        }
        sent.sort_by_key(|&write| minion_of(write));
        ended.sort_by_key(|&write| minion_of(write));
        prop_assert_eq!(ended, sent);
        master.scheduler.expire(master.now + CACHE_TTL);
        prop_assert!(master.scheduler.is_empty());
    }
}

/// Minions that all request a pillar at once. Each tries a request three times, and then makes a
/// new request.
struct Herd {
    minions: u64,
    workers: u64,
    render_ms: u64,
    timeout_ms: u64,
    /// Behave like Salt 3006.6, which sends a retry only after the late reply to the last try has
    /// come.
    stays_connected: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Rendered { worker: PeerId },
    Send { minion: u64, attempt: u64 },
    TimedOut { minion: u64, attempt: u64 },
}

impl Herd {
    const TRIES: u64 = 3;

    fn connection(&self, minion: u64, attempt: u64) -> PeerId {
        let first = if self.stays_connected {
            attempt - attempt % Self::TRIES
        } else {
            attempt
        };
        first * self.minions + minion
    }

    /// Returns the time taken and the renders made, each as a percentage of the ideal.
    fn run(&self) -> (u64, u64) {
        let mut master = Master::new(self.workers);
        let start = master.now;
        let mut random = fastrand::Rng::with_seed(1);
        // Each waiting minion's current attempt, and the attempt whose reply its socket awaits.
        let mut waiting: BTreeMap<u64, (u64, Option<u64>)> = BTreeMap::new();
        let mut timeline = BTreeSet::new();
        for minion in 0..self.minions {
            waiting.insert(minion, (0, None));
            timeline.insert((random.u64(..500), Event::Send { minion, attempt: 0 }));
        }
        let (mut renders, mut end) = (0, 0);
        while !waiting.is_empty() {
            let (time, event) = timeline.pop_first().expect("somebody was forgotten");
            (master.now, end) = (start + Duration::from_millis(time), time);
            let mut answered = Vec::new();
            match event {
                Event::Rendered { worker } => answered = master.finish(worker, true),
                Event::Send { minion, attempt } => {
                    let Some(state) = waiting.get_mut(&minion) else {
                        continue;
                    };
                    state.0 = attempt;
                    timeline.insert((time + self.timeout_ms, Event::TimedOut { minion, attempt }));
                    if state.1.is_none() {
                        state.1 = Some(attempt);
                        let client = self.connection(minion, attempt);
                        let request = attempt / Self::TRIES * self.minions + minion;
                        answered.extend(
                            master
                                .submit(client, minion, PILLAR, request)
                                .then_some(client),
                        );
                    }
                }
                Event::TimedOut { minion, attempt } => {
                    let Some(state) = waiting.get_mut(&minion) else {
                        continue;
                    };
                    let client = self.connection(minion, attempt);
                    if client != self.connection(minion, attempt + 1) {
                        master.scheduler.abandon_requests(client);
                        state.1 = None;
                    }
                    timeline.insert((
                        time + random.u64(1..300),
                        Event::Send {
                            minion,
                            attempt: attempt + 1,
                        },
                    ));
                }
            }
            for client in answered {
                let minion = client % self.minions;
                if let Some(&(attempt, Some(sent))) = waiting.get(&minion)
                    && self.connection(minion, sent) == client
                {
                    let request = attempt / Self::TRIES * self.minions + minion;
                    if sent == attempt || master.submit(client, minion, PILLAR, request) {
                        waiting.remove(&minion);
                    } else {
                        waiting.insert(minion, (attempt, Some(attempt)));
                    }
                }
            }
            while let Some((worker, _)) = master.start() {
                renders += 1;
                timeline.insert((time + self.render_ms, Event::Rendered { worker }));
            }
        }
        let ideal = self.minions * self.render_ms / self.workers;
        (100 * end / ideal, 100 * renders / self.minions)
    }
}

#[test]
fn herds_are_served_in_nearly_the_ideal_time() {
    for (minions, workers, render_ms, timeout_ms) in [
        (80, 5, 1000, 4000),
        (3000, 5, 300, 30_000),
        (100_000, 200, 300, 60_000),
    ] {
        for stays_connected in [false, true] {
            let herd = Herd {
                minions,
                workers,
                render_ms,
                timeout_ms,
                stays_connected,
            };
            let (time, renders) = herd.run();
            assert!(
                time <= 115 && renders < 110,
                "{minions} minions took {time}% of the ideal time and {renders}% of the renders"
            );
        }
    }
}
