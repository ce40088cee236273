//! The kernel's events for one beacon, from the time they are read until its worker takes them.

use std::ffi::OsStr;
use std::sync::Mutex;
use std::task::Waker;

use inotify::EventMask;

use crate::sys::fork::lock;

/// A watch descriptor. An inode has one, however many paths lead to it.
pub type WatchId = i32;

#[derive(Debug)]
pub struct KernelEvent {
    pub watch: WatchId,
    pub change: EventMask,
    /// Equal in the two halves of a rename.
    pub cookie: u32,
    /// Empty if the watched inode itself changed.
    pub name: Box<OsStr>,
}

impl KernelEvent {
    pub fn overflow() -> Self {
        Self {
            watch: -1,
            change: EventMask::Q_OVERFLOW,
            cookie: 0,
            name: Box::default(),
        }
    }
}

/// A bounded queue that overflows as the kernel's does, so that a beacon which falls behind loses
/// only its own events.
#[derive(Debug)]
pub struct Inbox {
    events: Mutex<Vec<KernelEvent>>,
    bound: usize,
    waker: Waker,
}

impl Inbox {
    /// `waker` is woken whenever the inbox stops being empty.
    pub fn new(bound: usize, waker: Waker) -> Self {
        Self {
            events: Mutex::default(),
            bound,
            waker,
        }
    }

    pub fn push(&self, event: KernelEvent) {
        let mut events = lock(&self.events);
        let count = events.len();
        if count < self.bound {
            events.push(event);
        } else if count == self.bound {
            events.push(KernelEvent::overflow());
        }
        drop(events);
        if count == 0 {
            self.waker.wake_by_ref();
        }
    }

    pub fn take(&self) -> Vec<KernelEvent> {
        std::mem::take(&mut lock(&self.events))
    }
}
