//! One request client: performs the I/O that its [`Session`] decides on, over a [`Connection`].

use std::time::{Duration, Instant};

use super::connection::{Connection, Endpoint};
use super::poller::Poller;
use super::session::{RequestFailure, RequestId, Session};
use super::{Backoff, Counters, idle_pool};

/// Identifies a client within its driver. Ids are never reused.
pub type ClientId = u64;

/// How a request ended: with its reply, or with the reason why there is none.
pub type Outcome = Result<zmq::Message, RequestFailure>;

/// Without a timeout the kernel retries a connect for two minutes, at ever longer intervals.
const CONNECT_TIMEOUT_MS: i32 = 10_000;
/// Leaves time to try the fallback address within the five-second timeout of a sign-in.
const CONNECT_TIMEOUT_WITH_FALLBACK_MS: i32 = 2_000;

/// The state that all the clients of one driver share.
pub struct DriverState {
    pub poller: Poller,
    /// Outcomes of finished requests, until the driver hands them to its caller.
    pub outcomes: Vec<(RequestId, Outcome)>,
    pub counters: &'static Counters,
}

impl DriverState {
    /// Ends a request with `failure`.
    pub fn fail(&mut self, request_id: RequestId, failure: RequestFailure) {
        self.outcomes.push((request_id, Err(failure)));
    }
}

/// One of the two libzmq sockets of a connection.
#[derive(Debug, Clone, Copy)]
pub enum SocketKind {
    /// Carries requests and replies.
    Requests,
    /// Reports that the TCP connection was made or lost.
    Monitor,
}

impl SocketKind {
    /// The poller's key for this socket of `client`. The lowest bit holds the kind.
    fn key(self, client: ClientId) -> u64 {
        (client << 1) | self as u64
    }

    pub fn from_key(key: u64) -> (ClientId, Self) {
        let kind = if key & 1 == Self::Requests as u64 {
            Self::Requests
        } else {
            Self::Monitor
        };
        (key >> 1, kind)
    }
}

/// `P` is the type of a request's payload, so that Python's bytes can be queued without a copy.
pub struct Client<P> {
    id: ClientId,
    endpoint: Endpoint,
    session: Session<P>,
    connection: Option<Connection>,
    /// The address to try at once if the current attempt fails before the connection is
    /// established.
    fallback_address: Option<String>,
    has_tried_to_connect: bool,
    /// When the current connection last delivered a reply.
    replied_at: Option<Instant>,
}

impl<P: AsRef<[u8]>> Client<P> {
    pub fn new(id: ClientId, endpoint: Endpoint, max_backlog: usize) -> Self {
        Self {
            id,
            endpoint,
            session: Session::new(max_backlog, Backoff::rng()),
            connection: None,
            fallback_address: None,
            has_tried_to_connect: false,
            replied_at: None,
        }
    }

    /// Starts the first connection ahead of the first request. Reconnects follow the back-off
    /// instead.
    pub fn connect(&mut self, driver: &mut DriverState, now: Instant) {
        if !self.has_tried_to_connect {
            self.start_connecting(driver, now);
        }
    }

    pub fn submit(
        &mut self,
        request_id: RequestId,
        payload: P,
        timeout: Option<Duration>,
        driver: &mut DriverState,
        now: Instant,
    ) {
        driver.counters.requests.increment();
        if let Err(failure) = self.session.submit(request_id, payload, timeout, now) {
            driver.fail(request_id, failure);
        }
    }

    pub fn cancel(&mut self, request_id: RequestId, driver: &DriverState) {
        if self.session.in_flight() == Some(request_id) {
            self.disconnect(driver);
        }
        self.session.remove(request_id);
    }

    /// Fails every request as closed. An idle connection goes to the pool. A connection with a
    /// request in flight is closed, which tells the master that nobody waits for the reply.
    pub fn close(&mut self, driver: &mut DriverState, now: Instant) {
        if let Some(replied_at) = self.replied_at
            && self.session.in_flight().is_none()
            && let Some(connection) = self.detach(driver)
        {
            idle_pool::put(&self.endpoint, connection, replied_at, now);
        }
        self.fail_all(RequestFailure::Closed, driver);
    }

    /// Closes the connection, and ends every request with `failure`.
    fn fail_all(&mut self, failure: RequestFailure, driver: &mut DriverState) {
        self.disconnect(driver);
        for request_id in self.session.remove_all() {
            driver.fail(request_id, failure);
        }
    }

    /// Handles a readiness event on one of the connection's sockets.
    pub fn on_readable(&mut self, kind: SocketKind, driver: &mut DriverState, now: Instant) {
        let Some(connection) = &mut self.connection else {
            return;
        };
        match kind {
            SocketKind::Requests if self.session.in_flight().is_some() => {
                self.receive_reply(driver);
            }
            SocketKind::Requests => connection.refresh(),
            SocketKind::Monitor if !connection.has_failed() => {}
            SocketKind::Monitor => match self.fallback_address.take() {
                Some(address) if !connection.was_established() => {
                    self.disconnect(driver);
                    if self.connect_at(now).is_some() {
                        self.open(&address, CONNECT_TIMEOUT_MS, driver, now);
                    }
                }
                _ => {
                    // The master may have replied just before it closed the connection.
                    self.receive_reply(driver);
                    self.on_connection_failed(driver, now);
                }
            },
        }
    }

