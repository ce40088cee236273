//! Bindings of [`crate::git`]. `_native.pyi` documents them.
//!
//! A call releases the GIL if it can wait, or if its work grows with a tree or with a whole file's
//! hash. The others read one ref or one file on the file server's hot path, and keep the GIL: that
//! stops Python from forking while they hold the mutex of a [`SharedReader`](git::SharedReader).
// PyO3 hands over lists and paths by value.
#![allow(clippy::needless_pass_by_value)]

mod changes;
mod connection;
mod remote;
mod saltenv;
mod signers;
mod status;
mod updates;

use pyo3::create_exception;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use super::errors::guarded;
use crate::git::{self, Detach};

create_exception!(saltext.hotpath._native, GitError, PyOSError);

/// Runs the body of a binding. An error becomes `GitError`, and a panic `InternalError`.
fn call<T>(body: impl FnOnce() -> git::Result<T>) -> PyResult<T> {
    guarded(|| body().map_err(|error| GitError::new_err(error.to_string())))
}

impl Detach for Python<'_> {
    fn detach<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        Python::detach(*self, work)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("GitError", module.py().get_type::<GitError>())?;
    module.add_function(wrap_pyfunction!(status::git_cache_status, module)?)?;
    module.add_function(wrap_pyfunction!(updates::die_with_parent, module)?)?;
    module.add_class::<remote::GitLookup>()?;
    module.add_class::<remote::GitRemote>()?;
    module.add_class::<remote::GitSnapshot>()?;
    module.add_class::<saltenv::GitSaltenv>()?;
    module.add_class::<status::GitCacheStatus>()?;
    module.add_class::<status::GitHealth>()?;
    module.add_class::<updates::FetchReason>()?;
    module.add_class::<updates::GitFetchPool>()?;
    module.add_class::<updates::GitReport>()
}
