//! Constructors of Python objects that report a lack of memory, where `PyO3`'s own panic.
//!
//! Use them wherever the input decides how large the objects are, or how many.
#![allow(unsafe_code)]

use std::collections::TryReserveError;

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// An allocation failed. This holds nothing, since there may be no memory to describe it with.
#[derive(Debug)]
pub struct OutOfMemory;

impl From<TryReserveError> for OutOfMemory {
    fn from(_: TryReserveError) -> Self {
        Self
    }
}

impl From<OutOfMemory> for PyErr {
    fn from(_: OutOfMemory) -> Self {
        PyMemoryError::new_err(())
    }
}

type Made<'py> = Result<Bound<'py, PyAny>, OutOfMemory>;

/// # Safety
///
/// `object` is the result of a constructor that returns a new reference, or null for lack of memory.
#[inline]
unsafe fn made(py: Python<'_>, object: *mut ffi::PyObject) -> Made<'_> {
    // SAFETY: the caller owns the reference, and `py` shows that the GIL is held.
    unsafe {
        Bound::from_owned_ptr_or_opt(py, object).ok_or_else(|| {
            ffi::PyErr_Clear();
            OutOfMemory
        })
    }
}

#[inline]
pub fn bytes<'py>(py: Python<'py>, bytes: &[u8]) -> Made<'py> {
    let (start, length) = (bytes.as_ptr().cast(), bytes.len().cast_signed());
    // SAFETY: Python copies `length` bytes.
    unsafe { made(py, ffi::PyBytes_FromStringAndSize(start, length)) }
}

#[inline]
pub fn text<'py>(py: Python<'py>, text: &str) -> Made<'py> {
    let (start, length) = (text.as_ptr().cast(), text.len().cast_signed());
    // SAFETY: Python copies `length` bytes, which are valid UTF-8.
    unsafe { made(py, ffi::PyUnicode_FromStringAndSize(start, length)) }
}

#[inline]
pub fn signed(py: Python<'_>, number: i64) -> Made<'_> {
    // SAFETY: any number is valid.
    unsafe { made(py, ffi::PyLong_FromLongLong(number)) }
}

#[inline]
pub fn unsigned(py: Python<'_>, number: u64) -> Made<'_> {
    // SAFETY: any number is valid.
    unsafe { made(py, ffi::PyLong_FromUnsignedLongLong(number)) }
}

#[inline]
pub fn float(py: Python<'_>, number: f64) -> Made<'_> {
    // SAFETY: any number is valid.
    unsafe { made(py, ffi::PyFloat_FromDouble(number)) }
}

#[inline]
pub fn dict(py: Python<'_>) -> Result<Bound<'_, PyDict>, OutOfMemory> {
    // SAFETY: what it makes is a dictionary.
    unsafe { Ok(made(py, ffi::PyDict_New())?.cast_into_unchecked()) }
}

#[inline]
pub fn list<'py>(py: Python<'py>, items: std::vec::Drain<'_, Bound<'py, PyAny>>) -> Made<'py> {
    // SAFETY: a `Drain` yields as many items as it says, so every slot is filled once. The list
    // takes over each reference, and no Python code runs before it is full.
    unsafe {
        let list = made(py, ffi::PyList_New(items.len().cast_signed()))?;
        for (index, item) in (0..).zip(items) {
            ffi::PyList_SetItem(list.as_ptr(), index, item.into_ptr());
        }
        Ok(list)
    }
}
