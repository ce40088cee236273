//! Python objects to bytes.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PySet, PyString, PyTuple};
use pyo3::{PyTypeInfo, ffi, intern};
use rmp::Marker;
use rmp::encode::{self as write, ByteBuf};

use super::utf8::Lender;
use super::{DATE, DATE_FORMAT, Declined, MAX_DEPTH, datetime_type};
use crate::python::objects;

/// The most bytes that a number takes, or the marker and length of anything else.
const MAX_HEADER: usize = 9;

type Outcome = Result<(), Declined>;

pub fn encode<'py>(
    value: &Bound<'py, PyAny>,
    use_bin_type: bool,
) -> Result<Bound<'py, PyAny>, Declined> {
    let mut encoder = Encoder {
        out: ByteBuf::with_capacity(1024),
        use_bin_type,
        lender: Lender::get(value.py()),
    };
    encoder.value(value, 0)?;
    Ok(objects::bytes(value.py(), encoder.out.as_slice())?)
}

struct Encoder {
    /// Each write follows a [`Self::reserve`]. One that grew the buffer could abort the process.
    out: ByteBuf,
    /// Without it, the format is the old one, which has neither binaries nor `str 8`.
    use_bin_type: bool,
    lender: Option<Lender>,
}

impl Encoder {
    #[inline]
    fn reserve(&mut self, needed: usize) -> Outcome {
        if self.out.as_mut_vec().spare_capacity_mut().len() < needed {
            self.grow(needed)?;
        }
        Ok(())
    }

