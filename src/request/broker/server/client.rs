//! The state of one client's connection, with its timeouts: handshake, heartbeat, stall and idle.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustix::event::epoll::EventFlags;

use crate::request::broker::classify::{Classification, Sender};
use crate::request::broker::net::zmtp;
use crate::request::broker::net::{Connection, Incoming};
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::storage::{Body, Store};

/// How long a peer may take for the ZMTP handshake. This is libzmq's default.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// A client has stalled after this long without progress. It is then disconnected if others wait
/// for memory.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
const SIGNED_IN_STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// An unverified upload makes no progress while it is this many times slower than its own average.
/// So a burst followed by a trickle is a stall, and a steady pace is not, however slow.
const STALL_SLOWDOWN: u128 = 32;

/// How long a connection may be idle before it can be closed to free its descriptor.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The broker stops reading from a client that has more unread replies than this.
const MAX_UNREAD_REPLIES: usize = 16;

/// How often a client is pinged, and how soon it must then send something.
#[derive(Clone, Copy, Debug)]
pub struct Heartbeat {
    pub interval: Duration,
    pub timeout: Duration,
}

/// Whether a client's latest request was signed with a key of the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthState {
    /// The client has not completed a request yet.
    New,
    Unverified,
    SignedIn,
}

/// The reply to a download while it is being sent, for measuring the minion's speed.
#[derive(Debug)]
pub struct Download {
    pub sender: Sender,
    pub size: usize,
    pub since: Instant,
}

#[derive(Debug)]
pub struct Client {
    pub connection: Connection,
    pub address: Option<SocketAddr>,
    pub identity: Option<Arc<[u8]>>,
    /// The earlier connection whose `ZeroMQ` identity this one took over.
    pub predecessor: Option<PeerId>,
    pub auth_state: AuthState,
    pub classification: Option<Box<Classification>>,
    pub download: Option<Download>,
    /// Whether the client has hung up or been evicted. It gets no more replies, but the requests
    /// that it has sent are still read.
    pub has_left: bool,
    /// The client's key in `Broker::idle`, if it is listed there.
    pub listed_as_idle: Option<Instant>,
    waits_for_memory: bool,
    opened_at: Instant,
    pinged_at: Instant,
    /// While the client must send something to prove that it is alive: the start and the timeout.
    heartbeat_timer: Option<(Instant, Duration)>,
    /// The bytes received since `progress_since`.
    progress: usize,
    /// When the client last made progress, which is when its stall timeout started.
    progress_since: Instant,
    /// The unsent bytes in the kernel's buffer at the last check. Progress resets it.
    unsent_in_kernel: Option<usize>,
}

impl fmt::Display for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => address.fmt(formatter),
            None => formatter.write_str("a client"),
        }
    }
}

impl Client {
    pub fn new(now: Instant, connection: Connection, address: Option<SocketAddr>) -> Self {
        Self {
            connection,
            address,
            identity: None,
            predecessor: None,
            auth_state: AuthState::New,
            classification: None,
            download: None,
            has_left: false,
            listed_as_idle: None,
            waits_for_memory: false,
            opened_at: now,
            pinged_at: now,
            heartbeat_timer: None,
            progress: 0,
            progress_since: now,
            unsent_in_kernel: None,
        }
    }

    /// The bytes of the client's unfinished request and unread replies, in memory or on disk.
    pub fn held(&self) -> usize {
        let request = self
            .connection
            .incoming
            .as_ref()
            .and_then(|request| request.body.as_ref());
        request.map_or(0, Body::held) + self.connection.held_for_sending()
    }

    pub fn has_begun_a_request(&self) -> bool {
        self.auth_state != AuthState::New
            || self.classification.is_some()
            || self.connection.incoming.is_some()
    }

    /// Whether the broker reads from this client. Not reading applies TCP back pressure to it.
    pub fn is_being_read(&self) -> bool {
        !self.waits_for_memory
            && self.classification.is_none()
            && self.connection.outbox_len() <= MAX_UNREAD_REPLIES
    }

    pub fn set_waiting(&mut self, now: Instant, waits_for_memory: bool) {
        if self.waits_for_memory && !waits_for_memory {
            self.restart_progress(now);
        }
        self.waits_for_memory = waits_for_memory;
    }

