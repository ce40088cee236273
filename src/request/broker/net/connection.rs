//! A non-blocking ZMTP connection: its socket, the incoming message and the queue of outgoing ones.

use std::collections::{TryReserveError, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net;

use super::socket;
use super::zmtp::{self, Decoder, SocketType};
use crate::request::broker::limits::READ_SIZE;
use crate::request::broker::peer_id::PeerId;
use crate::request::broker::storage::{Body, Charge, Cursor, Store};

/// The estimated bytes of bookkeeping for one outgoing message.
const OUTGOING_OVERHEAD: usize = 256;

/// A message whose size has been announced, and whose body is being received.
#[derive(Debug)]
pub struct Incoming {
    pub envelope: Vec<u8>,
    pub size: usize,
    pub received: usize,
    pub since: Instant,
    /// Allocated when the first byte arrives.
    pub body: Option<Body>,
    /// Whether the body's bytes are thrown away as they arrive.
    pub is_discarded: bool,
}

impl Incoming {
    pub fn new(now: Instant, envelope: Vec<u8>, size: usize) -> Self {
        Self {
            envelope,
            size,
            received: 0,
            since: now,
            body: None,
            is_discarded: false,
        }
    }

    /// Appends `input` to the body. If the allocation fails, the whole message is discarded.
    pub fn append(
        &mut self,
        input: &[u8],
        new_body: impl FnOnce() -> Body,
    ) -> Result<(), TryReserveError> {
        self.received += input.len();
        if self.is_discarded {
            return Ok(());
        }
        let appended = self.body.get_or_insert_with(new_body).append(input);
        appended.inspect_err(|_| (self.body, self.is_discarded) = (None, true))
    }

    pub fn missing(&self) -> usize {
        self.size - self.received
    }
}

#[derive(Debug)]
struct Outgoing {
    head: Vec<u8>,
    body: Option<(Cursor, Charge)>,
    size: usize,
    sent: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Disk(io::Error),
}

#[derive(Debug)]
pub struct Connection {
    socket: OwnedFd,
    id: PeerId,
    socket_type: SocketType,
    pub decoder: Decoder,
    pub incoming: Option<Incoming>,
    outbox: VecDeque<Outgoing>,
    interest: EventFlags,
}

impl Connection {
    /// Queues our half of the handshake, which the first `flush` sends.
    pub fn new(socket: OwnedFd, id: PeerId, socket_type: SocketType) -> Self {
        let mut connection = Self {
            socket,
            id,
            socket_type,
            decoder: Decoder::new(socket_type),
            incoming: None,
            outbox: VecDeque::new(),
            interest: EventFlags::empty(),
        };
        connection.push_command(socket_type.handshake());
        connection
    }

    /// How many messages wait to be sent.
    pub fn outbox_len(&self) -> usize {
        self.outbox.len()
    }

    /// Whether any bytes are waiting for the peer to read, in the outbox or in the kernel.
    pub fn is_backed_up(&self) -> bool {
        !self.outbox.is_empty() || self.unsent_in_kernel() > 0
    }

    pub fn unsent_in_kernel(&self) -> usize {
        socket::unsent_bytes(&self.socket)
    }

    /// Whether the next bytes to send are being read from disk.
    pub fn waits_for_disk(&self) -> bool {
        let body = self.outbox.front().and_then(|first| first.body.as_ref());
        body.is_some_and(|(cursor, _)| cursor.is_loading())
    }

    /// The bytes that the outgoing messages hold, in memory or on disk.
    pub fn held_for_sending(&self) -> usize {
        let bodies = self
            .outbox
            .iter()
            .filter_map(|message| message.body.as_ref());
        bodies
            .map(|(cursor, _)| OUTGOING_OVERHEAD + cursor.body().held())
            .sum()
    }

    pub fn push_message(&mut self, store: &Store, envelope: &[u8], body: Body) {
        let head = zmtp::head(envelope, body.len());
        let size = head.len() + body.len();
        let charge = store.replies().charge(OUTGOING_OVERHEAD + head.len());
        let cursor = if self.is_client() {
            store.reply_cursor(body, self.id)
        } else {
            store.request_cursor(body, self.id)
        };
        self.outbox.push_back(Outgoing {
            head,
            body: Some((cursor, charge)),
            size,
            sent: 0,
        });
    }

    /// Queues a command, unless the outbox holds other bytes. Those serve as a heartbeat just as
    /// well.
    pub fn push_command(&mut self, command: Vec<u8>) {
        if self.outbox.is_empty() {
            self.outbox.push_back(Outgoing {
                size: command.len(),
                head: command,
                body: None,
                sent: 0,
            });
        }
    }

    /// Sends what the kernel accepts, stopping after about `READ_SIZE` bytes, and returns the
    /// count.
    pub fn flush(&mut self) -> Result<usize, SendError> {
        let (mut total, is_client) = (0, self.is_client());
        // A client whose reply is on disk is probably slow, so load less for it at a time.
        let load_size = if is_client { READ_SIZE / 4 } else { READ_SIZE };
        while let Some(message) = self.outbox.front_mut() {
            let in_head = message.sent.min(message.head.len());
            let offset = message.sent - in_head;
            let bytes = match &mut message.body {
                Some((cursor, _)) if message.head.len() + offset < message.size => {
                    match cursor.poll_at(offset, load_size) {
                        Poll::Ready(bytes) => bytes.map_err(SendError::Disk)?,
                        Poll::Pending => break,
                    }
                }
                _ => &[],
            };
            let head = &message.head[in_head..];
            let count = socket::send(&self.socket, head, bytes)?;
            let is_full = count < head.len() + bytes.len();
            total += count;
            message.sent += count;
            if message.sent == message.size {
                self.outbox.pop_front();
            } else if let Some((cursor, _)) = &mut message.body {
                let offset = message.sent.saturating_sub(message.head.len());
                cursor.body().discard_before(offset);
                if is_client {
                    cursor.release();
                }
            }
            if is_full || total >= READ_SIZE {
                break;
            }
        }
        if self.outbox.is_empty() {
            self.outbox.shrink_to(1);
        }
        Ok(total)
    }

    /// Drops the unsent messages and shuts down the sending side. Reading still works.
    pub fn stop_sending(&mut self) {
        self.outbox = VecDeque::new();
        // This fails only if the connection is already broken.
        let _ = net::shutdown(&self.socket, net::Shutdown::Write);
    }

    /// Whether the kernel holds received bytes that have not been read yet.
    pub fn has_input(&self) -> bool {
        rustix::io::ioctl_fionread(&self.socket).is_ok_and(|count| count > 0)
    }

    /// Reads no further than the end of the current header, frame or body.
    ///
    /// Returns the bytes that were available, which may be none. The end of the stream is an error.
    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let missing = self
            .incoming
            .as_ref()
            .map_or(self.decoder.missing(), Incoming::missing);
        let size = missing.min(buffer.len());
        socket::receive(&self.socket, &mut buffer[..size])
    }

    /// Registers the socket with `poller` for `interest`, and for writability while there are bytes
    /// ready to send.
    pub fn watch(&mut self, poller: &OwnedFd, mut interest: EventFlags) -> io::Result<()> {
        let can_send = !self.outbox.is_empty() && !self.waits_for_disk();
        interest.set(EventFlags::OUT, can_send);
        let data = EventData::new_u64(self.id);
        if interest == self.interest {
            return Ok(());
        } else if interest.is_empty() {
            // epoll reports errors and hang-ups whatever the interest, and would do so on every
            // turn.
            epoll::delete(poller, &self.socket)?;
        } else if self.interest.is_empty() {
            epoll::add(poller, &self.socket, data, interest)?;
        } else {
            epoll::modify(poller, &self.socket, data, interest)?;
        }
        self.interest = interest;
        Ok(())
    }

    fn is_client(&self) -> bool {
        matches!(self.socket_type, SocketType::Router)
    }
}
