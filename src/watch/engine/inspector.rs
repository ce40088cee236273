//! Adds the optional [`Details`] to events, and holds the events back until they are complete.
//!
//! Events leave in the order in which they came, so one that waits for a checksum delays the rest.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{SystemTime, UNIX_EPOCH};

use inotify::EventMask;

use crate::sys::fork::lock;
use crate::watch::checksums::{Checksums, Outcome, READ_TIMEOUT, Request};
use crate::watch::details::{Attributes, Details};
use crate::watch::mask::READS;
use crate::watch::os::{checksum, disk};
use crate::watch::queue::backlog::Origin;
use crate::watch::queue::outbox::Outbox;
use crate::watch::queue::packed::EventRef;
use crate::watch::text::escape;

/// When more events than this wait for checksums, the oldest leave without one.
const MAX_HELD: usize = 100_000;
/// After these events, whatever is at the path is another file.
const DEPARTURES: EventMask = EventMask::DELETE
    .union(EventMask::DELETE_SELF)
    .union(EventMask::MOVED_FROM)
    .union(EventMask::MOVE_SELF)
    .union(EventMask::IGNORED)
    .union(EventMask::UNMOUNT);

/// What is to be added to one event.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(clippy::struct_excessive_bools)] // They are independent options.
pub struct Inquiry {
    pub details: bool,
    pub checksum: bool,
    pub follows_links: bool,
    pub is_offline: bool,
    pub moved_from: Option<Arc<Path>>,
}

impl Inquiry {
    /// Adds what another rule asks of the same event.
    pub fn merge(&mut self, other: Self) {
        self.details |= other.details;
        self.checksum |= other.checksum;
        self.follows_links |= other.follows_links;
        self.is_offline |= other.is_offline;
        self.moved_from = self.moved_from.take().or(other.moved_from);
    }
}

#[derive(Debug)]
struct HeldEvent {
    change: EventMask,
    name: Box<OsStr>,
    watched_path: Arc<Path>,
    coalesces: bool,
    origin: Origin,
    details: Option<Arc<Details>>,
    checksum: Option<Arc<Outcome>>,
}

#[derive(Debug)]
pub struct Inspector {
    held: VecDeque<HeldEvent>,
    /// `None` until the first checksum is needed.
    checksums: Option<Checksums>,
    waker: Waker,
}

impl Inspector {
    /// `waker` is woken when [`Self::release`] may have more to do.
    pub fn new(waker: Waker) -> Self {
        Self {
            held: VecDeque::new(),
            checksums: None,
            waker,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn is_half_empty(&self) -> bool {
        self.held.len() <= MAX_HELD / 2
    }

    /// Looks at the event's file as far as `inquiry` asks, and keeps the event for
    /// [`Self::release`].
    pub fn hold(&mut self, event: EventRef, inquiry: Option<&Inquiry>, origin: Origin) {
        let (details, checksum) = inquiry.map(|inquiry| self.inspect(event, inquiry)).unzip();
        self.held.push_back(HeldEvent {
            change: event.change,
            name: event.name.into(),
            watched_path: Arc::clone(event.watched_path),
            coalesces: event.coalesces,
            origin,
            details: details.map(Arc::new),
            checksum: checksum.flatten(),
        });
    }

    fn inspect(&mut self, event: EventRef, inquiry: &Inquiry) -> (Details, Option<Arc<Outcome>>) {
        let path = event.path();
        let is_needed =
            (inquiry.details || inquiry.checksum) && !event.change.intersects(DEPARTURES);
        let meta = is_needed
            .then(|| disk::stat(&path, inquiry.follows_links).ok())
            .flatten();
        let mut details = Details {
            is_offline: inquiry.is_offline,
            ..Details::default()
        };
        if inquiry.details {
            details.time = Some(now());
            details.attributes = meta.as_ref().map(Attributes::of);
            details.moved_from = inquiry
                .moved_from
                .as_deref()
                .map(|from| escape(from).into_owned());
        }
        if !(inquiry.checksum && meta.as_ref().is_some_and(checksum::is_eligible)) {
            return (details, None);
        }
        if self.checksums.is_none() {
            self.checksums = Checksums::new(self.waker.clone()).ok();
        }
        let request = Request {
            path,
            follows_links: inquiry.follows_links,
            may_reuse: event.change.intersects(READS),
        };
        let checksums = self
            .checksums
            .as_ref()
            .filter(|checksums| !checksums.is_stuck());
        (
            details,
            checksums.map(|checksums| checksums.request(request)),
        )
    }

    /// Starts on the checksums that are needed. It is called after a whole batch of events, so that
    /// the events for one file share one read.
    pub fn start_checksums(&self) {
        if let Some(checksums) = &self.checksums {
            checksums.start();
        }
    }

    /// Moves the complete events at the front to the backlog, or with `is_last_call` all events.
    /// Returns whether the backlog was too full for an event of the kernel.
    pub fn release(&mut self, outbox: &Mutex<Outbox>, is_last_call: bool) -> bool {
        let mut is_full = false;
        while let Some(next) = self.held.front() {
            // The lock is taken for each event, so that a long queue does not block the loop.
            let outbox = &mut *lock(outbox);
            if next
                .checksum
                .as_ref()
                .is_some_and(|outcome| outcome.get().is_none())
            {
                let Some(reason) = self.reason_not_to_wait(is_last_call) else {
                    break;
                };
                outbox.warn_once(format!(
                    "sends some events without sha256, because {reason}"
                ));
            }
            let mut held = self.held.pop_front().expect("there is a front");
            held.add_checksum(outbox);
            let event = EventRef {
                change: held.change,
                name: &held.name,
                watched_path: &held.watched_path,
                coalesces: held.coalesces,
                details: held.details.as_ref(),
            };
            is_full |= !outbox.backlog.push(event, held.origin) && held.origin == Origin::Kernel;
        }
        if self.held.is_empty() {
            // Free the memory that a burst of events took.
            self.held.shrink_to(64);
        }
        is_full
    }

    fn reason_not_to_wait(&self, is_last_call: bool) -> Option<String> {
        if is_last_call {
            Some("the minion is stopping".to_owned())
        } else if self.held.len() > MAX_HELD {
            Some(format!(
                "more than {MAX_HELD} wait for their files to be read"
            ))
        } else if self.checksums.as_ref().is_some_and(Checksums::is_stuck) {
            let seconds = READ_TIMEOUT.as_secs();
            Some(format!(
                "reading one file has taken more than {seconds} seconds"
            ))
        } else {
            None
        }
    }
}

impl HeldEvent {
    fn add_checksum(&mut self, outbox: &mut Outbox) {
        match (
            self.checksum.as_deref().and_then(Outcome::get),
            &mut self.details,
        ) {
            (Some(Ok(Some(found))), Some(details)) => {
                let details = Arc::make_mut(details);
                details.sha256 = Some(found.sha256.clone());
                // The file may have changed since the event, and the size must fit the checksum.
                details.attributes = details.attributes.map(|_| Attributes::of(&found.meta));
            }
            (Some(Err(error)), _) if !disk::is_not_found(error) => outbox.warn_once(format!(
                "sends some events without sha256, because it cannot read their files: {error}"
            )),
            _ => {}
        }
    }
}

/// The current time in seconds since the epoch.
pub fn now() -> f64 {
    let age = SystemTime::now().duration_since(UNIX_EPOCH);
    age.unwrap_or_default().as_secs_f64()
}
