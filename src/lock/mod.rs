//! Salt's git lock files, backed by kernel locks so that a lock is released when its holder dies.
//!
//! A [`Lock`] names one of Salt's lock files, and [`Lock::acquire`] returns a [`LockGuard`]. The
//! file's existence keeps stock Salt out, as it always has. The holder also takes a kernel lock on
//! the file, so a file without a kernel lock is known to be stale and can be taken over at once.
//! The new holder then recovers the repository from the dead holder's unfinished work.
//!
//! Two kinds of lock file appear here. "The lock file" is Salt's, such as `update.lk`. "Git's lock
//! files" are those that git creates for itself, such as `index.lock`.
//! `docs/internals/git-locks.md` has the file format and the rules of recovery.
//!
//! ```no_run
//! use hotpath::lock::{Attempt, Lock, Operation};
//!
//! let lock = Lock::new("work/states/update.lk").for_repository("states/.git", Operation::Update);
//! match lock.acquire()? {
//!     Attempt::Taken(_guard) => println!("fetching, until the guard is dropped"),
//!     Attempt::Busy(holder) => println!("skipped: {holder}"),
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

mod command;
mod content;
mod file;
mod guard;
mod holder;
mod process;
mod recovery;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

pub use command::Operation;
use content::LockContent;
use file::LockFile;
pub use guard::LockGuard;
use holder::Observation;
pub use holder::{Holder, State};
use recovery::{Cleanup, Repository, Scope};

/// How long a blank lock file is respected. Stock Salt creates the file first, and writes its pid
/// in a second step.
const BLANK_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// How long to wait after a takeover before relying on the lock. Stock Salt reads a dead holder's
/// file and removes it by name a moment later, so it may still remove the file that we took over.
const SETTLE_TIME: Duration = Duration::from_millis(250);

const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// How many times one acquisition inspects a lock file that keeps changing or stays blank.
const MAX_INSPECTIONS: u32 = 1000;

/// Sleeps for the given time. Returning an error aborts the acquisition, as on a signal.
pub type Sleep<'a> = &'a mut dyn FnMut(Duration) -> io::Result<()>;

/// The result of trying to acquire a lock.
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub enum Attempt {
    Taken(LockGuard),
    Busy(Holder),
}

/// One of Salt's lock files, and the options for acquiring it.
#[derive(Clone, Debug)]
pub struct Lock {
    path: PathBuf,
    machine: String,
    global: bool,
    repository: Option<Repository>,
}

