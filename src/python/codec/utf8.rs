//! Borrows a Python string's UTF-8 bytes without copying them.
//!
//! `PyUnicode_AsUTF8AndSize` joined the stable ABI in Python 3.10, and the wheel also supports 3.9.
//! So the function is looked up at run time instead of being linked.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::{mem, slice};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

type AsUtf8AndSize = unsafe extern "C" fn(*mut PyObject, *mut isize) -> *const c_char;

#[derive(Clone, Copy)]
pub struct Utf8Borrower(AsUtf8AndSize);

impl Utf8Borrower {
    /// Returns `None` before Python 3.10, where the caller must copy the string instead.
    pub fn get(py: Python<'_>) -> Option<Self> {
        static BORROWER: PyOnceLock<Option<Utf8Borrower>> = PyOnceLock::new();
        *BORROWER.get_or_init(py, || {
            if py.version_info() < (3, 10) {
                return None;
            }
            // SAFETY: the name ends in NUL, and the stable ABI fixes the function's signature.
            unsafe {
                let address = libc::dlsym(libc::RTLD_DEFAULT, c"PyUnicode_AsUTF8AndSize".as_ptr());
                mem::transmute::<*mut c_void, Option<AsUtf8AndSize>>(address).map(Self)
            }
        })
    }

    #[inline]
    pub fn utf8<'a>(self, text: &'a Bound<'_, PyString>) -> PyResult<&'a [u8]> {
        let mut size = 0;
        // SAFETY: `text` is a live string, which owns the `size` bytes returned and never changes.
        unsafe {
            let start = self.0(text.as_ptr(), &raw mut size);
            if start.is_null() {
                return Err(PyErr::fetch(text.py()));
            }
            Ok(slice::from_raw_parts(start.cast(), size.cast_unsigned()))
        }
    }
}
