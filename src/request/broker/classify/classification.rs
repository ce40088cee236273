//! One request's classification while it is in progress: a future that the event loop polls.
//!
//! Classifications share the loop's time by round robin, with one queue for each session key that
//! is claimed. A forger can claim only the minion ids that it knows, so it mostly delays the two
//! shared queues, and not a minion's own.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::keys::Keys;
use super::label::{Label, Routes, Sender};
use super::request::classify;
use super::scan::Error;
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::storage::{Body, Cursor};

/// The shared queue of the requests that have had no step yet.
const NOT_BEGUN: Sender = Sender::Connection(0);
/// The shared queue of the requests that claim no session key.
const NO_SESSION_KEY: Sender = Sender::Connection(1);

/// Each queue serves the earliest deadline first. A request's deadline is its arrival plus this
/// much for each of its bytes. So a request overtakes much larger ones, and smaller ones overtake
/// it only for a moment.
const NANOSECONDS_PER_BYTE: u64 = 20;

/// What the future tells its owner between steps.
#[derive(Debug, Default)]
struct Signals {
    /// Set by the waker: the future has yielded, and is not waiting for the disk.
    is_runnable: AtomicBool,
    /// The minion whose session key the request is being verified with.
    minion: OnceLock<Sender>,
}

impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.is_runnable.store(true, Ordering::Relaxed);
    }
}

pub struct Classification {
    pub envelope: Vec<u8>,
    pub body: Body,
    arrived_at: Instant,
    deadline: Instant,
    future: Pin<Box<dyn Future<Output = Result<Label, Error>> + Send>>,
    signals: Arc<Signals>,
    has_begun: bool,
}

impl fmt::Debug for Classification {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Classification")
            .finish_non_exhaustive()
    }
}

impl Classification {
    pub fn new(
        now: Instant,
        envelope: Vec<u8>,
        mut request: Cursor,
        client: PeerId,
        routes: Arc<Routes>,
        keys: Arc<dyn Keys>,
    ) -> Self {
        let (body, signals) = (request.body().clone(), Arc::<Signals>::default());
        let deadline = now + Duration::from_nanos(NANOSECONDS_PER_BYTE * body.len() as u64);
        let (has_own_queue, shared) = (Arc::<AtomicBool>::default(), Arc::clone(&signals));
        request.set_deadline(deadline, Arc::clone(&has_own_queue));
        let future = Box::pin(async move {
            let note_minion = |id: &str| {
                shared.minion.get_or_init(|| Sender::Minion(id.into()));
                has_own_queue.store(true, Ordering::Relaxed);
            };
            classify(request, client, &routes, &*keys, note_minion).await
        });
        Self {
            envelope,
            body,
            arrived_at: now,
            deadline,
            future,
            signals,
            has_begun: false,
        }
    }

    /// Polls the future once, which takes a fraction of a millisecond.
    pub fn step(&mut self) -> Poll<Result<Label, Error>> {
        self.has_begun = true;
        self.signals.is_runnable.store(false, Ordering::Relaxed);
        let waker = Waker::from(Arc::clone(&self.signals));
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }

    /// Whether the next step needs a disk read to finish first. If not, the step can run at any
    /// time.
    pub fn waits_for_disk(&self) -> bool {
        self.has_begun && !self.signals.is_runnable.load(Ordering::Relaxed)
    }

    /// The queue in which the next step waits, and the time by which it is sorted there.
    pub fn queue_position(&self) -> (Sender, Instant) {
        match self.signals.minion.get() {
            Some(minion) => (minion.clone(), self.deadline),
            None if self.has_begun => (NO_SESSION_KEY, self.deadline),
            None => (NOT_BEGUN, self.arrived_at),
        }
    }
}
