//! How an update lists and copies a repository, be it on a server or on this machine.

pub mod haves;

use std::collections::HashSet;
use std::path::Path;

use fs_err as fs;
use git2::{Oid, Repository};

use super::address::{Address, Server};
use super::network::{self, Visit};
use super::objects::{self, Walk};
use super::refspec::{Advertisement, Refspecs, Selection};
use super::store::Incoming;
use super::update::Update;
use super::{Depth, Result, local, shallow};

/// What to download, and what is known beforehand.
pub struct Request<'a> {
    pub address: &'a Address,
    pub refspecs: &'a Refspecs,
    pub depth: Option<Depth>,
    /// The remote's refs, if they have been listed. Without them no commit is offered as a `have`.
    pub listed: Option<Selection>,
    /// Commits that we have and on which the new ones may build, the likeliest first.
    pub previous_tips: Vec<Oid>,
}

impl Update<'_> {
    pub fn list(&self, address: &Address, refspecs: &Refspecs) -> Result<Selection> {
        let offer = match address {
            Address::Local(path) => self
                .link
                .watched(|| local::advertisement(&local::open(path)?, refspecs)),
            Address::Network(server) => self.visit(server, |visit| {
                visit.fetch(&objects::empty()?, None, |_| HashSet::new())
            }),
        };
        Ok(refspecs.select(&offer?))
    }

    fn visit<T>(&self, server: &Server, work: impl FnOnce(Visit) -> Result<T>) -> Result<T> {
        let settings = &self.remote.settings;
        let home = match network::locate(&settings.url)? {
            Address::Network(home) => Some(home),
            Address::Local(_) => None,
        };
        work(Visit::new(
            server,
            home.as_ref(),
            &settings.access,
            self.link,
            &self.notices,
        ))
    }

    /// Adds to `incoming` all that the selected refs lead to.
    pub fn download(&self, mut request: Request, incoming: &Incoming) -> Result<Selection> {
        // Opened before the download, it goes on seeing only what was there.
        let before = objects::open(incoming.folder())?;
        let odb = before.odb()?;
        let is_held =
            |listed: &mut Selection| listed.wanted.values().all(|&id| objects::has(&odb, id));
        if let Some(listed) = request.listed.take_if(is_held) {
            return Ok(listed);
        }
        match request.address {
            Address::Local(path) => self.copy(path, request, &before, incoming),
            Address::Network(server) => self.receive(server, &request, &before, incoming),
        }
    }

    fn copy(
        &self,
        path: &Path,
        request: Request,
        before: &Repository,
        incoming: &Incoming,
    ) -> Result<Selection> {
        let selection = match request.listed {
            Some(listed) => listed,
            None => self.list(request.address, request.refspecs)?,
        };
        let source = self.link.watched(|| local::open(path))?;
        let mut walk = Walk::new(&source, before, self.link).with_depth(request.depth);
        let tips = selection.wanted.values().copied();
        // Given the whole repository, the builder would list all its refs again to look for tags.
        let objects_only = Repository::from_odb(source.odb()?)?;
        let mut pack = objects_only.packbuilder()?;
        let insert = |id, path: Option<&str>| Ok(pack.insert_object(id, path)?);
        self.link.watched(|| walk.from(tips, insert))?;
        objects::write(pack, &incoming.packs())?;
        Ok(selection)
    }

    fn receive(
        &self,
        server: &Server,
        request: &Request,
        before: &Repository,
        incoming: &Incoming,
    ) -> Result<Selection> {
        let (refspecs, odb) = (request.refspecs, before.odb()?);
        let advertised = request.listed.iter().flat_map(|it| it.wanted.values());
        let held = advertised.copied().filter(|&id| objects::has(&odb, id));
        let haves = haves::choose(before, &request.previous_tips, held.collect());
        // Tags are peeled here, so a tag object whose commit we have is never asked for.
        let wants = |offer: &Advertisement| {
            let mut asked = HashSet::new();
            let lacking = offer.refs.iter().filter(|&(name, &id)| {
                !objects::has(&odb, id) && refspecs.wants(name) && asked.insert(id)
            });
            lacking.map(|(name, _)| name.clone()).collect()
        };

        // libgit2 offers what the refs lead to. As grafts with no parents, they lead no further.
        let names = haves.iter().map(|&id| (format!("refs/haves/{id}"), id));
        incoming.write_refs(&names.collect())?;
        let info = incoming.folder().join("info");
        fs::create_dir(&info)?;
        write_ids(&info.join("grafts"), &haves)?;
        if let Some(depth) = request.depth {
            let boundary = shallow::boundary(before, &haves, depth)?;
            write_ids(&incoming.folder().join("shallow"), &boundary)?;
        }
        let offer = self
            .visit(server, |it| {
                it.fetch(&incoming.open()?, request.depth, wants)
            })
            .map_err(|error| objects::name_folder(error, &incoming.packs()))?;
        fs::remove_dir_all(info)?;

        // This fails if the server has left anything out.
        let selection = refspecs.select(&offer);
        let after = objects::open(incoming.folder())?;
        let tips = selection.wanted.values().copied();
        Walk::new(&after, before, self.link).from(tips, |_, _| Ok(()))?;
        Ok(selection)
    }
}

fn write_ids(path: &Path, ids: &[Oid]) -> Result<()> {
    let lines: String = ids.iter().map(|id| id.to_string() + "\n").collect();
    Ok(fs::write(path, lines)?)
}
