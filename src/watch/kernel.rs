//! One inotify instance, whose watches may each have several users.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use super::long_path::ShortPath;
use crate::sys::fork::PrivateFd;

/// The kernel's number for a watch: one for each inode, however many paths lead there.
pub type WatchId = i32;

const BUFFER_BYTES: usize = 64 * 1024;
/// Ends a read that a flood would keep going, well above the kernel's default of 16,384.
const MOST_EVENTS_IN_A_READ: usize = 100_000;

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
struct Watch<User> {
    descriptor: WatchDescriptor,
    users: Vec<User>,
}

#[derive(Debug)]
pub struct Kernel<User> {
    inotify: PrivateFd<Inotify>,
    watches: HashMap<WatchId, Watch<User>>,
    buffer: Vec<u8>,
}

impl<User: PartialEq> Kernel<User> {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            inotify: PrivateFd::create(Inotify::init)?,
            watches: HashMap::new(),
            buffer: vec![0; BUFFER_BYTES],
        })
    }

    /// Watches what is at `path` now. Each call needs one [`Self::release`].
    ///
    /// A watch's mask only ever grows: the kernel can drop an event while it replaces one.
    pub fn watch(
        &mut self,
        path: &Path,
        changes: EventMask,
        flags: WatchMask,
        user: User,
    ) -> io::Result<WatchId> {
        let mask = WatchMask::from_bits_truncate(changes.bits()) | flags | WatchMask::MASK_ADD;
        let descriptor = self.inotify.watches().add(&*ShortPath::to(path)?, mask)?;
        let id = descriptor.get_watch_descriptor_id();
        let watch = self.watches.entry(id).or_insert_with(|| Watch {
            descriptor,
            users: Vec::with_capacity(1),
        });
        watch.users.push(user);
        Ok(id)
    }

    pub fn release(&mut self, id: WatchId, user: &User) {
        let Some(watch) = self.watches.get_mut(&id) else {
            return;
        };
        if let Some(index) = watch.users.iter().position(|other| other == user) {
            watch.users.remove(index);
        }
        if watch.users.is_empty()
            && let Some(watch) = self.watches.remove(&id)
        {
            // This fails if the inode is gone, and the watch with it.
            let _ = self.inotify.watches().remove(watch.descriptor);
        }
    }

    pub fn watches(&self) -> usize {
        self.watches.len()
    }

    pub fn users(&self, id: WatchId) -> &[User] {
        self.watches.get(&id).map_or(&[], |watch| &watch.users)
    }

    /// Appends all that the kernel has queued, and returns whether that left its queue empty.
    pub fn read(&mut self, events: &mut Vec<KernelEvent>) -> bool {
        while events.len() < MOST_EVENTS_IN_A_READ {
            let Ok(batch) = self.inotify.read_events(&mut self.buffer) else {
                // It cannot block and the buffer holds any event, so the queue is empty.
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

impl<User> AsFd for Kernel<User> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
