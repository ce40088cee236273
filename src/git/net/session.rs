//! One connection to a git server through libgit2: the proxy, the host's identity, and our login.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use git2::cert::Cert;
use git2::{
    AutotagOption, CertificateCheckStatus, Cred, CredentialType, Direction, FetchOptions,
    ProxyOptions, RemoteCallbacks, Repository,
};

use super::control::FetchControl;
use super::stream::{self, Route};
use super::{libgit2, libssh2, wants};
use crate::git::config::{Access, Depth};
use crate::git::spec::refspec::Advertisement;
use crate::git::spec::url::{Scheme, Server};
use crate::git::{Error, Result};

const NO_BASIC_LOGIN: &str = "it asks for an NTLM or Negotiate (Kerberos) login";
const NO_SSH_ALGORITHM: &str =
    "the SSH key exchange failed, as it does if the server offers only SHA-1 algorithms";

pub struct Session<'a> {
    server: &'a Server,
    /// The server of the remote's own URL, for which the credentials and `ssl_verify` were
    /// configured. It differs from `server` for a submodule elsewhere, and is `None` for a local
    /// remote.
    origin: Option<Server>,
    access: &'a Access,
    control: &'a Arc<FetchControl>,
    notices: &'a RefCell<Vec<String>>,
    /// The error of a callback that ended the session. libgit2 would replace it with a vaguer one.
    callback_error: RefCell<Option<Error>>,
}

impl<'a> Session<'a> {
    pub fn new(
        server: &'a Server,
        origin: Option<Server>,
        access: &'a Access,
        control: &'a Arc<FetchControl>,
        notices: &'a RefCell<Vec<String>>,
    ) -> Self {
        Self {
            server,
            origin,
            access,
            control,
            notices,
            callback_error: RefCell::default(),
        }
    }

    /// Connects, downloads into `repository` the refs that `choose` picks from the server's
    /// advertisement, and returns that advertisement.
    pub fn fetch(
        &self,
        repository: &Repository,
        depth: Option<Depth>,
        choose: impl FnOnce(&Advertisement) -> HashSet<String>,
    ) -> Result<Advertisement> {
        self.prepare()?;
        let result = self.control.transfer(|| {
            let mut remote = repository.remote_anonymous(&self.server.url)?;
            let (callbacks, proxy) = (Some(self.callbacks()), Some(self.proxy()));
            let mut connection = remote.connect_auth(Direction::Fetch, callbacks, proxy)?;
            let advertised = wants::advertisement(connection.remote())?;
            let refspecs = wants::refspecs(
                connection.remote(),
                &repository.odb()?,
                &choose(&advertised),
            )?;
            if !refspecs.is_empty() {
                self.control.step()?;
                let mut options = FetchOptions::new();
                options.remote_callbacks(self.callbacks());
                options.proxy_options(self.proxy());
                options.download_tags(AutotagOption::None);
                options.depth(depth.map_or(0, |depth| depth.get().into()));
                connection
                    .remote()
                    .download(&refspecs, Some(&mut options))?;
            }
            Ok(advertised)
        });
        result.map_err(|error| self.callback_error.take().unwrap_or_else(|| explain(error)))
    }

    /// Sets up this thread's sockets, and what libgit2 needs in order to verify the host.
    fn prepare(&self) -> Result<()> {
        let proxy = match (self.server.scheme, &self.access.proxy) {
            (Scheme::Http | Scheme::Https, Some(proxy)) => Some(
                Server::parse(proxy).map_err(|_| Error::refused("its proxy is not a valid URL"))?,
            ),
            _ => None,
        };
        let http_proxy = match (self.server.scheme, proxy) {
            (Scheme::Http, Some(proxy)) if proxy.scheme == Scheme::Http => {
                Some((proxy.host, proxy.port))
            }
            (Scheme::Https, Some(proxy))
                if matches!(proxy.scheme, Scheme::Http | Scheme::Https) =>
            {
                None
            }
            (_, Some(_)) => return Err(Error::refused("its proxy must be an http:// URL")),
            (_, None) => None,
        };
        let control = Arc::clone(self.control);
        stream::use_route(Route {
            control,
            http_proxy,
        });
        match self.server.scheme {
            // Plain HTTP often redirects to HTTPS.
            Scheme::Http | Scheme::Https => libgit2::load_certificates(),
            Scheme::Ssh => {
                // libgit2 fails if its home folder does not exist.
                fs_err::create_dir_all(libgit2::home())?;
                let (hosts, server) = (&self.access.known_hosts, self.server);
                libssh2::use_host_key_algorithms(&hosts.algorithms(&server.host, server.port)?);
            }
            Scheme::Git => {}
        }
        Ok(())
    }

