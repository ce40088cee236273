//! An inotify(7) instance that several beacons can share. It routes each event to their inboxes.
//!
//! The kernel keeps one watch for each inode, with the union of all masks. So each watch has a list
//! of listeners, each of which gets only the events that it has asked for.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use inotify::{Event, EventMask, Inotify, WatchDescriptor, WatchMask};

use super::inbox::{Inbox, KernelEvent, WatchId};
use super::long_path::ShortPath;
use crate::sys::fork::{PrivateFd, lock};
use crate::watch::mask::ALWAYS_SENT;

const BUFFER_BYTES: usize = 64 * 1024;
/// Ends a read that a flood of events would keep going. It is well above the default size of the
/// kernel's queue, 16,384.
pub const MAX_EVENTS_PER_READ: usize = 100_000;

/// The events that a caller wants from a watch.
#[derive(Clone, Copy, Debug)]
pub struct Interest<'a> {
    pub changes: EventMask,
    /// Further changes that matter for only one name in the directory. Without this, a flood in a
    /// directory would be copied to every beacon that watches one of its files.
    pub for_name: Option<(&'a OsStr, EventMask)>,
    pub flags: WatchMask,
}

/// The union of all the interests that one beacon has had in one watch.
#[derive(Debug)]
struct Listener {
    inbox: Arc<Inbox>,
    changes: EventMask,
    names: Vec<Box<OsStr>>,
    changes_for_names: EventMask,
}

impl Listener {
    fn wants(&self, change: EventMask, name: &OsStr) -> bool {
        self.changes.intersects(change)
            || (self.changes_for_names.intersects(change)
                && self.names.iter().any(|wanted| **wanted == *name))
    }

    fn add(&mut self, interest: Interest) {
        self.changes |= interest.changes;
        if let Some((name, changes)) = interest.for_name {
            self.changes_for_names |= changes;
            if !self.names.iter().any(|known| **known == *name) {
                self.names.push(name.into());
            }
        }
    }
}

#[derive(Debug)]
struct Watch {
    descriptor: WatchDescriptor,
    /// The kernel is known to have this watch.
    is_alive: bool,
    listeners: Vec<Listener>,
}

impl Watch {
    fn listener(&mut self, inbox: &Arc<Inbox>) -> &mut Listener {
        let mut known = self.listeners.iter();
        let index = known.position(|listener| Arc::ptr_eq(&listener.inbox, inbox));
        let index = index.unwrap_or_else(|| {
            self.listeners.push(Listener {
                inbox: Arc::clone(inbox),
                changes: ALWAYS_SENT,
                names: Vec::new(),
                changes_for_names: EventMask::empty(),
            });
            self.listeners.len() - 1
        });
        &mut self.listeners[index]
    }
}

#[derive(Debug, Default)]
struct Routes {
    inboxes: Vec<Arc<Inbox>>,
    watches: HashMap<WatchId, Watch>,
    /// Grows whenever a watch ends.
    endings: u64,
}

impl Routes {
    fn deliver(&mut self, event: &Event<&OsStr>) {
        if event.mask.contains(EventMask::Q_OVERFLOW) {
            for inbox in &self.inboxes {
                inbox.push(KernelEvent::overflow());
            }
            return;
        }
        let has_ended = event.mask.contains(EventMask::IGNORED);
        self.endings += u64::from(has_ended);
        let (id, name) = (
            event.wd.get_watch_descriptor_id(),
            event.name.unwrap_or_default(),
        );
        let Some(watch) = self.watches.get_mut(&id) else {
            return;
        };
        watch.is_alive &= !has_ended;
        for listener in &watch.listeners {
            if listener.wants(event.mask, name) {
                listener.inbox.push(KernelEvent {
                    watch: id,
                    change: event.mask,
                    cookie: event.cookie,
                    name: name.into(),
                });
            }
        }
    }
}

#[derive(Debug)]
struct State {
    inotify: PrivateFd<Inotify>,
    buffer: Vec<u8>,
    routes: Routes,
}

impl State {
    fn read(&mut self, max_events: usize) -> bool {
        let mut count = 0;
        while count < max_events {
            let Ok(batch) = self.inotify.read_events(&mut self.buffer) else {
                // The descriptor is non-blocking and the buffer holds any event, so an error means
                // an empty queue.
                return true;
            };
            for event in batch {
                self.routes.deliver(&event);
                count += 1;
            }
        }
        false
    }

