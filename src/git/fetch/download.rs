//! Fills a staging repository: chooses what to ask a transport for, and checks what it delivers.

use git2::{Oid, Repository};

use super::context::Context;
use super::{haves, shallow};
use crate::git::cache::objects::{self, Walk};
use crate::git::cache::staging::StagingRepo;
use crate::git::config::Depth;
use crate::git::net::PackRequest;
use crate::git::spec::refspec::{Refspecs, Selection};
use crate::git::spec::url::Address;
use crate::git::{Error, Result};

/// How often the `git` command is run again because refs have moved under it.
const MAX_RETRIES: usize = 3;

/// What to download, and what is known beforehand.
pub struct Download<'a> {
    pub address: &'a Address,
    pub refspecs: &'a Refspecs,
    pub depth: Option<Depth>,
    /// The remote's refs, if they have been listed already. Those that we have become `have` lines.
    pub listed: Option<Selection>,
    /// Commits that we have and on which the new ones may build, the likeliest first.
    pub previous_tips: Vec<Oid>,
}

/// Lists the refs at `address` that `refspecs` select.
pub fn list_refs(context: &Context, address: &Address, refspecs: &Refspecs) -> Result<Selection> {
    Ok(refspecs.select(&context.transport().list_refs(address, refspecs)?))
}

impl Download<'_> {
    /// Adds to `staging` every object that is reachable from the selected refs, and returns those.
    pub fn run(mut self, context: &Context, staging: &StagingRepo) -> Result<Selection> {
        // This is opened before the download, and so keeps seeing only the old packs.
        let known = objects::open(staging.folder())?;
        let odb = known.odb()?;
        let has_all_tips =
            |listed: &mut Selection| listed.wanted.values().all(|&id| objects::has(&odb, id));
        if let Some(listed) = self.listed.take_if(has_all_tips) {
            return Ok(listed);
        }
        match self.address {
            Address::Network(server) => self.fetch(context, &known, staging, |request| {
                let advertised = context.transport().fetch_pack(server, request, staging)?;
                Ok(self.refspecs.select(&advertised))
            }),
            Address::Verbatim(url) => self.fetch(context, &known, staging, |request| {
                self.fetch_with_git(context, url, request, staging)
            }),
            Address::Local(path) => {
                let selection = match self.listed {
                    Some(listed) => listed,
                    None => list_refs(context, self.address, self.refspecs)?,
                };
                let (transport, tips) = (context.transport(), selection.wanted.values().copied());
                transport.copy_pack(path, tips, self.depth, &known, staging)?;
                Ok(selection)
            }
        }
    }

    /// git is asked for the ids that were listed. A server may refuse one whose ref has moved since,
    /// so a failure is followed by another try if the refs have changed.
    fn fetch_with_git(
        &self,
        context: &Context,
        url: &str,
        request: &PackRequest,
        staging: &StagingRepo,
    ) -> Result<Selection> {
        let list = || list_refs(context, self.address, self.refspecs);
        let mut listed = self.listed.clone().map_or_else(list, Ok)?;
        let mut retries = 0..MAX_RETRIES;
        loop {
            let error = match context
                .transport()
                .fetch_listed(url, &listed, request, staging)
            {
                Err(error @ Error::Command(_)) if retries.next().is_some() => error,
                result => return result.map(|()| listed),
            };
            let failed = std::mem::replace(&mut listed, list()?);
            if (&failed.wanted, &failed.tag_objects) == (&listed.wanted, &listed.tag_objects) {
                return Err(error);
            }
        }
    }

    /// Has `transfer` get a pack from a server, and checks it against the refs that it returns.
    fn fetch(
        &self,
        context: &Context,
        known: &Repository,
        staging: &StagingRepo,
        transfer: impl FnOnce(&PackRequest) -> Result<Selection>,
    ) -> Result<Selection> {
        let odb = known.odb()?;
        let listed_tips = self.listed.iter().flat_map(|listed| listed.wanted.values());
        let common_tips = listed_tips.copied().filter(|&id| objects::has(&odb, id));
        let haves = haves::choose(known, &self.previous_tips, common_tips.collect());
        let boundary = match self.depth {
            Some(depth) => shallow::boundary(known, &haves, depth)?,
            None => Vec::new(),
        };
        let request = PackRequest {
            refspecs: self.refspecs,
            depth: self.depth,
            known,
            haves: &haves,
            shallow: &boundary,
        };
        let selection = transfer(&request)?;

        // The connectivity check: this fails if the server has left out any object.
        let received = objects::open(staging.folder())?;
        let tips = selection.wanted.values().copied();
        Walk::new(&received, known, || context.control.step()).run(tips, |_, _| Ok(()))?;
        Ok(selection)
    }
}
