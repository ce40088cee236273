//! Labels each request that has been read, within a budget of time, and hands it to the scheduler.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::Broker;
use super::clients::refusal;
use crate::request::broker::PeerId;
use crate::request::broker::admission::SMALL;
use crate::request::broker::body::Body;
use crate::request::broker::client::{Client, Standing};
use crate::request::broker::connection::Incoming;
use crate::request::broker::label::{Kind, Label};
use crate::request::broker::labelling::Labelling;
use crate::request::broker::link::WORKER_FAILED;
use crate::request::broker::notices::Topic;
use crate::request::broker::rota::Ticket;
use crate::request::broker::scan::Error;
use crate::request::broker::scheduler::Asker;

/// How much of each turn of the event loop goes to labels that take more than one step.
/// A large request needs a hundred turns on its way to a worker, so each must be short.
const TIME_PER_TURN: Duration = Duration::from_micros(500);
/// What the scheduler's bookkeeping for one request is taken to cost.
const JOB_OVERHEAD: usize = 1536;

/// What Salt answers when it cannot decode a request, and when it cannot decrypt one.
const NOT_DECODED: &[u8] = b"\x81\xa3msg\xa8bad load";
const NOT_DECRYPTED: &[u8] = b"\xa8bad load";

impl Broker {
    /// Its client is not read again until this request has its label, which keeps their order.
    pub(super) fn start_label(&mut self, id: PeerId, client: &mut Client, request: Incoming) {
        let body = request.body.unwrap_or_else(|| self.store.new_request());
        let (routes, keys) = (Arc::clone(&self.routes), Arc::clone(&self.keys));
        let cursor = self.store.request_cursor(body, id);
        let labelling = Labelling::new(self.now, request.envelope, cursor, id, routes, keys);
        let is_trusted = client.standing != Standing::Unverified;
        if self.labelling_time < TIME_PER_TURN || (request.size <= SMALL && is_trusted) {
            self.step_label(id, client, labelling);
        } else {
            self.queue_label(id, client, labelling);
        }
    }

    /// Works on queued labels until this turn's time is spent, and on one at least.
    pub(super) fn continue_labels(&mut self) {
        while let Some(id) = self.labels.pop(|_| false) {
            self.with_client(id, |broker, client| {
                if let Some(labelling) = client.labelling.take() {
                    broker.step_label(id, client, *labelling);
                }
                true
            });
            if self.labelling_time >= TIME_PER_TURN {
                break;
            }
        }
    }

    pub(super) fn step_label(&mut self, id: PeerId, client: &mut Client, mut labelling: Labelling) {
        let start = Instant::now();
        let step = labelling.step();
        self.labelling_time += start.elapsed();
        match step {
            Poll::Ready(label) => {
                self.submit(id, client, labelling.envelope, labelling.body, label);
            }
            Poll::Pending => self.queue_label(id, client, labelling),
        }
    }

    fn queue_label(&mut self, id: PeerId, client: &mut Client, labelling: Labelling) {
        if !labelling.waits_for_disk() {
            let ((lane, asked_at), job) = (labelling.place(), id);
            (self.labels).push_behind(&lane, Ticket { asked_at, job });
        }
        client.labelling = Some(Box::new(labelling));
    }

    fn submit(
        &mut self,
        id: PeerId,
        client: &mut Client,
        envelope: Vec<u8>,
        body: Body,
        label: Result<Label, Error>,
    ) {
        client.note_request(
            self.now,
            label.as_ref().is_ok_and(|label| label.is_signed_in),
        );
        // libzmq would never read this connection again, and so lose its writes.
        (client.identity).take_if(|identity| self.identities.get(identity) != Some(&id));
        match label {
            Ok(label) if self.scheduler.has_room_for(&label, &body) => {
                let asker = Asker {
                    client: id,
                    identity: client.identity.clone(),
                    _charge: Some(self.store.requests().charge(JOB_OVERHEAD + envelope.len())),
                    envelope,
                };
                if let Some((asker, kept)) = self.scheduler.submit(self.now, asker, label, body) {
                    client.push_reply(self.now, &self.store, &asker.envelope, kept);
                }
            }
            refused => {
                let reply = self.refuse(client, refused);
                client.push_reply(
                    self.now,
                    &self.store,
                    &envelope,
                    self.store.short_reply(&reply),
                );
            }
        }
        // Only now, so that a retry has joined its pillar. One that has spoken since is still there.
        if let Some(first) = client.predecessor.take()
            && (self.clients.get(&first)).is_some_and(|first| first.identity.is_some())
        {
            self.scheduler.leave(first);
        }
    }

    /// Logs why a request will not run, and returns the answer to it.
    fn refuse(&mut self, client: &Client, label: Result<Label, Error>) -> Vec<u8> {
        const CROWDED: &str = "it is large, and too many requests from clients that have not \
                               signed in wait already. Raise hotpath_broker_memory_mb";
        let (topic, cause, reply) = match label {
            // That answer has a minion with an old key sign in, and send its request again.
            Ok(label) if label.kind == Kind::Unreadable => {
                (Topic::Unverified, CROWDED.into(), NOT_DECRYPTED.into())
            }
            Ok(_) => (Topic::Unverified, CROWDED.into(), refusal(CROWDED)),
            Err(Error::Disk(error)) => {
                let cause = format!("it cannot be read back from disk: {error}");
                (Topic::Spool, cause, WORKER_FAILED.into())
            }
            Err(error) => (Topic::Garbage, error.to_string(), NOT_DECODED.into()),
        };
        self.warn(topic, format!("refused a request from {client}: {cause}"));
        reply
    }
}
