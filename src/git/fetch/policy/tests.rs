//! The fetch policy in simulated time. Times are whole seconds since an arbitrary start.

use std::time::UNIX_EPOCH;

use proptest::prelude::*;

use super::FetchReason::{EmptyCache, Explicit, Opportunistic, Scheduled, Unshallow};
use super::*;

const TIMEOUT: u64 = 60;
const DAY: u64 = 86_400;

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + secs(1_000_000 + second)
}

fn policy(reason: &FetchReason) -> FetchPolicy<'_> {
    FetchPolicy {
        reason,
        timeout: secs(TIMEOUT),
    }
}

fn missing_ref(has_fallback: bool) -> FetchReason {
    let name = "dev".into();
    FetchReason::MissingRef { name, has_fallback }
}

fn import() -> FetchReason {
    FetchReason::Import("/stock/clone".into())
}

fn all_reasons() -> Vec<FetchReason> {
    let mut reasons = vec![Scheduled, Explicit, Opportunistic, EmptyCache, Unshallow];
    reasons.extend([missing_ref(false), missing_ref(true), import()]);
    reasons
}

fn holder(state: State, age: u64) -> Holder {
    Holder {
        state,
        pid: Some(1),
        machine: None,
        age: secs(age),
    }
}

fn failed_at(second: u64, stalled: bool) -> CacheFacts {
    let mut facts = CacheFacts::default();
    facts.health.failing_since = Some(at(second));
    facts.health.last_failure = Some(Failure {
        message: "the cause".into(),
        stalled,
        at: at(second),
    });
    facts
}

fn succeeded_at(second: u64) -> CacheFacts {
    let mut facts = CacheFacts::default();
    facts.health.last_success = Some(at(second));
    facts
}

/// When an update that starts to wait at second 0 gives up on a lock that is `age` old by then.
fn gives_up_at(reason: &FetchReason, age: u64, facts: impl Fn(u64) -> CacheFacts) -> Option<u64> {
    (0..DAY).find(|&now| {
        let holder = holder(State::Running, age + now);
        !policy(reason).keeps_waiting(&facts(now), &holder, secs(now), at(now))
    })
}

/// The first second at which a reader that asks then may make a fetch of its own.
fn fetches_at(reason: &FetchReason, facts: &CacheFacts) -> Option<u64> {
    let reusable = |now| policy(reason).reusable_outcome(facts, at(now), at(now));
    (0..DAY).find(|&now| reusable(now).is_none())
}

fn progress_until(end: u64) -> impl Fn(u64) -> CacheFacts {
    move |now| CacheFacts {
        last_progress: Some(at(now.min(end))),
        ..CacheFacts::default()
    }
}

#[test]
fn each_reason_waits_its_own_time_for_a_silent_holder() {
    for (reason, seconds) in [
        (Scheduled, 0),
        (Opportunistic, 0),
        (missing_ref(true), 3),
        (missing_ref(false), 20),
        (EmptyCache, 20),
        (Unshallow, 20),
        (import(), 20),
        (Explicit, TIMEOUT + 3),
    ] {
        let found = gives_up_at(&reason, 0, |_| CacheFacts::default());
        assert_eq!(found, Some(seconds), "{reason:?}");
    }
}

#[test]
fn nobody_waits_for_a_manual_lock() {
    let (facts, manual) = (CacheFacts::default(), holder(State::Manual, 0));
    for reason in all_reasons() {
        assert!(!policy(&reason).keeps_waiting(&facts, &manual, secs(0), at(0)));
    }
}

#[test]
fn only_an_explicit_update_waits_for_as_long_as_the_holder_makes_progress() {
    assert_eq!(gives_up_at(&Explicit, 0, progress_until(DAY)), None);
    let after_the_stall = Some(1000 + TIMEOUT + 3);
    assert_eq!(
        gives_up_at(&Explicit, 0, progress_until(1000)),
        after_the_stall
    );
    assert_eq!(gives_up_at(&EmptyCache, 0, progress_until(DAY)), Some(20));
}

