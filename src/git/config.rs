//! One remote's settings, which `_git/options.py` reads from Salt's config.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use super::spec::redact::redact_error;
use super::spec::url::with_scheme;

/// How many commits of each ref's history are kept, as in `git fetch --depth`.
pub type Depth = NonZeroU16;

/// What reaches a remote: `hotpath_git_transport`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportKind {
    /// libgit2.
    Builtin,
    /// The `git` command.
    Git,
}

/// What to fetch, and how. Not `Debug`, because it holds secrets.
pub struct Settings {
    pub url: String,
    pub transport: TransportKind,
    pub refspecs: Vec<String>,
    pub access: Access,
    pub depth: Option<Depth>,
    pub submodules: bool,
    /// `hotpath_git_timeout`: how long a transfer may go without progress.
    pub timeout: Duration,
    /// Whether other machines may share the cache.
    pub global_lock: bool,
    /// Whether this process is root's command in the cache of a daemon that runs as another user.
    /// Root has other keys and settings than the daemon, so its fetches stay out of the health file.
    pub is_guest: bool,
}

/// The credentials, the proxy, and which servers to trust. Not `Debug`, because it holds secrets.
#[derive(Default)]
#[allow(clippy::struct_excessive_bools)]
pub struct Access {
    pub user: Option<String>,
    pub password: Option<String>,
    pub insecure_auth: bool,
    pub private_key: Option<PathBuf>,
    pub public_key: Option<PathBuf>,
    pub passphrase: Option<String>,
    /// Whether stock would sign in without the options above, so that they may be out of date.
    pub is_login_optional: bool,
    pub ssl_verify: bool,
    /// Whether the `git` command checks certificates even if its `http.sslVerify` is false.
    pub overrides_git_ssl_verify: bool,
    pub proxy: Option<String>,
    pub known_hosts: KnownHosts,
}

/// Where SSH host keys are looked up. `net/known_hosts.rs` does the checking.
#[derive(Clone, Debug, Default)]
pub struct KnownHosts {
    /// The user's file, the system's, and then those of `hotpath_git_known_hosts`. They are only
    /// read, and their entries override remembered ones.
    pub files: Vec<PathBuf>,
    /// The file that keeps the keys that were trusted on first use.
    pub remembered: PathBuf,
    /// Whether to refuse a host that is in none of `files`.
    pub strict: bool,
}

impl KnownHosts {
    /// The files of `hotpath_git_known_hosts`, which ssh does not read by itself.
    pub(super) fn additional_files(&self) -> &[PathBuf] {
        self.files.get(2..).unwrap_or_default()
    }
}

impl Settings {
    /// Makes `message`, which may quote the server or the config, one line with no secrets.
    pub(super) fn sanitize(&self, message: &str) -> String {
        let Self { url, access, .. } = self;
        let proxy = access.proxy.as_deref().map(with_scheme);
        let urls = [url, proxy.as_deref().unwrap_or_default()];
        let secrets = [&access.password, &access.passphrase];
        let secrets = secrets.map(|secret| secret.as_deref().unwrap_or_default());
        let message = redact_error(message, &urls, &secrets);
        message.trim().replace(char::is_control, " ")
    }
}
