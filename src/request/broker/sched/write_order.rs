//! The ordering constraints between writes: which write must wait for an earlier one to end.

use std::collections::BTreeSet;

use super::round_robin::TaskId;
use crate::request::broker::classify::{Kind, Label, Sender, WriteStream};
use crate::request::broker::peer_id::PeerId;

/// The writes in one sequence run one at a time, in the order of their arrival.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sequence {
    /// The writes of one connection to one pool. A pool whose workers hang thus delays no other
    /// pool.
    Connection(PeerId, usize),
    /// The writes of one minion to one stream, on any connection.
    Minion(Sender, WriteStream),
}

impl Sequence {
    /// The sequences that a request from `client` belongs to. Only a write belongs to any.
    pub fn all_of(label: &Label, client: PeerId) -> Vec<Self> {
        let Kind::Write(stream) = label.kind else {
            return Vec::new();
        };
        let of_minion = stream.map(|stream| Self::Minion(label.sender.clone(), stream));
        let of_connection = Self::Connection(client, label.pool);
        of_minion.into_iter().chain([of_connection]).collect()
    }
}

/// The unfinished tasks of every sequence.
///
/// A task waits only for tasks with lower ids, so the waits cannot form a cycle.
#[derive(Debug, Default)]
pub struct WriteOrder(BTreeSet<(Sequence, TaskId)>);

impl WriteOrder {
    pub fn add(&mut self, sequences: &[Sequence], task: TaskId) {
        self.0
            .extend(sequences.iter().map(|sequence| (sequence.clone(), task)));
    }

    pub fn is_first(&self, sequences: &[Sequence], task: TaskId) -> bool {
        sequences
            .iter()
            .all(|sequence| self.first(sequence) == Some(task))
    }

    /// Removes a task that is first in its sequences, and returns the tasks that are first in them
    /// now.
    pub fn remove(&mut self, sequences: Vec<Sequence>, task: TaskId) -> BTreeSet<TaskId> {
        let successor = |sequence| {
            let entry = (sequence, task);
            self.0.remove(&entry);
            self.first(&entry.0)
        };
        sequences.into_iter().filter_map(successor).collect()
    }

    fn first(&self, sequence: &Sequence) -> Option<TaskId> {
        let (found, task) = self.0.range((sequence.clone(), TaskId::MIN)..).next()?;
        (found == sequence).then_some(*task)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
