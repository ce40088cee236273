//! Decodes msgpack into Python objects, as `salt.payload.loads` does.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use pyo3::{ffi, intern};

use super::{DATETIME_FORMAT, EXT_CONSTANT, EXT_DATETIME, Fallback, MAX_DEPTH, datetime_type};
use crate::msgpack::{Reader, Token};
use crate::python::objects;

/// Smaller messages rarely repeat their map keys, so the key cache would not pay for itself.
const MIN_SIZE_FOR_KEY_CACHE: usize = 2048;
const KEY_CACHE_BITS: u32 = 8;
const MAX_CACHED_KEY_LENGTH: usize = 31;

/// The Python types that msgpack's `str` and `bin` values are decoded to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strings {
    /// Both become `str` if they are valid UTF-8, and otherwise `bytes`.
    TextIfValid,
    /// Both become `bytes`.
    Bytes,
    /// A `str` becomes `str`, and a `bin` becomes `bytes`.
    AsMarked,
}

/// The maximum length of each kind of value.
#[derive(Clone, Copy)]
pub struct Limits {
    str: usize,
    bin: usize,
    array: usize,
    map: usize,
}

impl Limits {
    /// Reads the limits from the keyword arguments that Salt passes to `msgpack.unpackb`.
    pub fn from_keywords(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let Some(keywords) = keywords else {
            return Ok(Self {
                str: usize::MAX,
                bin: usize::MAX,
                array: usize::MAX,
                map: usize::MAX,
            });
        };
        let py = keywords.py();
        let limit = |name| {
            keywords
                .get_item(name)?
                .map_or(Ok(usize::MAX), |limit| limit.extract())
        };
        Ok(Self {
            str: limit(intern!(py, "max_str_len"))?,
            bin: limit(intern!(py, "max_bin_len"))?,
            array: limit(intern!(py, "max_array_len"))?,
            map: limit(intern!(py, "max_map_len"))?,
        })
    }
}

type Decoded<'py> = Result<Bound<'py, PyAny>, Fallback>;

pub fn decode<'py>(
    py: Python<'py>,
    message: &[u8],
    strings: Strings,
    limits: Limits,
) -> Decoded<'py> {
    let slots = if message.len() < MIN_SIZE_FOR_KEY_CACHE {
        0
    } else {
        1 << KEY_CACHE_BITS
    };
    let mut key_cache = Vec::new();
    key_cache.try_reserve_exact(slots)?;
    key_cache.resize(slots, None);
    let mut decoder = Decoder {
        py,
        reader: Reader::new(message),
        strings,
        limits,
        items: Vec::new(),
        key_cache,
    };
    let value = decoder.value(0)?;
    if decoder.reader.is_empty() {
        Ok(value)
    } else {
        Err(Fallback::Unsupported)
    }
}

struct Decoder<'a, 'py> {
    py: Python<'py>,
    reader: Reader<'a>,
    strings: Strings,
    limits: Limits,
    /// A stack of the items of all unfinished lists. A list is allocated only once its items have
    /// been decoded, never for the length that its header claims.
    items: Vec<Bound<'py, PyAny>>,
    /// A direct-mapped cache of recent map keys. A hit saves creating and hashing a Python string.
    key_cache: Vec<Option<(&'a [u8], Bound<'py, PyAny>)>>,
}

