//! Heartbeats, and the clients that the broker gives up on.

use std::time::Duration;

use super::{Broker, TICK};
use crate::request::broker::client::Client;
use crate::request::broker::notices::Topic;

/// Shorter waits for memory are usual while the disk catches up with a burst.
const WORTH_A_WARNING: Duration = Duration::from_secs(1);
/// Closing a client that holds less would help nobody.
const WORTH_FREEING: usize = 1024;

#[derive(Clone, Copy)]
enum Due {
    /// A ping has been queued, or the client's deadlines have moved.
    Update,
    Silent,
    Fault(&'static str),
}

impl Broker {
    /// Sends the pings that are due, and closes clients that have missed a deadline.
    pub(super) fn check_deadlines(&mut self) {
        let now = self.now;
        let mut due = Vec::new();
        for (&id, client) in &mut self.clients {
            let is_oversized =
                (client.connection.incoming.as_ref()).is_some_and(|it| it.is_discarded);
            if client.check_reading(now) {
                due.push((id, Due::Update));
            } else if client.is_late_with_handshake(now) {
                due.push((id, Due::Fault("its handshake never ended")));
            } else if is_oversized && client.is_stalled(now) {
                due.push((id, Due::Fault("its oversized request stalled")));
            } else if client.check_silence(now) {
                due.push((id, Due::Silent));
            } else if self
                .heartbeat
                .is_some_and(|heartbeat| client.ping(now, heartbeat))
            {
                due.push((id, Due::Update));
            }
        }
        for (id, what) in due {
            self.with_client(id, |broker, client| {
                if let Due::Fault(cause) = what {
                    broker.turn_away(client, Topic::BadPeer, cause);
                }
                matches!(what, Due::Update)
            });
        }
    }

    /// While anyone waits for memory, takes it back from stalled clients, the largest first.
    pub(super) fn relieve_shortage(&mut self) {
        let now = self.now;
        let room = self.admission.room_for_replies(self.usage(), 0);
        let wait = (self.admission.longest_wait(now)).max(self.scheduler.wait_for_room(now, room));
        if wait >= WORTH_A_WARNING {
            let message = "is out of memory, so requests wait. Look for a warning about its disk \
                           space, raise hotpath_broker_memory_mb, or add workers";
            self.warn(Topic::Memory, message);
        }
        if wait < TICK {
            return;
        }
        let mut stalled: Vec<_> = (self.clients.iter())
            .filter(|(_, client)| client.is_stalled(now))
            .map(|(&id, client)| (client.held() + self.admission.reserved_for(id), id))
            .filter(|&(held, _)| held >= WORTH_FREEING)
            .collect();
        stalled.sort_unstable();
        let mut freed = 0;
        while freed < self.limit.sixteenths(4)
            && let Some((held, id)) = stalled.pop()
        {
            freed += held;
            self.with_client(id, Self::give_up_on);
        }
    }

    fn give_up_on(&mut self, client: &mut Client) -> bool {
        if client.connection.outbox_len() == 0 {
            let cause = "its request stalled while others wait for memory";
            self.turn_away(client, Topic::Stalled, cause);
            return false;
        }
        // What it has sent is still read.
        client.has_left = true;
        let cause = "it does not read its replies, and others wait for memory";
        self.turn_away(client, Topic::Stalled, cause);
        true
    }
}
