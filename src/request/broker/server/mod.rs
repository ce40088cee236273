//! The event loop: it moves bytes between sockets and the scheduler.

mod accepting;
mod clients;
mod deadlines;
mod labels;
mod workers;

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

use super::PeerId;
use super::admission::{Admission, Limit, READ_SIZE, Usage};
use super::client::{Client, HANDSHAKE_TIMEOUT, Heartbeat};
use super::connection::Connection;
use super::endpoint::Endpoint;
use super::kept::Kept;
use super::label::{Keys, Routes};
use super::memory;
use super::notices::{Notices, Topic};
use super::pool::HANG_TIMEOUT;
use super::rota::Rota;
use super::scheduler::Scheduler;
use super::statistics::Statistics;
use super::store::Store;

/// How often deadlines are checked.
const TICK: Duration = Duration::from_millis(250);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const EVENTS_PER_TURN: usize = 256;
const CLIENTS_PER_TURN: usize = 16;
/// The ids under which the store and the clients' poller wake the loop.
const STORE: PeerId = PeerId::MAX;
const CLIENTS: PeerId = PeerId::MAX - 1;
/// Descriptors that clients cannot take from workers, key files and the log.
const SPARE_DESCRIPTORS: usize = 64;
/// Free memory goes back to the kernel once use has halved, and fallen by this much.
const WORTH_RELEASING: usize = 2 << 20;

#[derive(Debug)]
pub struct Settings {
    pub clients: Endpoint,
    /// Where each pool's workers connect.
    pub pools: Vec<Endpoint>,
    pub routes: Routes,
    pub backlog: i32,
    pub heartbeat: Option<Heartbeat>,
    /// The most bytes of requests and replies to hold in memory, and on disk.
    pub memory: usize,
    pub disk: usize,
    /// How long a rendered pillar is kept for a late retry.
    pub keep_pillars: Duration,
    /// Where bodies go on disk. Each folder is used while those before it fail.
    pub spool_folders: Vec<PathBuf>,
}

#[derive(Debug)]
struct Worker {
    connection: Connection,
    pool: usize,
    opened_at: Instant,
}

#[derive(Debug)]
pub struct Broker {
    keys: Arc<dyn Keys>,
    routes: Arc<Routes>,
    heartbeat: Option<Heartbeat>,
    limit: Limit,
    admission: Admission,
    store: Store,
    scheduler: Scheduler,
    notices: Notices,

    poller: OwnedFd,
    /// Clients have their own, so that thousands of them never keep a worker or the store waiting.
    client_poller: OwnedFd,
    buffer: Vec<u8>,
    /// One for each pool, then the clients'. Their indices are the first peer ids.
    listeners: Vec<OwnedFd>,
    last_peer: PeerId,
    max_peers: usize,
    workers: BTreeMap<PeerId, Worker>,
    clients: BTreeMap<PeerId, Client>,
    /// The clients that may be closed for want of descriptors, and from when.
    idle: BTreeSet<(Instant, PeerId)>,
    /// The latest connection of each identity.
    identities: BTreeMap<Arc<[u8]>, PeerId>,
    /// The clients whose request waits for the next step towards its label.
    labels: Rota,
    /// The time that labels have taken in this turn.
    labelling_time: Duration,
    /// The workers whose long replies are left unread until the disk has caught up.
    paused_workers: BTreeSet<PeerId>,

