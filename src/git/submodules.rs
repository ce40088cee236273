//! Fetching submodules into their parent's repository, where readers find them by commit id.

use std::collections::{BTreeMap, HashMap, HashSet};

use git2::{ObjectType, Oid, Repository};

use super::address::{self, Address};
use super::download::{Request, haves};
use super::manifest::Manifest;
use super::refspec::Refspecs;
use super::store::Incoming;
use super::update::Update;
use super::{Error, Result, network, objects, redact};

const DEEPEST: usize = 8;

/// Ends the fingerprint of a manifest whose refs all have their submodules.
pub const COMPLETE: char = '1';

/// Fetches what the refs of `next` lack, and returns whether anything came.
///
/// A ref whose submodules cannot be had stays at its last complete commit, if it has one. The tips
/// that are fetched go into `wanted`: if they were pruned at once, each bump would bring them again.
pub fn complete(
    update: &Update,
    incoming: &Incoming,
    next: &mut Manifest,
    before: Option<&Manifest>,
    wanted: &mut Vec<Oid>,
) -> Result<bool> {
    let mut search = Search {
        update,
        incoming,
        repository: objects::open(incoming.folder())?,
        tried: HashSet::new(),
        failed: HashSet::new(),
        verdicts: HashMap::new(),
        held: Vec::new(),
        wanted,
        gained: false,
    };
    let url = &update.remote.settings.url;
    if let Some(before) = before {
        for tip in haves::previous_tips(before, |name| next.refs.get(name).copied()) {
            search.note_held(tip, url, 0)?;
        }
        if before.fingerprint.ends_with(COMPLETE) {
            search.verdicts = before.refs.values().map(|&tip| (tip, true)).collect();
        }
    }
    for (name, commit) in &mut next.refs {
        if search.is_complete(*commit, url, 0)? {
            continue;
        }
        next.fingerprint.clear();
        match before.and_then(|before| before.refs.get(name)) {
            Some(&last) if search.is_complete(last, url, 0)? => {
                update.notice(format!("{name} stays at {last}, for want of a submodule"));
                *commit = last;
            }
            _ => update.notice(format!("{name} is served without one of its submodules")),
        }
    }
    Ok(search.gained)
}

struct Search<'a> {
    update: &'a Update<'a>,
    incoming: &'a Incoming,
    repository: Repository,
    tried: HashSet<(String, &'static str)>,
    failed: HashSet<String>,
    verdicts: HashMap<Oid, bool>,
    /// Commits of submodules that we have, with their URLs, so that a server sends only newer ones.
    held: Vec<(String, Oid)>,
    wanted: &'a mut Vec<Oid>,
    gained: bool,
}

impl Search<'_> {
    /// Adds to `held` the submodules of `commit`, and theirs.
    fn note_held(&mut self, commit: Oid, url: &str, depth: usize) -> Result<()> {
        for (module_url, recorded) in self.modules(commit)? {
            let is_noted = self.held.iter().any(|&(_, id)| id == recorded);
            if depth < DEEPEST && !is_noted && self.has(recorded)? {
                let module_url = address::relative_to(url, &module_url);
                self.held.push((module_url.clone(), recorded));
                self.note_held(recorded, &module_url, depth + 1)?;
            }
        }
        Ok(())
    }

    fn is_complete(&mut self, commit: Oid, url: &str, depth: usize) -> Result<bool> {
        if let Some(&verdict) = self.verdicts.get(&commit) {
            return Ok(verdict);
        }
        let mut verdict = true;
        for (module_url, recorded) in self.modules(commit)? {
            let module_url = address::relative_to(url, &module_url);
            verdict &= depth < DEEPEST
                && self.obtain(recorded, &module_url, url)?
                && self.is_complete(recorded, &module_url, depth + 1)?;
        }
        self.verdicts.insert(commit, verdict);
        Ok(verdict)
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

    fn obtain(&mut self, commit: Oid, url: &str, parent: &str) -> Result<bool> {
        // A commit that only a pull request holds is rare, and those refs can be many.
        for refs in ["refs/heads/*", "refs/tags/*", "refs/*"] {
            if self.has(commit)? {
                return Ok(true);
            }
            if self.failed.contains(url) {
                return Ok(false);
            }
            if self.tried.insert((url.to_owned(), refs)) {
                match self.download(url, parent, refs) {
                    Ok(()) => self.gained |= self.has(commit)?,
                    Err(error @ (Error::Stalled(_) | Error::Impatient | Error::Cancelled)) => {
                        return Err(error);
                    }
                    Err(error) => {
                        (self.update).notice(format!("submodule {}: {error}", redact(url)));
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

    /// Downloads apart from the rest, so that a failure leaves nothing half done in the parent.
    fn download(&mut self, url: &str, parent: &str, refs: &str) -> Result<()> {
        if let (Address::Local(_), Address::Network(_)) =
            (Address::parse(url)?, Address::parse(parent)?)
        {
            return Err(Error::refused(
                "a server's repository may not name a local one",
            ));
        }
        let address = &network::locate(url)?;
        let refspecs = &Refspecs::parse(&[format!("{refs}:refs/submodule/*")]);
        // Those of other URLs come last, and help if the submodule has moved.
        let mut held: Vec<_> = self.held.iter().collect();
        held.sort_by_key(|(held_url, _)| held_url != url);
        let request = Request {
            address,
            refspecs,
            depth: None,
            listed: Some(self.update.list(address, refspecs)?),
            previous_tips: held.into_iter().map(|&(_, id)| id).collect(),
        };
        let trial = Incoming::new(&self.update.remote.store)?;
        trial.adopt_all(self.incoming.folder())?;
        let selection = self.update.download(request, &trial)?;
        self.incoming.adopt_all(trial.folder())?;
        self.wanted.extend(selection.wanted.values());
        self.repository = objects::open(self.incoming.folder())?;
        Ok(())
    }
}

/// Each submodule's path and URL. libgit2's parser would follow an `include` to any file.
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
    (sections.into_iter().filter_map(|(path, url)| path.zip(url))).collect()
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
