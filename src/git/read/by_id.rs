//! Decides whether a remote with signers may serve a commit that is named by its id.
//!
//! The packs also hold commits that no key has signed: ancestors, and those that were refused.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use git2::{Oid, Repository};

use crate::git::cache::manifest::Manifest;
use crate::git::cache::store::Cache;
use crate::git::signing::{Signers, Verdict, Verifier};
use crate::git::{Error, Result};

/// The verdicts for one publication. A change of the keys causes another.
pub struct SignedIds {
    cache: Cache,
    verdicts: RefCell<HashMap<Oid, bool>>,
    warnings: RefCell<BTreeSet<String>>,
}

impl SignedIds {
    /// `None` if the remote has no signers, or `manifest` is from before it had any. The tips of
    /// any other manifest are verified already.
    pub fn of(cache: &Cache, manifest: &Manifest) -> Option<Self> {
        (cache.signers().is_some() && manifest.verification.is_some()).then(|| Self {
            cache: cache.clone(),
            verdicts: RefCell::new(manifest.refs.values().map(|&tip| (tip, true)).collect()),
            warnings: RefCell::default(),
        })
    }

    pub fn admits(&self, repository: &Repository, commit: Oid) -> Result<bool> {
        if let Some(&known) = self.verdicts.borrow().get(&commit) {
            return Ok(known);
        }
        let cause = match self.verify(repository, commit) {
            Ok(verdict) => {
                self.verdicts.borrow_mut().insert(commit, verdict.is_ok());
                match verdict {
                    Ok(()) => return Ok(true),
                    Err(reason) => format!("it {reason}"),
                }
            }
            Err(error @ Error::Git(_)) => return Err(error),
            // A missing file or program must not fail the other remotes of a saltenv.
            Err(error) => error.to_string(),
        };
        let warning = format!("the commit {commit} is not served: {cause}");
        self.warnings.borrow_mut().insert(warning);
        Ok(false)
    }

    fn verify(&self, repository: &Repository, commit: Oid) -> Result<Verdict> {
        let keys = self.cache.signers().map(Signers::read).transpose()?;
        let (keys, check) = (keys.unwrap_or_default(), || Ok(()));
        Verifier::new(&keys, self.cache.folder(), &check).verify(repository, commit)
    }

    pub fn take_warnings(&self) -> BTreeSet<String> {
        self.warnings.take()
    }
}
