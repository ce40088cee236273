//! Keeps the watch trees true to the file system, and reports how it changes.
//!
//! The engine alternates between two kinds of work. It handles the kernel's events in their order
//! (`events`), which can leave a node owing a visit. It makes visits in batches: it watches and
//! lists each path (`survey`), and then compares that with what it knew (`settle`). In each tick it
//! also looks for what no event tells of, such as a mount (`unannounced`). The events of a rename
//! can be ambiguous (`renames`), so each batch starts by checking renamed names (`verify`).

mod agenda;
mod configure;
mod events;
mod listing;
mod lookahead;
mod renames;
mod reporter;
mod roots;
mod settle;
mod survey;
#[cfg(test)]
mod tests;
mod unannounced;
mod verify;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use inotify::{EventMask, WatchMask};

use self::agenda::Agenda;
use self::renames::Detached;
use self::reporter::Reporter;
use self::unannounced::Patrol;
use self::verify::Unverified;
use super::backlog::Origin;
use super::disk::Moment;
use super::kernel::{Kernel, KernelEvent, WatchId};
use super::mounts::Mounts;
use super::outbox::Outbox;
use super::own_reads::{Listed, Listener};
use super::packed::EventRef;
use super::state_runs::StateRuns;
use super::tree::{Hop, NodeId, Tree, Visit};
use crate::sys::fork::lock;

const RAISE_BACKLOG: &str = "raise the setting hotpath_inotify_backlog";

/// Who wants the events of a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum User {
    Node(NodeId),
    /// The node's symlink leads through this directory.
    Hop(NodeId),
    StateRuns,
}

/// Events that have been read and not yet handled.
#[derive(Debug, Default)]
struct Unhandled {
    events: Vec<KernelEvent>,
    own_listings: Listed,
    /// When the read began that last emptied the kernel's queue.
    emptied_at: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Health {
    Sound,
    /// Events were lost, and no visit has looked for them yet.
    Overflowed,
    /// Visits are finding out what was lost.
    Repairing,
}

#[derive(Debug)]
pub struct Engine {
    kernel: Kernel<User>,
    tree: Tree,
    /// The top node of each rule.
    tops: Vec<NodeId>,
    detached: Detached,
    unverified: Unverified,
    agenda: Agenda,
    reporter: Reporter,
    unhandled: Unhandled,
    /// Every change before this has been handled.
    horizon: Moment,
    health: Health,
    state_runs: Option<StateRuns>,
    state_runs_watch: Option<WatchId>,
    own_listings: Option<Listener>,
    mounts: Mounts,
    mounts_checked_at: Moment,
    patrol: Patrol,
}

impl Engine {
    pub fn new(outbox: Arc<Mutex<Outbox>>) -> io::Result<Self> {
        Ok(Self {
            kernel: Kernel::open()?,
            tree: Tree::default(),
            tops: Vec::new(),
            detached: Detached::default(),
            unverified: Unverified::new(),
            agenda: Agenda::default(),
            reporter: Reporter::new(outbox),
            unhandled: Unhandled::default(),
            horizon: Moment::now(),
            health: Health::Sound,
            state_runs: None,
            state_runs_watch: None,
            own_listings: None,
            mounts: Mounts::new(),
            mounts_checked_at: Moment::now(),
            patrol: Patrol::new(),
        })
    }

    /// Handles every change so far, as far as `most_visits` allow.
    pub fn advance(&mut self, most_visits: usize) {
        let was_in_state_run = self.is_in_state_run();
        self.read();
        self.handle_events();
        if self.is_in_state_run() != was_in_state_run {
            // By the next tick, nothing would tell whether a mount was the run's.
            self.follow_mounts(was_in_state_run);
        }
        let mut visits = 0;
        while visits < most_visits && self.has_visits_to_make() {
            visits += self.make_visits();
            self.handle_events();
        }
        if !self.agenda.has_reporting_visits() {
            self.health = Health::Sound;
        }
    }

    pub fn has_visits_to_make(&self) -> bool {
        !self.unverified.is_empty() || self.agenda.has_silent_visits() || self.may_report()
    }

    /// A repair goes only as fast as Salt takes what it finds.
    fn may_report(&self) -> bool {
        self.agenda.has_reporting_visits()
            && (self.health == Health::Sound || lock(&self.reporter.outbox).backlog.is_half_empty())
    }

    /// Tries again a few of the things that have failed.
    pub fn retry(&mut self) {
        const FEW: usize = 8;
        self.agenda.retry(&mut self.tree, FEW);
        self.watch_state_runs();
    }

