//! Keeps each ref of a remote with signers at a commit that one of their keys vouches for.

use std::collections::HashMap;

use git2::{ObjectType, Oid, Repository};

use super::context::Context;
use super::haves;
use crate::git::Result;
use crate::git::cache::manifest::Manifest;
use crate::git::cache::objects;
use crate::git::cache::staging::StagingRepo;
use crate::git::cache::verification::{Refusal, Verification};
use crate::git::fs::unique_name;
use crate::git::signing::{Keys, NOT_SIGNED, Verdict, Verifier};
use crate::git::spec::refspec::{Advertisement, Refs, Refspecs, Selection, TAGS};

/// The reason of a refusal that only [`Moves::Deferred`] keeps up.
const AWAITS_FETCH: &str = "is signed, but awaits a fetch of any submodules";

/// Whether a ref may move to a signed commit that is not served yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moves {
    Allowed,
    Deferred,
}

/// The keys that one update trusts. They are read once, when it starts.
pub struct Trust<'a> {
    context: &'a Context<'a>,
    signers: &'a str,
    keys: Keys,
}

impl<'a> Trust<'a> {
    /// `None` if the remote has no signers.
    pub fn read(context: &'a Context<'a>) -> Result<Option<Self>> {
        let Some(signers) = context.cache.signers() else {
            return Ok(None);
        };
        Ok(Some(Self {
            context,
            signers: signers.id(),
            keys: signers.read()?,
        }))
    }

    /// The verdicts in `manifest`, if they are those of these keys.
    fn verdicts_in<'m>(&self, manifest: &'m Manifest) -> Option<&'m Verification> {
        let verification = manifest.verification.as_ref();
        verification
            .filter(|found| found.signers == self.signers && found.keys == self.keys.digest())
    }

    /// What to publish in place of `old`, unless these keys have judged that already.
    ///
    /// This needs no remote, so a change of the keys also applies while that is down.
    pub fn reverify(&self, old: &Manifest) -> Result<Option<(StagingRepo, Manifest)>> {
        let (context, cache) = (self.context, self.context.cache);
        if self.verdicts_in(old).is_some() || !cache.is_intact(old) {
            return Ok(None);
        }
        let mut targets = served_objects(old);
        targets.extend(refusals(old).map(|(name, refusal)| (name.clone(), refusal.object)));
        // The submodules of a refused commit have not been fetched, so it must wait for a fetch.
        let moves = if context.settings.submodules {
            Moves::Deferred
        } else {
            Moves::Allowed
        };
        let staging = cache.create_staging()?;
        staging.link_all_packs(&cache.repository_folder(old))?;
        let mut next = Manifest {
            fingerprint: String::new(),
            generation: unique_name(),
            ..old.clone()
        };
        self.choose_refs(targets, moves, Some(old), &staging, &mut next)?;
        Ok(Some((staging, next)))
    }

    /// Sets the refs of `next`: each is at its target if that is signed, or else stays as `before`.
    pub fn choose_refs(
        &self,
        targets: Refs,
        moves: Moves,
        before: Option<&Manifest>,
        staging: &StagingRepo,
        next: &mut Manifest,
    ) -> Result<()> {
        let (context, repository) = (self.context, objects::open(staging.folder())?);
        let (odb, check) = (repository.odb()?, || context.control.check());
        let mut judge = Judge {
            repository: &repository,
            verifier: Verifier::new(&self.keys, context.cache.folder(), &check),
            refspecs: Refspecs::parse(&context.settings.refspecs),
            verdicts: HashMap::new(),
        };
        let last = before.map(served_objects).unwrap_or_default();
        let known = before.and_then(|before| self.verdicts_in(before));
        if let Some(known) = known {
            let commits = last
                .iter()
                .filter(|(name, _)| !known.tags.contains_key(*name));
            judge.verdicts.extend(commits.map(|(_, &id)| (id, Ok(()))));
        }
        let mut refusal_of = |name: &str, object: Oid| -> Result<Option<String>> {
            let is_served = last.get(name) == Some(&object);
            let reason = match known.map(|known| known.refused.get(name)) {
                Some(Some(old)) if old.object == object && old.reason != AWAITS_FETCH => {
                    Some(&*old.reason)
                }
                Some(_) if is_served => None,
                _ => judge.judge(name, object)?.err(),
            };
            let is_deferred = moves == Moves::Deferred && !is_served;
            let reason = reason.or(is_deferred.then_some(AWAITS_FETCH));
            Ok(reason.map(str::to_owned))
        };
        // As without signers, a ref is left out if it leads to no commit that we have.
        let with_commit = |object: Oid| {
            let found = objects::has(&odb, object).then(|| repository.find_object(object, None))?;
            Some((object, found.ok()?.peel(ObjectType::Commit).ok()?.id()))
        };

        let (mut refs, mut verification) = (Refs::new(), Verification::default());
        for (name, target) in targets {
            let Some((object, commit)) = with_commit(target) else {
                continue;
            };
            let mut served = Some((object, commit));
            if let Some(reason) = refusal_of(&name, object)? {
                served = match last.get(&name).and_then(|&old| with_commit(old)) {
                    Some(old) if refusal_of(&name, old.0)?.is_none() => Some(old),
                    _ => None,
                };
                let refusal = Refusal {
                    object,
                    commit,
                    reason,
                };
                verification.refused.insert(name.clone(), refusal);
            }
            if let Some((object, commit)) = served {
                if object != commit {
                    verification.tags.insert(name.clone(), object);
                }
                refs.insert(name, commit);
            }
        }
        next.refs = refs;
        next.verification = Some(Verification {
            signers: self.signers.to_owned(),
            keys: self.keys.digest(),
            ..verification
        });
        Ok(())
    }
}

