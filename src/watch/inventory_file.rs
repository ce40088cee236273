//! The file of one beacon's inventory, and when it is written.
//!
//! After a crash, the beacon reports everything that differs from the file. So an old file repeats
//! events, while one that is newer than the stored events would lose some.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};

use super::inventory::Inventory;
use super::os::disk;
use super::pool::{NextStep, Task};
use super::queue::outbox::Outbox;
use super::text::quote;
use crate::sys::fork::lock;

/// The time between taking an inventory and writing it, in which its events reach the disk.
const WRITE_DELAY: Duration = Duration::from_secs(2);
/// A running beacon pauses this long after a write for each file in it, which bounds the disk's
/// load.
const PAUSE_PER_FILE: Duration = Duration::from_micros(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// What the worker shares with the task that writes.
#[derive(Debug)]
struct Writer {
    path: PathBuf,
    outbox: Arc<Mutex<Outbox>>,
    /// The inventory to write next. It is locked during a write, so writes cannot overtake each
    /// other.
    next: Mutex<Option<Inventory>>,
    is_busy: AtomicBool,
    has_failed: AtomicBool,
}

impl Writer {
    fn write_next(&self) {
        let mut next = lock(&self.next);
        if let Some(inventory) = next.take() {
            let written = inventory
                .encode()
                .and_then(|bytes| replace(&self.path, &bytes));
            self.has_failed.store(written.is_err(), Ordering::SeqCst);
            if let Err(error) = written {
                lock(&self.outbox).warn_once(format!(
                    "cannot write {} and keeps trying, so catch_up may repeat or miss changes: {error}",
                    quote(&self.path)
                ));
            }
        }
        self.is_busy.store(false, Ordering::SeqCst);
    }
}

#[derive(Debug)]
pub struct InventoryFile {
    writer: Arc<Writer>,
    task: Arc<Task>,
    /// An inventory that has been taken, and the time to write it.
    delayed: Option<(Inventory, Instant)>,
    last_write: Option<(Instant, Duration)>,
}

impl InventoryFile {
    pub fn new(path: PathBuf, outbox: Arc<Mutex<Outbox>>) -> io::Result<Self> {
        let writer = Arc::new(Writer {
            path,
            outbox,
            next: Mutex::default(),
            is_busy: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
        });
        let for_task = Arc::clone(&writer);
        let task = Task::new(move |_| {
            for_task.write_next();
            NextStep::WhenWoken
        })?;
        Ok(Self {
            writer,
            task,
            delayed: None,
            last_write: None,
        })
    }

    pub fn path(&self) -> &Path {
        &self.writer.path
    }

    /// An empty inventory if there is no file.
    pub fn read(&self) -> io::Result<Inventory> {
        match fs::read(self.path()) {
            Err(error) if disk::is_not_found(&error) => Ok(Inventory::default()),
            bytes => Inventory::decode(&bytes?),
        }
    }

    /// Whether the last inventory that was handed over is not in the file, which
    /// `saltutil.clear_cache` may also have deleted.
    pub fn is_behind(&self) -> bool {
        self.delayed.is_some()
            || self.writer.is_busy.load(Ordering::SeqCst)
            || self.writer.has_failed.load(Ordering::SeqCst)
            || !self.path().exists()
    }

    /// Whether it is time for [`Self::write_later`], given that something has changed.
    pub fn is_ready(&self) -> bool {
        let has_failed = self.writer.has_failed.load(Ordering::SeqCst);
        let least = if has_failed {
            PAUSE_AFTER_FAILURE
        } else {
            Duration::ZERO
        };
        self.delayed.is_none()
            && !self.writer.is_busy.load(Ordering::SeqCst)
            && self
                .last_write
                .is_none_or(|(at, pause)| at.elapsed() >= pause.max(least))
    }

    /// `has_events` says whether the beacon has reported anything since the previous inventory.
    pub fn write_later(&mut self, inventory: Inventory, has_events: bool) {
        // With no file, a crash would lose more than with one that is ahead.
        let delay = if has_events && self.path().exists() {
            WRITE_DELAY
        } else {
            Duration::ZERO
        };
        self.delayed = Some((inventory, Instant::now() + delay));
    }

    /// Starts the delayed write in the background, if its time has come.
    pub fn write_if_due(&mut self) {
        if let Some((inventory, _)) = self.delayed.take_if(|(_, at)| *at <= Instant::now()) {
            let files = inventory.file_count().try_into().unwrap_or(u32::MAX);
            self.last_write = Some((Instant::now(), PAUSE_PER_FILE * files));
            self.writer.is_busy.store(true, Ordering::SeqCst);
            *lock(&self.writer.next) = Some(inventory);
            Arc::clone(&self.task).wake();
        }
    }

    pub fn write_now(self, inventory: Inventory) {
        *lock(&self.writer.next) = Some(inventory);
        self.writer.write_next();
    }

    /// Cancels any write that has not begun, and waits for one that has.
    pub fn cancel_writes(self) {
        lock(&self.writer.next).take();
    }
}

/// Replaces the file at `path` in one step. Only the owner can read it or list its folder.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
    }
    // The name is fixed, so that crashes leave at most one such file.
    let draft = path.with_extension("new");
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    let written = options
        .custom_flags(libc::O_NOFOLLOW)
        .open(&draft)
        .and_then(|mut file| {
            file.write_all(bytes)?;
            file.sync_data()?;
            fs::rename(&draft, path)
        });
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written
}
