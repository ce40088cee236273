//! Talking to a server: who it is, who we are, and what it has.

mod wants;

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use git2::cert::Cert;
use git2::{
    AutotagOption, CertificateCheckStatus, Cred, CredentialType, Direction, FetchOptions,
    ProxyOptions, RemoteCallbacks, Repository,
};

use super::address::{Address, Scheme, Server};
use super::link::Link;
use super::refspec::Advertisement;
use super::remote::Access;
use super::socket::{self, Route};
use super::{Depth, Error, Result, objects, runtime};

/// Where `url` leads, once any `insteadOf` rule in git's config has been applied.
pub fn locate(url: &str) -> Result<Address> {
    let written = match Address::parse(url)? {
        Address::Network(server) => server,
        local @ Address::Local(_) => return Ok(local),
    };
    let repository = objects::empty()?;
    let remote = repository.remote_anonymous(&written.url)?;
    Ok(match Address::parse(remote.url()?)? {
        // libgit2 applies the rule again, to what was written.
        Address::Network(real) => Address::Network(Server {
            user: written.user.or(real.user),
            password: written.password.or(real.password),
            url: written.url,
            ..real
        }),
        local @ Address::Local(_) => local,
    })
}

/// One visit to a server.
pub struct Visit<'a> {
    server: &'a Server,
    /// The server for which the credentials and `ssl_verify` were configured, if any was.
    home: Option<&'a Server>,
    access: &'a Access,
    link: &'a Arc<Link>,
    notices: &'a RefCell<Vec<String>>,
    /// Why we broke off. libgit2 replaces a callback's message with a vaguer one.
    refusal: RefCell<Option<Error>>,
}

impl<'a> Visit<'a> {
    pub fn new(
        server: &'a Server,
        home: Option<&'a Server>,
        access: &'a Access,
        link: &'a Arc<Link>,
        notices: &'a RefCell<Vec<String>>,
    ) -> Self {
        Self {
            server,
            home,
            access,
            link,
            notices,
            refusal: RefCell::default(),
        }
    }

    /// Returns what the server has, after downloading into `repository` the refs that `choose`
    /// names.
    pub fn fetch(
        &self,
        repository: &Repository,
        depth: Option<Depth>,
        choose: impl FnOnce(&Advertisement) -> HashSet<String>,
    ) -> Result<Advertisement> {
        self.prepare()?;
        let result = self.link.watched(|| {
            let mut remote = repository.remote_anonymous(&self.server.url)?;
            let (callbacks, proxy) = (Some(self.callbacks()), Some(self.proxy()));
            let mut connection = remote.connect_auth(Direction::Fetch, callbacks, proxy)?;
            let offer = runtime::advertisement(connection.remote())?;
            let refspecs =
                wants::refspecs(connection.remote(), &repository.odb()?, &choose(&offer))?;
            if !refspecs.is_empty() {
                self.link.step()?;
                let mut options = FetchOptions::new();
                options.remote_callbacks(self.callbacks());
                options.proxy_options(self.proxy());
                options.download_tags(AutotagOption::None);
                options.depth(depth.map_or(0, |it| it.get().into()));
                connection
                    .remote()
                    .download(&refspecs, Some(&mut options))?;
            }
            Ok(offer)
        });
        result.map_err(|error| self.refusal.take().unwrap_or(error))
    }

    fn prepare(&self) -> Result<()> {
        let proxy = match (self.server.scheme, &self.access.proxy) {
            (Scheme::Http | Scheme::Https, Some(proxy)) => {
                Some(Server::parse(proxy).map_err(|_| Error::refused("its proxy is no URL"))?)
            }
            _ => None,
        };
        let via = match (self.server.scheme, proxy) {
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
        let link = Arc::clone(self.link);
        socket::use_route(Route { link, via });
        match self.server.scheme {
            // Plain HTTP often redirects to HTTPS.
            Scheme::Http | Scheme::Https => runtime::load_certificates(),
            Scheme::Ssh => self.access.known_hosts.write_hints(runtime::home())?,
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
        callbacks.certificate_check(|cert, host| self.or_refuse(self.identify(cert, host)));
        callbacks.credentials(move |url, user, kinds| {
            logins += u32::from(kinds != CredentialType::USERNAME);
            self.or_refuse(self.credentials(url, user, kinds, logins))
        });
        callbacks.transfer_progress(move |progress| {
            self.link.set_pack_bytes(progress.received_bytes());
            if std::mem::replace(&mut deltas, progress.indexed_deltas()) == deltas {
                self.link.check().is_ok()
            } else {
                self.link.step().is_ok()
            }
        });
        callbacks
    }

    fn or_refuse<T>(&self, result: Result<T>) -> std::result::Result<T, git2::Error> {
        result.map_err(|error| {
            self.refusal.replace(Some(error));
            git2::Error::from_str("refused")
        })
    }

    fn identify(&self, cert: &Cert, host: &str) -> Result<CertificateCheckStatus> {
        let Some(hostkey) = cert.as_hostkey() else {
            let is_home = (self.home).is_some_and(|home| home.host.eq_ignore_ascii_case(host));
            return Ok(if is_home && !self.access.ssl_verify {
                CertificateCheckStatus::CertificateOk
            } else {
                CertificateCheckStatus::CertificatePassthrough
            });
        };
        let key = (hostkey.hostkey()).ok_or_else(|| Error::refused("it showed no host key"))?;
        let host = host.to_ascii_lowercase();
        let notice = (self.access.known_hosts).check(&host, self.server.port, key)?;
        self.notices.borrow_mut().extend(notice);
        Ok(CertificateCheckStatus::CertificateOk)
    }

    fn credentials(
        &self,
        url: &str,
        ssh_user: Option<&str>,
        kinds: CredentialType,
        attempt: u32,
    ) -> Result<Cred> {
        // After a redirect, `url` is not the server that we set out for.
        let asking = match self.server.scheme {
            Scheme::Ssh => self.server.clone(),
            _ => Server::parse(url)?,
        };
        let Some(home) = self.home.filter(|home| home.vouches_for(&asking)) else {
            return Err(Error::Refused(format!(
                "{} port {} requires authentication, and credentials go only to the configured host",
                asking.host, asking.port
            )));
        };
        let access = self.access;
        let user = home.user.as_deref().or(access.user.as_deref());
        if kinds == CredentialType::USERNAME {
            let user = user.ok_or_else(|| Error::refused("its SSH URL names no user"))?;
            return Ok(Cred::username(user)?);
        }

        // What the URL holds is tried first, and then the options.
        let in_url = (home.user.as_deref()).map(|user| (user, home.password.as_deref()));
        let in_options = (access.user.as_deref()).map(|user| (user, access.password.as_deref()));
        if asking.scheme == Scheme::Ssh {
            let user = ssh_user.or(user).unwrap_or_default();
            return match (&access.private_key, &home.password) {
                _ if attempt > 1 => Err(Error::refused(
                    "SSH authentication failed: check the user, the key and its passphrase",
                )),
                (_, Some(password)) => Ok(Cred::userpass_plaintext(user, password)?),
                (Some(key), _) => {
                    let public = access.public_key.as_deref().filter(|it| Path::is_file(it));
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
            Some(_) if asking.scheme != Scheme::Https && !access.insecure_auth => Err(
                Error::refused("a password goes over plain http only if insecure_auth is set"),
            ),
            Some((user, password)) => Ok(Cred::userpass_plaintext(user, password.unwrap_or(""))?),
        }
    }
}
