//! A sparse checkout of one commit: the plan of its files, and the writer that puts them on disk.
//!
//! A [`Checkout`] has one root folder and the targets of the symlinks in it. Each is at its path in
//! the repository, so no link needs to be rewritten.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use fs_err::os::unix::fs::{OpenOptionsExt, symlink};
use git2::Oid;

use super::filters::{ATTRIBUTES, Filters, Rules};
use super::tree::{self, Node, Resolved, Trees};
use crate::git::error::with_path;
use crate::git::spec::digest;
use crate::git::{Error, Result};

/// How far a new file's modification time is set back. File times are coarse, so a change right
/// after the write would otherwise leave the time as it is, and go unnoticed.
const BACKDATE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Checkout {
    /// By path in the repository. In this order each folder comes before its contents.
    entries: BTreeMap<Vec<u8>, Node>,
    pub rules: Rules,
    pub warnings: Vec<String>,
}

impl Checkout {
    /// Lists what to write. Returns `None` if `root` is not a folder in the commit.
    pub fn plan(trees: &Trees, commit: Oid, root: &str, rules: Rules) -> Result<Option<Self>> {
        let mut checkout = Self {
            entries: BTreeMap::new(),
            rules,
            warnings: Vec::new(),
        };
        if !trees.resolve(commit, root.as_bytes())?.is_folder() {
            return Ok(None);
        }
        let (mut pending, mut walked) = (vec![root.as_bytes().to_vec()], Vec::new());
        while let Some(start) = pending.pop() {
            let mut steps = Vec::new();
            let on_step = |path: &[u8], node| steps.push((path.to_vec(), node));
            let end = trees.resolve_visiting(commit, &start, on_step)?;
            if matches!(end, Resolved::Outside) {
                let start = as_path(&start).display();
                let warning =
                    format!("the link \"{start}\" is left out: it leads out of the repository");
                checkout.warnings.push(warning);
                continue;
            }
            // The path ends inside the repository, so every link on it stays inside too.
            for (path, node) in steps {
                checkout.add(path, node)?;
            }
            if let Resolved::Found(end) = end
                && let Node::Folder(tree) = end.node
                && !walked
                    .iter()
                    .any(|folder: &Vec<u8>| tree::is_within(&end.path, folder))
            {
                trees.walk(tree, &end.path, |path, node| {
                    if matches!(node, Node::Link(_)) {
                        pending.push(path.to_vec());
                        return Ok(());
                    }
                    checkout.add(path.to_vec(), node)
                })?;
                walked.push(end.path);
            }
        }
        checkout.find_attributes(trees, commit)?;
        Ok(Some(checkout))
    }

    /// Refuses a tree that has one path twice. With a link and a folder of the same name, it could
    /// make us write through the link.
    fn add(&mut self, path: Vec<u8>, node: Node) -> Result<()> {
        if self.entries.get(&path).is_some_and(|known| *known != node) {
            let path = as_path(&path).display();
            return Err(Error::Refused(format!(
                "the commit has the path \"{path}\" twice"
            )));
        }
        self.entries.insert(path, node);
        Ok(())
    }

    fn find_attributes(&mut self, trees: &Trees, commit: Oid) -> Result<()> {
        let top = (&Vec::new(), &Node::Folder(trees.root_tree(commit)?));
        for (path, node) in self.entries.iter().chain([top]) {
            if let Node::Folder(tree) = *node
                && let Some(Node::File { blob, .. }) = trees.child(tree, ATTRIBUTES.as_bytes())?
            {
                self.rules.attributes.insert(as_path(path).into(), blob);
            }
        }
        Ok(())
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Path, Node)> {
        self.entries
            .iter()
            .map(|(path, node)| (as_path(path), *node))
    }

    /// A key for everything that decides one entry's content and mode on disk.
    pub fn entry_key(&self, path: &Path, node: Node) -> String {
        match node {
            Node::Folder(_) | Node::Submodule => "folder".into(),
            Node::Link(id) => format!("link:{id}"),
            Node::File { blob, mode } => {
                digest::short_hash(format!("{blob} {mode} {}", self.rules.key(path)))
            }
        }
    }

    /// A hash that two checkouts share only if they have the same files on disk.
    pub fn key(&self) -> String {
        let mut text = Vec::new();
        for (path, node) in self.entries() {
            text.extend(path.as_os_str().as_bytes());
            text.push(0);
            text.extend(self.entry_key(path, node).as_bytes());
            text.push(0);
        }
        digest::short_hash(&text)
    }

    pub fn writer(&self, trees: &Trees) -> Result<Writer<'_>> {
        Ok(Writer {
            filters: Filters::new(&self.rules, trees.reopen()?)?,
            warnings: Vec::new(),
        })
    }
}

/// Writes a checkout's entries. It only creates: it follows no link and replaces nothing.
pub struct Writer<'a> {
    filters: Filters<'a>,
    pub warnings: Vec<String>,
}

impl Writer<'_> {
    /// Writes the entry that has `path` in the repository, under the folder `top`.
    pub fn write(&mut self, top: &Path, path: &Path, node: Node) -> Result<()> {
        let target = top.join(path);
        match node {
            Node::Folder(_) | Node::Submodule => create_folder(&target)?,
            Node::Link(id) => symlink(as_path(self.filters.blob(id)?.content()), &target)?,
            Node::File { blob, mode } => {
                let blob = self.filters.blob(blob)?;
                let warning = tree::lfs_warning(&path.to_string_lossy(), blob.content());
                self.warnings.extend(warning);
                let mut options = fs_err::File::options();
                options.write(true).create_new(true);
                let mut file = options.mode(mode.cast_unsigned() & 0o777).open(&target)?;
                let converted = self.filters.apply(&blob, path)?;
                file.write_all(converted.as_deref().unwrap_or(blob.content()))?;
                // On NFS this also flushes the file, and so reports a full disk.
                file.set_modified(SystemTime::now() - BACKDATE)?;
            }
        }
        Ok(())
    }
}

/// Creates a folder with the mode that git's checkout would give it.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let created = DirBuilder::new().mode(0o755).create(path);
    created.map_err(|error| with_path(path, &error))
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
