//! The staging repository: a bare repository that an update fills before it publishes it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fs_err as fs;
use git2::Repository;

use crate::git::Result;
use crate::git::fs::{FileStamp, file_stamp, unique_name, write_atomically};
use crate::git::spec::refspec::{HEAD, Refs};

pub(super) const PREFIX: &str = "incoming-";
const PACKS: &str = "objects/pack";

/// A repository that no reader can see yet. Dropping it removes it.
#[derive(Debug)]
pub struct StagingRepo(PathBuf);

impl StagingRepo {
    pub fn create(parent: &Path) -> Result<Self> {
        let staging = Self(parent.join(format!("{PREFIX}{}", unique_name())));
        fs::create_dir(&staging.0)?;
        fs::create_dir_all(staging.packs())?;
        fs::create_dir(staging.0.join("refs"))?;
        fs::write(staging.0.join(HEAD), "ref: refs/heads/unused\n")?;
        fs::write(staging.0.join("config"), "[core]\n\tbare = true\n")?;
        Ok(staging)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The folder of its packs.
    pub fn packs(&self) -> PathBuf {
        self.0.join(PACKS)
    }

    pub fn open(&self) -> Result<Repository> {
        Ok(Repository::open_bare(&self.0)?)
    }

    /// Hard-links the pack `name` of another repository into this one, or copies it if that fails.
    pub fn link_pack(&self, repository: &Path, name: &str) -> Result<()> {
        for file in [format!("{name}.pack"), format!("{name}.idx")] {
            let (from, to) = (repository.join(PACKS).join(&file), self.packs().join(&file));
            if !to.exists() && fs::hard_link(&from, &to).is_err() {
                fs::copy(from, to)?;
            }
        }
        Ok(())
    }

    pub fn link_all_packs(&self, repository: &Path) -> Result<()> {
        let files = pack_files(repository)?;
        let mut names = files.keys().filter_map(|name| name.strip_suffix(".pack"));
        names.try_for_each(|name| self.link_pack(repository, name))
    }

    /// Writes `packed-refs`. Readers take their refs from the manifest: this file only tells a
    /// server which commits we have, and lets an operator inspect the repository with git.
    pub fn write_refs(&self, refs: &Refs) -> Result<()> {
        let mut text = Vec::new();
        for (name, commit) in refs.iter().filter(|(name, _)| *name != HEAD) {
            writeln!(text, "{commit} {name}")?;
        }
        Ok(write_atomically(&self.0.join("packed-refs"), &text)?)
    }
}

impl Drop for StagingRepo {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The name and the stamp of each file in a repository's folder of packs.
pub(super) fn pack_files(repository: &Path) -> io::Result<BTreeMap<String, FileStamp>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(repository.join(PACKS))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        files.insert(name, file_stamp(&entry.metadata()?));
    }
    Ok(files)
}
