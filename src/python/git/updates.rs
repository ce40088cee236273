//! Running updates, and their reports.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use super::call;
use super::changes::AnnouncerFields;
use super::remote::GitRemote;
use super::signers::{RefusedFields, refused_fields};
use crate::git::{self, FetchPool, FetchReport, HealthChange, Outcome};
use crate::sys::fork::{ProcessLocal, lock};

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
pub struct GitReport {
    index: usize,
    outcome: &'static str,
    message: String,
    notices: Vec<String>,
    started_failing: bool,
    recovered_after: Option<f64>,
    dead_holder: Option<(Option<u32>, f64)>,
    refused_before: Vec<RefusedFields>,
    refused: Vec<RefusedFields>,
}

impl From<(usize, FetchReport)> for GitReport {
    fn from((index, report): (usize, FetchReport)) -> Self {
        let (outcome, message) = match report.outcome {
            Outcome::Changed => ("changed", String::new()),
            Outcome::Unchanged => ("unchanged", String::new()),
            Outcome::Locked(holder) => ("locked", holder.to_string()),
            Outcome::Failed(message) => ("failed", message),
        };
        Self {
            index,
            outcome,
            message,
            notices: report.notices,
            refused_before: refused_fields(report.refusals.before),
            refused: refused_fields(report.refusals.after),
            started_failing: report.health_change == Some(HealthChange::Failing),
            recovered_after: match report.health_change {
                Some(HealthChange::Recovered { after }) => Some(after.as_secs_f64()),
                _ => None,
            },
            dead_holder: report
                .dead_holder
                .map(|holder| (holder.pid, holder.age.as_secs_f64())),
        }
    }
}

#[pyclass(frozen, eq, module = "saltext.hotpath._native")]
#[derive(PartialEq)]
pub struct FetchReason(git::FetchReason);

#[pymethods]
impl FetchReason {
    #[classattr]
    const SCHEDULED: Self = Self(git::FetchReason::Scheduled);
    #[classattr]
    const EXPLICIT: Self = Self(git::FetchReason::Explicit);
    #[classattr]
    const OPPORTUNISTIC: Self = Self(git::FetchReason::Opportunistic);
    #[classattr]
    const EMPTY_CACHE: Self = Self(git::FetchReason::EmptyCache);
    #[classattr]
    const UNSHALLOW: Self = Self(git::FetchReason::Unshallow);

    #[staticmethod]
    fn missing_ref(name: String, has_fallback: bool) -> Self {
        Self(git::FetchReason::MissingRef { name, has_fallback })
    }

    #[staticmethod]
    fn import_from(clone: PathBuf) -> Self {
        Self(git::FetchReason::Import(clone))
    }

    #[staticmethod]
    fn stock_clone(folder: PathBuf, depth: u16) -> Self {
        let depth = git::Depth::new(depth);
        Self(git::FetchReason::StockClone { folder, depth })
    }

    #[getter]
    fn is_import(&self) -> bool {
        matches!(self.0, git::FetchReason::Import(_))
    }
}

/// The mutex is inside the `ProcessLocal`, because a forked child may inherit it locked.
#[pyclass(frozen, module = "saltext.hotpath._native")]
pub struct GitFetchPool(ProcessLocal<Mutex<Option<FetchPool>>>);

#[pymethods]
impl GitFetchPool {
    #[new]
    fn new(
        jobs: Vec<(Py<GitRemote>, Py<FetchReason>, Option<AnnouncerFields>)>,
        max_parallel: usize,
    ) -> Self {
        let jobs = jobs.into_iter().map(|(remote, reason, announcer)| {
            let announcer = announcer.map(Into::into).unwrap_or_default();
            remote.get().0.fetch_job(reason.get().0.clone(), announcer)
        });
        let pool = FetchPool::new(jobs, max_parallel);
        Self(ProcessLocal::new(Mutex::new(Some(pool))))
    }

    fn advance(&self, py: Python) -> PyResult<Option<Vec<GitReport>>> {
        let advance = || {
            let mut pool = lock(self.0.get()?);
            Some(pool.as_mut().filter(|pool| !pool.is_done())?.advance())
        };
        let ended = call(|| Ok(py.detach(advance)))?;
        Ok(ended.map(|ended| ended.into_iter().map(GitReport::from).collect()))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        call(|| {
            py.detach(|| drop(self.0.get().and_then(|pool| lock(pool).take())));
            Ok(())
        })
    }
}

#[pyfunction]
pub fn die_with_parent(parent: u32) -> PyResult<()> {
    call(|| {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was set up.
        if std::os::unix::process::parent_id() != parent {
            kill_process(getpid(), Signal::KILL)?;
        }
        Ok(())
    })
}
