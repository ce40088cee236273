//! Git locks that end with their holder.
//!
//! A [`Lock`] names one of Salt's lock files, and [`Lock::acquire`] yields a [`Hold`]. The file
//! keeps unpatched Salt out, as it always has. A kernel lock on that file tells us whether its
//! writer still lives, so a file that has lost its kernel lock can be taken over at once.
//!
//! ```no_run
//! use hotpath::lock::{Attempt, Lock, Work};
//!
//! let lock = Lock::new("work/states/update.lk").guarding("states/.git", Work::Update);
//! match lock.acquire()? {
//!     Attempt::Taken(_hold) => println!("fetching, until the hold is dropped"),
//!     Attempt::Busy(holder) => println!("skipped: {holder}"),
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

mod command;
mod file;
mod hold;
mod holder;
mod leftovers;
mod process;
mod record;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

pub use command::Work;
use file::LockFile;
pub use hold::Hold;
use holder::Evidence;
pub use holder::{Holder, State};
use leftovers::{Repository, Scope, Tidied};
use record::Record;

/// Stock Salt creates its file and then fills it. This is how long we give it between the two.
const BLANK_GRACE: Duration = Duration::from_secs(3);

/// Stock Salt removes a dead holder's file by name, a moment after it has read it. We wait this
/// long after a takeover, so that it does not remove our lock once we rely on it.
const SETTLE: Duration = Duration::from_millis(250);

const POLL: Duration = Duration::from_millis(25);

/// How often to look at a file that keeps changing, or stays blank.
const MAX_LOOKS: u32 = 1000;

/// Lets time pass. An error ends the wait, and whatever was waiting.
pub type Pause<'a> = &'a mut dyn FnMut(Duration) -> io::Result<()>;

/// What came of asking for a lock.
#[derive(Debug)]
#[must_use = "dropping a hold releases the lock"]
pub enum Attempt {
    Taken(Hold),
    Busy(Holder),
}

