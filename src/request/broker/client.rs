//! What the broker knows of one client's connection, and when it gives up on it.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use rustix::event::epoll::EventFlags;

use super::body::Body;
use super::connection::{Connection, Incoming};
use super::label::Sender;
use super::labelling::Labelling;
use super::store::Store;
use super::{PeerId, zmtp};

/// As in libzmq.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// After this long without progress, a client has stalled. That matters only while memory is short.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);
const SIGNED_IN_STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// An unverified upload makes no progress once it is this many times slower than its own average.
/// So a burst and then a trickle is a stall, and a steady pace is none, however slow.
const STALL_SLOWDOWN: u128 = 32;

/// How long a connection has to ask for something, before another may take its descriptor.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A client with more replies unread than this is not read itself.
const MAX_UNREAD_REPLIES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Heartbeat {
    pub interval: Duration,
    pub timeout: Duration,
}

/// What a client's latest request has shown of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    New,
    Unverified,
    SignedIn,
}

/// The reply to a download, while it is being sent.
#[derive(Debug)]
pub struct Download {
    pub sender: Sender,
    pub size: usize,
    pub since: Instant,
}

#[derive(Debug)]
pub struct Client {
    pub connection: Connection,
    address: Option<SocketAddr>,
    pub identity: Option<Arc<[u8]>>,
    /// The connection whose identity it took over.
    pub predecessor: Option<PeerId>,
    pub standing: Standing,
    pub labelling: Option<Box<Labelling>>,
    pub download: Option<Download>,
    /// It reads no more replies. What it sent before is still read to the end.
    pub has_left: bool,
    /// Its key in the broker's list of idle clients.
    pub listed_as_idle: Option<Instant>,
    waits_for_memory: bool,
    opened_at: Instant,
    pinged_at: Instant,
    /// Since when it has had to speak, and within what time.
    must_speak: Option<(Instant, Duration)>,
    progress: usize,
    progress_since: Instant,
    /// What the kernel had yet to send, when it was last asked since the last progress.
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
            standing: Standing::New,
            labelling: None,
            download: None,
            has_left: false,
            listed_as_idle: None,
            waits_for_memory: false,
            opened_at: now,
            pinged_at: now,
            must_speak: None,
            progress: 0,
            progress_since: now,
            unsent_in_kernel: None,
        }
    }

    /// The bytes of its unfinished request and its unread replies, in memory or on disk.
    pub fn held(&self) -> usize {
        let request = (self.connection.incoming.as_ref()).and_then(|it| it.body.as_ref());
        request.map_or(0, Body::held) + self.connection.held_for_sending()
    }

    pub fn has_begun_to_ask(&self) -> bool {
        self.standing != Standing::New
            || self.labelling.is_some()
            || self.connection.incoming.is_some()
    }

    pub fn is_being_read(&self) -> bool {
        !self.waits_for_memory
            && self.labelling.is_none()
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
        self.standing = if is_signed_in {
            Standing::SignedIn
        } else {
            Standing::Unverified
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
        self.must_speak = None;
    }

    /// Counts bytes of a request's body.
    pub fn note_received(&mut self, now: Instant, count: usize) {
        self.progress += count;
        let least = match &self.connection.incoming {
            Some(request) if self.standing != Standing::SignedIn => {
                let age = (now - request.since).max(STALL_TIMEOUT).as_millis();
                request.received as u128 * STALL_TIMEOUT.as_millis() / age / STALL_SLOWDOWN
            }
            _ => 0,
        };
        if self.progress as u128 >= least {
            self.restart_progress(now);
        }
    }

    pub fn note_sent(&mut self, now: Instant, count: usize) {
        // Only a reply can be left unfinished, and a heartbeat is no progress.
        if count > 0 && self.connection.outbox_len() > 0 {
            self.restart_progress(now);
        }
    }

    /// Counts it as progress if the client takes bytes from the kernel. Call it on each tick.
    ///
    /// The kernel asks for more only once a third of its buffer has gone, which can take a slow
    /// reader minutes. Returns whether there was progress.
    pub fn check_reading(&mut self, now: Instant) -> bool {
        // The kernel is asked only about the clients that will soon count as stalled.
        let is_late = now - self.progress_since >= self.patience() / 4;
        if self.connection.outbox_len() == 0 || !is_late {
            return false;
        }
        let unsent = self.connection.unsent_in_kernel();
        let has_read = (self.unsent_in_kernel.replace(unsent)).is_some_and(|last| unsent < last);
        if has_read {
            self.restart_progress(now);
        }
        has_read
    }

    fn patience(&self) -> Duration {
        match self.standing {
            Standing::SignedIn => SIGNED_IN_STALL_TIMEOUT,
            Standing::New | Standing::Unverified => STALL_TIMEOUT,
        }
    }

    fn restart_progress(&mut self, now: Instant) {
        (self.progress, self.progress_since) = (0, now);
        self.unsent_in_kernel = None;
    }

    /// Answers a ping, whose `ttl` says how long its sender may now be silent.
    pub fn pong(&mut self, now: Instant, ttl: Duration, context: &[u8]) {
        if !self.has_left {
            self.connection.push_command(zmtp::pong(context));
        }
        self.must_speak = (!ttl.is_zero()).then_some((now, ttl));
    }

    /// Queues a ping if one is due, and returns whether it did.
    pub fn ping(&mut self, now: Instant, heartbeat: Heartbeat) -> bool {
        let decoder = &self.connection.decoder;
        let is_due = now - self.pinged_at >= heartbeat.interval
            && decoder.is_ready()
            && decoder.knows_ping()
            && self.connection.outbox_len() == 0
            && !self.has_left
            && self.is_being_read();
        if is_due {
            self.connection.push_command(zmtp::ping());
            self.pinged_at = now;
            self.must_speak.get_or_insert((now, heartbeat.timeout));
        }
        is_due
    }

    pub fn is_late_with_handshake(&self, now: Instant) -> bool {
        !self.connection.decoder.is_ready()
            && now - self.opened_at >= HANDSHAKE_TIMEOUT
            && !self.connection.has_input()
    }

    /// Whether it has missed a heartbeat. Call it on each tick.
    ///
    /// Its time starts anew while it is not being read, or a ping may be stuck behind a long reply.
    pub fn check_silence(&mut self, now: Instant) -> bool {
        let Some((since, timeout)) = self.must_speak else {
            return false;
        };
        // The kernel is asked only about the few clients that are late.
        let is_late = now - since >= timeout / 2;
        if !self.is_being_read() || (is_late && self.connection.is_backed_up()) {
            self.must_speak = Some((now, timeout));
            return false;
        }
        now - since >= timeout && !self.connection.has_input()
    }

    /// Whether it has made no progress for a while, and not because of the broker.
    pub fn is_stalled(&self, now: Instant) -> bool {
        if now - self.progress_since < self.patience() {
            false
        } else if self.connection.outbox_len() > 0 {
            !self.connection.waits_for_disk()
        } else {
            self.connection.incoming.is_some()
                && self.is_being_read()
                && !self.connection.has_input()
        }
    }

    /// From when it may be closed for want of descriptors, if no request of its own is queued.
    pub fn idle_from(&self) -> Option<Instant> {
        let is_under_way = self.connection.outbox_len() > 0
            || (self.connection.incoming.as_ref()).is_some_and(|it| it.received > 0);
        let timeout = if is_under_way {
            STALL_TIMEOUT
        } else {
            IDLE_TIMEOUT
        };
        let is_waiting = self.waits_for_memory || self.labelling.is_some();
        (self.standing != Standing::SignedIn && !is_waiting).then(|| self.progress_since + timeout)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::request::broker::zmtp::Role;

    const SECOND: Duration = Duration::from_secs(1);
    const HEARTBEAT: Heartbeat = Heartbeat {
        interval: SECOND,
        timeout: SECOND,
    };

    /// A client that has sent `opening`, and the socket's other end.
    fn client(now: Instant, mut opening: &[u8]) -> (Client, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let mut connection = Connection::new(ours.into(), 0, Role::Router);
        connection.flush().unwrap();
        connection.decoder.feed(&mut opening).unwrap();
        (Client::new(now, connection, None), theirs)
    }

    #[test]
    fn a_handshake_has_a_deadline_that_trickling_does_not_move() {
        let (now, opening) = (Instant::now(), Role::Dealer.opening());
        let (mut slow, _peer) = client(now, &opening[..70]);
        slow.note_heard();
        assert!(!slow.is_late_with_handshake(now + HANDSHAKE_TIMEOUT / 2));
        assert!(slow.is_late_with_handshake(now + HANDSHAKE_TIMEOUT));
        assert!(
            !client(now, &opening)
                .0
                .is_late_with_handshake(now + HANDSHAKE_TIMEOUT)
        );
    }

    #[test]
    fn only_a_peer_that_knows_pings_is_pinged_and_must_answer() {
        let (now, mut opening) = (Instant::now(), Role::Dealer.opening());
        let (mut current, _peer) = client(now, &opening);
        assert!(current.ping(now + SECOND, HEARTBEAT));
        current.connection.flush().unwrap();
        assert!(current.check_silence(now + 2 * SECOND));
        current.note_heard();
        assert!(!current.check_silence(now + 2 * SECOND));

        opening[11] = 0;
        assert!(!client(now, &opening).0.ping(now + SECOND, HEARTBEAT));
    }

    #[test]
    fn a_client_is_not_silent_while_a_reply_is_in_the_way_of_its_ping() {
        let (now, store) = (
            Instant::now(),
            Store::start(usize::MAX, Vec::new(), 0).unwrap(),
        );
        let (mut reader, _peer) = client(now, &Role::Dealer.opening());
        assert!(reader.ping(now + SECOND, HEARTBEAT));
        reader.push_reply(now, &store, zmtp::DELIMITER, Body::of(&vec![0; 1 << 20]));
        reader.connection.flush().unwrap();
        assert!(!reader.check_silence(now + 1000 * SECOND));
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
        let mut reader = Client::new(now, Connection::new(ours.into(), 0, Role::Router), None);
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
        let (mut uploader, _peer) = client(start, &Role::Dealer.opening());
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
