//! The beacons' journal: each beacon's events that no master has confirmed, and small named states.
//!
//! [`Contents`] holds all that in memory. A [`Journal`] owns them, and has one thread that keeps a
//! file in step with them, so that they outlive the process. No caller but [`Journal::open`] touches
//! the disk, and a disk that fails costs nothing while the process lives.
//!
//! | Module | Job |
//! |---|---|
//! | `writer` | The thread, which decides when to append to the file and when to rewrite it |
//! | `file` | The file and its lock |
//! | `contents` | The queues and states, and which of their changes are not saved |
//! | `record` | The file's format |

mod contents;
mod file;
mod record;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

pub use contents::{Contents, Ending};
pub use record::Binary;

use self::file::JournalFile;
use self::writer::Shared;
use crate::sys::fork::lock;

/// How long a stop waits for the disk.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a batch waits for the disk to record that the previous one was confirmed.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Journal {
    shared: Arc<Shared>,
    previous_ending: Ending,
}

impl Journal {
    /// A journal without a file.
    pub fn in_memory() -> Self {
        Self {
            shared: Arc::default(),
            previous_ending: Ending::Clean,
        }
    }

    /// Loads the journal in `folder`, which is not created until there is something to save.
    /// Fails only if no thread can be started.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let mut journal = Self::in_memory();
        let mut file = JournalFile::new(folder);
        let mut contents = journal.contents();
        let mut ending = Ending::Clean;
        match file.load() {
            Ok(None) => {}
            Ok(Some(bytes)) => {
                (*contents, ending) = Contents::replay(&bytes);
                if ending == Ending::Damaged {
                    contents.warn(format!(
                        "{file} is damaged. Its readable events are sent, and others may be lost"
                    ));
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                contents.warn(writer::in_use(&file));
                drop(contents);
                return Ok(journal);
            }
            Err(error) => {
                ending = Ending::Damaged;
                contents.warn(format!(
                    "{file} cannot be read, so its events are lost: {error}"
                ));
            }
        }
        drop(contents);
        journal.previous_ending = ending;
        writer::start(Arc::clone(&journal.shared), file)?;
        Ok(journal)
    }

    /// How the last process left the file.
    pub fn previous_ending(&self) -> Ending {
        self.previous_ending
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.shared.contents)
    }

    /// A handle that adds copies of events to `queue`, up to `max_bytes`.
    pub fn mirror(&self, queue: &str, max_bytes: usize) -> Mirror {
        Mirror {
            shared: Arc::clone(&self.shared),
            queue: queue.into(),
            max_bytes,
        }
    }

    /// Removes the oldest `count` taken events of `queue`. If the file has them, it follows at once.
    pub fn confirm(&self, queue: &str, count: usize) {
        if self.contents().confirm(queue, count) {
            self.shared.request_flush();
        }
    }

    /// Waits briefly until the file has every confirmation, so that a crash repeats only one batch.
    pub fn wait_for_confirmations(&self) {
        self.shared.wait_for_flush(CONFIRMATION_TIMEOUT);
    }

    /// Saves everything, records a clean ending and releases the file.
    pub fn close(&self) {
        self.shared.stop(Ending::Clean, CLOSE_TIMEOUT);
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.shared.stop(Ending::Interrupted, Duration::ZERO);
    }
}

/// Adds to a queue the copies of events that wait elsewhere. Their owner sends the originals, and
/// calls [`Contents::mark_taken`]. The copies are only sent after a restart.
#[derive(Debug)]
pub struct Mirror {
    shared: Arc<Shared>,
    queue: Arc<str>,
    max_bytes: usize,
}

impl Mirror {
    /// Returns the copy's number.
    pub fn push(&self, payload: &[u8]) -> u64 {
        lock(&self.shared.contents).push_copy(&self.queue, payload, self.max_bytes)
    }

    pub fn replace(&self, number: u64, payload: &[u8]) {
        lock(&self.shared.contents).replace_copy(&self.queue, number, payload);
    }
}