#[test]
fn the_age_of_the_lock_counts_against_a_reader_but_not_against_a_command() {
    let no_facts = |_| CacheFacts::default();
    assert_eq!(gives_up_at(&EmptyCache, 15, no_facts), Some(5));
    assert_eq!(gives_up_at(&missing_ref(false), 500, no_facts), Some(0));
    assert_eq!(gives_up_at(&Explicit, 500, no_facts), Some(TIMEOUT + 3));
}

#[test]
fn a_reader_does_not_wait_for_a_remote_whose_last_update_stalled() {
    for reason in [EmptyCache, missing_ref(false), Unshallow] {
        assert_eq!(gives_up_at(&reason, 0, |_| failed_at(0, true)), Some(0));
        assert_eq!(gives_up_at(&reason, 0, |_| failed_at(0, false)), Some(20));
    }
}

#[test]
fn an_import_waits_only_until_something_is_published() {
    let published_at_7 = |now| CacheFacts {
        is_published: now >= 7,
        ..CacheFacts::default()
    };
    assert_eq!(gives_up_at(&import(), 0, published_at_7), Some(7));
}

#[test]
fn only_a_reader_with_no_cache_has_a_shorter_stall_limit() {
    for reason in all_reasons() {
        let limit = if reason == EmptyCache { 20 } else { TIMEOUT };
        assert_eq!(policy(&reason).stall_limit(), secs(limit), "{reason:?}");
    }
}

#[test]
fn a_wait_behind_a_stalled_update_counts_against_the_stall_limit() {
    let limit = |facts, waited| policy(&Explicit).stall_limit_after(facts, secs(waited));
    let (stalled, refused) = (failed_at(0, true), failed_at(0, false));
    assert_eq!(limit(&stalled, 45), secs(15));
    assert_eq!(limit(&stalled, 600), secs(3));
    assert_eq!(limit(&refused, 45), secs(TIMEOUT));
}

#[test]
fn a_stall_keeps_readers_away_for_a_while() {
    let stalled = CacheFacts {
        full_history_requested: Some(at(1)),
        ..failed_at(0, true)
    };
    for (reason, seconds) in [
        (Opportunistic, 300),
        (missing_ref(false), 300),
        (EmptyCache, TIMEOUT),
        (Unshallow, TIMEOUT),
        (Scheduled, 0),
        (Explicit, 0),
        (import(), 0),
    ] {
        assert_eq!(fetches_at(&reason, &stalled), Some(seconds), "{reason:?}");
    }
    let outcome = policy(&EmptyCache).reusable_outcome(&stalled, at(1), at(1));
    assert_eq!(outcome, Some(Outcome::Failed("the cause".into())));
}

#[test]
fn neither_a_quick_failure_nor_a_stall_before_a_recovery_keeps_readers_away() {
    let mut recovered = failed_at(0, true);
    recovered.health.failing_since = None;
    for reason in [Opportunistic, EmptyCache, missing_ref(false)] {
        assert_eq!(fetches_at(&reason, &failed_at(0, false)), Some(0));
        assert_eq!(fetches_at(&reason, &recovered), Some(0));
    }
}

#[test]
fn a_reader_reuses_only_an_update_that_began_after_it_asked() {
    for reason in [Opportunistic, EmptyCache, missing_ref(true)] {
        let reused = |began| policy(&reason).reusable_outcome(&succeeded_at(began), at(5), at(9));
        assert_eq!(reused(6), Some(Outcome::Unchanged));
        assert_eq!([reused(4), reused(5)], [None, None]);
    }
}

#[test]
fn a_clock_that_was_set_back_keeps_nobody_away_and_nobody_waiting() {
    assert_eq!(fetches_at(&EmptyCache, &succeeded_at(500)), Some(0));
    assert_eq!(fetches_at(&EmptyCache, &failed_at(500, true)), Some(0));
    let future = CacheFacts {
        last_progress: Some(at(2 * DAY)),
        last_reader_timeout: Some(at(2 * DAY)),
        ..CacheFacts::default()
    };
    assert!(!future.is_left_to_schedule(at(0)));
    assert_eq!(
        gives_up_at(&Explicit, 0, |_| future.clone()),
        Some(TIMEOUT + 3)
    );
}

