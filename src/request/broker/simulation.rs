//! The scheduler's tests: single cases, random histories and whole herds, in simulated time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;

use super::PeerId;
use super::admission::Room;
use super::body::Body;
use super::kept::Kept;
use super::label::{Kind, Label, PillarKey, Sender, Stamp, Stream};
use super::pool::HANG_TIMEOUT;
use super::scheduler::{Asker, RENDER_TIMEOUT, Scheduler};

const PILLAR: Kind = Kind::Pillar;
const RETURN: Kind = Kind::Write(None);
const EVENT: Kind = Kind::Write(Some(Stream::Events));
const CORES: usize = 2;
const KEEP: Duration = Duration::from_secs(5);

const UNVERIFIED_LIMIT: usize = 1 << 20;

fn name(body: &Body) -> u64 {
    u64::from_be_bytes(*body.chunk_at(0).unwrap().from(0).first_chunk().unwrap())
}

/// A scheduler and its clock. A request's body is a number that names it.
struct Master {
    scheduler: Scheduler,
    now: Instant,
    room: Room,
    /// The stamp of the next pillars, and the bytes that follow the next requests' names.
    stamp: Option<Stamp>,
    padding: usize,
}

impl Master {
    fn new(workers: PeerId) -> Self {
        let mut scheduler = Scheduler::new(1, CORES, Kept::new(KEEP, 1 << 20), UNVERIFIED_LIMIT);
        for worker in (0..workers).rev() {
            scheduler.add_worker(worker, 0);
        }
        Self {
            scheduler,
            now: Instant::now(),
            room: Room::All,
            stamp: Some(0),
            padding: 0,
        }
    }

    /// Returns whether it was answered at once.
    fn ask(&mut self, client: PeerId, minion: u64, kind: Kind, request: u64) -> bool {
        let is_signed_in = !matches!(kind, Kind::SignIn | Kind::Unreadable);
        let sender = if is_signed_in {
            Sender::Minion(minion.to_string().into())
        } else {
            Sender::Connection(client)
        };
        let asker = Asker {
            client,
            ..Asker::default()
        };
        let label = Label {
            kind,
            sender,
            pool: 0,
            is_signed_in,
            unread: None,
            pillar_key: self
                .stamp
                .filter(|_| kind == PILLAR)
                .map(|stamp| PillarKey {
                    stamp,
                    request: request.to_be_bytes().into(),
                }),
        };
        let body = Body::of(&request.to_be_bytes());
        body.append(&vec![0; self.padding]).unwrap();
        !self.scheduler.has_room_for(&label, &body)
            || self
                .scheduler
                .submit(self.now, asker, label, body)
                .is_some()
    }

    fn start(&mut self) -> Option<(PeerId, u64)> {
        let start = self.scheduler.dispatch(self.now, self.room)?;
        Some((start.worker, name(&start.body)))
    }

    fn start_all(&mut self) -> Vec<u64> {
        std::iter::from_fn(|| self.start())
            .map(|(_, request)| request)
            .collect()
    }

