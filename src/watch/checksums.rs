//! One beacon's queue of files to checksum. A task of its own reads them, so that a slow read holds
//! up neither the worker nor the minion's loop.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::os::checksum::{self, Checksum};
use super::os::disk::{self, Stamp};
use super::pool::{NextStep, Task};
use crate::sys::fork::lock;

/// After this long on one file, the reader counts as stuck.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CACHED: usize = 1024;

/// Empty until the file has been read. Dropping it cancels the request.
pub type Outcome = OnceLock<io::Result<Option<Checksum>>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub path: PathBuf,
    pub follows_links: bool,
    /// The event is only a read of the file, so an earlier checksum may still hold.
    pub may_reuse: bool,
}

#[derive(Debug, Default)]
struct Queue {
    order: VecDeque<Request>,
    /// The requests that have not been started. A further event for the same file shares one.
    outcomes: HashMap<Request, Weak<Outcome>>,
    reading_since: Option<Instant>,
}

#[derive(Debug)]
pub struct Checksums {
    queue: Arc<Mutex<Queue>>,
    task: Arc<Task>,
}

impl Checksums {
    /// `on_outcome` is woken after each file.
    pub fn new(on_outcome: Waker) -> io::Result<Self> {
        let queue = Arc::default();
        let mut reader = Reader {
            queue: Arc::clone(&queue),
            on_outcome,
            cache: HashMap::new(),
        };
        let task = Task::new(move |_| reader.read_next())?;
        Ok(Self { queue, task })
    }

    /// Queues `request`, which waits for [`Self::start`].
    pub fn request(&self, request: Request) -> Arc<Outcome> {
        let mut queue = lock(&self.queue);
        if let Some(outcome) = queue.outcomes.get(&request).and_then(Weak::upgrade) {
            return outcome;
        }
        let outcome = Arc::default();
        if queue
            .outcomes
            .insert(request.clone(), Arc::downgrade(&outcome))
            .is_none()
        {
            queue.order.push_back(request);
        }
        outcome
    }

    pub fn start(&self) {
        if !lock(&self.queue).order.is_empty() {
            Arc::clone(&self.task).wake();
        }
    }

    pub fn is_stuck(&self) -> bool {
        let since = lock(&self.queue).reading_since;
        since.is_some_and(|since| since.elapsed() > READ_TIMEOUT)
    }
}

struct Reader {
    queue: Arc<Mutex<Queue>>,
    on_outcome: Waker,
    cache: HashMap<PathBuf, Checksum>,
}

impl Reader {
    fn read_next(&mut self) -> NextStep {
        let mut queue = lock(&self.queue);
        let Some(request) = queue.order.pop_front() else {
            *queue = Queue::default();
            return NextStep::WhenWoken;
        };
        if let Some(outcome) = queue
            .outcomes
            .remove(&request)
            .and_then(|weak| weak.upgrade())
        {
            queue.reading_since = Some(Instant::now());
            drop(queue);
            outcome.get_or_init(|| self.read(&request));
            lock(&self.queue).reading_since = None;
            self.on_outcome.wake_by_ref();
        }
        NextStep::Soon
    }

    fn read(&mut self, request: &Request) -> io::Result<Option<Checksum>> {
        let path: &Path = &request.path;
        if request.may_reuse
            && let Some(known) = self.cache.get(path)
            && Stamp::of(&disk::stat(path, request.follows_links)?) == Stamp::of(&known.meta)
        {
            return Ok(Some(known.clone()));
        }
        self.cache.remove(path);
        let found = checksum::compute(path, request.follows_links)?;
        if let Some(found) = found.as_ref().filter(|_| request.may_reuse) {
            if self.cache.len() >= MAX_CACHED {
                self.cache.clear();
            }
            if Stamp::if_settled(&found.meta).is_some() {
                self.cache.insert(path.into(), found.clone());
            }
        }
        Ok(found)
    }
}
