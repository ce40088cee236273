//! The state machine of one client: its request queue, deadlines and reconnect back-off.
//!
//! It does no I/O and reads no clock. The caller reports events and passes in the time, so the
//! tests run in simulated time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Backoff;

/// Identifies a request. The caller chooses the ids, and requests are sent in the order of their
/// ids.
pub type RequestId = u64;

/// Bytes that each request adds to the backlog besides its payload, so that the number of tiny
/// requests is bounded too.
const REQUEST_OVERHEAD: usize = 1024;

const RECONNECT_BACKOFF: Backoff = Backoff {
    initial: Duration::from_millis(100),
    max: Duration::from_secs(5),
};

/// Once the client has reconnected, a request that was lost with its connection times out this long
/// after the loss. It equals Salt's shortest request timeout.
const LOST_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request ended with no reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequestFailure {
    TimedOut,
    /// The request had no timeout, and its connection was lost after it was sent.
    Disconnected,
    /// The client was closed.
    Closed,
    /// Queueing the request would have exceeded the limit on unsent bytes.
    BacklogFull,
    /// libzmq cannot parse the master's address.
    BadAddress,
    /// There was no memory for a copy of the request or of its reply.
    OutOfMemory,
}

struct UnsentRequest<P> {
    payload: P,
    timeout: Option<Duration>,
}

/// The failed connections and timeouts since the last reply.
struct FailureStreak {
    count: u32,
    last_at: Instant,
    jitter: f64,
}

pub struct Session<P> {
    /// Every request that has not ended, with its deadline.
    pending: BTreeMap<RequestId, Option<Instant>>,
    deadlines: BTreeSet<(Instant, RequestId)>,
    unsent: BTreeMap<RequestId, UnsentRequest<P>>,
    /// The request that has been sent. The next message on the connection is its reply.
    in_flight: Option<RequestId>,
    /// The timeout of the request that was sent last.
    last_timeout: Option<Duration>,
    /// The request that was in flight when the connection failed, and the time of that failure. It
    /// is cleared when a new connection is established.
    lost: Option<(RequestId, Instant)>,
    /// The total [`backlog_cost`] of `unsent`.
    backlog: usize,
    max_backlog: usize,
    failures: Option<FailureStreak>,
    rng: fastrand::Rng,
}

impl<P: AsRef<[u8]>> Session<P> {
    pub fn new(max_backlog: usize, rng: fastrand::Rng) -> Self {
        Self {
            pending: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            unsent: BTreeMap::new(),
            in_flight: None,
            last_timeout: None,
            lost: None,
            backlog: 0,
            max_backlog,
            failures: None,
            rng,
        }
    }

