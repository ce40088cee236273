//! The body store: keeps bodies in memory up to a threshold, and spools the excess to disk.
//!
//! Background threads do all the disk I/O, so a slow disk delays only the bodies that are on it.
//! The writer thread spools the oldest body first, which most likely belongs to a slow peer or
//! waits in a long queue.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::body::{Body, Chunk, SpoolQueue};
use super::memory::Meter;
use super::spool::BodySpool;
use crate::request::broker::peer_id::PeerId;
use crate::sys;
use crate::sys::fork::lock;

/// How many finished disk reads can wait for the event loop. This bounds their memory, and the time
/// that one turn of the loop spends on them.
const MAX_LOADED: usize = 2;
/// How often the writer returns unused disk space to the file system.
const RELEASE_INTERVAL: Duration = Duration::from_secs(1);
/// How soon the writer tries again after a failure.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// This many of a cursor's first disk reads ignore its deadline. They reveal the request's sender,
/// which decides the priority of the remaining reads.
const URGENT_LOADS: usize = 3;

/// Where a reader thread leaves the result of a `Load`.
type Loaded = Mutex<Option<io::Result<Arc<Chunk>>>>;

/// An order to a reader thread: read a part of `body` from disk for `peer`.
#[derive(Debug)]
struct Load {
    /// The earliest deadline is served first. Loads without a deadline precede all others, in the
    /// order of their arrival.
    deadline: Option<Instant>,
    peer: PeerId,
    body: Body,
    offset: usize,
    size: usize,
    /// Dangles once the cursor is dropped, which cancels the load.
    result: Weak<Loaded>,
}

#[derive(Debug)]
struct Shared {
    requests: Meter,
    replies: Meter,
    queue: Arc<SpoolQueue>,
    /// Bodies go to disk while more memory than this is in use.
    threshold: usize,
    is_writing: AtomicBool,
    error: Mutex<Option<io::Error>>,
    /// An eventfd that wakes the event loop.
    waker: OwnedFd,
}

impl Shared {
    fn is_over_threshold(&self) -> bool {
        self.requests.get() + self.replies.get() > self.threshold
    }

    fn wake(&self) {
        // The write fails only if the counter is full, and then the loop wakes anyway.
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }
}

/// The store's threads end after it is dropped. Nothing joins them, because a disk can hang.
#[derive(Debug)]
pub struct Store {
    shared: Arc<Shared>,
    disk: Meter,
    writer: SyncSender<()>,
    /// Requests and replies each have a reader thread, so that no request waits behind thousands of
    /// slow downloads.
    request_reader: Sender<Load>,
    reply_reader: Sender<Load>,
    loaded: Receiver<PeerId>,
}

impl AsFd for Store {
    /// Readable once a thread has freed memory or finished a read.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.waker.as_fd()
    }
}

impl Store {
    pub fn start(threshold: usize, folders: Vec<PathBuf>, disk_limit: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            requests: Meter::default(),
            replies: Meter::default(),
            queue: Arc::default(),
            threshold,
            is_writing: AtomicBool::new(false),
            error: Mutex::default(),
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let disk = Meter::default();
        let spool = BodySpool::new(folders, disk_limit, disk.clone());
        let (writer, wakeups) = mpsc::sync_channel(1);
        let (done, loaded) = mpsc::sync_channel(MAX_LOADED);
        let for_writer = Arc::clone(&shared);
        sys::thread::spawn("spool-writer", move || {
            run_writer(&for_writer, spool, &wakeups);
        })?;
        let start_reader = || {
            let (shared, done, (reader, loads)) =
                (Arc::clone(&shared), done.clone(), mpsc::channel());
            sys::thread::spawn("spool-reader", move || run_reader(&shared, &loads, &done))
                .map(|_| reader)
        };
        Ok(Self {
            request_reader: start_reader()?,
            reply_reader: start_reader()?,
            shared,
            disk,
            writer,
            loaded,
        })
    }

    pub fn requests(&self) -> &Meter {
        &self.shared.requests
    }

    pub fn replies(&self) -> &Meter {
        &self.shared.replies
    }

    pub fn disk_used(&self) -> usize {
        self.disk.get()
    }

    pub fn new_request(&self) -> Body {
        Body::new(&self.shared.requests, &self.shared.queue)
    }

    pub fn new_reply(&self) -> Body {
        Body::new(&self.shared.replies, &self.shared.queue)
    }

    /// A reply that comes from the broker itself, not from a worker.
    pub fn short_reply(&self, bytes: &[u8]) -> Body {
        self.new_reply().filled_with(bytes)
    }

    pub fn request_cursor(&self, body: Body, peer: PeerId) -> Cursor {
        Cursor::new(body, peer, self.request_reader.clone())
    }

    pub fn reply_cursor(&self, body: Body, peer: PeerId) -> Cursor {
        Cursor::new(body, peer, self.reply_reader.clone())
    }

    /// Wakes the writer thread if memory use is above the threshold. Call it after bodies have
    /// grown.
    pub fn spool_excess(&self) {
        if self.shared.is_over_threshold() {
            // If the channel is full, a wake-up is already pending.
            let _ = self.writer.try_send(());
        }
    }

