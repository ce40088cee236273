//! Bindings of [`crate::lock`].

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use super::errors::guarded;
use crate::lock::{Attempt, Holder, Lock, LockGuard, Operation};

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
        let operation = Operation::for_lock_file(&path);
        let mut lock = Lock::new(path).global(global_lock);
        if let Some(id) = machine_id {
            lock = lock.machine(id);
        }
        if let Some((git_dir, operation)) = git_dir.zip(operation) {
            lock = lock.for_repository(git_dir, operation);
        }
        Self(lock)
    }

    fn holder(&self, py: Python) -> PyResult<Option<GitLockHolder>> {
        guarded(|| {
            let holder = py.detach(|| self.0.holder());
            let holder = holder.map_err(|error| os_error(error, self.0.path()))?;
            Ok(holder.map(GitLockHolder))
        })
    }

    fn needs_recovery(&self, py: Python) -> PyResult<bool> {
        guarded(|| Ok(py.detach(|| self.0.needs_recovery())))
    }

    fn acquire(&self, py: Python) -> PyResult<PyAttempt> {
        guarded(|| {
            let attempt = py.detach(|| self.0.acquire_with(&mut sleep_and_check_signals));
            let attempt = attempt.map_err(|error| os_error(error, self.0.path()))?;
            Ok(match attempt {
                Attempt::Taken(guard) => PyAttempt::Taken(GitLockGuard(Some(guard))),
                Attempt::Busy(holder) => PyAttempt::Busy(GitLockHolder(holder)),
            })
        })
    }
}

#[derive(IntoPyObject)]
enum PyAttempt {
    Taken(GitLockGuard),
    Busy(GitLockHolder),
}

#[pyclass(module = "saltext.hotpath._native")]
struct GitLockGuard(Option<LockGuard>);

#[pymethods]
impl GitLockGuard {
    #[getter]
    fn predecessor(&self) -> Option<GitLockHolder> {
        self.0.as_ref()?.predecessor().cloned().map(GitLockHolder)
    }

    #[getter]
    fn removed_git_locks(&self) -> Vec<PathBuf> {
        self.0
            .iter()
            .flat_map(LockGuard::removed_git_locks)
            .cloned()
            .collect()
    }

    #[getter]
    fn kept_git_locks(&self) -> Vec<(PathBuf, i32)> {
        self.0
            .iter()
            .flat_map(LockGuard::kept_git_locks)
            .cloned()
            .collect()
    }

    #[getter]
    fn finished_deferred_recovery(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(LockGuard::finished_deferred_recovery)
    }

    fn is_held(&self, py: Python) -> PyResult<bool> {
        guarded(|| Ok(py.detach(|| self.0.as_ref().is_some_and(LockGuard::is_held))))
    }

    fn release(&mut self, py: Python) -> PyResult<()> {
        self.consume(py, |guard| {
            drop(guard);
            Ok(())
        })
    }

    fn abandon(&mut self, py: Python) -> PyResult<()> {
        self.consume(py, |guard| {
            guard.abandon();
            Ok(())
        })
    }

    fn make_manual(&mut self, py: Python) -> PyResult<()> {
        self.consume(py, LockGuard::make_manual)
    }
}

impl GitLockGuard {
    fn consume(&mut self, py: Python, action: fn(LockGuard) -> io::Result<()>) -> PyResult<()> {
        let Some(guard) = self.0.take() else {
            return Ok(());
        };
        let path = guard.path().to_owned();
        guarded(|| {
            py.detach(|| action(guard))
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

/// Sleeps, and then runs Python's signal handlers. Each sleep is short, so signals are handled
/// promptly.
fn sleep_and_check_signals(duration: Duration) -> io::Result<()> {
    thread::sleep(duration);
    let signalled = Python::try_attach(|py| py.check_signals().err()).flatten();
    signalled.map_or(Ok(()), |error| Err(io::Error::other(error)))
}

/// Converts to an `OSError` with the path and with the `errno` that Salt checks. An exception from
/// a signal handler is passed on unchanged.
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
    module.add_class::<GitLockGuard>()?;
    module.add_class::<GitLockHolder>()
}
