//! A sans-I/O codec for ZMTP 3.0 and 3.1, the wire protocol of `ZeroMQ`, with the NULL mechanism.
//!
//! The specifications are `ZeroMQ` RFCs 23 and 37. The broker does not use libzmq, whose sockets
//! neither report that a peer has disconnected nor let one peer be left unread.

use std::mem;
use std::time::Duration;

// The flags of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

// The layout of the greeting.
const GREETING_SIZE: usize = 64;
const MAJOR: usize = 10;
const MINOR: usize = 11;
const MECHANISM: std::ops::Range<usize> = 12..32;
const NULL: &[u8; 20] = b"NULL\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

const MAX_COMMAND: usize = 1024;
const MAX_ENVELOPE: usize = 512;
const MAX_IDENTITY: usize = 255;
const MAX_PING_CONTEXT: usize = 16;
/// No valid request is larger, because this is the length of msgpack's longest string.
const MAX_REQUEST: usize = u32::MAX as usize;

/// The empty frame that ends an envelope, and the whole envelope of a plain REQ socket.
pub const DELIMITER: &[u8] = &[MORE, 0];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The handshake is complete.
    Ready {
        identity: Vec<u8>,
    },
    Ping {
        ttl: Duration,
        context: Vec<u8>,
    },
    /// The next `size` bytes are a message's body. The caller reads them itself, and does not feed
    /// them to the decoder.
    ///
    /// `envelope` holds the frames before the body, still encoded, to be sent again before the
    /// reply.
    Message {
        envelope: Vec<u8>,
        size: usize,
    },
}

/// A peer's violation of the protocol. In the messages, "it" is the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("it does not speak ZMTP 3")]
    Greeting,
    #[error("it asks for a security mechanism")]
    Mechanism,
    #[error("its socket type is not allowed here")]
    SocketType,
    #[error("it sent a malformed frame or command")]
    Malformed,
    #[error("its message is not an envelope and one body")]
    Envelope,
    #[error("it announced a frame of {size} bytes, and the limit is {limit}")]
    TooLarge { size: u64, limit: usize },
}

/// The `ZeroMQ` socket type that our end of a connection acts as.
#[derive(Clone, Copy, Debug)]
pub enum SocketType {
    /// The broker, towards a client.
    Router,
    /// The broker, towards a worker.
    Dealer,
    /// A worker, towards the broker.
    Rep,
}

impl SocketType {
    /// Our half of the handshake: the greeting and the READY command.
    pub fn handshake(self) -> Vec<u8> {
        self.handshake_with(&[])
    }

    /// A handshake that gives the peer `pid` as our identity.
    pub fn handshake_with_pid(self, pid: u32) -> Vec<u8> {
        self.handshake_with(&[&b"\x08Identity\0\0\0\x04"[..], &pid.to_be_bytes()].concat())
    }

    fn handshake_with(self, properties: &[u8]) -> Vec<u8> {
        let mut out = vec![0; GREETING_SIZE];
        (out[0], out[9], out[MAJOR], out[MINOR]) = (0xff, 0x7f, 3, 1);
        out[MECHANISM].copy_from_slice(NULL);
        let ready: &[u8] = match self {
            Self::Router => b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER",
            Self::Dealer => b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER",
            Self::Rep => b"\x05READY\x0bSocket-Type\0\0\0\x03REP",
        };
        out.extend(command(&[ready, properties]));
        out
    }

    fn accepts(self, peer_type: &[u8]) -> bool {
        matches!(
            (self, peer_type),
            (Self::Router, b"REQ" | b"DEALER" | b"ROUTER")
                | (Self::Dealer, b"REP")
                | (Self::Rep, b"DEALER")
        )
    }
}

/// The bytes that go before a body of `size` bytes: the envelope and the body's frame header.
pub fn head(envelope: &[u8], size: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(envelope.len() + 9);
    out.extend(envelope);
    push_header(&mut out, 0, size);
    out
}

pub fn ping() -> Vec<u8> {
    command(&[b"\x04PING\0\0"])
}

