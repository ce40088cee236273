//! The journal's format: a sequence of records, each of which can be read without the others.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | [`MARKER`], which ends in the format's version |
//! | 4 | The length of the body, little-endian |
//! | 4 | The CRC-32 of the body, little-endian |
//! | | The body, in msgpack: `[kind, name, number, payload]` |
//!
//! After damage, reading resumes at the next marker, so one bad byte costs one record.

use std::sync::Arc;

use serde::{Serialize, Serializer};

/// The version of the format, which includes the payloads. It is also in the file's name.
pub const VERSION: u8 = 1;
/// No UTF-8 text has its first two bytes, and no path has the zero bytes of the length after it. So
/// a log line or a file name cannot pass for a record.
const MARKER: [u8; 4] = [0xc1, 0xff, b'j', VERSION];
const HEADER_BYTES: usize = 12;
/// About what a record takes besides its name and payload.
pub const OVERHEAD: usize = HEADER_BYTES + 12;

/// A serialized event or state.
pub type Payload = Arc<[u8]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The first record of every file.
    Opened,
    /// An event of a queue. It replaces an earlier record with the same number.
    Event(Arc<str>, u64, Payload),
    /// A master has confirmed the queue's events up to and including this number.
    Confirmed(Arc<str>, u64),
    /// The new value of a state. An empty one deletes it.
    State(Arc<str>, Payload),
    /// The process stopped cleanly, and the records before this one have all its events.
    Closed,
}

impl Record {
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        let fields: (u8, &str, u64, Binary) = match self {
            Self::Event(queue, number, payload) => (0, queue, *number, Binary(payload)),
            Self::Confirmed(queue, number) => (1, queue, *number, Binary(&[])),
            Self::State(key, payload) => (2, key, 0, Binary(payload)),
            Self::Opened => (3, "", 0, Binary(&[])),
            Self::Closed => (4, "", 0, Binary(&[])),
        };
        let start = bytes.len();
        bytes.extend_from_slice(&[0; HEADER_BYTES]);
        rmp_serde::encode::write(bytes, &fields).expect("a vector takes any bytes");
        let (header, body) = bytes[start..].split_at_mut(HEADER_BYTES);
        let length = u32::try_from(body.len()).expect("no event or state has 4 GiB");
        let fields = [
            MARKER,
            length.to_le_bytes(),
            crc32fast::hash(body).to_le_bytes(),
        ];
        header.copy_from_slice(fields.as_flattened());
    }

    /// Reads the record that `bytes` start with. Returns it and the remaining bytes.
    fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (length, rest) = bytes.strip_prefix(&MARKER)?.split_first_chunk()?;
        let (checksum, rest) = rest.split_first_chunk()?;
        let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length).try_into().ok()?)?;
        if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let (kind, name, number, payload): (u8, &str, u64, &[u8]) =
            rmp_serde::from_slice(body).ok()?;
        let record = match kind {
            0 => Self::Event(name.into(), number, payload.into()),
            1 => Self::Confirmed(name.into(), number),
            2 => Self::State(name.into(), payload.into()),
            3 => Self::Opened,
            4 => Self::Closed,
            _ => return None,
        };
        Some((record, rest))
    }
}

/// Yields each record in `bytes`, and `None` for each stretch that is not one.
pub fn read(mut bytes: &[u8]) -> impl Iterator<Item = Option<Record>> {
    std::iter::from_fn(move || {
        if let Some((record, rest)) = Record::parse(bytes) {
            bytes = rest;
            return Some(Some(record));
        }
        let rest = bytes.get(1..)?;
        let next = rest.windows(MARKER.len()).position(|four| four == MARKER);
        bytes = &rest[next.unwrap_or(rest.len())..];
        Some(None)
    })
}

/// Makes serde write a slice as one string of bytes, and not as a list of numbers.
pub struct Binary<'a>(pub &'a [u8]);

impl Serialize for Binary<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}
