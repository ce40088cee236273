//! What the status shows of a remote's cache.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use pyo3::prelude::*;

use super::call;
use super::signers::{RefusedFields, SignersFields, refused_fields};
use crate::git::{CacheStatus, FetchHealth, RefKinds};

pub fn timestamp(time: SystemTime) -> f64 {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_secs_f64()
}

#[pyclass(frozen, get_all, module = "saltext.hotpath._native")]
pub struct GitHealth {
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
pub struct GitCacheStatus {
    folder: OsString,
    health: Py<GitHealth>,
    commit: Option<String>,
    cache_bytes: u64,
    refused: Option<Vec<RefusedFields>>,
}

#[pyfunction]
pub fn git_cache_status(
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
