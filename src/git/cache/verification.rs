//! The part of a manifest that says which keys verified its refs, and what they refused. No I/O.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use git2::Oid;

use crate::git::spec::refspec::{BRANCHES, HEAD, Refs};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verification {
    /// The id of the remote's `Signers`, which readers compare with their own.
    pub signers: String,
    /// The digest of the keys that those files held.
    pub keys: String,
    /// The tag object of each served ref that is an annotated tag.
    pub tags: Refs,
    /// By ref: the remote's target, where that is not served.
    pub refused: BTreeMap<String, Refusal>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// What the ref points to: `commit`, or a tag of it.
    pub object: Oid,
    pub commit: Oid,
    /// Follows the object in a sentence, as "is not signed" does.
    pub reason: String,
}

/// A refusal as operators see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefusedRef {
    /// `refs/heads/<branch>`, or else the ref's name in the cache.
    pub name: String,
    pub commit: Oid,
    pub reason: String,
    /// The last verified commit, at which the ref stays.
    pub served: Option<Oid>,
}

/// The refused refs before and after one update. Both are empty if it read no manifest.
#[derive(Clone, Debug, Default)]
pub struct Refusals {
    pub before: Vec<RefusedRef>,
    pub after: Vec<RefusedRef>,
}

impl Refusals {
    /// Those of an update that changes nothing.
    pub fn standing(refused: Vec<RefusedRef>) -> Self {
        Self {
            before: refused.clone(),
            after: refused,
        }
    }
}

impl Verification {
    /// Describes the refusals. `HEAD` is left out if it only repeats a branch's.
    pub fn refused_refs(&self, served: &Refs) -> Vec<RefusedRef> {
        let repeats_a_branch = |head: &Refusal| {
            let mut refusals = self.refused.iter();
            refusals.any(|(name, refusal)| name != HEAD && refusal == head)
        };
        let refusals = self.refused.iter();
        refusals
            .filter(|(name, refusal)| *name != HEAD || !repeats_a_branch(refusal))
            .map(|(name, refusal)| RefusedRef {
                name: match name.strip_prefix(BRANCHES) {
                    Some(branch) => format!("refs/heads/{branch}"),
                    None => name.clone(),
                },
                commit: refusal.commit,
                reason: refusal.reason.clone(),
                served: served.get(name).copied(),
            })
            .collect()
    }

    /// Takes in the words of one line that [`Display`] wrote. `None` if they are something else.
    pub(super) fn decode_line(&mut self, words: &[&str]) -> Option<()> {
        match *words {
            ["signers", signers, keys] => (self.signers, self.keys) = (signers.into(), keys.into()),
            ["tag", name, object] => drop(self.tags.insert(name.into(), object.parse().ok()?)),
            ["refused", name, object, commit, ref reason @ ..] => {
                let refusal = Refusal {
                    object: object.parse().ok()?,
                    commit: commit.parse().ok()?,
                    reason: reason.join(" "),
                };
                self.refused.insert(name.into(), refusal);
            }
            _ => return None,
        }
        Some(())
    }
}

/// The manifest's lines.
impl Display for Verification {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "signers {} {}", self.signers, self.keys)?;
        for (name, object) in &self.tags {
            writeln!(out, "tag {name} {object}")?;
        }
        for (name, refusal) in &self.refused {
            let Refusal {
                object,
                commit,
                reason,
            } = refusal;
            writeln!(out, "refused {name} {object} {commit} {reason}")?;
        }
        Ok(())
    }
}
