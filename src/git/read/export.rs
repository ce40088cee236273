//! winrepo's checkouts. They are outside the cache, in the folders where stock Salt puts them.

use std::io;
use std::path::Path;

use fs_err as fs;
use git2::{Delta, DiffOptions, ErrorCode, IndexAddOption, Oid, Repository, RepositoryInitOptions};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::checkout::{self, Checkout};
use super::filters::Rules;
use super::open_cache::OpenCache;
use crate::git::{Error, Result};
use crate::lock::{Attempt, Lock};

/// Holds the key of the checkout, by which an unchanged one is recognised.
const KEY_FILE: &str = ".git/hotpath-checkout";

/// Atomically replaces `target` with a checkout of `commit`, unless it already is one.
///
/// The checkout has a `.git` with an index and no commits, so that stock Salt can take it over.
pub fn export(cache: &mut OpenCache, commit: Oid, target: &Path) -> Result<()> {
    let checkout = Checkout::plan(&cache.trees, commit, "", Rules::of_host())?;
    let mut checkout = checkout.expect("the root of a commit is a folder");
    let key_line = format!("hotpath-git-checkout 2\n{}\n", checkout.key());
    if fs::read_to_string(target.join(KEY_FILE)).is_ok_and(|found| found == key_line)
        && is_unchanged(target, &checkout.rules) == Ok(true)
    {
        return Ok(());
    }

    let parent = target.parent().unwrap_or(target);
    fs::create_dir_all(parent)?;
    let lock = Lock::new(parent.join(".hotpath-checkout.lk")).global(false);
    let Attempt::Taken(_guard) = lock.acquire()? else {
        return Err(Error::refused("another process is checking it out"));
    };
    let (draft, old) = (parent.join(".hotpath-new"), parent.join(".hotpath-old"));
    let remove_drafts = || [&draft, &old].map(|folder| drop(fs::remove_dir_all(folder)));
    remove_drafts();

    cache.warnings.append(&mut checkout.warnings);
    let mut build = || -> Result<()> {
        checkout::create_folder(&draft)?;
        let mut writer = checkout.writer(&cache.trees)?;
        for (path, node) in checkout.entries() {
            writer.write(&draft, path, node)?;
        }
        cache.warnings.append(&mut writer.warnings);
        // The error is converted, because the reader takes an `Error::Git` for damage to the cache.
        write_index(&draft, &checkout.rules).map_err(|error| Error::refused(error.message()))?;
        fs::write(draft.join(KEY_FILE), &key_line)?;
        keep_untracked(target, &draft, &checkout.rules)?;
        if renameat_with(CWD, &draft, CWD, target, RenameFlags::EXCHANGE).is_err() {
            let _ = fs::rename(target, &old);
            fs::rename(&draft, target)?;
        }
        Ok(())
    };
    let result = build();
    remove_drafts();
    result
}

/// Opens a checkout as a bare repository, and then sets its working tree. That skips libgit2's
/// ownership check, which root would fail in the folder of a master that is not root.
fn open(folder: &Path, rules: &Rules) -> std::result::Result<Repository, git2::Error> {
    let repository = Repository::open_bare(folder.join(".git"))?;
    repository.set_workdir(folder, false)?;
    rules.configure(&repository).map(|()| repository)
}

/// Whether the files match the index, and stock has not checked out a commit since.
fn is_unchanged(folder: &Path, rules: &Rules) -> std::result::Result<bool, git2::Error> {
    let repository = open(folder, rules)?;
    let changes = repository.diff_index_to_workdir(None, None)?.deltas().len();
    Ok(changes == 0 && repository.head().is_err())
}

fn write_index(folder: &Path, rules: &Rules) -> std::result::Result<(), git2::Error> {
    let mut options = RepositoryInitOptions::new();
    match Repository::init_opts(folder, options.external_template(false)) {
        // libgit2 checks the owner only after it has created the repository, so that error is
        // harmless.
        Err(error) if error.code() != ErrorCode::Owner => return Err(error),
        _ => {}
    }
    let repository = open(folder, rules)?;
    let mut index = repository.index()?;
    index.add_all(["*"], IndexAddOption::FORCE, None)?;
    index.write()
}

/// Links the untracked files of `old` into `new`. Operators keep installers beside the package
/// definitions, and stock's checkout leaves those alone.
fn keep_untracked(old: &Path, new: &Path, rules: &Rules) -> io::Result<()> {
    let Ok(repository) = open(old, rules) else {
        return Ok(());
    };
    let mut options = DiffOptions::new();
    options.include_untracked(true).include_ignored(true);
    let Ok(diff) = repository.diff_index_to_workdir(None, Some(&mut options)) else {
        return Ok(());
    };
    let untracked = diff
        .deltas()
        .filter(|delta| matches!(delta.status(), Delta::Untracked | Delta::Ignored))
        .filter_map(|delta| delta.new_file().path());
    for path in untracked {
        let mut parents: Vec<_> = path
            .ancestors()
            .skip(1)
            .map(|parent| new.join(parent))
            .collect();
        parents.reverse();
        if parents.iter().all(|parent| make_folder(parent)) {
            link_all(&old.join(path), &new.join(path.components().as_path()))?;
        }
    }
    Ok(())
}

/// Creates the folder `path`. Returns false if the new commit has a file or a link there, which
/// stays.
fn make_folder(path: &Path) -> bool {
    let _ = checkout::create_folder(path);
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir())
}

/// Hard-links everything under `from` into `to`, except where the name is taken.
fn link_all(from: &Path, to: &Path) -> io::Result<()> {
    if fs::symlink_metadata(from)?.is_dir() {
        if make_folder(to) {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                link_all(&entry.path(), &to.join(entry.file_name()))?;
            }
        }
    } else if fs::symlink_metadata(to).is_err() && fs::hard_link(from, to).is_err() {
        // With `fs.protected_hardlinks`, a user may not link to another user's file.
        fs::copy(from, to)?;
    }
    Ok(())
}
