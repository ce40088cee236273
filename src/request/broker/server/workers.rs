//! Requests out to workers, and their replies back.

use std::io;
use std::time::Duration;

use rustix::event::epoll::EventFlags;

use super::clients::READS_PER_TURN;
use super::{Broker, Worker};
use crate::request::broker::PeerId;
use crate::request::broker::admission::Room;
use crate::request::broker::body::Body;
use crate::request::broker::connection::{Incoming, SendError};
use crate::request::broker::label::{self, Kind};
use crate::request::broker::link::{RENDERED, WORKER_FAILED};
use crate::request::broker::notices::Topic;
use crate::request::broker::scheduler::Finished;
use crate::request::broker::zmtp::{self, Event};

/// This much of a reply is always read at once. It is more than a file's chunk.
const NEVER_PAUSED: usize = 2 << 20;
/// Salt's shortest timeout for a write. A 3006.6 minion gives up without hanging up.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(5);

impl Broker {
    /// Runs `action` on a worker, then sends what it can. An error is the worker's end.
    pub(super) fn with_worker(
        &mut self,
        id: PeerId,
        action: impl FnOnce(&mut Self, &mut Worker) -> io::Result<()>,
    ) {
        let Some(mut worker) = self.workers.remove(&id) else {
            return;
        };
        let outcome = action(self, &mut worker).map_err(SendError::from);
        let askers = match outcome.and_then(|()| self.flush_worker(id, &mut worker)) {
            Ok(()) => return drop(self.workers.insert(id, worker)),
            // The worker has part of the request, so it has to connect anew.
            Err(SendError::Disk(error)) => {
                self.warn(
                    Topic::Spool,
                    format!("cannot read a request back from disk: {error}"),
                );
                self.scheduler.remove_worker(id, true)
            }
            Err(SendError::Socket(error)) => {
                // The kernel resets a connection whose owner dies with bytes unread.
                let is_unread = worker.connection.outbox_len() > 0
                    || error.kind() == io::ErrorKind::ConnectionReset;
                let askers = self.scheduler.remove_worker(id, !is_unread);
                if !askers.is_empty() {
                    self.warn(
                        Topic::Worker,
                        "lost a worker, and the request that it was running",
                    );
                }
                askers
            }
        };
        self.deliver(askers, self.store.short_reply(WORKER_FAILED), None);
    }

    fn flush_worker(&mut self, id: PeerId, worker: &mut Worker) -> Result<(), SendError> {
        let connection = &mut worker.connection;
        if connection.flush()? > 0 && connection.outbox_len() == 0 {
            self.scheduler.note_sent(id);
        }
        let is_long = (connection.incoming.as_ref()).is_some_and(|it| it.received > NEVER_PAUSED);
        let mut interest = EventFlags::IN;
        if is_long && self.must_wait_for_disk() {
            self.paused_workers.insert(id);
            interest = EventFlags::empty();
        }
        Ok(connection.watch(&self.poller, interest)?)
    }

    /// Whether long replies come faster than the disk takes them. With no disk, they must be read.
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
                if reply.take_in(input, || self.store.new_reply()).is_err() {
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
                    Some(Event::Ready { .. }) => self.scheduler.add_worker(id, worker.pool),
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
                    if let Some(job) = self.scheduler.finish(self.now, id, None) {
                        self.deliver(job.askers, self.store.short_reply(WORKER_FAILED), None);
                    }
                } else {
                    let body = reply.body.unwrap_or_else(|| self.store.new_reply());
                    self.finish(id, body, reply.envelope == RENDERED);
                }
            }
            if is_body {
                break;
            }
        }
        Ok(())
    }

    fn finish(&mut self, worker: PeerId, reply: Body, is_rendered_pillar: bool) {
        let rendered = is_rendered_pillar.then(|| reply.clone());
        if let Some(job) = self.scheduler.finish(self.now, worker, rendered) {
            if label::is_refusal(&reply) {
                self.note_refusal(&job);
            } else if let Some(unread) = &job.label.unread
                && label::is_encrypted(&reply)
            {
                self.note_unread(unread);
            }
            let downloader = (job.label.kind == Kind::Download).then_some(&job.label.sender);
            self.deliver(job.askers, reply, downloader);
        }
    }

    /// Reports a request that a worker could read, though the broker could not.
    fn note_unread(&mut self, unread: &label::Unread) {
        if let Some(cause) = self.keys.note_unread(unread) {
            let sender = (unread.minion.clone()).map(|id| label::Sender::Minion(id).to_string());
            let message = format!(
                "cannot read a request of {} that a worker accepted: {cause}. Such requests are \
                 served, but abandoned pillars are not dropped, and retries are not joined",
                sender.as_deref().unwrap_or("a minion")
            );
            self.warn(Topic::UnreadButAccepted, message);
        }
    }

    /// Reports a request that a worker refused, unless its sender will learn of that.
    fn note_refusal(&mut self, job: &Finished) {
        const CAUSES: &str = "A key may have rotated or been deleted, or request_server_ttl passed";
        let (sender, seconds) = (&job.label.sender, job.waited.as_secs());
        match job.label.kind {
            Kind::Write(_) if !job.is_awaited || job.waited >= SHORTEST_TIMEOUT => {
                self.scheduler.totals.records_refused += 1;
                let message = format!(
                    "may have lost a record of {sender}: a worker refused it after {seconds} \
                     seconds in the queue, and its sender may not be there to send it again. \
                     {CAUSES}"
                );
                self.warn(Topic::Refused, message);
            }
            Kind::Unreadable if !job.is_awaited => {
                let message = format!(
                    "could not read a request that a worker then refused, and its sender has \
                     left. If that was a return or an event, it is lost. {CAUSES}"
                );
                self.warn(Topic::Unreadable, message);
            }
            _ => {}
        }
    }

    fn room_for_replies(&self) -> Room {
        let running = self.scheduler.running_downloads(self.now);
        self.admission.room_for_replies(self.usage(), running)
    }

    pub(super) fn dispatch(&mut self) {
        while let Some(start) = self.scheduler.dispatch(self.now, self.room_for_replies()) {
            self.with_worker(start.worker, |broker, worker| {
                let envelope = start.briefing.to_envelope();
                (worker.connection).push_message(&broker.store, &envelope, start.body);
                Ok(())
            });
        }
    }
}
