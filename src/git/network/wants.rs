//! Makes libgit2 ask for exactly the refs that we name, in time that is linear in the remote's refs.

use std::collections::{BTreeSet, HashSet};
use std::ffi::CStr;
use std::ptr;

use git2::{Binding, Odb, Oid, Remote};

use crate::git::{Result, objects};

/// libgit2 tries every refspec on every ref, so only this many refs get a refspec each.
const MAX_NAMED: usize = 32;

/// Returns the refspecs with which the connected `remote` downloads the refs `names`, and no
/// others, into `odb`. If there are none, nothing may be downloaded.
pub fn refspecs(remote: &mut Remote, odb: &Odb, names: &HashSet<String>) -> Result<Vec<String>> {
    if names.len() <= MAX_NAMED {
        return Ok(names.iter().map(|name| format!("+{name}:{name}")).collect());
    }
    let remaining = skip_others(remote, odb, names)?;
    // libgit2 reads past the end of its list if every ref that matches is skipped.
    if !remaining.iter().any(|name| name.starts_with("refs/")) {
        return Ok(Vec::new());
    }
    let patterns: BTreeSet<_> = remaining.into_iter().map(pattern_for).collect();
    Ok(patterns.iter().map(|it| format!("+{it}:{it}")).collect())
}

/// `refs/heads/*` for a branch, and so on.
fn pattern_for(name: &str) -> String {
    match name.match_indices('/').nth(1) {
        Some((slash, _)) => format!("{}/*", &name[..slash]),
        None => name.to_owned(),
    }
}

/// Marks as present each advertised ref that is not in `names`, and returns those that remain.
///
/// Otherwise a pattern would bring excluded refs and pruned tags, and with a depth every ref again.
#[allow(unsafe_code)]
fn skip_others<'a>(
    remote: &mut Remote,
    odb: &Odb,
    names: &'a HashSet<String>,
) -> Result<Vec<&'a str>> {
    let (mut heads, mut count) = (ptr::null_mut(), 0);
    // SAFETY: both are written before they are read.
    let status =
        unsafe { libgit2_sys::git_remote_ls(&raw mut heads, &raw mut count, remote.raw()) };
    if status < 0 {
        return Err(git2::Error::last_error(status).into());
    }
    let mut remaining = Vec::new();
    for index in 0..count {
        // SAFETY: the remote, which nobody else is using, owns `count` heads on the heap, and each
        // has a C string for a name. libgit2 sets their public field `local` in the same way.
        let (head, name, id) = unsafe {
            let head = &mut *(*heads.add(index)).cast_mut();
            let (name, id) = (
                CStr::from_ptr(head.name),
                Oid::from_raw(&raw const head.oid),
            );
            (head, name, id)
        };
        match name.to_str().ok().and_then(|name| names.get(name)) {
            Some(name) if !objects::has(odb, id) => remaining.push(name.as_str()),
            _ => head.local = 1,
        }
    }
    Ok(remaining)
}
