//! One saltenv of the file server: a commit of each remote, the first with a path winning it.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use git2::Oid;

use super::manifest::RefKinds;
use super::refspec::HEAD;
use super::store::Epoch;
use super::tree::{Node, Target, Trees, is_within, may_be_commit_id};
use super::view::Edition;
use super::{Error, Remote, Result, redact};

/// When a remote makes the saltenv exist.
#[derive(Clone, Debug)]
pub enum Listed {
    Never,
    Always,
    /// If it has this branch or tag, unless that is its default branch and serves as `base`.
    With {
        name: String,
        base_is_head: bool,
    },
}

/// What one remote gives to a saltenv.
pub struct Layer {
    pub remote: Arc<Remote>,
    pub listed: Listed,
    pub kinds: RefKinds,
    /// Nothing, if the saltenv is not mapped to a ref of this remote.
    pub reference: Option<String>,
    pub fallback: Option<String>,
    pub root: String,
    pub mountpoint: String,
    /// Whether the running Salt serves a link to a file outside `root`.
    pub links_may_leave_root: bool,
}

pub struct Saltenv {
    pub name: String,
    pub layers: Vec<Layer>,
}

pub struct Found {
    pub path: PathBuf,
    pub mode: i32,
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
    pub links: BTreeMap<String, String>,
}

