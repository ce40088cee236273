//! Python bindings for the inotify and service beacons. `_native.pyi` documents them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::errors::guarded;
use crate::sys::fork::{ProcessLocal, lock};
use crate::{service, watch};

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct WatchRule(watch::Rule);

#[pymethods]
impl WatchRule {
    #[new]
    #[pyo3(signature = (path, *, mask, recurse, auto_add, coalesce, exclude, exclude_regex))]
    fn new(
        path: PathBuf,
        mask: Vec<String>,
        recurse: bool,
        auto_add: bool,
        coalesce: bool,
        exclude: Vec<String>,
        exclude_regex: Vec<String>,
    ) -> PyResult<Self> {
        let options = watch::Options {
            path,
            mask,
            recurse,
            auto_add,
            coalesce,
            exclude,
            exclude_regex,
        };
        guarded(|| match watch::Rule::new(&options) {
            Ok(rule) => Ok(Self(rule)),
            Err(error) => Err(PyValueError::new_err(error.to_string())),
        })
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct Watcher(ProcessLocal<Mutex<watch::Watcher>>);

impl Watcher {
    /// Runs `work` on the locked watcher, with the GIL released.
    fn without_gil<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(MutexGuard<'_, watch::Watcher>) -> T + Send,
    ) -> PyResult<T> {
        let watcher = self
            .0
            .get()
            .ok_or_else(|| PyRuntimeError::new_err("this watcher belongs to the parent process"))?;
        guarded(|| Ok(py.detach(|| work(lock(watcher)))))
    }
}

#[pymethods]
impl Watcher {
    #[new]
    fn new() -> PyResult<Self> {
        guarded(|| Ok(Self(ProcessLocal::new(watch::Watcher::start()?.into()))))
    }

    #[pyo3(signature = (rules, *, job_folder, backlog))]
    fn configure(
        &self,
        py: Python<'_>,
        rules: Vec<PyRef<'_, WatchRule>>,
        job_folder: Option<PathBuf>,
        backlog: usize,
    ) -> PyResult<()> {
        let config = watch::Config {
            rules: rules.into_iter().map(|rule| rule.0.clone()).collect(),
            job_folder,
            backlog,
        };
        self.without_gil(py, |mut watcher| watcher.configure(config))
    }

    fn tick(&self, py: Python<'_>, kind: &str) -> PyResult<Vec<String>> {
        let kind = match kind {
            "waiting" => watch::TickKind::Waiting,
            "due" => watch::TickKind::Due,
            "state_run" => watch::TickKind::StateRun,
            _ => {
                return Err(PyValueError::new_err(format!(
                    "unknown kind of tick: {kind:?}"
                )));
            }
        };
        self.without_gil(py, |mut watcher| watcher.tick(kind))
    }

    fn take<'py>(
        &self,
        py: Python<'py>,
        share: usize,
        limit: usize,
        max_event: usize,
        overhead: usize,
    ) -> PyResult<(Vec<Bound<'py, PyDict>>, usize)> {
        let budget = watch::ByteBudget {
            share,
            limit,
            max_event,
            overhead,
        };
        let (reports, cost) = self.without_gil(py, |watcher| watcher.take(budget))?;
        let (mut tag, mut change) = (StringCache::new(py), StringCache::new(py));
        let events = reports.into_iter().map(|report| {
            let event = PyDict::new(py);
            event.set_item(intern!(py, "tag"), tag.string(report.tag))?;
            event.set_item(intern!(py, "path"), report.path)?;
            event.set_item(intern!(py, "change"), change.string(report.change))?;
            Ok(event)
        });
        Ok((events.collect::<PyResult<_>>()?, cost))
    }

    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, usize>> {
        self.without_gil(py, |watcher| watcher.stats().into())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.without_gil(py, |mut watcher| watcher.close())
    }
}

/// A one-entry cache, so that consecutive events with an equal tag or change share one Python
/// string.
struct StringCache<'py>(String, Bound<'py, PyString>);

impl<'py> StringCache<'py> {
    fn new(py: Python<'py>) -> Self {
        Self(String::new(), PyString::new(py, ""))
    }

    fn string(&mut self, text: String) -> &Bound<'py, PyString> {
        if text != self.0 {
            self.1 = PyString::new(self.1.py(), &text);
            self.0 = text;
        }
        &self.1
    }
}

#[derive(FromPyObject)]
enum ServiceStatus {
    One(bool),
    Many(BTreeMap<String, bool>),
}

#[pyclass(module = "saltext.hotpath._native")]
struct ServiceTracker(service::Tracker);

#[pymethods]
impl ServiceTracker {
    #[new]
    fn new() -> Self {
        Self(service::Tracker::default())
    }

    #[pyo3(signature = (service, status, now, *, onchangeonly, emitatstartup, delay, is_running_state))]
    #[allow(clippy::too_many_arguments)] // They are keywords in Python.
    fn observe(
        &mut self,
        service: &str,
        status: ServiceStatus,
        now: f64,
        onchangeonly: bool,
        emitatstartup: bool,
        delay: f64,
        is_running_state: Option<bool>,
    ) -> PyResult<bool> {
        let status = match status {
            ServiceStatus::One(is_running) => service::Status::One(is_running),
            ServiceStatus::Many(all) => service::Status::Many(all.into_iter().collect()),
        };
        let policy = service::Policy {
            on_change_only: onchangeonly,
            emit_at_startup: emitatstartup,
            delay: duration(delay)?,
            only_when_running_is: is_running_state,
        };
        guarded(|| Ok(self.0.observe(service, status, policy, duration(now)?)))
    }
}

fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|error| PyValueError::new_err(error.to_string()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<WatchRule>()?;
    module.add_class::<Watcher>()?;
    module.add_class::<ServiceTracker>()
}
