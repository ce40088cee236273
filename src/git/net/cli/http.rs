//! Gives `git` Salt's options for HTTP: the login, `ssl_verify` and `proxy`.

use super::invocation::{Invocation, REMOTE};
use crate::git::net::resolve::resolve_url;
use crate::git::spec::url::{Address, Scheme, Server, split_login, with_scheme};
use crate::git::{Error, Result};

pub fn configure(git: &mut Invocation) -> Result<()> {
    let settings = git.caller.settings;
    let access = &settings.access;
    if access.overrides_git_ssl_verify {
        // As with GitPython, a setting for the URL in git's config still wins.
        git.set_config("http.sslVerify", "true");
    }
    if !access.ssl_verify && git.is_origin {
        git.command.env("GIT_SSL_NO_VERIFY", "1");
    }
    if let Some(proxy) = access.proxy.as_deref().map(with_scheme) {
        git.set_config(&format!("remote.{REMOTE}.proxy"), &proxy);
        if let Some((scheme, rest)) = proxy.split_once("://")
            && let (Some(login), location) = split_login(rest)
            && login.contains(':')
        {
            // The text becomes part of a key in git's config, where an `=` would start the value.
            let root = format!(
                "{scheme}://{}",
                location.split('/').next().unwrap_or(location)
            );
            if root.contains('=') {
                return Err(Error::refused("its proxy is not a valid URL"));
            }
            forget_helpers(git, &root);
        }
    }

    // A submodule's URL may have a login of its own.
    let has_user = |server: &Server| server.user.is_some();
    if let Some(server) = git
        .server
        .clone()
        .filter(|server| has_user(server) && !git.is_origin)
    {
        return offer_login(git, &server, None);
    }
    let in_options = access.user.as_deref().zip(access.password.as_deref());
    let in_options = in_options.filter(|_| git.has_salts_login);
    let in_url = git.server.clone().filter(has_user);
    let origin = match in_url.or(git.origin.clone().filter(has_user)) {
        Some(origin) if origin.is_http() => origin,
        // The options' login is for the server that an `insteadOf` rule leads to, if there is one.
        _ if in_options.is_some() => match resolve_url(&settings.url) {
            Ok(Address::Network(origin)) => origin,
            _ => return Ok(()),
        },
        _ => return Ok(()),
    };
    let is_allowed = origin.scheme == Scheme::Https || access.insecure_auth;
    offer_login(git, &origin, in_options.filter(|_| is_allowed))
}

/// Adds a credential helper for `server` alone, so that a redirect's target gets nothing. It has the
/// login of the URL, or else the one `in_options`.
fn offer_login(
    git: &mut Invocation,
    server: &Server,
    in_options: Option<(&str, &str)>,
) -> Result<()> {
    /// The shell's `printf` is built in, and so has no command line.
    const HELPER: &str = r#"!f() { test "$1" != get || printf %s "$HOTPATH_GIT_LOGIN"; }; f"#;

    let in_url = server.user.as_deref().zip(server.password.as_deref());
    let complete = in_url.or(in_options);
    let user_only = server.user.as_deref().map(|user| (user, ""));
    let Some((user, password)) = complete.or(user_only).filter(|_| server.is_http()) else {
        return Ok(());
    };
    if user.contains(['\n', '\r']) || password.contains(['\n', '\r']) {
        return Err(Error::refused("its user or its password has a line break"));
    }
    let answer = format!("username={user}\npassword={password}\n");
    git.command.env("HOTPATH_GIT_LOGIN", answer);

    let root = server.root.clone();
    let is_upgradable = (server.scheme, server.port) == (Scheme::Http, 80);
    let upgraded = is_upgradable.then(|| root.replacen("http", "https", 1));
    for root in upgraded.into_iter().chain([root]) {
        if complete.is_some() {
            forget_helpers(git, &root);
        }
        // With only a user, the site's helpers are asked first. If none answers, it may be a token.
        git.set_config(&format!("credential.{root}.username"), user);
        git.set_config(&format!("credential.{root}.helper"), HELPER);
    }
    Ok(())
}

/// Keeps the site's credential helpers from answering for `root`, and from storing our password.
fn forget_helpers(git: &mut Invocation, root: &str) {
    git.set_config(&format!("credential.{root}.helper"), "");
}
