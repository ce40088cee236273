//! One beacon's inotify watches, with reference counts.
//!
//! The kernel keeps one watch for each inode, but several rules or paths can lead to the same
//! inode. So each watch has a list of subscribers, and is removed when the last one releases it.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use super::inbox::{KernelEvent, WatchId};
use super::instance::{Interest, MAX_EVENTS_PER_READ};
use super::instances::Lease;

#[derive(Debug)]
pub struct Watches<Subscriber> {
    lease: Lease,
    subscribers: HashMap<WatchId, Vec<Subscriber>>,
}

impl<Subscriber: PartialEq> Watches<Subscriber> {
    pub fn new(lease: Lease) -> Self {
        Self {
            lease,
            subscribers: HashMap::new(),
        }
    }

    /// Watches the inode that is at `path` now. Each successful call needs one [`Self::release`].
    pub fn watch(
        &mut self,
        path: &Path,
        interest: Interest,
        subscriber: Subscriber,
    ) -> io::Result<WatchId> {
        let id = self
            .lease
            .instance
            .watch(path, interest, &self.lease.inbox)?;
        let subscribers = self.subscribers.entry(id);
        subscribers
            .or_insert_with(|| Vec::with_capacity(1))
            .push(subscriber);
        Ok(id)
    }

    pub fn release(&mut self, id: WatchId, subscriber: &Subscriber) {
        let Some(subscribers) = self.subscribers.get_mut(&id) else {
            return;
        };
        if let Some(index) = subscribers.iter().position(|other| other == subscriber) {
            subscribers.remove(index);
        }
        if subscribers.is_empty() {
            self.subscribers.remove(&id);
            self.lease.instance.unwatch(id, &self.lease.inbox);
        }
    }

    pub fn watch_count(&self) -> usize {
        self.subscribers.len()
    }

    pub fn subscribers(&self, id: WatchId) -> &[Subscriber] {
        self.subscribers.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Appends this beacon's queued events to `events`. Returns whether the kernel's queue is now
    /// empty.
    pub fn read(&mut self, events: &mut Vec<KernelEvent>) -> bool {
        let is_emptied = self.lease.instance.read(MAX_EVENTS_PER_READ);
        events.append(&mut self.lease.inbox.take());
        is_emptied
    }

    /// The number of watches of the whole instance, by the kernel's count.
    #[cfg(test)]
    pub fn count_in_kernel(&self) -> usize {
        use std::os::fd::AsRawFd;

        let descriptor = self.lease.instance.with_descriptor(|fd| fd.as_raw_fd());
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).unwrap();
        info.matches("inotify wd:").count()
    }
}

impl<Subscriber> Drop for Watches<Subscriber> {
    fn drop(&mut self) {
        for &id in self.subscribers.keys() {
            self.lease.instance.unwatch(id, &self.lease.inbox);
        }
    }
}
