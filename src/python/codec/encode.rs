//! Encodes Python objects as msgpack, byte for byte as `salt.payload.dumps` does.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PySet, PyString, PyTuple};
use pyo3::{PyTypeInfo, ffi, intern};
use rmp::Marker;
use rmp::encode::{self as write, ByteBuf};

use super::utf8::Utf8Borrower;
use super::{DATETIME_FORMAT, EXT_DATETIME, Fallback, MAX_DEPTH, datetime_type};
use crate::python::objects;

/// The maximum encoded size of a number, or of the marker and length that begin any other value.
const MAX_HEADER: usize = 9;

type Written = Result<(), Fallback>;

pub fn encode<'py>(
    value: &Bound<'py, PyAny>,
    use_bin_type: bool,
) -> Result<Bound<'py, PyAny>, Fallback> {
    let mut encoder = Encoder {
        out: ByteBuf::with_capacity(1024),
        use_bin_type,
        utf8_borrower: Utf8Borrower::get(value.py()),
    };
    encoder.value(value, 0)?;
    Ok(objects::bytes(value.py(), encoder.out.as_slice())?)
}

struct Encoder {
    /// Call [`Self::reserve`] before each write. A write that had to grow the buffer would abort
    /// the process if memory ran out.
    out: ByteBuf,
    /// If false, use msgpack's old format, which has neither `bin` nor `str 8`.
    use_bin_type: bool,
    utf8_borrower: Option<Utf8Borrower>,
}

impl Encoder {
    #[inline]
    fn reserve(&mut self, needed: usize) -> Written {
        if self.out.as_mut_vec().spare_capacity_mut().len() < needed {
            self.grow(needed)?;
        }
        Ok(())
    }

