//! Requests in and replies out.

use std::mem;
use std::sync::Arc;

use rmp::{Marker, encode};

use super::Broker;
use crate::request::broker::PeerId;
use crate::request::broker::admission::{Priority, Upload};
use crate::request::broker::body::Body;
use crate::request::broker::client::{Client, Download, Standing};
use crate::request::broker::connection::{Incoming, SendError};
use crate::request::broker::label::Sender;
use crate::request::broker::notices::Topic;
use crate::request::broker::scheduler::Asker;
use crate::request::broker::zmtp::{Event, Fault};

/// Enough for a handshake and one request. Then the other peers have their turn.
pub(super) const READS_PER_TURN: usize = 12;

impl Broker {
    /// Runs `action` on a client, then sends what it can and brings all accounts up to date.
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
            return self.forget(id, &client);
        }
        if !client.has_left {
            self.flush_client(&mut client);
        }
        if client.has_left {
            client.connection.stop_sending();
            self.scheduler.leave(id);
        }
        if self.admission.waits_as(id) == Some(Priority::Pipelined)
            && !self.is_pipelined(id, &client)
        {
            self.admission.forget(id);
        }
        client.set_waiting(self.now, self.admission.waits_as(id).is_some());
        if client.watch(&self.client_poller).is_err() {
            return self.forget(id, &client);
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
                .speeds
                .note_end(&sender, size, self.now - since);
        }
    }

    fn forget(&mut self, id: PeerId, client: &Client) {
        self.scheduler.leave(id);
        self.admission.forget(id);
        if let Some(moment) = client.listed_as_idle {
            self.idle.remove(&(moment, id));
        }
        if let Some(identity) = &client.identity
            && self.identities.get(identity) == Some(&id)
        {
            self.identities.remove(identity);
        }
    }

    /// Reads one request at most, and returns whether the connection lives on.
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
                // A client that only announces must not take a place among those who wait.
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
            } else if let Err(fault) = self.decode(id, client, input) {
                self.turn_away(client, Topic::BadPeer, &fault.to_string());
                return false;
            }
            if let Some(request) = client.connection.incoming.take_if(|it| it.missing() == 0) {
                self.admission.forget(id);
                if !request.is_discarded {
                    self.start_label(id, client, request);
                }
                break;
            }
            buffer = &mut buffer[count..];
        }
        true
    }

    /// Whether there is memory for a client's next bytes. If not, it is left to wait for some.
    fn admit(&mut self, id: PeerId, client: &Client) -> bool {
        let incoming = client.connection.incoming.as_ref();
        let Some(request) = incoming.filter(|it| !it.is_discarded) else {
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

    fn is_pipelined(&self, id: PeerId, client: &Client) -> bool {
        // The scheduler does not tell whether a client that has left still has requests queued.
        client.standing != Standing::New
            && (client.has_left
                || client.connection.outbox_len() > 0
                || self.scheduler.is_awaited_by(id))
    }

    fn take_body(&mut self, id: PeerId, client: &mut Client, input: &[u8]) {
        if let Some(request) = &mut client.connection.incoming
            && request.take_in(input, || self.store.new_request()).is_err()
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

    fn decode(&mut self, id: PeerId, client: &mut Client, mut input: &[u8]) -> Result<(), Fault> {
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
                    let limit = self.limit.largest_request();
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

    /// Sends `reply` to all who asked. If it is a download, `downloader` says whose.
    pub(super) fn deliver(&mut self, askers: Vec<Asker>, reply: Body, downloader: Option<&Sender>) {
        // The last asker gets `reply` itself, since a body that is shared frees nothing as it goes.
        let replies = std::iter::repeat_n(reply, askers.len());
        for (asker, reply) in askers.into_iter().zip(replies) {
            // A reply goes to the latest connection of its identity, as in libzmq. But one that has
            // asked for itself would mistake it for the reply that it awaits.
            let latest = (asker.identity.as_ref()).and_then(|it| self.identities.get(it));
            let id = *latest.unwrap_or(&asker.client);
            self.with_client(id, |broker, client| {
                if id == asker.client || !client.has_begun_to_ask() {
                    if let Some(sender) = downloader.cloned() {
                        let (size, since) = (reply.len(), broker.now);
                        broker.scheduler.speeds.note_start(&sender, size);
                        client.download = Some(Download {
                            sender,
                            size,
                            since,
                        });
                    }
                    client.push_reply(broker.now, &broker.store, &asker.envelope, reply);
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

    pub(super) fn turn_away(&mut self, client: &Client, topic: Topic, cause: &str) {
        self.scheduler.totals.connections_refused += 1;
        self.warn(topic, format!("disconnected {client}: {cause}"));
    }
}

/// An answer in the form that Salt's own clients show. Ours knows it by the second key.
pub(super) fn refusal(cause: &str) -> Vec<u8> {
    let message = format!("The master refused the request: {cause} in its config");
    let mut out = vec![Marker::FixMap(2).to_u8()];
    for text in ["error", &message, "refused_by", "hotpath"] {
        encode::write_str(&mut out, text).expect("writing to memory does not fail");
    }
    out
}
