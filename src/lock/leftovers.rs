//! What a dead holder leaves in a repository: git commands that run on, and git's own lock files.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Signal;

use super::command::Work;
use super::holder::LOCAL_SKEW;
use super::process::Process;
use super::{POLL, Pause, SETTLE};

/// How old one of git's lock files must be, to be removed though no holder is known to have died.
const OLD: Duration = Duration::from_secs(10);

/// How many times to look whether a signalled command has ended.
const EXIT_POLLS: u32 = 40;

/// Which of git's lock files can have no living owner among Salt's processes.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    All,
    /// Those of our own kind of work.
    Own,
    OwnAndOld,
}

/// One of git's lock files, as it was when we found it.
#[derive(Debug)]
pub struct Leftover {
    path: PathBuf,
    /// Relative to the git folder.
    name: PathBuf,
    metadata: Metadata,
}

impl Leftover {
    fn work(&self) -> Work {
        Work::that_locks(&self.name)
    }

    fn age(&self) -> Duration {
        let written = self.metadata.modified().ok();
        written.and_then(|at| at.elapsed().ok()).unwrap_or_default()
    }

    fn is_unchanged(&self) -> bool {
        let identity = |of: &Metadata| (of.ino(), of.ctime(), of.ctime_nsec());
        fs::symlink_metadata(&self.path).is_ok_and(|now| identity(&now) == identity(&self.metadata))
    }
}

/// What became of the lock files that could have no owner among Salt's processes.
#[derive(Debug, Default)]
pub struct Tidied {
    pub removed: Vec<PathBuf>,
    /// Those that are in the way of our own work, each with the pid of a git that may own it.
    pub kept: Vec<(PathBuf, i32)>,
}

#[derive(Clone, Debug)]
pub struct Repository {
    git_dir: PathBuf,
    /// The folder of Salt's lock files. Under gitcli it is the working tree, and git moves into it.
    lock_folder: Option<PathBuf>,
    work: Work,
}

impl Repository {
    pub fn new(git_dir: PathBuf, lock: &Path, work: Work) -> Self {
        Self {
            git_dir,
            lock_folder: lock.parent().map(Path::to_owned),
            work,
        }
    }

    pub fn other_lock_name(&self) -> &'static str {
        match self.work {
            Work::Update => Work::Checkout.lock_name(),
            Work::Checkout => Work::Update.lock_name(),
        }
    }

    /// Ends the git commands that a dead holder started, and their helpers. Left alone, they would
    /// work beside the next holder, or hang for ever.
    ///
    /// Salt reads each command's errors from a pipe, so the kernel can tell us which have lost
    /// their Salt. Parentage cannot: `nohup`, a subreaper and a container's first process blur it.
    pub fn end_orphans(&self, pause: Pause) -> io::Result<()> {
        let all = Process::all();
        let mut doomed: Vec<_> = self
            .working_here(&all)
            .filter(|it| it.command().is_part_of(self.work) && it.is_unheard())
            .collect();
        let mut next = 0;
        while let Some(&parent) = doomed.get(next) {
            let children = all.iter().filter(|child| child.parent == parent.pid);
            doomed.extend(children.filter(|child| child.session == parent.session));
            next += 1;
        }
        for signal in [Signal::TERM, Signal::KILL] {
            for process in &doomed {
                process.signal(signal);
            }
            for _ in 0..EXIT_POLLS {
                if !doomed.iter().any(|process| process.is_running()) {
                    return Ok(());
                }
                pause(POLL)?;
            }
        }
        Ok(())
    }

    /// Lists git's lock files. What cannot be read is left for git to complain of.
    pub fn leftovers(&self) -> Vec<Leftover> {
        let mut found = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let entries = fs::read_dir(self.git_dir.join(&folder));
            for entry in entries.into_iter().flatten().flatten() {
                let name = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.extend(may_have_locks(&name).then_some(name));
                } else if is_git_lock(&name) {
                    found.extend(entry.metadata().map(|metadata| Leftover {
                        path: entry.path(),
                        name,
                        metadata,
                    }));
                }
            }
        }
        found
    }

    /// Removes those of `found` that are in `scope` and that nobody is using.
    ///
    /// A retry can come with each pillar compile, so it does not wait unless something can go.
    pub fn remove(
        &self,
        mut found: Vec<Leftover>,
        scope: Scope,
        is_retry: bool,
        pause: Pause,
    ) -> io::Result<Tidied> {
        found.retain(|file| match scope {
            Scope::All => true,
            Scope::Own => file.work() == self.work,
            Scope::OwnAndOld => file.work() == self.work && file.age() >= OLD,
        });
        let mut tidied = Tidied::default();
        if found.is_empty() {
            return Ok(tidied);
        }
        let mut owners = self.owners(&found);
        if !is_retry || owners.contains(&None) {
            // Salt creates some refs under no lock. That takes a moment, and then the file is gone.
            pause(SETTLE)?;
            if owners.iter().any(Option::is_some) {
                owners = self.owners(&found);
            }
        }
        for (file, owner) in found.into_iter().zip(owners) {
            match owner {
                Some(pid) if file.work() == self.work => tidied.kept.push((file.path, pid)),
                None if file.is_unchanged() && fs::remove_file(&file.path).is_ok() => {
                    tidied.removed.push(file.path);
                }
                _ => {}
            }
        }
        Ok(tidied)
    }

    /// For each file, the pid of a git that may own it: one that can lock it, and is no younger.
    fn owners(&self, files: &[Leftover]) -> Vec<Option<i32>> {
        let all = Process::all();
        let here = self.working_here(&all);
        let running: Vec<_> = here.map(|it| (it, it.command())).collect();
        let owner = |file: &Leftover| {
            let found = running.iter().find(|(process, command)| {
                command.may_own(&file.name) && process.age() + LOCAL_SKEW >= file.age()
            });
            found.map(|(process, _)| process.pid)
        };
        files.iter().map(owner).collect()
    }

    /// The processes that run in this repository.
    fn working_here<'a>(&self, all: &'a [Process]) -> impl Iterator<Item = &'a Process> {
        let mut top = fs::canonicalize(&self.git_dir).unwrap_or_else(|_| self.git_dir.clone());
        let tree = if top.ends_with(".git") {
            top.pop();
            None
        } else {
            (self.lock_folder.as_ref()).and_then(|folder| fs::canonicalize(folder).ok())
        };
        let is_here = move |folder: PathBuf| folder.starts_with(&top) || Some(folder) == tree;
        all.iter()
            .filter(move |process| process.folder().is_some_and(&is_here))
    }
}

fn may_have_locks(folder: &Path) -> bool {
    let trees = ["refs", "logs", "reftable", "objects/info", "objects/pack"];
    folder == Path::new("objects") || trees.iter().any(|tree| folder.starts_with(tree))
}

fn is_git_lock(name: &Path) -> bool {
    name.extension().is_some_and(|ending| ending == "lock") || name == Path::new("packed-refs.new")
}