impl<'a, 'py> Decoder<'a, 'py> {
    fn value(&mut self, depth: usize) -> Decoded<'py> {
        let py = self.py;
        let limits = self.limits;
        Ok(match self.reader.token()? {
            Token::Nil => py.None().into_bound(py),
            Token::Bool(value) => PyBool::new(py, value).to_owned().into_any(),
            Token::Signed(value) => objects::signed(py, value)?,
            Token::Unsigned(value) => objects::unsigned(py, value)?,
            Token::Float(value) => objects::float(py, value)?,
            Token::Str(bytes) if bytes.len() <= limits.str => self.string(bytes)?,
            Token::Bin(bytes) if bytes.len() <= limits.bin => self.binary(bytes)?,
            Token::Array(length) if length <= limits.array && depth < MAX_DEPTH => {
                self.list(length, depth + 1)?
            }
            Token::Map(length) if length <= limits.map && depth < MAX_DEPTH => {
                self.dict(length, depth + 1)?
            }
            Token::Ext(EXT_DATETIME, bytes) => date(py, bytes)?,
            Token::Ext(code, bytes) if code >= 0 && code != EXT_CONSTANT => self.binary(bytes)?,
            _ => return Err(Fallback::Unsupported),
        })
    }

    #[inline]
    fn string(&self, bytes: &[u8]) -> Decoded<'py> {
        if self.strings != Strings::Bytes {
            match str::from_utf8(bytes) {
                Ok(text) => return Ok(objects::text(self.py, text)?),
                Err(_) if self.strings == Strings::AsMarked => return Err(Fallback::NotUtf8),
                Err(_) => {}
            }
        }
        Ok(objects::bytes(self.py, bytes)?)
    }

    fn binary(&self, bytes: &[u8]) -> Decoded<'py> {
        match self.strings {
            Strings::TextIfValid => self.string(bytes),
            Strings::Bytes | Strings::AsMarked => Ok(objects::bytes(self.py, bytes)?),
        }
    }

    fn list(&mut self, length: usize, depth: usize) -> Decoded<'py> {
        let start = self.items.len();
        for _ in 0..length {
            let item = self.value(depth)?;
            self.items.try_reserve(1)?;
            self.items.push(item);
        }
        Ok(objects::list(self.py, self.items.drain(start..))?)
    }

    fn dict(&mut self, length: usize, depth: usize) -> Decoded<'py> {
        let dict = objects::dict(self.py)?;
        for _ in 0..length {
            let key = self.key(depth)?;
            dict.set_item(key, self.value(depth)?)?;
        }
        Ok(dict.into_any())
    }

    #[inline]
    fn key(&mut self, depth: usize) -> Decoded<'py> {
        let mut lookahead = self.reader.clone();
        match lookahead.token()? {
            Token::Str(bytes)
                if !self.key_cache.is_empty()
                    && bytes.len() <= self.limits.str.min(MAX_CACHED_KEY_LENGTH) =>
            {
                self.reader = lookahead;
                self.cached_string(bytes)
            }
            _ => self.value(depth),
        }
    }

    #[inline]
    fn cached_string(&mut self, bytes: &'a [u8]) -> Decoded<'py> {
        let slot = slot(bytes);
        if let Some((cached, key)) = &self.key_cache[slot]
            && *cached == bytes
        {
            return Ok(key.clone());
        }
        let key = self.string(bytes)?;
        self.key_cache[slot] = Some((bytes, key.clone()));
        Ok(key)
    }
}

/// The cache slot of a key: a multiplicative hash of its length and three of its bytes. A collision
/// only costs creating one string.
#[inline]
fn slot(bytes: &[u8]) -> usize {
    let at = |index: usize| bytes.get(index).copied().unwrap_or(0);
    let length = bytes.len();
    let sample = u32::from_le_bytes([
        at(0),
        at(length / 2),
        at(length.wrapping_sub(1)),
        length.to_le_bytes()[0],
    ]);
    (sample.wrapping_mul(0x9e37_79b1) >> (u32::BITS - KEY_CACHE_BITS)) as usize
}

/// Calls `datetime.strptime` through the C API, because `PyO3`'s `call_method` would panic if there
/// is no memory for the argument tuple.
#[cold]
#[allow(unsafe_code)]
fn date<'py>(py: Python<'py>, bytes: &[u8]) -> Decoded<'py> {
    let text = str::from_utf8(bytes).map_err(|_| Fallback::Unsupported)?;
    let (text, format) = (
        objects::text(py, text)?,
        objects::text(py, DATETIME_FORMAT)?,
    );
    let datetime = datetime_type(py)?.as_ptr();
    // SAFETY: "OO" announces two objects. The call returns a new reference, or null with an error.
    let date = unsafe {
        let (method, types) = (c"strptime".as_ptr(), c"OO".as_ptr());
        let date =
            ffi::PyObject_CallMethod(datetime, method, types, text.as_ptr(), format.as_ptr());
        Bound::from_owned_ptr_or_err(py, date)
    };
    Ok(date?)
}
