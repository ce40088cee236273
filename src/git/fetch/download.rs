//! Fills a staging repository: chooses what to ask a transport for, and checks what it delivers.

use git2::{Oid, Repository};

use super::context::Context;
use super::{haves, shallow};
use crate::git::Result;
use crate::git::cache::objects::{self, Walk};
use crate::git::cache::staging::StagingRepo;
use crate::git::config::Depth;
use crate::git::net::PackRequest;
use crate::git::spec::refspec::{Refspecs, Selection};
use crate::git::spec::url::{Address, Server};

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
            Address::Network(server) => self.fetch(context, server, &known, staging),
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

    fn fetch(
        &self,
        context: &Context,
        server: &Server,
        known: &Repository,
        staging: &StagingRepo,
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
        let advertised = context.transport().fetch_pack(server, &request, staging)?;
        let selection = self.refspecs.select(&advertised);

        // The connectivity check: this fails if the server has left out any object.
        let received = objects::open(staging.folder())?;
        let tips = selection.wanted.values().copied();
        Walk::new(&received, known, || context.control.step()).run(tips, |_, _| Ok(()))?;
        Ok(selection)
    }
}