impl Lock {
    /// The lock at `path`, whose folder must exist.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            machine: system_machine_id(),
            global: true,
            repository: None,
        }
    }

    /// Overrides the machine id, which is otherwise read from `/etc/machine-id`.
    #[must_use]
    pub fn machine(mut self, id: &str) -> Self {
        id.lines()
            .next()
            .unwrap_or("")
            .clone_into(&mut self.machine);
        self
    }

    /// Sets whether other machines may share the lock file, as `*_global_lock` does. The default is
    /// true.
    #[must_use]
    pub fn global(mut self, global: bool) -> Self {
        self.global = global;
        self
    }

    /// Names the repository that the lock protects. Each acquisition then cleans up after dead
    /// holders there.
    #[must_use]
    pub fn for_repository(mut self, git_dir: impl Into<PathBuf>, operation: Operation) -> Self {
        self.repository = Some(Repository::new(git_dir.into(), &self.path, operation));
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The lock's holder, or `None` if there is no lock file. This neither waits nor takes a lock.
    pub fn holder(&self) -> io::Result<Option<Holder>> {
        let Some(file) = LockFile::open(&self.path)? else {
            return Ok(None);
        };
        let holder = self.inspect(&file)?;
        Ok(file.is_current()?.then_some(holder))
    }

    /// Whether a recovery was deferred, because a running git may own one of git's lock files. Each
    /// new holder retries that recovery.
    pub fn needs_recovery(&self) -> bool {
        fs::symlink_metadata(self.recovery_marker()).is_ok()
    }

    /// The empty file that marks a deferred recovery. The lock file itself cannot serve as the
    /// marker, because leaving it in place would keep stock Salt out.
    fn recovery_marker(&self) -> PathBuf {
        self.path.with_extension("untidy")
    }

    /// Acquires the lock, or returns its current holder.
    ///
    /// This never waits for a live holder, but recovering from a dead one can take a few seconds.
    /// On a filesystem without kernel locks, the error's kind is [`io::ErrorKind::Unsupported`].
    pub fn acquire(&self) -> io::Result<Attempt> {
        let attempt = self.acquire_with(&mut |duration| {
            thread::sleep(duration);
            Ok(())
        });
        attempt.map_err(|error| {
            let message = format!("failed to lock `{}`: {error}", self.path.display());
            io::Error::new(error.kind(), message)
        })
    }

    /// Like [`Lock::acquire`], but waits through `sleep`, and returns errors with their `errno`
    /// intact.
    pub fn acquire_with(&self, sleep: Sleep) -> io::Result<Attempt> {
        let our_content = LockContent::held(std::process::id(), &self.machine);
        let mut predecessor = None;
        let mut blank_for = Duration::ZERO;
        for _ in 0..MAX_INSPECTIONS {
            let Some(file) = LockFile::open(&self.path)? else {
                match LockFile::create(&self.path, &our_content)? {
                    Some(file) => return self.finish_acquire(file, predecessor, sleep),
                    None => continue,
                }
            };
            let holder = self.inspect(&file)?;
            if holder.state != State::Blank {
                blank_for = Duration::ZERO;
            }
            match holder.state {
                State::Running | State::Manual | State::Elsewhere => {
                    return Ok(Attempt::Busy(holder));
                }
                State::Blank if blank_for < BLANK_GRACE_PERIOD => blank_for += POLL_INTERVAL,
                State::Blank | State::Dead if !file.can_be_rewritten()? => {
                    file.remove_unwritable()?;
                    predecessor = Some(holder);
                }
                State::Blank | State::Dead => {
                    if self.take_over(&file, &holder, &our_content, sleep)? {
                        return self.finish_acquire(file, Some(holder), sleep);
                    }
                }
            }
            drop(file);
            sleep(POLL_INTERVAL)?;
        }
        Err(io::Error::other("the lock file keeps changing"))
    }

    /// Determines who holds `file`, and whether that holder is alive.
    fn inspect(&self, file: &LockFile) -> io::Result<Holder> {
        // Test the kernel lock before reading. A process that sets a manual lock writes the file
        // and then unlocks it, so in the other order it could be mistaken for a dead holder.
        let kernel_locked = file.is_locked_by_another()?;
        let content = file.read()?;
        let observation = Observation {
            kernel_locked,
            age: file.age()?,
            is_local: file.is_on_local_filesystem()?,
            process_age: content.pid.and_then(process::age),
            content,
        };
        Ok(observation.into_holder(&self.machine, self.global))
    }

    /// Takes over a dead holder's lock file, and returns false if another process got there first.
    ///
    /// The file is overwritten in place, because replacing it by name could destroy a newer lock.
    /// If this process dies too, the next holder still finds a stale file and does the recovery.
    fn take_over(
        &self,
        file: &LockFile,
        dead: &Holder,
        our_content: &LockContent,
        sleep: Sleep,
    ) -> io::Result<bool> {
        if !(file.try_lock()? && self.inspect(file)?.state == dead.state && file.is_current()?) {
            return Ok(false);
        }
        file.write(our_content)?;
        sleep(SETTLE_TIME)?;
        Ok(file.is_current()? && file.read()? == *our_content)
    }

    /// Makes the guard for a file that is now ours, and recovers the repository if there is one.
    fn finish_acquire(
        &self,
        file: LockFile,
        predecessor: Option<Holder>,
        sleep: Sleep,
    ) -> io::Result<Attempt> {
        let mut guard = LockGuard::new(file, &self.machine, predecessor);
        let Some(repository) = &self.repository else {
            return Ok(Attempt::Taken(guard));
        };
        let was_deferred = self.needs_recovery();
        let holder_died = was_deferred || guard.predecessor().is_some();
        let is_retry = was_deferred && guard.predecessor().is_none();
        match self.clean_repository(repository, holder_died, is_retry, sleep) {
            Ok(cleanup) => guard.cleanup = cleanup,
            Err(error) => {
                if guard.predecessor().is_some() {
                    guard.abandon();
                }
                return Err(error);
            }
        }
        // A failure to remove or create the marker is no reason to refuse the lock: git's stale
        // lock files are also removed without a marker, once they are old enough.
        if guard.kept_git_locks().is_empty() {
            guard.finished_deferred_recovery =
                was_deferred && fs::remove_file(self.recovery_marker()).is_ok();
        } else if holder_died {
            drop(fs::File::create_new(self.recovery_marker()));
        }
        Ok(Attempt::Taken(guard))
    }

    /// Kills a dead holder's git processes, and removes git's stale lock files. `is_retry` means
    /// that this only repeats a deferred recovery.
    fn clean_repository(
        &self,
        repository: &Repository,
        holder_died: bool,
        is_retry: bool,
        sleep: Sleep,
    ) -> io::Result<Cleanup> {
        if holder_died {
            repository.kill_orphans(sleep)?;
        }
        let found = repository.git_lock_files();
        if found.is_empty() {
            return Ok(Cleanup::default());
        }
        // Check the other operation's lock only after listing the files. A process that takes that
        // lock later can then only create files that are not in the list.
        let other = Self {
            path: self.path.with_file_name(repository.other_lock_file_name()),
            ..self.clone()
        };
        let other_state = other.holder().map(|holder| Some(holder?.state));
        let scope = match other_state {
            Ok(Some(State::Dead)) => Scope::All,
            Ok(None | Some(State::Manual)) if holder_died => Scope::All,
            _ if holder_died => Scope::Own,
            _ => Scope::OwnAndOld,
        };
        repository.remove_stale(found, scope, is_retry, sleep)
    }
}

/// The machine id that Salt writes into its lock files.
fn system_machine_id() -> String {
    ["/etc/machine-id", "/var/lib/dbus/machine-id"]
        .into_iter()
        .find_map(|path| fs::read_to_string(path).ok())
        .map_or_else(|| "no_machine_id_available".into(), |id| id.trim().into())
}
