//! The paths that the file server lists for a saltenv.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Listing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
    pub links: BTreeMap<String, String>,
}
