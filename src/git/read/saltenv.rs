//! One saltenv of the file server: an overlay of one commit from each remote.
//!
//! The first remote that has a path serves it.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use git2::Oid;

use super::linked::LinkedFolders;
use super::listing::Listing;
use super::open_cache::OpenCache;
use super::reader::Reader;
use super::shared::{Detach, SharedReader};
use super::tree::{Node, Target, Trees, is_within, may_be_commit_id};
use crate::git::cache::freshness::FreshnessToken;
use crate::git::cache::manifest::RefKinds;
use crate::git::cache::store::Cache;
use crate::git::config::Settings;
use crate::git::spec::redact::redact;
use crate::git::spec::refspec::HEAD;
use crate::git::{Error, Result};

/// The condition under which a remote makes the saltenv appear in the list of environments.
#[derive(Clone, Debug)]
pub enum Listed {
    Never,
    Always,
    /// If the remote has this branch or tag. With `base_is_head`, its default branch does not
    /// count, because that is served as `base`.
    With {
        name: String,
        base_is_head: bool,
    },
}

/// One remote's share of a saltenv.
pub struct Layer {
    pub settings: Arc<Settings>,
    pub reader: Arc<SharedReader>,
    pub listed: Listed,
    pub kinds: RefKinds,
    /// The ref to serve. `None` if the saltenv is not mapped to a ref of this remote.
    pub reference: Option<String>,
    pub fallback: Option<String>,
    pub root: String,
    pub mountpoint: String,
    /// Whether the running Salt serves a link to a file outside `root`.
    pub links_may_leave_root: bool,
    /// `hotpath_git_list_linked_dirs`.
    pub lists_linked_folders: bool,
}

pub struct Saltenv {
    pub name: String,
    pub layers: Vec<Layer>,
}

/// A file of a saltenv. `path` is where its blob is unpacked.
pub struct Found {
    pub path: PathBuf,
    pub mode: i32,
}

