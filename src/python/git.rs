//! Bindings of [`crate::git`]. `_native.pyi` documents them.
//!
//! A call releases the GIL if it can wait, or if its work grows with a tree or with a whole file's
//! hash. The others read one ref or one file on the file server's hot path, and keep the GIL: that
//! stops Python from forking while they hold the mutex of a [`SharedReader`](git::SharedReader).
// PyO3 hands over lists and paths by value.
#![allow(clippy::needless_pass_by_value)]

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use git2::Oid;
use pyo3::create_exception;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use super::errors::guarded;
use super::git_changes::AnnouncerFields;
use super::git_signers::{RefusedFields, SignersFields, refused_fields};
use super::objects;
use crate::git::{
    self, Access, Cache, CacheStatus, Detach, FetchHealth, FetchPool, FetchReport, HealthChange,
    KnownHosts, Layer, Layout, Listed, Lookup, LookupBackoff, Outcome, Reader, RefKinds, Remote,
    Saltenv, Settings, Snapshot, TransportKind,
};
use crate::sys::fork::{ProcessLocal, lock, with_guarded_library_locks};

create_exception!(saltext.hotpath._native, GitError, PyOSError);

/// It is locked only with the GIL held, so a forked child inherits an unlocked copy.
static LOOKUP_BACKOFF: LazyLock<Mutex<LookupBackoff>> = LazyLock::new(Mutex::default);

/// Runs the body of a binding. An error becomes `GitError`, and a panic `InternalError`.
fn call<T>(body: impl FnOnce() -> git::Result<T>) -> PyResult<T> {
    guarded(|| body().map_err(|error| GitError::new_err(error.to_string())))
}

impl Detach for Python<'_> {
    fn detach<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        Python::detach(*self, work)
    }
}

fn timestamp(time: SystemTime) -> f64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_secs_f64()
}

fn parse_id(digits: &str) -> git::Result<Oid> {
    Ok(digits.parse()?)
}

/// The attributes of Python's `Connection`.
#[derive(FromPyObject)]
#[allow(clippy::struct_excessive_bools)]
struct Connection {
    url: String,
    transport: String,
    refspecs: Vec<String>,
    user: Option<String>,
    password: Option<String>,
    insecure_auth: bool,
    privkey: Option<PathBuf>,
    pubkey: Option<PathBuf>,
    passphrase: Option<String>,
    ssl_verify: bool,
    overrides_git_ssl_verify: bool,
    proxy: Option<String>,
    known_hosts: Vec<PathBuf>,
    remembered_hosts: PathBuf,
    strict_host_keys: bool,
    depth: u16,
    submodules: bool,
    timeout: u64,
    global_lock: bool,
    is_guest: bool,
    signers: Option<SignersFields>,
}

