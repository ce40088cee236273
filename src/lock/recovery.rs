//! Crash recovery for a repository: kills a dead holder's git processes, and removes git's stale
//! lock files.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Signal;

use super::command::Operation;
use super::holder::MAX_LOCAL_CLOCK_SKEW;
use super::process::Process;
use super::{POLL_INTERVAL, SETTLE_TIME, Sleep};

/// The age at which one of git's lock files counts as stale even though no holder is known to have
/// died.
const MIN_STALE_AGE: Duration = Duration::from_secs(10);

/// How many times to check whether the signalled processes have exited, for each signal.
const MAX_EXIT_POLLS: u32 = 40;

/// Which of git's lock files are candidates for removal, because no live Salt process can own them.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// Those of both operations: a holder has died, and the other operation is not running.
    All,
    /// Those of our own operation: a holder has died, but the other operation may be running.
    Own,
    /// Those of our own operation that are at least [`MIN_STALE_AGE`] old: no death is known.
    OwnAndOld,
}

/// One of git's lock files, with its metadata at the time when it was listed.
#[derive(Debug)]
pub struct GitLockFile {
    path: PathBuf,
    /// Relative to the git folder.
    name: PathBuf,
    metadata: Metadata,
}

impl GitLockFile {
    fn operation(&self) -> Operation {
        Operation::for_git_lock(&self.name)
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

/// What happened to the candidates for removal.
#[derive(Debug, Default)]
pub struct Cleanup {
    pub removed: Vec<PathBuf>,
    /// The files that still block our own operation, each with the pid of a git that may own it.
    pub kept: Vec<(PathBuf, i32)>,
}

/// The repository that a lock protects.
#[derive(Clone, Debug)]
pub struct Repository {
    git_dir: PathBuf,
    /// The folder of Salt's lock files. Under gitcli it is also the working tree, so git may have
    /// it as its working directory.
    lock_folder: Option<PathBuf>,
    operation: Operation,
}

impl Repository {
    pub fn new(git_dir: PathBuf, lock: &Path, operation: Operation) -> Self {
        Self {
            git_dir,
            lock_folder: lock.parent().map(Path::to_owned),
            operation,
        }
    }

    pub fn other_lock_file_name(&self) -> &'static str {
        match self.operation {
            Operation::Update => Operation::Checkout.lock_file_name(),
            Operation::Checkout => Operation::Update.lock_file_name(),
        }
    }

    /// Kills the git commands that a dead holder started, and their helpers, with SIGTERM and then
    /// SIGKILL. Otherwise they would run alongside the next holder, or hang forever.
    ///
    /// Salt reads each command's standard error through a pipe, so a pipe without a reader shows
    /// that the command's Salt process has died. The parent pid does not show that reliably,
    /// because of `nohup`, subreapers and a container's init process.
    pub fn kill_orphans(&self, sleep: Sleep) -> io::Result<()> {
        let all = Process::all();
        let mut orphans: Vec<_> = self
            .processes_inside(&all)
            .filter(|process| process.command().is_part_of(self.operation))
            .filter(|process| process.has_orphaned_stderr())
            .collect();
        let mut next = 0;
        while let Some(&parent) = orphans.get(next) {
            let children = all.iter().filter(|child| child.parent == parent.pid);
            orphans.extend(children.filter(|child| child.session == parent.session));
            next += 1;
        }
        for signal in [Signal::TERM, Signal::KILL] {
            for process in &orphans {
                process.signal(signal);
            }
            for _ in 0..MAX_EXIT_POLLS {
                if !orphans.iter().any(|process| process.is_running()) {
                    return Ok(());
                }
                sleep(POLL_INTERVAL)?;
            }
        }
        Ok(())
    }

    /// Lists git's lock files. Unreadable folders are skipped, since git will report them itself.
    pub fn git_lock_files(&self) -> Vec<GitLockFile> {
        let mut found = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let entries = fs::read_dir(self.git_dir.join(&folder));
            for entry in entries.into_iter().flatten().flatten() {
                let name = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.extend(may_have_locks(&name).then_some(name));
                } else if is_git_lock(&name) {
                    found.extend(entry.metadata().map(|metadata| GitLockFile {
                        path: entry.path(),
                        name,
                        metadata,
                    }));
                }
            }
        }
        found
    }

    /// Removes the files in `found` that are in `scope` and that no running git may own.
    ///
    /// It first pauses, so that short-lived files can disappear. A deferred recovery may be retried
    /// on every pillar compile, so a retry pauses only if there is a file to remove.
    pub fn remove_stale(
        &self,
        mut found: Vec<GitLockFile>,
        scope: Scope,
        is_retry: bool,
        sleep: Sleep,
    ) -> io::Result<Cleanup> {
        found.retain(|file| match scope {
            Scope::All => true,
            Scope::Own => file.operation() == self.operation,
            Scope::OwnAndOld => file.operation() == self.operation && file.age() >= MIN_STALE_AGE,
        });
        let mut cleanup = Cleanup::default();
        if found.is_empty() {
            return Ok(cleanup);
        }
        let mut owners = self.owners(&found);
        if !is_retry || owners.contains(&None) {
            // Salt creates some refs without holding a lock. Git's lock file for such a ref
            // disappears within a moment, so wait before treating any file as stale.
            sleep(SETTLE_TIME)?;
            if owners.iter().any(Option::is_some) {
                owners = self.owners(&found);
            }
        }
        for (file, owner) in found.into_iter().zip(owners) {
            match owner {
                Some(pid) if file.operation() == self.operation => {
                    cleanup.kept.push((file.path, pid));
                }
                None if file.is_unchanged() && fs::remove_file(&file.path).is_ok() => {
                    cleanup.removed.push(file.path);
                }
                _ => {}
            }
        }
        Ok(cleanup)
    }

    /// For each file, the pid of a git that may own it: a process whose command can create the
    /// file, and which started no later than the file was written.
    fn owners(&self, files: &[GitLockFile]) -> Vec<Option<i32>> {
        let all = Process::all();
        let inside = self.processes_inside(&all);
        let running: Vec<_> = inside.map(|process| (process, process.command())).collect();
        let owner = |file: &GitLockFile| {
            let found = running.iter().find(|(process, command)| {
                command.may_own(&file.name) && process.age() + MAX_LOCAL_CLOCK_SKEW >= file.age()
            });
            found.map(|(process, _)| process.pid)
        };
        files.iter().map(owner).collect()
    }

    /// The processes whose working directory is in this repository.
    fn processes_inside<'a>(&self, all: &'a [Process]) -> impl Iterator<Item = &'a Process> {
        let mut top = fs::canonicalize(&self.git_dir).unwrap_or_else(|_| self.git_dir.clone());
        let tree = if top.ends_with(".git") {
            top.pop();
            None
        } else {
            self.lock_folder
                .as_ref()
                .and_then(|folder| fs::canonicalize(folder).ok())
        };
        let is_inside = move |folder: PathBuf| folder.starts_with(&top) || Some(folder) == tree;
        all.iter()
            .filter(move |process| process.working_dir().is_some_and(&is_inside))
    }
}

fn may_have_locks(folder: &Path) -> bool {
    let trees = ["refs", "logs", "reftable", "objects/info", "objects/pack"];
    folder == Path::new("objects") || trees.iter().any(|tree| folder.starts_with(tree))
}

fn is_git_lock(name: &Path) -> bool {
    name.extension()
        .is_some_and(|extension| extension == "lock")
        || name == Path::new("packed-refs.new")
}
