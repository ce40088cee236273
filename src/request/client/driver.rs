//! Runs all the request clients of one event loop, behind a single descriptor.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::client::{Client, ClientId, DriverState, Outcome, SocketKind};
use super::poller::Poller;
use super::{Counters, Endpoint, RequestFailure, RequestId};

/// The event loop calls [`Self::run_once`] whenever [`Self::descriptor`] is readable. No method
/// blocks.
///
/// Only `run_once` returns outcomes. So any thread may call the other methods, and callers still
/// get their results on the event loop's thread.
pub struct EventLoopDriver<P> {
    /// Each client, with the time under which it is listed in `wake_ups`.
    clients: BTreeMap<ClientId, (Client<P>, Option<Instant>)>,
    /// The timer queue: when each client must next be advanced, earliest first.
    wake_ups: BTreeSet<(Instant, ClientId)>,
    next_id: ClientId,
    state: DriverState,
}

impl<P: AsRef<[u8]>> EventLoopDriver<P> {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            clients: BTreeMap::new(),
            wake_ups: BTreeSet::new(),
            next_id: 0,
            state: DriverState {
                poller: Poller::new()?,
                outcomes: Vec::new(),
                counters: Counters::of_this_process(),
            },
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.state.poller.descriptor()
    }

    /// Adds a client that may queue up to `max_backlog` bytes of unsent requests.
    pub fn open(&mut self, endpoint: Endpoint, max_backlog: usize) -> ClientId {
        let id = self.next_id;
        self.next_id += 1;
        let client = Client::new(id, endpoint, max_backlog);
        self.clients.insert(id, (client, None));
        id
    }

    /// Starts connecting now, instead of when the first request is submitted.
    pub fn connect(&mut self, id: ClientId) {
        self.drive_now(id, Client::connect);
    }

    pub fn submit(
        &mut self,
        id: ClientId,
        request_id: RequestId,
        payload: P,
        timeout: Option<Duration>,
    ) {
        if !self.clients.contains_key(&id) {
            self.state.fail(request_id, RequestFailure::Closed);
        }
        self.drive_now(id, |client, state, now| {
            client.submit(request_id, payload, timeout, state, now);
        });
    }

    /// Drops a request without an outcome. Does nothing if the request has already ended.
    pub fn cancel(&mut self, id: ClientId, request_id: RequestId) {
        self.drive_now(id, |client, state, _| client.cancel(request_id, state));
    }

    pub fn close(&mut self, id: ClientId) {
        self.drive_now(id, Client::close);
        self.clients.remove(&id);
    }

    /// Handles readable sockets and expired timers, and returns the outcomes of finished requests.
    pub fn run_once(&mut self) -> Vec<(RequestId, Outcome)> {
        let now = Instant::now();
        for key in self.state.poller.ready() {
            let (id, kind) = SocketKind::from_key(key);
            self.drive(id, now, |client, state, now| {
                client.on_readable(kind, state, now);
            });
        }
        let due = self.wake_ups.range(..=(now, ClientId::MAX));
        for id in due.map(|&(_, id)| id).collect::<Vec<_>>() {
            self.drive(id, now, |_, _, _| {});
        }
        let outcomes = std::mem::take(&mut self.state.outcomes);
        self.update_timer(now);
        outcomes
    }

    fn drive_now(
        &mut self,
        id: ClientId,
        action: impl FnOnce(&mut Client<P>, &mut DriverState, Instant),
    ) {
        let now = Instant::now();
        self.drive(id, now, action);
        self.update_timer(now);
    }

    /// Runs `action` on a client, advances the client and reschedules its wake-up. Does nothing if
    /// the client is closed.
    fn drive(
        &mut self,
        id: ClientId,
        now: Instant,
        action: impl FnOnce(&mut Client<P>, &mut DriverState, Instant),
    ) {
        let Some((client, wake_up)) = self.clients.get_mut(&id) else {
            return;
        };
        action(client, &mut self.state, now);
        client.advance(&mut self.state, now);
        if let Some(before) = std::mem::replace(wake_up, client.wake_at(now)) {
            self.wake_ups.remove(&(before, id));
        }
        self.wake_ups.extend(wake_up.map(|at| (at, id)));
    }

    /// Sets the timer for the earliest wake-up, or to fire at once if outcomes wait to be
    /// collected.
    fn update_timer(&mut self, now: Instant) {
        let wanted = if self.state.outcomes.is_empty() {
            self.wake_ups.first().map(|&(at, _)| at)
        } else {
            Some(now)
        };
        self.state.poller.set_timer(wanted, now);
    }
}
