//! A worker's end of its connection to the broker.
//!
//! It stands in for a REP socket. Having no thread, it neither reads ahead nor reconnects while
//! its worker is busy, so to the broker a connected worker without a request is truly idle.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::endpoint::Endpoint;
use super::socket;
use super::zmtp::{self, DELIMITER, Decoder, Event, Role};
use crate::sys::fork::PrivateFd;

/// The envelope of a reply that is a pillar without errors.
pub(super) const RENDERED: &[u8] = b"\x01\x08rendered\x01\x00";

/// What Salt answers when a worker's handler fails. Without an answer some clients hang for good.
pub const WORKER_FAILED: &[u8] = b"\xda\x00\x26Some exception handling minion payload";

const SEND_WAIT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// What a worker is told with a request, in its envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Briefing {
    pub is_signed_in: bool,
    /// Time in the queue that must not count towards the request's age.
    pub excused: Duration,
}

impl Briefing {
    const FRAME_HEADER: &[u8] = b"\x01\x09";

    pub(super) fn to_envelope(self) -> Vec<u8> {
        let (flag, seconds) = (self.is_signed_in.into(), self.excused.as_secs_f64());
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
            excused: Duration::try_from_secs_f64(f64::from_be_bytes(*rest.first_chunk()?)).ok()?,
        })
    }
}

#[derive(Debug)]
pub struct Request {
    pub briefing: Briefing,
    pub size: usize,
    /// `None` if there was no memory for them. The request needs an answer all the same.
    pub bytes: Option<Vec<u8>>,
    received: usize,
}

#[derive(Debug)]
pub struct WorkerLink {
    /// Private, so that a job that outlives its worker does not make the worker seem alive.
    socket: PrivateFd<OwnedFd>,
    decoder: Decoder,
    buffer: Box<[u8]>,
    request: Option<Request>,
}

impl WorkerLink {
    pub fn connect(endpoint: &Endpoint) -> io::Result<Self> {
        let socket = PrivateFd::open(|| endpoint.connect())?;
        let opening = Role::Rep.opening();
        // A new socket has room for that much.
        if socket::send(&socket, &opening, &[])? < opening.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(Self {
            socket,
            decoder: Decoder::new(Role::Rep),
            buffer: vec![0; 64 << 10].into(),
            request: None,
        })
    }

    /// What to watch for reading.
    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// The next request, if all of it has come.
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
                    let briefing = Briefing::from_envelope(&envelope).unwrap_or_default();
                    self.request = Some(Request {
                        briefing,
                        size,
                        bytes,
                        received: 0,
                    });
                }
            }
            // The broker sends nothing more until it has the reply.
            if let Some(request) = &mut self.request {
                request.received += input.len();
                if let Some(bytes) = &mut request.bytes {
                    bytes.extend(input);
                }
            }
            if let Some(request) = self.request.take_if(|it| it.received >= it.size) {
                return Ok(Some(request));
            }
        }
    }

    /// Sends more of the reply `body`, for a moment at most, and returns whether all has gone.
    ///
    /// `sent` begins at zero, and keeps the progress between calls.
    pub fn reply(
        &self,
        body: &[u8],
        is_rendered_pillar: bool,
        sent: &mut usize,
    ) -> io::Result<bool> {
        let envelope = if is_rendered_pillar {
            RENDERED
        } else {
            DELIMITER
        };
        let head = zmtp::head(envelope, body.len());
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
