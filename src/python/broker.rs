//! Python bindings of the request broker: `run_broker` for the queue process, and `WorkerLink` for
//! the workers.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::broker_activity;
use super::errors::guarded;
use super::objects::{self, OutOfMemory};
use crate::request::broker::{
    self, Broker, Cipher, Endpoint, Framing, Heartbeat, KeyEpoch, Keys, Outcome, ReadFailure,
    Routes, Settings, Statistics,
};
use crate::sys::fork::lock;

#[derive(FromPyObject)]
enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl From<Address> for Endpoint {
    fn from(address: Address) -> Self {
        match address {
            Address::Tcp(host, port) => Self::Tcp(host, port),
            Address::Unix(path) => Self::Unix(path),
        }
    }
}

/// Mirrors `Settings` in `_broker/queue.py`.
#[derive(FromPyObject)]
struct BrokerSettings {
    clients: Address,
    pools: Vec<Address>,
    routes: HashMap<String, usize>,
    default_pool: usize,
    backlog: i32,
    heartbeat_ms: Option<(u64, u64)>,
    memory: usize,
    keep_pillars_ms: u64,
    disk: usize,
    spool_folders: Vec<PathBuf>,
}

impl TryFrom<BrokerSettings> for Settings {
    type Error = PyErr;

    fn try_from(given: BrokerSettings) -> PyResult<Self> {
        let max_index = given
            .routes
            .values()
            .fold(given.default_pool, |max_index, &pool| max_index.max(pool));
        if max_index >= given.pools.len() {
            return Err(PyValueError::new_err("a route leads to no pool"));
        }
        Ok(Self {
            clients: given.clients.into(),
            pools: given.pools.into_iter().map(Endpoint::from).collect(),
            routes: Routes {
                by_command: given.routes,
                default: given.default_pool,
            },
            backlog: given.backlog,
            heartbeat: given.heartbeat_ms.map(|(interval, timeout)| Heartbeat {
                interval: Duration::from_millis(interval),
                timeout: Duration::from_millis(timeout),
            }),
            memory: given.memory,
            keep_pillars: Duration::from_millis(given.keep_pillars_ms),
            disk: given.disk,
            spool_folders: given.spool_folders,
        })
    }
}

/// Implements `Keys` or `Cipher` by calling a Python object, on the thread that called
/// `run_broker`.
#[derive(Debug)]
struct PyAdapter {
    object: Py<PyAny>,
    /// The first exception of any call. A signal handler can run and raise inside a call, so
    /// `run_broker` ends with this exception.
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl PyAdapter {
    /// Runs `call` with the GIL held. An exception is stored in `raised`, and gives `None`.
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<Option<T>>) -> Option<T> {
        Python::attach(|py| {
            call(self.object.bind(py)).unwrap_or_else(|error| {
                // A `MemoryError` must not stop the broker. It only leaves this one request
                // unclassified.
                if !error.is_instance_of::<PyMemoryError>(py) {
                    lock(&self.raised).get_or_insert(error);
                }
                None
            })
        })
    }
}

fn to_bytes(value: &Bound<'_, PyAny>) -> PyResult<Option<Vec<u8>>> {
    let copy = value
        .extract::<Option<&[u8]>>()?
        .map(|bytes| broker::try_concat(&[bytes]));
    Ok(copy.transpose().map_err(OutOfMemory::from)?)
}

impl Keys for PyAdapter {
    fn decrypt(&self, minion: Option<&str>, ciphertext: &[u8]) -> Option<Vec<u8>> {
        self.call(|keys| {
            let ciphertext = objects::bytes(keys.py(), ciphertext)?;
            to_bytes(&keys.call_method1(intern!(keys.py(), "decrypt"), (minion, ciphertext))?)
        })
    }

    fn cipher(&self, minion: Option<&str>) -> Option<Box<dyn Cipher>> {
        let object = self.call(|keys| Ok(keys.call_method1("cipher", (minion,))?.extract()?))?;
        let raised = Arc::clone(&self.raised);
        Some(Box::new(Self { object, raised }))
    }

    fn epoch(&self, minion: &str, sent_at: Option<u64>) -> Option<KeyEpoch> {
        self.call(|keys| keys.call_method1("epoch", (minion, sent_at))?.extract())
    }

    fn note_read_failure(&self, failure: &ReadFailure) -> Option<String> {
        let arguments = (failure.minion.as_deref(), failure.was_decrypted);
        self.call(|keys| keys.call_method1("note_read_failure", arguments)?.extract())
    }
}

impl Cipher for PyAdapter {
    fn has_session_key(&self) -> bool {
        self.call(|cipher| cipher.getattr("has_session_key")?.extract()) == Some(true)
    }

    fn framing(&self) -> Option<Framing> {
        let (iv_len, signature_len) = self.call(|cipher| cipher.getattr("framing")?.extract())?;
        Some(Framing {
            iv_len,
            signature_len,
        })
    }

    fn update(&mut self, piece: &[u8]) {
        self.call(|cipher| {
            let piece = objects::bytes(cipher.py(), piece)?;
            cipher.call_method1("update", (piece,)).map(|_| Some(()))
        });
    }

