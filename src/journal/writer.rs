//! The thread that keeps the journal's file in step with its contents.
//!
//! It appends the changes, and rewrites the file once most of it is obsolete (log compaction). An
//! event that is confirmed between two flushes is never written.

use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::contents::{Contents, Ending};
use super::file::JournalFile;
use super::record::Record;
use crate::sys;
use crate::sys::fork::lock;

/// How long a change may stay unsaved.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// The file is compacted when it exceeds twice the size of the contents by this many bytes.
const SLACK: u64 = 32 * 1024;
/// Each retry after a failure rewrites the whole file. They are spaced to this many bytes a second.
const RETRY_RATE: u64 = 4 << 20;

/// What the thread shares with the journal's users.
#[derive(Debug, Default)]
pub struct Shared {
    pub contents: Mutex<Contents>,
    control: Mutex<Control>,
    control_changed: Condvar,
}

#[derive(Debug, Default)]
struct Control {
    is_running: bool,
    /// The last flush failed, so nobody should wait for the next.
    is_failing: bool,
    flushes_requested: u64,
    flushes_served: u64,
    /// Set to stop the thread. For a clean ending, it flushes first.
    ending: Option<Ending>,
}

impl Control {
    fn has_request(&self) -> bool {
        self.is_running && !self.is_failing && self.flushes_served < self.flushes_requested
    }
}

impl Shared {
    pub fn request_flush(&self) {
        self.update(|control| control.flushes_requested += 1);
    }

    pub fn wait_for_flush(&self, timeout: Duration) {
        self.wait_while(timeout, Control::has_request);
    }

    pub fn stop(&self, ending: Ending, timeout: Duration) {
        self.update(|control| control.ending = control.ending.or(Some(ending)));
        self.wait_while(timeout, |control| control.is_running);
    }

    fn update(&self, change: impl FnOnce(&mut Control)) {
        change(&mut lock(&self.control));
        self.control_changed.notify_all();
    }

    fn wait_while(&self, timeout: Duration, condition: impl Fn(&Control) -> bool) {
        let (control, changed) = (lock(&self.control), &self.control_changed);
        drop(changed.wait_timeout_while(control, timeout, |control| condition(control)));
    }
}

pub fn start(shared: Arc<Shared>, file: JournalFile) -> io::Result<()> {
    shared.update(|control| control.is_running = true);
    let writer = Writer {
        file,
        is_behind: false,
    };
    sys::thread::spawn("beacon-journal", move || {
        writer.run(&shared);
        shared.update(|control| control.is_running = false);
    })
    .map(drop)
}

pub fn in_use(file: &JournalFile) -> String {
    format!(
        "{file} is in use by another minion with the same id, so a restart loses this minion's \
         undelivered events"
    )
}

struct Writer {
    file: JournalFile,
    /// A write has failed, so the file lacks changes that count as saved.
    is_behind: bool,
}

impl Writer {
    fn run(mut self, shared: &Shared) {
        loop {
            let control = lock(&shared.control);
            let (request, ending) = (control.flushes_requested, control.ending);
            drop(control);
            if ending.is_some_and(|ending| ending != Ending::Clean) {
                return;
            }
            let flushed = self.flush(shared, ending.is_some());
            self.is_behind = flushed.is_err();
            let mut pause = FLUSH_INTERVAL;
            if let Err(error) = flushed {
                let mut contents = lock(&shared.contents);
                if error.kind() == io::ErrorKind::WouldBlock {
                    return contents.warn(in_use(&self.file));
                }
                contents.warn(format!(
                    "{} cannot be written. Events are still sent, but a restart may lose those \
                     that wait: {error}",
                    self.file
                ));
                pause += Duration::from_secs(contents.size() as u64 / RETRY_RATE);
            }
            if ending.is_some() {
                return;
            }
            shared.update(|control| {
                (control.flushes_served, control.is_failing) = (request, self.is_behind);
            });
            shared.wait_while(pause, |control| {
                control.ending.is_none() && !control.has_request()
            });
        }
    }

    fn flush(&mut self, shared: &Shared, is_last: bool) -> io::Result<()> {
        let is_unusable = self.is_behind || !self.file.is_open() || self.file.is_deleted();
        let mut contents = lock(&shared.contents);
        let rewrites = is_unusable
            || contents.needs_rewrite()
            || self.file.size() > 2 * contents.size() as u64 + SLACK;
        let mut records = if rewrites {
            contents.snapshot()
        } else {
            contents.changes()
        };
        if records.is_empty() && !self.file.is_open() {
            return Ok(());
        }
        records.extend((is_last && contents.is_complete()).then_some(Record::Closed));
        drop(contents);
        if rewrites {
            // An empty file would read as one that could not be written.
            records.insert(0, Record::Opened);
            self.file.rewrite(&records)
        } else if records.is_empty() {
            Ok(())
        } else {
            self.file.append(&records)
        }
    }
}
