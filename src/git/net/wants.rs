//! A connected remote's ref advertisement, and the choice of the `want` lines of git's protocol.
//!
//! libgit2 is made to ask for exactly the refs that we name, in time that is linear in the number
//! of the remote's refs.

use std::collections::{BTreeSet, HashSet};
use std::ffi::CStr;
use std::{ptr, slice};

use git2::{Binding, Odb, Oid, Remote};
use libgit2_sys::git_remote_head;

use crate::git::Result;
use crate::git::cache::objects;
use crate::git::spec::refspec::{Advertisement, HEAD};

/// libgit2 tries every refspec on every ref, so at most this many refs get a refspec each.
const MAX_NAMED: usize = 32;

/// The entries of a connected remote's advertisement, which the remote owns.
#[allow(unsafe_code)]
fn heads<'a>(remote: &'a Remote) -> Result<&'a [*const git_remote_head]> {
    let (mut heads, mut count) = (ptr::null_mut(), 0);
    // SAFETY: the call writes `heads` and `count` before they are read.
    let status =
        unsafe { libgit2_sys::git_remote_ls(&raw mut heads, &raw mut count, remote.raw()) };
    if status < 0 {
        return Err(git2::Error::last_error(status).into());
    }
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: `heads` is an array of `count` pointers, which lasts until the remote connects again.
    Ok(unsafe { slice::from_raw_parts(heads, count) })
}

/// Lists a connected remote's refs. git2's `Remote::list` panics on a name that is not UTF-8.
#[allow(unsafe_code)]
pub fn advertisement(remote: &Remote) -> Result<Advertisement> {
    let mut advertised = Advertisement::default();
    for &head in heads(remote)? {
        // SAFETY: the remote owns the head, whose strings are null or C strings.
        let (target, [name, symref_target]) = unsafe {
            let head = &*head;
            let names = [head.name, head.symref_target].map(|name| {
                name.as_ref()
                    .and_then(|_| CStr::from_ptr(name).to_str().ok())
            });
            (Oid::from_raw(&raw const head.oid), names)
        };
        // An annotated tag is followed by its peeled entry, `<name>^{}`, which overwrites it.
        let name = name.map(|name| name.strip_suffix("^{}").unwrap_or(name));
        if let Some(name) = name.filter(|name| git2::Reference::is_valid_name(name)) {
            if let Some(tag) = advertised.refs.insert(name.to_owned(), target) {
                advertised.tag_objects.insert(name.to_owned(), tag);
            }
            if name == HEAD {
                advertised.default_branch = symref_target.map(str::to_owned);
            }
        }
    }
    Ok(advertised)
}

/// Returns the refspecs with which the connected `remote` downloads the refs `names`, and no
/// others, into `odb`. If the list is empty, the caller must not download.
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
    Ok(patterns
        .iter()
        .map(|pattern| format!("+{pattern}:{pattern}"))
        .collect())
}

/// The pattern for a ref's namespace, such as `refs/heads/*` for a branch.
fn pattern_for(name: &str) -> String {
    match name.match_indices('/').nth(1) {
        Some((slash, _)) => format!("{}/*", &name[..slash]),
        None => name.to_owned(),
    }
}

/// Marks each advertised ref that is not in `names` as present, and returns those that remain.
///
/// Otherwise a pattern would also fetch excluded refs and pruned tags, and with a depth, every ref
/// again.
#[allow(unsafe_code)]
fn skip_others<'a>(
    remote: &mut Remote,
    odb: &Odb,
    names: &'a HashSet<String>,
) -> Result<Vec<&'a str>> {
    let mut remaining = Vec::new();
    for &head in heads(remote)? {
        // SAFETY: the remote, which nobody else is using, owns the head, which is on the heap and
        // has a C string for a name. libgit2 sets their public field `local` in the same way.
        let (head, name, id) = unsafe {
            let head = &mut *head.cast_mut();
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
