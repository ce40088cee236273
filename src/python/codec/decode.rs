//! Bytes to Python objects.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use pyo3::{ffi, intern};

use super::{CONSTANT, DATE, DATE_FORMAT, Declined, MAX_DEPTH, datetime_type};
use crate::msgpack::{Reader, Token};
use crate::python::objects;

/// A message of at least this size is likely to repeat its keys.
const WORTH_CACHING: usize = 2048;
const CACHE_BITS: u32 = 8;

/// What msgpack's strings and binaries become.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strings {
    TextIfValid,
    Bytes,
    /// Strings are text, and binaries are bytes.
    AsMarked,
}

/// The longest string, binary, array and map.
#[derive(Clone, Copy)]
pub struct Limits(usize, usize, usize, usize);

impl Limits {
    /// Reads msgpack's own keyword arguments.
    pub fn from_keywords(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let Some(keywords) = keywords else {
            return Ok(Self(usize::MAX, usize::MAX, usize::MAX, usize::MAX));
        };
        let py = keywords.py();
        let limit =
            |name| (keywords.get_item(name)?).map_or(Ok(usize::MAX), |limit| limit.extract());
        Ok(Self(
            limit(intern!(py, "max_str_len"))?,
            limit(intern!(py, "max_bin_len"))?,
            limit(intern!(py, "max_array_len"))?,
            limit(intern!(py, "max_map_len"))?,
        ))
    }
}

type Decoded<'py> = Result<Bound<'py, PyAny>, Declined>;

pub fn decode<'py>(
    py: Python<'py>,
    message: &[u8],
    strings: Strings,
    limits: Limits,
) -> Decoded<'py> {
    let slots = if message.len() < WORTH_CACHING {
        0
    } else {
        1 << CACHE_BITS
    };
    let mut keys = Vec::new();
    keys.try_reserve_exact(slots)?;
    keys.resize(slots, None);
    let mut decoder = Decoder {
        py,
        reader: Reader::new(message),
        strings,
        limits,
        items: Vec::new(),
        keys,
    };
    let value = decoder.value(0)?;
    if decoder.reader.is_empty() {
        Ok(value)
    } else {
        Err(Declined::Unusual)
    }
}

struct Decoder<'a, 'py> {
    py: Python<'py>,
    reader: Reader<'a>,
    strings: Strings,
    limits: Limits,
    /// The items of all unfinished lists. A list is made once its items exist, not on a claim.
    items: Vec<Bound<'py, PyAny>>,
    /// Recent keys, which then need neither making nor hashing again.
    keys: Vec<Option<(&'a [u8], Bound<'py, PyAny>)>>,
}

impl<'a, 'py> Decoder<'a, 'py> {
    fn value(&mut self, depth: usize) -> Decoded<'py> {
        let py = self.py;
        let Limits(max_str, max_bin, max_array, max_map) = self.limits;
        Ok(match self.reader.token()? {
            Token::Nil => py.None().into_bound(py),
            Token::Bool(value) => PyBool::new(py, value).to_owned().into_any(),
            Token::Signed(value) => objects::signed(py, value)?,
            Token::Unsigned(value) => objects::unsigned(py, value)?,
            Token::Float(value) => objects::float(py, value)?,
            Token::Str(bytes) if bytes.len() <= max_str => self.string(bytes)?,
            Token::Bin(bytes) if bytes.len() <= max_bin => self.binary(bytes)?,
            Token::Array(length) if length <= max_array && depth < MAX_DEPTH => {
                self.list(length, depth + 1)?
            }
            Token::Map(length) if length <= max_map && depth < MAX_DEPTH => {
                self.dict(length, depth + 1)?
            }
            Token::Ext(DATE, bytes) => date(py, bytes)?,
            Token::Ext(code, bytes) if code >= 0 && code != CONSTANT => self.binary(bytes)?,
            _ => return Err(Declined::Unusual),
        })
    }

    #[inline]
    fn string(&self, bytes: &[u8]) -> Decoded<'py> {
        if self.strings != Strings::Bytes {
            match str::from_utf8(bytes) {
                Ok(text) => return Ok(objects::text(self.py, text)?),
                Err(_) if self.strings == Strings::AsMarked => return Err(Declined::NotUtf8),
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
        let mut ahead = self.reader.clone();
        match ahead.token()? {
            Token::Str(bytes) if !self.keys.is_empty() && bytes.len() <= self.limits.0.min(31) => {
                self.reader = ahead;
                self.cached_string(bytes)
            }
            _ => self.value(depth),
        }
    }

    #[inline]
    fn cached_string(&mut self, bytes: &'a [u8]) -> Decoded<'py> {
        let slot = slot(bytes);
        if let Some((known, key)) = &self.keys[slot]
            && *known == bytes
        {
            return Ok(key.clone());
        }
        let key = self.string(bytes)?;
        self.keys[slot] = Some((bytes, key.clone()));
        Ok(key)
    }
}

/// A hash of a few bytes. A collision costs only the making of one string.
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
    (sample.wrapping_mul(0x9e37_79b1) >> (u32::BITS - CACHE_BITS)) as usize
}

/// `PyO3`'s way to call a method would panic if there is no memory for the arguments.
#[cold]
#[allow(unsafe_code)]
fn date<'py>(py: Python<'py>, bytes: &[u8]) -> Decoded<'py> {
    let text = str::from_utf8(bytes).map_err(|_| Declined::Unusual)?;
    let (text, format) = (objects::text(py, text)?, objects::text(py, DATE_FORMAT)?);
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