    /// Appends `header` and `body` with a single capacity check. `Vec`'s safe methods would check
    /// twice more, which makes `dumps` 5% slower.
    #[expect(clippy::inline_always, reason = "most values are strings")]
    #[inline(always)]
    #[allow(unsafe_code)]
    fn append<const N: usize>(&mut self, header: [u8; N], body: &[u8]) -> Written {
        let needed = N + body.len();
        self.reserve(needed)?;
        let out = self.out.as_mut_vec();
        // SAFETY: `needed` bytes are spare, and all are written before `set_len`. `body` is
        // borrowed, so it is not part of `out`.
        unsafe {
            let end = out.as_mut_ptr().add(out.len());
            end.cast::<[u8; N]>().write(header);
            end.add(N)
                .copy_from_nonoverlapping(body.as_ptr(), body.len());
            out.set_len(out.len() + needed);
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self, needed: usize) -> Written {
        Ok(self.out.as_mut_vec().try_reserve(needed)?)
    }

    #[inline]
    fn value(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Written {
        match cast_exact_fast::<PyString>(value) {
            Some(text) => self.text(text),
            None => self.other_value(value, depth),
        }
    }

    fn other_value(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Written {
        // Room for the header or number that each branch below writes first.
        self.reserve(MAX_HEADER)?;
        if depth > MAX_DEPTH {
            Err(Fallback::Unsupported)
        } else if let Some(dict) = cast_exact_fast::<PyDict>(value) {
            self.dict(dict, depth)
        } else if let Some(boolean) = cast_exact_fast::<PyBool>(value) {
            discard_result(write::write_bool(&mut self.out, boolean.is_true()))
        } else if value.is_none() {
            discard_result(write::write_nil(&mut self.out))
        } else if let Some(number) = cast_exact_fast::<PyInt>(value) {
            self.integer(number)
        } else if let Some(number) = cast_exact_fast::<PyFloat>(value) {
            discard_result(write::write_f64(&mut self.out, number.value()))
        } else if let Some(list) = cast_exact_fast::<PyList>(value) {
            self.array(list.iter(), depth)
        } else if let Some(bytes) = cast_exact_fast::<PyBytes>(value) {
            self.bytes(bytes.as_bytes())
        } else if let Some(tuple) = cast_exact_fast::<PyTuple>(value) {
            self.array(tuple.iter(), depth)
        } else {
            self.rare_value(value, depth)
        }
    }

    #[cold]
    fn rare_value(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Written {
        if value.is_instance_of::<PyDict>() {
            self.dict_subclass(value, depth)
        } else if let Ok(set) = value.cast_exact::<PySet>() {
            // `PyO3`'s iterator would panic if `set` changes while one of its items is encoded.
            let mut items = Vec::new();
            items.try_reserve_exact(set.len())?;
            items.extend(set);
            self.array(items.into_iter(), depth)
        } else if value.get_type().is(datetime_type(value.py())?) {
            let text: String = value
                .call_method1("strftime", (DATETIME_FORMAT,))?
                .extract()?;
            discard_result(write::write_ext_meta(
                &mut self.out,
                length(text.len())?,
                EXT_DATETIME,
            ))?;
            self.append([], text.as_bytes())
        } else {
            Err(Fallback::Unsupported)
        }
    }

    fn integer(&mut self, number: &Bound<'_, PyInt>) -> Written {
        if let Ok(number) = number.extract::<i64>() {
            discard_result(write::write_sint(&mut self.out, number))
        } else if let Ok(number) = number.extract::<u64>() {
            discard_result(write::write_uint(&mut self.out, number))
        } else {
            self.text(&number.str()?)
        }
    }

    #[expect(clippy::inline_always, reason = "most values are text")]
    #[inline(always)]
    fn text(&mut self, text: &Bound<'_, PyString>) -> Written {
        match self.utf8_borrower {
            Some(utf8_borrower) => self.string(utf8_borrower.utf8(text)?),
            None => self.copied_text(text),
        }
    }

    #[cold]
    fn copied_text(&mut self, text: &Bound<'_, PyString>) -> Written {
        self.string(text.encode_utf8()?.as_bytes())
    }

    #[expect(clippy::inline_always, reason = "most values are strings")]
    #[inline(always)]
    fn string(&mut self, bytes: &[u8]) -> Written {
        match u8::try_from(bytes.len()) {
            Ok(length @ ..32) => self.append([Marker::FixStr(length).to_u8()], bytes),
            Ok(length) if !self.use_bin_type => {
                self.append([Marker::Str16.to_u8(), 0, length], bytes)
            }
            _ => {
                self.reserve(MAX_HEADER)?;
                discard_result(write::write_str_len(&mut self.out, length(bytes.len())?))?;
                self.append([], bytes)
            }
        }
    }

    fn bytes(&mut self, bytes: &[u8]) -> Written {
        if !self.use_bin_type {
            return self.string(bytes);
        }
        discard_result(write::write_bin_len(&mut self.out, length(bytes.len())?))?;
        self.append([], bytes)
    }

    fn array<'py>(
        &mut self,
        items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> Written {
        let mut remaining = items.len();
        discard_result(write::write_array_len(&mut self.out, length(remaining)?))?;
        for item in items {
            self.value(&item, depth + 1)?;
            remaining = remaining.wrapping_sub(1);
        }
        check_length_unchanged(remaining)
    }

    /// Iterates with `PyDict_Next`, because `PyO3`'s iterator panics if another thread changes
    /// `dict`.
    #[allow(unsafe_code)]
    fn dict(&mut self, dict: &Bound<'_, PyDict>, depth: usize) -> Written {
        let mut remaining = dict.len();
        discard_result(write::write_map_len(&mut self.out, length(remaining)?))?;
        let (mut position, mut key, mut value) = (0, null_mut(), null_mut());
        // SAFETY: `dict` is alive and the GIL is held. Any position is valid in any dictionary.
        while unsafe {
            ffi::PyDict_Next(
                dict.as_ptr(),
                &raw mut position,
                &raw mut key,
                &raw mut value,
            )
        } != 0
        {
            remaining = remaining.checked_sub(1).ok_or(Fallback::Unsupported)?;
            // SAFETY: the dictionary keeps both alive until Python code runs, and encoding a string
            // runs none. Before any other type is encoded, each object that is still needed gets a
            // strong reference.
            let [key, value] =
                [key, value].map(|borrowed| unsafe { Borrowed::from_ptr(dict.py(), borrowed) });
            match (
                cast_exact_fast::<PyString>(&key),
                cast_exact_fast::<PyString>(&value),
            ) {
                (Some(key), Some(value)) => {
                    self.text(key)?;
                    self.text(value)?;
                }
                (Some(key), None) => {
                    self.text(key)?;
                    self.other_value(&value.to_owned(), depth + 1)?;
                }
                (None, _) => {
                    for item in [key.to_owned(), value.to_owned()] {
                        self.value(&item, depth + 1)?;
                    }
                }
            }
        }
        check_length_unchanged(remaining)
    }

    /// Iterates with `items()`, because an `OrderedDict`'s order may differ from that of its
    /// underlying `dict`.
    fn dict_subclass(&mut self, dict: &Bound<'_, PyAny>, depth: usize) -> Written {
        let mut remaining = dict.len()?;
        discard_result(write::write_map_len(&mut self.out, length(remaining)?))?;
        for entry in dict.call_method0(intern!(dict.py(), "items"))?.try_iter()? {
            let (key, value) = entry?.extract()?;
            remaining = remaining.checked_sub(1).ok_or(Fallback::Unsupported)?;
            self.value(&key, depth + 1)?;
            self.value(&value, depth + 1)?;
        }
        check_length_unchanged(remaining)
    }
}

/// Like `cast_exact`, but does not pay for building an error on a mismatch.
#[inline]
fn cast_exact_fast<'a, 'py, T: PyTypeInfo>(
    value: &'a Bound<'py, PyAny>,
) -> Option<&'a Bound<'py, T>> {
    value
        .is_exact_instance_of::<T>()
        .then(|| value.cast_exact().ok())?
}

fn length(length: usize) -> Result<u32, Fallback> {
    length.try_into().map_err(|_| Fallback::Unsupported)
}

/// Checks that a container yielded as many items as its header says. Another thread can change the
/// container while Python code runs for one of its items.
fn check_length_unchanged(remaining: usize) -> Written {
    if remaining == 0 {
        Ok(())
    } else {
        Err(Fallback::Unsupported)
    }
}

/// Adapts the result of an `rmp` write, which cannot fail on an in-memory buffer.
fn discard_result<T, E>(result: Result<T, E>) -> Written {
    result.map(drop).map_err(|_| Fallback::Unsupported)
}
