//! Classifies each complete request, within a time slice per turn, and submits it to the scheduler.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::Broker;
use super::client::{AuthState, Client};
use super::client_io::refusal;
use super::log_throttle::Topic;
use crate::request::broker::classify::{Classification, Error, Kind, Label};
use crate::request::broker::limits::MAX_SMALL_REQUEST;
use crate::request::broker::net::{Incoming, WORKER_FAILED};
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::sched::{QueueEntry, ReplyTo};
use crate::request::broker::storage::Body;

/// The time that one turn of the event loop spends on classification before the rest is queued. A
/// large request needs a hundred turns to reach a worker, so each turn must be short.
const TIME_PER_TURN: Duration = Duration::from_micros(500);
/// The estimated bytes of the scheduler's bookkeeping for one request.
const TASK_OVERHEAD: usize = 1536;

/// Salt's replies, as msgpack, to a request that it cannot decode and to one that it cannot
/// decrypt.
const NOT_DECODED: &[u8] = b"\x81\xa3msg\xa8bad load";
const NOT_DECRYPTED: &[u8] = b"\xa8bad load";

impl Broker {
    /// Starts to classify a complete request. The client is not read again until that is done,
    /// which keeps its requests in order.
    pub(super) fn start_classification(
        &mut self,
        id: PeerId,
        client: &mut Client,
        request: Incoming,
    ) {
        let body = request.body.unwrap_or_else(|| self.store.new_request());
        let (routes, keys) = (Arc::clone(&self.routes), Arc::clone(&self.keys));
        let cursor = self.store.request_cursor(body, id);
        let classification =
            Classification::new(self.now, request.envelope, cursor, id, routes, keys);
        let is_trusted = client.auth_state != AuthState::Unverified;
        if self.classify_time < TIME_PER_TURN || (request.size <= MAX_SMALL_REQUEST && is_trusted) {
            self.step_classification(id, client, classification);
        } else {
            self.queue_classification(id, client, classification);
        }
    }

    /// Runs steps of the queued classifications until this turn's time is spent, and at least one
    /// step.
    pub(super) fn continue_classifications(&mut self) {
        while let Some(id) = self.classify_queue.pop(|_| false) {
            self.with_client(id, |broker, client| {
                if let Some(classification) = client.classification.take() {
                    broker.step_classification(id, client, *classification);
                }
                true
            });
            if self.classify_time >= TIME_PER_TURN {
                break;
            }
        }
    }

    pub(super) fn step_classification(
        &mut self,
        id: PeerId,
        client: &mut Client,
        mut classification: Classification,
    ) {
        let start = Instant::now();
        let step = classification.step();
        self.classify_time += start.elapsed();
        match step {
            Poll::Ready(label) => {
                self.submit(
                    id,
                    client,
                    classification.envelope,
                    classification.body,
                    label,
                );
            }
            Poll::Pending => self.queue_classification(id, client, classification),
        }
    }

    fn queue_classification(
        &mut self,
        id: PeerId,
        client: &mut Client,
        classification: Classification,
    ) {
        if !classification.waits_for_disk() {
            // A client has one classification at a time, so the client's id identifies it.
            let (queue, requested_at) = classification.queue_position();
            self.classify_queue.push_behind(
                &queue,
                QueueEntry {
                    requested_at,
                    task: id,
                },
            );
        }
        client.classification = Some(Box::new(classification));
    }

    /// Hands a classified request to the scheduler, or refuses it.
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
        // If another connection has taken over this one's identity, serve this one without an
        // identity. Stock's libzmq socket would stop reading it, and so lose its writes.
        client
            .identity
            .take_if(|identity| self.identities.get(identity) != Some(&id));
        match label {
            Ok(mut label) if self.scheduler.has_room_for(&label, &body) => {
                label.address = client.address.map(|address| address.ip().to_canonical());
                let reply_to = ReplyTo {
                    client: id,
                    identity: client.identity.clone(),
                    _charge: Some(self.store.requests().charge(TASK_OVERHEAD + envelope.len())),
                    envelope,
                };
                if let Some((reply_to, cached)) =
                    self.scheduler.submit(self.now, reply_to, label, body)
                {
                    client.push_reply(self.now, &self.store, &reply_to.envelope, cached);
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
        // The predecessor is the connection whose identity this one took over. Abandon its requests
        // only now, after a retry has had the chance to join its pillar request. A predecessor
        // without an identity has sent a request since the takeover, so it is still alive.
        if let Some(predecessor) = client.predecessor.take()
            && self
                .clients
                .get(&predecessor)
                .is_some_and(|predecessor| predecessor.identity.is_some())
        {
            self.scheduler.abandon_requests(predecessor);
        }
    }

    /// Logs why a request will not run, and returns the reply to it.
    fn refuse(&mut self, client: &Client, label: Result<Label, Error>) -> Vec<u8> {
        const QUEUE_FULL: &str = "it is large, and too many requests from clients that have not \
                               signed in wait already. Raise hotpath_broker_memory_mb";
        let (topic, cause, reply) = match label {
            // This reply makes a minion with an old key sign in and send its request again.
            Ok(label) if label.kind == Kind::Unreadable => {
                (Topic::Unverified, QUEUE_FULL.into(), NOT_DECRYPTED.into())
            }
            Ok(_) => (Topic::Unverified, QUEUE_FULL.into(), refusal(QUEUE_FULL)),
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
