//! Python bindings for the inotify and service beacons. `_native.pyi` documents them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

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
    #[pyo3(signature = (path, *, mask, recurse, auto_add, coalesce, exclude, exclude_regex, details, checksum, catch_up))]
    #[allow(clippy::too_many_arguments, clippy::fn_params_excessive_bools)] // They are keywords in Python.
    fn new(
        path: PathBuf,
        mask: Vec<String>,
        recurse: bool,
        auto_add: bool,
        coalesce: bool,
        exclude: Vec<String>,
        exclude_regex: Vec<String>,
        details: bool,
        checksum: bool,
        catch_up: bool,
    ) -> PyResult<Self> {
        let options = watch::Options {
            path,
            mask,
            recurse,
            auto_add,
            coalesce,
            audit: watch::Audit {
                details,
                checksum,
                catch_up,
            },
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
pub struct Watcher(ProcessLocal<Mutex<watch::Watcher>>);

impl Watcher {
    /// Runs `work` on the locked watcher, with the GIL released.
    pub fn without_gil<T: Send>(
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

    #[pyo3(signature = (rules, *, own_files, job_folder, backlog, inventory))]
    fn configure(
        &self,
        py: Python<'_>,
        rules: Vec<PyRef<'_, WatchRule>>,
        own_files: Vec<PathBuf>,
        job_folder: Option<PathBuf>,
        backlog: usize,
        inventory: Option<PathBuf>,
    ) -> PyResult<()> {
        let rules = rules.into_iter().map(|rule| rule.0.clone());
        let config = watch::Config {
            rules: rules.map(move |rule| rule.excluding(&own_files)).collect(),
            job_folder,
            backlog,
            inventory,
        };
        self.without_gil(py, |mut watcher| watcher.configure(config))
    }

    fn begin_tick(&self, py: Python<'_>, kind: &str) -> PyResult<()> {
        let kind = tick_kind(kind)?;
        self.without_gil(py, |mut watcher| watcher.begin_tick(kind))
    }

    fn tick(&self, py: Python<'_>, kind: &str) -> PyResult<Vec<String>> {
        let kind = tick_kind(kind)?;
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
        Ok((to_events(py, reports)?, cost))
    }

    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, usize>> {
        self.without_gil(py, |watcher| watcher.stats().into())
    }

    fn obstacles(&self, py: Python<'_>) -> PyResult<BTreeMap<String, String>> {
        self.without_gil(py, |watcher| watcher.obstacles())
    }

    fn begin_stop(&self, py: Python<'_>) -> PyResult<()> {
        self.without_gil(py, |mut watcher| watcher.begin_stop())
    }

    fn finish_stop(&self, py: Python<'_>, seconds: f64) -> PyResult<Vec<String>> {
        let timeout = duration(seconds.max(0.0))?;
        self.without_gil(py, |mut watcher| {
            watcher.finish_stop(Instant::now() + timeout)
        })
    }

    #[pyo3(signature = (*, keeps_inventory))]
    fn close(&self, py: Python<'_>, keeps_inventory: bool) -> PyResult<()> {
        self.without_gil(py, |mut watcher| watcher.close(keeps_inventory))
    }
}

pub fn to_events(py: Python<'_>, reports: Vec<watch::Report>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let (mut tag, mut change) = (StringCache::new(py), StringCache::new(py));
    let events = reports.into_iter().map(|report| {
        let event = PyDict::new(py);
        event.set_item(intern!(py, "tag"), tag.string(report.tag))?;
        event.set_item(intern!(py, "path"), report.path)?;
        event.set_item(intern!(py, "change"), change.string(report.change))?;
        if let Some(details) = &report.details {
            add_details(&event, details)?;
        }
        Ok(event)
    });
    events.collect()
}

fn add_details(event: &Bound<'_, PyDict>, details: &watch::Details) -> PyResult<()> {
    let py = event.py();
    if let Some(time) = details.time {
        event.set_item(intern!(py, "time"), time)?;
    }
    if let Some(file) = details.attributes {
        event.set_item(intern!(py, "size"), file.size)?;
        // As Salt's `file.stats` writes it.
        event.set_item(intern!(py, "mode"), format!("{:04o}", file.mode))?;
        event.set_item(intern!(py, "uid"), file.uid)?;
        event.set_item(intern!(py, "gid"), file.gid)?;
    }
    if let Some(path) = &details.moved_from {
        event.set_item(intern!(py, "moved_from"), path)?;
    }
    if let Some(digest) = &details.sha256 {
        event.set_item(intern!(py, "sha256"), digest)?;
    }
    if details.is_offline {
        event.set_item(intern!(py, "offline"), true)?;
    }
    Ok(())
}

fn tick_kind(name: &str) -> PyResult<watch::TickKind> {
    match name {
        "waiting" => Ok(watch::TickKind::Waiting),
        "due" => Ok(watch::TickKind::Due),
        "state_run" => Ok(watch::TickKind::StateRun),
        _ => Err(PyValueError::new_err(format!(
            "unknown kind of tick: {name:?}"
        ))),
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
