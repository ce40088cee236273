//! One client: carries out what its session decides on its connection.

use std::time::{Duration, Instant};

use super::connection::{Connection, Endpoint};
use super::poller::Poller;
use super::session::{End, Session, Ticket};
use super::{Backoff, Counters, LineId, Outcome, parking};

/// The kernel would try to connect for two minutes, with ever longer gaps.
const PATIENCE_MS: i32 = 10_000;
/// Leaves time for the spare address within the five seconds of a sign-in.
const PATIENCE_WITH_SPARE_MS: i32 = 2_000;

/// What the lines of one reactor share.
pub struct Shared {
    pub poller: Poller,
    /// Outcomes that the caller has yet to collect.
    pub ended: Vec<(Ticket, Outcome)>,
    pub counters: &'static Counters,
}

/// Which of a line's two sockets has news.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    Socket,
    Monitor,
}

impl Source {
    fn key(self, line: LineId) -> u64 {
        (line << 1) | self as u64
    }

    pub fn of_key(key: u64) -> (LineId, Self) {
        let is_socket = key & 1 == Self::Socket as u64;
        (
            key >> 1,
            if is_socket {
                Self::Socket
            } else {
                Self::Monitor
            },
        )
    }
}

pub struct Line<P> {
    id: LineId,
    endpoint: Endpoint,
    session: Session<P>,
    connection: Option<Connection>,
    /// What to try at once, should the connection never come up.
    spare_address: Option<String>,
    has_dialled: bool,
    /// When the connection last brought a reply.
    replied_at: Option<Instant>,
}

impl<P: AsRef<[u8]>> Line<P> {
    pub fn new(id: LineId, endpoint: Endpoint, backlog_limit: usize) -> Self {
        Self {
            id,
            endpoint,
            session: Session::new(backlog_limit, Backoff::dice()),
            connection: None,
            spare_address: None,
            has_dialled: false,
            replied_at: None,
        }
    }

    /// Makes the first connection ahead of the first request. Later ones follow the back-off.
    pub fn connect(&mut self, shared: &mut Shared, now: Instant) {
        if !self.has_dialled {
            self.dial(shared, now);
        }
    }

    pub fn submit(
        &mut self,
        ticket: Ticket,
        payload: P,
        timeout: Option<Duration>,
        shared: &mut Shared,
        now: Instant,
    ) {
        shared.counters.requests.add();
        if let Err(end) = self.session.submit(ticket, payload, timeout, now) {
            shared.ended.push((ticket, Err(end)));
        }
    }

    pub fn cancel(&mut self, ticket: Ticket, shared: &Shared) {
        if self.session.in_flight() == Some(ticket) {
            self.hang_up(shared);
        }
        self.session.forget(ticket);
    }

    /// Ends every request. If one is in flight, the master sees its asker go.
    pub fn close(&mut self, shared: &mut Shared, now: Instant) {
        if let Some(replied_at) = self.replied_at
            && self.session.in_flight().is_none()
            && let Some(connection) = self.release(shared)
        {
            parking::park(&self.endpoint, connection, replied_at, now);
        }
        self.end_all(End::Closed, shared);
    }

    /// Hangs up and ends every request.
    fn end_all(&mut self, end: End, shared: &mut Shared) {
        self.hang_up(shared);
        let tickets = self.session.forget_all().into_iter();
        shared
            .ended
            .extend(tickets.map(|ticket| (ticket, Err(end))));
    }

    pub fn take_news(&mut self, source: Source, shared: &mut Shared, now: Instant) {
        let Some(connection) = &mut self.connection else {
            return;
        };
        match source {
            Source::Socket if self.session.in_flight().is_some() => self.take_reply(shared),
            Source::Socket => connection.refresh(),
            Source::Monitor if !connection.has_failed() => {}
            Source::Monitor => match self.spare_address.take() {
                Some(address) if !connection.was_established() => {
                    self.hang_up(shared);
                    if self.connect_at(now).is_some() {
                        self.open(&address, PATIENCE_MS, shared, now);
                    }
                }
                _ => {
                    // The master may have answered before it hung up.
                    self.take_reply(shared);
                    self.fail(shared, now);
                }
            },
        }
    }