impl From<Connection> for Settings {
    fn from(connection: Connection) -> Self {
        let access = Access {
            user: connection.user,
            password: connection.password,
            insecure_auth: connection.insecure_auth,
            private_key: connection.privkey,
            public_key: connection.pubkey,
            passphrase: connection.passphrase,
            ssl_verify: connection.ssl_verify,
            overrides_git_ssl_verify: connection.overrides_git_ssl_verify,
            proxy: connection.proxy,
            known_hosts: KnownHosts {
                files: connection.known_hosts,
                remembered: connection.remembered_hosts,
                strict: connection.strict_host_keys,
            },
        };
        Self {
            url: connection.url,
            transport: match &*connection.transport {
                "git" => TransportKind::Git,
                _ => TransportKind::Builtin,
            },
            refspecs: connection.refspecs,
            access,
            depth: git::Depth::new(connection.depth),
            submodules: connection.submodules,
            timeout: Duration::from_secs(connection.timeout),
            global_lock: connection.global_lock,
            is_guest: connection.is_guest,
        }
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitRemote(Remote);

#[pymethods]
impl GitRemote {
    #[new]
    fn new(
        cache: PathBuf,
        role: &str,
        identity: &str,
        mut connection: Connection,
    ) -> PyResult<Self> {
        let signers = connection.signers.take().map(Into::into);
        call(|| {
            Ok(Self(Remote::new(
                &cache,
                role,
                identity,
                connection.into(),
                signers,
            )))
        })
    }

    #[staticmethod]
    fn role_folder(cache: PathBuf, role: &str) -> OsString {
        Cache::role_folder(&cache, role).into()
    }

    #[staticmethod]
    fn redact(text: &str) -> PyResult<String> {
        call(|| Ok(git::redact(text)))
    }

    #[staticmethod]
    fn without_login(text: &str) -> PyResult<String> {
        call(|| Ok(git::without_login(text)))
    }

    #[getter]
    fn folder(&self) -> OsString {
        self.0.cache.folder().into()
    }

    fn lock_path(&self, py: Python) -> PyResult<OsString> {
        let update_lock = || self.0.cache.update_lock(self.0.settings.global_lock);
        call(|| Ok(py.detach(update_lock)?.path().into()))
    }

    fn health(&self) -> PyResult<GitHealth> {
        call(|| Ok(self.0.cache.health().into()))
    }

    fn refused_refs(&self) -> PyResult<Option<Vec<RefusedFields>>> {
        call(|| Ok(self.0.cache.refused_refs().map(refused_fields)))
    }

    #[staticmethod]
    fn withdraw(py: Python, checkout: PathBuf) -> PyResult<()> {
        call(|| py.detach(|| with_guarded_library_locks(|| git::withdraw(&checkout))))
    }

    fn last_filled(&self) -> f64 {
        self.0.cache.last_filled().map_or(0.0, timestamp)
    }

    fn revision(&self) -> PyResult<Option<u64>> {
        call(|| self.0.reader.lock().revision())
    }

    fn ref_names(&self, ref_types: Vec<String>) -> PyResult<Vec<String>> {
        call(|| self.0.reader.lock().ref_names(&RefKinds::parse(&ref_types)))
    }

    fn commit(
        &self,
        name: &str,
        ref_types: Vec<String>,
        configured: bool,
    ) -> PyResult<Option<String>> {
        let kinds = RefKinds::parse(&ref_types);
        let commit = call(|| self.0.reader.lock().commit(name, &kinds, configured))?;
        Ok(commit.map(|id| id.to_string()))
    }

    fn may_be_beyond_depth(&self, name: &str, ref_types: Vec<String>) -> PyResult<bool> {
        let kinds = RefKinds::parse(&ref_types);
        call(|| self.0.reader.lock().may_be_beyond_depth(name, &kinds))
    }

    fn begin_lookup(&self, name: &str) -> PyResult<Option<GitLookup>> {
        let (cache, now, wall_time) = (self.0.cache.folder(), Instant::now(), SystemTime::now());
        let lookup = call(|| Ok(lock(&LOOKUP_BACKOFF).begin(cache, name, now, wall_time)))?;
        Ok(lookup.map(GitLookup))
    }

    fn is_lookup_conclusive(&self, name: &str) -> PyResult<bool> {
        let cache = &self.0.cache;
        call(|| Ok(lock(&LOOKUP_BACKOFF).is_conclusive(cache.folder(), name, &cache.health())))
    }

    fn snapshot(
        &self,
        py: Python,
        reference: &str,
        commit: &str,
        layout: LayoutFields,
    ) -> PyResult<Option<GitSnapshot>> {
        let layout = layout.into();
        let obtain = |reader: &mut Reader| reader.snapshot(reference, parse_id(commit)?, &layout);
        Ok(self.without_gil(py, obtain)?.map(GitSnapshot))
    }

    fn last_snapshot(
        &self,
        py: Python,
        reference: &str,
        layout: LayoutFields,
    ) -> PyResult<Option<GitSnapshot>> {
        let find = |reader: &mut Reader| Ok(reader.last_snapshot(reference, &layout.into()));
        Ok(self.without_gil(py, find)?.map(GitSnapshot))
    }

    fn export(&self, py: Python, commit: &str, target: PathBuf) -> PyResult<()> {
        self.without_gil(py, |reader| reader.export(parse_id(commit)?, &target))
    }

    fn chunk<'py>(
        &self,
        py: Python<'py>,
        blob: &str,
        offset: u64,
        length: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let chunk = call(|| self.0.reader.lock().chunk(parse_id(blob)?, offset, length))?;
        Ok(objects::bytes(py, &chunk)?)
    }

    fn digest(&self, py: Python, blob: &str, algorithm: &str) -> PyResult<Option<String>> {
        let blob = call(|| parse_id(blob))?;
        match call(|| Ok(self.0.reader.lock().cached_digest(blob, algorithm)))? {
            None => self.without_gil(py, |reader| reader.digest(blob, algorithm)),
            cached => Ok(cached),
        }
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.reader.lock().take_warnings()
    }
}

impl GitRemote {
    fn without_gil<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Reader) -> git::Result<T> + Send,
    ) -> PyResult<T> {
        call(|| self.0.reader.lend(&py, work))
    }
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitLookup(Lookup);

