//! One client's policy. It has no socket and reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Backoff;

/// The caller's name for a request. Requests are sent in the order of their tickets.
pub type Ticket = u64;

/// What a request counts in the backlog beyond its payload, so that tiny ones are bounded too.
const OVERHEAD: usize = 1024;

const RECONNECT: Backoff = Backoff {
    first: Duration::from_millis(100),
    longest: Duration::from_secs(5),
};

/// How long a request outlasts its connection, if the master is back. It is Salt's shortest timeout.
const AFTER_LOSS: Duration = Duration::from_secs(5);

/// Why a request ended with no reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    TimedOut,
    /// It had no timeout, and its connection was lost after it was sent.
    Disconnected,
    Closed,
    BacklogFull,
    BadAddress,
    /// There was no memory for a copy of the request or of its reply.
    OutOfMemory,
}

struct Unsent<P> {
    payload: P,
    timeout: Option<Duration>,
}

struct Failures {
    in_a_row: u32,
    last: Instant,
    jitter: f64,
}

pub struct Session<P> {
    /// Every request that has not ended, with its deadline.
    open: BTreeMap<Ticket, Option<Instant>>,
    deadlines: BTreeSet<(Instant, Ticket)>,
    unsent: BTreeMap<Ticket, Unsent<P>>,
    /// The request that the connection's next message answers.
    in_flight: Option<Ticket>,
    /// The timeout of the request that was sent last.
    last_timeout: Option<Duration>,
    /// The request that went down with the last connection, and when, until there is another.
    lost: Option<(Ticket, Instant)>,
    backlog: usize,
    backlog_limit: usize,
    failures: Option<Failures>,
    dice: fastrand::Rng,
}

impl<P: AsRef<[u8]>> Session<P> {
    pub fn new(backlog_limit: usize, dice: fastrand::Rng) -> Self {
        Self {
            open: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            unsent: BTreeMap::new(),
            in_flight: None,
            last_timeout: None,
            lost: None,
            backlog: 0,
            backlog_limit,
            failures: None,
            dice,
        }
    }

    /// Queues a request. One that would wait alone is taken whatever its size.
    pub fn submit(
        &mut self,
        ticket: Ticket,
        payload: P,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Result<(), End> {
        let backlog = self.backlog + weight(&payload);
        if backlog > self.backlog_limit && !self.unsent.is_empty() {
            return Err(End::BacklogFull);
        }
        self.backlog = backlog;
        let deadline = timeout.and_then(|timeout| now.checked_add(timeout));
        self.open.insert(ticket, deadline);
        self.deadlines.extend(deadline.map(|at| (at, ticket)));
        self.unsent.insert(ticket, Unsent { payload, timeout });
        Ok(())
    }

    pub fn in_flight(&self) -> Option<Ticket> {
        self.in_flight
    }

    /// Offers the next request to `send`, which says whether it took it, and returns the ticket
    /// that was offered. Call [`Self::expire`] first.
    pub fn send_next(&mut self, send: impl FnOnce(&[u8]) -> bool) -> Option<Ticket> {
        let (&ticket, next) =
            (self.unsent.first_key_value()).filter(|_| self.in_flight.is_none())?;
        if send(next.payload.as_ref()) {
            self.last_timeout = next.timeout;
            self.free_payload(ticket);
            self.in_flight = Some(ticket);
        }
        Some(ticket)
    }

    /// Ends the request in flight, whose reply has come.
    pub fn replied(&mut self) {
        self.failures = None;
        if let Some(ticket) = self.in_flight {
            self.forget(ticket);
        }
    }

    /// Gives the request in flight its timeout anew, if it is overdue and `is_sending` says that it
    /// is still going out. Over a slow link, each retry would otherwise be cut off in its turn.
    pub fn renew(&mut self, now: Instant, is_sending: impl FnOnce(Duration) -> bool) {
        if let (Some(ticket), Some(timeout)) = (self.in_flight, self.last_timeout)
            && self.open[&ticket].is_some_and(|deadline| deadline <= now)
            && is_sending(timeout / 2)
        {
            self.move_deadline(ticket, |_| now + timeout);
        }
    }

    /// Ends a request that is overdue. If it was in flight, the connection must be dropped.
    pub fn expire(&mut self, now: Instant) -> Option<Ticket> {
        let &(_, ticket) = self.deadlines.first().filter(|(at, _)| *at <= now)?;
        if self.in_flight == Some(ticket) {
            self.count_failure(now);
        }
        self.forget(ticket);
        Some(ticket)
    }

    /// Notes that the connection failed, and returns the request that ends with it, if any.
    ///
    /// The request in flight is not sent again, because the master may have run it. No reply can
    /// come, yet it lasts while the master is away: a caller's few tries must span the outage.
    pub fn disconnected(&mut self, now: Instant) -> Option<Ticket> {
        self.count_failure(now);
        let ticket = self.in_flight.take()?;
        if self.open[&ticket].is_none() {
            self.forget(ticket);
            return Some(ticket);
        }
        self.lost = Some((ticket, now));
        None
    }

    /// Notes that the connection is up, so a retry of a lost request need wait no longer.
    pub fn connected(&mut self) {
        if let Some((ticket, lost_at)) = self.lost.take() {
            self.move_deadline(ticket, |deadline| deadline.min(lost_at + AFTER_LOSS));
        }
    }

    /// Ends a request. If it was in flight, the connection must be dropped.
    pub fn forget(&mut self, ticket: Ticket) {
        if let Some(Some(deadline)) = self.open.remove(&ticket) {
            self.deadlines.remove(&(deadline, ticket));
        }
        self.free_payload(ticket);
        self.in_flight.take_if(|in_flight| *in_flight == ticket);
        self.lost.take_if(|(lost, _)| *lost == ticket);
    }

    /// Ends every request.
    pub fn forget_all(&mut self) -> Vec<Ticket> {
        let tickets: Vec<_> = self.open.keys().copied().collect();
        for &ticket in &tickets {
            self.forget(ticket);
        }
        tickets
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(at, _)| at)
    }

