//! The interface between an update and a remote: list the refs, and get a pack.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use fs_err as fs;
use git2::{Oid, Repository};

use super::control::FetchControl;
use super::session::Session;
use super::{cli, local};
use crate::git::Result;
use crate::git::cache::objects;
use crate::git::cache::staging::StagingRepo;
use crate::git::config::{Depth, Settings, TransportKind};
use crate::git::spec::refspec::{Advertisement, Refs, Refspecs, Selection};
use crate::git::spec::url::{Address, Server};

/// Parses `url`, and applies any `insteadOf` rule that libgit2 finds in git's config.
pub(super) fn resolve_url(url: &str) -> Result<Address> {
    let written = match Address::parse(url)? {
        Address::Network(server) => server,
        local => return Ok(local),
    };
    let repository = objects::empty()?;
    let remote = repository.remote_anonymous(&written.url)?;
    Ok(match Address::parse(remote.url()?)? {
        Address::Network(rewritten) => Address::Network(Server {
            user: written.user.or(rewritten.user),
            password: written.password.or(rewritten.password),
            // libgit2 applies the rule again when it connects, so it needs the original URL.
            url: written.url,
            ..rewritten
        }),
        local => local,
    })
}

/// What to ask a server for, in the terms of gitprotocol-pack(5).
pub struct PackRequest<'a> {
    /// Selects the refs whose objects are wanted.
    pub refspecs: &'a Refspecs,
    pub depth: Option<Depth>,
    /// The objects that the staging repository already has. They are not asked for.
    pub known: &'a Repository,
    /// The commits to send as `have` lines. No others are sent.
    pub haves: &'a [Oid],
    /// With a depth, the commits to send as `shallow` lines: their parents may be missing.
    pub shallow: &'a [Oid],
}

impl PackRequest<'_> {
    /// The `haves` as refs, which is how both libgit2 and git take them.
    pub(super) fn have_refs(&self) -> Refs {
        let have_ref = |&id: &Oid| (format!("refs/haves/{id}"), id);
        self.haves.iter().map(have_ref).collect()
    }
}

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
            Address::Verbatim(url) => cli::list_refs(self, url),
        }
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
        cli::fetch_objects(self, url, &wants, request, staging)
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

pub(super) fn write_ids(path: &Path, ids: &[Oid]) -> Result<()> {
    let lines: String = ids.iter().map(|id| id.to_string() + "\n").collect();
    Ok(fs::write(path, lines)?)
}
