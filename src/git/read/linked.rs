//! Adds what lies behind links to folders to a listing, for `hotpath_git_list_linked_dirs`.
//!
//! A link that gitfs follows stays inside the root. So one walk of the root finds every entry, and
//! a link only repeats a range of them under another name.

use std::collections::HashSet;
use std::ops::Range;

use git2::Oid;

use super::listing::Listing;
use super::tree::{
    MAX_ENTRIES, MAX_LINKS, MAX_PATH_LENGTH, Node, Resolved, Trees, is_within, join,
};
use crate::git::Result;

/// An entry under the root. Its path is relative to the root.
struct Entry {
    path: Vec<u8>,
    kind: Kind,
    /// A link's target, as it is written.
    link_text: Option<String>,
    /// How many links it takes to reach the file or folder.
    hops: u32,
}

/// What an entry is once links are followed.
#[derive(PartialEq)]
enum Kind {
    File,
    Folder,
    /// A link to the folder that has this path.
    Linked(Vec<u8>),
    Dangling,
    /// A link that leaves the root, or a submodule that is not fetched.
    Unserved,
}

struct FolderLink {
    /// Its index in `entries`.
    entry: usize,
    /// The length of the target's path, with its final slash.
    target_length: usize,
    /// What the target holds, as indexes of `entries` and of `links`.
    entries: Range<usize>,
    links: Range<usize>,
}

/// The entries under a root and its links to folders, both sorted by path.
pub struct LinkedFolders {
    entries: Vec<Entry>,
    links: Vec<FolderLink>,
}

impl LinkedFolders {
    /// `root` is the canonical path of `tree` in `commit`.
    pub fn find(trees: &Trees, commit: Oid, tree: Oid, root: &[u8]) -> Result<Self> {
        let mut entries = Vec::new();
        trees.walk(tree, b"", |path, node| {
            let (mut link_text, mut hops) = (None, 0);
            let kind = match node {
                Node::File { .. } => Kind::File,
                Node::Folder(_) => Kind::Folder,
                Node::Submodule => Kind::Unserved,
                Node::Link(id) => {
                    link_text = Some(String::from_utf8_lossy(trees.blob(id)?.content()).into());
                    let count = |_: &[u8], node| hops += u32::from(matches!(node, Node::Link(_)));
                    let full_path = [root, b"/", path].concat();
                    link_kind(trees.resolve_visiting(commit, &full_path, count)?, root)
                }
            };
            entries.push(Entry {
                path: path.to_vec(),
                kind,
                link_text,
                hops,
            });
            Ok(())
        })?;
        entries.sort_by(|one, other| one.path.cmp(&other.path));

        let mut links = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            if let Kind::Linked(target) = &entry.kind {
                let prefix = with_slash(target);
                let start = entries.partition_point(|entry| entry.path < prefix);
                let count =
                    entries[start..].partition_point(|entry| entry.path.starts_with(&prefix));
                links.push(FolderLink {
                    entry: index,
                    target_length: prefix.len(),
                    entries: start..start + count,
                    links: 0..0,
                });
            }
        }
        let positions: Vec<_> = links.iter().map(|link| link.entry).collect();
        let first_from = |entry| positions.partition_point(|&position| position < entry);
        for link in &mut links {
            link.links = first_from(link.entries.start)..first_from(link.entries.end);
        }
        Ok(Self { entries, links })
    }

    /// Turns each link to a folder in `listing` into a folder with its contents.
    ///
    /// If that would pass the limit, nothing is added: `file.recurse` with `clean` would take a
    /// partial folder for the whole, and delete the rest.
    pub fn add_to(&self, listing: &mut Listing, mountpoint: &str, warnings: &mut Vec<String>) {
        let all_links = 0..self.links.len();
        let mut count = self.entries.len();
        let fits = self.follow(all_links.clone(), &mut Vec::new(), 0, &mut |chain, _| {
            count += chain.last().map_or(0, |link| link.entries.len());
            count <= MAX_ENTRIES
        });
        if !fits {
            warnings.push(format!(
                "the files behind links to folders are not listed, since that would make over \
                 {MAX_ENTRIES} entries"
            ));
            return;
        }

        let mountpoint = with_slash(mountpoint.as_bytes());
        let path_of = |link: &FolderLink| listed_path(&mountpoint, &self.entries[link.entry].path);
        let folder_links: HashSet<_> = self.links.iter().filter_map(path_of).collect();
        listing.files.retain(|path| !folder_links.contains(path));
        listing.folders.extend(folder_links);
        self.follow(all_links, &mut Vec::new(), 0, &mut |chain, hops| {
            self.add_behind(chain, hops, &mountpoint, listing);
            true
        });
    }

    /// Visits each chain of links that continues `chain` with one of `links`, with the number of
    /// hops that it takes. Stops, and returns false, once `visit` does.
    ///
    /// A link whose target holds a link of the chain is a loop, and is not followed.
    fn follow<'a>(
        &'a self,
        links: Range<usize>,
        chain: &mut Vec<&'a FolderLink>,
        hops: u32,
        visit: &mut impl FnMut(&[&FolderLink], u32) -> bool,
    ) -> bool {
        self.links[links].iter().all(|link| {
            let hops = hops + self.entries[link.entry].hops;
            chain.push(link);
            let is_loop = chain.iter().any(|step| link.entries.contains(&step.entry));
            let goes_on = is_loop
                || hops > MAX_LINKS
                || (visit(chain, hops) && self.follow(link.links.clone(), chain, hops, visit));
            chain.pop();
            goes_on
        })
    }

    /// Lists the contents of the folder that `chain` leads to.
    fn add_behind(&self, chain: &[&FolderLink], hops: u32, top: &[u8], listing: &mut Listing) {
        let (mut prefix, mut skipped, mut contents) = (top.to_vec(), 0, 0..0);
        for link in chain {
            prefix.extend(with_slash(&self.entries[link.entry].path[skipped..]));
            (skipped, contents) = (link.target_length, link.entries.clone());
        }
        for entry in &self.entries[contents] {
            let is_reachable = entry.kind != Kind::Unserved && hops + entry.hops <= MAX_LINKS;
            let Some(path) = listed_path(&prefix, &entry.path[skipped..]).filter(|_| is_reachable)
            else {
                continue;
            };
            if let Some(text) = &entry.link_text {
                listing.links.insert(path.clone(), text.clone());
            }
            match entry.kind {
                Kind::File => listing.files.push(path),
                Kind::Folder | Kind::Linked(_) => listing.folders.push(path),
                Kind::Dangling | Kind::Unserved => {}
            }
        }
    }
}

fn link_kind(resolved: Resolved, root: &[u8]) -> Kind {
    match resolved {
        Resolved::Found(target) if is_within(&target.path, root) => match target.node {
            Node::File { .. } => Kind::File,
            Node::Folder(_) => {
                let below_root = target.path.get(with_slash(root).len()..);
                Kind::Linked(below_root.unwrap_or_default().to_vec())
            }
            Node::Link(_) | Node::Submodule => Kind::Unserved,
        },
        Resolved::Missing => Kind::Dangling,
        Resolved::Found(_) | Resolved::Outside => Kind::Unserved,
    }
}

/// What the paths under `folder` start with.
fn with_slash(folder: &[u8]) -> Vec<u8> {
    join(folder, b"")
}

/// `None` if no listing can hold the path.
fn listed_path(prefix: &[u8], rest: &[u8]) -> Option<String> {
    let path = String::from_utf8([prefix, rest].concat()).ok()?;
    (path.len() < MAX_PATH_LENGTH).then_some(path)
}
