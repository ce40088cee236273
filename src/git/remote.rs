//! The entry points: a configured [`Remote`], and the [`CacheStatus`] that monitoring shows.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use git2::Oid;

use super::cache::health::FetchHealth;
use super::cache::manifest::RefKinds;
use super::cache::store::Cache;
use super::cache::verification::RefusedRef;
use super::config::Settings;
use super::fetch::announce::Announcer;
use super::fetch::policy::FetchReason;
use super::fetch::update::FetchJob;
use super::net;
use super::read::shared::{Detach, SharedReader};
use super::signing::Signers;

/// One configured remote: its settings, its cache, and this process's reader of that cache.
pub struct Remote {
    pub settings: Arc<Settings>,
    pub cache: Cache,
    pub reader: Arc<SharedReader>,
}

impl Remote {
    /// Touches no file. Remotes with the same `role` and `identity` share a cache under `root`.
    pub fn new(
        root: &Path,
        role: &str,
        identity: &str,
        settings: Settings,
        signers: Option<Signers>,
    ) -> Self {
        net::init(&Cache::libgit2_home(root, settings.is_guest));
        let cache = Cache::new(root, role, identity).with_signers(signers);
        Self {
            reader: Arc::new(SharedReader::new(cache.clone(), settings.submodules)),
            settings: Arc::new(settings),
            cache,
        }
    }

    /// An update of this remote, for a [`FetchPool`](super::FetchPool) to run.
    pub fn fetch_job(&self, reason: FetchReason, announcer: Announcer) -> FetchJob {
        FetchJob {
            settings: Arc::clone(&self.settings),
            cache: self.cache.clone(),
            reason,
            announcer,
        }
    }
}

/// What the status shows of a remote. All of it comes from the cache, so no settings are needed.
pub struct CacheStatus {
    pub folder: PathBuf,
    pub health: FetchHealth,
    /// The commit of the first of the given refs that the cache has. `None` if it is unreadable.
    pub commit: Option<Oid>,
    /// The total size of the cache's files.
    pub bytes: u64,
    /// `None` unless the remote's signers have verified the cache.
    pub refused: Option<Vec<RefusedRef>>,
}

impl CacheStatus {
    /// Reads the cache that [`Remote::new`] would use. It takes no lock, and creates no cache.
    pub fn read(
        runtime: &impl Detach,
        root: &Path,
        role: &str,
        identity: &str,
        refs: &[String],
        kinds: &RefKinds,
        signers: Option<Signers>,
    ) -> Self {
        net::init(&Cache::libgit2_home(root, false));
        let cache = Cache::new(root, role, identity).with_signers(signers);
        SharedReader::new(cache.clone(), false).lend(runtime, |reader| {
            let resolve = |name: &String| reader.commit(name, kinds, true).transpose();
            Self {
                folder: cache.folder().to_owned(),
                health: cache.health(),
                commit: refs.iter().find_map(resolve).and_then(Result::ok),
                bytes: cache.size(),
                refused: cache.refused_refs(),
            }
        })
    }
}
