//! Native `salt.payload.dumps` and `loads`: converts directly between Python objects and msgpack.
//!
//! Both are a fast path for common, valid input. For anything else they return `NotImplemented`
//! without side effects, and the caller falls back to Salt's own function for its result or
//! exception. Running out of memory is such a case too, so every allocation whose size or number
//! depends on the input must be fallible.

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

/// Values that nest deeper than this, which includes cyclic values, fall back to Salt.
const MAX_DEPTH: usize = 128;

/// The codes of the msgpack extension types that Salt defines.
const EXT_DATETIME: i8 = 78;
const EXT_CONSTANT: i8 = 79;
const DATETIME_FORMAT: &str = "%Y%m%dT%H:%M:%S.%f";

/// Why the fast path gave up.
enum Fallback {
    /// The input is invalid, or has something that only Salt's function handles.
    Unsupported,
    NotUtf8,
    OutOfMemory,
    /// Python code raised a `BaseException`, such as a signal handler's `KeyboardInterrupt`. It
    /// must propagate, because Salt's function would not raise it again.
    Interrupted(Box<PyErr>),
}

impl From<PyErr> for Fallback {
    #[cold]
    fn from(error: PyErr) -> Self {
        // Salt's function will raise an ordinary exception again, so drop it here. It may be a
        // `MemoryError`, and then boxing it could fail.
        if Python::attach(|py| error.is_instance_of::<PyException>(py)) {
            Self::Unsupported
        } else {
            Self::Interrupted(Box::new(error))
        }
    }
}

impl From<OutOfMemory> for Fallback {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<TryReserveError> for Fallback {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

impl From<Error> for Fallback {
    fn from(_: Error) -> Self {
        Self::Unsupported
    }
}

impl Fallback {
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
        encode::encode(value, use_bin_type).or_else(|fallback| fallback.into_result(value.py()))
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
            return Fallback::Unsupported.into_result(message.py());
        };
        let decode = |strings| decode::decode(message.py(), message.as_bytes(), strings, limits);
        let decoded = match (has_encoding, raw) {
            (false, false) => decode(Strings::TextIfValid),
            (false, true) => decode(Strings::Bytes),
            (true, _) => match decode(Strings::AsMarked) {
                Err(Fallback::NotUtf8) => decode(Strings::Bytes),
                decoded => decoded,
            },
        };
        decoded.or_else(|fallback| fallback.into_result(message.py()))
    })
}

#[pyfunction]
fn is_complete_payload(message: &[u8]) -> PyResult<bool> {
    guarded(|| Ok(Reader::new(message).skip().is_ok()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Initialise these types now. On first use memory could be exhausted, and `PyO3` would panic.
    // It needs the type of its `PanicException` to fetch any error.
    module.py().get_type::<PanicException>();
    datetime_type(module.py())?;
    module.add_function(wrap_pyfunction!(encode_payload, module)?)?;
    module.add_function(wrap_pyfunction!(decode_payload, module)?)?;
    module.add_function(wrap_pyfunction!(is_complete_payload, module)?)
}
