//! The state that the worker thread shares with the minion's loop: events, warnings and counters.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::backlog::{Backlog, ByteBudget, Report};
use crate::watch::text::quote;

/// After this many warnings, paths are no longer named, so that a tree of unreadable directories
/// cannot fill the log.
const MAX_WARNINGS: usize = 50;

#[derive(Debug, Default)]
pub struct Outbox {
    pub backlog: Backlog,
    /// Warnings that have not been logged yet. Each completes the sentence "The beacon NAME ...".
    pub warnings: Vec<String>,
    /// The number of inotify watches in use at the last tick.
    pub watches: usize,
    /// Some of the paths that could not be watched at the last tick, each with its error.
    pub obstacles: BTreeMap<String, String>,
    pub overflows: usize,
    /// How often the kernel has refused a watch or an inotify instance because of a limit.
    pub limit_hits: usize,
    /// The path of the worker's latest file system call, for the warning about a stall.
    pub last_access: Option<Arc<Path>>,
    /// Every warning that [`Self::warn_once`] has issued.
    warned: HashSet<String>,
}

impl Outbox {
    /// Removes the oldest due events that fit `budget`, and returns them with their cost.
    pub fn take(&mut self, budget: ByteBudget) -> (Vec<Report>, usize) {
        let taken = self.backlog.take(budget);
        for event in taken.oversized {
            self.overflows += usize::from(event.is_lost);
            let location = if self.warned.len() < MAX_WARNINGS {
                format!("{:?}", event.directory)
            } else {
                "other directories".to_owned()
            };
            let remedy = if event.is_lost {
                "sends IN_Q_OVERFLOW in their place"
            } else {
                "cuts their tags short"
            };
            self.warn_once(format!(
                "has events whose paths are too long for Salt's event bus, and {remedy}: \
                 they are below {location}"
            ));
        }
        (taken.reports, taken.cost)
    }

    pub fn warn_once(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            self.warnings.push(warning);
        }
    }

    pub fn cannot_watch(&mut self, path: &Path, error: &io::Error) {
        if is_out_of_watches(error) {
            self.limit_hits += 1;
            self.warn_once(
                "has run out of watches, so some paths are not watched until one is free: \
                 raise the sysctl fs.inotify.max_user_watches"
                    .to_owned(),
            );
        } else if self.warned.len() < MAX_WARNINGS {
            let path = quote(path);
            self.warn_once(format!("cannot watch {path} and keeps trying: {error}"));
        } else {
            self.warn_once("cannot watch further paths, which the log does not name".to_owned());
        }
    }

    pub fn cannot_start(&mut self, error: &io::Error) {
        self.limit_hits += 1;
        self.warn_once(format!(
            "cannot get an inotify instance and keeps trying: {error}. Raise the sysctl \
             fs.inotify.max_user_instances, or else the minion's limit on open files"
        ));
    }
}

pub fn is_out_of_watches(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENOSPC)
}
