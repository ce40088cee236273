//! winrepo's checkouts, which lie outside the cache, where stock puts them.

use std::io;
use std::path::Path;

use fs_err as fs;
use git2::{Delta, DiffOptions, ErrorCode, IndexAddOption, Oid, Repository, RepositoryInitOptions};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::checkout::{self, Checkout};
use super::filters::Rules;
use super::view::Edition;
use super::{Error, Result};
use crate::lock::{Attempt, Lock};

const MARK_FILE: &str = ".git/hotpath-checkout";

/// Swaps a checkout of `commit` in for `target`, unless `target` is one already.
///
/// It has a `.git` with an index and no commits, so that stock Salt can carry on from it.
pub fn export(edition: &mut Edition, commit: Oid, target: &Path) -> Result<()> {
    let checkout = Checkout::plan(&edition.trees, commit, "", Rules::of_host())?;
    let mut checkout = checkout.expect("the top is a folder");
    let mark = format!("hotpath-git-checkout 2\n{}\n", checkout.key());
    if fs::read_to_string(target.join(MARK_FILE)).is_ok_and(|found| found == mark)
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

    edition.warnings.append(&mut checkout.warnings);
    let mut build = || -> Result<()> {
        checkout::create_folder(&draft)?;
        let mut writer = checkout.writer(&edition.trees)?;
        for (path, node) in checkout.entries() {
            writer.write(&draft, path, node)?;
        }
        edition.warnings.append(&mut writer.warnings);
        // An error of git's would be taken for damage to our cache.
        write_index(&draft, &checkout.rules).map_err(|error| Error::refused(error.message()))?;
        fs::write(draft.join(MARK_FILE), &mark)?;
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

/// Opening it as bare skips libgit2's check of its owner, which root fails in a master's folder.
fn open(folder: &Path, rules: &Rules) -> std::result::Result<Repository, git2::Error> {
    let repository = Repository::open_bare(folder.join(".git"))?;
    repository.set_workdir(folder, false)?;
    rules.configure(&repository).map(|()| repository)
}

/// Whether no file has been changed, and stock has checked nothing out.
fn is_unchanged(folder: &Path, rules: &Rules) -> std::result::Result<bool, git2::Error> {
    let repository = open(folder, rules)?;
    let changes = repository.diff_index_to_workdir(None, None)?.deltas().len();
    Ok(changes == 0 && repository.head().is_err())
}

fn write_index(folder: &Path, rules: &Rules) -> std::result::Result<(), git2::Error> {
    let mut options = RepositoryInitOptions::new();
    match Repository::init_opts(folder, options.external_template(false)) {
        // The check of the owner comes once the repository has been made.
        Err(error) if error.code() != ErrorCode::Owner => return Err(error),
        _ => {}
    }
    let repository = open(folder, rules)?;
    let mut index = repository.index()?;
    index.add_all(["*"], IndexAddOption::FORCE, None)?;
    index.write()
}

/// Operators keep installers beside the definitions, and stock's checkout leaves those alone.
fn keep_untracked(old: &Path, new: &Path, rules: &Rules) -> io::Result<()> {
    let Ok(repository) = open(old, rules) else {
        return Ok(());
    };
    let mut options = DiffOptions::new();
    options.include_untracked(true).include_ignored(true);
    let Ok(diff) = repository.diff_index_to_workdir(None, Some(&mut options)) else {
        return Ok(());
    };
    let untracked = (diff.deltas())
        .filter(|it| matches!(it.status(), Delta::Untracked | Delta::Ignored))
        .filter_map(|it| it.new_file().path());
    for path in untracked {
        let mut parents: Vec<_> = path.ancestors().skip(1).map(|it| new.join(it)).collect();
        parents.reverse();
        if parents.iter().all(|it| make_folder(it)) {
            link_all(&old.join(path), &new.join(path.components().as_path()))?;
        }
    }
    Ok(())
}

/// Returns whether `path` is a folder now. If the new commit has a file or a link there, it wins.
fn make_folder(path: &Path) -> bool {
    let _ = checkout::create_folder(path);
    fs::symlink_metadata(path).is_ok_and(|it| it.is_dir())
}

/// Gives all under `from` a second name under `to`, where that name is free.
fn link_all(from: &Path, to: &Path) -> io::Result<()> {
    if fs::symlink_metadata(from)?.is_dir() {
        if make_folder(to) {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                link_all(&entry.path(), &to.join(entry.file_name()))?;
            }
        }
    } else if fs::symlink_metadata(to).is_err() && fs::hard_link(from, to).is_err() {
        // Linux lets no user link to another's file.
        fs::copy(from, to)?;
    }
    Ok(())
}
