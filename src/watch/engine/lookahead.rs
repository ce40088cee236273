//! An index of the events that have been read but not yet handled.
//!
//! A scan sees the disk as it is now, while the tree is only as new as the last handled event. The
//! unhandled events say where the two differ for that reason alone.

use std::collections::HashMap;
use std::ffi::OsStr;

use inotify::EventMask;

use crate::watch::mask::{NAME_ADDED, NAME_CHANGES};
use crate::watch::os::disk::ListedEntry;
use crate::watch::os::inbox::{KernelEvent, WatchId};
use crate::watch::tree::Node;

/// The unhandled events, with the first create, delete or rename of each name.
#[derive(Debug)]
pub struct Lookahead<'a> {
    events: &'a [KernelEvent],
    first: HashMap<WatchId, HashMap<&'a OsStr, EventMask>>,
}

impl<'a> Lookahead<'a> {
    pub fn new(events: &'a [KernelEvent]) -> Self {
        let mut first = HashMap::<_, HashMap<_, _>>::new();
        for event in events
            .iter()
            .filter(|event| event.change.intersects(NAME_CHANGES))
        {
            let names = first.entry(event.watch).or_default();
            names.entry(&*event.name).or_insert(event.change);
        }
        Self { events, first }
    }

    /// Whether an unhandled event creates, deletes or renames `name` in the directory `watch`.
    pub fn changes_name(&self, watch: Option<WatchId>, name: &OsStr) -> bool {
        let names = watch.and_then(|watch| self.first.get(&watch));
        names.is_some_and(|names| names.contains_key(name))
    }

    /// Turns a listing of `dir` into what it would have been before the unhandled events, so that
    /// each change is reported once: by the scan or by its event.
    pub fn rewind(&self, dir: &Node, names: &mut Vec<ListedEntry>) {
        let Some(first) = dir.watch.and_then(|watch| self.first.get(&watch)) else {
            return;
        };
        names.retain(|listed| !first.contains_key(&*listed.name));
        for (&name, &change) in first {
            let is_replaced = change.contains(EventMask::MOVED_TO) && dir.entry(name).is_some();
            if is_replaced || !change.intersects(NAME_ADDED) {
                names.push(ListedEntry {
                    name: name.into(),
                    is_dir: change.contains(EventMask::ISDIR),
                });
            }
        }
    }

    /// Whether an unhandled event is `IN_CLOSE_WRITE` for `name` under `watch`.
    pub fn closes(&self, watch: Option<WatchId>, name: &OsStr) -> bool {
        self.events.iter().any(|event| {
            event.change == EventMask::CLOSE_WRITE
                && Some(event.watch) == watch
                && *event.name == *name
        })
    }
}