    /// Checks for room once. With `Vec`'s own two checks as well, `dumps` is 5% slower.
    #[expect(clippy::inline_always, reason = "most values are strings")]
    #[inline(always)]
    #[allow(unsafe_code)]
    fn append<const N: usize>(&mut self, header: [u8; N], body: &[u8]) -> Outcome {
        let needed = N + body.len();
        self.reserve(needed)?;
        let out = self.out.as_mut_vec();
        // SAFETY: `needed` bytes are spare, and all are written before they count. `body` is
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
    fn grow(&mut self, needed: usize) -> Outcome {
        Ok(self.out.as_mut_vec().try_reserve(needed)?)
    }

    #[inline]
    fn value(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Outcome {
        match exactly::<PyString>(value) {
            Some(text) => self.text(text),
            None => self.other_value(value, depth),
        }
    }

    fn other_value(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Outcome {
        // For the one header or number that each of the branches below writes first.
        self.reserve(MAX_HEADER)?;
        if depth > MAX_DEPTH {
            Err(Declined::Unusual)
        } else if let Some(dict) = exactly::<PyDict>(value) {
            self.dict(dict, depth)
        } else if let Some(truth) = exactly::<PyBool>(value) {
            written(write::write_bool(&mut self.out, truth.is_true()))
        } else if value.is_none() {
            written(write::write_nil(&mut self.out))
        } else if let Some(number) = exactly::<PyInt>(value) {
            self.integer(number)
        } else if let Some(number) = exactly::<PyFloat>(value) {
            written(write::write_f64(&mut self.out, number.value()))
        } else if let Some(list) = exactly::<PyList>(value) {
            self.array(list.iter(), depth)
        } else if let Some(bytes) = exactly::<PyBytes>(value) {
            self.bytes(bytes.as_bytes())
        } else if let Some(tuple) = exactly::<PyTuple>(value) {
            self.array(tuple.iter(), depth)
        } else {
            self.rare_value(value, depth)
        }
    }

    #[cold]
    fn rare_value(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> Outcome {
        if value.is_instance_of::<PyDict>() {
            self.dict_subclass(value, depth)
        } else if let Ok(set) = value.cast_exact::<PySet>() {
            // `PyO3`'s iterator would panic if `set` changes while one of its items is written.
            let mut items = Vec::new();
            items.try_reserve_exact(set.len())?;
            items.extend(set);
            self.array(items.into_iter(), depth)
        } else if value.get_type().is(datetime_type(value.py())?) {
            let text: String = value.call_method1("strftime", (DATE_FORMAT,))?.extract()?;
            written(write::write_ext_meta(
                &mut self.out,
                length(text.len())?,
                DATE,
            ))?;
            self.append([], text.as_bytes())
        } else {
            Err(Declined::Unusual)
        }
    }

    fn integer(&mut self, number: &Bound<'_, PyInt>) -> Outcome {
        if let Ok(number) = number.extract::<i64>() {
            written(write::write_sint(&mut self.out, number))
        } else if let Ok(number) = number.extract::<u64>() {
            written(write::write_uint(&mut self.out, number))
        } else {
            self.text(&number.str()?)
        }
    }

    #[expect(clippy::inline_always, reason = "most values are text")]
    #[inline(always)]
    fn text(&mut self, text: &Bound<'_, PyString>) -> Outcome {
        match self.lender {
            Some(lender) => self.string(lender.utf8(text)?),
            None => self.copied_text(text),
        }
    }

    #[cold]
    fn copied_text(&mut self, text: &Bound<'_, PyString>) -> Outcome {
        self.string(text.encode_utf8()?.as_bytes())
    }

    #[expect(clippy::inline_always, reason = "most values are strings")]
    #[inline(always)]
    fn string(&mut self, bytes: &[u8]) -> Outcome {
        match u8::try_from(bytes.len()) {
            Ok(length @ ..32) => self.append([Marker::FixStr(length).to_u8()], bytes),
            Ok(length) if !self.use_bin_type => {
                self.append([Marker::Str16.to_u8(), 0, length], bytes)
            }
            _ => {
                self.reserve(MAX_HEADER)?;
                written(write::write_str_len(&mut self.out, length(bytes.len())?))?;
                self.append([], bytes)
            }
        }
    }

    fn bytes(&mut self, bytes: &[u8]) -> Outcome {
        if !self.use_bin_type {
            return self.string(bytes);
        }
        written(write::write_bin_len(&mut self.out, length(bytes.len())?))?;
        self.append([], bytes)
    }

    fn array<'py>(
        &mut self,
        items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        depth: usize,
    ) -> Outcome {
        let mut left = items.len();
        written(write::write_array_len(&mut self.out, length(left)?))?;
        for item in items {
            self.value(&item, depth + 1)?;
            left = left.wrapping_sub(1);
        }
        unchanged(left)
    }

    /// `PyO3`'s iterator would panic if another thread changes `dict`.
    #[allow(unsafe_code)]
    fn dict(&mut self, dict: &Bound<'_, PyDict>, depth: usize) -> Outcome {
        let mut left = dict.len();
        written(write::write_map_len(&mut self.out, length(left)?))?;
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
            left = left.checked_sub(1).ok_or(Declined::Unusual)?;
            // SAFETY: the dictionary owns both until Python code runs, and none runs for a string.
            // Before anything else is written, whatever is still needed gets a reference of ours.
            let [key, value] =
                [key, value].map(|lent| unsafe { Borrowed::from_ptr(dict.py(), lent) });
            match (exactly::<PyString>(&key), exactly::<PyString>(&value)) {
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
        unchanged(left)
    }

    /// An ordered dictionary may differ from the plain one beneath it.
    fn dict_subclass(&mut self, dict: &Bound<'_, PyAny>, depth: usize) -> Outcome {
        let mut left = dict.len()?;
        written(write::write_map_len(&mut self.out, length(left)?))?;
        for entry in dict.call_method0(intern!(dict.py(), "items"))?.try_iter()? {
            let (key, value) = entry?.extract()?;
            left = left.checked_sub(1).ok_or(Declined::Unusual)?;
            self.value(&key, depth + 1)?;
            self.value(&value, depth + 1)?;
        }
        unchanged(left)
    }
}

/// `cast_exact`, without the cost of making its error.
#[inline]
fn exactly<'a, 'py, T: PyTypeInfo>(value: &'a Bound<'py, PyAny>) -> Option<&'a Bound<'py, T>> {
    value
        .is_exact_instance_of::<T>()
        .then(|| value.cast_exact().ok())?
}

fn length(length: usize) -> Result<u32, Declined> {
    length.try_into().map_err(|_| Declined::Unusual)
}

/// Another thread can change a container while Python code runs for one of its items.
fn unchanged(items_left: usize) -> Outcome {
    if items_left == 0 {
        Ok(())
    } else {
        Err(Declined::Unusual)
    }
}

/// Writing to memory does not fail.
fn written<T, E>(result: Result<T, E>) -> Outcome {
    result.map(drop).map_err(|_| Declined::Unusual)
}