impl Saltenv {
    pub fn find(&self, path: &str) -> Result<Option<Found>> {
        if path.starts_with('/') || path.contains('\0') || path.split('/').any(|name| name == "..")
        {
            return Ok(None);
        }
        let (Some(token), mut exists) = (self.freshness_token(), None) else {
            return Ok(None);
        };
        for layer in &self.layers {
            let Some(below) = layer.below_mountpoint(path) else {
                continue;
            };
            if !self.is_served_by(layer, token, &mut exists)? {
                continue;
            }
            let is_exact = self.needs_exact_commit(layer)?;
            let reader = &mut layer.reader.lock();
            let found = self.read(layer, is_exact, reader, token, |cache, commit| {
                Ok(match layer.find(&cache.trees, commit, below)? {
                    Some(Node::File { blob, mode }) => {
                        let path = cache.unpack(blob, path)?;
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

    /// Lists every path. This walks whole trees, so `runtime` lets other threads run meanwhile.
    pub fn list(&self, runtime: &impl Detach) -> Result<Listing> {
        let (mut all, mut exists) = (Listing::default(), None);
        let Some(token) = self.freshness_token() else {
            return Ok(all);
        };
        for layer in &self.layers {
            if !self.is_served_by(layer, token, &mut exists)? {
                continue;
            }
            let is_exact = self.needs_exact_commit(layer)?;
            let list = |cache: &mut OpenCache, commit| layer.list(cache, commit);
            let read = |reader: &mut Reader| self.read(layer, is_exact, reader, token, list);
            let Some(mut listing) = layer.reader.lend(runtime, read)? else {
                continue;
            };
            if !listing.links.is_empty() {
                let earlier_files: HashSet<_> = all.files.iter().collect();
                listing.links.retain(|path, _| {
                    !earlier_files.contains(path) && !all.links.contains_key(path)
                });
            }
            all.files.append(&mut listing.files);
            all.folders.append(&mut listing.folders);
            all.links.append(&mut listing.links);
        }
        for paths in [&mut all.files, &mut all.folders] {
            paths.sort();
            paths.dedup();
        }
        Ok(all)
    }

    /// Whether any remote lists the saltenv.
    pub fn exists(&self) -> Result<bool> {
        self.freshness_token()
            .map_or(Ok(false), |token| self.is_listed(token))
    }

    /// The shallow caches that may lack the commit whose id is this saltenv's name.
    pub fn too_shallow_caches(&self) -> Result<Vec<&Cache>> {
        let mut caches = Vec::new();
        if self.names_a_commit()? {
            for layer in &self.layers {
                let is_by_name = layer.reference.as_ref() == Some(&self.name);
                let mut reader = layer.reader.lock();
                if is_by_name && reader.may_be_beyond_depth(&self.name, &layer.kinds)? {
                    caches.push(layer.reader.cache());
                }
            }
        }
        Ok(caches)
    }

    fn names_a_commit(&self) -> Result<bool> {
        Ok(may_be_commit_id(&self.name) && !self.exists()?)
    }

    /// One token covers all layers, because their remotes have the same role.
    fn freshness_token(&self) -> Option<FreshnessToken> {
        Some(self.layers.first()?.reader.cache().freshness_token())
    }

    fn is_listed(&self, token: FreshnessToken) -> Result<bool> {
        for layer in &self.layers {
            if layer.lists_saltenv(token)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether to look in `layer`. The saltenv must be listed, unless it may be a commit id, which
    /// never is, or the layer has a fallback, which serves any name. `exists` memoises the listing.
    fn is_served_by(
        &self,
        layer: &Layer,
        token: FreshnessToken,
        exists: &mut Option<bool>,
    ) -> Result<bool> {
        if layer.fallback.is_some() || self.name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(!self.name.is_empty());
        }
        Ok(match *exists {
            Some(known) => known,
            None => *exists.insert(self.is_listed(token)?),
        })
    }

    /// Whether the saltenv names a commit, which the layer's fallback must not replace just because
    /// it has not been fetched yet. This locks the readers, so call it before you borrow one.
    fn needs_exact_commit(&self, layer: &Layer) -> Result<bool> {
        Ok(layer.reference.is_some() && layer.fallback.is_some() && self.names_a_commit()?)
    }

    /// Runs `read` on the commit of the layer's ref or fallback. `reader` is the layer's own.
    fn read<T>(
        &self,
        layer: &Layer,
        is_exact: bool,
        reader: &mut Reader,
        token: FreshnessToken,
        mut read: impl FnMut(&mut OpenCache, Oid) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let Some(reference) = &layer.reference else {
            return Ok(None);
        };
        let result = reader.read_with_token(token, |cache| {
            let mut commit = cache.commit(reference, &layer.kinds, *reference != self.name)?;
            if let (None, Some(fallback)) = (commit, &layer.fallback)
                && !(is_exact && cache.may_be_beyond_depth(reference, &layer.kinds)?)
            {
                commit = cache.commit(fallback, &layer.kinds, true)?;
            }
            commit.map_or(Ok(None), |commit| read(cache, commit))
        });
        let url = &layer.settings.url;
        result.map_err(|error| Error::Refused(format!("cannot read {}: {error}", redact(url))))
    }
}

impl Layer {
    fn lists_saltenv(&self, token: FreshnessToken) -> Result<bool> {
        let Listed::With { name, base_is_head } = &self.listed else {
            return Ok(matches!(self.listed, Listed::Always));
        };
        let found =
            self.reader
                .lock()
                .read_with_token(token, |OpenCache { manifest, .. }| {
                    Ok(
                        if *base_is_head && manifest.default_branch.as_ref() == Some(name) {
                            None
                        } else if name == HEAD && *base_is_head {
                            manifest.resolve_qualified(HEAD)
                        } else {
                            self.kinds
                                .iter()
                                .find_map(|kind| manifest.resolve(kind, name))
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

    /// The tree and the canonical path of the root. As in stock, a link cannot be the root: whoever
    /// can push could point it at any folder of the repository.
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

    /// Resolves `path` under the root. A link may leave the root only where stock Salt allows that.
    fn find(&self, trees: &Trees, commit: Oid, path: &str) -> Result<Option<Node>> {
        let full_path = [&self.root, "/", path].concat();
        let Some(target) = trees.resolve(commit, full_path.as_bytes())?.found() else {
            return Ok(None);
        };
        if !target.followed_link || self.stays_in_root(trees, commit, path)? {
            Ok(Some(target.node))
        } else if self.links_may_leave_root {
            trees.resolve_lexically(commit, full_path.as_bytes())
        } else {
            Ok(None)
        }
    }

    /// Whether every prefix of `path` resolves to something inside the root.
    fn stays_in_root(&self, trees: &Trees, commit: Oid, path: &str) -> Result<bool> {
        let Some((_, root)) = self.root(trees, commit)? else {
            return Ok(false);
        };
        let mut prefix = self.root.clone();
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            prefix.extend(["/", name]);
            let target = trees.resolve(commit, prefix.as_bytes())?.found();
            if !target.is_some_and(|target| is_within(&target.path, &root)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn list(&self, cache: &mut OpenCache, commit: Oid) -> Result<Option<Listing>> {
        let OpenCache {
            trees, warnings, ..
        } = cache;
        let Some((root, root_path)) = self.root(trees, commit)? else {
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
        if self.lists_linked_folders && !listing.links.is_empty() {
            let linked = LinkedFolders::find(trees, commit, root, &root_path)?;
            linked.add_to(&mut listing, &self.mountpoint, warnings);
        }
        Ok(Some(listing))
    }
}