#[test]
fn readers_try_for_the_whole_history_only_once() {
    let requested_at_5 = |facts| CacheFacts {
        full_history_requested: Some(at(5)),
        ..facts
    };
    let [failed_before, failed_after] = [4, 6].map(|at| requested_at_5(failed_at(at, false)));
    assert_eq!(fetches_at(&Unshallow, &failed_before), Some(0));
    assert_eq!(fetches_at(&Unshallow, &failed_after), None);

    let mut arrived = requested_at_5(succeeded_at(6));
    assert_eq!(fetches_at(&Unshallow, &arrived), Some(0));
    arrived.has_full_history = true;
    assert_eq!(fetches_at(&Unshallow, &arrived), None);
}

#[test]
fn a_fetch_that_timed_out_is_left_to_the_schedule_until_that_succeeds_or_five_minutes_pass() {
    let mut facts = CacheFacts {
        last_reader_timeout: Some(at(0)),
        ..CacheFacts::default()
    };
    assert!(facts.is_left_to_schedule(at(299)));
    assert!(!facts.is_left_to_schedule(at(300)));
    assert_eq!(fetches_at(&Unshallow, &facts), Some(300));
    facts.health.last_success = Some(at(10));
    assert!(!facts.is_left_to_schedule(at(20)));
}

#[test]
fn a_running_holder_is_hung_after_three_seconds_without_progress() {
    let hung_at = |state, progress_end| {
        let facts = progress_until(progress_end);
        (0..DAY).find(|&now| facts(now).is_hung(&holder(state, now), at(now)))
    };
    assert_eq!(hung_at(State::Running, 0), Some(4));
    assert_eq!(hung_at(State::Running, 100), Some(104));
    assert_eq!(hung_at(State::Manual, 0), None);
    // The marker of an earlier update does not count against a new holder.
    assert!(!progress_until(0)(0).is_hung(&holder(State::Running, 2), at(500)));
}

fn any_facts() -> impl Strategy<Value = CacheFacts> {
    let time = || prop::option::of((0..1000_u64).prop_map(at));
    let failure = prop::option::of((0..1000_u64, any::<bool>()));
    let fields = (
        failure,
        [time(), time(), time(), time()],
        any::<[bool; 2]>(),
    );
    fields.prop_map(|(failure, times, flags)| {
        let failed = failure.map(|(second, stalled)| failed_at(second, stalled));
        CacheFacts {
            health: FetchHealth {
                last_success: times[0],
                ..failed.unwrap_or_default().health
            },
            is_published: flags[0],
            has_full_history: flags[1],
            full_history_requested: times[1],
            last_progress: times[2],
            last_reader_timeout: times[3],
        }
    })
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn readers_never_wait_past_their_timeout_and_others_never_skip_their_fetch(
        facts in any_facts(),
        [asked, now, age] in [0..1000_u64, 0..1000, 0..1000],
    ) {
        for reason in all_reasons() {
            let policy = policy(&reason);
            if reason.is_for_reader() {
                let holder = holder(State::Running, age);
                prop_assert!(!policy.keeps_waiting(&facts, &holder, READER_TIMEOUT, at(now)));
            } else {
                prop_assert_eq!(policy.reusable_outcome(&facts, at(asked), at(now)), None);
            }
        }
    }

    #[test]
    fn waiting_never_lengthens_the_stall_limit_or_makes_it_zero(
        facts in any_facts(),
        [timeout, waited] in [1..100_u64, 0..200],
    ) {
        for reason in all_reasons() {
            let policy = FetchPolicy { reason: &reason, timeout: secs(timeout) };
            let limit = policy.stall_limit_after(&facts, secs(waited));
            prop_assert!(!limit.is_zero() && limit <= policy.stall_limit());
        }
    }
}

