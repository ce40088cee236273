//! Fetches submodules into their parent's repository, where readers find them by commit id.

use std::collections::{BTreeMap, HashMap, HashSet};

use git2::{ObjectType, Oid, Repository};

use super::context::Context;
use super::download::{self, Download};
use super::haves;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::objects;
use crate::git::cache::staging::StagingRepo;
use crate::git::spec::redact::redact;
use crate::git::spec::refspec::Refspecs;
use crate::git::spec::url::{Address, relative_to};
use crate::git::{Error, Result};

const MAX_NESTING: usize = 8;

/// Ends the fingerprint of a manifest whose refs all have their submodules.
pub const COMPLETE_SUFFIX: char = '1';

/// Fetches the submodules that the refs of `next` lack, and returns whether any arrived.
///
/// A ref whose submodules cannot be fetched stays at its last complete commit, if it has one. The
/// fetched tips are added to `gc_roots`: if they were pruned at once, each bump of a submodule
/// would fetch them again.
pub fn fetch_missing(
    context: &Context,
    staging: &StagingRepo,
    next: &mut Manifest,
    before: Option<&Manifest>,
    gc_roots: &mut Vec<Oid>,
) -> Result<bool> {
    let mut fetch = SubmoduleFetch {
        context,
        staging,
        repository: objects::open(staging.folder())?,
        tried: HashSet::new(),
        failed: HashSet::new(),
        completeness: HashMap::new(),
        present: Vec::new(),
        gc_roots,
        has_fetched: false,
    };
    let url = &context.settings.url;
    if let Some(before) = before {
        for tip in haves::previous_tips(before, |name| next.refs.get(name).copied()) {
            fetch.note_present(tip, url, 0)?;
        }
        if before.fingerprint.ends_with(COMPLETE_SUFFIX) {
            fetch.completeness = before.refs.values().map(|&tip| (tip, true)).collect();
        }
    }
    for (name, commit) in &mut next.refs {
        if fetch.is_complete(*commit, url, 0)? {
            continue;
        }
        next.fingerprint.clear();
        match before.and_then(|before| before.refs.get(name)) {
            Some(&last) if fetch.is_complete(last, url, 0)? => {
                context.notice(format!(
                    "{name} stays at {last}, because a submodule could not be fetched"
                ));
                *commit = last;
            }
            _ => context.notice(format!("{name} is served without one of its submodules")),
        }
    }
    Ok(fetch.has_fetched)
}

struct SubmoduleFetch<'a> {
    context: &'a Context<'a>,
    staging: &'a StagingRepo,
    repository: Repository,
    /// The URLs and ref patterns that have been fetched in this update.
    tried: HashSet<(String, &'static str)>,
    /// The URLs whose fetch has failed in this update.
    failed: HashSet<String>,
    /// For each commit that has been checked, whether all its submodules are present.
    completeness: HashMap<Oid, bool>,
    /// The submodule commits that we have, with their URLs. They become `have` lines.
    present: Vec<(String, Oid)>,
    gc_roots: &'a mut Vec<Oid>,
    has_fetched: bool,
}