/// One lock file, and the rules for taking it.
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
            machine: this_machine(),
            global: true,
            repository: None,
        }
    }

    /// Sets the id that this machine goes by, in place of the system's.
    #[must_use]
    pub fn machine(mut self, id: &str) -> Self {
        id.lines()
            .next()
            .unwrap_or("")
            .clone_into(&mut self.machine);
        self
    }

    /// Sets whether other machines may share the file, as `*_global_lock` does. By default they may.
    #[must_use]
    pub fn global(mut self, global: bool) -> Self {
        self.global = global;
        self
    }

    /// Names the repository that holders work on, so that each new one finds it tidied.
    #[must_use]
    pub fn guarding(mut self, git_dir: impl Into<PathBuf>, work: Work) -> Self {
        self.repository = Some(Repository::new(git_dir.into(), &self.path, work));
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Who has the lock, if its file exists. This never waits, and disturbs nobody.
    pub fn holder(&self) -> io::Result<Option<Holder>> {
        let Some(file) = LockFile::open(&self.path)? else {
            return Ok(None);
        };
        let holder = self.judge(&file)?;
        Ok(file.is_current()?.then_some(holder))
    }

    /// Whether the recovery from a death was put off, because a git that may own the leftovers was
    /// running. Each new holder tries again.
    pub fn is_untidy(&self) -> bool {
        fs::symlink_metadata(self.reminder()).is_ok()
    }

    /// An empty file. Leaving the lock file as the sign instead would keep stock Salt out.
    fn reminder(&self) -> PathBuf {
        self.path.with_extension("untidy")
    }

    /// Takes the lock, unless someone has it.
    ///
    /// This never waits for a holder, but recovering from a dead one can take a few seconds. On a
    /// filesystem without kernel locks, the error is of the kind [`io::ErrorKind::Unsupported`].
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

    /// As [`Lock::acquire`], for a caller that wants a say in each wait, and an error's number.
    pub fn acquire_with(&self, pause: Pause) -> io::Result<Attempt> {
        let ours = Record::held(std::process::id(), &self.machine);
        let mut predecessor = None;
        let mut blank_for = Duration::ZERO;
        for _ in 0..MAX_LOOKS {
            let Some(file) = LockFile::open(&self.path)? else {
                match LockFile::create(&self.path, &ours)? {
                    Some(file) => return self.begin(file, predecessor, pause),
                    None => continue,
                }
            };
            let holder = self.judge(&file)?;
            if holder.state != State::Blank {
                blank_for = Duration::ZERO;
            }
            match holder.state {
                State::Running | State::Manual | State::Elsewhere => {
                    return Ok(Attempt::Busy(holder));
                }
                State::Blank if blank_for < BLANK_GRACE => blank_for += POLL,
                State::Blank | State::Dead if !file.can_be_rewritten()? => {
                    file.discard()?;
                    predecessor = Some(holder);
                }
                State::Blank | State::Dead => {
                    if self.take_over(&file, &holder, &ours, pause)? {
                        return self.begin(file, Some(holder), pause);
                    }
                }
            }
            drop(file);
            pause(POLL)?;
        }
        Err(io::Error::other("the lock file keeps changing"))
    }

    fn judge(&self, file: &LockFile) -> io::Result<Holder> {
        // In this order, a holder that is just leaving a manual lock is not taken for dead.
        let kernel_locked = file.is_locked_by_another()?;
        let record = file.read()?;
        let evidence = Evidence {
            kernel_locked,
            age: file.age()?,
            local: file.is_on_local_filesystem()?,
            process_age: record.pid.and_then(process::age),
            record,
        };
        Ok(evidence.verdict(&self.machine, self.global))
    }

    /// Makes a dead holder's file ours. Writing into it, unlike replacing it, cannot destroy a
    /// newer lock, and leaves the next taker the same task if we die too.
    fn take_over(
        &self,
        file: &LockFile,
        dead: &Holder,
        ours: &Record,
        pause: Pause,
    ) -> io::Result<bool> {
        if !(file.try_lock()? && self.judge(file)?.state == dead.state && file.is_current()?) {
            return Ok(false);
        }
        file.write(ours)?;
        pause(SETTLE)?;
        Ok(file.is_current()? && file.read()? == *ours)
    }

    fn begin(
        &self,
        file: LockFile,
        predecessor: Option<Holder>,
        pause: Pause,
    ) -> io::Result<Attempt> {
        let mut hold = Hold::new(file, &self.machine, predecessor);
        let Some(repository) = &self.repository else {
            return Ok(Attempt::Taken(hold));
        };
        let was_untidy = self.is_untidy();
        let died = was_untidy || hold.predecessor().is_some();
        let is_retry = was_untidy && hold.predecessor().is_none();
        match self.tidy(repository, died, is_retry, pause) {
            Ok(tidied) => hold.tidied = tidied,
            Err(error) => {
                if hold.predecessor().is_some() {
                    hold.abandon();
                }
                return Err(error);
            }
        }
        // Neither failure is a reason to refuse the lock: old leftovers go without a reminder too.
        if hold.kept().is_empty() {
            hold.resumed = was_untidy && fs::remove_file(self.reminder()).is_ok();
        } else if died {
            drop(fs::File::create_new(self.reminder()));
        }
        Ok(Attempt::Taken(hold))
    }

    /// Clears away what earlier holders left in the repository.
    fn tidy(
        &self,
        repository: &Repository,
        died: bool,
        is_retry: bool,
        pause: Pause,
    ) -> io::Result<Tidied> {
        if died {
            repository.end_orphans(pause)?;
        }
        let found = repository.leftovers();
        if found.is_empty() {
            return Ok(Tidied::default());
        }
        // Asked after the listing, so that whatever a later holder of that lock creates is safe.
        let other = Self {
            path: self.path.with_file_name(repository.other_lock_name()),
            ..self.clone()
        };
        let scope = match other.holder().map(|holder| holder.map(|it| it.state)) {
            Ok(Some(State::Dead)) => Scope::All,
            Ok(None | Some(State::Manual)) if died => Scope::All,
            _ if died => Scope::Own,
            _ => Scope::OwnAndOld,
        };
        repository.remove(found, scope, is_retry, pause)
    }
}

/// The id that Salt writes into its locks.
fn this_machine() -> String {
    ["/etc/machine-id", "/var/lib/dbus/machine-id"]
        .into_iter()
        .find_map(|path| fs::read_to_string(path).ok())
        .map_or_else(|| "no_machine_id_available".into(), |id| id.trim().into())
}