/// One worker process that looks up refs.
struct Worker {
    backoff: LookupBackoff,
    start: Instant,
    now: u64,
}

impl Worker {
    fn new() -> Self {
        Self {
            backoff: LookupBackoff::default(),
            start: Instant::now(),
            now: 0,
        }
    }

    /// Makes a lookup that lasts `duration` seconds. Returns false if that is not allowed.
    fn look_up(&mut self, cache: &str, name: &str, duration: u64, answered: bool) -> bool {
        let now = self.start + secs(self.now);
        let Some(lookup) = self.backoff.begin(cache.as_ref(), name, now, at(self.now)) else {
            return false;
        };
        self.now += duration;
        self.backoff.finish(&lookup, answered, now + secs(duration));
        true
    }

    /// Tries each second, and returns how long it had to wait for each of `N` lookups.
    fn pauses<const N: usize>(&mut self, duration: u64, answered: bool) -> [u64; N] {
        [(); N].map(|()| {
            let start = self.now;
            while !self.look_up("cache", "dev", duration, answered) {
                self.now += 1;
            }
            self.now - duration - start
        })
    }

    fn is_conclusive(&mut self, name: &str, last_success: u64) -> bool {
        let health = succeeded_at(last_success).health;
        self.backoff.is_conclusive("cache".as_ref(), name, &health)
    }
}

#[test]
fn the_second_lookup_is_free_and_then_the_pause_scales_up_to_five_minutes() {
    assert_eq!(Worker::new().pauses(1, true), [0, 0, 20, 300, 300]);
    assert_eq!(Worker::new().pauses(3, true), [0, 0, 60, 300, 300]);
    assert_eq!(Worker::new().pauses::<100>(1, true)[99], 300);
}

#[test]
fn a_remote_that_does_not_answer_is_left_alone_for_up_to_a_minute() {
    assert_eq!(Worker::new().pauses(1, false), [0, 20, 20]);
    assert_eq!(Worker::new().pauses(20, false), [0, 60, 60]);
    // A refused connection costs nothing, so it is tried again at once.
    assert_eq!(Worker::new().pauses(0, false), [0, 0, 0]);
}

#[test]
fn an_answer_backs_off_one_ref_and_silence_one_whole_remote() {
    let mut worker = Worker::new();
    worker.pauses::<3>(1, true);
    assert!(!worker.look_up("cache", "dev", 1, true));
    assert!(worker.look_up("cache", "qa", 3, false));
    assert!(!worker.look_up("cache", "prod", 1, true));
    assert!(worker.look_up("another cache", "dev", 1, true));
}

#[test]
fn a_missing_ref_is_in_doubt_from_an_unanswered_lookup_until_an_answer_or_a_later_update() {
    let mut worker = Worker::new();
    worker.now = 100;
    worker.pauses::<2>(1, false);
    assert!(!worker.is_conclusive("dev", 100));
    assert!(worker.is_conclusive("dev", 101));

    // This ref is in doubt because the remote could not even be asked.
    assert!(!worker.look_up("cache", "qa", 1, true));
    assert!(!worker.is_conclusive("qa", 101));

    worker.pauses::<3>(1, true);
    assert!(!worker.look_up("cache", "dev", 1, true));
    assert!(worker.is_conclusive("dev", 0));
}

#[test]
fn a_flood_of_names_is_bounded_and_evicts_the_least_recently_used() {
    let mut worker = Worker::new();
    for name in ["busy", "idle", "busy", "idle"] {
        assert!(worker.look_up("cache", name, 1, true));
    }
    for number in 0..MAX_BACKOFFS + 100 {
        assert!(worker.look_up("cache", &number.to_string(), 0, true));
        assert!(!worker.look_up("cache", "busy", 0, true));
    }
    assert_eq!(worker.backoff.entries.len(), MAX_BACKOFFS);
    assert!(worker.look_up("cache", "idle", 0, true));
}
