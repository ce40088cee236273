//! The interface between an update and a remote: list the refs, and get a pack.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use fs_err as fs;
use git2::{Oid, Repository};

use super::control::FetchControl;
use super::request::{PackRequest, write_ids};
use super::resolve::resolve_url;
use super::session::Session;
use super::{Scope, cli, local};
use crate::git::Result;
use crate::git::cache::objects;
use crate::git::cache::staging::StagingRepo;
use crate::git::config::{Depth, Settings, TransportKind};
use crate::git::spec::refspec::{Advertisement, Refspecs, Selection};
use crate::git::spec::url::{Address, Server};

/// Reaches a remote, or one of its submodules, with that remote's settings.
pub struct Transport<'a> {
    pub settings: &'a Settings,
    pub control: &'a Arc<FetchControl>,
    /// Collects what the operator should be told, such as that a host was trusted on first use.
    pub notices: &'a RefCell<Vec<String>>,
}

impl Transport<'_> {
    /// The address at which the remote's transport reaches `url`.
    pub fn resolve(&self, url: &str) -> Result<Address> {
        match self.settings.transport {
            TransportKind::Builtin => resolve_url(url),
            TransportKind::Git => Ok(Address::Verbatim(url.to_owned())),
        }
    }

    /// Lists the refs at `address`, as `git ls-remote` does. Refs that are neither branches nor tags
    /// may be left out, unless `refspecs` match them.
    pub fn list_refs(&self, address: &Address, refspecs: &Refspecs) -> Result<Advertisement> {
        match address {
            Address::Local(path) => self.control.transfer(|| local::list_refs(path, refspecs)),
            Address::Network(server) => {
                let session = self.session(server)?;
                session.fetch(&objects::empty()?, None, |_| HashSet::new())
            }
            Address::Verbatim(url) => self.list_with_git(url, Scope::All),
        }
    }

    pub fn list_with_git(&self, url: &str, scope: Scope) -> Result<Advertisement> {
        cli::list_refs(self.caller(), url, scope)
    }

    /// Downloads a pack into `staging`, and returns the refs that the server had at that moment.
    ///
    /// The caller checks that the pack is complete.
    pub fn fetch_pack(
        &self,
        server: &Server,
        request: &PackRequest,
        staging: &StagingRepo,
    ) -> Result<Advertisement> {
        let known = request.known.odb()?;
        // Without signers, a tag object whose commit we have is never asked for.
        let choose_wants = |advertised: &Advertisement| {
            let mut asked = HashSet::new();
            let missing = advertised.refs.iter().filter(|&(name, &id)| {
                let id = request.refspecs.wanted_object(advertised, name, id);
                !objects::has(&known, id) && request.refspecs.wants(name) && asked.insert(id)
            });
            missing.map(|(name, _)| name.clone()).collect()
        };

        // libgit2 sends a `have` for each commit that is reachable from the repository's refs. So
        // the chosen commits become its only refs, and grafts hide their parents.
        staging.write_refs(&request.have_refs())?;
        let info = staging.folder().join("info");
        fs::create_dir(&info)?;
        write_ids(&info.join("grafts"), request.haves)?;
        if request.depth.is_some() {
            write_ids(&staging.folder().join("shallow"), request.shallow)?;
        }
        let advertised = self
            .session(server)
            .and_then(|session| session.fetch(&staging.open()?, request.depth, choose_wants))
            .map_err(|error| objects::explain_write_error(error, &staging.packs()))?;
        fs::remove_dir_all(info)?;
        Ok(advertised)
    }

    /// Has the `git` command download into `staging` the refs that were `listed` at `url`.
    ///
    /// The caller checks that the packs are complete.
    pub fn fetch_listed(
        &self,
        url: &str,
        listed: &Selection,
        request: &PackRequest,
        staging: &StagingRepo,
    ) -> Result<()> {
        let known = request.known.odb()?;
        let missing = listed
            .wanted
            .iter()
            .filter(|&(_, &id)| !objects::has(&known, id));
        // A server may refuse an id that is not a ref's own, so a tag is asked for unpeeled.
        let wants = missing.map(|(name, id)| *listed.tag_objects.get(name).unwrap_or(id));
        let wants: BTreeSet<_> = wants.collect();
        if wants.is_empty() {
            return Ok(());
        }
        cli::fetch_objects(self.caller(), url, &wants, request, staging)
    }

    /// Packs into `staging` what `tips` lead to in the local repository at `path`, except for the
    /// objects of `known`.
    pub fn copy_pack(
        &self,
        path: &Path,
        tips: impl IntoIterator<Item = Oid>,
        depth: Option<Depth>,
        known: &Repository,
        staging: &StagingRepo,
    ) -> Result<()> {
        local::copy_pack(path, tips, depth, known, staging, self.control)
    }

    /// Has the `git` command fetch into stock Salt's `clone`, whatever the remote's transport is.
    pub fn fetch_into_clone(&self, clone: &Path, depth: Option<Depth>) -> Result<()> {
        cli::fetch_into_clone(self.caller(), clone, depth)
    }

    fn caller(&self) -> cli::Caller<'_> {
        cli::Caller {
            settings: self.settings,
            control: self.control,
            notices: self.notices,
        }
    }

    fn session<'a>(&'a self, server: &'a Server) -> Result<Session<'a>> {
        let origin = match resolve_url(&self.settings.url)? {
            Address::Network(origin) => Some(origin),
            _ => None,
        };
        let access = &self.settings.access;
        Ok(Session::new(
            server,
            origin,
            access,
            self.control,
            self.notices,
        ))
    }
}
