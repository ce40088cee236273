//! A worker's end of its connection to the broker, and the envelopes that the two ends exchange.
//!
//! [`WorkerLink`] replaces the worker's REP socket. It has no I/O thread, so it neither reads ahead
//! nor reconnects while the worker is busy. The broker can therefore rely on a connected worker
//! without a request being idle.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::endpoint::Endpoint;
use super::socket;
use super::zmtp::{self, DELIMITER, Decoder, Event, SocketType};
use crate::sys::fork::PrivateFd;

/// What a worker tells the broker about its reply, whose ciphertext does not show it. It travels
/// in the reply's envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Plain,
    /// A pillar without errors, which the broker may cache.
    RenderedPillar,
    /// Salt's handler met an error.
    Failed,
}

impl Outcome {
    fn envelope(self) -> &'static [u8] {
        match self {
            Self::Plain => DELIMITER,
            Self::RenderedPillar => b"\x01\x08rendered\x01\x00",
            Self::Failed => b"\x01\x06failed\x01\x00",
        }
    }

    pub fn from_envelope(envelope: &[u8]) -> Self {
        let mut marked = [Self::RenderedPillar, Self::Failed].into_iter();
        let found = marked.find(|outcome| outcome.envelope() == envelope);
        found.unwrap_or(Self::Plain)
    }
}

/// Salt's reply when a worker's handler fails, as msgpack. Some clients hang for ever without a
/// reply.
pub const WORKER_FAILED: &[u8] = b"\xda\x00\x26Some exception handling minion payload";

/// How long `WorkerLink::reply` waits for the socket before its caller can check for signals.
const SEND_WAIT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// What the broker tells a worker about a request. It travels in the request's envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DispatchHeader {
    pub is_signed_in: bool,
    /// Time in the queue that must not count towards the request's age.
    pub queued_for: Duration,
}

impl DispatchHeader {
    /// A ZMTP frame header: more frames follow, and this one has 9 bytes.
    const FRAME_HEADER: &[u8] = b"\x01\x09";

    pub fn to_envelope(self) -> Vec<u8> {
        let (flag, seconds) = (self.is_signed_in.into(), self.queued_for.as_secs_f64());
        [
            Self::FRAME_HEADER,
            &[flag],
            &seconds.to_be_bytes(),
            DELIMITER,
        ]
        .concat()
    }

    fn from_envelope(envelope: &[u8]) -> Option<Self> {
        let (&flag, rest) = envelope.strip_prefix(Self::FRAME_HEADER)?.split_first()?;
        Some(Self {
            is_signed_in: flag == 1,
            queued_for: Duration::try_from_secs_f64(f64::from_be_bytes(*rest.first_chunk()?))
                .ok()?,
        })
    }
}

#[derive(Debug)]
pub struct Request {
    pub header: DispatchHeader,
    pub size: usize,
    /// `None` if there was no memory for the body. The request still needs a reply.
    pub bytes: Option<Vec<u8>>,
    received: usize,
}

#[derive(Debug)]
pub struct WorkerLink {
    /// Closed in forked children, so that a Salt job that outlives its worker does not make the
    /// worker seem alive.
    socket: PrivateFd<OwnedFd>,
    decoder: Decoder,
    buffer: Box<[u8]>,
    request: Option<Request>,
}

impl WorkerLink {
    pub fn connect(endpoint: &Endpoint) -> io::Result<Self> {
        let socket = PrivateFd::open(|| endpoint.connect())?;
        // The kernel would tell the broker our pid only over a Unix socket, and not over TCP.
        let handshake = SocketType::Rep.handshake_with_pid(std::process::id());
        // A new socket's buffer has room for the whole handshake.
        if socket::send(&socket, &handshake, &[])? < handshake.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(Self {
            socket,
            decoder: Decoder::new(SocketType::Rep),
            buffer: vec![0; 64 << 10].into(),
            request: None,
        })
    }

    /// The descriptor that the worker's event loop watches for reading.
    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Returns the next request once all of it has arrived.
    ///
    /// An error means that the broker has gone.
    pub fn receive(&mut self) -> io::Result<Option<Request>> {
        loop {
            let mut input = socket::receive(&self.socket, &mut self.buffer)?;
            if input.is_empty() {
                return Ok(None);
            }
            while self.request.is_none()
                && let Some(event) = self.decoder.feed(&mut input).map_err(io::Error::other)?
            {
                if let Event::Message { envelope, size } = event {
                    let mut bytes = Vec::new();
                    let bytes = bytes.try_reserve_exact(size).is_ok().then_some(bytes);
                    let header = DispatchHeader::from_envelope(&envelope).unwrap_or_default();
                    self.request = Some(Request {
                        header,
                        size,
                        bytes,
                        received: 0,
                    });
                }
            }
            // All remaining input is body: the broker sends nothing more until it has the reply.
            if let Some(request) = &mut self.request {
                request.received += input.len();
                if let Some(bytes) = &mut request.bytes {
                    bytes.extend(input);
                }
            }
            if let Some(request) = self
                .request
                .take_if(|request| request.received >= request.size)
            {
                return Ok(Some(request));
            }
        }
    }

    /// Sends more of the reply `body`, and returns whether all of it has been sent. It blocks for
    /// `SEND_WAIT` at most.
    ///
    /// `sent` starts at zero, and holds the progress between calls.
    pub fn reply(&self, body: &[u8], outcome: Outcome, sent: &mut usize) -> io::Result<bool> {
        let head = zmtp::head(outcome.envelope(), body.len());
        let in_head = head.len().min(*sent);
        *sent += socket::send(&self.socket, &head[in_head..], &body[*sent - in_head..])?;
        if *sent == head.len() + body.len() {
            return Ok(true);
        }
        let mut writable = [PollFd::new(&*self.socket, PollFlags::OUT)];
        match poll(&mut writable, Some(&SEND_WAIT)) {
            Ok(_) | Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
