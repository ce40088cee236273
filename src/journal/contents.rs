//! The journal's queues and states in memory, and which of their changes are not saved. No I/O.
//!
//! An event is *pushed* to a queue, *taken* for a batch, and removed when a master has *confirmed*
//! it. All three happen in the same order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::record::{self, Payload, Record};

/// How a process left the journal's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The file has every event.
    Clean,
    /// The process was killed, or could not save some events.
    Interrupted,
    /// Any record may be missing.
    Damaged,
}

#[derive(Debug)]
struct Entry {
    /// Numbers rise with each event, over all queues.
    number: u64,
    /// `None` for a copy that the queue had no room for.
    payload: Option<Payload>,
    /// The original waits elsewhere: see [`super::Mirror`].
    is_copy: bool,
}

impl Entry {
    fn size(&self) -> usize {
        self.payload.as_ref().map_or(0, |payload| payload.len())
    }

    fn record(&self, queue: &Arc<str>) -> Option<Record> {
        let payload = self.payload.clone()?;
        Some(Record::Event(Arc::clone(queue), self.number, payload))
    }
}

#[derive(Debug, Default)]
struct Queue {
    entries: VecDeque<Entry>,
    /// How many entries at the front have been taken.
    taken: usize,
    /// How many of the others are not copies.
    waiting: usize,
    /// The size of all payloads.
    bytes: usize,
}

impl Queue {
    fn push(&mut self, entry: Entry) {
        self.bytes += entry.size();
        self.waiting += usize::from(!entry.is_copy);
        self.entries.push_back(entry);
    }

    /// The index of the first entry whose number is at least `number`.
    fn index_of(&self, number: u64) -> usize {
        self.entries.partition_point(|entry| entry.number < number)
    }
}

#[derive(Debug, Default)]
struct Unsaved {
    /// Events from this number on are new.
    first_event: u64,
    replaced: BTreeSet<(Arc<str>, u64)>,
    confirmed: BTreeMap<Arc<str>, u64>,
    states: BTreeSet<Arc<str>>,
    /// There is a change that no record can express.
    needs_rewrite: bool,
}

#[derive(Debug, Default)]
pub struct Contents {
    queues: BTreeMap<Arc<str>, Queue>,
    states: BTreeMap<Arc<str>, Payload>,
    next_number: u64,
    unsaved: Unsaved,
    warnings: BTreeSet<String>,
}

impl Contents {
    /// Rebuilds the contents from the bytes of a file.
    pub(super) fn replay(bytes: &[u8]) -> (Self, Ending) {
        let mut contents = Self::default();
        let mut queues: BTreeMap<Arc<str>, BTreeMap<u64, Payload>> = BTreeMap::new();
        // A file is empty if its disk was full from the start.
        let (mut is_damaged, mut is_closed) = (bytes.is_empty(), false);
        for record in record::read(bytes) {
            is_closed = record == Some(Record::Closed);
            match record {
                Some(Record::Event(queue, number, payload)) => {
                    queues.entry(queue).or_default().insert(number, payload);
                }
                Some(Record::Confirmed(queue, number)) => {
                    let events = queues.entry(queue).or_default();
                    *events = events.split_off(&number.saturating_add(1));
                }
                Some(Record::State(key, payload)) => contents.set_state(&key, &payload),
                Some(Record::Opened | Record::Closed) => {}
                None => is_damaged = true,
            }
        }
        for (queue, events) in queues {
            for payload in events.into_values() {
                contents.append(&queue, Some(payload), false);
            }
        }
        // The events have new numbers, and the file must no longer end in `Closed`.
        contents.unsaved.needs_rewrite = true;
        let ending = match (is_damaged, is_closed) {
            (true, _) => Ending::Damaged,
            (false, true) => Ending::Clean,
            (false, false) => Ending::Interrupted,
        };
        (contents, ending)
    }

    fn append(&mut self, name: &Arc<str>, payload: Option<Payload>, is_copy: bool) -> &mut Queue {
        let queue = self.queues.entry(Arc::clone(name)).or_default();
        queue.push(Entry {
            number: self.next_number,
            payload,
            is_copy,
        });
        self.next_number += 1;
        queue
    }

