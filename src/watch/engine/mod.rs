//! Keeps the watch tree in sync with the file system, and reports the changes as beacon events.
//!
//! The engine alternates between two kinds of work:
//!
//! - It handles the kernel's events in order (`events`, with `roots` for the configured paths and
//!   `renames` for moved directories). An event can leave a node in need of a *scan*.
//! - It runs scans in batches (`scan_queue`). A scan watches and lists a node's path (`scan`), and
//!   then compares the result with the tree (`reconcile`, `listing`), allowing for the events that
//!   are still unhandled (`lookahead`). The events of a rename can be ambiguous, so each batch
//!   first checks the renamed names against the disk (`verify`).
//!
//! Once in each tick it also polls for changes that have no event, such as mounts (`polling`).
//! Every change goes through `reporter` to the backlog, with details from `inspector` and
//! `rename_sources`. For the option `catch_up`, `stamps` takes an inventory of the tree, and
//! `catch_up` compares the next run's first scans with it.

mod catch_up;
mod configure;
mod events;
mod inspector;
mod listing;
mod lookahead;
mod polling;
mod reconcile;
mod rename_sources;
mod renames;
mod reporter;
mod roots;
mod scan;
mod scan_queue;
mod stamps;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use inotify::{EventMask, WatchMask};

use self::catch_up::CatchUp;
use self::polling::Poller;
use self::rename_sources::RenameSources;
use self::renames::DetachedNodes;
use self::reporter::Reporter;
use self::scan_queue::ScanQueue;
use self::verify::Unverified;
use super::details::Details;
use super::os::disk::FileTime;
use super::os::inbox::{KernelEvent, WatchId};
use super::os::instance::Interest;
use super::os::instances::Lease;
use super::os::mounts::Mounts;
use super::os::own_reads::{ReadPaths, ReadTracker};
use super::os::watches::Watches;
use super::queue::backlog::Origin;
use super::queue::outbox::Outbox;
use super::queue::packed::EventRef;
use super::state_runs::StateRuns;
use super::text::{escape, leading_directories};
use super::tree::{NodeId, NodeKind, Scan, SymlinkHop, Tree};
use crate::sys::fork::lock;

const BACKLOG_ADVICE: &str = "raise the setting hotpath_inotify_backlog";

/// A receiver of a watch's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subscriber {
    Node(NodeId),
    /// The node's symlink resolves through the watched directory.
    SymlinkHop(NodeId),
    StateRuns,
}

/// Events that have been read and not yet handled.
#[derive(Debug, Default)]
struct Unhandled {
    events: Vec<KernelEvent>,
    own_reads: ReadPaths,
    /// The start time of the last read that emptied the kernel's queue.
    emptied_at: Option<FileTime>,
}

/// Progress of the *repair*: the rescan of the whole tree after an overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SyncState {
    InSync,
    /// Events were lost, and the repair has not started yet.
    Overflowed,
    /// Scans are finding the changes whose events were lost.
    Repairing,
}

#[derive(Debug)]
pub struct Engine {
    inotify: Watches<Subscriber>,
    tree: Tree,
    /// The top node of each rule.
    tops: Vec<NodeId>,
    detached: DetachedNodes,
    unverified: Unverified,
    scan_queue: ScanQueue,
    /// The error of each node whose last scan has left changes unseen, limits on watches aside.
    obstacles: BTreeMap<NodeId, io::Error>,
    reporter: Reporter,
    unhandled: Unhandled,
    /// Every change before this time has been handled. A rescan reports the changes since then.
    handled_until: FileTime,
    sync_state: SyncState,
    state_runs: Option<StateRuns>,
    state_runs_watch: Option<WatchId>,
    own_reads: Option<ReadTracker>,
    mounts: Mounts,
    mounts_checked_at: FileTime,
    poller: Poller,
    rename_sources: RenameSources,
    catch_up: CatchUp,
    /// Something under `catch_up` has changed since the inventory was last taken.
    is_inventory_outdated: bool,
    waker: Waker,
}