    /// Arms `oneshot` watches again.
    pub fn rearm(&mut self) {
        self.reporter.round += 1;
    }

    /// Takes Salt's word on whether a state run is going on.
    pub fn tell_of_state_run(&mut self, is_running: bool) {
        if let Some(runs) = &mut self.state_runs {
            runs.tell(is_running);
        }
    }

    pub fn watches(&self) -> usize {
        self.kernel.watches()
    }

    pub fn is_in_state_run(&self) -> bool {
        self.state_runs.as_ref().is_some_and(StateRuns::any)
    }

    fn watch_state_runs(&mut self) {
        if let (Some(runs), None) = (&mut self.state_runs, self.state_runs_watch) {
            let (changes, flags) = (StateRuns::CHANGES, WatchMask::ONLYDIR);
            let watch = (self.kernel).watch(runs.folder(), changes, flags, User::StateRuns);
            self.state_runs_watch = watch.ok();
            runs.read_folder();
        }
    }

    fn unwatch_state_runs(&mut self) {
        if let Some(watch) = self.state_runs_watch.take() {
            self.kernel.release(watch, &User::StateRuns);
        }
    }

    fn read(&mut self) {
        let now = Moment::now();
        let unhandled = &mut self.unhandled;
        let mut read = || self.kernel.read(&mut unhandled.events);
        let is_emptied = match &self.own_listings {
            Some(listener) => listener.reading(&mut unhandled.own_listings, read),
            None => read(),
        };
        if is_emptied {
            unhandled.emptied_at = Some(now);
        }
    }

    /// Says that events are being lost, and stops listening until visits have made up for them.
    fn overflow(&mut self, cause: &str) {
        if let Some(runs) = &mut self.state_runs {
            runs.read_folder();
        }
        if std::mem::replace(&mut self.health, Health::Overflowed) != Health::Overflowed {
            self.announce_overflow(format!(
                "has lost events and looks for what changed: {cause}"
            ));
        }
        self.drop_all_detached();
        for top in self.tops.clone() {
            self.distrust(top, Visit::Since(self.horizon));
        }
    }

    pub fn announce_overflow(&self, warning: String) {
        let mut outbox = lock(&self.reporter.outbox);
        outbox.overflows += 1;
        outbox.warnings.push(warning);
        for &top in &self.tops {
            let event = EventRef {
                change: EventMask::Q_OVERFLOW,
                name: OsStr::new(""),
                place: &Arc::from(&*self.tree[top].rule.path),
                coalesces: false,
            };
            outbox.backlog.push(event, Origin::Kernel);
        }
    }

    /// Says where the next file system calls go, for the warning in case one never returns.
    fn note_access(&self, path: &Arc<Path>) {
        lock(&self.reporter.outbox).last_access = Some(Arc::clone(path));
    }

    /// Stops listening to `id` and all below it until each has had a visit.
    fn distrust(&mut self, id: NodeId, visit: Visit) {
        for below in self.tree.subtree(id) {
            let node = &mut self.tree[below];
            node.is_deaf = true;
            // What was there before watching began has not just arrived.
            if !(node.is_unseen() && node.visit == Some(Visit::Silent)) {
                node.visit = Some(node.visit.map_or(visit, |owed| owed.and(visit)));
            }
        }
        self.agenda.queue(&mut self.tree, id);
    }

    /// Removes `id` and all below it, unless that has been done.
    fn forget(&mut self, id: NodeId) {
        for (below, node) in self.tree.remove(id) {
            self.release(below, node.watch, node.hops);
        }
    }

    /// Removes all that is below `id`, as if it had never been listed.
    fn forget_contents(&mut self, id: NodeId) {
        for child in self.tree.take_entries(id) {
            self.forget(child);
        }
    }

    fn unwatch(&mut self, id: NodeId) {
        let node = &mut self.tree[id];
        let (watch, hops) = (node.watch.take(), std::mem::take(&mut node.hops));
        self.release(id, watch, hops);
    }

    /// Gives up watches that are held in the name of `id`.
    fn release(&mut self, id: NodeId, watch: Option<WatchId>, hops: Vec<Hop>) {
        if let Some(watch) = watch {
            self.kernel.release(watch, &User::Node(id));
        }
        for hop in hops {
            self.kernel.release(hop.watch, &User::Hop(id));
        }
    }
}

impl AsFd for Engine {
    /// Readable when there are events to handle.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.kernel.as_fd()
    }
}