    /// Does all that is due: expires, connects and sends.
    pub fn advance(&mut self, shared: &mut Shared, now: Instant) {
        if self.session.next_deadline().is_some_and(|at| at <= now) {
            // A reply that came while the event loop was busy still counts.
            self.take_reply(shared);
            self.expire(shared, now);
        }
        if self.connect_at(now).is_some_and(|at| at <= now) {
            self.dial(shared, now);
        }
        if let Some(connection) = &mut self.connection {
            loop {
                let mut result = Ok(());
                let offered = self.session.send_next(|payload| {
                    result = connection.send(payload);
                    result.is_ok()
                });
                let (Some(ticket), Err(zmq::Error::ENOMEM)) = (offered, result) else {
                    break;
                };
                self.session.forget(ticket);
                shared.ended.push((ticket, Err(End::OutOfMemory)));
            }
            if connection.was_established() {
                self.session.connected();
            }
        }
    }

    /// When [`Self::advance`] next has something to do, if no news comes first.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let times = [self.session.next_deadline(), self.connect_at(now)];
        times.into_iter().flatten().min()
    }

    fn connect_at(&self, now: Instant) -> Option<Instant> {
        (self.session.connect_at(now)).filter(|_| self.connection.is_none())
    }

    fn take_reply(&mut self, shared: &mut Shared) {
        if let Some(ticket) = self.session.in_flight()
            && let Some(reply) = self.connection.as_ref().and_then(Connection::reply)
        {
            self.session.replied();
            self.replied_at = Some(Instant::now());
            shared.counters.replies.add();
            shared.ended.push((ticket, Ok(reply)));
        }
    }

    fn expire(&mut self, shared: &mut Shared, now: Instant) {
        if let Some(connection) = &self.connection {
            (self.session).renew(now, |within| connection.is_sending(within));
        }
        let in_flight = self.session.in_flight();
        while let Some(ticket) = self.session.expire(now) {
            if in_flight == Some(ticket) {
                self.hang_up(shared);
            }
            shared.counters.timeouts.add();
            shared.ended.push((ticket, Err(End::TimedOut)));
        }
    }

    fn dial(&mut self, shared: &mut Shared, now: Instant) {
        if std::mem::replace(&mut self.has_dialled, true) {
            shared.counters.reconnects.add();
        } else if let Some(connection) = parking::take(&self.endpoint, now) {
            return self.adopt(connection, shared, now);
        }
        self.spare_address.clone_from(&self.endpoint.spare_address);
        let patience_ms = match self.spare_address {
            Some(_) => PATIENCE_WITH_SPARE_MS,
            None => PATIENCE_MS,
        };
        self.open(&self.endpoint.address.clone(), patience_ms, shared, now);
    }

    fn open(&mut self, address: &str, patience_ms: i32, shared: &mut Shared, now: Instant) {
        match Connection::open(address, self.endpoint.keepalive, patience_ms) {
            Ok(connection) => self.adopt(connection, shared, now),
            Err(zmq::Error::EINVAL | zmq::Error::EPROTONOSUPPORT) => {
                self.end_all(End::BadAddress, shared);
            }
            // Out of descriptors or memory, which may pass.
            Err(_) => self.fail(shared, now),
        }
    }

    fn adopt(&mut self, connection: Connection, shared: &mut Shared, now: Instant) {
        let [socket, monitor] = self.connection.insert(connection).sockets();
        let watched = (shared.poller.watch(socket, Source::Socket.key(self.id)))
            .and_then(|()| shared.poller.watch(monitor, Source::Monitor.key(self.id)));
        if watched.is_err() {
            self.fail(shared, now);
        }
    }

    fn fail(&mut self, shared: &mut Shared, now: Instant) {
        self.hang_up(shared);
        if let Some(ticket) = self.session.disconnected(now) {
            shared.ended.push((ticket, Err(End::Disconnected)));
        }
    }

    fn hang_up(&mut self, shared: &Shared) {
        drop(self.release(shared));
    }

    fn release(&mut self, shared: &Shared) -> Option<Connection> {
        self.replied_at = None;
        let connection = self.connection.take()?;
        for socket in connection.sockets() {
            shared.poller.unwatch(socket);
        }
        Some(connection)
    }
}