    fn remove_listener(&mut self, id: WatchId, inbox: &Arc<Inbox>) {
        let Some(watch) = self.routes.watches.get_mut(&id) else {
            return;
        };
        watch
            .listeners
            .retain(|listener| !Arc::ptr_eq(&listener.inbox, inbox));
        if watch.listeners.is_empty()
            && let Some(watch) = self.routes.watches.remove(&id)
        {
            self.routes.endings += 1;
            // This fails if the inode was deleted, which has already removed the watch.
            let _ = self.inotify.watches().remove(watch.descriptor);
        }
    }
}

#[derive(Debug)]
pub struct Instance(Mutex<State>);

impl Instance {
    pub fn open() -> io::Result<Self> {
        Ok(Self(Mutex::new(State {
            inotify: PrivateFd::create(Inotify::init)?,
            buffer: vec![0; BUFFER_BYTES],
            routes: Routes::default(),
        })))
    }

    pub fn with_descriptor<T>(&self, function: impl FnOnce(BorrowedFd) -> T) -> T {
        function(lock(&self.0).inotify.as_fd())
    }

    pub fn add_inbox(&self, inbox: &Arc<Inbox>) {
        lock(&self.0).routes.inboxes.push(Arc::clone(inbox));
    }

    pub fn remove_inbox(&self, inbox: &Arc<Inbox>) {
        let inboxes = &mut lock(&self.0).routes.inboxes;
        inboxes.retain(|other| !Arc::ptr_eq(other, inbox));
    }

    /// Sends the events of the inode that is at `path` now to `inbox`, until [`Self::unwatch`].
    ///
    /// A watch's mask only ever grows (`IN_MASK_ADD`), because the kernel can drop an event while
    /// it replaces a mask.
    pub fn watch(
        &self,
        path: &Path,
        interest: Interest,
        inbox: &Arc<Inbox>,
    ) -> io::Result<WatchId> {
        let for_name = interest.for_name.map(|(_, changes)| changes);
        let changes = interest.changes | for_name.unwrap_or(EventMask::empty());
        let mask = WatchMask::from_bits_truncate(changes.bits()) | interest.flags;
        let path = ShortPath::to(path)?;
        // The lookup of `path` can hang, so it runs without the lock. Another beacon may then
        // remove the very watch that the kernel returns. If any watch has ended meanwhile, ours is
        // in doubt until the kernel returns it again, now that its listener protects it.
        let mut in_doubt = None;
        loop {
            let (mut kernel, endings) = {
                let state = lock(&self.0);
                (state.inotify.watches(), state.routes.endings)
            };
            let added = kernel.add(&*path, mask | WatchMask::MASK_ADD);
            let mut state = lock(&self.0);
            let id = added
                .as_ref()
                .ok()
                .map(WatchDescriptor::get_watch_descriptor_id);
            if let Some(other) = in_doubt.filter(|&other| Some(other) != id) {
                state.remove_listener(other, inbox);
            }
            let descriptor = added?;
            let id = descriptor.get_watch_descriptor_id();
            if state.routes.inboxes.len() > 1 && state.routes.watches.contains_key(&id) {
                // The queued events of this watch may be from before this beacon's time.
                state.read(MAX_EVENTS_PER_READ);
            }
            let is_certain = in_doubt == Some(id) || state.routes.endings == endings;
            let watch = state.routes.watches.entry(id).or_insert_with(|| Watch {
                descriptor,
                is_alive: false,
                listeners: Vec::with_capacity(1),
            });
            watch.listener(inbox).add(interest);
            watch.is_alive |= is_certain;
            if watch.is_alive {
                return Ok(id);
            }
            in_doubt = Some(id);
        }
    }

    pub fn unwatch(&self, id: WatchId, inbox: &Arc<Inbox>) {
        lock(&self.0).remove_listener(id, inbox);
    }

    /// Moves about `max_events` at most from the kernel's queue to the inboxes. Returns whether
    /// that queue is now empty.
    pub fn read(&self, max_events: usize) -> bool {
        lock(&self.0).read(max_events)
    }
}
