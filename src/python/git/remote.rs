//! One remote: reading its cache, and its snapshots.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};
use std::time::{Instant, SystemTime};

use git2::Oid;
use pyo3::prelude::*;

use super::call;
use super::connection::Connection;
use super::signers::{RefusedFields, refused_fields};
use super::status::{GitHealth, timestamp};
use crate::git::{self, Cache, Layout, Lookup, LookupBackoff, Reader, RefKinds, Remote, Snapshot};
use crate::python::errors::guarded;
use crate::python::objects;
use crate::sys::fork::{lock, with_guarded_library_locks};

/// It is locked only with the GIL held, so a forked child inherits an unlocked copy.
static LOOKUP_BACKOFF: LazyLock<Mutex<LookupBackoff>> = LazyLock::new(Mutex::default);

fn parse_id(digits: &str) -> git::Result<Oid> {
    Ok(digits.parse()?)
}

#[pyclass(frozen, module = "saltext.hotpath._native")]
pub struct GitRemote(pub Remote);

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
pub struct GitLookup(Lookup);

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

#[pyclass(frozen, module = "saltext.hotpath._native")]
pub struct GitSnapshot(Snapshot);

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
