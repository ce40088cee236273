//! Decides which changes a rule asks for, and queues them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::sync::{Arc, Mutex};

use inotify::EventMask;

use crate::sys::fork::lock;
use crate::watch::backlog::Origin;
use crate::watch::outbox::Outbox;
use crate::watch::packed::{EventRef, PackedEvents};
use crate::watch::tree::Node;

#[derive(Debug)]
pub struct Reporter {
    pub outbox: Arc<Mutex<Outbox>>,
    pub is_muted: bool,
    /// Goes up each time that Salt collects, which arms `oneshot` watches again.
    pub round: u64,
    /// Events with one cause.
    staged: PackedEvents,
}

impl Reporter {
    pub fn new(outbox: Arc<Mutex<Outbox>>) -> Self {
        Self {
            outbox,
            is_muted: false,
            round: 0,
            staged: PackedEvents::default(),
        }
    }

    /// Reports a change to `name` in the directory `node`.
    pub fn entry(&mut self, node: &mut Node, name: &OsStr, change: EventMask) {
        let rule = &node.rule;
        if self.is_muted || !rule.mask.wants(change) || node.spent_in == Some(self.round) {
            return;
        }
        let event = EventRef {
            change,
            name,
            place: &node.path,
            coalesces: rule.coalesce,
        };
        if rule.has_excludes() && rule.excludes(&event.path()) {
            return;
        }
        self.staged.push(event);
        if rule.mask.oneshot && change != EventMask::IGNORED {
            self.itself(node, EventMask::IGNORED);
            node.spent_in = Some(self.round);
        }
    }

    /// Reports a change to `node` itself.
    pub fn itself(&mut self, node: &mut Node, change: EventMask) {
        self.entry(node, OsStr::new(""), change);
    }

    /// Reports that a file has other content, though we saw no write to it.
    pub fn rewritten(&mut self, node: &mut Node, name: &OsStr) {
        self.entry(node, name, EventMask::MODIFY);
        self.entry(node, name, EventMask::CLOSE_WRITE);
    }

    /// Queues what one cause led to, once, however many rules saw it. Returns whether any of it
    /// found no room in the backlog.
    pub fn flush(&mut self, origin: Origin) -> bool {
        if self.staged.is_empty() {
            return false;
        }
        let (mut seen, mut is_full) = (HashSet::new(), false);
        let backlog = &mut lock(&self.outbox).backlog;
        for event in self.staged.iter() {
            let key = (event.change, event.name, event.place.as_os_str());
            if self.staged.len() == 1 || seen.insert(key) {
                is_full |= !backlog.push(event, origin);
            }
        }
        self.staged.clear();
        is_full
    }
}
