//! A request that has been read in full, while its label is being worked out.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::PeerId;
use super::body::Body;
use super::label::{self, Keys, Label, Routes, Sender};
use super::scan::Error;
use super::store::Cursor;

/// Requests take turns by the key that they claim. A stranger can claim only a name that it knows,
/// so it mostly delays these two shared lanes, and not a minion's own.
const NOT_BEGUN: Sender = Sender::Connection(0);
const NO_SESSION_KEY: Sender = Sender::Connection(1);

/// In a lane, the earliest deadline goes first: a request's arrival, and this much for each byte.
/// So a request passes much larger ones, and is passed by smaller ones only for a moment.
const NANOSECONDS_PER_BYTE: u64 = 20;

#[derive(Debug, Default)]
struct Signals {
    is_runnable: AtomicBool,
    minion: OnceLock<Sender>,
}

impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.is_runnable.store(true, Ordering::Relaxed);
    }
}

pub struct Labelling {
    pub envelope: Vec<u8>,
    pub body: Body,
    arrived_at: Instant,
    deadline: Instant,
    task: Pin<Box<dyn Future<Output = Result<Label, Error>> + Send>>,
    signals: Arc<Signals>,
    has_begun: bool,
}

impl fmt::Debug for Labelling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Labelling").finish_non_exhaustive()
    }
}

impl Labelling {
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
        let (has_own_lane, shared) = (Arc::<AtomicBool>::default(), Arc::clone(&signals));
        request.set_deadline(deadline, Arc::clone(&has_own_lane));
        let task = Box::pin(async move {
            let note_minion = |id: &str| {
                shared.minion.get_or_init(|| Sender::Minion(id.into()));
                has_own_lane.store(true, Ordering::Relaxed);
            };
            label::label(request, client, &routes, &*keys, note_minion).await
        });
        Self {
            envelope,
            body,
            arrived_at: now,
            deadline,
            task,
            signals,
            has_begun: false,
        }
    }

    /// Does a fraction of a millisecond's work.
    pub fn step(&mut self) -> Poll<Result<Label, Error>> {
        self.has_begun = true;
        self.signals.is_runnable.store(false, Ordering::Relaxed);
        let waker = Waker::from(Arc::clone(&self.signals));
        self.task.as_mut().poll(&mut Context::from_waker(&waker))
    }

    /// If not, it only waits for its next step.
    pub fn waits_for_disk(&self) -> bool {
        self.has_begun && !self.signals.is_runnable.load(Ordering::Relaxed)
    }

    /// Whose turn its next step uses, and its place in that lane.
    pub fn place(&self) -> (Sender, Instant) {
        match self.signals.minion.get() {
            Some(minion) => (minion.clone(), self.deadline),
            None if self.has_begun => (NO_SESSION_KEY, self.deadline),
            None => (NOT_BEGUN, self.arrived_at),
        }
    }
}
