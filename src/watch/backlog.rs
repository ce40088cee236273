//! Events on their way from the watching thread to Salt.
//!
//! At most `bound` events wait. A scan of one directory can find any number of changes, and to drop
//! some would mean listing it again and again. So the rest of its result keeps its place in the
//! queue as a packed list of names, and the engine scans no further until that has been taken.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use super::mask;
use super::packed::{EventRef, PackedEvents};
use super::text::{escape, leading_directories};

const WRITES: [EventMask; 2] = [EventMask::MODIFY, EventMask::CLOSE_WRITE];
/// How much of its directory's path is left in the tag of an event that is too large.
const MAX_CUT_TAG_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Event {
    change: EventMask,
    name: Box<OsStr>,
    place: Arc<Path>,
}

#[derive(Debug)]
enum Item {
    Event(Event),
    /// Changes that came when there was no room. Never empty.
    Deferred(Box<PackedEvents>),
}

/// How the engine learnt of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Kernel,
    /// By looking, so the kernel may be about to tell of the same write.
    Scan,
    /// By a scan after an overflow. Overlapping rules make theirs in turn, and find the same things.
    Repair,
}

/// An event in the words of Salt's beacon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub tag: String,
    pub path: String,
    pub change: String,
}

impl Report {
    fn of(event: EventRef) -> Self {
        Self {
            tag: escape(&**event.place).into_owned(),
            path: escape(&event.path()).into_owned(),
            change: mask::describe(event.change),
        }
    }

    fn cost(&self, budget: Budget) -> usize {
        budget.overhead + self.tag.len() + self.path.len() + self.change.len()
    }

    /// Makes it small enough for a tick, and says what that took.
    fn shrink(&mut self, budget: Budget) -> Option<Oversize> {
        if self.cost(budget) <= budget.max_event {
            return None;
        }
        let kept = leading_directories(&self.tag, MAX_CUT_TAG_BYTES.min(budget.max_event / 4));
        self.tag.truncate(kept.len());
        let is_lost = self.cost(budget) > budget.max_event;
        if is_lost {
            self.path.clone_from(&self.tag);
            self.change = mask::describe(EventMask::Q_OVERFLOW);
        }
        let below = self.tag.clone();
        Some(Oversize { below, is_lost })
    }
}

/// An event that was too large for a tick. It was sent with the tag of a directory above it.
#[derive(Debug)]
pub struct Oversize {
    /// That directory.
    pub below: String,
    /// Its path alone was too large, so an overflow of that directory went in its place.
    pub is_lost: bool,
}

/// How much a caller can take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// Stop once this much is taken.
    pub share: usize,
    /// Never take more than this.
    pub limit: usize,
    /// The highest that `limit` ever is. A larger event would wait for ever.
    pub max_event: usize,
    /// What each event costs besides the text of its report.
    pub overhead: usize,
}

#[derive(Debug, Default)]
pub struct Taken {
    pub reports: Vec<Report>,
    pub cost: usize,
    pub oversized: Vec<Oversize>,
}

#[derive(Debug, Default)]
pub struct Backlog {
    items: VecDeque<Item>,
    /// How many of `items` are events.
    waiting: usize,
    /// How many changes the other items hold.
    deferred: usize,
    /// The waiting events that a later, equal one is merged into.
    coalescing: HashSet<Event>,
    inferred: HashSet<Event>,
    /// How many changes at the front may be taken.
    due: usize,
    bound: usize,
}

impl Backlog {
    pub fn set_bound(&mut self, bound: usize) {
        self.bound = bound;
    }