impl Engine {
    /// `waker` is woken when [`Self::advance`] has work that is not a scan.
    pub fn new(outbox: Arc<Mutex<Outbox>>, lease: Lease, waker: Waker) -> Self {
        Self {
            inotify: Watches::new(lease),
            tree: Tree::default(),
            tops: Vec::new(),
            detached: DetachedNodes::default(),
            unverified: Unverified::new(),
            scan_queue: ScanQueue::default(),
            obstacles: BTreeMap::new(),
            reporter: Reporter::new(outbox, waker.clone()),
            unhandled: Unhandled::default(),
            handled_until: FileTime::now(),
            sync_state: SyncState::InSync,
            state_runs: None,
            state_runs_watch: None,
            own_reads: None,
            mounts: Mounts::new(),
            mounts_checked_at: FileTime::now(),
            poller: Poller::new(),
            rename_sources: RenameSources::default(),
            catch_up: CatchUp::default(),
            is_inventory_outdated: false,
            waker,
        }
    }

    /// Handles all queued events, and runs batches of pending scans until about `max_scans` are
    /// done.
    pub fn advance(&mut self, max_scans: usize) {
        if self.reporter.release() {
            self.overflow(BACKLOG_ADVICE);
        }
        let was_in_state_run = self.is_in_state_run();
        self.read();
        self.handle_events();
        if self.is_in_state_run() != was_in_state_run {
            // Check now: at the next tick it would be unknown whether a mount happened during the
            // state run.
            self.follow_mounts(was_in_state_run);
        }
        let mut scans = 0;
        while scans < max_scans && self.has_scans_to_run() {
            scans += self.run_scan_batch();
            self.handle_events();
        }
        if !self.scan_queue.has_reporting_scans() {
            self.sync_state = SyncState::InSync;
        }
        self.finish_catch_up();
        self.reporter.inspector.start_checksums();
    }

    pub fn has_scans_to_run(&self) -> bool {
        !self.unverified.is_empty()
            || self.scan_queue.has_new_paths()
            || (self.scan_queue.has_silent_scans() && self.may_walk())
            || self.may_report()
    }

    /// Whether the first scans of subdirectories may run now. In a catch-up they report changes, so
    /// they wait as a repair does.
    fn may_walk(&self) -> bool {
        !self.catch_up.is_comparing || self.reporter.has_room()
    }

    pub fn awaits_checksums(&self) -> bool {
        !self.reporter.inspector.is_empty()
    }

    /// Puts the events that still wait for checksums into the backlog as they are.
    pub fn abandon_checksums(&mut self) {
        self.reporter.inspector.release(&self.reporter.outbox, true);
    }

    /// Whether a scan that reports changes may run now. A repair waits while the backlog is more
    /// than half full (backpressure).
    fn may_report(&self) -> bool {
        self.scan_queue.has_reporting_scans()
            && (self.sync_state == SyncState::InSync || self.reporter.has_room())
    }

    /// Retries a few of the scans that failed, and the watch on Salt's job folder.
    pub fn retry(&mut self) {
        const MAX_RETRIES_PER_TICK: usize = 8;
        self.scan_queue.retry(&mut self.tree, MAX_RETRIES_PER_TICK);
        self.watch_state_runs();
    }

    /// Arms `oneshot` watches again.
    pub fn rearm_oneshot(&mut self) {
        self.reporter.oneshot_round += 1;
    }

    /// Records Salt's own view of whether a state run is active.
    pub fn set_salt_reports_state_run(&mut self, is_running: bool) {
        if let Some(runs) = &mut self.state_runs {
            runs.set_reported_by_salt(is_running);
        }
    }

    pub fn watch_count(&self) -> usize {
        self.inotify.watch_count()
    }

    /// A few of the paths that cannot be watched, each with its error.
    pub fn obstacles(&mut self) -> BTreeMap<String, String> {
        const MAX_SHOWN: usize = 10;
        const MAX_PATH_BYTES: usize = 4096;
        let tree = &self.tree;
        self.obstacles
            .retain(|&id, _| tree.get(id).is_some_and(|node| node.pending_scan.is_some()));
        let shown = self.obstacles.iter().take(MAX_SHOWN).map(|(&id, error)| {
            let path = escape(match &tree[id] {
                node if node.kind == NodeKind::Ancestor => &*node.rule.path,
                node => &*node.path,
            });
            let path = leading_directories(&path, MAX_PATH_BYTES);
            (path.to_owned(), error.to_string())
        });
        shown.collect()
    }