    /// When a client that has no connection should make one: never, while no request needs it.
    pub fn connect_at(&self, now: Instant) -> Option<Instant> {
        let timeout = match self.unsent.first_key_value() {
            Some((_, next)) => next.timeout,
            None if self.lost.is_some() => None,
            None => return None,
        };
        let Some(failures) = &self.failures else {
            return Some(now);
        };
        // The pause must leave the request most of its time.
        let patience = timeout.map_or(Duration::MAX, |timeout| timeout / 4);
        let backoff = Backoff {
            longest: RECONNECT.longest.min(patience),
            ..RECONNECT
        };
        Some(failures.last + backoff.pause(failures.in_a_row, failures.jitter))
    }

    fn move_deadline(&mut self, ticket: Ticket, to: impl FnOnce(Instant) -> Instant) {
        if let Some(Some(deadline)) = self.open.get_mut(&ticket) {
            self.deadlines.remove(&(*deadline, ticket));
            *deadline = to(*deadline);
            self.deadlines.insert((*deadline, ticket));
        }
    }

    fn count_failure(&mut self, now: Instant) {
        let before = self.failures.as_ref().map_or(0, |past| past.in_a_row);
        self.failures = Some(Failures {
            in_a_row: before.saturating_add(1),
            last: now,
            jitter: self.dice.f64(),
        });
    }

    fn free_payload(&mut self, ticket: Ticket) {
        if let Some(request) = self.unsent.remove(&ticket) {
            self.backlog -= weight(&request.payload);
        }
    }
}

