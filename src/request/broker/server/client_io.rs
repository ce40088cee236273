//! The event loop's I/O with clients: reads their requests and delivers the replies.

use std::mem;
use std::sync::Arc;

use rmp::{Marker, encode};

use super::Broker;
use super::client::{AuthState, Client, Download};
use super::log_throttle::Topic;
use crate::request::broker::classify::Sender;
use crate::request::broker::net::zmtp::{Event, ProtocolError};
use crate::request::broker::net::{Incoming, SendError};
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::sched::{Priority, ReplyTo, Upload};
use crate::request::broker::storage::Body;

/// Enough reads for a handshake and one request. After that, the other peers get their turn.
pub(super) const READS_PER_TURN: usize = 12;

impl Broker {
    /// Runs `action` on a client. Then flushes the client's outbox, and updates its state in the
    /// scheduler, the admission control, the poller and the idle list.
    ///
    /// The connection is closed if `action` returns false.
    pub(super) fn with_client(
        &mut self,
        id: PeerId,
        action: impl FnOnce(&mut Self, &mut Client) -> bool,
    ) {
        let Some(mut client) = self.clients.remove(&id) else {
            return;
        };
        if !action(self, &mut client) {
            return self.release_client(id, &client);
        }
        if !client.has_left {
            self.flush_client(&mut client);
        }
        if client.has_left {
            client.connection.stop_sending();
            self.scheduler.abandon_requests(id);
        }
        if self.admission.waiting_priority(id) == Some(Priority::Pipelined)
            && !self.is_pipelined(id, &client)
        {
            self.admission.forget(id);
        }
        client.set_waiting(self.now, self.admission.waiting_priority(id).is_some());
        if client.watch(&self.client_poller).is_err() {
            return self.release_client(id, &client);
        }
        self.update_idle(id, &mut client);
        self.clients.insert(id, client);
    }

    fn flush_client(&mut self, client: &mut Client) {
        match client.connection.flush() {
            Ok(count) => client.note_sent(self.now, count),
            Err(error) => {
                if let SendError::Disk(error) = error {
                    let message = format!("cannot read the reply to {client} from disk: {error}");
                    self.warn(Topic::Spool, message);
                }
                client.has_left = true;
            }
        }
        if client.connection.outbox_len() == 0
            && let Some(Download {
                sender,
                size,
                since,
            }) = client.download.take()
        {
            self.scheduler
                .note_download_end(&sender, size, self.now - since);
        }
    }

    /// Removes every reference to a client whose connection is about to be closed.
    fn release_client(&mut self, id: PeerId, client: &Client) {
        self.scheduler.abandon_requests(id);
        self.admission.forget(id);
        if let Some(time) = client.listed_as_idle {
            self.idle.remove(&(time, id));
        }
        if let Some(identity) = &client.identity
            && self.identities.get(identity) == Some(&id)
        {
            self.identities.remove(identity);
        }
    }

    /// Reads at most one request, and returns whether the connection stays open.
    pub(super) fn read_client(&mut self, id: PeerId, client: &mut Client) -> bool {
        let mut buffer = mem::take(&mut self.buffer);
        let stays = self.read_client_into(id, client, &mut buffer);
        self.buffer = buffer;
        stays
    }

    fn read_client_into(&mut self, id: PeerId, client: &mut Client, mut buffer: &mut [u8]) -> bool {
        for _ in 0..READS_PER_TURN {
            if !client.is_being_read() || buffer.is_empty() {
                break;
            }
            if !self.admit(id, client) {
                if client.connection.has_input() {
                    break;
                }
                // A client that has announced a body but sends none must not hold a place in the
                // queue for memory.
                self.admission.forget(id);
                return !client.has_left;
            }
            let Ok(input) = client.connection.read(buffer) else {
                return false;
            };
            let count = input.len();
            if count == 0 {
                break;
            }
            client.note_heard();
            if client.connection.incoming.is_some() {
                self.take_body(id, client, input);
            } else if let Err(error) = self.decode(id, client, input) {
                self.note_disconnect(client, Topic::BadPeer, &error.to_string());
                return false;
            }
            if let Some(request) = client
                .connection
                .incoming
                .take_if(|request| request.missing() == 0)
            {
                self.admission.forget(id);
                if !request.is_discarded {
                    self.start_classification(id, client, request);
                }
                break;
            }
            buffer = &mut buffer[count..];
        }
        true
    }

    /// Whether there is memory for the client's next bytes. If not, the client is queued to wait
    /// for memory.
    fn admit(&mut self, id: PeerId, client: &Client) -> bool {
        let incoming = client.connection.incoming.as_ref();
        let Some(request) = incoming.filter(|request| !request.is_discarded) else {
            return true;
        };
        let upload = Upload {
            size: request.size,
            received: request.received,
            age: self.now - request.since,
            is_pipelined: self.is_pipelined(id, client),
        };
        self.admission.admit(self.now, id, upload, self.usage())
    }

