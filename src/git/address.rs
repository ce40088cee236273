//! Where a remote is: the URLs and paths that git accepts. No I/O.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use super::{Error, Result};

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
}

/// Not `Debug`: it may hold a password.
#[derive(Clone)]
pub struct Server {
    pub scheme: Scheme,
    pub host: String,
    pub port: u16,
    pub user: Option<String>,
    pub password: Option<String>,
    /// The address without its password. Its query may hold a secret.
    pub url: String,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        if text.starts_with('/') {
            return Ok(Self::Local(text.into()));
        }
        let Some((scheme, rest)) = text.split_once("://") else {
            return Server::scp_style(text).map(Self::Network);
        };
        let (scheme, port) = match scheme.to_ascii_lowercase().as_str() {
            "file" => return local(rest),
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
        let (login, place) = split_login(rest);
        let (host, port) = host_and_port(place.split('/').next().unwrap_or(place), port)?;
        let (user, password) = match login.and_then(|login| login.split_once(':')) {
            Some((user, password)) => (Some(user), Some(password)),
            None => (login, None),
        };
        let url = match (scheme, user) {
            (Scheme::Ssh, Some(user)) => format!("ssh://{user}@{place}"),
            (Scheme::Ssh, None) => format!("ssh://{place}"),
            (Scheme::Git, _) => format!("git://{place}"),
            (Scheme::Http, _) => format!("http://{place}"),
            (Scheme::Https, _) => format!("https://{place}"),
        };
        let decoded = |text| String::from_utf8_lossy(&percent_decode(text)).into_owned();
        Ok(Self::Network(Server {
            scheme,
            host,
            port,
            user: user.map(decoded),
            password: password.map(decoded),
            url,
        }))
    }
}

impl Server {
    pub fn parse(text: &str) -> Result<Self> {
        match Address::parse(&with_scheme(text))? {
            Address::Network(server) => Ok(server),
            Address::Local(_) => Err(Error::refused("a path is not a server")),
        }
    }

    /// `user@host:path`, or libgit2's `[user@host:port]:path`.
    fn scp_style(text: &str) -> Result<Self> {
        let place = match text.find("]:") {
            Some(end) => Some(&text[..=end]),
            None => text.split_once(':').map(|(place, _)| place),
        };
        let place = place.filter(|place| !place.contains('/'));
        let mut place = place.ok_or_else(|| Error::refused("it is no URL and no absolute path"))?;
        if place.starts_with('[') && place.matches(':').count() <= 1 {
            place = place.trim_matches(['[', ']']);
        }
        let (user, place) = split_login(place);
        let (host, port) = host_and_port(place, 22)?;
        Ok(Self {
            scheme: Scheme::Ssh,
            host,
            port,
            user: user.map(str::to_owned),
            password: None,
            url: text.to_owned(),
        })
    }

    /// Whether what was meant for this server may go to `other`: the same one, or its TLS port.
    pub fn vouches_for(&self, other: &Self) -> bool {
        let (ours, theirs) = ((self.scheme, self.port), (other.scheme, other.port));
        self.host == other.host
            && (ours == theirs || (ours, theirs) == ((Scheme::Http, 80), (Scheme::Https, 443)))
    }
}

/// Without a scheme, as proxies are often written, a server's address is http.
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

fn local(rest: &str) -> Result<Address> {
    let path = rest.strip_prefix("localhost").unwrap_or(rest);
    if !path.starts_with('/') {
        return Err(Error::refused("a file URL must start with file:///"));
    }
    Ok(Address::Local(
        OsString::from_vec(percent_decode(path)).into(),
    ))
}

/// Splits `login@host/path`. People also type passwords with a bare `/` or `@` in them.
pub fn split_login(text: &str) -> (Option<&str>, &str) {
    let authority = text.split('/').next().unwrap_or(text);
    let place = authority.rsplit('@').next().unwrap_or(authority);
    let at = match host_and_port(place, 0) {
        Ok(_) => authority.rfind('@'),
        Err(_) if authority.is_empty() => None,
        Err(_) => text.rfind('@'),
    };
    at.map_or((None, text), |at| (Some(&text[..at]), &text[at + 1..]))
}

fn host_and_port(place: &str, default: u16) -> Result<(String, u16)> {
    let (host, port) = match place.strip_prefix('[').and_then(|it| it.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => place.split_once(':').unwrap_or((place, "")),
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

pub fn percent_decode(text: &str) -> Vec<u8> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or(""));
    for piece in pieces {
        let code = piece.get(..2).filter(|code| !code.starts_with('+'));
        if let Some(byte) = code.and_then(|code| u8::from_str_radix(code, 16).ok()) {
            bytes.push(byte);
            bytes.extend(&piece.as_bytes()[2..]);
        } else {
            bytes.push(b'%');
            bytes.extend(piece.as_bytes());
        }
    }
    bytes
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
    fn what_is_no_address_is_refused() {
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
    fn secrets_stay_with_their_server() {
        let plain = server("http://host/a");
        assert!(plain.vouches_for(&server("https://host/b")));
        assert!(!plain.vouches_for(&server("http://host:81/a")));
        assert!(!plain.vouches_for(&server("http://other/a")));
        assert!(!server("https://host/a").vouches_for(&plain));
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
        fn no_password_survives(password in "S[a-z:%#?]{0,4}[/@]?S{1,4}") {
            let text = format!("https://me:{password}@host/a");
            prop_assert_eq!(server(&text).url, "https://host/a");
        }
    }
}
