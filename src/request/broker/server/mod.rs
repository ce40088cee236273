//! The event loop, which moves messages between the sockets and the scheduler.
//!
//! [`Broker`] owns all the state. The files beside this one add its methods by subject, except
//! `client` and `log_throttle`, which define types of their own.

mod accept;
mod client;
mod client_io;
mod deadlines;
mod log_throttle;
mod submit;
mod worker_io;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

pub use self::client::Heartbeat;
use self::client::{Client, HANDSHAKE_TIMEOUT};
use self::log_throttle::{LogThrottle, Topic};
use super::activity::{Activity, Snapshot};
use super::classify::{Keys, Routes};
use super::limits::{MemoryLimit, READ_SIZE};
use super::net::{Connection, Endpoint};
use super::peer_id::PeerId;
use super::sched::{
    Admission, HANG_TIMEOUT, MemoryUsage, ReplyCache, RoundRobinQueue, Scheduler, Statistics,
};
use super::storage::{Store, release_free_memory};

/// How often deadlines are checked.
const TICK: Duration = Duration::from_millis(250);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const EVENTS_PER_TURN: usize = 256;
const CLIENTS_PER_TURN: usize = 16;
/// The epoll tokens of the store and of the clients' poller.
const STORE: PeerId = PeerId::MAX;
const CLIENTS: PeerId = PeerId::MAX - 1;
/// Descriptors that are reserved for workers, key files and the log, so that clients cannot use
/// them up.
const SPARE_DESCRIPTORS: usize = 64;
/// Free memory is returned to the kernel once the peak use exceeds twice the current use by this
/// much.
const MIN_RELEASED_SIZE: usize = 2 << 20;

#[derive(Debug)]
pub struct Settings {
    /// The request port.
    pub clients: Endpoint,
    /// Where each pool's workers connect.
    pub pools: Vec<Endpoint>,
    pub routes: Routes,
    pub backlog: i32,
    pub heartbeat: Option<Heartbeat>,
    /// The most bytes of requests and replies to hold in memory.
    pub memory: usize,
    /// The most bytes of requests and replies to hold on disk.
    pub disk: usize,
    /// How long a rendered pillar is cached for a late retry.
    pub keep_pillars: Duration,
    /// The folders for the spool, in order of preference: one is used only while those before it
    /// fail.
    pub spool_folders: Vec<PathBuf>,
}

#[derive(Debug)]
struct Worker {
    connection: Connection,
    pool: usize,
    pid: Option<u32>,
    opened_at: Instant,
}

/// The broker's whole state. Create it with [`Broker::bind`], and call [`Broker::turn`] in a loop.
#[derive(Debug)]
pub struct Broker {
    keys: Arc<dyn Keys>,
    routes: Arc<Routes>,
    heartbeat: Option<Heartbeat>,
    limit: MemoryLimit,
    admission: Admission,
    store: Store,
    scheduler: Scheduler,
    activity: Activity,
    log_throttle: LogThrottle,

    /// The epoll instance for the listeners, the workers, the store and `client_poller`.
    poller: OwnedFd,
    /// Clients have an epoll instance of their own, so that thousands of ready clients never delay
    /// a worker or the store.
    client_poller: OwnedFd,
    buffer: Vec<u8>,
    /// One listener for each pool, and then the request port. Their indices are the first peer ids.
    listeners: Vec<OwnedFd>,
    last_peer: PeerId,
    max_peers: usize,
    workers: BTreeMap<PeerId, Worker>,
    clients: BTreeMap<PeerId, Client>,
    /// The clients that may be closed to free a descriptor, with the time from which each may be.
    idle: BTreeSet<(Instant, PeerId)>,
    /// The latest connection of each `ZeroMQ` identity.
    identities: BTreeMap<Arc<[u8]>, PeerId>,
    /// The clients whose request is waiting for its next step of classification.
    classify_queue: RoundRobinQueue,
    /// The time that classification has taken in this turn.
    classify_time: Duration,
    /// The workers whose long replies are left unread until the disk has caught up.
    paused_workers: BTreeSet<PeerId>,

    /// The highest `footprint` since free memory was last returned to the kernel.
    peak_size: usize,
    /// The time at which the current turn began.
    now: Instant,
    next_tick: Instant,
    next_report: Instant,
}

