//! What the events that have been read, but not yet handled, say about the past.

use std::collections::HashMap;
use std::ffi::OsStr;

use inotify::EventMask;

use crate::watch::disk::Name;
use crate::watch::kernel::{KernelEvent, WatchId};
use crate::watch::mask::{ARRIVING, NAMING};
use crate::watch::tree::Node;

/// For each name that is about to come or go, the first event that says so.
#[derive(Debug)]
pub struct Lookahead<'a> {
    events: &'a [KernelEvent],
    first: HashMap<WatchId, HashMap<&'a OsStr, EventMask>>,
}

impl<'a> Lookahead<'a> {
    pub fn new(events: &'a [KernelEvent]) -> Self {
        let mut first = HashMap::<_, HashMap<_, _>>::new();
        for event in events.iter().filter(|it| it.change.intersects(NAMING)) {
            let names = first.entry(event.watch).or_default();
            names.entry(&*event.name).or_insert(event.change);
        }
        Self { events, first }
    }

    /// Whether `name` in the directory `watch` is about to mean something else.
    pub fn renames(&self, watch: Option<WatchId>, name: &OsStr) -> bool {
        let names = watch.and_then(|watch| self.first.get(&watch));
        names.is_some_and(|names| names.contains_key(name))
    }

    /// Turns a listing of `dir` into what it would have been before these events, so that each
    /// change is reported once: by the listing or by its event.
    pub fn rewind(&self, dir: &Node, names: &mut Vec<Name>) {
        let Some(first) = dir.watch.and_then(|watch| self.first.get(&watch)) else {
            return;
        };
        names.retain(|listed| !first.contains_key(&*listed.name));
        for (&name, &change) in first {
            let is_replaced = change.contains(EventMask::MOVED_TO) && dir.entry(name).is_some();
            if is_replaced || !change.intersects(ARRIVING) {
                names.push(Name {
                    name: name.into(),
                    is_dir: change.contains(EventMask::ISDIR),
                });
            }
        }
    }

    pub fn closes(&self, watch: Option<WatchId>, name: &OsStr) -> bool {
        self.events.iter().any(|event| {
            event.change == EventMask::CLOSE_WRITE
                && Some(event.watch) == watch
                && *event.name == *name
        })
    }
}