impl SubmoduleFetch<'_> {
    /// Adds the submodules of `commit` to `present`, recursively.
    fn note_present(&mut self, commit: Oid, url: &str, nesting: usize) -> Result<()> {
        for (module_url, recorded) in self.modules(commit)? {
            let is_noted = self.present.iter().any(|&(_, id)| id == recorded);
            if nesting < MAX_NESTING && !is_noted && self.has(recorded)? {
                let module_url = relative_to(url, &module_url);
                self.present.push((module_url.clone(), recorded));
                self.note_present(recorded, &module_url, nesting + 1)?;
            }
        }
        Ok(())
    }

    fn is_complete(&mut self, commit: Oid, url: &str, nesting: usize) -> Result<bool> {
        if let Some(&is_complete) = self.completeness.get(&commit) {
            return Ok(is_complete);
        }
        let mut is_complete = true;
        for (module_url, recorded) in self.modules(commit)? {
            let module_url = relative_to(url, &module_url);
            is_complete &= nesting < MAX_NESTING
                && self.obtain(recorded, &module_url, url)?
                && self.is_complete(recorded, &module_url, nesting + 1)?;
        }
        self.completeness.insert(commit, is_complete);
        Ok(is_complete)
    }

    /// The URL and the recorded commit of each submodule.
    fn modules(&self, commit: Oid) -> Result<Vec<(String, Oid)>> {
        let tree = self.repository.find_commit(commit)?.tree()?;
        let file = tree.get_name(".gitmodules");
        let Some(file) = file.filter(|file| file.kind() == Some(ObjectType::Blob)) else {
            return Ok(Vec::new());
        };
        let file = self.repository.find_blob(file.id())?;
        let text = String::from_utf8_lossy(file.content());
        let recorded = |(path, url): (&str, &str)| {
            let entry = tree.get_path(path.as_ref()).ok()?;
            (entry.kind() == Some(ObjectType::Commit)).then(|| (url.to_owned(), entry.id()))
        };
        Ok(parse(&text).into_iter().filter_map(recorded).collect())
    }

    /// Fetches from `url` until `commit` is present, and returns whether it is.
    fn obtain(&mut self, commit: Oid, url: &str, parent: &str) -> Result<bool> {
        // `refs/*` comes last: it can match very many refs, and a commit that only a pull request
        // has is rare.
        for refs in ["refs/heads/*", "refs/tags/*", "refs/*"] {
            if self.has(commit)? {
                return Ok(true);
            }
            if self.failed.contains(url) {
                return Ok(false);
            }
            if self.tried.insert((url.to_owned(), refs)) {
                match self.download(url, parent, refs) {
                    Ok(()) => self.has_fetched |= self.has(commit)?,
                    Err(error @ (Error::Stalled(_) | Error::ReaderTimeout | Error::Cancelled)) => {
                        return Err(error);
                    }
                    Err(error) => {
                        self.context
                            .notice(format!("submodule {}: {error}", redact(url)));
                        self.failed.insert(url.to_owned());
                    }
                }
            }
        }
        self.has(commit)
    }

    fn has(&self, commit: Oid) -> Result<bool> {
        Ok(objects::is_commit(&self.repository.odb()?, commit))
    }

    /// Downloads into a staging repository of its own, so that a failure leaves nothing in the
    /// parent's.
    fn download(&mut self, url: &str, parent: &str, refs: &str) -> Result<()> {
        let is_local = |url| matches!(Address::parse(url), Ok(Address::Local(_)));
        if is_local(url) && !is_local(parent) {
            return Err(Error::refused(
                "a server's repository may not name a local one",
            ));
        }
        let address = &self.context.transport().resolve(url)?;
        let refspecs = &Refspecs::parse(&[format!("{refs}:refs/submodule/*")]);
        // The commits of other URLs come last. They help if the submodule's URL has changed.
        let mut present: Vec<_> = self.present.iter().collect();
        present.sort_by_key(|(present_url, _)| present_url != url);
        let download = Download {
            address,
            refspecs,
            depth: None,
            listed: Some(download::list_refs(self.context, address, refspecs)?),
            previous_tips: present.into_iter().map(|&(_, id)| id).collect(),
        };
        let scratch = self.context.cache.create_staging()?;
        scratch.link_all_packs(self.staging.folder())?;
        let selection = download.run(self.context, &scratch)?;
        self.staging.link_all_packs(scratch.folder())?;
        self.gc_roots.extend(selection.wanted.values());
        self.repository = objects::open(self.staging.folder())?;
        Ok(())
    }
}

/// Parses `.gitmodules` into each submodule's path and URL. libgit2's config parser would follow an
/// `include` to any file on this host.
fn parse(text: &str) -> BTreeMap<&str, &str> {
    let mut sections: Vec<(Option<&str>, Option<&str>)> = Vec::new();
    for line in text.lines().map(str::trim) {
        if line.starts_with('[') {
            sections.push((None, None));
        } else if let Some(((key, value), section)) = line.split_once('=').zip(sections.last_mut())
        {
            let value = match value.trim().strip_prefix('"') {
                Some(quoted) => quoted.split('"').next(),
                None => value.split(['#', ';']).next().map(str::trim),
            };
            match key.trim().to_ascii_lowercase().as_str() {
                "path" => section.0 = value,
                "url" => section.1 = value,
                _ => {}
            }
        }
    }
    sections
        .into_iter()
        .filter_map(|(path, url)| path.zip(url))
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_section_is_read_whatever_came_before(noise in r#"([\[\]"=#; a-zé]{0,8}\n){0,4}"#) {
            let text = format!("{noise}[submodule \"a\"]\n\tPath = \"a #b\"\n\turl=../a.git ; note\n");
            prop_assert_eq!(parse(&text).get("a #b").copied(), Some("../a.git"));
        }
    }
}
