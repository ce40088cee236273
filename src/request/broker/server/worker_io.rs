//! The event loop's I/O with workers: dispatches requests and reads the replies.

use std::io;
use std::time::Duration;

use rustix::event::epoll::EventFlags;

use super::client_io::READS_PER_TURN;
use super::log_throttle::Topic;
use super::{Broker, Worker};
use crate::request::broker::classify::{
    Kind, ReadFailure, Sender, is_encrypted, is_error, is_refusal,
};
use crate::request::broker::net::zmtp::{self, Event};
use crate::request::broker::net::{DispatchHeader, Incoming, Outcome, SendError, WORKER_FAILED};
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::sched::{Finished, Headroom, ReplyTo};
use crate::request::broker::storage::Body;

/// A reply is never paused within this many bytes, which is more than one chunk of a file.
const MIN_PAUSED_SIZE: usize = 2 << 20;
/// Salt's shortest timeout for a write. After it, a 3006.6 minion may have given up without
/// disconnecting.
const MIN_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

impl Broker {
    /// Runs `action` on a worker, and then flushes its outbox. Any error closes the worker's
    /// connection.
    pub(super) fn with_worker(
        &mut self,
        id: PeerId,
        action: impl FnOnce(&mut Self, &mut Worker) -> io::Result<()>,
    ) {
        let Some(mut worker) = self.workers.remove(&id) else {
            return;
        };
        let outcome = action(self, &mut worker).map_err(SendError::from);
        let recipients = match outcome.and_then(|()| self.flush_worker(id, &mut worker)) {
            Ok(()) => return drop(self.workers.insert(id, worker)),
            // The worker has received a part of the request, so it must reconnect.
            Err(SendError::Disk(error)) => {
                self.warn(
                    Topic::Spool,
                    format!("cannot read a request back from disk: {error}"),
                );
                self.remove_worker(id, true)
            }
            Err(SendError::Socket(error)) => {
                // The kernel resets a connection whose owner dies with bytes unread. Such a worker
                // cannot have begun the request.
                let is_unread = worker.connection.outbox_len() > 0
                    || error.kind() == io::ErrorKind::ConnectionReset;
                let recipients = self.remove_worker(id, !is_unread);
                if !recipients.is_empty() {
                    self.warn(
                        Topic::Worker,
                        "lost a worker, and the request that it was running",
                    );
                }
                recipients
            }
        };
        self.deliver(recipients, self.store.short_reply(WORKER_FAILED), None);
    }

    fn remove_worker(&mut self, id: PeerId, may_have_begun: bool) -> Vec<ReplyTo> {
        if may_have_begun {
            self.activity.end(self.now, id, true);
        } else {
            self.activity.cancel(id);
        }
        self.scheduler.remove_worker(id, may_have_begun)
    }

    fn flush_worker(&mut self, id: PeerId, worker: &mut Worker) -> Result<(), SendError> {
        let connection = &mut worker.connection;
        if connection.flush()? > 0 && connection.outbox_len() == 0 {
            self.scheduler.note_sent(id);
        }
        let is_long = connection
            .incoming
            .as_ref()
            .is_some_and(|reply| reply.received > MIN_PAUSED_SIZE);
        let mut interest = EventFlags::IN;
        if is_long && self.must_wait_for_disk() {
            self.paused_workers.insert(id);
            interest = EventFlags::empty();
        }
        Ok(connection.watch(&self.poller, interest)?)
    }

    /// Whether long replies should be paused, because they arrive faster than the disk takes them.
    /// If the disk takes nothing, waiting would free no memory, so they must be read.
    pub(super) fn must_wait_for_disk(&self) -> bool {
        self.usage().total() > self.limit.sixteenths(10) && self.store.is_writing()
    }

