//! A streaming msgpack scanner: finds a few fields in a message of any size, one window at a time.
//!
//! Strings are skipped without being read. The functions are `async` only so that they can yield
//! between windows and wait for the disk. There is no async runtime: the event loop polls them.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;
use std::{io, mem};

use rmp::Marker;

use crate::msgpack::{Reader, Token};
use crate::request::broker::storage::Cursor;

/// How many bytes are read from the source at a time.
const WINDOW: usize = 16 << 10;
/// The scanner yields after this many windows, enough for a long string and the fields around it.
const WINDOWS_PER_STEP: usize = 4;
/// The most bytes of one message that are read to find its fields.
const MAX_SCANNED: usize = 4 << 20;
/// The most bytes of a field's value that are kept.
const MAX_HEAD: usize = 1024;
/// The longest header of a msgpack value: a marker and a 32-bit length.
const MAX_HEADER: usize = 5;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not msgpack")]
    NotMsgpack,
    /// The broker cannot read the message, but a worker may be able to.
    #[error("the broker cannot read it")]
    Unreadable,
    #[error(transparent)]
    Disk(#[from] io::Error),
}

/// A random-access source of bytes.
pub trait Source: Send {
    fn len(&self) -> usize;

    fn read(&mut self, range: Range<usize>) -> impl Future<Output = Result<Vec<u8>, Error>> + Send;
}

impl Source for &[u8] {
    fn len(&self) -> usize {
        <[u8]>::len(self)
    }

    async fn read(&mut self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        Ok(self[range].to_vec())
    }
}

impl Source for Cursor {
    fn len(&self) -> usize {
        self.body().len()
    }

    async fn read(&mut self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(range.len())
            .map_err(|_| Error::Unreadable)?;
        while bytes.len() < range.len() {
            let copy_next = poll_fn(|_| {
                let missing = range.len() - bytes.len();
                self.poll_at(range.end - missing, missing)
                    .map_ok(|next| bytes.extend(&next[..next.len().min(missing)]))
            });
            copy_next.await?;
        }
        self.release();
        Ok(bytes)
    }
}

