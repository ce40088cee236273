//! Fallible constructors of Python objects. `PyO3`'s own constructors panic if memory runs out.
//!
//! Use these wherever the input determines the size or the number of the objects.
#![allow(unsafe_code)]

use std::collections::TryReserveError;

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// An allocation failed. The error carries no data, since there may be no memory for a message.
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

type NewObject<'py> = Result<Bound<'py, PyAny>, OutOfMemory>;

/// # Safety
///
/// `object` must come from a constructor that returns a new reference, or null if memory ran out.
#[inline]
unsafe fn from_new_reference(py: Python<'_>, object: *mut ffi::PyObject) -> NewObject<'_> {
    // SAFETY: the caller owns the reference, and `py` shows that the GIL is held.
    unsafe {
        Bound::from_owned_ptr_or_opt(py, object).ok_or_else(|| {
            ffi::PyErr_Clear();
            OutOfMemory
        })
    }
}

#[inline]
pub fn bytes<'py>(py: Python<'py>, bytes: &[u8]) -> NewObject<'py> {
    let (start, length) = (bytes.as_ptr().cast(), bytes.len().cast_signed());
    // SAFETY: Python copies `length` bytes.
    unsafe { from_new_reference(py, ffi::PyBytes_FromStringAndSize(start, length)) }
}

#[inline]
pub fn text<'py>(py: Python<'py>, text: &str) -> NewObject<'py> {
    let (start, length) = (text.as_ptr().cast(), text.len().cast_signed());
    // SAFETY: Python copies `length` bytes, which are valid UTF-8.
    unsafe { from_new_reference(py, ffi::PyUnicode_FromStringAndSize(start, length)) }
}

#[inline]
pub fn signed(py: Python<'_>, number: i64) -> NewObject<'_> {
    // SAFETY: any number is valid.
    unsafe { from_new_reference(py, ffi::PyLong_FromLongLong(number)) }
}

#[inline]
pub fn unsigned(py: Python<'_>, number: u64) -> NewObject<'_> {
    // SAFETY: any number is valid.
    unsafe { from_new_reference(py, ffi::PyLong_FromUnsignedLongLong(number)) }
}

#[inline]
pub fn float(py: Python<'_>, number: f64) -> NewObject<'_> {
    // SAFETY: any number is valid.
    unsafe { from_new_reference(py, ffi::PyFloat_FromDouble(number)) }
}

#[inline]
pub fn dict(py: Python<'_>) -> Result<Bound<'_, PyDict>, OutOfMemory> {
    // SAFETY: `PyDict_New` returns a dictionary.
    unsafe { Ok(from_new_reference(py, ffi::PyDict_New())?.cast_into_unchecked()) }
}

#[inline]
pub fn list<'py>(py: Python<'py>, items: std::vec::Drain<'_, Bound<'py, PyAny>>) -> NewObject<'py> {
    // SAFETY: a `Drain` yields as many items as it says, so every slot is filled once. The list
    // takes over each reference, and no Python code runs before it is full.
    unsafe {
        let list = from_new_reference(py, ffi::PyList_New(items.len().cast_signed()))?;
        for (index, item) in (0..).zip(items) {
            ffi::PyList_SetItem(list.as_ptr(), index, item.into_ptr());
        }
        Ok(list)
    }
}
