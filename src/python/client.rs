//! Bindings of [`crate::request::client`].
//!
//! No call here blocks, so each keeps the GIL. No call runs Python code while a driver's mutex is
//! locked: a finalizer could close a client of the same driver, which would deadlock.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use super::errors::{InternalError, guarded};
use super::objects;
use crate::request::client::{
    Backoff, ClientId, Counters, Endpoint, EventLoopDriver, Keepalive, RequestFailure, RequestId,
};
use crate::sys::fork::{ProcessLocal, lock};

#[pyclass(
    name = "RequestFailure",
    frozen,
    eq,
    hash,
    module = "saltext.hotpath._native"
)]
#[derive(PartialEq, Eq, Hash)]
enum PyRequestFailure {
    TimedOut,
    Disconnected,
    Closed,
    BacklogFull,
    BadAddress,
    OutOfMemory,
}

impl From<RequestFailure> for PyRequestFailure {
    fn from(failure: RequestFailure) -> Self {
        match failure {
            RequestFailure::TimedOut => Self::TimedOut,
            RequestFailure::Disconnected => Self::Disconnected,
            RequestFailure::Closed => Self::Closed,
            RequestFailure::BacklogFull => Self::BacklogFull,
            RequestFailure::BadAddress => Self::BadAddress,
            RequestFailure::OutOfMemory => Self::OutOfMemory,
        }
    }
}

#[pyclass(name = "EventLoopDriver", frozen, module = "saltext.hotpath._native")]
struct PyEventLoopDriver(ProcessLocal<Mutex<EventLoopDriver<PyBackedBytes>>>);

impl PyEventLoopDriver {
    /// Runs `action` on the locked driver. Returns `None` in a forked child.
    fn with<T>(
        &self,
        action: impl FnOnce(&mut EventLoopDriver<PyBackedBytes>) -> T,
    ) -> PyResult<Option<T>> {
        guarded(|| Ok(self.0.get().map(|driver| action(&mut lock(driver)))))
    }
}

fn inherited_error() -> PyErr {
    InternalError::new_err("a forked child used its parent's request driver")
}

#[pymethods]
impl PyEventLoopDriver {
    #[new]
    fn new() -> PyResult<Self> {
        guarded(|| Ok(Self(ProcessLocal::new(Mutex::new(EventLoopDriver::new()?)))))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        self.with(|driver| driver.descriptor())?
            .ok_or_else(inherited_error)
    }

    fn run_once(&self, py: Python<'_>) -> PyResult<Vec<(RequestId, Py<PyAny>)>> {
        let outcomes = self.with(EventLoopDriver::run_once)?.into_iter().flatten();
        let copy = |reply: zmq::Message| {
            objects::bytes(py, &reply).map_err(|_| RequestFailure::OutOfMemory)
        };
        outcomes
            .map(|(request_id, outcome)| match outcome.and_then(copy) {
                Ok(reply) => Ok((request_id, reply.unbind())),
                Err(failure) => Ok((request_id, PyRequestFailure::from(failure).into_py_any(py)?)),
            })
            .collect()
    }

    fn open(
        this: Py<Self>,
        address: String,
        fallback_address: Option<String>,
        keepalive: (i32, i32, i32, i32),
        max_backlog: usize,
    ) -> PyResult<ClientHandle> {
        if address.contains('\0') {
            return Err(PyValueError::new_err("the master's address holds a NUL"));
        }
        let (on, idle, count, interval) = keepalive;
        let endpoint = Endpoint {
            address,
            fallback_address,
            keepalive: Keepalive {
                on,
                idle,
                count,
                interval,
            },
        };
        let id = this
            .get()
            .with(|driver| driver.open(endpoint, max_backlog))?;
        Ok(ClientHandle {
            id: id.ok_or_else(inherited_error)?,
            driver: this,
        })
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct ClientHandle {
    driver: Py<PyEventLoopDriver>,
    id: ClientId,
}

impl ClientHandle {
    fn with(
        &self,
        action: impl FnOnce(&mut EventLoopDriver<PyBackedBytes>, ClientId),
    ) -> PyResult<()> {
        self.driver.get().with(|driver| action(driver, self.id))?;
        Ok(())
    }
}

#[pymethods]
impl ClientHandle {
    fn connect(&self) -> PyResult<()> {
        self.with(EventLoopDriver::connect)
    }

    fn submit(
        &self,
        request_id: RequestId,
        payload: PyBackedBytes,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let timeout = timeout.map(clamped_duration);
        self.with(|driver, id| driver.submit(id, request_id, payload, timeout))
    }

    fn cancel(&self, request_id: RequestId) -> PyResult<()> {
        self.with(|driver, id| driver.cancel(id, request_id))
    }

    fn close(&self) -> PyResult<()> {
        self.with(EventLoopDriver::close)
    }
}

impl Drop for ClientHandle {
    fn drop(&mut self) {
        // Closing fails only by a panic, whose message has already been printed.
        let _ = self.close();
    }
}

/// Converts any number of seconds, clamped to the range from zero to a century.
fn clamped_duration(seconds: f64) -> Duration {
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    Duration::try_from_secs_f64(seconds.min(CENTURY)).unwrap_or_default()
}

#[pyfunction]
fn reconnect_delay(failures: u32, initial: f64, max_delay: f64) -> f64 {
    let backoff = Backoff {
        initial: clamped_duration(initial),
        max: clamped_duration(max_delay),
    };
    backoff.delay(failures, Backoff::rng().f64()).as_secs_f64()
}

#[pyfunction]
fn request_counters() -> BTreeMap<&'static str, u64> {
    Counters::of_this_process().read().into()
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value)] // Python's paths convert to no borrowed type.
fn share_request_counters(path: PathBuf) -> PyResult<()> {
    guarded(|| Ok(Counters::share(&path)?))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyRequestFailure>()?;
    module.add_class::<ClientHandle>()?;
    module.add_class::<PyEventLoopDriver>()?;
    module.add_function(wrap_pyfunction!(reconnect_delay, module)?)?;
    module.add_function(wrap_pyfunction!(share_request_counters, module)?)?;
    module.add_function(wrap_pyfunction!(request_counters, module)?)
}