    pub fn watch(&mut self, poller: &OwnedFd) -> io::Result<()> {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.is_being_read());
        interest.set(EventFlags::RDHUP, !self.has_left);
        self.connection.watch(poller, interest)
    }

    pub fn begin_request(&mut self, request: Incoming) {
        if self.connection.outbox_len() == 0 {
            self.restart_progress(request.since);
        }
        self.connection.incoming = Some(request);
    }

    pub fn note_request(&mut self, now: Instant, is_signed_in: bool) {
        self.auth_state = if is_signed_in {
            AuthState::SignedIn
        } else {
            AuthState::Unverified
        };
        self.restart_progress(now);
    }

    pub fn push_reply(&mut self, now: Instant, store: &Store, envelope: &[u8], reply: Body) {
        if self.connection.outbox_len() == 0 {
            self.restart_progress(now);
        }
        if !self.has_left {
            self.connection.push_message(store, envelope, reply);
        }
    }

    pub fn note_heard(&mut self) {
        self.heartbeat_timer = None;
    }

    /// Records that `count` bytes of a request's body have arrived.
    pub fn note_received(&mut self, now: Instant, count: usize) {
        self.progress += count;
        let min_progress = match &self.connection.incoming {
            Some(request) if self.auth_state != AuthState::SignedIn => {
                let age = (now - request.since).max(STALL_TIMEOUT).as_millis();
                request.received as u128 * STALL_TIMEOUT.as_millis() / age / STALL_SLOWDOWN
            }
            _ => 0,
        };
        if self.progress as u128 >= min_progress {
            self.restart_progress(now);
        }
    }

    pub fn note_sent(&mut self, now: Instant, count: usize) {
        // Only a reply that is still being sent can stall, and a heartbeat is not progress.
        if count > 0 && self.connection.outbox_len() > 0 {
            self.restart_progress(now);
        }
    }

    /// Records progress if the kernel's send buffer has shrunk, and returns whether it has. Call it
    /// on each tick.
    ///
    /// Writes do not show a slow reader's progress: a socket becomes writable only once a third of
    /// its buffer is free, which can take minutes.
    pub fn check_reading(&mut self, now: Instant) -> bool {
        // To save system calls, check only the clients that will soon count as stalled.
        let is_late = now - self.progress_since >= self.stall_timeout() / 4;
        if self.connection.outbox_len() == 0 || !is_late {
            return false;
        }
        let unsent = self.connection.unsent_in_kernel();
        let has_read = self
            .unsent_in_kernel
            .replace(unsent)
            .is_some_and(|last| unsent < last);
        if has_read {
            self.restart_progress(now);
        }
        has_read
    }

    fn stall_timeout(&self) -> Duration {
        match self.auth_state {
            AuthState::SignedIn => SIGNED_IN_STALL_TIMEOUT,
            AuthState::New | AuthState::Unverified => STALL_TIMEOUT,
        }
    }

    fn restart_progress(&mut self, now: Instant) {
        (self.progress, self.progress_since) = (0, now);
        self.unsent_in_kernel = None;
    }

    /// Answers a ping. Its `ttl` is how long the client may now stay silent, or zero for no limit.
    pub fn pong(&mut self, now: Instant, ttl: Duration, context: &[u8]) {
        if !self.has_left {
            self.connection.push_command(zmtp::pong(context));
        }
        self.heartbeat_timer = (!ttl.is_zero()).then_some((now, ttl));
    }

    /// Queues a ping if one is due, and returns whether it was.
    pub fn ping(&mut self, now: Instant, heartbeat: Heartbeat) -> bool {
        let decoder = &self.connection.decoder;
        let is_due = now - self.pinged_at >= heartbeat.interval
            && decoder.is_ready()
            && decoder.supports_ping()
            && self.connection.outbox_len() == 0
            && !self.has_left
            && self.is_being_read();
        if is_due {
            self.connection.push_command(zmtp::ping());
            self.pinged_at = now;
            self.heartbeat_timer.get_or_insert((now, heartbeat.timeout));
        }
        is_due
    }

    pub fn has_handshake_timed_out(&self, now: Instant) -> bool {
        !self.connection.decoder.is_ready()
            && now - self.opened_at >= HANDSHAKE_TIMEOUT
            && !self.connection.has_input()
    }

    /// Whether the client has missed a heartbeat. Call it on each tick.
    ///
    /// The timeout restarts while the broker is not reading from the client, and while the ping may
    /// be stuck behind a long reply.
    pub fn check_heartbeat(&mut self, now: Instant) -> bool {
        let Some((since, timeout)) = self.heartbeat_timer else {
            return false;
        };
        // To save system calls, check the kernel's buffer only for the few clients that are late.
        let is_late = now - since >= timeout / 2;
        if !self.is_being_read() || (is_late && self.connection.is_backed_up()) {
            self.heartbeat_timer = Some((now, timeout));
            return false;
        }
        now - since >= timeout && !self.connection.has_input()
    }

    /// Whether the client has made no progress within its stall timeout, and the broker is not the
    /// cause.
    pub fn is_stalled(&self, now: Instant) -> bool {
        if now - self.progress_since < self.stall_timeout() {
            false
        } else if self.connection.outbox_len() > 0 {
            !self.connection.waits_for_disk()
        } else {
            self.connection.incoming.is_some()
                && self.is_being_read()
                && !self.connection.has_input()
        }
    }

    /// The time from which the client may be closed to free its descriptor, or `None` for never.
    ///
    /// The caller must also check that the client has no request in the scheduler.
    pub fn idle_from(&self) -> Option<Instant> {
        let is_under_way = self.connection.outbox_len() > 0
            || self
                .connection
                .incoming
                .as_ref()
                .is_some_and(|request| request.received > 0);
        let timeout = if is_under_way {
            STALL_TIMEOUT
        } else {
            IDLE_TIMEOUT
        };
        let is_waiting = self.waits_for_memory || self.classification.is_some();
        (self.auth_state != AuthState::SignedIn && !is_waiting)
            .then(|| self.progress_since + timeout)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::request::broker::net::zmtp::SocketType;

    const SECOND: Duration = Duration::from_secs(1);
    const HEARTBEAT: Heartbeat = Heartbeat {
        interval: SECOND,
        timeout: SECOND,
    };

    /// A client that has sent the bytes `handshake`, and the other end of its socket.
    fn client(now: Instant, mut handshake: &[u8]) -> (Client, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let mut connection = Connection::new(ours.into(), 0, SocketType::Router);
        connection.flush().unwrap();
        connection.decoder.feed(&mut handshake).unwrap();
        (Client::new(now, connection, None), theirs)
    }

    #[test]
    fn a_handshake_has_a_deadline_that_trickling_does_not_move() {
        let (now, handshake) = (Instant::now(), SocketType::Dealer.handshake());
        let (mut slow, _peer) = client(now, &handshake[..70]);
        slow.note_heard();
        assert!(!slow.has_handshake_timed_out(now + HANDSHAKE_TIMEOUT / 2));
        assert!(slow.has_handshake_timed_out(now + HANDSHAKE_TIMEOUT));
        assert!(
            !client(now, &handshake)
                .0
                .has_handshake_timed_out(now + HANDSHAKE_TIMEOUT)
        );
    }

    #[test]
    fn only_a_peer_that_supports_pings_is_pinged_and_must_answer() {
        let (now, mut handshake) = (Instant::now(), SocketType::Dealer.handshake());
        let (mut current, _peer) = client(now, &handshake);
        assert!(current.ping(now + SECOND, HEARTBEAT));
        current.connection.flush().unwrap();
        assert!(current.check_heartbeat(now + 2 * SECOND));
        current.note_heard();
        assert!(!current.check_heartbeat(now + 2 * SECOND));

        handshake[11] = 0;
        assert!(!client(now, &handshake).0.ping(now + SECOND, HEARTBEAT));
    }

    #[test]
    fn a_client_is_not_silent_while_a_reply_is_in_the_way_of_its_ping() {
        let (now, store) = (
            Instant::now(),
            Store::start(usize::MAX, Vec::new(), 0).unwrap(),
        );
        let (mut reader, _peer) = client(now, &SocketType::Dealer.handshake());
        assert!(reader.ping(now + SECOND, HEARTBEAT));
        reader.push_reply(now, &store, zmtp::DELIMITER, Body::of(&vec![0; 1 << 20]));
        reader.connection.flush().unwrap();
        assert!(!reader.check_heartbeat(now + 1000 * SECOND));
    }

    #[test]
    fn a_client_that_reads_from_the_kernels_buffer_has_not_stalled() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (ours, _) = listener.accept().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (now, store) = (
            Instant::now(),
            Store::start(usize::MAX, Vec::new(), 0).unwrap(),
        );
        let mut reader = Client::new(
            now,
            Connection::new(ours.into(), 0, SocketType::Router),
            None,
        );
        reader.push_reply(now, &store, zmtp::DELIMITER, Body::of(&vec![0; 64 << 20]));
        while reader.connection.flush().unwrap() > 0 {}

        let later = now + STALL_TIMEOUT;
        assert!(!reader.check_reading(later) && reader.is_stalled(later));
        let unsent = reader.connection.unsent_in_kernel();
        peer.set_read_timeout(Some(60 * SECOND)).unwrap();
        while reader.connection.unsent_in_kernel() >= unsent {
            peer.read_exact(&mut [0; 1024]).unwrap();
        }
        assert!(reader.check_reading(later) && !reader.is_stalled(later));
        assert!(reader.is_stalled(later + STALL_TIMEOUT));
    }

    /// The second at which an upload first counts as stalled, given its bytes in each second.
    fn stalls_at(seconds: impl IntoIterator<Item = usize>) -> Option<u32> {
        let start = Instant::now();
        let (mut uploader, _peer) = client(start, &SocketType::Dealer.handshake());
        uploader.begin_request(Incoming::new(start, Vec::new(), usize::MAX));
        (1..).zip(seconds).find_map(|(second, count)| {
            if count > 0 {
                uploader.connection.incoming.as_mut().unwrap().received += count;
                uploader.note_received(start + SECOND * second, count);
            }
            uploader
                .is_stalled(start + SECOND * second)
                .then_some(second)
        })
    }

    #[test]
    fn a_steady_upload_never_stalls_and_a_burst_with_a_trickle_does() {
        for pace in [[1, 0, 0, 0], [64_000; 4], [1 << 20, 0, 0, 0]] {
            assert_eq!(stalls_at(pace.repeat(1000)), None);
        }
        assert_eq!(stalls_at([0; 9]), Some(5));
        assert_eq!(stalls_at([&[100 << 20][..], &[1000; 9]].concat()), Some(6));
    }
}
