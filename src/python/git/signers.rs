//! The bindings' types for signed commits. `_native.pyi` documents them.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::git::{RefusedRef, Signers};

/// The items of Python's `Signers`.
#[derive(FromPyObject)]
pub struct SignersFields(Vec<PathBuf>, Option<String>);

impl From<SignersFields> for Signers {
    fn from(SignersFields(files, error): SignersFields) -> Self {
        Self::new(files, error)
    }
}

/// The items of Python's `Refused`.
pub type RefusedFields = (String, String, String, Option<String>);

pub fn refused_fields(refused: Vec<RefusedRef>) -> Vec<RefusedFields> {
    let fields = |one: RefusedRef| {
        let served = one.served.map(|id| id.to_string());
        (one.name, one.commit.to_string(), one.reason, served)
    };
    refused.into_iter().map(fields).collect()
}