pub fn pong(context: &[u8]) -> Vec<u8> {
    command(&[b"\x04PONG", context])
}

fn command(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let mut out = Vec::new();
    push_header(&mut out, COMMAND, body.len());
    out.extend(body);
    out
}

fn push_header(out: &mut Vec<u8>, flags: u8, size: usize) {
    if let Ok(size) = u8::try_from(size) {
        out.extend([flags, size]);
    } else {
        out.push(flags | LONG);
        out.extend((size as u64).to_be_bytes());
    }
}

/// The piece of the stream that the decoder is reading.
#[derive(Clone, Copy, Debug)]
enum Piece {
    Greeting,
    Header,
    Content { flags: u8, size: usize },
}

/// Decodes one peer's bytes into events. Bodies bypass it, so its buffers stay small.
#[derive(Debug)]
pub struct Decoder {
    socket_type: SocketType,
    piece: Piece,
    buffer: Vec<u8>,
    envelope: Vec<u8>,
    envelope_ended: bool,
    is_ready: bool,
    supports_ping: bool,
}

impl Decoder {
    pub fn new(socket_type: SocketType) -> Self {
        Self {
            socket_type,
            piece: Piece::Greeting,
            buffer: Vec::new(),
            envelope: Vec::new(),
            envelope_ended: false,
            is_ready: false,
            supports_ping: false,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Whether the peer speaks ZMTP 3.1, which added heartbeats.
    pub fn supports_ping(&self) -> bool {
        self.supports_ping
    }

    /// How many bytes can be fed without passing the end of a greeting, header or frame.
    pub fn missing(&self) -> usize {
        let size = match (self.piece, self.buffer.first()) {
            (Piece::Greeting, _) => GREETING_SIZE,
            (Piece::Header, Some(flags)) if flags & LONG != 0 => 9,
            (Piece::Header, _) => 2,
            (Piece::Content { size, .. }, _) => size,
        };
        size - self.buffer.len()
    }

    /// Consumes `input` up to the next event. `None` means that `input` was used up without an
    /// event.
    pub fn feed(&mut self, input: &mut &[u8]) -> Result<Option<Event>, ProtocolError> {
        loop {
            let missing = self.missing();
            if missing == 0 {
                match self.end_piece()? {
                    Some(event) => return Ok(Some(event)),
                    None => continue,
                }
            }
            if input.is_empty() {
                return Ok(None);
            }
            let (chunk, rest) = input.split_at(missing.min(input.len()));
            *input = rest;
            self.buffer.extend(chunk);
            if matches!(self.piece, Piece::Greeting) {
                check_greeting(&self.buffer)?;
            }
        }
    }

    fn end_piece(&mut self) -> Result<Option<Event>, ProtocolError> {
        let bytes = mem::take(&mut self.buffer);
        match mem::replace(&mut self.piece, Piece::Header) {
            Piece::Greeting => self.supports_ping = (bytes[MAJOR], bytes[MINOR]) >= (3, 1),
            Piece::Header => {
                let (flags, size) = self.parse_header(bytes[0], &bytes[1..])?;
                if flags & (MORE | COMMAND) != 0 {
                    self.piece = Piece::Content { flags, size };
                } else if self.envelope_ended {
                    self.envelope_ended = false;
                    let envelope = mem::take(&mut self.envelope);
                    return Ok(Some(Event::Message { envelope, size }));
                }
            }
            Piece::Content { flags, .. } if flags & COMMAND != 0 => return self.command(&bytes),
            Piece::Content { .. } => {
                push_header(&mut self.envelope, MORE, bytes.len());
                self.envelope.extend(&bytes);
                self.envelope_ended = bytes.is_empty();
            }
        }
        Ok(None)
    }

    fn parse_header(&self, flags: u8, size: &[u8]) -> Result<(u8, usize), ProtocolError> {
        let size = size
            .iter()
            .fold(0, |size, &byte| size << 8 | u64::from(byte));
        // ZMQ_PROBE_ROUTER makes a peer begin with an empty message.
        let is_probe = size == 0 && self.envelope.is_empty();
        let limit = match flags & !LONG {
            COMMAND => MAX_COMMAND,
            _ if !self.is_ready => return Err(ProtocolError::Malformed),
            MORE if !self.envelope_ended && self.envelope.len() < MAX_ENVELOPE => MAX_IDENTITY,
            0 if self.envelope_ended || is_probe => match self.socket_type {
                SocketType::Router => MAX_REQUEST,
                SocketType::Dealer | SocketType::Rep => usize::MAX,
            },
            0 | MORE => return Err(ProtocolError::Envelope),
            _ => return Err(ProtocolError::Malformed),
        };
        match usize::try_from(size) {
            Ok(size) if size <= limit => Ok((flags, size)),
            _ => Err(ProtocolError::TooLarge { size, limit }),
        }
    }

    fn command(&mut self, mut data: &[u8]) -> Result<Option<Event>, ProtocolError> {
        match (self.is_ready, take_field::<1>(&mut data)?) {
            (false, b"READY") => self.ready(data).map(Some),
            (false, _) | (true, b"READY" | b"ERROR") => Err(ProtocolError::Malformed),
            (true, b"PING") => {
                let (tenths, context) = data.split_first_chunk().ok_or(ProtocolError::Malformed)?;
                Ok(Some(Event::Ping {
                    ttl: Duration::from_millis(100) * u16::from_be_bytes(*tenths).into(),
                    context: context[..context.len().min(MAX_PING_CONTEXT)].to_vec(),
                }))
            }
            (true, _) => Ok(None),
        }
    }

    fn ready(&mut self, mut properties: &[u8]) -> Result<Event, ProtocolError> {
        let (mut peer_type, mut identity): (&[u8], &[u8]) = (&[], &[]);
        while !properties.is_empty() {
            let name = take_field::<1>(&mut properties)?;
            let value = take_field::<4>(&mut properties)?;
            if name.eq_ignore_ascii_case(b"Socket-Type") {
                peer_type = value;
            } else if name.eq_ignore_ascii_case(b"Identity") {
                identity = value;
            }
        }
        if !self.socket_type.accepts(peer_type) {
            return Err(ProtocolError::SocketType);
        }
        if identity.len() > MAX_IDENTITY {
            return Err(ProtocolError::Malformed);
        }
        self.is_ready = true;
        Ok(Event::Ready {
            identity: identity.to_vec(),
        })
    }
}

/// Checks as much of a greeting as has arrived, so that another protocol is refused at once.
fn check_greeting(start: &[u8]) -> Result<(), ProtocolError> {
    let holds =
        |index: usize, test: fn(u8) -> bool| start.get(index).is_none_or(|&byte| test(byte));
    let has_signature = holds(0, |byte| byte == 0xff) && holds(9, |byte| byte & 1 == 1);
    if !has_signature || !holds(MAJOR, |major| major >= 3) {
        return Err(ProtocolError::Greeting);
    }
    match start.get(MECHANISM) {
        Some(mechanism) if mechanism != NULL => Err(ProtocolError::Mechanism),
        _ => Ok(()),
    }
}

/// Takes a field that is prefixed with its length, in `N` big-endian bytes.
fn take_field<'a, const N: usize>(data: &mut &'a [u8]) -> Result<&'a [u8], ProtocolError> {
    let length = data.split_off(..N).ok_or(ProtocolError::Malformed)?;
    let length = length
        .iter()
        .fold(0, |length, &byte| length << 8 | usize::from(byte));
    data.split_off(..length).ok_or(ProtocolError::Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    fn decode(stream: &[u8], chunk_size: usize) -> Result<Vec<Event>, ProtocolError> {
        let mut decoder = Decoder::new(SocketType::Router);
        let (mut events, mut body_left) = (Vec::new(), 0);
        for mut chunk in stream.chunks(chunk_size) {
            loop {
                let count = chunk.len().min(body_left);
                (chunk, body_left) = (&chunk[count..], body_left - count);
                let Some(event) = decoder.feed(&mut chunk)? else {
                    break;
                };
                if let Event::Message { size, .. } = event {
                    body_left = size;
                }
                events.push(event);
            }
            assert!(decoder.missing() > 0);
            assert!(
                decoder.buffer.len() + decoder.envelope.len() <= MAX_COMMAND + 2 * MAX_ENVELOPE
            );
        }
        Ok(events)
    }

    fn after_handshake(bytes: &[u8]) -> Result<Vec<Event>, ProtocolError> {
        let mut events = decode(&[&SocketType::Dealer.handshake(), bytes].concat(), 7)?;
        Ok(events.split_off(1))
    }

    #[test]
    fn other_protocols_are_refused_from_their_first_bytes() {
        assert_eq!(decode(b"G", 1), Err(ProtocolError::Greeting));
        assert_eq!(
            decode(b"\xff\0\0\0\0\0\0\0\x01\x7f\x01", 1),
            Err(ProtocolError::Greeting)
        );
        let mut curve = SocketType::Dealer.handshake();
        curve[12..17].copy_from_slice(b"CURVE");
        assert_eq!(decode(&curve, 1), Err(ProtocolError::Mechanism));
        assert_eq!(
            decode(&SocketType::Rep.handshake(), 1),
            Err(ProtocolError::SocketType)
        );
    }

    #[test]
    fn frames_out_of_place_are_refused() {
        let before_ready = [&SocketType::Dealer.handshake()[..GREETING_SIZE], DELIMITER].concat();
        assert_eq!(decode(&before_ready, 1), Err(ProtocolError::Malformed));
        assert_eq!(after_handshake(b"\x08\x00"), Err(ProtocolError::Malformed));
        assert_eq!(after_handshake(b"\x05\x00"), Err(ProtocolError::Malformed));
        assert_eq!(after_handshake(b"\x00\x01x"), Err(ProtocolError::Envelope));
        assert_eq!(
            after_handshake(b"\x01\x00\x01\x01x"),
            Err(ProtocolError::Envelope)
        );
        assert_eq!(
            after_handshake(&b"\x01\x01x".repeat(200)),
            Err(ProtocolError::Envelope)
        );
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let error = ProtocolError::TooLarge {
            size: 1 << 40,
            limit: MAX_REQUEST,
        };
        assert_eq!(after_handshake(&head(DELIMITER, 1 << 40)), Err(error));
    }

    #[test]
    fn probes_and_unknown_commands_are_ignored_and_a_ping_may_split_a_message() {
        let stream = b"\x00\x00\x04\x03\x02HI\x01\x00\x04\x09\x04PING\x00\x0fab\x00\x01x";
        let ping = Event::Ping {
            ttl: Duration::from_millis(1500),
            context: b"ab".into(),
        };
        let message = Event::Message {
            envelope: DELIMITER.into(),
            size: 1,
        };
        assert_eq!(after_handshake(stream), Ok(vec![ping, message]));
    }

    fn conversation(bodies: &[Vec<u8>]) -> Vec<u8> {
        let mut stream = SocketType::Dealer.handshake();
        for body in bodies {
            stream.extend(head(b"\x01\x02id\x01\x00", body.len()));
            stream.extend(body);
            stream.extend(pong(b""));
        }
        stream
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]

        #[test]
        fn messages_survive_any_chunking(
            bodies in vec(vec(any::<u8>(), 0..400), 0..4),
            chunk_size in 1..500usize,
        ) {
            let events = decode(&conversation(&bodies), chunk_size).unwrap();
            let expected = bodies.into_iter().map(|body| Event::Message {
                envelope: b"\x01\x02id\x01\x00".into(),
                size: body.len(),
            });
            prop_assert_eq!(&events[1..], expected.collect::<Vec<_>>());
        }

        #[test]
        fn damage_reads_the_same_in_any_chunking(
            bodies in vec(vec(0..8u8, 0..20), 0..6),
            damage in vec((any::<Index>(), prop_oneof![0..8u8, any::<u8>()]), 1..4),
        ) {
            let mut stream = conversation(&bodies);
            for (index, byte) in damage {
                *index.get_mut(&mut stream) = byte;
            }
            prop_assert_eq!(decode(&stream, 1), decode(&stream, stream.len()));
        }
    }
}
