//! Parses the remote URLs that git accepts: with a scheme, scp-style, or a path.
//!
//! See "GIT URLS" in git-fetch(1). The `url` crate has no scp-style form, and rejects or misreads
//! the unescaped passwords that people put in Salt's config.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use crate::git::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Git,
    Http,
    Https,
    Ssh,
}

pub enum Address {
    Local(PathBuf),
    Network(Server),
    /// A URL as it is written, for the `git` command to interpret. Parsing never yields this.
    Verbatim(String),
}

/// A remote on the network. Not `Debug`, because it may hold a password.
#[derive(Clone)]
pub struct Server {
    pub scheme: Scheme,
    pub host: String,
    pub port: u16,
    pub user: Option<String>,
    pub password: Option<String>,
    /// The URL to connect to, without its password. Its query may still hold a secret.
    pub url: String,
    /// The scheme, host and port as they are written, which is how an old git compares them.
    pub root: String,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        if text.starts_with('/') {
            return Ok(Self::Local(text.into()));
        }
        let Some((scheme, rest)) = text.split_once("://") else {
            return Server::scp_style(text).map(Self::Network);
        };
        let name = scheme.to_ascii_lowercase();
        let (scheme, port) = match name.as_str() {
            "file" => return parse_file_url(rest),
            "git" => (Scheme::Git, 9418),
            "http" => (Scheme::Http, 80),
            "https" => (Scheme::Https, 443),
            "ssh" | "git+ssh" | "ssh+git" => (Scheme::Ssh, 22),
            _ => {
                return Err(Error::refused(
                    "its URL is not file, git, http, https or ssh",
                ));
            }
        };
        let (login, location) = split_login(rest);
        let authority = location.split('/').next().unwrap_or(location);
        let (host, port) = host_and_port(authority, port)?;
        let (user, password) = match login.and_then(|login| login.split_once(':')) {
            Some((user, password)) => (Some(user), Some(password)),
            None => (login, None),
        };
        let url = match (scheme, user) {
            (Scheme::Ssh, Some(user)) => format!("ssh://{user}@{location}"),
            (Scheme::Ssh, None) => format!("ssh://{location}"),
            (Scheme::Git, _) => format!("git://{location}"),
            (Scheme::Http, _) => format!("http://{location}"),
            (Scheme::Https, _) => format!("https://{location}"),
        };
        Ok(Self::Network(Server {
            scheme,
            host,
            port,
            user: user.map(percent_decode),
            password: password.map(percent_decode),
            url,
            root: format!("{name}://{authority}"),
        }))
    }
}

impl Server {
    pub fn parse(text: &str) -> Result<Self> {
        match Address::parse(&with_scheme(text))? {
            Address::Network(server) => Ok(server),
            _ => Err(Error::refused("a path is not a server")),
        }
    }

    pub fn is_http(&self) -> bool {
        matches!(self.scheme, Scheme::Http | Scheme::Https)
    }

    /// Parses `user@host:path`, or libgit2's `[user@host:port]:path`.
    fn scp_style(text: &str) -> Result<Self> {
        let authority = match text.find("]:") {
            Some(end) => Some(&text[..=end]),
            None => text.split_once(':').map(|(authority, _)| authority),
        };
        let authority = authority.filter(|authority| !authority.contains('/'));
        let mut authority =
            authority.ok_or_else(|| Error::refused("it is neither a URL nor an absolute path"))?;
        if authority.starts_with('[') && authority.matches(':').count() <= 1 {
            authority = authority.trim_matches(['[', ']']);
        }
        let (user, authority) = split_login(authority);
        let (host, port) = host_and_port(authority, 22)?;
        Ok(Self {
            scheme: Scheme::Ssh,
            host,
            port,
            user: user.map(str::to_owned),
            password: None,
            url: text.to_owned(),
            root: format!("ssh://{authority}"),
        })
    }

    /// Whether this server's credentials may be sent to `other`: it has the same scheme, host and
    /// port, or is the upgrade from HTTP to HTTPS on the default ports.
    pub fn is_same_origin(&self, other: &Self) -> bool {
        let (ours, theirs) = ((self.scheme, self.port), (other.scheme, other.port));
        self.host == other.host
            && (ours == theirs || (ours, theirs) == ((Scheme::Http, 80), (Scheme::Https, 443)))
    }
}

/// Adds `http://` to an address that has no scheme, as proxies are often written.
pub fn with_scheme(text: &str) -> String {
    let scheme = if text.contains("://") { "" } else { "http://" };
    format!("{scheme}{text}")
}