    /// Whether bodies are moving to disk right now, so that waiting would free memory.
    pub fn is_writing(&self) -> bool {
        self.shared.is_writing.load(Ordering::Relaxed)
    }

    pub fn take_error(&self) -> Option<io::Error> {
        lock(&self.shared.error).take()
    }

    /// The peers whose disk reads have finished. Call it when the store's descriptor is readable.
    pub fn take_loaded(&self) -> Vec<PeerId> {
        // The read fails only if the eventfd's counter is already zero.
        let _ = rustix::io::read(&self.shared.waker, &mut [0; 8]);
        // A disk read that finishes from here on signals the eventfd again.
        self.loaded.try_iter().take(MAX_LOADED).collect()
    }
}

fn run_writer(shared: &Shared, mut spool: BodySpool, wakeups: &Receiver<()>) {
    let mut released_at = Instant::now();
    while wakeups.recv_timeout(RELEASE_INTERVAL) != Err(RecvTimeoutError::Disconnected) {
        let mut has_failed = false;
        while !has_failed
            && shared.is_over_threshold()
            && let Some(body) = shared.queue.oldest()
        {
            shared.is_writing.store(true, Ordering::Relaxed);
            has_failed = !body.spool(&mut spool, |error| *lock(&shared.error) = Some(error));
            if !has_failed {
                shared.wake();
            }
        }
        shared.is_writing.store(false, Ordering::Relaxed);
        if released_at.elapsed() >= RELEASE_INTERVAL {
            spool.release_space();
            released_at = Instant::now();
        }
        if has_failed {
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

fn run_reader(shared: &Shared, loads: &Receiver<Load>, done: &SyncSender<PeerId>) {
    let (mut queue, mut count) = (BTreeMap::new(), 0u64);
    loop {
        let first = queue.is_empty().then(|| loads.recv().ok());
        for load in first.flatten().into_iter().chain(loads.try_iter()) {
            count += 1;
            queue.insert((load.deadline, count), load);
        }
        let Some((_, load)) = queue.pop_first() else {
            return;
        };
        let Some(result) = load.result.upgrade() else {
            continue;
        };
        *lock(&result) = Some(load.body.load(load.offset, load.size));
        // While this clone exists, the body cannot free the parts that have been sent.
        drop(load.body);
        if done.send(load.peer).is_err() {
            return;
        }
        shared.wake();
    }
}

/// A non-blocking reader of one body. It leaves disk reads to a reader thread.
#[derive(Debug)]
pub struct Cursor {
    body: Body,
    peer: PeerId,
    reader: Sender<Load>,
    chunk: Option<Arc<Chunk>>,
    loading: Option<Arc<Loaded>>,
    loads: usize,
    deadline: Option<(Instant, Arc<AtomicBool>)>,
}

impl Cursor {
    fn new(body: Body, peer: PeerId, reader: Sender<Load>) -> Self {
        Self {
            body,
            peer,
            reader,
            chunk: None,
            loading: None,
            loads: 0,
            deadline: None,
        }
    }

    /// Queues this cursor's disk reads behind those with an earlier deadline or none, until
    /// `is_urgent` is set.
    pub fn set_deadline(&mut self, deadline: Instant, is_urgent: Arc<AtomicBool>) {
        self.deadline = Some((deadline, is_urgent));
    }

    pub fn body(&self) -> &Body {
        &self.body
    }

    /// Returns some bytes from `offset` on, which must be within the body.
    ///
    /// If those bytes are on disk, this starts a read of up to `load_size` bytes, and is pending
    /// until [`Store::take_loaded`] returns the cursor's peer.
    pub fn poll_at(&mut self, offset: usize, load_size: usize) -> Poll<io::Result<&[u8]>> {
        if let Some(loading) = &self.loading {
            let Some(loaded) = lock(loading).take() else {
                return Poll::Pending;
            };
            self.loading = None;
            self.chunk = Some(loaded?);
        }
        let held = self
            .chunk
            .take()
            .filter(|chunk| chunk.range().contains(&offset));
        if let Some(chunk) = held.or_else(|| self.body.chunk_at(offset)) {
            return Poll::Ready(Ok(self.chunk.insert(chunk).from(offset)));
        }
        self.loads += 1;
        let deadline = self.deadline.as_ref().filter(|(_, is_urgent)| {
            self.loads > URGENT_LOADS && !is_urgent.load(Ordering::Relaxed)
        });
        let load = Load {
            deadline: deadline.map(|&(deadline, _)| deadline),
            peer: self.peer,
            body: self.body.clone(),
            offset,
            size: load_size,
            result: Arc::downgrade(self.loading.insert(Arc::default())),
        };
        match self.reader.send(load) {
            Ok(()) => Poll::Pending,
            Err(_) => Poll::Ready(Err(io::Error::other("the spool's reader has ended"))),
        }
    }

    pub fn is_loading(&self) -> bool {
        self.loading.is_some()
    }

    /// Drops the chunk that was last read, so that a cursor takes no memory while it waits.
    pub fn release(&mut self) {
        self.chunk = None;
    }
}
