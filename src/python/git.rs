//! Bindings of [`crate::git`].
//!
//! Updates run in their own threads, without the GIL. Reads keep it: they wait for nobody, and it
//! stops Python from forking while they hold a remote's view. Work on whole trees releases it.
// PyO3 hands over lists and paths by value.
#![allow(clippy::needless_pass_by_value)]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use git2::Oid;
use pyo3::create_exception;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use super::errors::guarded;
use super::objects;
use crate::git::{
    self, Access, Batch, Change, Health, KnownHosts, Layer, Layout, Listed, Occasion, Outcome,
    RefKinds, Remote, Report, Saltenv, Settings, Snapshot, View,
};
use crate::sys::fork::{ProcessLocal, lock};

create_exception!(saltext.hotpath._native, GitError, PyOSError);

fn attempt<T>(body: impl FnOnce() -> git::Result<T>) -> PyResult<T> {
    guarded(|| body().map_err(|error| GitError::new_err(error.to_string())))
}

/// The attributes of Python's `Connection`.
#[derive(FromPyObject)]
#[allow(clippy::struct_excessive_bools)]
struct Connection {
    url: String,
    refspecs: Vec<String>,
    user: Option<String>,
    password: Option<String>,
    insecure_auth: bool,
    privkey: Option<PathBuf>,
    pubkey: Option<PathBuf>,
    passphrase: Option<String>,
    ssl_verify: bool,
    proxy: Option<String>,
    known_hosts: Vec<PathBuf>,
    remembered_hosts: PathBuf,
    strict_host_keys: bool,
    depth: u16,
    submodules: bool,
    timeout: u64,
    global_lock: bool,
    is_guest: bool,
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitRemote(Arc<Remote>);

#[pymethods]
impl GitRemote {
    #[new]
    fn new(cache: PathBuf, role: &str, identity: &str, connection: Connection) -> PyResult<Self> {
        let access = Access {
            user: connection.user,
            password: connection.password,
            insecure_auth: connection.insecure_auth,
            private_key: connection.privkey,
            public_key: connection.pubkey,
            passphrase: connection.passphrase,
            ssl_verify: connection.ssl_verify,
            proxy: connection.proxy,
            known_hosts: KnownHosts {
                files: connection.known_hosts,
                remembered: connection.remembered_hosts,
                strict: connection.strict_host_keys,
            },
        };
        let settings = Settings {
            url: connection.url,
            refspecs: connection.refspecs,
            access,
            depth: git::Depth::new(connection.depth),
            submodules: connection.submodules,
            timeout: Duration::from_secs(connection.timeout),
            global_lock: connection.global_lock,
            is_guest: connection.is_guest,
        };
        attempt(|| Ok(Self(Remote::new(&cache, role, identity, settings).into())))
    }

    #[staticmethod]
    fn role_folder(cache: PathBuf, role: &str) -> OsString {
        Remote::role_folder(&cache, role).into()
    }

    #[staticmethod]
    fn redact(text: &str) -> PyResult<String> {
        attempt(|| Ok(git::redact(text)))
    }

    #[staticmethod]
    fn without_login(text: &str) -> PyResult<String> {
        attempt(|| Ok(git::without_login(text)))
    }

    #[getter]
    fn folder(&self) -> OsString {
        self.0.folder().into()
    }

    fn lock_path(&self) -> PyResult<OsString> {
        attempt(|| Ok(self.0.update_lock()?.path().into()))
    }

    fn health(&self) -> PyResult<GitHealth> {
        attempt(|| Ok(self.0.health().into()))
    }

    fn cache_size(&self, py: Python) -> PyResult<u64> {
        attempt(|| Ok(py.detach(|| self.0.cache_size())))
    }

    fn last_filled(&self) -> f64 {
        self.0.last_filled().map_or(0.0, timestamp)
    }

    fn revision(&self) -> PyResult<Option<u64>> {
        attempt(|| self.0.view().revision())
    }

    fn names(&self, ref_types: Vec<String>) -> PyResult<Vec<String>> {
        attempt(|| self.0.view().names(&RefKinds::parse(&ref_types)))
    }

    fn commit(
        &self,
        name: &str,
        ref_types: Vec<String>,
        configured: bool,
    ) -> PyResult<Option<String>> {
        let kinds = RefKinds::parse(&ref_types);
        attempt(|| Ok((self.0.view().commit(name, &kinds, configured)?).map(|id| id.to_string())))
    }