/// Resolves a submodule's URL, which may start with `./` or `../`, against its parent's.
pub fn relative_to(parent: &str, mut url: &str) -> String {
    if !(url.starts_with("./") || url.starts_with("../")) {
        return url.to_owned();
    }
    let (mut base, mut separator) = (parent.trim_end_matches('/'), "/");
    loop {
        if let Some(rest) = url.strip_prefix("./") {
            url = rest;
        } else if let Some(rest) = url.strip_prefix("../") {
            if let Some(cut) = base.rfind('/').or_else(|| base.rfind(':')) {
                (base, separator) = (&base[..cut], &base[cut..=cut]);
            }
            url = rest;
        } else {
            return format!("{base}{separator}{url}");
        }
    }
}

fn parse_file_url(rest: &str) -> Result<Address> {
    let path = rest.strip_prefix("localhost").unwrap_or(rest);
    if !path.starts_with('/') {
        return Err(Error::refused("a file URL must start with file:///"));
    }
    let bytes = percent_decode_str(path).collect();
    Ok(Address::Local(OsString::from_vec(bytes).into()))
}

/// Splits `login@host/path` after the login. It allows for passwords with an unescaped `/` or `@`.
pub fn split_login(text: &str) -> (Option<&str>, &str) {
    let authority = text.split('/').next().unwrap_or(text);
    let host = authority.rsplit('@').next().unwrap_or(authority);
    let at = match host_and_port(host, 0) {
        Ok(_) => authority.rfind('@'),
        Err(_) if authority.is_empty() => None,
        Err(_) => text.rfind('@'),
    };
    at.map_or((None, text), |at| (Some(&text[..at]), &text[at + 1..]))
}

fn host_and_port(authority: &str, default: u16) -> Result<(String, u16)> {
    let (host, port) = match authority
        .strip_prefix('[')
        .and_then(|inner| inner.split_once(']'))
    {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => authority.split_once(':').unwrap_or((authority, "")),
    };
    let port = match port {
        "" => Ok(default),
        port => port.parse(),
    };
    let is_name = |c: char| c.is_alphanumeric() || "-._:%".contains(c);
    match port {
        Ok(port) if !host.is_empty() && host.chars().all(is_name) => {
            Ok((host.to_ascii_lowercase(), port))
        }
        _ => Err(Error::refused("its URL has no valid host and port")),
    }
}

/// Decodes `%XX` escapes. Bytes that are not UTF-8 become the replacement character.
pub fn percent_decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn server(text: &str) -> Server {
        match Address::parse(text) {
            Ok(Address::Network(server)) => server,
            _ => panic!("{text} names no server"),
        }
    }

    #[test]
    fn each_spelling_names_its_host_and_port() {
        for (text, scheme, host, port) in [
            ("git@Host.example:a/b.git", Scheme::Ssh, "host.example", 22),
            ("[git@host:2222]:/a", Scheme::Ssh, "host", 2222),
            ("git@[::1]:a", Scheme::Ssh, "::1", 22),
            ("git+ssh://me@host:2/a", Scheme::Ssh, "host", 2),
            ("HTTPS://[::1]:8443/@scope/a", Scheme::Https, "::1", 8443),
            ("git://host/a", Scheme::Git, "host", 9418),
        ] {
            let found = server(text);
            assert_eq!(
                (found.scheme, &*found.host, found.port),
                (scheme, host, port)
            );
        }
    }

    #[test]
    fn an_invalid_address_is_refused() {
        for text in ["repo.git", "a/b:c", "ftp://h/a", "file://h/a", "http:///a"] {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_password_is_decoded_and_taken_out_of_the_url() {
        let found = server("https://me:p%40ss%@host/a");
        assert_eq!(found.password.as_deref(), Some("p@ss%"));
        assert_eq!(found.url, "https://host/a");
    }

    #[test]
    fn credentials_go_only_to_the_same_origin() {
        let plain = server("http://host/a");
        assert!(plain.is_same_origin(&server("https://host/b")));
        assert!(!plain.is_same_origin(&server("http://host:81/a")));
        assert!(!plain.is_same_origin(&server("http://other/a")));
        assert!(!server("https://host/a").is_same_origin(&plain));
    }

    #[test]
    fn a_relative_url_replaces_the_end_of_its_parent() {
        assert_eq!(relative_to("https://h/a/b/", "../c"), "https://h/a/c");
        assert_eq!(relative_to("git@h:a", "../c"), "git@h:c");
        assert_eq!(relative_to("/a/b", "./c"), "/a/b/c");
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn no_text_causes_a_panic(text in r"(https?://|ssh://|file://|\.\./)?[a-z0-9é:@/%\[\].]{0,16}") {
            let _ = (Address::parse(&text), relative_to(&text, "../../a"));
        }

        #[test]
        fn no_password_stays_in_the_url(password in "S[a-z:%#?]{0,4}[/@]?S{1,4}") {
            let text = format!("https://me:{password}@host/a");
            prop_assert_eq!(server(&text).url, "https://host/a");
        }
    }
}
