//! An event as Salt gets it, and the room that it takes in a batch.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use inotify::EventMask;

use super::packed::EventRef;
use super::stored;
use crate::watch::details::Details;
use crate::watch::mask;
use crate::watch::text::{escape, leading_directories};

/// How much of the directory's path stays in the tag of an oversized event.
const MAX_TRUNCATED_TAG_BYTES: usize = 1024;

/// An event with the fields that Salt's inotify beacon sends, and our optional ones.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub tag: String,
    pub path: String,
    pub change: String,
    pub details: Option<Arc<Details>>,
}

impl Report {
    pub(super) fn of(event: EventRef) -> Self {
        Self {
            tag: escape(&**event.watched_path).into_owned(),
            path: escape(&event.path()).into_owned(),
            change: mask::describe(event.change),
            details: event.details.cloned(),
        }
    }

    /// The report of a [`stored`] event, shrunk to fit `budget`, and its cost.
    pub fn from_stored(bytes: &[u8], budget: ByteBudget) -> (Self, usize) {
        let decoded = stored::decode(bytes, Self::of);
        let mut report = decoded.unwrap_or_else(|_| Self::overflow_at("/".to_owned()));
        report.shrink(budget);
        let cost = report.cost(budget);
        (report, cost)
    }

    /// The stored event that says that changes at or below the configured `path` may be missing.
    pub fn stored_overflow(path: &Path) -> Vec<u8> {
        let event = EventRef {
            change: EventMask::Q_OVERFLOW,
            name: OsStr::new(""),
            watched_path: &path.components().collect::<PathBuf>().into(),
            coalesces: false,
            details: None,
        };
        stored::encode(event, &mut Vec::new()).to_vec()
    }

    fn overflow_at(path: String) -> Self {
        Self {
            tag: path.clone(),
            path,
            change: mask::describe(EventMask::Q_OVERFLOW),
            details: None,
        }
    }

    pub(super) fn cost(&self, budget: ByteBudget) -> usize {
        let details = self.details.as_deref().map_or(0, Details::cost);
        budget.overhead + self.tag.len() + self.path.len() + self.change.len() + details
    }

    /// Shrinks an event that is too large for any tick. Returns `None` if the event already fits.
    pub(super) fn shrink(&mut self, budget: ByteBudget) -> Option<OversizedEvent> {
        if self.cost(budget) <= budget.max_event {
            return None;
        }
        let kept =
            leading_directories(&self.tag, MAX_TRUNCATED_TAG_BYTES.min(budget.max_event / 4));
        self.tag.truncate(kept.len());
        if self.cost(budget) > budget.max_event
            && let Some(details) = &mut self.details
        {
            Arc::make_mut(details).moved_from = None;
        }
        let is_lost = self.cost(budget) > budget.max_event;
        if is_lost {
            *self = Self::overflow_at(self.tag.clone());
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

impl ByteBudget {
    pub const ALL: Self = Self {
        share: usize::MAX,
        limit: usize::MAX,
        max_event: usize::MAX,
        overhead: 0,
    };
}
