//! `salt.payload.dumps` and `loads`, straight between Python objects and bytes.
//!
//! Both handle only what is common and valid. For all else they return `NotImplemented`, having
//! changed nothing, and Salt's own function gives its own result or exception. That includes a
//! lack of memory, so each allocation whose size or number depends on the input must be fallible.

mod decode;
mod encode;
mod utf8;

use std::collections::TryReserveError;

use pyo3::exceptions::PyException;
use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyType};

use self::decode::{Limits, Strings};
use super::errors::guarded;
use super::objects::OutOfMemory;
use crate::msgpack::{Error, Reader};

/// Deeper values, cycles among them, are left to Salt.
const MAX_DEPTH: usize = 128;

/// The extension types that Salt defines.
const DATE: i8 = 78;
const CONSTANT: i8 = 79;
const DATE_FORMAT: &str = "%Y%m%dT%H:%M:%S.%f";

/// Why the value is left to Salt.
enum Declined {
    Unusual,
    NotUtf8,
    OutOfMemory,
    /// Python code raised this, and Salt would not meet it again: a signal's, for example.
    Interrupted(Box<PyErr>),
}

impl From<PyErr> for Declined {
    #[cold]
    fn from(error: PyErr) -> Self {
        // An ordinary exception may be a `MemoryError`, for whose box there may be no room.
        if Python::attach(|py| error.is_instance_of::<PyException>(py)) {
            Self::Unusual
        } else {
            Self::Interrupted(Box::new(error))
        }
    }
}

impl From<OutOfMemory> for Declined {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<TryReserveError> for Declined {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

impl From<Error> for Declined {
    fn from(_: Error) -> Self {
        Self::Unusual
    }
}

impl Declined {
    fn into_result(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        match self {
            Self::Interrupted(error) => Err(*error),
            _ => Ok(py.NotImplemented().into_bound(py)),
        }
    }
}

fn datetime_type(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static DATETIME: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    DATETIME.import(py, "datetime", "datetime")
}

#[pyfunction]
fn encode_payload<'py>(
    value: &Bound<'py, PyAny>,
    use_bin_type: bool,
) -> PyResult<Bound<'py, PyAny>> {
    guarded(|| {
        encode::encode(value, use_bin_type).or_else(|declined| declined.into_result(value.py()))
    })
}

#[pyfunction]
fn decode_payload<'py>(
    message: &Bound<'py, PyBytes>,
    has_encoding: bool,
    raw: bool,
    limits: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    guarded(|| {
        let Ok(limits) = Limits::from_keywords(limits) else {
            return Declined::Unusual.into_result(message.py());
        };
        let decode = |strings| decode::decode(message.py(), message.as_bytes(), strings, limits);
        let decoded = match (has_encoding, raw) {
            (false, false) => decode(Strings::TextIfValid),
            (false, true) => decode(Strings::Bytes),
            (true, _) => match decode(Strings::AsMarked) {
                Err(Declined::NotUtf8) => decode(Strings::Bytes),
                decoded => decoded,
            },
        };
        decoded.or_else(|declined| declined.into_result(message.py()))
    })
}

#[pyfunction]
fn is_whole_payload(message: &[u8]) -> PyResult<bool> {
    guarded(|| Ok(Reader::new(message).skip().is_ok()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Made on first use, these could meet a lack of memory, and `PyO3` would panic. It needs the
    // type of its `PanicException` to fetch any error.
    module.py().get_type::<PanicException>();
    datetime_type(module.py())?;
    module.add_function(wrap_pyfunction!(encode_payload, module)?)?;
    module.add_function(wrap_pyfunction!(decode_payload, module)?)?;
    module.add_function(wrap_pyfunction!(is_whole_payload, module)?)
}
