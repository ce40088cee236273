//! Spares scheduled updates the listing of many refs that they do not use, such as `refs/pull/*`.
//!
//! `git ls-remote` can ask a server for only its branches and tags, but then it omits `HEAD`. So
//! the cache remembers the default branch from the last full listing.

use std::time::Duration;

use fs_err as fs;

use super::context::Context;
use crate::git::Result;
use crate::git::fs::modified;
use crate::git::net::Scope;
use crate::git::spec::refspec::{Advertisement, HEAD, Refspecs, is_branch_or_tag};

const FILE: &str = "default-branch";
const HEADER: &str = "hotpath-git-default-branch 1\n";

/// With fewer unused refs than this, which take about 60 kB to list, every listing is a full one.
const MIN_UNUSED_REFS: usize = 1000;
/// How long a change of the default branch may go unnoticed.
const MAX_AGE: Duration = Duration::from_secs(3600);

/// Lists the refs at `url` with the `git` command: all of them, unless the update `is_scheduled`.
pub fn list_refs(
    context: &Context,
    url: &str,
    refspecs: &Refspecs,
    is_scheduled: bool,
) -> Result<Advertisement> {
    let (transport, file) = (context.transport(), context.cache.folder().join(FILE));
    let remembered = || {
        let is_recent = modified(&file)?.elapsed().ok()? < MAX_AGE;
        let text = fs::read_to_string(&file).ok().filter(|_| is_recent)?;
        Some(text.strip_prefix(HEADER)?.strip_suffix('\n')?.to_owned())
    };
    if is_scheduled
        && refspecs.match_only_branches_and_tags()
        && let Some(branch) = remembered()
    {
        let mut advertised = transport.list_with_git(url, Scope::BranchesAndTags)?;
        if let Some(&tip) = advertised.refs.get(&branch) {
            advertised.refs.insert(HEAD.to_owned(), tip);
            advertised.default_branch = Some(branch);
            return Ok(advertised);
        }
    }

    let advertised = transport.list_with_git(url, Scope::All)?;
    let unused = advertised.refs.keys();
    let unused = unused.filter(|name| !is_branch_or_tag(name)).count();
    // Without the file the next listing is a full one, so an error costs nothing else.
    let _ = match &advertised.default_branch {
        Some(branch) if unused >= MIN_UNUSED_REFS => fs::write(file, format!("{HEADER}{branch}\n")),
        _ => fs::remove_file(file),
    };
    Ok(advertised)
}
