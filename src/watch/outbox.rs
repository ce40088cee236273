//! All that the watching thread hands to the minion's.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::backlog::{Backlog, Budget, Report};
use super::text::quote;

/// A tree of unreadable directories must not fill the log.
const MOST_WARNINGS: usize = 50;

#[derive(Debug, Default)]
pub struct Outbox {
    pub backlog: Backlog,
    /// What the log has not been told yet.
    pub warnings: Vec<String>,
    /// How many of the kernel's watches were in use at the last tick.
    pub watches: usize,
    pub overflows: usize,
    /// How often the kernel has refused a watch or an instance for want of room.
    pub limit_hits: usize,
    /// The path of the thread's latest file system calls.
    pub last_access: Option<Arc<Path>>,
    said: HashSet<String>,
}

impl Outbox {
    /// Removes the oldest due events that fit `budget`, and returns them with their cost.
    pub fn take(&mut self, budget: Budget) -> (Vec<Report>, usize) {
        let taken = self.backlog.take(budget);
        for event in taken.oversized {
            self.overflows += usize::from(event.is_lost);
            let place = if self.said.len() < MOST_WARNINGS {
                format!("{:?}", event.below)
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
                 they are below {place}"
            ));
        }
        (taken.reports, taken.cost)
    }

    pub fn warn_once(&mut self, warning: String) {
        if self.said.insert(warning.clone()) {
            self.warnings.push(warning);
        }
    }

    pub fn cannot_watch(&mut self, path: &Path, error: &io::Error) {
        if error.raw_os_error() == Some(libc::ENOSPC) {
            self.limit_hits += 1;
            self.warn_once(
                "has run out of watches, so some paths are not watched until one is free: \
                 raise the sysctl fs.inotify.max_user_watches"
                    .to_owned(),
            );
        } else if self.said.len() < MOST_WARNINGS {
            let path = quote(path);
            self.warn_once(format!("cannot watch {path} and keeps trying: {error}"));
        } else {
            self.warn_once("cannot watch more paths than it names here".to_owned());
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