    /// Expires overdue requests, reconnects if the back-off has passed, and sends the next request.
    pub fn advance(&mut self, driver: &mut DriverState, now: Instant) {
        if self.session.next_deadline().is_some_and(|at| at <= now) {
            // A reply that arrived while the event loop was busy is not a timeout.
            self.receive_reply(driver);
            self.expire(driver, now);
        }
        if self.connect_at(now).is_some_and(|at| at <= now) {
            self.start_connecting(driver, now);
        }
        if let Some(connection) = &mut self.connection {
            loop {
                let mut result = Ok(());
                let offered = self.session.send_next(|payload| {
                    result = connection.send(payload);
                    result.is_ok()
                });
                let (Some(request_id), Err(zmq::Error::ENOMEM)) = (offered, result) else {
                    break;
                };
                self.session.remove(request_id);
                driver.fail(request_id, RequestFailure::OutOfMemory);
            }
            if connection.was_established() {
                self.session.on_connected();
            }
        }
    }

    /// When to call [`Self::advance`] next, unless a socket becomes readable first.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let times = [self.session.next_deadline(), self.connect_at(now)];
        times.into_iter().flatten().min()
    }

    fn connect_at(&self, now: Instant) -> Option<Instant> {
        self.session
            .connect_at(now)
            .filter(|_| self.connection.is_none())
    }

    fn receive_reply(&mut self, driver: &mut DriverState) {
        if let Some(request_id) = self.session.in_flight()
            && let Some(reply) = self.connection.as_ref().and_then(Connection::reply)
        {
            self.session.on_reply();
            self.replied_at = Some(Instant::now());
            driver.counters.replies.increment();
            driver.outcomes.push((request_id, Ok(reply)));
        }
    }

    fn expire(&mut self, driver: &mut DriverState, now: Instant) {
        if let Some(connection) = &self.connection {
            self.session
                .extend_deadline(now, |within| connection.is_sending(within));
        }
        let in_flight = self.session.in_flight();
        while let Some(request_id) = self.session.expire(now) {
            if in_flight == Some(request_id) {
                self.disconnect(driver);
            }
            driver.counters.timeouts.increment();
            driver.fail(request_id, RequestFailure::TimedOut);
        }
    }

    /// Opens a new connection. A client's first connection may come from the idle pool instead.
    fn start_connecting(&mut self, driver: &mut DriverState, now: Instant) {
        if std::mem::replace(&mut self.has_tried_to_connect, true) {
            driver.counters.reconnects.increment();
        } else if let Some(connection) = idle_pool::take(&self.endpoint, now) {
            return self.attach(connection, driver, now);
        }
        self.fallback_address
            .clone_from(&self.endpoint.fallback_address);
        let timeout_ms = match self.fallback_address {
            Some(_) => CONNECT_TIMEOUT_WITH_FALLBACK_MS,
            None => CONNECT_TIMEOUT_MS,
        };
        self.open(&self.endpoint.address.clone(), timeout_ms, driver, now);
    }

    fn open(&mut self, address: &str, timeout_ms: i32, driver: &mut DriverState, now: Instant) {
        match Connection::open(address, self.endpoint.keepalive, timeout_ms) {
            Ok(connection) => self.attach(connection, driver, now),
            Err(zmq::Error::EINVAL | zmq::Error::EPROTONOSUPPORT) => {
                self.fail_all(RequestFailure::BadAddress, driver);
            }
            // The process is out of descriptors or memory. That may pass, so retry with back-off.
            Err(_) => self.on_connection_failed(driver, now),
        }
    }

    /// Makes `connection` the current one, and registers its sockets with the poller.
    fn attach(&mut self, connection: Connection, driver: &mut DriverState, now: Instant) {
        let [socket, monitor] = self.connection.insert(connection).sockets();
        let register = |socket, kind: SocketKind| driver.poller.register(socket, kind.key(self.id));
        let registered = register(socket, SocketKind::Requests)
            .and_then(|()| register(monitor, SocketKind::Monitor));
        if registered.is_err() {
            self.on_connection_failed(driver, now);
        }
    }

    fn on_connection_failed(&mut self, driver: &mut DriverState, now: Instant) {
        self.disconnect(driver);
        if let Some(request_id) = self.session.on_disconnected(now) {
            driver.fail(request_id, RequestFailure::Disconnected);
        }
    }

    fn disconnect(&mut self, driver: &DriverState) {
        drop(self.detach(driver));
    }

    /// Takes the current connection, still open, out of the client and the poller.
    fn detach(&mut self, driver: &DriverState) -> Option<Connection> {
        self.replied_at = None;
        let connection = self.connection.take()?;
        for socket in connection.sockets() {
            driver.poller.deregister(socket);
        }
        Some(connection)
    }
}