    fn may_hide(&self, name: &str, ref_types: Vec<String>) -> PyResult<bool> {
        attempt(|| self.0.view().may_hide(name, &RefKinds::parse(&ref_types)))
    }

    fn snapshot(
        &self,
        py: Python,
        reference: &str,
        commit: &str,
        layout: LayoutFields,
    ) -> PyResult<Option<GitSnapshot>> {
        let layout = layout.into();
        let obtain = |view: &mut View| view.snapshot(reference, id(commit)?, &layout);
        Ok(self.without_gil(py, obtain)?.map(GitSnapshot))
    }

    fn last_snapshot(
        &self,
        py: Python,
        reference: &str,
        layout: LayoutFields,
    ) -> PyResult<Option<GitSnapshot>> {
        let find = |view: &mut View| Ok(view.last_snapshot(reference, &layout.into()));
        Ok(self.without_gil(py, find)?.map(GitSnapshot))
    }

    fn export(&self, py: Python, commit: &str, target: PathBuf) -> PyResult<()> {
        self.without_gil(py, |view| view.export(id(commit)?, &target))
    }

    fn chunk<'py>(
        &self,
        py: Python<'py>,
        blob: &str,
        offset: u64,
        length: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let chunk = attempt(|| self.0.view().chunk(id(blob)?, offset, length))?;
        Ok(objects::bytes(py, &chunk)?)
    }

    fn digest(&self, blob: &str, algorithm: &str) -> PyResult<Option<String>> {
        attempt(|| self.0.view().digest(id(blob)?, algorithm))
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.view().take_warnings()
    }
}

impl GitRemote {
    fn without_gil<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut View) -> git::Result<T> + Send,
    ) -> PyResult<T> {
        attempt(|| self.0.lend_view(|view| py.detach(|| work(view))))
    }
}

/// The attributes of Python's `Layout`.
#[derive(FromPyObject)]
struct LayoutFields {
    root: String,
    mountpoint: String,
    label: String,
}

impl From<LayoutFields> for Layout {
    fn from(fields: LayoutFields) -> Self {
        Self {
            root: fields.root,
            mountpoint: fields.mountpoint,
            label: fields.label,
        }
    }
}

fn timestamp(time: SystemTime) -> f64 {
    (time.duration_since(UNIX_EPOCH).unwrap_or_default()).as_secs_f64()
}

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
struct GitHealth {
    last_success: Option<f64>,
    last_error: Option<String>,
    last_error_time: Option<f64>,
    failing_since: Option<f64>,
    duration: Option<f64>,
}

impl From<Health> for GitHealth {
    fn from(health: Health) -> Self {
        Self {
            last_success: health.last_success.map(timestamp),
            last_error_time: health.last_failure.as_ref().map(|it| timestamp(it.at)),
            last_error: health.last_failure.map(|it| it.message),
            failing_since: health.failing_since.map(timestamp),
            duration: health.duration.map(|it| it.as_secs_f64()),
        }
    }
}

