//! Decides whether a remote with signers may serve a commit that is named by its id.
//!
//! The packs also hold commits that no key has signed: ancestors, and those that were refused.

use std::cell::RefCell;
use std::collections::HashMap;

use git2::Oid;

use crate::git::cache::manifest::Manifest;
use crate::git::cache::objects;
use crate::git::cache::store::Cache;
use crate::git::fs::repository_exists;
use crate::git::signing::{Signers, Verdict, Verifier};
use crate::git::{Error, Result};

/// The verdicts for one publication. A change of the keys causes another.
pub struct SignedIds {
    cache: Cache,
    verdicts: RefCell<HashMap<Oid, bool>>,
    warnings: RefCell<Vec<String>>,
}

impl SignedIds {
    pub fn new(cache: &Cache) -> Self {
        Self {
            cache: cache.clone(),
            verdicts: RefCell::default(),
            warnings: RefCell::default(),
        }
    }

    /// Whether `commit` is a ref's verified tip or has a good signature, or neither is required.
    pub fn admits(&self, manifest: &Manifest, commit: Oid) -> Result<bool> {
        let Some(signers) = self.cache.signers() else {
            return Ok(true);
        };
        if let Some(&known) = self.verdicts.borrow().get(&commit) {
            return Ok(known);
        }
        let warn = |cause: String| {
            let (warning, mut all) = (
                format!("the commit {commit} is not served: {cause}"),
                self.warnings.borrow_mut(),
            );
            if !all.contains(&warning) {
                all.push(warning);
            }
        };
        match self.verify(signers, manifest, commit) {
            Ok(verdict) => {
                verdict.unwrap_or_else(|reason| warn(format!("it {reason}")));
                self.verdicts.borrow_mut().insert(commit, verdict.is_ok());
                Ok(verdict.is_ok())
            }
            // An update has replaced the repository, so the reader tries again.
            Err(error @ Error::Git(_))
                if !repository_exists(&self.cache.repository_folder(manifest)) =>
            {
                Err(error)
            }
            // A missing file or program must not fail the other remotes of a saltenv.
            Err(error) => {
                warn(error.to_string());
                Ok(false)
            }
        }
    }

    fn verify(&self, signers: &Signers, manifest: &Manifest, commit: Oid) -> Result<Verdict> {
        if manifest.refs.values().any(|&tip| tip == commit) {
            return Ok(Ok(()));
        }
        let (keys, check) = (signers.read()?, || Ok(()));
        let repository = objects::open(&self.cache.repository_folder(manifest))?;
        Verifier::new(&keys, self.cache.folder(), &check).verify(&repository, commit)
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }
}
