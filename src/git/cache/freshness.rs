//! A cheap test of whether any remote of a role has published.
//!
//! Each publication touches the role's folder. So a request that reads many remotes can make one
//! `stat` call on that folder, in place of one on each remote's manifest.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use crate::git::fs::modified;

/// How long a token is trusted. An updater may be killed after it has published, but before it has
/// touched the role's folder.
const MAX_AGE: Duration = Duration::from_millis(100);

/// The modification time of a role's folder, and when that was read.
#[derive(Clone, Copy, Debug)]
pub struct FreshnessToken {
    modified: Option<SystemTime>,
    read_at: Instant,
}

impl FreshnessToken {
    pub(super) fn read(role_folder: &Path) -> Self {
        Self {
            read_at: Instant::now(),
            modified: modified(role_folder),
        }
    }

    /// Whether what was current when this token was read is still current as of `later`.
    pub fn is_valid_at(self, later: Self) -> bool {
        self.modified.is_some()
            && self.modified == later.modified
            && later.read_at < self.read_at + MAX_AGE
    }
}