    pub(super) fn read_worker(&mut self, id: PeerId, worker: &mut Worker) -> io::Result<()> {
        let connection = &mut worker.connection;
        for _ in 0..READS_PER_TURN {
            let mut input = connection.read(&mut self.buffer)?;
            if input.is_empty() {
                break;
            }
            let is_body = connection.incoming.is_some();
            if let Some(reply) = &mut connection.incoming {
                if reply.append(input, || self.store.new_reply()).is_err() {
                    let size = reply.size;
                    let message =
                        format!("dropped a reply of {size} bytes: the system has no memory for it");
                    self.warn(Topic::TooLarge, message);
                }
            } else {
                match connection
                    .decoder
                    .feed(&mut input)
                    .map_err(io::Error::other)?
                {
                    Some(Event::Ready { identity }) => {
                        worker.pid = identity.try_into().ok().map(u32::from_be_bytes);
                        self.scheduler.add_worker(id, worker.pool);
                    }
                    Some(Event::Ping { context, .. }) => {
                        connection.push_command(zmtp::pong(&context));
                    }
                    Some(Event::Message { envelope, size }) => {
                        connection.incoming = Some(Incoming::new(self.now, envelope, size));
                    }
                    None => {}
                }
            }
            if let Some(reply) = connection.incoming.take_if(|reply| reply.missing() == 0) {
                if reply.is_discarded {
                    self.activity.end(self.now, id, true);
                    if let Some(task) = self.scheduler.finish(self.now, id, None) {
                        self.deliver(task.recipients, self.store.short_reply(WORKER_FAILED), None);
                    }
                } else {
                    let body = reply.body.unwrap_or_else(|| self.store.new_reply());
                    self.finish(id, body, Outcome::from_envelope(&reply.envelope));
                }
            }
            if is_body {
                break;
            }
        }
        Ok(())
    }

    fn finish(&mut self, worker: PeerId, reply: Body, outcome: Outcome) {
        let rendered = (outcome == Outcome::RenderedPillar).then(|| reply.clone());
        if let Some(task) = self.scheduler.finish(self.now, worker, rendered) {
            let is_refused = is_refusal(&reply);
            let has_failed = match (outcome, task.label.kind) {
                (Outcome::RenderedPillar, _) => false,
                (Outcome::Failed, _) | (_, Kind::Pillar) => true,
                _ if task.label.is_signed_in => is_refused,
                _ => is_error(&reply),
            };
            self.activity.end(self.now, worker, has_failed);
            if is_refused {
                self.note_refusal(&task);
            } else if let Some(read_failure) = &task.label.read_failure
                && is_encrypted(&reply)
            {
                self.note_read_failure(read_failure);
            }
            let downloader = (task.label.kind == Kind::Download).then_some(&task.label.sender);
            self.deliver(task.recipients, reply, downloader);
        }
    }

    /// Reports a request that a worker accepted though the broker could not read it.
    fn note_read_failure(&mut self, failure: &ReadFailure) {
        if let Some(cause) = self.keys.note_read_failure(failure) {
            let sender = failure
                .minion
                .clone()
                .map(|id| Sender::Minion(id).to_string());
            let message = format!(
                "cannot read a request of {} that a worker accepted: {cause}. Such requests are \
                 served, but abandoned pillars are not dropped, and retries are not joined",
                sender.as_deref().unwrap_or("a minion")
            );
            self.warn(Topic::UnreadableButAccepted, message);
        }
    }

    /// Reports a request that a worker refused, unless its sender is still there to learn of the
    /// refusal.
    fn note_refusal(&mut self, task: &Finished) {
        const CAUSES: &str = "A key may have rotated or been deleted, or request_server_ttl passed";
        let (sender, seconds) = (&task.label.sender, task.waited.as_secs());
        match task.label.kind {
            Kind::Write(_) if !task.is_awaited || task.waited >= MIN_CLIENT_TIMEOUT => {
                self.scheduler.totals.writes_refused += 1;
                let message = format!(
                    "may have lost a record of {sender}: a worker refused it after {seconds} \
                     seconds in the queue, and its sender may not be there to send it again. \
                     {CAUSES}"
                );
                self.warn(Topic::Refused, message);
            }
            Kind::Unreadable if !task.is_awaited => {
                let message = format!(
                    "could not read a request that a worker then refused, and its sender has \
                     left. If that was a return or an event, it is lost. {CAUSES}"
                );
                self.warn(Topic::Unreadable, message);
            }
            _ => {}
        }
    }

    fn reply_headroom(&self) -> Headroom {
        let running = self.scheduler.running_downloads(self.now);
        self.admission.reply_headroom(self.usage(), running)
    }

    pub(super) fn dispatch(&mut self) {
        while let Some(dispatch) = self.scheduler.dispatch(self.now, self.reply_headroom()) {
            self.with_worker(dispatch.worker, |broker, worker| {
                let (label, waited) = (dispatch.label, dispatch.waited);
                let header = DispatchHeader {
                    is_signed_in: label.is_signed_in,
                    queued_for: dispatch.queued_for,
                };
                broker
                    .activity
                    .start(broker.now, dispatch.worker, worker.pid, label, waited);
                worker
                    .connection
                    .push_message(&broker.store, &header.to_envelope(), dispatch.body);
                Ok(())
            });
        }
    }
}