impl Saltenv {
    pub fn find(&self, path: &str) -> Result<Option<Found>> {
        if path.starts_with('/') || path.contains('\0') || path.split('/').any(|it| it == "..") {
            return Ok(None);
        }
        let (Some(epoch), mut exists) = (self.epoch(), None) else {
            return Ok(None);
        };
        for layer in &self.layers {
            let Some(below) = layer.below_mountpoint(path) else {
                continue;
            };
            if !self.is_served_by(layer, epoch, &mut exists)? {
                continue;
            }
            let found = self.read(layer, epoch, |edition, commit| {
                Ok(match layer.find(&edition.trees, commit, below)? {
                    Some(Node::File { blob, mode }) => {
                        let path = edition.unpack(blob, path)?;
                        Some(Found { path, mode })
                    }
                    _ => None,
                })
            })?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    pub fn list(&self) -> Result<Listing> {
        let (mut all, mut exists) = (Listing::default(), None);
        let Some(epoch) = self.epoch() else {
            return Ok(all);
        };
        for layer in &self.layers {
            if !self.is_served_by(layer, epoch, &mut exists)? {
                continue;
            }
            let Some(mut one) =
                self.read(layer, epoch, |edition, commit| layer.list(edition, commit))?
            else {
                continue;
            };
            if !one.links.is_empty() {
                let hiding: HashSet<_> = all.files.iter().collect();
                one.links.retain(|path, _| !hiding.contains(path));
            }
            all.files.append(&mut one.files);
            all.folders.append(&mut one.folders);
            all.links.append(&mut one.links);
        }
        for paths in [&mut all.files, &mut all.folders] {
            paths.sort();
            paths.dedup();
        }
        Ok(all)
    }

    /// Whether any remote makes the saltenv exist.
    pub fn exists(&self) -> Result<bool> {
        self.epoch()
            .map_or(Ok(false), |epoch| self.exists_in(epoch))
    }

    /// The remotes whose depth may hide the commit that this saltenv names.
    pub fn cut_short(&self) -> Result<Vec<&Remote>> {
        let mut remotes = Vec::new();
        if self.names_a_commit()? {
            for layer in &self.layers {
                let is_by_name = layer.reference.as_ref() == Some(&self.name);
                if is_by_name && layer.remote.view().may_hide(&self.name, &layer.kinds)? {
                    remotes.push(&*layer.remote);
                }
            }
        }
        Ok(remotes)
    }

    fn names_a_commit(&self) -> Result<bool> {
        Ok(may_be_commit_id(&self.name) && !self.exists()?)
    }

    /// All layers are of one role.
    fn epoch(&self) -> Option<Epoch> {
        Some(self.layers.first()?.remote.store.epoch())
    }

    fn exists_in(&self, epoch: Epoch) -> Result<bool> {
        for layer in &self.layers {
            if layer.lists(epoch)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A commit id is never listed, and a remote with a fallback serves any name.
    fn is_served_by(&self, layer: &Layer, epoch: Epoch, exists: &mut Option<bool>) -> Result<bool> {
        if layer.fallback.is_some() || self.name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(!self.name.is_empty());
        }
        Ok(match *exists {
            Some(known) => known,
            None => *exists.insert(self.exists_in(epoch)?),
        })
    }

    fn read<T>(
        &self,
        layer: &Layer,
        epoch: Epoch,
        mut read: impl FnMut(&mut Edition, Oid) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let Some(reference) = &layer.reference else {
            return Ok(None);
        };
        // The fallback stands in for what does not exist, not for what has yet to come.
        let is_id = layer.fallback.is_some() && self.names_a_commit()?;
        let result = layer.remote.view().read_in(epoch, |edition| {
            let mut commit = edition.commit(reference, &layer.kinds, *reference != self.name)?;
            if let (None, Some(fallback)) = (commit, &layer.fallback)
                && !(is_id && edition.may_hide(reference, &layer.kinds)?)
            {
                commit = edition.commit(fallback, &layer.kinds, true)?;
            }
            commit.map_or(Ok(None), |commit| read(edition, commit))
        });
        let url = &layer.remote.settings.url;
        result.map_err(|error| Error::Refused(format!("cannot read {}: {error}", redact(url))))
    }
}

impl Layer {
    fn lists(&self, epoch: Epoch) -> Result<bool> {
        let Listed::With { name, base_is_head } = &self.listed else {
            return Ok(matches!(self.listed, Listed::Always));
        };
        let found = self
            .remote
            .view()
            .read_in(epoch, |Edition { manifest, .. }| {
                Ok(
                    if *base_is_head && manifest.default_branch.as_ref() == Some(name) {
                        None
                    } else if name == HEAD && *base_is_head {
                        manifest.spelled_out(HEAD)
                    } else {
                        self.kinds
                            .iter()
                            .find_map(|kind| manifest.named(kind, name))
                    },
                )
            })?;
        Ok(found.is_some())
    }

    fn below_mountpoint<'a>(&self, path: &'a str) -> Option<&'a str> {
        match self.mountpoint.as_str() {
            "" => Some(path),
            mountpoint => path.strip_prefix(mountpoint)?.strip_prefix('/'),
        }
    }

    /// The tree and the plain path of the root. As in stock, a link does not count as one:
    /// whoever can push could point it at any folder of the repository.
    fn root(&self, trees: &Trees, commit: Oid) -> Result<Option<(Oid, Vec<u8>)>> {
        Ok(match trees.resolve(commit, self.root.as_bytes())?.found() {
            Some(Target {
                node: Node::Folder(tree),
                path,
                followed_link: false,
            }) => Some((tree, path)),
            _ => None,
        })
    }

    /// What `path` under the root stands for. It leaves the root only where stock's would.
    fn find(&self, trees: &Trees, commit: Oid, path: &str) -> Result<Option<Node>> {
        let full_path = [&self.root, "/", path].concat();
        let Some(target) = trees.resolve(commit, full_path.as_bytes())?.found() else {
            return Ok(None);
        };
        if !target.followed_link || self.stays_in_root(trees, commit, path)? {
            Ok(Some(target.node))
        } else if self.links_may_leave_root {
            trees.resolve_by_text(commit, full_path.as_bytes())
        } else {
            Ok(None)
        }
    }

    /// Whether `path` ends in the root after each of its names.
    fn stays_in_root(&self, trees: &Trees, commit: Oid, path: &str) -> Result<bool> {
        let Some((_, root)) = self.root(trees, commit)? else {
            return Ok(false);
        };
        let mut so_far = self.root.clone();
        for name in path.split('/').filter(|it| !matches!(*it, "" | ".")) {
            so_far.extend(["/", name]);
            let target = trees.resolve(commit, so_far.as_bytes())?.found();
            if !target.is_some_and(|it| is_within(&it.path, &root)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn list(&self, edition: &mut Edition, commit: Oid) -> Result<Option<Listing>> {
        let Edition {
            trees, warnings, ..
        } = edition;
        let Some((root, _)) = self.root(trees, commit)? else {
            if trees.resolve(commit, self.root.as_bytes())?.is_folder() {
                let root = &self.root;
                warnings.push(format!(
                    "nothing is served from the root {root:?}, since it is a link or a submodule"
                ));
            }
            return Ok(None);
        };
        let mut listing = Listing::default();
        if !self.mountpoint.is_empty() {
            listing.folders.push(self.mountpoint.clone());
        }
        trees.walk(root, self.mountpoint.as_bytes(), |path, node| {
            let Ok(path) = str::from_utf8(path) else {
                let path = path.escape_ascii();
                warnings.push(format!("\"{path}\" is left out: Salt needs names in UTF-8"));
                return Ok(());
            };
            match node {
                Node::Folder(_) => listing.folders.push(path.to_owned()),
                Node::File { .. } => listing.files.push(path.to_owned()),
                Node::Submodule => {}
                Node::Link(id) => {
                    let target = String::from_utf8_lossy(trees.blob(id)?.content()).into_owned();
                    listing.links.insert(path.to_owned(), target);
                    listing.files.push(path.to_owned());
                }
            }
            Ok(())
        })?;
        Ok(Some(listing))
    }
}