    fn verify(&mut self, signature: &[u8]) -> bool {
        self.call(|cipher| cipher.call_method1("verify", (signature,))?.extract()) == Some(true)
    }

    fn decrypt_blocks(&mut self, number: usize, blocks: &[u8]) -> Option<Vec<u8>> {
        self.call(|cipher| {
            let blocks = objects::bytes(cipher.py(), blocks)?;
            to_bytes(&cipher.call_method1("decrypt_blocks", (number, blocks))?)
        })
    }
}

fn to_dict<'py>(py: Python<'py>, statistics: &Statistics) -> PyResult<Bound<'py, PyDict>> {
    let (dict, totals) = (PyDict::new(py), statistics.totals);
    dict.set_item("peers", statistics.peers)?;
    dict.set_item("workers", statistics.workers)?;
    dict.set_item("busy_workers", statistics.busy_workers)?;
    dict.set_item("queued", statistics.queued)?;
    dict.set_item("oldest_wait_seconds", statistics.oldest_wait.as_secs_f64())?;
    dict.set_item("recent_wait_seconds", statistics.recent_wait.as_secs_f64())?;
    dict.set_item("memory_wait_seconds", statistics.memory_wait.as_secs_f64())?;
    dict.set_item("memory_bytes", statistics.memory)?;
    dict.set_item("memory_limit_bytes", statistics.memory_limit)?;
    dict.set_item("disk_bytes", statistics.disk)?;
    dict.set_item("overloaded", statistics.is_overloaded)?;
    dict.set_item("requests_total", totals.requests)?;
    dict.set_item("skipped_total", totals.skipped)?;
    dict.set_item("joined_total", totals.joined)?;
    dict.set_item("records_refused_total", totals.writes_refused)?;
    dict.set_item("workers_lost_total", totals.workers_lost)?;
    dict.set_item("connections_refused_total", totals.connections_refused)?;
    Ok(dict)
}

#[pyfunction]
fn run_broker(
    settings: BrokerSettings,
    keys: Py<PyAny>,
    warn: &Bound<'_, PyAny>,
    report: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = warn.py();
    guarded(|| {
        let raised = Arc::default();
        let keys = Arc::new(PyAdapter {
            object: keys,
            raised: Arc::clone(&raised),
        });
        let mut broker = Broker::bind(settings.try_into()?, keys)?;
        let mut turn = || {
            for warning in py.detach(|| broker.turn())? {
                warn.call1((warning,))?;
            }
            if let Some((statistics, activity)) = broker.take_statistics() {
                let statistics = to_dict(py, &statistics)?;
                broker_activity::add_to(&statistics, &activity)?;
                report.call1((statistics,))?;
            }
            let raised = lock(&raised).take();
            raised.map_or_else(|| py.check_signals(), Err)
        };
        let error = loop {
            if let Err(error) = turn() {
                break error;
            }
        };
        for warning in broker.stop() {
            warn.call1((warning,))?;
        }
        Err(error)
    })
}

#[pyclass(module = "saltext.hotpath._native")]
struct WorkerLink(broker::WorkerLink);

#[pymethods]
impl WorkerLink {
    #[new]
    fn new(py: Python<'_>, address: Address) -> PyResult<Self> {
        guarded(|| {
            Ok(Self(
                py.detach(|| broker::WorkerLink::connect(&address.into()))?,
            ))
        })
    }

    fn fileno(&self) -> PyResult<i32> {
        guarded(|| Ok(self.0.descriptor()))
    }

    fn receive<'py>(
        &mut self,
        py: Python<'py>,
    ) -> PyResult<Option<(Bound<'py, PyAny>, bool, f64)>> {
        guarded(|| {
            let Some(request) = self.0.receive()? else {
                return Ok(None);
            };
            let Some(bytes) = request
                .bytes
                .and_then(|bytes| objects::bytes(py, &bytes).ok())
            else {
                // The broker sends this worker no further request until this one has a reply.
                self.reply(py, broker::WORKER_FAILED, false, true)?;
                return Err(PyMemoryError::new_err(format!(
                    "a worker has no memory for a request of {} bytes",
                    request.size
                )));
            };
            let queued_for = request.header.queued_for.as_secs_f64();
            Ok(Some((bytes, request.header.is_signed_in, queued_for)))
        })
    }

    #[pyo3(signature = (body, is_rendered_pillar, has_failed = false))]
    fn reply(
        &self,
        py: Python<'_>,
        body: &[u8],
        is_rendered_pillar: bool,
        has_failed: bool,
    ) -> PyResult<()> {
        let outcome = match (is_rendered_pillar, has_failed) {
            (true, _) => Outcome::RenderedPillar,
            (false, true) => Outcome::Failed,
            (false, false) => Outcome::Plain,
        };
        guarded(|| {
            let mut sent = 0;
            while !py.detach(|| self.0.reply(body, outcome, &mut sent))? {
                py.check_signals()?;
            }
            Ok(())
        })
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<WorkerLink>()?;
    module.add_function(wrap_pyfunction!(run_broker, module)?)
}
