//! The exceptions that the native module raises.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::create_exception;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::sys::panic::describe_panic;

create_exception!(saltext.hotpath._native, InternalError, PyRuntimeError);

/// Runs the body of a binding, and turns a panic into `InternalError`.
///
/// `PyO3`'s own `PanicException` is a `BaseException`, which Salt's `except Exception` handlers
/// would miss, so the daemon would exit.
pub fn guarded<T>(body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|panic| Err(InternalError::new_err(describe_panic(&*panic))))
}

/// Lets the tests see what a panic does in the wheel that is shipped.
#[pyfunction(name = "_panic")]
fn panic(message: &str) -> PyResult<()> {
    guarded(|| panic!("{message}"))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("InternalError", module.py().get_type::<InternalError>())?;
    module.add_function(wrap_pyfunction!(panic, module)?)
}