    pub fn is_in_state_run(&self) -> bool {
        self.state_runs
            .as_ref()
            .is_some_and(StateRuns::is_any_running)
    }

    fn watch_state_runs(&mut self) {
        if let (Some(runs), None) = (&mut self.state_runs, self.state_runs_watch) {
            let interest = Interest {
                changes: StateRuns::CHANGES,
                for_name: None,
                flags: WatchMask::ONLYDIR,
            };
            let watch = self
                .inotify
                .watch(runs.folder(), interest, Subscriber::StateRuns);
            self.state_runs_watch = watch.ok();
            runs.read_folder();
        }
    }

    fn unwatch_state_runs(&mut self) {
        if let Some(watch) = self.state_runs_watch.take() {
            self.inotify.release(watch, &Subscriber::StateRuns);
        }
    }

    /// Moves the kernel's queued events to `unhandled`.
    fn read(&mut self) {
        let now = FileTime::now();
        let unhandled = &mut self.unhandled;
        let mut read = || self.inotify.read(&mut unhandled.events);
        let is_emptied = match &self.own_reads {
            Some(tracker) => tracker.collect(&mut unhandled.own_reads, read),
            None => read(),
        };
        if is_emptied {
            unhandled.emptied_at = Some(now);
        }
    }

    /// Reports that events were lost, and invalidates the whole tree to start a repair. `advice`
    /// says which limit to raise.
    fn overflow(&mut self, advice: &str) {
        if let Some(runs) = &mut self.state_runs {
            runs.read_folder();
        }
        if std::mem::replace(&mut self.sync_state, SyncState::Overflowed) != SyncState::Overflowed {
            self.announce_overflow(format!(
                "has lost events and looks for what changed: {advice}"
            ));
        }
        self.drop_all_detached();
        for top in self.tops.clone() {
            self.invalidate(top, Scan::Since(self.handled_until));
        }
    }

    /// Logs `warning`, and queues one `IN_Q_OVERFLOW` for each rule.
    pub fn announce_overflow(&self, warning: String) {
        let mut outbox = lock(&self.reporter.outbox);
        outbox.overflows += 1;
        outbox.warnings.push(warning);
        for &top in &self.tops {
            let rule = &self.tree[top].rule;
            let details = rule.audit.details.then(|| {
                Arc::new(Details {
                    time: Some(inspector::now()),
                    ..Details::default()
                })
            });
            let event = EventRef {
                change: EventMask::Q_OVERFLOW,
                name: OsStr::new(""),
                watched_path: &Arc::from(&*rule.path),
                coalesces: false,
                details: details.as_ref(),
            };
            outbox.backlog.push(event, Origin::Kernel);
        }
    }

    /// Records the path of the next file system calls, for the stall warning in case one never
    /// returns.
    fn note_access(&self, path: &Arc<Path>) {
        lock(&self.reporter.outbox).last_access = Some(Arc::clone(path));
    }

    /// Marks `id` and its descendants as stale, so that each ignores its events until it has been
    /// scanned.
    fn invalidate(&mut self, id: NodeId, scan: Scan) {
        for below in self.tree.subtree(id) {
            let node = &mut self.tree[below];
            node.is_stale = true;
            // A first scan stays silent: what existed before watching began is not a change.
            if !(node.is_unscanned() && node.pending_scan == Some(Scan::Silent)) {
                node.pending_scan = Some(
                    node.pending_scan
                        .map_or(scan, |pending| pending.merge(scan)),
                );
            }
        }
        self.scan_queue.enqueue(&mut self.tree, id);
    }

    /// Removes `id` and its descendants, and releases their watches. Does nothing if `id` is
    /// already gone.
    fn forget(&mut self, id: NodeId) {
        for (below, node) in self.tree.remove(id) {
            self.release(below, node.watch, node.hops);
        }
    }

    /// Removes the descendants of `id`, and resets it to not listed.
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

    /// Releases watches to which the node `id` is subscribed.
    fn release(&mut self, id: NodeId, watch: Option<WatchId>, hops: Vec<SymlinkHop>) {
        if let Some(watch) = watch {
            self.inotify.release(watch, &Subscriber::Node(id));
        }
        for hop in hops {
            self.inotify.release(hop.watch, &Subscriber::SymlinkHop(id));
        }
    }
}
