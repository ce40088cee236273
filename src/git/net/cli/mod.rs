//! The `git` transport, which runs the `git` command and so reaches whatever the user's git does.
//!
//! `git ls-remote` lists the refs, and `git fetch` is asked for objects by their ids. So git never
//! sees a refspec or a ref's name, and what is selected and published is the same as with libgit2.
//!
//! [`invocation`] sets git up and runs it, with Salt's options for [`http`] and [`ssh`]. A fetch goes
//! into a [`scratch`] repository, from which only the packs are taken.

mod http;
mod invocation;
mod listing;
mod scratch;
mod ssh;

use std::collections::BTreeSet;

use git2::Oid;

use super::transport::{PackRequest, Transport};
use crate::git::cache::staging::StagingRepo;
use crate::git::spec::refspec::Advertisement;
use crate::git::{Error, Result};
use crate::sys::owner::as_process_user;
use invocation::{Invocation, REMOTE};
use scratch::ScratchRepo;

pub fn list_refs(transport: &Transport, url: &str) -> Result<Advertisement> {
    let mut git = Invocation::new(transport, url)?;
    // Otherwise git would look for a repository, and obey its config.
    git.command.env("GIT_DIR", "/dev/null");
    git.command.args(["ls-remote", "--symref", REMOTE]);
    listing::parse(&git.run()?)
}

/// Adds to `staging` the packs that hold `wants`, and what they lead to.
pub fn fetch_objects(
    transport: &Transport,
    url: &str,
    wants: &BTreeSet<Oid>,
    request: &PackRequest,
    staging: &StagingRepo,
) -> Result<()> {
    let scratch = ScratchRepo::create(staging, wants, request)?;
    let mut git = Invocation::new(transport, url)?;
    git.command.env("GIT_DIR", scratch.folder());
    let options = ["--quiet", "--no-tags", "--no-recurse-submodules"];
    let depth = request.depth.map(|depth| format!("--depth={depth}"));
    let command = git.command.args(["fetch"]).args(options);
    command.args(depth).args([REMOTE]);
    git.run().map_err(|error| match error {
        // git does not say where it was writing.
        Error::Command(text) if text.contains("No space left") || text.contains("quota") => {
            let folder = scratch.folder().display();
            std::io::Error::other(format!("failed to write a pack in `{folder}`: {text}")).into()
        }
        error => error,
    })?;
    as_process_user(|| scratch.pack_loose_objects(wants, request, transport.control))??;
    scratch.move_packs(staging)
}
