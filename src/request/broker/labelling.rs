//! A request that has been read in full, while its label is being worked out.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use super::PeerId;
use super::body::Body;
use super::label::{self, Keys, Label, Routes, Sender};
use super::scan::Error;
use super::store::Cursor;

/// Requests take turns by the key that they claim. A stranger can claim only a name that it knows,
/// so it mostly delays these two shared lanes, and not a minion's own.
const NOT_BEGUN: Sender = Sender::Connection(0);
const NO_SESSION_KEY: Sender = Sender::Connection(1);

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
        envelope: Vec<u8>,
        request: Cursor,
        client: PeerId,
        routes: Arc<Routes>,
        keys: Arc<dyn Keys>,
    ) -> Self {
        let (body, signals) = (request.body().clone(), Arc::<Signals>::default());
        let shared = Arc::clone(&signals);
        let task = Box::pin(async move {
            let note_minion = |id: &str| _ = shared.minion.set(Sender::Minion(id.into()));
            label::label(request, client, &routes, &*keys, note_minion).await
        });
        Self {
            envelope,
            body,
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

    /// Whose turn its next step uses.
    pub fn lane(&self) -> Sender {
        match self.signals.minion.get() {
            Some(minion) => minion.clone(),
            None if self.has_begun => NO_SESSION_KEY,
            None => NOT_BEGUN,
        }
    }
}
