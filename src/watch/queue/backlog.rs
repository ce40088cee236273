//! The bounded FIFO queue of events between the worker thread and Salt.
//!
//! At most `bound` events wait. A scan of one directory can find any number of changes, and
//! dropping some would mean listing that directory again and again. So the changes that do not fit
//! are *deferred*: they keep their position in the queue as a packed list of names, and the engine
//! pauses its repair until Salt has taken them.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use super::packed::{EventRef, PackedEvents};
use crate::watch::mask;
use crate::watch::text::{escape, leading_directories};

const WRITES: [EventMask; 2] = [EventMask::MODIFY, EventMask::CLOSE_WRITE];
/// How much of the directory's path stays in the tag of an oversized event.
const MAX_TRUNCATED_TAG_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct QueuedEvent {
    change: EventMask,
    name: Box<OsStr>,
    watched_path: Arc<Path>,
}

#[derive(Debug)]
enum Item {
    Event(QueuedEvent),
    /// Changes that arrived while the queue was full. Never empty.
    Deferred(Box<PackedEvents>),
}

/// How the engine learnt of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Kernel,
    /// A scan found the change, so the kernel may be about to report the same write.
    Scan,
    /// A scan after an overflow found the change. Overlapping rules are scanned one after another,
    /// and find the same changes.
    Repair,
}

/// An event with the fields that Salt's inotify beacon sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub tag: String,
    pub path: String,
    pub change: String,
}

impl Report {
    fn of(event: EventRef) -> Self {
        Self {
            tag: escape(&**event.watched_path).into_owned(),
            path: escape(&event.path()).into_owned(),
            change: mask::describe(event.change),
        }
    }

    fn cost(&self, budget: ByteBudget) -> usize {
        budget.overhead + self.tag.len() + self.path.len() + self.change.len()
    }

    /// Shrinks an event that is too large for any tick. Returns `None` if the event already fits.
    fn shrink(&mut self, budget: ByteBudget) -> Option<OversizedEvent> {
        if self.cost(budget) <= budget.max_event {
            return None;
        }
        let kept =
            leading_directories(&self.tag, MAX_TRUNCATED_TAG_BYTES.min(budget.max_event / 4));
        self.tag.truncate(kept.len());
        let is_lost = self.cost(budget) > budget.max_event;
        if is_lost {
            self.path.clone_from(&self.tag);
            self.change = mask::describe(EventMask::Q_OVERFLOW);
        }
        let directory = self.tag.clone();
        Some(OversizedEvent { directory, is_lost })
    }
}

/// An event that was too large for a tick, and was sent with the tag of an ancestor directory.
#[derive(Debug)]
pub struct OversizedEvent {
    /// The directory that the shortened tag names.
    pub directory: String,
    /// The path alone was too large, so `IN_Q_OVERFLOW` for `directory` was sent instead.
    pub is_lost: bool,
}

/// How many bytes of events the caller can take.
#[derive(Clone, Copy, Debug)]
pub struct ByteBudget {
    /// The soft limit: stop once this much has been taken.
    pub share: usize,
    /// The hard limit: never take more than this.
    pub limit: usize,
    /// The highest `limit` of any call. A larger event would block the queue for ever.
    pub max_event: usize,
    /// What each event costs besides the text of its report.
    pub overhead: usize,
}

#[derive(Debug, Default)]
pub struct TakenEvents {
    pub reports: Vec<Report>,
    pub cost: usize,
    pub oversized: Vec<OversizedEvent>,
}

#[derive(Debug, Default)]
pub struct Backlog {
    items: VecDeque<Item>,
    /// The number of `Item::Event`s in `items`.
    waiting: usize,
    /// The number of changes in the `Item::Deferred` lists.
    deferred: usize,
    /// The waiting events into which a later, equal event is merged (the `coalesce` option).
    coalescing: HashSet<QueuedEvent>,
    /// The waiting write events that a scan inferred. The kernel's own event for the same write is
    /// a duplicate.
    inferred: HashSet<QueuedEvent>,
    /// How many changes at the front of the queue Salt may take. The rest wait for the beacon's
    /// interval.
    due: usize,
    bound: usize,
}

impl Backlog {
    pub fn set_bound(&mut self, bound: usize) {
        self.bound = bound;
    }

    /// Queues `new`, or merges it into an equal event. Returns false if the queue was full and
    /// `new` was deferred.
    pub fn push(&mut self, new: EventRef, origin: Origin) -> bool {
        let event = QueuedEvent {
            change: new.change,
            name: new.name.into(),
            watched_path: Arc::clone(new.watched_path),
        };
        // inotify merges an event into an equal one just before it, but only while that one is
        // unread. We read promptly, so the same merge is repeated here.
        let repeats = matches!(self.items.back(), Some(Item::Event(last)) if *last == event);
        let is_move = event
            .change
            .intersects(EventMask::MOVED_FROM | EventMask::MOVED_TO);
        let coalesces = (new.coalesces || origin == Origin::Repair) && !is_move;
        if (!self.inferred.is_empty() && self.is_duplicate_of_inferred(&event))
            || repeats
            || (coalesces && self.coalescing.contains(&event))
        {
            return true;
        }
        // Scans leave half of the queue to kernel events. Otherwise every large scan would end in
        // an overflow.
        let room = match origin {
            Origin::Kernel => self.bound,
            Origin::Scan | Origin::Repair => self.bound / 2,
        };
        if self.waiting >= room {
            self.defer(new);
            return false;
        }
        if coalesces {
            self.coalescing.insert(event.clone());
        }
        if origin != Origin::Kernel && WRITES.contains(&event.change) {
            self.inferred.insert(event.clone());
        }
        self.items.push_back(Item::Event(event));
        self.waiting += 1;
        true
    }