    peak_size: usize,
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
        // The port comes first: if another master has it, its workers' sockets stay untouched.
        let port = settings.clients.listen(settings.backlog)?;
        let mut listeners = (settings.pools.iter())
            .map(|pool| pool.listen(libc::SOMAXCONN))
            .collect::<io::Result<Vec<_>>>()?;
        listeners.push(port);
        for (id, listener) in (0..).zip(&listeners) {
            epoll::add(&poller, listener, EventData::new_u64(id), EventFlags::IN)?;
        }
        let descriptors = (getrlimit(Resource::Nofile).current)
            .and_then(|limit| usize::try_from(limit).ok())
            .unwrap_or(usize::MAX);
        let cores = thread::available_parallelism().map_or(usize::MAX, usize::from);
        let limit = Limit(settings.memory);
        let store = Store::start(
            limit.spool_threshold(),
            settings.spool_folders,
            settings.disk,
        )?;
        epoll::add(&poller, &store, EventData::new_u64(STORE), EventFlags::IN)?;
        let kept = Kept::new(settings.keep_pillars, limit.for_kept_pillars());
        let now = Instant::now();
        Ok(Self {
            keys,
            routes: Arc::new(settings.routes),
            heartbeat: settings.heartbeat,
            limit,
            admission: Admission::new(limit),
            store,
            scheduler: Scheduler::new(settings.pools.len(), cores, kept, limit.for_unverified()),
            notices: Notices::default(),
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
            labels: Rota::default(),
            labelling_time: Duration::ZERO,
            paused_workers: BTreeSet::new(),
            peak_size: 0,
            now,
            next_tick: now,
            next_report: now,
        })
    }

    /// Waits a moment at most, does what can be done, and returns the warnings to log.
    pub fn turn(&mut self) -> io::Result<Vec<String>> {
        let until = if self.labels.is_empty() {
            self.next_tick
        } else {
            self.now
        };
        let wait = until.saturating_duration_since(Instant::now());
        let wait = Timespec::try_from(wait).map_err(io::Error::other)?;
        let mut events = Vec::with_capacity(EVENTS_PER_TURN);
        let outcome = epoll::wait(&self.poller, spare_capacity(&mut events), Some(&wait));
        (self.now, self.labelling_time) = (Instant::now(), Duration::ZERO);
        for event in events {
            self.handle(event.data.u64())?;
        }

        match outcome {
            Ok(_) if self.now >= self.next_tick => self.tick()?,
            // After a stop signal, peers must be read before they are called silent.
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        self.continue_labels();
        self.dispatch();
        self.resume_reading();
        self.store.spool_excess();
        self.peak_size = self.peak_size.max(self.footprint());
        Ok(self.notices.take(self.now))
    }

    /// A snapshot, if one is due.
    pub fn take_statistics(&mut self) -> Option<Statistics> {
        if self.now < self.next_report {
            return None;
        }
        self.next_report = self.now + REPORT_INTERVAL;
        let memory_wait = self.admission.longest_wait(self.now);
        Some(Statistics {
            peers: self.clients.len(),
            memory: self.usage().total(),
            memory_limit: self.limit.0,
            disk: self.store.disk_used(),
            ..self.scheduler.statistics(self.now, memory_wait)
        })
    }

    /// Stops, and returns the last warnings to log.
    pub fn stop(mut self) -> Vec<String> {
        let mut warnings = self.notices.take_last(self.now);
        if let count @ 1.. = self.scheduler.unanswered() {
            warnings.push(format!(
                "The request broker stops with {count} requests unanswered"
            ));
        }
        warnings
    }

    fn usage(&self) -> Usage {
        Usage {
            requests: self.store.requests().get(),
            replies: self.store.replies().get(),
            kept: self.scheduler.kept_size(),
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
            STORE => (self.store.take_loaded().into_iter()).for_each(|peer| self.use_loaded(peer)),
            _ => self.with_worker(id, |broker, worker| broker.read_worker(id, worker)),
        }
        Ok(())
    }

    fn serve_clients(&mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(CLIENTS_PER_TURN);
        // It does not wait, so no signal interrupts it.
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

    /// Goes on with a peer whose bytes have been read from disk.
    fn use_loaded(&mut self, id: PeerId) {
        self.with_worker(id, |_, _| Ok(()));
        self.with_client(id, |broker, client| {
            if let Some(labelling) = client.labelling.take_if(|it| it.waits_for_disk()) {
                broker.step_label(id, client, *labelling);
            }
            true
        });
    }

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
                "lets later requests of {sender} pass one that has been running for {seconds} seconds"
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
        self.relieve_shortage();

        let footprint = self.footprint();
        if self.peak_size >= 2 * footprint + WORTH_RELEASING {
            memory::release_free_memory();
            self.peak_size = footprint;
        }
        (0..self.listeners.len()).try_for_each(|index| self.listen(index, true))
    }

    fn warn(&mut self, topic: Topic, message: impl Display) {
        self.notices
            .add(self.now, topic, format!("The request broker {message}"));
    }
}
