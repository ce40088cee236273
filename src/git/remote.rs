//! One configured remote.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use super::address::with_scheme;
use super::health::{Change, Failure, Health};
use super::known_hosts::KnownHosts;
use super::redact::redact_error;
use super::refspec::Refspecs;
use super::store::Store;
use super::view::View;
use super::{Depth, Error, digest, runtime};
use crate::lock::Lock;
use crate::sys::fork::lock;

/// The version of the layout is in the path, so releases never read each other's caches.
const LAYOUT: &str = "git-v1";

/// How to reach a server. Not `Debug`: it holds secrets.
#[derive(Default)]
pub struct Access {
    pub user: Option<String>,
    pub password: Option<String>,
    pub insecure_auth: bool,
    pub private_key: Option<PathBuf>,
    pub public_key: Option<PathBuf>,
    pub passphrase: Option<String>,
    pub ssl_verify: bool,
    pub proxy: Option<String>,
    pub known_hosts: KnownHosts,
}

pub struct Settings {
    pub url: String,
    pub refspecs: Vec<String>,
    pub access: Access,
    pub depth: Option<Depth>,
    pub submodules: bool,
    /// For how long it may send next to nothing.
    pub timeout: Duration,
    /// Whether other machines may share the cache.
    pub global_lock: bool,
    /// Whether this is root's command in the cache of a daemon that has another user. It has other
    /// keys and settings than the daemon, so how its fetches go is not recorded.
    pub is_guest: bool,
}

pub struct Remote {
    pub(super) settings: Settings,
    pub(super) refspecs: Refspecs,
    pub(super) store: Store,
    view: Mutex<View>,
}

impl Remote {
    /// Touches no file. Remotes with one `role` and `identity` share their folder under `cache`.
    pub fn new(cache: &Path, role: &str, identity: &str, settings: Settings) -> Self {
        let home = if settings.is_guest {
            "guest-home"
        } else {
            "home"
        };
        runtime::init(&cache.join(LAYOUT).join(home));
        let folder = Self::role_folder(cache, role).join(digest::key(identity));
        Self {
            refspecs: Refspecs::parse(&settings.refspecs),
            view: Mutex::new(View::new(Store::new(folder.clone()), settings.submodules)),
            store: Store::new(folder),
            settings,
        }
    }

    /// The folder that holds the folders of all the remotes of `role`.
    pub fn role_folder(cache: &Path, role: &str) -> PathBuf {
        cache.join(LAYOUT).join(role)
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    /// The lock that an update holds. This creates its folder.
    pub fn update_lock(&self) -> io::Result<Lock> {
        self.store.create()?;
        Ok(Lock::new(self.store.lock_path()).global(self.settings.global_lock))
    }

    /// How much history to keep, if not all. Submodules name their commits by id, and so need all.
    pub(super) fn depth(&self) -> Option<Depth> {
        (self.settings.depth)
            .filter(|_| !self.settings.submodules && self.store.history_wanted().is_none())
    }

    pub fn health(&self) -> Health {
        Health::read(&self.store.health_path())
    }

    /// Notes how an update has ended, if that says something about the remote and can be written.
    pub(super) fn record(&self, took: Duration, error: Option<&Error>) -> Option<Change> {
        if self.settings.is_guest {
            return None;
        }
        // One that never had the lock took no time, and broke off no fetch.
        if matches!(error, Some(Error::Impatient)) && !took.is_zero() {
            self.store.record_giving_up();
        }
        if matches!(error, Some(Error::Impatient | Error::Cancelled)) {
            return None;
        }
        let failure = error.map(|error| Failure {
            message: self.scrub(&error.to_string()),
            stalled: matches!(error, Error::Stalled(_)),
            at: SystemTime::now(),
        });
        Health::record(&self.store.health_path(), took, failure).ok()?
    }

    pub fn cache_size(&self) -> u64 {
        self.store.size()
    }

    pub fn last_filled(&self) -> Option<SystemTime> {
        self.store.last_filled()
    }

    /// This process's way to read what is published. Updates never lock it.
    pub fn view(&self) -> MutexGuard<'_, View> {
        lock(&self.view)
    }

    /// Lends the view to `work` without holding its mutex, which a child forked meanwhile would
    /// inherit locked. Other threads read through a new view until `work` ends.
    pub fn lend_view<T>(&self, work: impl FnOnce(&mut View) -> T) -> T {
        let spare = View::new(Store::new(self.folder().into()), self.settings.submodules);
        let mut view = std::mem::replace(&mut *self.view(), spare);
        let result = work(&mut view);
        *self.view() = view;
        result
    }

    /// Makes a message, which may quote the server or the config, fit for one line of a log.
    pub(super) fn scrub(&self, message: &str) -> String {
        let Settings { url, access, .. } = &self.settings;
        let proxy = access.proxy.as_deref().map(with_scheme);
        let urls = [url, proxy.as_deref().unwrap_or_default()];
        let secrets = [&access.password, &access.passphrase].map(|it| it.as_deref().unwrap_or(""));
        let message = redact_error(message, &urls, &secrets);
        message.trim().replace(char::is_control, " ")
    }
}
