//! Where a URL leads, as far as libgit2 can tell.

use crate::git::Result;
use crate::git::cache::objects;
use crate::git::spec::url::{Address, Server};

/// Parses `url`, and applies any `insteadOf` rule that libgit2 finds in git's config.
pub fn resolve_url(url: &str) -> Result<Address> {
    let written = match Address::parse(url)? {
        Address::Network(server) => server,
        local => return Ok(local),
    };
    let repository = objects::empty()?;
    let remote = repository.remote_anonymous(&written.url)?;
    Ok(match Address::parse(remote.url()?)? {
        Address::Network(rewritten) => Address::Network(Server {
            user: written.user.or(rewritten.user),
            password: written.password.or(rewritten.password),
            // libgit2 applies the rule again when it connects, so it needs the original URL.
            url: written.url,
            ..rewritten
        }),
        local => local,
    })
}
