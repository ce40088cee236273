//! How an update ended.

use crate::git::cache::health::HealthChange;
use crate::git::cache::verification::Refusals;
use crate::lock::Holder;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// What is served has changed.
    Changed,
    Unchanged,
    /// The update was skipped, because this holder has the update lock.
    Locked(Holder),
    /// The error's message, with no secrets.
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct FetchReport {
    pub outcome: Outcome,
    /// Warnings for the operator, about things that did not stop the update.
    pub notices: Vec<String>,
    /// Set if the remote started or stopped failing with this update.
    pub health_change: Option<HealthChange>,
    /// The dead process from which the update lock was taken over.
    pub dead_holder: Option<Holder>,
    pub refusals: Refusals,
}
