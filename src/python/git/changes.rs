//! Converts the named tuples of `_git/changes.py`, which say what an update announces.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::git::{Announcer, Entry, LinkReach, RefKinds, View};

#[derive(FromPyObject)]
pub struct AnnouncerFields {
    spool: PathBuf,
    extension: String,
    entries: Vec<(String, Vec<ViewFields>)>,
}

#[derive(FromPyObject)]
struct ViewFields {
    reference: Option<String>,
    excluded: Vec<String>,
    fallback: Option<String>,
    ref_types: Vec<String>,
    root: String,
    link_reach: String,
}

impl From<AnnouncerFields> for Announcer {
    fn from(fields: AnnouncerFields) -> Self {
        let entry = |(label, views): (String, Vec<ViewFields>)| Entry {
            label,
            views: views.into_iter().map(View::from).collect(),
        };
        Self {
            spool: fields.spool,
            extension: fields.extension,
            entries: fields.entries.into_iter().map(entry).collect(),
        }
    }
}

impl From<ViewFields> for View {
    fn from(fields: ViewFields) -> Self {
        Self {
            reference: fields.reference,
            excluded: fields.excluded,
            fallback: fields.fallback,
            kinds: RefKinds::parse(&fields.ref_types),
            root: fields.root,
            reach: match fields.link_reach.as_str() {
                "root" => LinkReach::Root,
                "any_file" => LinkReach::AnyFile,
                _ => LinkReach::Repository,
            },
        }
    }
}
