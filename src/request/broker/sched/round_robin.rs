//! A round-robin queue: no sender gets a second turn while another waits for its first.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Instant;

use crate::request::broker::classify::Sender;

/// Tasks are numbered in the order of their arrival.
pub type TaskId = u64;

/// A task's position in a queue. Entries sort from oldest to newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueEntry {
    pub requested_at: Instant,
    pub task: TaskId,
}

#[derive(Debug, Default)]
pub struct RoundRobinQueue {
    /// Each sender's waiting tasks.
    by_sender: BTreeMap<Sender, BTreeSet<QueueEntry>>,
    /// The oldest and the newest entry of each sender that has not had its turn in this round.
    this_round: BTreeMap<QueueEntry, Sender>,
    /// The oldest and the newest entry of each sender in `served`.
    next_round: BTreeMap<QueueEntry, Sender>,
    /// The senders whose next turn is in the next round.
    served: BTreeSet<Sender>,
}

impl RoundRobinQueue {
    pub fn is_empty(&self) -> bool {
        self.by_sender.is_empty()
    }

    pub fn tasks_of(&self, sender: &Sender) -> Vec<TaskId> {
        let entries = self.by_sender.get(sender).into_iter().flatten();
        entries.map(|entry| entry.task).collect()
    }

    pub fn push(&mut self, sender: &Sender, entry: QueueEntry) {
        self.update_sender(sender, false, |entries| entries.insert(entry));
    }

    /// Like `push`, but if any sender is waiting for the next round, a connection that is new to
    /// the queue waits for that round too.
    ///
    /// The queue forgets which connections it has served, so a stream of them could otherwise keep
    /// the current round from ever ending.
    pub fn push_behind(&mut self, sender: &Sender, entry: QueueEntry) {
        if matches!(sender, Sender::Connection(_))
            && !self.next_round.is_empty()
            && !self.by_sender.contains_key(sender)
        {
            self.served.insert(sender.clone());
        }
        self.push(sender, entry);
    }

    pub fn remove(&mut self, sender: &Sender, entry: QueueEntry) {
        self.update_sender(sender, false, |entries| entries.remove(&entry));
    }

    /// Takes this round's oldest task, or its newest if `is_stale` holds for the oldest one's time.
    pub fn pop(&mut self, is_stale: impl FnOnce(Instant) -> bool) -> Option<TaskId> {
        if self.this_round.is_empty() {
            self.this_round = mem::take(&mut self.next_round);
            self.served.clear();
        }
        let mut next = self.this_round.first_key_value()?;
        if is_stale(next.0.requested_at) {
            next = self.this_round.last_key_value()?;
        }
        let (entry, sender) = (*next.0, next.1.clone());
        self.update_sender(&sender, true, |entries| entries.remove(&entry));
        Some(entry.task)
    }

    /// Applies `change` to a sender's entries, and updates the rounds. `is_turn` uses up the
    /// sender's turn in this round.
    fn update_sender(
        &mut self,
        sender: &Sender,
        is_turn: bool,
        change: impl FnOnce(&mut BTreeSet<QueueEntry>) -> bool,
    ) {
        let mut entries = self.by_sender.remove(sender).unwrap_or_default();
        for entry in oldest_and_newest(&entries) {
            self.round_of(sender).remove(&entry);
        }
        change(&mut entries);
        if is_turn {
            self.served.insert(sender.clone());
        }
        for entry in oldest_and_newest(&entries) {
            self.round_of(sender).insert(entry, sender.clone());
        }

        if !entries.is_empty() {
            self.by_sender.insert(sender.clone(), entries);
        } else if self.is_empty() {
            self.served.clear();
        } else if matches!(sender, Sender::Connection(_)) {
            // The number of connections has no bound, so `served` must not remember them.
            self.served.remove(sender);
        }
    }

    fn round_of(&mut self, sender: &Sender) -> &mut BTreeMap<QueueEntry, Sender> {
        if self.served.contains(sender) {
            &mut self.next_round
        } else {
            &mut self.this_round
        }
    }
}

fn oldest_and_newest(entries: &BTreeSet<QueueEntry>) -> impl Iterator<Item = QueueEntry> {
    entries.first().into_iter().chain(entries.last()).copied()
}
