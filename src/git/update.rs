//! One update of one remote.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::address::Address;
use super::download::{Request, haves};
use super::health::Change;
use super::link::Link;
use super::manifest::Manifest;
use super::occasion::{self, MOMENT, Occasion};
use super::refspec::{Refs, Refspecs, Selection};
use super::store::Incoming;
use super::upkeep::Upkeep;
use super::{
    Error, Remote, Result, digest, error, network, objects, shallow, submodules, without_login,
};
use crate::lock::{Attempt, Holder, LockGuard, State};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Changed,
    Unchanged,
    Locked(Holder),
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct Report {
    pub outcome: Outcome,
    /// What the operator should know, though the update went on.
    pub notices: Vec<String>,
    /// Whether the remote has started or stopped failing with this update.
    pub change: Option<Change>,
    /// From whom the lock was taken over.
    pub dead_holder: Option<Holder>,
}

pub(super) struct Update<'a> {
    pub remote: &'a Remote,
    pub link: &'a Arc<Link>,
    pub notices: RefCell<Vec<String>>,
    change: Cell<Option<Change>>,
    dead_holder: Cell<Option<Holder>>,
}

pub(super) fn run(remote: &Remote, occasion: &Occasion, link: &Arc<Link>) -> Report {
    let update = Update {
        remote,
        link,
        notices: RefCell::default(),
        change: Cell::default(),
        dead_holder: Cell::default(),
    };
    let outcome = update.run(occasion);
    let notices = update.notices.take();
    Report {
        outcome: outcome.unwrap_or_else(|error| Outcome::Failed(remote.scrub(&error.to_string()))),
        notices: notices.iter().map(|notice| remote.scrub(notice)).collect(),
        change: update.change.get(),
        dead_holder: update.dead_holder.take(),
    }
}

