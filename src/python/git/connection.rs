//! Turns a remote's options from Python into its [`Settings`].

use std::path::PathBuf;
use std::time::Duration;

use pyo3::prelude::*;

use super::signers::SignersFields;
use crate::git::{self, Access, KnownHosts, Settings, TransportKind};

/// The attributes of Python's `Connection`.
#[derive(FromPyObject)]
#[allow(clippy::struct_excessive_bools)]
pub struct Connection {
    url: String,
    transport: String,
    refspecs: Vec<String>,
    user: Option<String>,
    password: Option<String>,
    insecure_auth: bool,
    privkey: Option<PathBuf>,
    pubkey: Option<PathBuf>,
    passphrase: Option<String>,
    is_login_optional: bool,
    ssl_verify: bool,
    overrides_git_ssl_verify: bool,
    proxy: Option<String>,
    known_hosts: Vec<PathBuf>,
    remembered_hosts: PathBuf,
    strict_host_keys: bool,
    depth: u16,
    submodules: bool,
    timeout: u64,
    global_lock: bool,
    is_guest: bool,
    pub signers: Option<SignersFields>,
}

impl From<Connection> for Settings {
    fn from(connection: Connection) -> Self {
        let access = Access {
            user: connection.user,
            password: connection.password,
            insecure_auth: connection.insecure_auth,
            private_key: connection.privkey,
            public_key: connection.pubkey,
            passphrase: connection.passphrase,
            is_login_optional: connection.is_login_optional,
            ssl_verify: connection.ssl_verify,
            overrides_git_ssl_verify: connection.overrides_git_ssl_verify,
            proxy: connection.proxy,
            known_hosts: KnownHosts {
                files: connection.known_hosts,
                remembered: connection.remembered_hosts,
                strict: connection.strict_host_keys,
            },
        };
        Self {
            url: connection.url,
            transport: match &*connection.transport {
                "git" => TransportKind::Git,
                _ => TransportKind::Builtin,
            },
            refspecs: connection.refspecs,
            access,
            depth: git::Depth::new(connection.depth),
            submodules: connection.submodules,
            timeout: Duration::from_secs(connection.timeout),
            global_lock: connection.global_lock,
            is_guest: connection.is_guest,
        }
    }
}
