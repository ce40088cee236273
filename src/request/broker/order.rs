//! Which requests must wait for an earlier one to end.

use std::collections::BTreeSet;

use super::PeerId;
use super::label::{Kind, Label, Sender, Stream};
use super::rota::JobId;

/// The writes in one sequence run one at a time, in the order of their arrival.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sequence {
    /// Each pool has its own, so that a pool whose workers hang does not hold up another.
    Connection(PeerId, usize),
    Minion(Sender, Stream),
}

impl Sequence {
    /// The sequences of a request that came from `client`.
    pub fn all_of(label: &Label, client: PeerId) -> Vec<Self> {
        let Kind::Write(stream) = label.kind else {
            return Vec::new();
        };
        let of_minion = stream.map(|stream| Self::Minion(label.sender.clone(), stream));
        let of_connection = Self::Connection(client, label.pool);
        of_minion.into_iter().chain([of_connection]).collect()
    }
}

/// Jobs are numbered as they arrive, and wait only for lower numbers. So waits form no cycle.
#[derive(Debug, Default)]
pub struct Order(BTreeSet<(Sequence, JobId)>);

impl Order {
    pub fn add(&mut self, sequences: &[Sequence], job: JobId) {
        (self.0).extend(sequences.iter().map(|sequence| (sequence.clone(), job)));
    }

    pub fn is_first(&self, sequences: &[Sequence], job: JobId) -> bool {
        (sequences.iter()).all(|sequence| self.first(sequence) == Some(job))
    }

    /// Removes a job that is first in its sequences, and returns those that take its place.
    pub fn remove(&mut self, sequences: Vec<Sequence>, job: JobId) -> BTreeSet<JobId> {
        let successor = |sequence| {
            let entry = (sequence, job);
            self.0.remove(&entry);
            self.first(&entry.0)
        };
        sequences.into_iter().filter_map(successor).collect()
    }

    fn first(&self, sequence: &Sequence) -> Option<JobId> {
        let (found, job) = self.0.range((sequence.clone(), JobId::MIN)..).next()?;
        (found == sequence).then_some(*job)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