    /// Queues a request. If the queue is empty, a request of any size is accepted.
    pub fn submit(
        &mut self,
        request_id: RequestId,
        payload: P,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Result<(), RequestFailure> {
        let backlog = self.backlog + backlog_cost(&payload);
        if backlog > self.max_backlog && !self.unsent.is_empty() {
            return Err(RequestFailure::BacklogFull);
        }
        self.backlog = backlog;
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        self.pending.insert(request_id, deadline);
        self.deadlines.extend(deadline.map(|at| (at, request_id)));
        self.unsent
            .insert(request_id, UnsentRequest { payload, timeout });
        Ok(())
    }

    pub fn in_flight(&self) -> Option<RequestId> {
        self.in_flight
    }

    /// Offers the next request to `send`, which returns whether it sent the payload. Returns the id
    /// of the request that was offered. Call [`Self::expire`] first, so that no overdue request is
    /// sent.
    pub fn send_next(&mut self, send: impl FnOnce(&[u8]) -> bool) -> Option<RequestId> {
        if self.in_flight.is_some() {
            return None;
        }
        let (&request_id, next) = self.unsent.first_key_value()?;
        if send(next.payload.as_ref()) {
            self.last_timeout = next.timeout;
            self.free_payload(request_id);
            self.in_flight = Some(request_id);
        }
        Some(request_id)
    }

    /// Ends the request in flight, whose reply has arrived, and resets the back-off.
    pub fn on_reply(&mut self) {
        self.failures = None;
        if let Some(request_id) = self.in_flight {
            self.remove(request_id);
        }
    }

    /// Restarts the timeout of the request in flight, if it is overdue and `is_sending` reports
    /// progress within the last half of the timeout. Over a slow link, a large request and each of
    /// its retries would otherwise be cut off partway.
    pub fn extend_deadline(&mut self, now: Instant, is_sending: impl FnOnce(Duration) -> bool) {
        if let (Some(request_id), Some(timeout)) = (self.in_flight, self.last_timeout)
            && self.pending[&request_id].is_some_and(|deadline| deadline <= now)
            && is_sending(timeout / 2)
        {
            self.move_deadline(request_id, |_| now + timeout);
        }
    }

    /// Removes and returns one overdue request. If that request was in flight, the caller must
    /// close the connection.
    pub fn expire(&mut self, now: Instant) -> Option<RequestId> {
        let &(_, request_id) = self.deadlines.first().filter(|(at, _)| *at <= now)?;
        if self.in_flight == Some(request_id) {
            self.count_failure(now);
        }
        self.remove(request_id);
        Some(request_id)
    }

    /// Records a failed connection. Returns the request in flight if it must fail now, because it
    /// has no timeout.
    ///
    /// The request in flight is never resent, because the master may have run it. If it has a
    /// timeout it stays pending while the master is down, although no reply can come. Failing it at
    /// once would use up the caller's few retries before the outage ends.
    pub fn on_disconnected(&mut self, now: Instant) -> Option<RequestId> {
        self.count_failure(now);
        let request_id = self.in_flight.take()?;
        if self.pending[&request_id].is_none() {
            self.remove(request_id);
            return Some(request_id);
        }
        self.lost = Some((request_id, now));
        None
    }

    /// Records that the connection is established. The master is back, so the deadline of a lost
    /// request is brought forward, and its caller can retry sooner.
    pub fn on_connected(&mut self) {
        if let Some((request_id, lost_at)) = self.lost.take() {
            self.move_deadline(request_id, |deadline| {
                deadline.min(lost_at + LOST_REQUEST_TIMEOUT)
            });
        }
    }

    /// Removes a request. If it was in flight, the caller must close the connection.
    pub fn remove(&mut self, request_id: RequestId) {
        if let Some(Some(deadline)) = self.pending.remove(&request_id) {
            self.deadlines.remove(&(deadline, request_id));
        }
        self.free_payload(request_id);
        self.in_flight.take_if(|in_flight| *in_flight == request_id);
        self.lost.take_if(|(lost, _)| *lost == request_id);
    }

    /// Removes every request, and returns their ids.
    pub fn remove_all(&mut self) -> Vec<RequestId> {
        let request_ids: Vec<_> = self.pending.keys().copied().collect();
        for &request_id in &request_ids {
            self.remove(request_id);
        }
        request_ids
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(at, _)| at)
    }

    /// When a disconnected client should connect. `None` while no request needs a connection.
    pub fn connect_at(&self, now: Instant) -> Option<Instant> {
        let timeout = match self.unsent.first_key_value() {
            Some((_, next)) => next.timeout,
            None if self.lost.is_some() => None,
            None => return None,
        };
        let Some(failures) = &self.failures else {
            return Some(now);
        };
        // Cap the delay, so that the next request keeps most of its timeout.
        let max_delay = timeout.map_or(Duration::MAX, |timeout| timeout / 4);
        let backoff = Backoff {
            max: RECONNECT_BACKOFF.max.min(max_delay),
            ..RECONNECT_BACKOFF
        };
        Some(failures.last_at + backoff.delay(failures.count, failures.jitter))
    }

    fn move_deadline(&mut self, request_id: RequestId, to: impl FnOnce(Instant) -> Instant) {
        if let Some(Some(deadline)) = self.pending.get_mut(&request_id) {
            self.deadlines.remove(&(*deadline, request_id));
            *deadline = to(*deadline);
            self.deadlines.insert((*deadline, request_id));
        }
    }