    fn finish(&mut self, worker: PeerId, succeeded: bool) -> Vec<PeerId> {
        let job = self
            .scheduler
            .finish(self.now, worker, succeeded.then(|| Body::of(&[])));
        let askers = job.into_iter().flat_map(|job| job.askers);
        askers.map(|asker| asker.client).collect()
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
fn only_questions_are_dropped_when_their_asker_leaves() {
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
        master.ask(1, 1, kind, request);
    }
    master.scheduler.leave(1);
    assert_eq!(master.run_all(), [3, 4, 5]);
    assert!(master.scheduler.holds_nothing());
}

#[test]
fn a_retry_joins_a_running_pillar_and_a_late_one_gets_the_kept_reply() {
    let mut master = Master::new(2);
    master.ask(1, 1, PILLAR, 7);
    let (worker, _) = master.start().unwrap();
    master.scheduler.leave(1);
    master.ask(2, 1, PILLAR, 7);
    assert_eq!(master.start(), None);
    assert_eq!(master.finish(worker, true), [1, 2]);

    assert!(master.ask(3, 1, PILLAR, 7));
    master.stamp = Some(1);
    assert!(!master.ask(4, 1, PILLAR, 7), "a key has changed");
    master.stamp = Some(0);
    master.now += KEEP;
    assert!(!master.ask(5, 1, PILLAR, 7));
}

#[test]
fn a_retry_waits_only_so_long_for_a_render_and_the_first_to_end_answers() {
    for winner in 0..2 {
        let mut master = Master::new(3);
        master.ask(1, 1, PILLAR, 7);
        let mut workers = vec![master.start().unwrap().0];
        master.scheduler.leave(1);
        master.ask(2, 1, PILLAR, 7);
        for _ in 0..5 {
            master.now += RENDER_TIMEOUT;
            master.scheduler.expire(master.now);
            workers.extend(master.start().map(|(worker, _)| worker));
        }
        assert_eq!(workers.len(), 2);
        assert_eq!(master.finish(workers[winner], true), [2]);
        assert!(master.finish(workers[1 - winner], true).is_empty());
        master.scheduler.expire(master.now + KEEP);
        assert!(master.scheduler.holds_nothing());
    }
}

#[test]
fn a_failed_pillar_is_not_kept_and_nothing_else_is_joined() {
    let mut master = Master::new(1);
    master.ask(1, 1, PILLAR, 7);
    master.start();
    master.finish(0, false);
    assert!(!master.ask(1, 1, PILLAR, 7));
    master.stamp = None;
    for kind in [PILLAR, Kind::Read, RETURN, Kind::Other, Kind::SignIn] {
        master.ask(2, 1, kind, 7);
        master.ask(3, 1, kind, 7);
    }
    assert_eq!(master.run_all().len(), 11);
}

#[test]
fn sign_ins_and_returns_pass_pillars_which_go_newest_first_once_backlogged() {
    for (wait, pillars) in [(0, [1, 2, 3]), (2, [3, 2, 1])] {
        let mut master = Master::new(1);
        for (minion, kind) in (1..).zip([PILLAR, PILLAR, PILLAR, Kind::SignIn, RETURN]) {
            master.ask(minion, minion, kind, minion);
        }
        master.now += Duration::from_secs(wait);
        assert_eq!(master.run_all(), [&[4, 5], &pillars[..]].concat());
    }
}

#[test]
fn sign_ins_leave_to_pillars_the_workers_that_have_no_core() {
    let mut master = Master::new(5);
    master.ask(9, 9, PILLAR, 9);
    for client in 1..6 {
        master.ask(client, client, Kind::SignIn, client);
    }
    assert_eq!(master.start_all(), [1, 2, 9, 3, 4]);
}

#[test]
fn a_flooding_minion_starves_nobody() {
    for (flood, victim, most_turns) in [
        (PILLAR, PILLAR, 2),
        (Kind::Read, RETURN, 2),
        (Kind::Read, PILLAR, 257),
        (RETURN, RETURN, 2),
        (Kind::Download, PILLAR, 33),
        (Kind::Unreadable, Kind::Other, 1),
    ] {
        let mut master = Master::new(1);
        (1..50).for_each(|request| _ = master.ask(100 + request, 1, flood, request));
        master.ask(2, 2, victim, 0);
        let served = (50..50 + most_turns).any(|request| {
            master.now += Duration::from_secs(1);
            master.ask(1, 1, flood, request);
            master.run_one() == Some(0)
        });
        assert!(served, "{flood:?} starved {victim:?}");
    }
}

#[test]
fn only_a_connection_a_minions_events_and_one_files_upload_keep_their_order() {
    let upload = |path| Kind::Write(Some(Stream::Upload(path)));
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
        master.ask(1, 1, first, 1);
        master.ask(client, minion, second, 2);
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
    (1..5).for_each(|request| _ = master.ask(request / 2, 1, EVENT, request));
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
    let (fast, speeds) = (Sender::Minion("0".into()), &mut master.scheduler.speeds);
    speeds.note_start(&fast, 1 << 20);
    speeds.note_end(&fast, 1 << 20, Duration::from_millis(10));
    (2..4000).for_each(|minion| _ = master.ask(minion, minion, Kind::Download, minion));
    master.now += Duration::from_secs(1);
    for minion in [1, 0, 0, 0] {
        master.ask(minion, minion, Kind::Download, minion);
        assert!((0..2).any(|_| master.run_one() == Some(minion)));
    }

    master.room = Room::FastDownloads;
    master.ask(0, 0, Kind::Download, 0);
    master.ask(1, 1, PILLAR, 1);
    assert_eq!(master.run_all(), [0, 1]);
    master
        .scheduler
        .speeds
        .note_end(&fast, 1 << 20, Duration::from_secs(40));
    master.ask(0, 0, Kind::Download, 0);
    assert_eq!(master.start(), None);
}

#[test]
fn strangers_get_half_of_the_workers_for_large_requests_and_a_bounded_queue() {
    let mut master = Master::new(5);
    master.padding = UNVERIFIED_LIMIT / 4;
    let refused = (0..100).filter(|&client| master.ask(client, 0, Kind::Unreadable, client));
    assert_eq!(refused.count(), 96);
    assert_eq!(master.start_all(), [0, 1]);
    master.now += HANG_TIMEOUT;
    assert_eq!(master.start_all(), [2, 3]);

    let mut master = Master::new(1);
    for client in 0..10_000 {
        assert!(!master.ask(client, 0, Kind::SignIn, client));
        master.scheduler.leave(client);
    }
    let queued = master.scheduler.unanswered();
    assert!(queued < 1000 && queued + master.scheduler.take_dropped() == 10_000);
}

#[test]
fn only_a_record_is_excused_its_time_in_the_queue() {
    for (kind, seconds) in [(RETURN, 9), (Kind::Other, 0), (PILLAR, 0)] {
        let mut master = Master::new(1);
        master.ask(1, 1, kind, 1);
        let start = master
            .scheduler
            .dispatch(master.now + Duration::from_secs(9), Room::All);
        assert_eq!(start.unwrap().briefing.excused.as_secs(), seconds);
    }
}

#[test]
fn a_dead_worker_costs_only_a_request_that_it_may_have_begun() {
    let mut master = Master::new(3);
    master.ask(1, 1, RETURN, 1);
    master.ask(1, 1, RETURN, 2);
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
fn statistics_follow_a_backlog_from_its_start_to_its_end() {
    let mut master = Master::new(2);
    let after = |master: &mut Master, seconds| {
        let each_second = (0..seconds).map(|_| {
            master.now += Duration::from_secs(1);
            master.scheduler.statistics(master.now, Duration::ZERO)
        });
        each_second.reduce(|_, latest| latest).unwrap()
    };
    master.ask(1, 1, Kind::Read, 0);
    assert!(!after(&mut master, 9).is_overloaded, "workers are starting");
    master.run_all();

    (1..3).for_each(|request| _ = master.ask(1, 1, RETURN, request));
    let (worker, _) = master.start().unwrap();
    let held = after(&mut master, 20);
    assert_eq!((held.workers, held.busy_workers, held.queued), (2, 1, 1));
    assert_eq!(
        (held.oldest_wait.as_secs(), held.is_overloaded),
        (20, false)
    );

    master.scheduler.remove_worker(1 - worker, true);
    for (client, request) in [(2, 7), (3, 7), (4, 8)] {
        master.ask(client, request, PILLAR, request);
    }
    assert!(!after(&mut master, 5).is_overloaded);
    assert!(after(&mut master, 1).is_overloaded);

    master.scheduler.leave(4);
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
        const FIRST_RECORD: u64 = 1000;
        let mut master = Master::new(3);
        let mut running = BTreeMap::new();
        let (mut sent, mut ended) = (Vec::new(), Vec::new());
        let minion_of = |record: u64| record / FIRST_RECORD;
        let drain = (0..450).map(|step| (8, 0, step % 3));
        for (number, (step, client, choice)) in (0..).zip(steps.into_iter().chain(drain)) {
            master.now += Duration::from_millis(100);
            match step {
                0..4 => _ = master.ask(client, choice, [PILLAR, Kind::Read, Kind::SignIn, Kind::Other][step], choice),
                4 | 5 => {
                    let record = (choice + 1) * FIRST_RECORD + number;
                    sent.push(record);
                    master.ask(client, choice, EVENT, record);
                }
                6 => master.scheduler.leave(client),
                7 => _ = master.ask(client, choice, RETURN, choice),
                _ => {
                    ended.extend(running.remove(&choice).filter(|&it| it >= FIRST_RECORD));
                    master.finish(choice, true);
                }
            }
            while let Some((worker, request)) = master.start() {
                prop_assert_eq!(running.insert(worker, request), None);
            }
        }
        sent.sort_by_key(|&record| minion_of(record));
        ended.sort_by_key(|&record| minion_of(record));
        prop_assert_eq!(ended, sent);
        master.scheduler.expire(master.now + KEEP);
        prop_assert!(master.scheduler.holds_nothing());
    }
}

/// Minions that all want a pillar. Each sends a request three times, and then makes a new one.
struct Herd {
    minions: u64,
    workers: u64,
    render_ms: u64,
    timeout_ms: u64,
    /// As 3006.6 does: a retry is sent only once the reply that timed out has come.
    stays_connected: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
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
        let mut agenda = BTreeSet::new();
        for minion in 0..self.minions {
            waiting.insert(minion, (0, None));
            agenda.insert((random.u64(..500), Happening::Send { minion, attempt: 0 }));
        }
        let (mut renders, mut end) = (0, 0);
        while !waiting.is_empty() {
            let (time, happening) = agenda.pop_first().expect("somebody was forgotten");
            (master.now, end) = (start + Duration::from_millis(time), time);
            let mut answered = Vec::new();
            match happening {
                Happening::Rendered { worker } => answered = master.finish(worker, true),
                Happening::Send { minion, attempt } => {
                    let Some(state) = waiting.get_mut(&minion) else {
                        continue;
                    };
                    state.0 = attempt;
                    agenda.insert((
                        time + self.timeout_ms,
                        Happening::TimedOut { minion, attempt },
                    ));
                    if state.1.is_none() {
                        state.1 = Some(attempt);
                        let client = self.connection(minion, attempt);
                        let request = attempt / Self::TRIES * self.minions + minion;
                        answered.extend(
                            master
                                .ask(client, minion, PILLAR, request)
                                .then_some(client),
                        );
                    }
                }
                Happening::TimedOut { minion, attempt } => {
                    let Some(state) = waiting.get_mut(&minion) else {
                        continue;
                    };
                    let client = self.connection(minion, attempt);
                    if client != self.connection(minion, attempt + 1) {
                        master.scheduler.leave(client);
                        state.1 = None;
                    }
                    agenda.insert((
                        time + random.u64(1..300),
                        Happening::Send {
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
                    if sent == attempt || master.ask(client, minion, PILLAR, request) {
                        waiting.remove(&minion);
                    } else {
                        waiting.insert(minion, (attempt, Some(attempt)));
                    }
                }
            }
            while let Some((worker, _)) = master.start() {
                renders += 1;
                agenda.insert((time + self.render_ms, Happening::Rendered { worker }));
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