fn id(digits: &str) -> git::Result<Oid> {
    Ok(digits.parse()?)
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitSnapshot(Snapshot);

#[pymethods]
impl GitSnapshot {
    #[getter]
    fn path(&self) -> OsString {
        self.0.path().into()
    }

    fn damage(&self, py: Python) -> PyResult<Option<OsString>> {
        attempt(|| Ok(py.detach(|| self.0.damage()).map(Into::into)))
    }
}

/// The attributes of Python's `Layer`.
#[derive(FromPyObject)]
struct LayerFields {
    remote: Py<GitRemote>,
    always_listed: bool,
    listed_with: Option<String>,
    base_is_head: bool,
    ref_types: Vec<String>,
    reference: Option<String>,
    fallback: Option<String>,
    root: String,
    mountpoint: String,
    links_may_leave_root: bool,
}

impl From<LayerFields> for Layer {
    fn from(fields: LayerFields) -> Self {
        let listed = match fields.listed_with {
            _ if fields.always_listed => Listed::Always,
            Some(name) => Listed::With {
                name,
                base_is_head: fields.base_is_head,
            },
            None => Listed::Never,
        };
        Self {
            remote: Arc::clone(&fields.remote.get().0),
            listed,
            kinds: RefKinds::parse(&fields.ref_types),
            reference: fields.reference,
            fallback: fields.fallback,
            root: fields.root,
            mountpoint: fields.mountpoint,
            links_may_leave_root: fields.links_may_leave_root,
        }
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitSaltenv(Saltenv);

type Lists = (Vec<String>, Vec<String>, BTreeMap<String, String>);

#[pymethods]
impl GitSaltenv {
    #[new]
    fn new(name: String, layers: Vec<LayerFields>) -> Self {
        let layers = layers.into_iter().map(Layer::from).collect();
        Self(Saltenv { name, layers })
    }

    fn exists(&self) -> PyResult<bool> {
        attempt(|| self.0.exists())
    }

    fn cut_short(&self) -> PyResult<Vec<OsString>> {
        attempt(|| {
            Ok(self
                .0
                .cut_short()?
                .iter()
                .map(|it| it.folder().into())
                .collect())
        })
    }

    fn find(&self, path: &str) -> PyResult<Option<(OsString, i32)>> {
        attempt(|| Ok(self.0.find(path)?.map(|it| (it.path.into(), it.mode))))
    }

    fn lists(&self) -> PyResult<Lists> {
        attempt(|| self.0.list().map(|it| (it.files, it.folders, it.links)))
    }
}

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
struct GitReport {
    place: usize,
    outcome: &'static str,
    reason: String,
    notices: Vec<String>,
    started_failing: bool,
    recovered_after: Option<f64>,
    dead_holder: Option<(Option<u32>, f64)>,
}

impl From<(usize, Report)> for GitReport {
    fn from((place, report): (usize, Report)) -> Self {
        let (outcome, reason) = match report.outcome {
            Outcome::Changed => ("changed", String::new()),
            Outcome::Unchanged => ("unchanged", String::new()),
            Outcome::Locked(holder) => ("locked", holder.to_string()),
            Outcome::Failed(reason) => ("failed", reason),
        };
        Self {
            place,
            outcome,
            reason,
            notices: report.notices,
            started_failing: report.change == Some(Change::Failing),
            recovered_after: match report.change {
                Some(Change::Recovered { after }) => Some(after.as_secs_f64()),
                _ => None,
            },
            dead_holder: report.dead_holder.map(|it| (it.pid, it.age.as_secs_f64())),
        }
    }
}

fn occasion(text: &str) -> PyResult<Occasion> {
    Ok(match text.split_once(' ').unwrap_or((text, "")) {
        ("due", _) => Occasion::Due,
        ("requested", _) => Occasion::Requested,
        ("incidental", _) => Occasion::Incidental,
        ("missing", _) => Occasion::Missing,
        ("history", _) => Occasion::History,
        (kind @ ("lacking" | "preferred"), name) => Occasion::Lacking {
            name: name.to_owned(),
            has_fallback: kind == "preferred",
        },
        ("import", clone) => Occasion::Import(clone.into()),
        _ => return Err(PyValueError::new_err(text.to_owned())),
    })
}

/// A forked child may inherit the mutex locked, so it must not reach that either.
#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitUpdates(ProcessLocal<Mutex<Option<Batch>>>);

#[pymethods]
impl GitUpdates {
    #[new]
    fn new(updates: Vec<(Py<GitRemote>, String)>, most_at_once: usize) -> PyResult<Self> {
        let update = |(remote, why): (Py<GitRemote>, String)| {
            Ok((Arc::clone(&remote.get().0), occasion(&why)?))
        };
        let updates = updates.into_iter().map(update).collect::<PyResult<_>>()?;
        let batch = Batch::new(updates, most_at_once);
        Ok(Self(ProcessLocal::new(Mutex::new(Some(batch)))))
    }

    fn advance(&self, py: Python) -> PyResult<Option<Vec<GitReport>>> {
        let advance = || {
            let mut batch = lock(self.0.get()?);
            let batch = batch.as_mut().filter(|batch| !batch.is_done())?;
            Some(batch.advance())
        };
        let ended = attempt(|| Ok(py.detach(advance)))?;
        Ok(ended.map(|ended| ended.into_iter().map(GitReport::from).collect()))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        attempt(|| {
            py.detach(|| drop(self.0.get().and_then(|batch| lock(batch).take())));
            Ok(())
        })
    }
}

#[pyfunction]
fn die_with_parent(parent: u32) -> PyResult<()> {
    attempt(|| {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if std::os::unix::process::parent_id() != parent {
            kill_process(getpid(), Signal::KILL)?;
        }
        Ok(())
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(die_with_parent, module)?)?;
    module.add("GitError", module.py().get_type::<GitError>())?;
    module.add_class::<GitHealth>()?;
    module.add_class::<GitRemote>()?;
    module.add_class::<GitReport>()?;
    module.add_class::<GitSaltenv>()?;
    module.add_class::<GitSnapshot>()?;
    module.add_class::<GitUpdates>()
}
