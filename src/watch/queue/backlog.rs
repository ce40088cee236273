//! The bounded FIFO queue of events between the worker thread and Salt.
//!
//! At most `bound` events wait. A scan of one directory can find any number of changes, and
//! dropping some would mean listing that directory again and again. So the changes that do not fit
//! are *deferred*: they keep their position in the queue as a packed list of names, and the engine
//! pauses its repair until Salt has taken them.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use super::packed::{EventRef, PackedEvents};
use super::report::OversizedEvent;
pub use super::report::{ByteBudget, Report};
use super::stored;
use crate::journal::Mirror;
use crate::watch::details::Details;
use crate::watch::mask;

const WRITES: [EventMask; 2] = [EventMask::MODIFY, EventMask::CLOSE_WRITE];

/// What makes two events equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct QueuedEvent {
    change: EventMask,
    name: Box<OsStr>,
    watched_path: Arc<Path>,
}

#[derive(Debug)]
enum Item {
    Event {
        event: QueuedEvent,
        details: Option<Arc<Details>>,
        /// The number of the event's copy in the journal.
        copy: Option<u64>,
    },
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

#[derive(Debug, Default)]
pub struct TakenEvents {
    pub reports: Vec<Report>,
    pub cost: usize,
    pub oversized: Vec<OversizedEvent>,
}

#[derive(Debug, Default)]
pub struct Backlog {
    items: VecDeque<Item>,
    /// The position of the first item. An item keeps its position while earlier ones leave.
    first_position: usize,
    /// The number of `Item::Event`s in `items`.
    waiting: usize,
    /// The number of changes in the `Item::Deferred` lists.
    deferred: usize,
    /// The waiting events into which a later, equal event is merged (the `coalesce` option), with
    /// their positions.
    coalescing: HashMap<QueuedEvent, usize>,
    /// The waiting write events that a scan inferred. The kernel's own event for the same write is
    /// a duplicate.
    inferred: HashMap<QueuedEvent, usize>,
    /// How many changes at the front of the queue Salt may take. The rest wait for the beacon's
    /// interval.
    due: usize,
    bound: usize,
    mirror: Option<Mirror>,
    /// Holds an event on its way to `mirror`.
    buffer: Vec<u8>,
}

impl Backlog {
    pub fn set_bound(&mut self, bound: usize) {
        self.bound = bound;
    }

    /// Copies each event that is queued from now on to the journal.
    pub fn set_mirror(&mut self, mirror: Mirror) {
        self.mirror = Some(mirror);
    }

    /// Queues `new`, or merges it into an equal event. Returns false if the queue was full and
    /// `new` was deferred.
    pub fn push(&mut self, new: EventRef, origin: Origin) -> bool {
        let event = QueuedEvent {
            change: new.change,
            name: new.name.into(),
            watched_path: Arc::clone(new.watched_path),
        };
        let is_move = event
            .change
            .intersects(EventMask::MOVED_FROM | EventMask::MOVED_TO);
        let coalesces = (new.coalesces || origin == Origin::Repair) && !is_move;
        if let Some(position) = self.find_equal(&event, coalesces)
            && self.merge(position, new)
        {
            return true;
        }
        let copy = self
            .mirror
            .as_ref()
            .map(|mirror| mirror.push(stored::encode(new, &mut self.buffer)));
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
        let position = self.first_position + self.items.len();
        if coalesces {
            self.coalescing.insert(event.clone(), position);
        }
        if origin != Origin::Kernel && WRITES.contains(&event.change) {
            self.inferred.insert(event.clone(), position);
        }
        self.items.push_back(Item::Event {
            event,
            details: new.details.cloned(),
            copy,
        });
        self.waiting += 1;
        true
    }

    /// The position of the waiting event that `event` may be merged into.
    fn find_equal(&mut self, event: &QueuedEvent, coalesces: bool) -> Option<usize> {
        if !self.inferred.is_empty()
            && let Some(position) = self.take_inferred(event)
        {
            return Some(position);
        }
        // inotify merges an event into an equal one just before it, but only while that one is
        // unread. We read promptly, so the same merge is repeated here.
        if matches!(self.items.back(), Some(Item::Event { event: last, .. }) if last == event) {
            return Some(self.first_position + self.items.len() - 1);
        }
        coalesces.then(|| self.coalescing.get(event).copied())?
    }

    /// Gives the event at `position` the details of `new`, which are more recent. Returns false if
    /// the details show that the two are different changes.
    fn merge(&mut self, position: usize, new: EventRef) -> bool {
        let Item::Event { details, copy, .. } = &mut self.items[position - self.first_position]
        else {
            return false;
        };
        let both = [details.as_ref(), new.details];
        let [was_offline, is_offline] = both.map(|one| one.is_some_and(|one| one.is_offline));
        let is_rename = both.iter().flatten().any(|one| one.moved_from.is_some());
        if is_rename || was_offline != is_offline {
            return false;
        }
        if new.details.is_some() {
            *details = new.details.cloned();
            if let (Some(mirror), Some(copy)) = (&self.mirror, *copy) {
                mirror.replace(copy, stored::encode(new, &mut self.buffer));
            }
        }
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

    /// The position at which a scan has already queued this write. Each inferred write absorbs one
    /// duplicate.
    fn take_inferred(&mut self, event: &QueuedEvent) -> Option<usize> {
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
            Item::Event { event, details, .. } => EventRef {
                change: event.change,
                name: &event.name,
                watched_path: &event.watched_path,
                coalesces: false,
                details: details.as_ref(),
            },
            Item::Deferred(list) => list.iter().next().expect("a deferred list is never empty"),
        }
    }

    fn pop(&mut self) {
        match self.items.pop_front().expect("due events are waiting") {
            Item::Event { event, .. } => {
                for set in [&mut self.coalescing, &mut self.inferred] {
                    if !set.is_empty() {
                        set.remove(&event);
                    }
                }
                self.waiting -= 1;
                self.first_position += 1;
            }
            Item::Deferred(mut list) => {
                list.pop();
                if list.is_empty() {
                    self.first_position += 1;
                } else {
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
mod tests {
    use super::*;
    use crate::journal::Journal;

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
                details: None,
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
    fn a_merged_event_and_its_copy_have_the_latest_details() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::open(folder.path().into()).unwrap();
        let mut backlog = filled("z", true);
        take(&mut backlog, ALL);
        backlog.set_mirror(journal.mirror("files", 1000));
        let changes = [
            ("a", 1.0, false),
            ("b", 2.0, false),
            ("a", 3.0, false),
            ("a", 4.0, true),
        ];
        for (name, time, is_offline) in changes {
            let details = Details {
                time: Some(time),
                is_offline,
                ..Details::default()
            };
            let event = EventRef {
                change: EventMask::MODIFY,
                name: OsStr::new(name),
                watched_path: &Path::new("/").into(),
                coalesces: true,
                details: Some(&Arc::new(details)),
            };
            backlog.push(event, Origin::Kernel);
        }
        backlog.mark_due();
        let reports = backlog.take(ALL).reports;
        let time = |report: &Report| report.details.as_ref().unwrap().time;
        assert!(reports.iter().map(time).eq([3.0, 2.0, 4.0].map(Some)));

        journal.close();
        let journal = Journal::open(folder.path().into()).unwrap();
        let (copies, _) = journal
            .contents()
            .take("files", 1000, 1000, |copy| (copy.to_vec(), 0));
        assert!(
            copies
                .iter()
                .map(|copy| Report::from_stored(copy, ALL).0)
                .eq(reports)
        );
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