    fn defer(&mut self, event: EventRef) {
        if !matches!(self.items.back(), Some(Item::Deferred(_))) {
            self.items.push_back(Item::Deferred(Box::default()));
        }
        if let Some(Item::Deferred(list)) = self.items.back_mut() {
            list.push(event);
            self.deferred += 1;
        }
    }

    /// Whether a scan has already queued this write. Each inferred write absorbs one duplicate.
    fn is_duplicate_of_inferred(&mut self, event: &QueuedEvent) -> bool {
        if event
            .change
            .intersects(mask::NAME_CHANGES | EventMask::IGNORED)
        {
            // The name now refers to another file, so later writes are not duplicates.
            for change in WRITES {
                self.inferred.remove(&QueuedEvent {
                    change,
                    ..event.clone()
                });
            }
        }
        self.inferred.remove(event)
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn deferred(&self) -> usize {
        self.deferred
    }

    /// Whether the waiting and deferred changes together exceed the bound.
    pub fn is_over_bound(&self) -> bool {
        self.waiting + self.deferred > self.bound
    }

    pub fn is_half_empty(&self) -> bool {
        self.waiting + self.deferred <= self.bound / 2
    }

    /// Makes everything that is in the queue now available to [`Self::take`].
    pub fn mark_due(&mut self) {
        self.due = self.waiting + self.deferred;
    }

    /// Removes the oldest due events that fit `budget`.
    pub fn take(&mut self, budget: ByteBudget) -> TakenEvents {
        let mut taken = TakenEvents::default();
        while self.due > 0 && taken.cost < budget.share {
            let mut report = Report::of(self.front());
            let oversized = report.shrink(budget);
            if taken.cost + report.cost(budget) > budget.limit {
                break;
            }
            taken.cost += report.cost(budget);
            taken.reports.push(report);
            taken.oversized.extend(oversized);
            self.pop();
        }
        taken
    }

    fn front(&self) -> EventRef<'_> {
        match &self.items[0] {
            Item::Event(event) => EventRef {
                change: event.change,
                name: &event.name,
                watched_path: &event.watched_path,
                coalesces: false,
            },
            Item::Deferred(list) => list.iter().next().expect("a deferred list is never empty"),
        }
    }

    fn pop(&mut self) {
        match self.items.pop_front().expect("due events are waiting") {
            Item::Event(event) => {
                for set in [&mut self.coalescing, &mut self.inferred] {
                    if !set.is_empty() {
                        set.remove(&event);
                    }
                }
                self.waiting -= 1;
            }
            Item::Deferred(mut list) => {
                list.pop();
                if !list.is_empty() {
                    self.items.push_front(Item::Deferred(list));
                }
                self.deferred -= 1;
            }
        }
        self.due -= 1;
        if self.items.is_empty() {
            // Free the memory that a burst of events took.
            self.items.shrink_to(64);
            self.coalescing.shrink_to(64);
            self.inferred.shrink_to(64);
        }
    }
}

#[cfg(test)]
impl ByteBudget {
    pub const ALL: Self = Self {
        share: usize::MAX,
        limit: usize::MAX,
        max_event: usize::MAX,
        overhead: 0,
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: ByteBudget = ByteBudget::ALL;

    fn filled(names: &str, coalesce: bool) -> Backlog {
        let mut backlog = Backlog::default();
        backlog.set_bound(100);
        add(&mut backlog, names, coalesce);
        backlog.mark_due();
        backlog
    }

    fn add(backlog: &mut Backlog, names: &str, coalesce: bool) {
        for name in names.chars() {
            let name = name.to_string();
            let event = EventRef {
                change: EventMask::MODIFY,
                name: OsStr::new(&name),
                watched_path: &Path::new("/").into(),
                coalesces: coalesce,
            };
            backlog.push(event, Origin::Kernel);
        }
    }

    fn take(backlog: &mut Backlog, budget: ByteBudget) -> String {
        let reports = backlog.take(budget).reports;
        reports.iter().map(|report| &report.path[1..]).collect()
    }

    #[test]
    fn equal_neighbours_merge_and_coalescing_merges_the_rest() {
        assert_eq!(take(&mut filled("aabab", false), ALL), "abab");
        assert_eq!(take(&mut filled("aabab", true), ALL), "ab");
    }

    #[test]
    fn nothing_merges_into_an_event_that_was_taken() {
        let mut backlog = filled("ab", true);
        take(&mut backlog, ALL);
        add(&mut backlog, "ba", true);
        backlog.mark_due();
        assert_eq!(take(&mut backlog, ALL), "ba");
    }

    #[test]
    fn deferred_changes_keep_their_order() {
        let mut backlog = filled("ab", false);
        backlog.set_bound(2);
        add(&mut backlog, "cde", false);
        assert_eq!(take(&mut backlog, ALL), "ab");
        add(&mut backlog, "fgh", false);
        assert_eq!((backlog.waiting(), backlog.deferred()), (2, 4));
        backlog.mark_due();
        assert_eq!(take(&mut backlog, ALL), "cdefgh");
    }

    #[test]
    fn only_due_events_leave_and_never_past_the_limit() {
        let mut backlog = filled("abcd", false);
        add(&mut backlog, "e", false);
        let cost = "//aIN_MODIFY".len();
        assert_eq!(take(&mut backlog, ByteBudget { share: 1, ..ALL }), "a");
        let limit = 2 * cost - 1;
        assert_eq!(take(&mut backlog, ByteBudget { limit, ..ALL }), "b");
        assert_eq!(take(&mut backlog, ALL), "cd");
    }
}