/// Judges refs, and verifies each object at most once.
struct Judge<'a> {
    repository: &'a Repository,
    verifier: Verifier<'a>,
    refspecs: Refspecs,
    verdicts: HashMap<Oid, Verdict>,
}

impl Judge<'_> {
    /// Whether the ref `name` may point to `object`. A tag needs no signature if its commit has one.
    fn judge(&mut self, name: &str, object: Oid) -> Result<Verdict> {
        let Ok(tag) = self.repository.find_tag(object) else {
            return self.verify(object);
        };
        let of_commit = self.verify(tag.as_object().peel(ObjectType::Commit)?.id())?;
        if of_commit.is_ok() {
            return Ok(of_commit);
        }
        // Otherwise whoever can push could serve the signed tag `test` as `prod`.
        let own_name = format!("{TAGS}{}", String::from_utf8_lossy(tag.name_bytes()));
        let mut advertised = Advertisement::default();
        advertised.refs.insert(own_name, object);
        let has_own_name = self.refspecs.select(&advertised).target(name).is_some();
        Ok(match self.verify(object)? {
            Ok(()) if has_own_name => Ok(()),
            Ok(()) => Err("has only a tag that was signed under another name"),
            Err(NOT_SIGNED) => of_commit,
            refused => refused,
        })
    }

    fn verify(&mut self, object: Oid) -> Result<Verdict> {
        if let Some(&known) = self.verdicts.get(&object) {
            return Ok(known);
        }
        let verdict = self.verifier.verify(self.repository, object)?;
        self.verdicts.insert(object, verdict);
        Ok(verdict)
    }
}

/// The refs of `manifest`, with each annotated tag's object in place of its commit.
fn served_objects(manifest: &Manifest) -> Refs {
    let mut objects = manifest.refs.clone();
    objects.extend((manifest.verification.iter()).flat_map(|found| found.tags.clone()));
    objects
}

fn refusals(manifest: &Manifest) -> impl Iterator<Item = (&String, &Refusal)> {
    manifest
        .verification
        .iter()
        .flat_map(|found| &found.refused)
}

/// As [`haves::previous_tips`], but a refused commit counts as its ref's tip, so that the server
/// does not send it again, and an annotated tag that is the same has not moved.
pub fn previous_tips(base: &Manifest, selection: &Selection) -> Vec<Oid> {
    if base.verification.is_none() {
        return haves::previous_tips(base, |name| selection.target(name));
    }
    let (mut fetched, mut objects) = (Manifest::default(), served_objects(base));
    fetched.refs.clone_from(&base.refs);
    for (name, refusal) in refusals(base) {
        fetched.refs.insert(name.clone(), refusal.commit);
        objects.insert(name.clone(), refusal.object);
    }
    haves::previous_tips(&fetched, |name| match selection.target(name) {
        same if same.as_ref() == objects.get(name) => fetched.refs.get(name).copied(),
        other => other,
    })
}

/// Gives each ref that has gone back from `chosen` to its commit of `before`, for lack of a
/// submodule, the tag that it had then.
pub fn restore_tags(before: Option<&Manifest>, chosen: &Refs, next: &mut Manifest) {
    let old = before.and_then(|before| before.verification.as_ref());
    if let (Some(old), Some(new)) = (old, &mut next.verification) {
        let has_gone_back = |name: &&String| next.refs.get(*name) != chosen.get(*name);
        for name in chosen.keys().filter(has_gone_back) {
            new.tags.remove(name);
            (new.tags).extend(old.tags.get(name).map(|&tag| (name.clone(), tag)));
        }
    }
}