    /// Returns false if there was no room, so that the change was deferred.
    pub fn push(&mut self, new: EventRef, origin: Origin) -> bool {
        let event = Event {
            change: new.change,
            name: new.name.into(),
            place: Arc::clone(new.place),
        };
        // The kernel merges an event into an equal one just before it, but only until it is read.
        let repeats = matches!(self.items.back(), Some(Item::Event(last)) if *last == event);
        let is_move = (event.change).intersects(EventMask::MOVED_FROM | EventMask::MOVED_TO);
        let coalesces = (new.coalesces || origin == Origin::Repair) && !is_move;
        if (!self.inferred.is_empty() && self.confirms_inference(&event))
            || repeats
            || (coalesces && self.coalescing.contains(&event))
        {
            return true;
        }
        // Scans leave half of the room to the kernel's events, or each would end in an overflow.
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

    fn confirms_inference(&mut self, event: &Event) -> bool {
        if event.change.intersects(mask::NAMING | EventMask::IGNORED) {
            // Later writes are to another file.
            for change in WRITES {
                self.inferred.remove(&Event {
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

    /// Whether more would wait than the bound allows, had nothing been deferred.
    pub fn is_over_bound(&self) -> bool {
        self.waiting + self.deferred > self.bound
    }

    pub fn is_half_empty(&self) -> bool {
        self.waiting + self.deferred <= self.bound / 2
    }

    /// Lets all that is in the queue now be taken.
    pub fn fall_due(&mut self) {
        self.due = self.waiting + self.deferred;
    }

    /// Removes the oldest due events that fit `budget`.
    pub fn take(&mut self, budget: Budget) -> Taken {
        let mut taken = Taken::default();
        while self.due > 0 && taken.cost < budget.share {
            let mut report = Report::of(self.front());
            let oversize = report.shrink(budget);
            if taken.cost + report.cost(budget) > budget.limit {
                break;
            }
            taken.cost += report.cost(budget);
            taken.reports.push(report);
            taken.oversized.extend(oversize);
            self.pop();
        }
        taken
    }

    fn front(&self) -> EventRef<'_> {
        match &self.items[0] {
            Item::Event(event) => EventRef {
                change: event.change,
                name: &event.name,
                place: &event.place,
                coalesces: false,
            },
            Item::Deferred(list) => list.iter().next().expect("it is never empty"),
        }
    }

    fn pop(&mut self) {
        match self.items.pop_front().expect("due events are waiting") {
            Item::Event(event) => {
                for waiting in [&mut self.coalescing, &mut self.inferred] {
                    if !waiting.is_empty() {
                        waiting.remove(&event);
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
            // Give back what a flood took.
            self.items.shrink_to(64);
            self.coalescing.shrink_to(64);
            self.inferred.shrink_to(64);
        }
    }
}

#[cfg(test)]
impl Budget {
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

    const ALL: Budget = Budget::ALL;

    fn filled(names: &str, coalesce: bool) -> Backlog {
        let mut backlog = Backlog::default();
        backlog.set_bound(100);
        add(&mut backlog, names, coalesce);
        backlog.fall_due();
        backlog
    }

    fn add(backlog: &mut Backlog, names: &str, coalesce: bool) {
        for name in names.chars() {
            let name = name.to_string();
            let event = EventRef {
                change: EventMask::MODIFY,
                name: OsStr::new(&name),
                place: &Path::new("/").into(),
                coalesces: coalesce,
            };
            backlog.push(event, Origin::Kernel);
        }
    }

    fn take(backlog: &mut Backlog, budget: Budget) -> String {
        let reports = backlog.take(budget).reports;
        reports.iter().map(|report| &report.path[1..]).collect()
    }

    #[test]
    fn equal_neighbours_merge_and_coalescing_merges_the_rest() {
        assert_eq!(take(&mut filled("aabab", false), ALL), "abab");
        assert_eq!(take(&mut filled("aabab", true), ALL), "ab");
    }

    #[test]
    fn nothing_merges_into_an_event_that_has_gone() {
        let mut backlog = filled("ab", true);
        take(&mut backlog, ALL);
        add(&mut backlog, "ba", true);
        backlog.fall_due();
        assert_eq!(take(&mut backlog, ALL), "ba");
    }

    #[test]
    fn what_finds_no_room_keeps_its_place() {
        let mut backlog = filled("ab", false);
        backlog.set_bound(2);
        add(&mut backlog, "cde", false);
        assert_eq!(take(&mut backlog, ALL), "ab");
        add(&mut backlog, "fgh", false);
        assert_eq!((backlog.waiting(), backlog.deferred()), (2, 4));
        backlog.fall_due();
        assert_eq!(take(&mut backlog, ALL), "cdefgh");
    }

    #[test]
    fn only_due_events_leave_and_never_past_the_limit() {
        let mut backlog = filled("abcd", false);
        add(&mut backlog, "e", false);
        let cost = "//aIN_MODIFY".len();
        assert_eq!(take(&mut backlog, Budget { share: 1, ..ALL }), "a");
        let limit = 2 * cost - 1;
        assert_eq!(take(&mut backlog, Budget { limit, ..ALL }), "b");
        assert_eq!(take(&mut backlog, ALL), "cd");
    }
}
