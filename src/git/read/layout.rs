//! A pillar remote's options that decide where a commit's files appear in a snapshot.

use crate::git::spec::digest;

#[derive(Debug, Default)]
pub struct Layout {
    /// The folder of the repository that is served.
    pub root: String,
    /// The path in the pillar tree at which `root` appears.
    pub mountpoint: String,
    /// Keeps otherwise equal snapshots apart, because Salt identifies pillar remotes by folder.
    pub label: String,
}

impl Layout {
    /// A hash of `subject` together with this layout.
    pub(super) fn key(&self, subject: &str) -> String {
        digest::short_hash([subject, &self.root, &self.mountpoint, &self.label].join("\0"))
    }
}
