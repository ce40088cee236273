//! Filters changes by their rule's mask and excludes, removes duplicates, and adds them to the
//! backlog.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::sync::{Arc, Mutex};

use inotify::EventMask;

use crate::sys::fork::lock;
use crate::watch::queue::backlog::Origin;
use crate::watch::queue::outbox::Outbox;
use crate::watch::queue::packed::{EventRef, PackedEvents};
use crate::watch::tree::Node;

#[derive(Debug)]
pub struct Reporter {
    pub outbox: Arc<Mutex<Outbox>>,
    /// Drop every change, as during a state run or a silent scan.
    pub is_muted: bool,
    /// Incremented each time that the beacon is due, which arms the `oneshot` watches again.
    pub oneshot_round: u64,
    /// The events caused by one kernel event or one batch of scans, until [`Self::flush`].
    staged: PackedEvents,
}

impl Reporter {
    pub fn new(outbox: Arc<Mutex<Outbox>>) -> Self {
        Self {
            outbox,
            is_muted: false,
            oneshot_round: 0,
            staged: PackedEvents::default(),
        }
    }

    /// Reports a change to `name` in the directory `node`.
    pub fn report_entry(&mut self, node: &mut Node, name: &OsStr, change: EventMask) {
        let rule = &node.rule;
        if self.is_muted
            || !rule.mask.wants(change)
            || node.oneshot_fired_in == Some(self.oneshot_round)
        {
            return;
        }
        let event = EventRef {
            change,
            name,
            watched_path: &node.path,
            coalesces: rule.coalesce,
        };
        if rule.has_excludes() && rule.excludes(&event.path()) {
            return;
        }
        self.staged.push(event);
        if rule.mask.oneshot && change != EventMask::IGNORED {
            self.report_self(node, EventMask::IGNORED);
            node.oneshot_fired_in = Some(self.oneshot_round);
        }
    }

    /// Reports a change to `node` itself.
    pub fn report_self(&mut self, node: &mut Node, change: EventMask) {
        self.report_entry(node, OsStr::new(""), change);
    }

    /// Reports that a file has new content, although no write event was seen.
    pub fn report_rewrite(&mut self, node: &mut Node, name: &OsStr) {
        self.report_entry(node, name, EventMask::MODIFY);
        self.report_entry(node, name, EventMask::CLOSE_WRITE);
    }

    /// Adds the staged events to the backlog, each once however many rules saw it. Returns whether
    /// the backlog was too full for any of them.
    pub fn flush(&mut self, origin: Origin) -> bool {
        if self.staged.is_empty() {
            return false;
        }
        let (mut seen, mut is_full) = (HashSet::new(), false);
        let backlog = &mut lock(&self.outbox).backlog;
        for event in self.staged.iter() {
            let key = (event.change, event.name, event.watched_path.as_os_str());
            if self.staged.len() == 1 || seen.insert(key) {
                is_full |= !backlog.push(event, origin);
            }
        }
        self.staged.clear();
        is_full
    }
}