fn weight(payload: &impl AsRef<[u8]>) -> usize {
    payload.as_ref().len() + OVERHEAD
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn session(seed: u64) -> Session<Rc<[u8]>> {
        Session::new(10 * OVERHEAD, fastrand::Rng::with_seed(seed))
    }

    fn empty() -> Rc<[u8]> {
        Rc::new([])
    }

    fn pauses(seed: u64, timeout: Option<Duration>) -> Vec<Duration> {
        let (mut session, now) = (session(seed), Instant::now());
        session.submit(0, empty(), timeout, now).unwrap();
        let fail = |_| {
            session.disconnected(now);
            session.connect_at(now).unwrap() - now
        };
        (0..12).map(fail).collect()
    }

    #[test]
    fn reconnects_back_off_and_clients_fall_out_of_step() {
        let ours = pauses(1, None);
        assert!(ours[0] <= RECONNECT.first && ours[..6].is_sorted());
        let at_the_limit = RECONNECT.longest / 2..=RECONNECT.longest;
        assert!(ours[6..].iter().all(|pause| at_the_limit.contains(pause)));
        assert!(ours.iter().zip(pauses(2, None)).all(|(a, b)| *a != b));
    }

    #[test]
    fn a_pause_leaves_a_request_most_of_its_time() {
        assert!(pauses(1, Some(SECOND)).iter().all(|&p| p <= SECOND / 4));
    }

    #[test]
    fn a_reply_ends_the_back_off() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), None, now).unwrap();
        session.submit(1, empty(), None, now).unwrap();
        session.disconnected(now);
        assert!(session.connect_at(now) > Some(now));
        session.send_next(|_| true);
        session.replied();
        assert_eq!(session.connect_at(now), Some(now));
    }

    #[test]
    fn a_request_lost_with_its_connection_holds_up_no_other() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(SECOND), now).unwrap();
        session.submit(1, empty(), None, now).unwrap();
        session.send_next(|_| true);
        assert_eq!(session.disconnected(now), None);
        session.send_next(|_| true);
        assert_eq!(session.disconnected(now), Some(1));
        assert_eq!(session.expire(now + SECOND), Some(0));
    }

    #[test]
    fn a_lost_request_ends_soon_if_the_master_is_there() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(60 * SECOND), now).unwrap();
        session.send_next(|_| true);
        session.disconnected(now);
        session.connected();
        assert_eq!(session.expire(now + AFTER_LOSS / 2), None);
        assert_eq!(session.expire(now + AFTER_LOSS), Some(0));
    }

    #[test]
    fn a_lost_request_keeps_its_timeout_while_the_master_is_away() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(60 * SECOND), now).unwrap();
        session.send_next(|_| true);
        session.disconnected(now);
        assert!(session.connect_at(now).is_some());
        assert_eq!(session.expire(now + 59 * SECOND), None);
        assert_eq!(session.expire(now + 60 * SECOND), Some(0));
        assert_eq!(session.connect_at(now), None);
    }

    #[test]
    fn only_a_request_that_is_going_out_outlasts_its_timeout() {
        let (mut session, now) = (session(1), Instant::now());
        session.submit(0, empty(), Some(2 * SECOND), now).unwrap();
        session.submit(1, empty(), Some(2 * SECOND), now).unwrap();
        session.send_next(|_| true);
        session.renew(now + SECOND, |_| unreachable!("it is not overdue"));
        session.renew(now + 2 * SECOND, |within| within == SECOND);
        assert_eq!(session.expire(now + 2 * SECOND), Some(1));
        assert_eq!(session.next_deadline(), Some(now + 4 * SECOND));
        session.renew(now + 4 * SECOND, |_| false);
        assert_eq!(session.expire(now + 4 * SECOND), Some(0));
    }

    #[test]
    fn the_backlog_is_bounded_but_takes_any_one_request() {
        let (mut session, now) = (session(1), Instant::now());
        let huge = vec![0; 100 * OVERHEAD].into();
        assert_eq!(session.submit(0, huge, None, now), Ok(()));
        assert_eq!(session.submit(1, empty(), None, now), Err(End::BacklogFull));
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
        Cancel(Ticket),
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
            let (mut tickets, mut last_sent) = (0_u64.., None);
            for step in steps {
                let mut ended = Vec::new();
                match step {
                    Step::Submit(seconds) => {
                        let ticket = tickets.next().unwrap();
                        let payload: Rc<[u8]> = Rc::new(ticket.to_le_bytes());
                        let timeout = seconds.map(|seconds| seconds * SECOND);
                        if session.submit(ticket, Rc::clone(&payload), timeout, now).is_ok() {
                            live.insert(ticket, (payload, timeout.map(|timeout| now + timeout)));
                        }
                    }
                    Step::Wait(seconds) => now += seconds * SECOND,
                    Step::Send(taken) => _ = session.send_next(|payload| {
                        let ticket = Ticket::from_le_bytes(payload.try_into().unwrap());
                        assert!(live[&ticket].1.is_none_or(|deadline| now < deadline));
                        assert!(last_sent < Some(ticket));
                        if taken {
                            last_sent = Some(ticket);
                        }
                        taken
                    }),
                    Step::Reply => if let Some(ticket) = session.in_flight() {
                        assert_eq!(Some(ticket), last_sent);
                        session.replied();
                        ended.push(ticket);
                    },
                    Step::Disconnect => {
                        if let Some((_, Some(at))) = session.in_flight().and_then(|it| live.get_mut(&it)) {
                            *at = (*at).min(now + AFTER_LOSS);
                        }
                        ended.extend(session.disconnected(now));
                        session.connected();
                    }
                    Step::Cancel(ticket) => {
                        session.forget(ticket);
                        ended.extend(live.contains_key(&ticket).then_some(ticket));
                    }
                }
                while let Some(ticket) = session.expire(now) {
                    assert!(live[&ticket].1.unwrap() <= now);
                    ended.push(ticket);
                }
                for ticket in ended {
                    let (payload, _) = live.remove(&ticket).expect("it ends only once");
                    assert_eq!(Rc::strong_count(&payload), 1);
                }
                assert_eq!(session.next_deadline(), live.values().filter_map(|r| r.1).min());
            }
            assert!(session.forget_all().iter().eq(live.keys()));
            assert_eq!(session.backlog, 0);
            assert_eq!((session.next_deadline(), session.connect_at(now)), (None, None));
        }
    }
}
