//! The checks that run on each tick: heartbeats, timeouts and the eviction of stalled clients.

use std::time::Duration;

use super::client::Client;
use super::log_throttle::Topic;
use super::{Broker, TICK};

/// The shortest wait for memory that is logged. Shorter waits are normal while the disk catches up
/// with a burst.
const MIN_LOGGED_WAIT: Duration = Duration::from_secs(1);
/// A stalled client that holds fewer bytes than this is not worth evicting.
const MIN_EVICTED_SIZE: usize = 1024;

/// What a check has decided to do with a client.
#[derive(Clone, Copy)]
enum Action {
    /// A ping has been queued, or the client's deadlines have moved.
    Update,
    /// Close the connection without a warning: the client has missed a heartbeat.
    Close,
    /// Close the connection, and log this cause.
    Disconnect(&'static str),
}

impl Broker {
    /// Sends the pings that are due, and closes clients that have missed a deadline.
    pub(super) fn check_deadlines(&mut self) {
        let now = self.now;
        let mut actions = Vec::new();
        for (&id, client) in &mut self.clients {
            let is_oversized = client
                .connection
                .incoming
                .as_ref()
                .is_some_and(|request| request.is_discarded);
            if client.check_reading(now) {
                actions.push((id, Action::Update));
            } else if client.has_handshake_timed_out(now) {
                actions.push((id, Action::Disconnect("its handshake never ended")));
            } else if is_oversized && client.is_stalled(now) {
                actions.push((id, Action::Disconnect("its oversized request stalled")));
            } else if client.check_heartbeat(now) {
                actions.push((id, Action::Close));
            } else if self
                .heartbeat
                .is_some_and(|heartbeat| client.ping(now, heartbeat))
            {
                actions.push((id, Action::Update));
            }
        }
        for (id, action) in actions {
            self.with_client(id, |broker, client| {
                if let Action::Disconnect(cause) = action {
                    broker.note_disconnect(client, Topic::BadPeer, cause);
                }
                matches!(action, Action::Update)
            });
        }
    }

    /// The longest time that any request has been waiting for memory, to be read or to be answered.
    pub(super) fn memory_wait(&self) -> Duration {
        let headroom = self.admission.reply_headroom(self.usage(), 0);
        let for_reply = self.scheduler.longest_wait_for_headroom(self.now, headroom);
        self.admission.longest_wait(self.now).max(for_reply)
    }

    /// While any request waits for memory, evicts stalled clients, starting with those that hold
    /// the most.
    pub(super) fn evict_stalled_clients(&mut self) {
        let (now, wait) = (self.now, self.memory_wait());
        if wait >= MIN_LOGGED_WAIT {
            let message = "is out of memory, so requests wait. Look for a warning about its disk \
                           space, raise hotpath_broker_memory_mb, or add workers";
            self.warn(Topic::Memory, message);
        }
        if wait < TICK {
            return;
        }
        let mut stalled: Vec<_> = self
            .clients
            .iter()
            .filter(|(_, client)| client.is_stalled(now))
            .map(|(&id, client)| (client.held() + self.admission.reserved_for(id), id))
            .filter(|&(held, _)| held >= MIN_EVICTED_SIZE)
            .collect();
        stalled.sort_unstable();
        let mut freed = 0;
        while freed < self.limit.sixteenths(4)
            && let Some((held, id)) = stalled.pop()
        {
            freed += held;
            self.with_client(id, Self::evict);
        }
    }

    /// Frees a stalled client's request or replies, and returns whether its connection stays open.
    fn evict(&mut self, client: &mut Client) -> bool {
        if client.connection.outbox_len() == 0 {
            let cause = "its request stalled while others wait for memory";
            self.note_disconnect(client, Topic::Stalled, cause);
            return false;
        }
        // Drop the replies, but still read the requests that the client has sent.
        client.has_left = true;
        let cause = "it does not read its replies, and others wait for memory";
        self.note_disconnect(client, Topic::Stalled, cause);
        true
    }
}
