//! Bindings of [`crate::lock`].

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use super::errors::guarded;
use crate::lock::{Attempt, Hold, Holder, Lock, Work};

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitLock(Lock);

#[pymethods]
impl GitLock {
    #[new]
    #[pyo3(signature = (path, *, machine_id=None, global_lock=true, git_dir=None))]
    fn new(
        path: PathBuf,
        machine_id: Option<&str>,
        global_lock: bool,
        git_dir: Option<PathBuf>,
    ) -> Self {
        let work = Work::under(&path);
        let mut lock = Lock::new(path).global(global_lock);
        if let Some(id) = machine_id {
            lock = lock.machine(id);
        }
        if let Some((git_dir, work)) = git_dir.zip(work) {
            lock = lock.guarding(git_dir, work);
        }
        Self(lock)
    }

    fn holder(&self, py: Python) -> PyResult<Option<GitLockHolder>> {
        guarded(|| {
            let holder = py.detach(|| self.0.holder());
            Ok(holder
                .map_err(|error| os_error(error, self.0.path()))?
                .map(GitLockHolder))
        })
    }

    fn is_untidy(&self, py: Python) -> PyResult<bool> {
        guarded(|| Ok(py.detach(|| self.0.is_untidy())))
    }

    fn acquire(&self, py: Python) -> PyResult<Outcome> {
        guarded(|| {
            let attempt = py.detach(|| self.0.acquire_with(&mut pause_for_signals));
            Ok(
                match attempt.map_err(|error| os_error(error, self.0.path()))? {
                    Attempt::Taken(hold) => Outcome::Taken(GitLockHold(Some(hold))),
                    Attempt::Busy(holder) => Outcome::Busy(GitLockHolder(holder)),
                },
            )
        })
    }
}

#[derive(IntoPyObject)]
enum Outcome {
    Taken(GitLockHold),
    Busy(GitLockHolder),
}

#[pyclass(module = "saltext.hotpath._native")]
struct GitLockHold(Option<Hold>);

#[pymethods]
impl GitLockHold {
    #[getter]
    fn predecessor(&self) -> Option<GitLockHolder> {
        self.0.as_ref()?.predecessor().cloned().map(GitLockHolder)
    }

    #[getter]
    fn removed(&self) -> Vec<PathBuf> {
        self.0.iter().flat_map(Hold::removed).cloned().collect()
    }

    #[getter]
    fn kept(&self) -> Vec<(PathBuf, i32)> {
        self.0.iter().flat_map(Hold::kept).cloned().collect()
    }

    #[getter]
    fn resumed(&self) -> bool {
        self.0.as_ref().is_some_and(Hold::resumed)
    }

    fn is_held(&self, py: Python) -> PyResult<bool> {
        guarded(|| Ok(py.detach(|| self.0.as_ref().is_some_and(Hold::is_held))))
    }

    fn release(&mut self, py: Python) -> PyResult<()> {
        self.end(py, |hold| {
            drop(hold);
            Ok(())
        })
    }

    fn abandon(&mut self, py: Python) -> PyResult<()> {
        self.end(py, |hold| {
            hold.abandon();
            Ok(())
        })
    }

    fn make_manual(&mut self, py: Python) -> PyResult<()> {
        self.end(py, Hold::make_manual)
    }
}

impl GitLockHold {
    fn end(&mut self, py: Python, how: fn(Hold) -> io::Result<()>) -> PyResult<()> {
        let Some(hold) = self.0.take() else {
            return Ok(());
        };
        let path = hold.path().to_owned();
        guarded(|| {
            py.detach(|| how(hold))
                .map_err(|error| os_error(error, &path))
        })
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitLockHolder(Holder);

#[pymethods]
impl GitLockHolder {
    #[getter]
    fn state(&self) -> &'static str {
        self.0.state.name()
    }

    #[getter]
    fn pid(&self) -> Option<u32> {
        self.0.pid
    }

    #[getter]
    fn machine_id(&self) -> Option<&str> {
        self.0.machine.as_deref()
    }

    #[getter]
    fn age(&self) -> f64 {
        self.0.age.as_secs_f64()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// Sleeps, then lets Python's signal handlers run. No pause is long.
fn pause_for_signals(duration: Duration) -> io::Result<()> {
    thread::sleep(duration);
    let signalled = Python::try_attach(|py| py.check_signals().err()).flatten();
    signalled.map_or(Ok(()), |error| Err(io::Error::other(error)))
}

/// Gives the error its path and the `errno` that Salt goes by, unless a signal handler raised it.
fn os_error(error: io::Error, path: &Path) -> PyErr {
    error.downcast::<PyErr>().unwrap_or_else(|error| {
        let number = match error.kind() {
            io::ErrorKind::Unsupported => libc::ENOLCK,
            _ => error.raw_os_error().unwrap_or(libc::EIO),
        };
        PyOSError::new_err((number, error.to_string(), path.as_os_str().to_owned()))
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<GitLock>()?;
    module.add_class::<GitLockHold>()?;
    module.add_class::<GitLockHolder>()
}
