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
mod messages;
mod scratch;
mod ssh;

use std::collections::BTreeSet;
use std::path::Path;

use git2::Oid;

use super::request::PackRequest;
use crate::git::cache::staging::StagingRepo;
use crate::git::config::Depth;
use crate::git::spec::refspec::Advertisement;
use crate::git::{Error, Result};
use crate::sys::owner::as_process_user;
pub use invocation::Caller;
use invocation::{Invocation, REMOTE};
use scratch::ScratchRepo;

/// The ways in which git reports a full disk.
const FULL_DISK: [&str; 3] = ["No space left", "Out of diskspace", "Disk quota exceeded"];

/// Makes a fetch leave one pack that libgit2 can read, and do no upkeep.
const SCRATCH_CONFIG: [(&str, &str); 6] = [
    ("fetch.prune", "false"),
    ("fetch.unpackLimit", "1"),
    ("fetch.writeCommitGraph", "false"),
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("pack.indexVersion", "2"),
];

/// Which refs a server is asked to list.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    BranchesAndTags,
}

pub fn list_refs(caller: Caller, url: &str, scope: Scope) -> Result<Advertisement> {
    let options: &[&str] = match scope {
        Scope::All => &["--symref"],
        Scope::BranchesAndTags => &["--heads", "--tags"],
    };
    listing::parse(&run(caller, url, |git| {
        // Otherwise git would look for a repository, and obey its config.
        git.command.env("GIT_DIR", "/dev/null");
        git.command.args(["ls-remote"]).args(options).args([REMOTE]);
    })?)
}

/// Adds to `staging` the packs that hold `wants`, and what they lead to.
pub fn fetch_objects(
    caller: Caller,
    url: &str,
    wants: &BTreeSet<Oid>,
    request: &PackRequest,
    staging: &StagingRepo,
) -> Result<()> {
    let scratch = ScratchRepo::create(staging, wants, request)?;
    let fetched = run(caller, url, |git| {
        for (key, value) in SCRATCH_CONFIG {
            git.set_config(key, value);
        }
        git.command.env("GIT_DIR", scratch.folder());
        add_fetch(git, &["--no-tags"], request.depth);
    });
    fetched.map_err(|error| match error {
        // git does not always say where it was writing.
        Error::Command(text) if FULL_DISK.iter().any(|words| text.contains(words)) => {
            let folder = scratch.folder().display();
            let text = format!("failed to write a pack in `{folder}` (is the disk full?): {text}");
            std::io::Error::other(text).into()
        }
        error => error,
    })?;
    as_process_user(|| scratch.pack_loose_objects(wants, request, caller.control))??;
    scratch.move_packs(staging)
}

/// Makes the refs of stock Salt's `clone` those of the remote. Its upkeep stays git's, as in stock.
pub fn fetch_into_clone(caller: Caller, clone: &Path, depth: Option<Depth>) -> Result<()> {
    let settings = caller.settings;
    run(caller, &settings.url, |git| {
        // With `GIT_DIR`, root's git would obey the config of a clone that another user owns.
        git.command.args(["-C"]).args([clone]);
        let parent = clone.parent().unwrap_or(clone);
        git.command.env("GIT_CEILING_DIRECTORIES", parent);
        add_fetch(git, &["--force", "--prune"], depth);
        git.command.args(&settings.refspecs);
    })
    .map(drop)
}

fn add_fetch(git: &mut Invocation, options: &[&str], depth: Option<Depth>) {
    let fetch = ["fetch", "--quiet", "--no-recurse-submodules"];
    let depth = depth.map(|depth| format!("--depth={depth}"));
    let command = git.command.args(fetch).args(options);
    command.args(depth).args(["--", REMOTE]);
}

/// Runs the git that `describe` completes. If it fails with a login that stock ignores, it runs
/// again without.
fn run(caller: Caller, url: &str, describe: impl Fn(&mut Invocation)) -> Result<Vec<u8>> {
    let attempt = |has_salts_login| {
        let mut git = Invocation::new(caller, url, has_salts_login)?;
        http::configure(&mut git)?;
        ssh::configure(&mut git)?;
        describe(&mut git);
        git.run()
    };
    match attempt(true) {
        // Servers refuse a login in many ways, even as "not found", so any failure counts.
        Err(error @ Error::Command(_)) if caller.settings.access.is_login_optional => {
            let output = attempt(false).map_err(|second| match second {
                Error::Command(_) => error,
                aborted => aborted,
            })?;
            let notice = messages::NEEDLESS_LOGIN.to_owned();
            let mut notices = caller.notices.borrow_mut();
            if !notices.contains(&notice) {
                notices.push(notice);
            }
            Ok(output)
        }
        result => result,
    }
}
