//! One saltenv of the file server: finding and listing its files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use pyo3::prelude::*;

use super::call;
use super::remote::GitRemote;
use crate::git::{Layer, Listed, RefKinds, Saltenv};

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
pub struct GitSaltenv(Saltenv);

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
