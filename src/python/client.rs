//! The request client.
//!
//! No call here blocks, so each keeps the GIL. None runs Python code while a reactor is locked,
//! because a finalizer could close a client of the same reactor.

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
    Backoff, Counters, End, Endpoint, Keepalive, LineId, Reactor, Ticket,
};
use crate::sys::fork::{ProcessLocal, lock};

#[pyclass(frozen, eq, hash, module = "saltext.hotpath._native")]
#[derive(PartialEq, Eq, Hash)]
enum RequestEnd {
    TimedOut,
    Disconnected,
    Closed,
    BacklogFull,
    BadAddress,
    OutOfMemory,
}

impl From<End> for RequestEnd {
    fn from(end: End) -> Self {
        match end {
            End::TimedOut => Self::TimedOut,
            End::Disconnected => Self::Disconnected,
            End::Closed => Self::Closed,
            End::BacklogFull => Self::BacklogFull,
            End::BadAddress => Self::BadAddress,
            End::OutOfMemory => Self::OutOfMemory,
        }
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct RequestReactor(ProcessLocal<Mutex<Reactor<PyBackedBytes>>>);

impl RequestReactor {
    /// Runs `action`, unless this process inherited the reactor.
    fn with<T>(
        &self,
        action: impl FnOnce(&mut Reactor<PyBackedBytes>) -> T,
    ) -> PyResult<Option<T>> {
        guarded(|| Ok(self.0.get().map(|reactor| action(&mut lock(reactor)))))
    }
}

fn inherited() -> PyErr {
    InternalError::new_err("a forked child used its parent's request reactor")
}

#[pymethods]
impl RequestReactor {
    #[new]
    fn new() -> PyResult<Self> {
        guarded(|| Ok(Self(ProcessLocal::new(Mutex::new(Reactor::new()?)))))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        self.with(|reactor| reactor.descriptor())?
            .ok_or_else(inherited)
    }

    fn turn(&self, py: Python<'_>) -> PyResult<Vec<(Ticket, Py<PyAny>)>> {
        let ended = self.with(Reactor::turn)?.into_iter().flatten();
        let copy = |reply: zmq::Message| objects::bytes(py, &reply).map_err(|_| End::OutOfMemory);
        ended
            .map(|(ticket, outcome)| match outcome.and_then(copy) {
                Ok(reply) => Ok((ticket, reply.unbind())),
                Err(end) => Ok((ticket, RequestEnd::from(end).into_py_any(py)?)),
            })
            .collect()
    }

    fn open(
        this: Py<Self>,
        address: String,
        spare_address: Option<String>,
        keepalive: (i32, i32, i32, i32),
        backlog_limit: usize,
    ) -> PyResult<RequestLine> {
        if address.contains('\0') {
            return Err(PyValueError::new_err("the master's address holds a NUL"));
        }
        let (on, idle, count, interval) = keepalive;
        let endpoint = Endpoint {
            address,
            spare_address,
            keepalive: Keepalive {
                on,
                idle,
                count,
                interval,
            },
        };
        let id = (this.get()).with(|reactor| reactor.open(endpoint, backlog_limit))?;
        Ok(RequestLine {
            id: id.ok_or_else(inherited)?,
            reactor: this,
        })
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct RequestLine {
    reactor: Py<RequestReactor>,
    id: LineId,
}

impl RequestLine {
    fn with(&self, action: impl FnOnce(&mut Reactor<PyBackedBytes>, LineId)) -> PyResult<()> {
        (self.reactor.get().with(|reactor| action(reactor, self.id))).map(drop)
    }
}

#[pymethods]
impl RequestLine {
    fn connect(&self) -> PyResult<()> {
        self.with(Reactor::connect)
    }

    fn submit(&self, ticket: Ticket, payload: PyBackedBytes, timeout: Option<f64>) -> PyResult<()> {
        self.with(|reactor, id| reactor.submit(id, ticket, payload, timeout.map(duration)))
    }

    fn cancel(&self, ticket: Ticket) -> PyResult<()> {
        self.with(|reactor, id| reactor.cancel(id, ticket))
    }

    fn close(&self) -> PyResult<()> {
        self.with(Reactor::close)
    }
}

impl Drop for RequestLine {
    fn drop(&mut self) {
        // It fails only by a panic, which has been printed.
        let _ = self.close();
    }
}

/// Takes any number: less than zero is no time, and more than a century is a century.
fn duration(seconds: f64) -> Duration {
    const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
    Duration::try_from_secs_f64(seconds.min(CENTURY)).unwrap_or_default()
}

#[pyfunction]
fn reconnect_pause(failures: u32, first: f64, longest: f64) -> f64 {
    let backoff = Backoff {
        first: duration(first),
        longest: duration(longest),
    };
    backoff.pause(failures, Backoff::dice().f64()).as_secs_f64()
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
    module.add_class::<RequestEnd>()?;
    module.add_class::<RequestLine>()?;
    module.add_class::<RequestReactor>()?;
    module.add_function(wrap_pyfunction!(reconnect_pause, module)?)?;
    module.add_function(wrap_pyfunction!(share_request_counters, module)?)?;
    module.add_function(wrap_pyfunction!(request_counters, module)?)
}
