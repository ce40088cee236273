//! Filters changes by their rule's mask and excludes, removes duplicates, and adds them to the
//! backlog. Those that need details go there through the [`Inspector`].

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use inotify::EventMask;

use super::inspector::{Inquiry, Inspector};
use crate::sys::fork::lock;
use crate::watch::mask::{EDITS, NAME_ADDED};
use crate::watch::queue::backlog::Origin;
use crate::watch::queue::outbox::Outbox;
use crate::watch::queue::packed::{EventRef, PackedEvents};
use crate::watch::rule::Rule;
use crate::watch::tree::Node;

#[derive(Debug)]
pub struct Reporter {
    pub outbox: Arc<Mutex<Outbox>>,
    pub inspector: Inspector,
    /// Drop every change, as during a state run or a silent scan.
    pub is_muted: bool,
    /// The changes being reported happened while the minion was down.
    pub is_offline: bool,
    /// The changes being reported are those of a rename from this path.
    pub moved_from: Option<Arc<Path>>,
    /// Set by each event. Only the engine resets it.
    pub has_reported: bool,
    /// Incremented each time that the beacon is due, which arms the `oneshot` watches again.
    pub oneshot_round: u64,
    /// The events caused by one kernel event or one batch of scans, until [`Self::flush`].
    staged: PackedEvents,
    /// What the rules want added to the staged events, by change and path.
    inquiries: HashMap<(EventMask, PathBuf), Inquiry>,
}

impl Reporter {
    pub fn new(outbox: Arc<Mutex<Outbox>>, waker: Waker) -> Self {
        Self {
            outbox,
            inspector: Inspector::new(waker),
            is_muted: false,
            is_offline: false,
            moved_from: None,
            has_reported: false,
            oneshot_round: 0,
            staged: PackedEvents::default(),
            inquiries: HashMap::new(),
        }
    }

    /// Reports a change to `name` in the directory `node`.
    pub fn report_entry(&mut self, node: &mut Node, name: &OsStr, change: EventMask) {
        let follows_links = name.is_empty() && node.follows_links();
        if node.oneshot_fired_in != Some(self.oneshot_round)
            && self.stage(&node.rule, &node.path, name, change, follows_links)
            && node.rule.mask.oneshot
            && change != EventMask::IGNORED
        {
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

    /// Reports that `name` has left `dir`, which need not have a node.
    pub fn report_gone(&mut self, rule: &Rule, dir: &Arc<Path>, name: &OsStr, change: EventMask) {
        self.stage(rule, dir, name, change, false);
    }

    /// Returns whether `rule` wants the change.
    fn stage(
        &mut self,
        rule: &Rule,
        watched_path: &Arc<Path>,
        name: &OsStr,
        change: EventMask,
        follows_links: bool,
    ) -> bool {
        let event = EventRef {
            change,
            name,
            watched_path,
            coalesces: rule.coalesce,
            details: None,
        };
        if self.is_muted
            || !rule.mask.wants(change)
            || (rule.has_excludes() && rule.excludes(&event.path()))
        {
            return false;
        }
        self.staged.push(event);
        if rule.audit.details || rule.audit.checksum || self.is_offline {
            let is_of_new_name = change.intersects(NAME_ADDED | EDITS);
            let inquiry = self.inquiries.entry((change, event.path())).or_default();
            inquiry.merge(Inquiry {
                details: rule.audit.details,
                checksum: rule.audit.checksum,
                follows_links,
                is_offline: self.is_offline,
                moved_from: self.moved_from.clone().filter(|_| is_of_new_name),
            });
        }
        true
    }

    /// Passes the staged events on, each once however many rules saw it. Returns whether the
    /// backlog was too full for any of them.
    pub fn flush(&mut self, origin: Origin) -> bool {
        if self.staged.is_empty() {
            return false;
        }
        self.has_reported = true;
        let mut is_full = false;
        if self.inquiries.is_empty() && self.inspector.is_empty() {
            let backlog = &mut lock(&self.outbox).backlog;
            for event in distinct(&self.staged) {
                is_full |= !backlog.push(event, origin);
            }
        } else {
            let inquiries = std::mem::take(&mut self.inquiries);
            for event in distinct(&self.staged) {
                lock(&self.outbox).last_access = Some(Arc::clone(event.watched_path));
                let inquiry = inquiries.get(&(event.change, event.path()));
                self.inspector.hold(event, inquiry, origin);
            }
            is_full = self.release();
            is_full |= origin != Origin::Kernel && lock(&self.outbox).backlog.is_over_bound();
        }
        self.staged.clear();
        is_full
    }

    /// Adds the events whose checksums have arrived to the backlog. Returns whether it was too full.
    pub fn release(&mut self) -> bool {
        !self.inspector.is_empty() && self.inspector.release(&self.outbox, false)
    }

    /// Whether scans that can wait may add more events (backpressure).
    pub fn has_room(&self) -> bool {
        self.inspector.is_half_empty() && lock(&self.outbox).backlog.is_half_empty()
    }
}

fn distinct(events: &PackedEvents) -> impl Iterator<Item = EventRef<'_>> {
    let mut seen = HashSet::new();
    events.iter().filter(move |event| {
        let key = (event.change, event.name, event.watched_path.as_os_str());
        events.len() == 1 || seen.insert(key)
    })
}