impl Update<'_> {
    pub fn notice(&self, text: String) {
        self.notices.borrow_mut().push(text);
    }

    fn run(&self, occasion: &Occasion) -> Result<Outcome> {
        let (remote, store) = (self.remote, &self.remote.store);
        if let Occasion::Lacking { name, .. } = occasion {
            let start = Instant::now();
            self.link.set_deadline(start + MOMENT);
            if let Some(outcome) = self.ask_for(name, occasion)? {
                return Ok(outcome);
            }
            if occasion::outlasts_readers(remote) {
                return Err(Error::Impatient);
            }
            self.link.set_deadline(start + occasion.patience());
        }
        if let Occasion::History = occasion {
            store.want_history()?;
            self.link.set_deadline(Instant::now() + occasion.patience());
        }
        let turn = self.await_turn(occasion);
        let hold = match turn.inspect_err(|error| self.record(Some(error)))? {
            ControlFlow::Continue(hold) => hold,
            ControlFlow::Break(outcome) => return Ok(outcome),
        };
        self.link.take_turn();
        if let Occasion::Import(clone) = occasion {
            let result = self.import(clone, &hold);
            store.record_import();
            return result;
        }
        let result = self.fetch(&hold);
        // Before the lock is released, since those who wait for it go by this.
        self.record(result.as_ref().err());
        result
    }

    fn fetch(&self, hold: &LockGuard) -> Result<Outcome> {
        let address = network::locate(&self.remote.settings.url)?;
        let refresh = || self.refresh(&address, &self.remote.refspecs, false, hold);
        match refresh() {
            Err(error) if shallow::is_unsupported(&error) => {
                self.notice("its server knows no depth, so the whole history is fetched".into());
                self.remote.store.want_history()?;
                refresh()
            }
            result => result,
        }
    }

    fn record(&self, error: Option<&Error>) {
        self.change.set(self.remote.record(self.link.age(), error));
    }

    /// Nothing, if an update would bring the ref `name`. Asking takes no lock, so that a reader
    /// neither waits for an update nor makes one for a ref that does not exist.
    fn ask_for(&self, name: &str, occasion: &Occasion) -> Result<Option<Outcome>> {
        let remote = self.remote;
        if let Some(outcome) = occasion.settled(remote, SystemTime::now()) {
            return Ok(Some(outcome));
        }
        let is_hung =
            |it: &Holder| it.state == State::Running && occasion::quiet(remote, it.age) > MOMENT;
        let lock = remote.update_lock()?;
        let holder = lock.holder().map_err(|it| error::at(lock.path(), &it))?;
        if let Some(holder) = holder.filter(is_hung) {
            return Ok(Some(Outcome::Locked(holder)));
        }
        let selection = self.list(&network::locate(&remote.settings.url)?, &remote.refspecs)?;
        let published = remote.store.manifest()?.map(|it| it.fingerprint);
        let is_news = published != Some(self.fingerprint(&selection));
        Ok((!(is_news && selection.may_bring(name))).then_some(Outcome::Unchanged))
    }

    fn await_turn(&self, occasion: &Occasion) -> Result<ControlFlow<Outcome, LockGuard>> {
        let (remote, lock) = (self.remote, self.remote.update_lock()?);
        let (asked, start) = (SystemTime::now(), Instant::now());
        let mut has_waited = false;
        let hold = loop {
            let attempt = lock.acquire()?;
            if let Attempt::Taken(hold) = &attempt {
                self.dead_holder.set(hold.predecessor().cloned());
            }
            if let Some(outcome) = occasion.settled(remote, asked) {
                return Ok(ControlFlow::Break(outcome));
            }
            match attempt {
                Attempt::Taken(hold) => break hold,
                Attempt::Busy(by) if occasion.waits_for(remote, &by, start.elapsed()) => {
                    self.link.check()?;
                    thread::sleep(Duration::from_millis(20));
                    has_waited = true;
                }
                Attempt::Busy(holder) => return Ok(ControlFlow::Break(Outcome::Locked(holder))),
            }
        };
        if has_waited && remote.health().failure().is_some_and(|it| it.stalled) {
            let limit = occasion::second_chance(occasion.stall_limit(remote), start.elapsed());
            self.link.shorten_stall_limit(limit);
        }
        Ok(ControlFlow::Continue(hold))
    }

    fn import(&self, clone: &Path, hold: &LockGuard) -> Result<Outcome> {
        // A named remote keeps its folder in stock's cache when its URL changes.
        let config = git2::Config::open(&clone.join("config"))?;
        let origin = without_login(&config.get_string("remote.origin.url")?);
        if origin != without_login(&self.remote.settings.url) {
            return Ok(Outcome::Unchanged);
        }
        let same_names = [
            "refs/remotes/origin/*:refs/remotes/origin/*",
            "refs/tags/*:refs/tags/*",
            "^HEAD",
        ];
        let address = Address::Local(clone.to_owned());
        self.refresh(&address, &Refspecs::parse(&same_names), true, hold)
    }

    fn refresh(
        &self,
        address: &Address,
        refspecs: &Refspecs,
        is_import: bool,
        hold: &LockGuard,
    ) -> Result<Outcome> {
        let store = &self.remote.store;
        let published = store.manifest()?;
        store.sweep(published.as_ref());
        let sound = published.as_ref().filter(|it| store.is_intact(it));
        if sound.is_none() && store.version().is_some() {
            self.notice("its cache is damaged, so it is fetched anew".into());
        }
        let mut depth = self.remote.depth().filter(|_| !is_import);
        let intact = sound;
        let mut sound = intact.filter(|it| !it.shallow || depth.is_some());
        let (mut listed, mut previous_tips) = (None, Vec::new());
        if sound.is_some() || depth.is_some() {
            let selection = self.list(address, refspecs)?;
            if selection.needs_history() {
                (depth, sound) = (None, sound.filter(|it| !it.shallow));
            }
            if let Some(sound) = sound {
                if sound.fingerprint == self.fingerprint(&selection) {
                    return Ok(Outcome::Unchanged);
                }
                previous_tips = haves::previous_tips(sound, |name| selection.target(name));
            }
            listed = Some(selection);
        }

        let incoming = Incoming::new(store)?;
        if let Some(sound) = sound {
            incoming.adopt_all(&store.repository(sound))?;
        }
        let request = Request {
            address,
            refspecs,
            depth,
            listed,
            previous_tips,
        };
        let selection = self.download(request, &incoming)?;
        let mut wanted: Vec<_> = selection.wanted.values().copied().collect();
        let mut next = Manifest {
            fingerprint: self.fingerprint(&selection),
            shallow: match address {
                Address::Local(clone) if is_import => clone.join("shallow").exists(),
                _ => depth.is_some(),
            },
            default_branch: selection.default_branch.clone(),
            refs: commits_of(selection, sound, &incoming)?,
            ..sound.cloned().unwrap_or_default()
        };
        let mut changed = false;
        if self.remote.settings.submodules && is_import {
            next.fingerprint.clear();
        } else if self.remote.settings.submodules {
            changed |= submodules::complete(self, &incoming, &mut next, sound, &mut wanted)?;
        }
        changed |= intact
            .is_none_or(|it| (&it.refs, &it.default_branch) != (&next.refs, &next.default_branch));
        if changed || sound.is_none() {
            next.edition = digest::unique();
        }

        let upkeep = Upkeep::prepare(self, sound, &incoming, &mut next);
        upkeep.finish(self.publish(incoming, next, hold)?, &wanted, hold);
        Ok(if changed {
            Outcome::Changed
        } else {
            Outcome::Unchanged
        })
    }

    pub fn publish(
        &self,
        incoming: Incoming,
        next: Manifest,
        hold: &LockGuard,
    ) -> Result<Manifest> {
        self.link.check()?;
        if !hold.is_held() {
            return Err(Error::refused("its lock was cleared during the update"));
        }
        let published = self.remote.store.publish(incoming, next)?;
        self.remote.store.sweep(Some(&published));
        Ok(published)
    }

    fn fingerprint(&self, selection: &Selection) -> String {
        let submodules = if self.remote.settings.submodules {
            submodules::COMPLETE
        } else {
            '0'
        };
        format!("{}{submodules}", selection.fingerprint())
    }
}

/// The selected refs that point to a commit that we have. Other refs are no saltenvs.
fn commits_of(
    selection: Selection,
    before: Option<&Manifest>,
    incoming: &Incoming,
) -> Result<Refs> {
    let repository = objects::open(incoming.folder())?;
    let (odb, commits) = (
        repository.odb()?,
        before.map(Manifest::tips).unwrap_or_default(),
    );
    let refs = selection.followed.into_iter().chain(selection.wanted);
    Ok(refs
        .filter(|&(_, id)| commits.contains(&id) || objects::is_commit(&odb, id))
        .collect())
}
