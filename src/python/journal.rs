//! Python bindings for the beacons' journal. `_native.pyi` documents them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use super::beacons::{Watcher, to_events};
use super::errors::guarded;
use crate::journal::{Ending, Journal};
use crate::sys::fork::ProcessLocal;
use crate::watch::{ByteBudget, Report};

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct BeaconJournal(ProcessLocal<Journal>);

impl BeaconJournal {
    fn with<T>(&self, work: impl FnOnce(&Journal) -> T) -> PyResult<T> {
        let journal = self
            .0
            .get()
            .ok_or_else(|| PyRuntimeError::new_err("this journal belongs to the parent process"))?;
        guarded(|| Ok(work(journal)))
    }
}

#[pymethods]
impl BeaconJournal {
    #[new]
    fn new(py: Python<'_>, folder: Option<PathBuf>) -> PyResult<Self> {
        let open = || folder.map_or_else(|| Ok(Journal::in_memory()), Journal::open);
        guarded(|| Ok(Self(ProcessLocal::new(py.detach(open)?))))
    }

    fn previous_ending(&self) -> PyResult<&'static str> {
        self.with(|journal| match journal.previous_ending() {
            Ending::Clean => "clean",
            Ending::Interrupted => "interrupted",
            Ending::Damaged => "damaged",
        })
    }

    fn push(
        &self,
        queue: &str,
        event: &[u8],
        max_events: usize,
        max_bytes: usize,
    ) -> PyResult<usize> {
        self.with(|journal| journal.contents().push(queue, event, max_events, max_bytes))
    }

    fn mirror(
        &self,
        py: Python<'_>,
        queue: &str,
        watcher: &Watcher,
        max_bytes: usize,
    ) -> PyResult<()> {
        let mirror = self.with(|journal| journal.mirror(queue, max_bytes))?;
        watcher.without_gil(py, |watcher| watcher.set_mirror(mirror))
    }

    fn waiting(&self, queue: &str) -> PyResult<usize> {
        self.with(|journal| journal.contents().waiting(queue))
    }

    fn size(&self, queue: &str) -> PyResult<usize> {
        self.with(|journal| journal.contents().queue_size(queue))
    }

    fn backlogged(&self) -> PyResult<Vec<String>> {
        self.with(|journal| journal.contents().backlogged().map(str::to_owned).collect())
    }

    fn take<'py>(
        &self,
        py: Python<'py>,
        queue: &str,
        share: usize,
        limit: usize,
        overhead: usize,
    ) -> PyResult<(Vec<Bound<'py, PyBytes>>, usize)> {
        let decode = |event: &[u8]| (PyBytes::new(py, event), event.len() + overhead);
        self.with(|journal| journal.contents().take(queue, share, limit, decode))
    }

    fn take_file_events<'py>(
        &self,
        py: Python<'py>,
        queue: &str,
        share: usize,
        limit: usize,
        max_event: usize,
        overhead: usize,
    ) -> PyResult<(Vec<Bound<'py, PyDict>>, usize)> {
        let budget = ByteBudget {
            share,
            limit,
            max_event,
            overhead,
        };
        let decode = |event: &[u8]| Report::from_stored(event, budget);
        let (reports, cost) =
            self.with(|journal| journal.contents().take(queue, share, limit, decode))?;
        Ok((to_events(py, reports)?, cost))
    }

    fn mark_taken(&self, queue: &str, count: usize) -> PyResult<()> {
        self.with(|journal| journal.contents().mark_taken(queue, count))
    }

    fn confirm(&self, queue: &str, count: usize) -> PyResult<()> {
        self.with(|journal| journal.confirm(queue, count))
    }

    fn discard(&self, queue: &str) -> PyResult<()> {
        self.with(|journal| journal.contents().discard(queue))
    }

    fn states(&self) -> PyResult<BTreeMap<String, Vec<u8>>> {
        let owned = |(key, value): (&str, &[u8])| (key.to_owned(), value.to_vec());
        self.with(|journal| journal.contents().states().map(owned).collect())
    }

    fn set_state(&self, key: &str, value: &[u8]) -> PyResult<()> {
        self.with(|journal| journal.contents().set_state(key, value))
    }

    fn take_warnings(&self) -> PyResult<BTreeSet<String>> {
        self.with(|journal| journal.contents().take_warnings())
    }

    fn wait_for_confirmations(&self, py: Python<'_>) -> PyResult<()> {
        self.with(|journal| py.detach(|| journal.wait_for_confirmations()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(|journal| py.detach(|| journal.close()))
    }
}

#[pyfunction]
fn encode_overflow_event(path: &[u8]) -> Vec<u8> {
    Report::stored_overflow(Path::new(OsStr::from_bytes(path)))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(encode_overflow_event, module)?)?;
    module.add_class::<BeaconJournal>()
}