impl Broker {
    pub fn bind(settings: Settings, keys: Arc<dyn Keys>) -> io::Result<Self> {
        let poller = epoll::create(CreateFlags::CLOEXEC)?;
        let client_poller = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(
            &poller,
            &client_poller,
            EventData::new_u64(CLIENTS),
            EventFlags::IN,
        )?;
        // Bind the request port first. If another master holds it, we fail before we replace the
        // socket files of that master's workers.
        let port = settings.clients.listen(settings.backlog)?;
        let mut listeners = settings
            .pools
            .iter()
            .map(|pool| pool.listen(libc::SOMAXCONN))
            .collect::<io::Result<Vec<_>>>()?;
        listeners.push(port);
        for (id, listener) in (0..).zip(&listeners) {
            epoll::add(&poller, listener, EventData::new_u64(id), EventFlags::IN)?;
        }
        let descriptors = getrlimit(Resource::Nofile)
            .current
            .and_then(|limit| usize::try_from(limit).ok())
            .unwrap_or(usize::MAX);
        let cores = thread::available_parallelism().map_or(usize::MAX, usize::from);
        let limit = MemoryLimit(settings.memory);
        let store = Store::start(
            limit.spool_threshold(),
            settings.spool_folders,
            settings.disk,
        )?;
        epoll::add(&poller, &store, EventData::new_u64(STORE), EventFlags::IN)?;
        let reply_cache = ReplyCache::new(settings.keep_pillars, limit.reply_cache_capacity());
        let now = Instant::now();
        Ok(Self {
            keys,
            routes: Arc::new(settings.routes),
            heartbeat: settings.heartbeat,
            limit,
            admission: Admission::new(limit),
            store,
            scheduler: Scheduler::new(
                settings.pools.len(),
                cores,
                reply_cache,
                limit.max_unverified_size(),
            ),
            activity: Activity::default(),
            log_throttle: LogThrottle::default(),
            poller,
            client_poller,
            buffer: vec![0; READ_SIZE],
            last_peer: listeners.len() as PeerId,
            listeners,
            max_peers: descriptors - SPARE_DESCRIPTORS.min(descriptors / 2),
            workers: BTreeMap::new(),
            clients: BTreeMap::new(),
            idle: BTreeSet::new(),
            identities: BTreeMap::new(),
            classify_queue: RoundRobinQueue::default(),
            classify_time: Duration::ZERO,
            paused_workers: BTreeSet::new(),
            peak_size: 0,
            now,
            next_tick: now,
            next_report: now,
        })
    }

