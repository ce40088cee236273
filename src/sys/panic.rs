//! Describes a panic that was caught at the boundary with C or Python.

use std::any::Any;

/// The error message for a panic that was caught before it could unwind into C.
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let message = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| payload.downcast_ref::<&str>().copied())
        .unwrap_or("no message");
    format!("a bug in saltext-hotpath: {message}")
}