#[pymethods]
impl GitLookup {
    fn finish(&self, answered: bool) -> PyResult<()> {
        guarded(|| {
            lock(&LOOKUP_BACKOFF).finish(&self.0, answered, Instant::now());
            Ok(())
        })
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

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
struct GitHealth {
    last_success: Option<f64>,
    last_error: Option<String>,
    last_error_time: Option<f64>,
    failing_since: Option<f64>,
    duration: Option<f64>,
}

impl From<FetchHealth> for GitHealth {
    fn from(health: FetchHealth) -> Self {
        let failure = health.last_failure;
        Self {
            last_success: health.last_success.map(timestamp),
            last_error_time: failure.as_ref().map(|failure| timestamp(failure.at)),
            last_error: failure.map(|failure| failure.message),
            failing_since: health.failing_since.map(timestamp),
            duration: health.duration.map(|duration| duration.as_secs_f64()),
        }
    }
}

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
struct GitCacheStatus {
    folder: OsString,
    health: Py<GitHealth>,
    commit: Option<String>,
    cache_bytes: u64,
    refused: Option<Vec<RefusedFields>>,
}

#[pyfunction]
fn git_cache_status(
    py: Python,
    cache: PathBuf,
    role: &str,
    identity: &str,
    refs: Vec<String>,
    ref_types: Vec<String>,
    signers: Option<SignersFields>,
) -> PyResult<GitCacheStatus> {
    let signers = signers.map(Into::into);
    let kinds = RefKinds::parse(&ref_types);
    let status = call(|| {
        Ok(CacheStatus::read(
            &py, &cache, role, identity, &refs, &kinds, signers,
        ))
    })?;
    Ok(GitCacheStatus {
        folder: status.folder.into(),
        health: Py::new(py, GitHealth::from(status.health))?,
        commit: status.commit.map(|id| id.to_string()),
        cache_bytes: status.bytes,
        refused: status.refused.map(refused_fields),
    })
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
        call(|| Ok(py.detach(|| self.0.damage()).map(Into::into)))
    }
}

/// The attributes of Python's `Layer`.
#[derive(FromPyObject)]
#[allow(clippy::struct_excessive_bools)]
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
    lists_linked_folders: bool,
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
        let remote = &fields.remote.get().0;
        Self {
            settings: Arc::clone(&remote.settings),
            reader: Arc::clone(&remote.reader),
            listed,
            kinds: RefKinds::parse(&fields.ref_types),
            reference: fields.reference,
            fallback: fields.fallback,
            root: fields.root,
            mountpoint: fields.mountpoint,
            links_may_leave_root: fields.links_may_leave_root,
            lists_linked_folders: fields.lists_linked_folders,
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
        call(|| self.0.exists())
    }

    fn too_shallow_caches(&self) -> PyResult<Vec<OsString>> {
        let caches = call(|| self.0.too_shallow_caches())?;
        Ok(caches.iter().map(|cache| cache.folder().into()).collect())
    }

    fn find(&self, path: &str) -> PyResult<Option<(OsString, i32)>> {
        let found = call(|| self.0.find(path))?;
        Ok(found.map(|file| (file.path.into(), file.mode)))
    }

    fn lists(&self, py: Python) -> PyResult<Lists> {
        let listing = call(|| self.0.list(&py))?;
        Ok((listing.files, listing.folders, listing.links))
    }
}

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
struct GitReport {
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
struct FetchReason(git::FetchReason);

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

    #[getter]
    fn is_import(&self) -> bool {
        matches!(self.0, git::FetchReason::Import(_))
    }
}

/// The mutex is inside the `ProcessLocal`, because a forked child may inherit it locked.
#[pyclass(frozen, module = "saltext.hotpath._native")]
struct GitFetchPool(ProcessLocal<Mutex<Option<FetchPool>>>);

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
fn die_with_parent(parent: u32) -> PyResult<()> {
    call(|| {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was set up.
        if std::os::unix::process::parent_id() != parent {
            kill_process(getpid(), Signal::KILL)?;
        }
        Ok(())
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(die_with_parent, module)?)?;
    module.add_function(wrap_pyfunction!(git_cache_status, module)?)?;
    module.add("GitError", module.py().get_type::<GitError>())?;
    module.add_class::<FetchReason>()?;
    module.add_class::<GitCacheStatus>()?;
    module.add_class::<GitHealth>()?;
    module.add_class::<GitLookup>()?;
    module.add_class::<GitRemote>()?;
    module.add_class::<GitReport>()?;
    module.add_class::<GitSaltenv>()?;
    module.add_class::<GitSnapshot>()?;
    module.add_class::<GitFetchPool>()
}