    /// Whether an earlier request or reply of this connection is still in progress.
    fn is_pipelined(&self, id: PeerId, client: &Client) -> bool {
        // The scheduler does not track the requests of a client that has left, so assume that it
        // has some.
        client.auth_state != AuthState::New
            && (client.has_left
                || client.connection.outbox_len() > 0
                || self.scheduler.is_awaited_by(id))
    }

    fn take_body(&mut self, id: PeerId, client: &mut Client, input: &[u8]) {
        if let Some(request) = &mut client.connection.incoming
            && request.append(input, || self.store.new_request()).is_err()
        {
            let (size, envelope) = (request.size, mem::take(&mut request.envelope));
            let cause = format!(
                "it has {size} bytes, and the system has no memory for them. Lower \
                 hotpath_broker_memory_mb"
            );
            self.admission.forget(id);
            self.refuse_oversized(client, &envelope, &cause);
        }
        self.admission.note_read(id, input.len());
        client.note_received(self.now, input.len());
    }

    fn decode(
        &mut self,
        id: PeerId,
        client: &mut Client,
        mut input: &[u8],
    ) -> Result<(), ProtocolError> {
        while let Some(event) = client.connection.decoder.feed(&mut input)? {
            match event {
                Event::Ready { identity } if identity.is_empty() => {}
                Event::Ready { identity } => {
                    let identity = client.identity.insert(identity.into());
                    client.predecessor = self.identities.insert(Arc::clone(identity), id);
                }
                Event::Ping { ttl, context } => client.pong(self.now, ttl, &context),
                Event::Message { envelope, size } => {
                    let mut request = Incoming::new(self.now, envelope, size);
                    let limit = self.limit.max_request_size();
                    if size > limit {
                        let cause = format!(
                            "it has {size} bytes, and the limit is {limit}, half of \
                             hotpath_broker_memory_mb"
                        );
                        self.refuse_oversized(client, &request.envelope, &cause);
                        request.is_discarded = true;
                    }
                    client.begin_request(request);
                }
            }
        }
        Ok(())
    }

    /// Sends `reply` to each recipient. For a download, `downloader` is the sender whose speed is
    /// measured.
    pub(super) fn deliver(
        &mut self,
        recipients: Vec<ReplyTo>,
        reply: Body,
        downloader: Option<&Sender>,
    ) {
        // `repeat_n` gives the last recipient `reply` itself. A leftover clone would keep the body
        // from freeing the parts that have been sent.
        let replies = std::iter::repeat_n(reply, recipients.len());
        for (reply_to, reply) in recipients.into_iter().zip(replies) {
            // As in libzmq, a reply goes to the latest connection with the recipient's identity.
            // But not if that connection has sent a request of its own, since it would mistake this
            // reply for the one that it awaits.
            let latest = reply_to
                .identity
                .as_ref()
                .and_then(|identity| self.identities.get(identity));
            let id = *latest.unwrap_or(&reply_to.client);
            self.with_client(id, |broker, client| {
                if id == reply_to.client || !client.has_begun_a_request() {
                    if let Some(sender) = downloader.cloned() {
                        let (size, since) = (reply.len(), broker.now);
                        broker.scheduler.note_download_start(&sender, size);
                        client.download = Some(Download {
                            sender,
                            size,
                            since,
                        });
                    }
                    client.push_reply(broker.now, &broker.store, &reply_to.envelope, reply);
                }
                true
            });
        }
    }

    fn refuse_oversized(&mut self, client: &mut Client, envelope: &[u8], cause: &str) {
        self.warn(
            Topic::TooLarge,
            format!("refused a request from {client}: {cause}"),
        );
        let reply = self.store.short_reply(&refusal(cause));
        client.push_reply(self.now, &self.store, envelope, reply);
    }

    /// Counts and logs a disconnection. The caller closes the connection.
    pub(super) fn note_disconnect(&mut self, client: &Client, topic: Topic, cause: &str) {
        self.scheduler.totals.connections_refused += 1;
        self.warn(topic, format!("disconnected {client}: {cause}"));
    }
}

/// An error reply in the form that Salt's own clients display. Our request client recognizes it by
/// the key `refused_by`.
pub(super) fn refusal(cause: &str) -> Vec<u8> {
    let message = format!("The master refused the request: {cause} in its config");
    let mut out = vec![Marker::FixMap(2).to_u8()];
    for text in ["error", &message, "refused_by", "hotpath"] {
        encode::write_str(&mut out, text).expect("writing to memory does not fail");
    }
    out
}