    /// Runs one turn of the loop: waits for events until the next tick at most, and handles them.
    /// Returns the warnings to log.
    pub fn turn(&mut self) -> io::Result<Vec<String>> {
        let until = if self.classify_queue.is_empty() {
            self.next_tick
        } else {
            self.now
        };
        let wait = until.saturating_duration_since(Instant::now());
        let wait = Timespec::try_from(wait).map_err(io::Error::other)?;
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        let outcome = epoll::wait(&self.poller, spare_capacity(&mut events), Some(&wait));
        (self.now, self.classify_time) = (Instant::now(), Duration::ZERO);
        for event in events {
            self.handle(event.data.u64())?;
        }

        match outcome {
            Ok(_) if self.now >= self.next_tick => self.tick()?,
            // An interrupted wait skips the tick. After SIGSTOP and SIGCONT, peers must be read
            // before their heartbeats are checked.
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        self.continue_classifications();
        self.dispatch();
        self.resume_reading();
        self.store.spool_excess();
        self.peak_size = self.peak_size.max(self.footprint());
        Ok(self.log_throttle.take(self.now))
    }

    /// Returns a snapshot of the statistics and of the activity, once in each `REPORT_INTERVAL`.
    pub fn take_statistics(&mut self) -> Option<(Statistics, Snapshot)> {
        if self.now < self.next_report {
            return None;
        }
        self.next_report = self.now + REPORT_INTERVAL;
        let upload_wait = self.admission.longest_wait(self.now);
        let statistics = Statistics {
            memory_wait: self.memory_wait(),
            peers: self.clients.len(),
            memory: self.usage().total(),
            memory_limit: self.limit.0,
            disk: self.store.disk_used(),
            ..self.scheduler.statistics(self.now, upload_wait)
        };
        let activity = self
            .activity
            .take_snapshot(self.now, self.scheduler.queued());
        Some((statistics, activity))
    }

    /// Stops, and returns the last warnings to log.
    pub fn stop(mut self) -> Vec<String> {
        let mut warnings = self.log_throttle.take_remaining(self.now);
        if let count @ 1.. = self.scheduler.unanswered() {
            warnings.push(format!(
                "The request broker stops with {count} requests unanswered"
            ));
        }
        warnings
    }

    fn usage(&self) -> MemoryUsage {
        MemoryUsage {
            requests: self.store.requests().get(),
            replies: self.store.replies().get(),
            cached: self.scheduler.reply_cache_size(),
        }
    }

    fn footprint(&self) -> usize {
        self.usage().total() + self.clients.len() * size_of::<Client>()
    }

    fn handle(&mut self, id: PeerId) -> io::Result<()> {
        let listener = usize::try_from(id).ok();
        if let Some(index) = listener.filter(|&index| index < self.listeners.len()) {
            return self.accept(index);
        }
        match id {
            CLIENTS => self.serve_clients()?,
            STORE => self
                .store
                .take_loaded()
                .into_iter()
                .for_each(|peer| self.on_loaded(peer)),
            _ => self.with_worker(id, |broker, worker| broker.read_worker(id, worker)),
        }
        Ok(())
    }

    fn serve_clients(&mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(CLIENTS_PER_TURN);
        // The timeout is zero, so no signal can interrupt this call.
        epoll::wait(
            &self.client_poller,
            spare_capacity(&mut events),
            Some(&Timespec::default()),
        )?;
        for event in events {
            let (id, flags) = (event.data.u64(), event.flags);
            self.with_client(id, |broker, client| {
                if flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR) {
                    client.has_left = true;
                }
                flags == EventFlags::OUT || broker.read_client(id, client)
            });
        }
        Ok(())
    }

    /// Resumes the sending or the classification that was waiting for a disk read.
    fn on_loaded(&mut self, id: PeerId) {
        // `with_worker` flushes the outbox even if the action is empty.
        self.with_worker(id, |_, _| Ok(()));
        self.with_client(id, |broker, client| {
            if let Some(classification) = client
                .classification
                .take_if(|pending| pending.waits_for_disk())
            {
                broker.step_classification(id, client, *classification);
            }
            true
        });
    }

    /// Polls the paused clients and workers again, as far as memory allows. The actions are empty
    /// because `with_client` and `with_worker` themselves update the poller.
    fn resume_reading(&mut self) {
        for id in self.admission.resume(self.now, self.usage()) {
            self.with_client(id, |_, _| true);
        }
        if !self.must_wait_for_disk() {
            for id in mem::take(&mut self.paused_workers) {
                self.with_worker(id, |_, _| Ok(()));
            }
        }
    }

    fn tick(&mut self) -> io::Result<()> {
        let now = self.now;
        self.next_tick = now + TICK;
        for sender in self.scheduler.expire(now) {
            let seconds = HANG_TIMEOUT.as_secs();
            let message = format!(
                "lets later requests of {sender} pass one that has been running for {seconds} \
                 seconds"
            );
            self.warn(Topic::Stuck, message);
        }
        if let count @ 1.. = self.scheduler.take_dropped() {
            let message = format!(
                "dropped {count} requests from clients that had not signed in and have left: too \
                 many of those wait"
            );
            self.warn(Topic::Unverified, message);
        }
        if let Some(error) = self.store.take_error() {
            self.warn(
                Topic::Spool,
                format!("cannot use disk space for requests and replies: {error}"),
            );
        }
        self.workers.retain(|_, worker| {
            worker.connection.decoder.is_ready() || now - worker.opened_at < HANDSHAKE_TIMEOUT
        });

        self.check_deadlines();
        self.evict_stalled_clients();

        let footprint = self.footprint();
        if self.peak_size >= 2 * footprint + MIN_RELEASED_SIZE {
            release_free_memory();
            self.peak_size = footprint;
        }
        (0..self.listeners.len()).try_for_each(|index| self.listen(index, true))
    }

    fn warn(&mut self, topic: Topic, message: impl Display) {
        self.log_throttle
            .add(self.now, topic, format!("The request broker {message}"));
    }
}