    /// Adds an event, and drops the oldest waiting ones beyond the bounds. Returns how many.
    pub fn push(
        &mut self,
        name: &str,
        payload: &[u8],
        max_events: usize,
        max_bytes: usize,
    ) -> usize {
        let queue = self.append(&name.into(), Some(payload.into()), false);
        let mut dropped = 0;
        while (queue.waiting > max_events || queue.bytes > max_bytes)
            && let Some(oldest) = queue
                .entries
                .get(queue.taken)
                .filter(|entry| !entry.is_copy)
        {
            queue.bytes -= oldest.size();
            queue.waiting -= 1;
            queue.entries.remove(queue.taken);
            dropped += 1;
        }
        dropped
    }

    pub(super) fn push_copy(&mut self, name: &Arc<str>, payload: &[u8], max_bytes: usize) -> u64 {
        let queue = self.queues.get(name);
        let has_room = queue.map_or(0, |queue| queue.bytes) < max_bytes;
        let last = queue.and_then(|queue| queue.entries.back());
        if !has_room && last.is_none_or(|last| last.payload.is_some()) {
            self.warn(format!(
                "has no room for more events of {name:?}. They are still sent, but a restart would \
                 lose them: raise the setting hotpath_inotify_backlog"
            ));
        }
        self.append(name, has_room.then(|| payload.into()), true);
        self.next_number - 1
    }

    pub(super) fn replace_copy(&mut self, name: &Arc<str>, number: u64, new: &[u8]) {
        let Some(queue) = self.queues.get_mut(name) else {
            return;
        };
        let index = queue.index_of(number);
        let entry = queue
            .entries
            .get_mut(index)
            .filter(|entry| entry.number == number);
        if let Some(payload) = entry.and_then(|entry| entry.payload.as_mut()) {
            queue.bytes = queue.bytes - payload.len() + new.len();
            *payload = new.into();
            if number < self.unsaved.first_event {
                self.unsaved.replaced.insert((Arc::clone(name), number));
            }
        }
    }

    /// How many events [`Self::take`] could give from the queue `name`.
    pub fn waiting(&self, name: &str) -> usize {
        self.queues.get(name).map_or(0, |queue| queue.waiting)
    }

    /// The size of the events in the queue `name`, taken or not.
    pub fn queue_size(&self, name: &str) -> usize {
        self.queues.get(name).map_or(0, |queue| queue.bytes)
    }

    /// The names of the queues in which events wait.
    pub fn backlogged(&self) -> impl Iterator<Item = &str> {
        let queues = self.queues.iter().filter(|(_, queue)| queue.waiting > 0);
        queues.map(|(name, _)| &**name)
    }

    /// Takes the oldest waiting events until they cost `share` bytes, but never more than `limit`.
    /// `decode` gives each event and its cost. Returns the events and their total cost.
    pub fn take<T>(
        &mut self,
        name: &str,
        share: usize,
        limit: usize,
        decode: impl Fn(&[u8]) -> (T, usize),
    ) -> (Vec<T>, usize) {
        let (mut events, mut total) = (Vec::new(), 0);
        if let Some(queue) = self.queues.get_mut(name) {
            let waiting = queue.entries.range(queue.taken..);
            let payloads =
                waiting.map_while(|entry| entry.payload.as_ref().filter(|_| !entry.is_copy));
            for (event, cost) in payloads.map(|payload| decode(payload)) {
                if total >= share || total + cost > limit {
                    break;
                }
                total += cost;
                events.push(event);
            }
            queue.taken += events.len();
            queue.waiting -= events.len();
        }
        (events, total)
    }

    /// Notes that the originals of the next `count` copies have been taken.
    pub fn mark_taken(&mut self, name: &str, count: usize) {
        if let Some(queue) = self.queues.get_mut(name) {
            let next = queue.entries.range(queue.taken..).take(count);
            queue.taken += next.take_while(|entry| entry.is_copy).count();
        }
    }