    fn count_failure(&mut self, now: Instant) {
        let before = self.failures.as_ref().map_or(0, |past| past.count);
        self.failures = Some(FailureStreak {
            count: before.saturating_add(1),
            last_at: now,
            jitter: self.rng.f64(),
        });
    }

    fn free_payload(&mut self, request_id: RequestId) {
        if let Some(request) = self.unsent.remove(&request_id) {
            self.backlog -= backlog_cost(&request.payload);
        }
    }
}

fn backlog_cost(payload: &impl AsRef<[u8]>) -> usize {
    payload.as_ref().len() + REQUEST_OVERHEAD
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn session(seed: u64) -> Session<Rc<[u8]>> {
        Session::new(10 * REQUEST_OVERHEAD, fastrand::Rng::with_seed(seed))
    }

    fn empty() -> Rc<[u8]> {
        Rc::new([])
    }

    fn delays(seed: u64, timeout: Option<Duration>) -> Vec<Duration> {
        let (mut session, now) = (session(seed), Instant::now());
        session.submit(0, empty(), timeout, now).unwrap();
        let fail = |_| {
            session.on_disconnected(now);
            session.connect_at(now).unwrap() - now
        };
        (0..12).map(fail).collect()
    }

    #[test]
    fn reconnects_back_off_with_different_jitter_for_each_client() {
        let ours = delays(1, None);
        assert!(ours[0] <= RECONNECT_BACKOFF.initial && ours[..6].is_sorted());
        let at_the_limit = RECONNECT_BACKOFF.max / 2..=RECONNECT_BACKOFF.max;
        assert!(ours[6..].iter().all(|delay| at_the_limit.contains(delay)));
        assert!(ours.iter().zip(delays(2, None)).all(|(a, b)| *a != b));
    }

    #[test]
    fn the_reconnect_delay_is_at_most_a_quarter_of_the_timeout() {
        assert!(delays(1, Some(SECOND)).iter().all(|&p| p <= SECOND / 4));
    }

    #[test]
    fn a_reply_ends_the_back_off() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), None, now).unwrap();
        session.submit(1, empty(), None, now).unwrap();
        session.on_disconnected(now);
        assert!(session.connect_at(now) > Some(now));
        session.send_next(|_| true);
        session.on_reply();
        assert_eq!(session.connect_at(now), Some(now));
    }

    #[test]
    fn a_request_lost_with_its_connection_blocks_no_other() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(SECOND), now).unwrap();
        session.submit(1, empty(), None, now).unwrap();
        session.send_next(|_| true);
        assert_eq!(session.on_disconnected(now), None);
        session.send_next(|_| true);
        assert_eq!(session.on_disconnected(now), Some(1));
        assert_eq!(session.expire(now + SECOND), Some(0));
    }

    #[test]
    fn a_lost_request_times_out_early_after_a_reconnect() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(60 * SECOND), now).unwrap();
        session.send_next(|_| true);
        session.on_disconnected(now);
        session.on_connected();
        assert_eq!(session.expire(now + LOST_REQUEST_TIMEOUT / 2), None);
        assert_eq!(session.expire(now + LOST_REQUEST_TIMEOUT), Some(0));
    }

    #[test]
    fn a_lost_request_keeps_its_timeout_while_the_master_is_down() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(60 * SECOND), now).unwrap();
        session.send_next(|_| true);
        session.on_disconnected(now);
        assert!(session.connect_at(now).is_some());
        assert_eq!(session.expire(now + 59 * SECOND), None);
        assert_eq!(session.expire(now + 60 * SECOND), Some(0));
        assert_eq!(session.connect_at(now), None);
    }

    #[test]
    fn only_a_request_that_is_still_being_sent_gets_more_time() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(2 * SECOND), now).unwrap();
        session.submit(1, empty(), Some(2 * SECOND), now).unwrap();
        session.send_next(|_| true);
        session.extend_deadline(now + SECOND, |_| unreachable!("the request is not overdue"));
        session.extend_deadline(now + 2 * SECOND, |within| within == SECOND);
        assert_eq!(session.expire(now + 2 * SECOND), Some(1));
        assert_eq!(session.next_deadline(), Some(now + 4 * SECOND));
        session.extend_deadline(now + 4 * SECOND, |_| false);
        assert_eq!(session.expire(now + 4 * SECOND), Some(0));
    }

    #[test]
    fn the_backlog_is_bounded_but_accepts_a_single_request_of_any_size() {
        let (mut session, now) = (session(1), Instant::now());
        let huge = vec![0; 100 * REQUEST_OVERHEAD].into();
        assert_eq!(session.submit(0, huge, None, now), Ok(()));
        assert_eq!(
            session.submit(1, empty(), None, now),
            Err(RequestFailure::BacklogFull)
        );
        session.send_next(|_| true);
        let taken = (2..100).filter(|&n| session.submit(n, empty(), None, now).is_ok());
        assert_eq!(taken.count(), 10);
    }

    #[derive(Debug, Clone)]
    enum Step {
        Submit(Option<u32>),
        Wait(u32),
        Send(bool),
        Reply,
        Disconnect,
        Cancel(RequestId),
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            3 => proptest::option::of(0..600_u32).prop_map(Step::Submit),
            2 => (0..300_u32).prop_map(Step::Wait),
            3 => any::<bool>().prop_map(Step::Send),
            2 => Just(Step::Reply),
            1 => Just(Step::Disconnect),
            1 => (0..30_u64).prop_map(Step::Cancel),
        ];
        proptest::collection::vec(step, 0..200)
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn each_request_ends_once_and_is_sent_in_order_and_in_time(steps in steps()) {
            let (mut session, mut now) = (session(1), Instant::now());
            let mut live = BTreeMap::new();
            let (mut request_ids, mut last_sent) = (0_u64.., None);
            for step in steps {
                let mut ended = Vec::new();
                match step {
                    Step::Submit(seconds) => {
                        let request_id = request_ids.next().unwrap();
                        let payload: Rc<[u8]> = Rc::new(request_id.to_le_bytes());
                        let timeout = seconds.map(|seconds| seconds * SECOND);
                        if session.submit(request_id, Rc::clone(&payload), timeout, now).is_ok() {
                            let deadline = timeout.map(|timeout| now + timeout);
                            live.insert(request_id, (payload, deadline));
                        }
                    }
                    Step::Wait(seconds) => now += seconds * SECOND,
                    Step::Send(taken) => _ = session.send_next(|payload| {
                        let request_id = RequestId::from_le_bytes(payload.try_into().unwrap());
                        assert!(live[&request_id].1.is_none_or(|deadline| now < deadline));
                        assert!(last_sent < Some(request_id));
                        if taken {
                            last_sent = Some(request_id);
                        }
                        taken
                    }),
                    Step::Reply => if let Some(request_id) = session.in_flight() {
                        assert_eq!(Some(request_id), last_sent);
                        session.on_reply();
                        ended.push(request_id);
                    },
                    Step::Disconnect => {
                        let in_flight = session.in_flight().and_then(|id| live.get_mut(&id));
                        if let Some((_, Some(at))) = in_flight {
                            *at = (*at).min(now + LOST_REQUEST_TIMEOUT);
                        }
                        ended.extend(session.on_disconnected(now));
                        session.on_connected();
                    }
                    Step::Cancel(request_id) => {
                        session.remove(request_id);
                        ended.extend(live.contains_key(&request_id).then_some(request_id));
                    }
                }
                while let Some(request_id) = session.expire(now) {
                    assert!(live[&request_id].1.unwrap() <= now);
                    ended.push(request_id);
                }
                for request_id in ended {
                    let (payload, _) = live.remove(&request_id).expect("a request ends once");
                    assert_eq!(Rc::strong_count(&payload), 1);
                }
                assert_eq!(session.next_deadline(), live.values().filter_map(|r| r.1).min());
            }
            assert!(session.remove_all().iter().eq(live.keys()));
            assert_eq!(session.backlog, 0);
            assert_eq!((session.next_deadline(), session.connect_at(now)), (None, None));
        }
    }
}
