//! An inotify(7) instance with reference-counted watches.
//!
//! The kernel keeps one watch for each inode, but several rules or paths can lead to the same
//! inode. So each watch has a list of subscribers, and is removed when the last one releases it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use super::long_path::ShortPath;
use crate::sys::fork::PrivateFd;

/// A watch descriptor. An inode has one, however many paths lead to it.
pub type WatchId = i32;

const BUFFER_BYTES: usize = 64 * 1024;
/// Ends a read that a flood of events would keep going. It is well above the default size of the
/// kernel's queue, 16,384.
const MAX_EVENTS_PER_READ: usize = 100_000;

#[derive(Debug)]
pub struct KernelEvent {
    pub watch: WatchId,
    pub change: EventMask,
    /// Equal in the two halves of a rename.
    pub cookie: u32,
    /// Empty if the watched inode itself changed.
    pub name: Box<OsStr>,
}

#[derive(Debug)]
struct Watch<Subscriber> {
    descriptor: WatchDescriptor,
    subscribers: Vec<Subscriber>,
}

#[derive(Debug)]
pub struct InotifyInstance<Subscriber> {
    inotify: PrivateFd<Inotify>,
    watches: HashMap<WatchId, Watch<Subscriber>>,
    buffer: Vec<u8>,
}

impl<Subscriber: PartialEq> InotifyInstance<Subscriber> {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            inotify: PrivateFd::create(Inotify::init)?,
            watches: HashMap::new(),
            buffer: vec![0; BUFFER_BYTES],
        })
    }

    /// Watches the inode that is at `path` now. Each successful call needs one [`Self::release`].
    ///
    /// A watch's mask only ever grows (`IN_MASK_ADD`), because the kernel can drop an event while
    /// it replaces a mask.
    pub fn watch(
        &mut self,
        path: &Path,
        changes: EventMask,
        flags: WatchMask,
        subscriber: Subscriber,
    ) -> io::Result<WatchId> {
        let mask = WatchMask::from_bits_truncate(changes.bits()) | flags | WatchMask::MASK_ADD;
        let descriptor = self.inotify.watches().add(&*ShortPath::to(path)?, mask)?;
        let id = descriptor.get_watch_descriptor_id();
        let watch = self.watches.entry(id).or_insert_with(|| Watch {
            descriptor,
            subscribers: Vec::with_capacity(1),
        });
        watch.subscribers.push(subscriber);
        Ok(id)
    }

    pub fn release(&mut self, id: WatchId, subscriber: &Subscriber) {
        let Some(watch) = self.watches.get_mut(&id) else {
            return;
        };
        if let Some(index) = watch
            .subscribers
            .iter()
            .position(|other| other == subscriber)
        {
            watch.subscribers.remove(index);
        }
        if watch.subscribers.is_empty()
            && let Some(watch) = self.watches.remove(&id)
        {
            // This fails if the inode was deleted, which has already removed the watch.
            let _ = self.inotify.watches().remove(watch.descriptor);
        }
    }

    pub fn watch_count(&self) -> usize {
        self.watches.len()
    }

    pub fn subscribers(&self, id: WatchId) -> &[Subscriber] {
        self.watches
            .get(&id)
            .map_or(&[], |watch| &watch.subscribers)
    }

    /// Appends the kernel's queued events to `events`. Returns whether the kernel's queue is now
    /// empty.
    pub fn read(&mut self, events: &mut Vec<KernelEvent>) -> bool {
        while events.len() < MAX_EVENTS_PER_READ {
            let Ok(batch) = self.inotify.read_events(&mut self.buffer) else {
                // The descriptor is non-blocking and the buffer holds any event, so an error means
                // an empty queue.
                return true;
            };
            events.extend(batch.map(|event| KernelEvent {
                watch: event.wd.get_watch_descriptor_id(),
                change: event.mask,
                cookie: event.cookie,
                name: event.name.unwrap_or_default().into(),
            }));
        }
        false
    }
}

impl<Subscriber> AsFd for InotifyInstance<Subscriber> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