    /// Removes the oldest `count` taken events. Returns whether any of them had been saved.
    pub(super) fn confirm(&mut self, name: &str, count: usize) -> bool {
        let Some(queue) = self.queues.get_mut(name) else {
            return false;
        };
        let (count, mut last_saved) = (count.min(queue.taken), None);
        queue.taken -= count;
        for entry in queue.entries.drain(..count) {
            queue.bytes -= entry.size();
            if entry.number < self.unsaved.first_event {
                last_saved = Some(entry.number);
            }
        }
        if queue.entries.is_empty() {
            self.queues.remove(name);
        }
        let confirmation = last_saved.map(|number| (name.into(), number));
        self.unsaved.confirmed.extend(confirmation);
        last_saved.is_some()
    }

    /// Drops the events of the queue `name` that have not been taken.
    pub fn discard(&mut self, name: &str) {
        if let Some(queue) = self.queues.get_mut(name) {
            queue.waiting = 0;
            for entry in queue.entries.drain(queue.taken..) {
                queue.bytes -= entry.size();
                self.unsaved.needs_rewrite |= entry.number < self.unsaved.first_event;
            }
            queue.entries.shrink_to_fit();
        }
    }

    pub fn states(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.states.iter().map(|(key, value)| (&**key, &**value))
    }

    /// Sets a state, or deletes it if `value` is empty.
    pub fn set_state(&mut self, key: &str, value: &[u8]) {
        if self.states.get(key).map_or(&[][..], |old| old) == value {
            return;
        }
        if value.is_empty() {
            self.states.remove(key);
        } else {
            self.states.insert(key.into(), value.into());
        }
        self.unsaved.states.insert(key.into());
    }

    /// Queues a warning, which completes the sentence "The beacons' journal ...".
    pub(super) fn warn(&mut self, warning: String) {
        self.warnings.insert(warning);
    }

    pub fn take_warnings(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.warnings)
    }

    pub(super) fn needs_rewrite(&self) -> bool {
        self.unsaved.needs_rewrite
    }

    /// Whether every unconfirmed event has its payload here.
    pub(super) fn is_complete(&self) -> bool {
        let mut entries = self.queues.values().flat_map(|queue| &queue.entries);
        entries.all(|entry| entry.payload.is_some())
    }

    /// About how large the records of [`Self::snapshot`] are.
    pub(super) fn size(&self) -> usize {
        let framing = |name: &str| name.len() + record::OVERHEAD;
        let events = (self.queues.iter())
            .map(|(name, queue)| queue.bytes + queue.entries.len() * framing(name));
        let states = self.states().map(|(key, value)| value.len() + framing(key));
        events.chain(states).sum()
    }

    /// The records of the unsaved changes, which count as saved from now on.
    ///
    /// States come last. If the end is lost, a read position is then behind its events, which
    /// repeats them, and not ahead of them, which would lose them.
    pub(super) fn changes(&mut self) -> Vec<Record> {
        let (unsaved, mut records) = (self.take_unsaved(), Vec::new());
        for (name, number) in unsaved.confirmed {
            records.push(Record::Confirmed(name, number));
        }
        for (name, number) in unsaved.replaced {
            let queue = self.queues.get(&name);
            let entry = queue.and_then(|queue| queue.entries.get(queue.index_of(number)));
            records.extend(entry.and_then(|entry| entry.record(&name)));
        }
        records.extend(self.events_from(unsaved.first_event));
        for key in unsaved.states {
            let value = self.states.get(&key).cloned();
            records.push(Record::State(key, value.unwrap_or_default()));
        }
        records
    }

    /// The records of everything, which counts as saved from now on. States come first, so that a
    /// full disk cuts off the newest events.
    pub(super) fn snapshot(&mut self) -> Vec<Record> {
        self.take_unsaved();
        let states = (self.states.iter())
            .map(|(key, value)| Record::State(Arc::clone(key), Arc::clone(value)));
        states.chain(self.events_from(0)).collect()
    }

    fn take_unsaved(&mut self) -> Unsaved {
        let nothing = Unsaved {
            first_event: self.next_number,
            ..Unsaved::default()
        };
        std::mem::replace(&mut self.unsaved, nothing)
    }

    fn events_from(&self, number: u64) -> impl Iterator<Item = Record> {
        self.queues.iter().flat_map(move |(name, queue)| {
            let entries = queue.entries.range(queue.index_of(number)..);
            entries.filter_map(|entry| entry.record(name))
        })
    }
}