    fn proxy(&self) -> ProxyOptions<'static> {
        let mut options = ProxyOptions::new();
        match &self.access.proxy {
            Some(url) => options.url(url),
            None if self.server.scheme == Scheme::Https => options.auto(),
            None => &mut options,
        };
        options
    }

    fn callbacks(&self) -> RemoteCallbacks<'_> {
        let mut callbacks = RemoteCallbacks::new();
        let (mut logins, mut deltas) = (0, 0);
        callbacks.certificate_check(|cert, host| self.keep_error(self.verify_host(cert, host)));
        callbacks.credentials(move |url, user, kinds| {
            logins += u32::from(kinds != CredentialType::USERNAME);
            self.keep_error(self.credentials(url, user, kinds, logins))
        });
        callbacks.transfer_progress(move |progress| {
            self.control.set_bytes(progress.received_bytes() as u64);
            if std::mem::replace(&mut deltas, progress.indexed_deltas()) == deltas {
                self.control.check().is_ok()
            } else {
                self.control.step().is_ok()
            }
        });
        callbacks
    }

    fn keep_error<T>(&self, result: Result<T>) -> std::result::Result<T, git2::Error> {
        result.map_err(|error| {
            self.callback_error.replace(Some(error));
            git2::Error::from_str("refused")
        })
    }

    fn verify_host(&self, cert: &Cert, host: &str) -> Result<CertificateCheckStatus> {
        let Some(hostkey) = cert.as_hostkey() else {
            let is_origin = self
                .origin
                .as_ref()
                .is_some_and(|origin| origin.host.eq_ignore_ascii_case(host));
            return Ok(if is_origin && !self.access.ssl_verify {
                CertificateCheckStatus::CertificateOk
            } else {
                CertificateCheckStatus::CertificatePassthrough
            });
        };
        let key = hostkey
            .hostkey()
            .ok_or_else(|| Error::refused("the server sent no host key"))?;
        let host = host.to_ascii_lowercase();
        let notice = self
            .access
            .known_hosts
            .check(&host, self.server.port, key)?;
        self.notices.borrow_mut().extend(notice);
        Ok(CertificateCheckStatus::CertificateOk)
    }

    /// Answers libgit2's request for a login. `attempt` counts those requests from 1.
    fn credentials(
        &self,
        url: &str,
        ssh_user: Option<&str>,
        kinds: CredentialType,
        attempt: u32,
    ) -> Result<Cred> {
        if kinds == CredentialType::DEFAULT {
            return Err(needs_git(NO_BASIC_LOGIN));
        }
        // After a redirect, `url` is not the server that we first connected to.
        let requester = match self.server.scheme {
            Scheme::Ssh => self.server.clone(),
            _ => Server::parse(url)?,
        };
        let Some(origin) = self
            .origin
            .as_ref()
            .filter(|origin| origin.is_same_origin(&requester))
        else {
            return Err(Error::Refused(format!(
                "{} port {} requires authentication, and credentials go only to the configured host",
                requester.host, requester.port
            )));
        };
        let access = self.access;
        let user = origin.user.as_deref().or(access.user.as_deref());
        if kinds == CredentialType::USERNAME {
            let user = user.ok_or_else(|| Error::refused("its SSH URL names no user"))?;
            return Ok(Cred::username(user)?);
        }

        // The login in the URL is tried first, and then the one in the options.
        let in_url = origin
            .user
            .as_deref()
            .map(|user| (user, origin.password.as_deref()));
        let in_options = access
            .user
            .as_deref()
            .map(|user| (user, access.password.as_deref()));
        if requester.scheme == Scheme::Ssh {
            let user = ssh_user.or(user).unwrap_or_default();
            return match (&access.private_key, &origin.password) {
                _ if attempt > 1 => Err(Error::refused(
                    "SSH authentication failed: check the user, the key and its passphrase",
                )),
                (_, Some(password)) => Ok(Cred::userpass_plaintext(user, password)?),
                (Some(key), _) => {
                    let public = access.public_key.as_deref().filter(|path| path.is_file());
                    Ok(Cred::ssh_key(
                        user,
                        public,
                        key,
                        access.passphrase.as_deref(),
                    )?)
                }
                (None, None) => Err(Error::refused(
                    "it requires SSH authentication, and no privkey is configured",
                )),
            };
        }
        let mut logins = in_url.into_iter().chain(in_options);
        match logins.nth(attempt as usize - 1) {
            None if attempt == 1 => Err(Error::refused(
                "it requires authentication, and no user and password are configured",
            )),
            None => Err(Error::refused(
                "authentication failed: check the user and the password",
            )),
            Some(_) if requester.scheme != Scheme::Https && !access.insecure_auth => Err(
                Error::refused("a password goes over plain http only if insecure_auth is set"),
            ),
            Some((user, password)) => Ok(Cred::userpass_plaintext(user, password.unwrap_or(""))?),
        }
    }
}

/// Names the cause and the fix, if `error` comes from a feature that our libgit2 was built without.
fn explain(error: Error) -> Error {
    let text = error.to_string();
    if text.ends_with("Unable to exchange encryption keys") {
        let error = needs_git(NO_SSH_ALGORITHM);
        Error::Refused(format!(
            "{error}. OpenSSH may also need the algorithm allowed for this host in ~/.ssh/config, \
             as with `HostKeyAlgorithms +ssh-rsa` or `KexAlgorithms +diffie-hellman-group14-sha1`"
        ))
    } else if text.ends_with("authentication is not supported") {
        needs_git(NO_BASIC_LOGIN)
    } else {
        error
    }
}

fn needs_git(cause: &str) -> Error {
    Error::Refused(format!(
        "{cause}, which the builtin transport does not support. Use the git transport for this \
         remote, with `hotpath_git_remotes: {{<its URL or name>: {{transport: git}}}}`"
    ))
}
