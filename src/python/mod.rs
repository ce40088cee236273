//! `saltext.hotpath._native`: one file of bindings for each part. `_native.pyi` documents them.

mod beacons;
mod broker;
mod broker_activity;
mod client;
mod codec;
mod errors;
mod git;
mod journal;
mod lock;
mod objects;

use std::collections::BTreeMap;

use pyo3::prelude::*;

#[pyfunction]
fn library_versions() -> BTreeMap<&'static str, String> {
    crate::sys::versions::versions().into()
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::sys::fork::prepare()?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(library_versions, module)?)?;
    broker::register(module)?;
    codec::register(module)?;
    beacons::register(module)?;
    client::register(module)?;
    errors::register(module)?;
    git::register(module)?;
    journal::register(module)?;
    lock::register(module)?;
    Ok(())
}
