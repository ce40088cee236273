//! The inotify instances of this process: which beacon uses which, and the thread that reads them.
//!
//! By default a user has only 128 instances, so beacons share a few once there are many. The
//! *reader* thread moves each event to its beacons' inboxes at once, and touches no file. So the
//! kernel's queues stay short even while a beacon is slow or stuck.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use super::inbox::Inbox;
use super::instance::Instance;
use crate::sys;
use crate::sys::fork::{PrivateFd, lock};
use crate::watch::shared::Shared;

/// The most instances for each [`Group`].
const MAX_FOR_FILES: usize = 8;
const MAX_FOR_DIRECTORIES: usize = 16;
/// The pause between a wake-up and the read, so that one read gets many events of a burst. To fill
/// the kernel's queue meanwhile takes two million events a second.
const BATCHING_DELAY: Duration = Duration::from_millis(8);
/// How many events the reader takes from one instance before it turns to the next.
const EVENTS_PER_TURN: usize = 16_384;
const DEFAULT_MAX_QUEUED_EVENTS: usize = 16_384;
/// An inbox holds this many times as many events as the kernel's queue.
const INBOX_FACTOR: usize = 4;

/// What a beacon watches. Floods come from directories, so those share no instance with files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Files,
    Directories,
}

#[derive(Debug)]
struct Slot {
    instance: Arc<Instance>,
    group: Group,
    beacons: usize,
}

#[derive(Debug)]
pub struct Instances {
    /// Each instance is under its index in `epoll`. The reader holds this lock while it reads, so
    /// that it never keeps an instance open.
    slots: Mutex<Vec<Option<Slot>>>,
    epoll: PrivateFd<OwnedFd>,
    max_for_files: usize,
    max_for_directories: usize,
}

impl Instances {
    /// Unless a [`Reader`] has them, they are read only when a beacon asks.
    pub fn new(max_for_files: usize, max_for_directories: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            slots: Mutex::default(),
            epoll: PrivateFd::create(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?,
            max_for_files,
            max_for_directories,
        }))
    }

    /// Gives a beacon an instance of its own if there is one to spare, or else the one with the
    /// fewest beacons. `waker` is woken when the beacon has events.
    pub fn lease(self: &Arc<Self>, group: Group, waker: Waker) -> io::Result<Lease> {
        let inbox = Arc::new(Inbox::new(max_queued_events() * INBOX_FACTOR, waker));
        let max_instances = match group {
            Group::Files => self.max_for_files,
            Group::Directories => self.max_for_directories,
        };
        let mut slots = lock(&self.slots);
        let in_group = slots.iter().flatten().filter(|slot| slot.group == group);
        if in_group.count() < max_instances
            && let Err(error) = self.open(&mut slots, group)
            && slots.iter().all(Option::is_none)
        {
            return Err(error);
        }
        let slot = slots.iter_mut().flatten();
        let slot = slot.min_by_key(|slot| (slot.group != group, slot.beacons));
        let slot = slot.expect("at least one instance is open");
        slot.beacons += 1;
        slot.instance.add_inbox(&inbox);
        Ok(Lease {
            instances: Arc::clone(self),
            instance: Arc::clone(&slot.instance),
            inbox,
        })
    }

    fn open(&self, slots: &mut Vec<Option<Slot>>, group: Group) -> io::Result<()> {
        let instance = Arc::new(Instance::open()?);
        let index = slots.iter().position(Option::is_none).unwrap_or_else(|| {
            slots.push(None);
            slots.len() - 1
        });
        let key = epoll::EventData::new_u64(index as u64);
        instance.with_descriptor(|fd| epoll::add(&*self.epoll, fd, key, epoll::EventFlags::IN))?;
        slots[index] = Some(Slot {
            instance,
            group,
            beacons: 0,
        });
        Ok(())
    }

    fn read_until(&self, stop: &OwnedFd) {
        let mut ready = Vec::with_capacity(64);
        loop {
            // A failure of either wait is a spurious wake-up.
            let mut sources = [stop, &*self.epoll].map(|fd| PollFd::new(fd, PollFlags::IN));
            let _ = poll(&mut sources, None);
            if !sources[0].revents().is_empty() {
                return;
            }
            std::thread::sleep(BATCHING_DELAY);
            let buffer = rustix::buffer::spare_capacity(&mut ready);
            let _ = epoll::wait(&*self.epoll, buffer, Some(&Timespec::default()));
            for event in ready.drain(..) {
                let index = usize::try_from(event.data.u64()).expect("each key is an index");
                if let Some(slot) = &lock(&self.slots)[index] {
                    slot.instance.read(EVENTS_PER_TURN);
                }
            }
        }
    }
}

/// The instances of this process, with the thread that reads them. Dropping it ends that thread.
#[derive(Debug)]
pub struct Reader {
    pub instances: Arc<Instances>,
    stop: Arc<PrivateFd<OwnedFd>>,
}

impl Reader {
    pub fn shared() -> io::Result<Arc<Self>> {
        static READER: Shared<Reader> = Shared::new();
        READER.get_or_create(|| {
            let reader = Self {
                instances: Instances::new(MAX_FOR_FILES, MAX_FOR_DIRECTORIES)?,
                stop: Arc::new(PrivateFd::create(|| {
                    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
                })?),
            };
            let (instances, stop) = (Arc::clone(&reader.instances), Arc::clone(&reader.stop));
            sys::thread::spawn("hotpath-watch", move || instances.read_until(&stop))?;
            Ok(reader)
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // The write fails only if the counter is full, and this is the only write.
        let _ = rustix::io::write(&**self.stop, &1_u64.to_ne_bytes());
    }
}

fn max_queued_events() -> usize {
    let text = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap_or_default();
    text.trim().parse().unwrap_or(DEFAULT_MAX_QUEUED_EVENTS)
}

/// One beacon's use of an instance. The last one to be dropped closes the instance.
#[derive(Debug)]
pub struct Lease {
    instances: Arc<Instances>,
    pub instance: Arc<Instance>,
    pub inbox: Arc<Inbox>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.instance.remove_inbox(&self.inbox);
        for place in lock(&self.instances.slots).iter_mut() {
            let slot = place.as_mut();
            if let Some(slot) = slot.filter(|slot| Arc::ptr_eq(&slot.instance, &self.instance)) {
                slot.beacons -= 1;
                if slot.beacons == 0 {
                    // Closing would not do this while a child that is being forked has a copy.
                    let epoll = &*self.instances.epoll;
                    let _ = self.instance.with_descriptor(|fd| epoll::delete(epoll, fd));
                    *place = None;
                }
            }
        }
    }
}