/// Yields to the event loop once, and asks to be polled again.
pub async fn yield_now() {
    let mut has_yielded = false;
    let once = poll_fn(|context| {
        if mem::replace(&mut has_yielded, true) {
            Poll::Ready(())
        } else {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    });
    once.await;
}

/// The value of one key in a map.
#[derive(Debug)]
pub struct Field {
    /// Where the encoded value is in the source.
    pub range: Range<usize>,
    /// The start of the encoded value, which is all of a short one.
    pub head: Vec<u8>,
}

impl Field {
    pub fn text(&self) -> Option<&str> {
        match Reader::new(&self.head).token() {
            Ok(Token::Str(bytes) | Token::Bin(bytes)) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<u64> {
        match Reader::new(&self.head).token() {
            Ok(Token::Unsigned(number)) => Some(number),
            _ => None,
        }
    }

    /// Where the value's content is in the source, if it is a `str` or a `bin`. Salt puts arbitrary
    /// bytes in both.
    pub fn string(&self) -> Option<Range<usize>> {
        let header = Header::parse(&self.head).ok()?;
        (header.shape == Shape::String).then(|| self.range.start + header.size..self.range.end)
    }
}

/// The text of a field that may be missing.
pub fn text(field: Option<&Field>) -> Option<&str> {
    field?.text()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    String,
    Array,
    Map,
    Other,
}

/// The header of a msgpack value, which tells how much follows.
#[derive(Clone, Copy, Debug)]
struct Header {
    shape: Shape,
    /// The bytes of the header itself.
    size: usize,
    /// The number of items in an array, of entries in a map, or else of bytes after the header.
    length: usize,
}

impl Header {
    fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let &marker = bytes.first().ok_or(Error::NotMsgpack)?;
        // `width` is the size of the length field, and `fixed` is added to that field's value.
        let (shape, width, fixed) = match Marker::from_u8(marker) {
            Marker::Reserved => return Err(Error::NotMsgpack),
            Marker::Null | Marker::False | Marker::True | Marker::FixPos(_) | Marker::FixNeg(_) => {
                (Shape::Other, 0, 0)
            }
            Marker::U8 | Marker::I8 => (Shape::Other, 0, 1),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (Shape::Other, 0, 2),
            Marker::FixExt2 => (Shape::Other, 0, 3),
            Marker::U32 | Marker::I32 | Marker::F32 => (Shape::Other, 0, 4),
            Marker::FixExt4 => (Shape::Other, 0, 5),
            Marker::U64 | Marker::I64 | Marker::F64 => (Shape::Other, 0, 8),
            Marker::FixExt8 => (Shape::Other, 0, 9),
            Marker::FixExt16 => (Shape::Other, 0, 17),
            Marker::Ext8 => (Shape::Other, 1, 1),
            Marker::Ext16 => (Shape::Other, 2, 1),
            Marker::Ext32 => (Shape::Other, 4, 1),
            Marker::FixStr(length) => (Shape::String, 0, length),
            Marker::Str8 | Marker::Bin8 => (Shape::String, 1, 0),
            Marker::Str16 | Marker::Bin16 => (Shape::String, 2, 0),
            Marker::Str32 | Marker::Bin32 => (Shape::String, 4, 0),
            Marker::FixArray(length) => (Shape::Array, 0, length),
            Marker::Array16 => (Shape::Array, 2, 0),
            Marker::Array32 => (Shape::Array, 4, 0),
            Marker::FixMap(length) => (Shape::Map, 0, length),
            Marker::Map16 => (Shape::Map, 2, 0),
            Marker::Map32 => (Shape::Map, 4, 0),
        };
        let size = 1 + width;
        let digits = bytes.get(1..size).ok_or(Error::NotMsgpack)?;
        let length = digits
            .iter()
            .fold(0, |length, &byte| length << 8 | usize::from(byte));
        Ok(Self {
            shape,
            size,
            length: length.saturating_add(fixed.into()),
        })
    }
}

#[derive(Debug)]
pub struct Scanner<S> {
    source: S,
    /// Where the next value begins.
    pub position: usize,
    len: usize,
    window: Vec<u8>,
    window_start: usize,
    /// How many windows have been read.
    windows: usize,
}

impl<S: Source> Scanner<S> {
    pub fn new(source: S) -> Self {
        Self {
            len: source.len(),
            source,
            position: 0,
            window: Vec::new(),
            window_start: 0,
            windows: 0,
        }
    }

    pub fn into_source(self) -> S {
        self.source
    }

    pub fn is_at_end(&self) -> bool {
        self.position == self.len
    }

    /// Skips `prefix`, and fails if other bytes come next.
    pub async fn expect(&mut self, prefix: &[u8]) -> Result<(), Error> {
        let is_there = self.peek(prefix.len()).await?.starts_with(prefix);
        self.position += prefix.len();
        is_there.then_some(()).ok_or(Error::NotMsgpack)
    }

    /// Scans one value. If it is a map, returns the field for each of `names`.
    ///
    /// The scan stops in the middle of the map once `is_enough` holds for the fields found so far.
    pub async fn fields<const N: usize>(
        &mut self,
        names: [&str; N],
        is_enough: impl Fn(&[Option<Field>; N]) -> bool,
    ) -> Result<[Option<Field>; N], Error> {
        let mut found = [const { None }; N];
        let map = Header::parse(self.peek(MAX_HEADER).await?)?;
        if map.shape != Shape::Map {
            return self.skip().await.map(|()| found);
        }
        self.position += map.size;
        for _ in 0..map.length {
            let index = match Reader::new(self.peek(MAX_HEAD).await?).token() {
                Ok(Token::Str(key) | Token::Bin(key)) => {
                    names.iter().position(|name| name.as_bytes() == key)
                }
                _ => None,
            };
            self.skip().await?;
            let Some(index) = index else {
                self.skip().await?;
                continue;
            };
            let (start, next) = (self.position, self.peek(MAX_HEAD).await?);
            let mut head = next[..next.len().min(MAX_HEAD)].to_vec();
            self.skip().await?;
            let range = start..self.position;
            head.truncate(range.len());
            // As in Python, the last of two equal keys wins.
            found[index] = Some(Field { range, head });
            if is_enough(&found) {
                break;
            }
        }
        Ok(found)
    }

    /// Skips one whole value. It counts items instead of recursing, so any depth is safe.
    async fn skip(&mut self) -> Result<(), Error> {
        let mut left = 1usize;
        while left > 0 {
            if self.buffered(MAX_HEADER).is_none() {
                self.peek(MAX_HEADER).await?;
            }
            let header = Header::parse(&self.window[self.position - self.window_start..])?;
            let (bytes, items) = match header.shape {
                Shape::Array => (0, header.length),
                Shape::Map => (0, header.length.saturating_mul(2)),
                Shape::String | Shape::Other => (header.length, 0),
            };
            self.position = (self.position + header.size).saturating_add(bytes);
            left = (left - 1).saturating_add(items);
            // Each remaining item takes at least one byte.
            if self.position.saturating_add(left) > self.len {
                return Err(Error::NotMsgpack);
            }
        }
        Ok(())
    }

    /// The bytes from `position` on: `count` or more, unless the source ends sooner.
    async fn peek(&mut self, count: usize) -> Result<&[u8], Error> {
        if self.buffered(count).is_none() {
            if self.windows * WINDOW >= MAX_SCANNED {
                return Err(Error::Unreadable);
            }
            // Thousands of scanners may be waiting, so each frees its window before it can yield.
            self.window = Vec::new();
            self.windows += 1;
            if self.windows.is_multiple_of(WINDOWS_PER_STEP) {
                yield_now().await;
            }
            let range = self.position..self.len.min(self.position + WINDOW);
            self.window = self.source.read(range).await?;
            self.window_start = self.position;
        }
        Ok(&self.window[self.position - self.window_start..])
    }

    fn buffered(&self, count: usize) -> Option<&[u8]> {
        let start = self.position.checked_sub(self.window_start)?;
        self.window
            .get(start..start + count.min(self.len - self.position))
    }
}

/// Runs a scan to its end. The source must be in memory, since this polls in a busy loop.
pub fn block_on<T>(scan: impl Future<Output = T>) -> T {
    let mut scan = std::pin::pin!(scan);
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    loop {
        if let Poll::Ready(result) = scan.as_mut().poll(&mut context) {
            return result;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn is_one_value(bytes: &[u8]) -> Result<bool, Error> {
        let mut scanner = Scanner::new(bytes);
        block_on(scanner.fields(["a"], |_| false))?;
        Ok(scanner.is_at_end())
    }

    #[test]
    fn work_is_bounded_however_deep_or_long_the_value() {
        let nested = |depth| [vec![0x91; depth], vec![0xc0]].concat();
        assert!(is_one_value(&nested(MAX_SCANNED / 2)).unwrap());
        assert!(matches!(
            is_one_value(&nested(2 * MAX_SCANNED)),
            Err(Error::Unreadable)
        ));
        let string = [&b"\xdb\x01\0\0\0"[..], &vec![0; 1 << 24]].concat();
        assert!(is_one_value(&string).unwrap());
    }

    proptest! {
        #![proptest_config(crate::seeded(5000))]

        #[test]
        fn the_scanner_agrees_with_the_codecs_reader(
            noise in vec(prop_oneof![0..3u8, 0x80..0x84u8, 0xc0..0xe0u8, any::<u8>()], 0..40),
            padding in prop_oneof![Just(0), WINDOW - 20..WINDOW],
        ) {
            // The padding puts the noise across the end of a window.
            let mut bytes = vec![0x92];
            rmp::encode::write_bin(&mut bytes, &vec![0; padding]).unwrap();
            let bytes = if padding == 0 { noise } else { [bytes, noise].concat() };
            let mut reader = Reader::new(&bytes);
            let expected = reader.skip().ok().map(|_| reader.is_empty());
            prop_assert_eq!(is_one_value(&bytes).ok(), expected);
        }
    }
}
