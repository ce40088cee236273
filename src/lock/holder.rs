//! Decides from the facts about a lock file who holds it, and whether the lock is stale. No I/O.

use std::fmt;
use std::time::Duration;

use super::content::{Kind, LockContent};

/// How far a file's modification time may lag behind our clock, through rounding.
pub const MAX_LOCAL_CLOCK_SKEW: Duration = Duration::from_secs(2);
/// The same on a network filesystem, where the server's clock sets the time.
const MAX_NETWORK_CLOCK_SKEW: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A live process holds the lock.
    Running,
    /// An operator set the lock, and it stays until it is cleared.
    Manual,
    /// The holder is, or may be, on another machine, whose processes we cannot check.
    Elsewhere,
    /// The file has no pid. Its creator is about to write one, or died before it could.
    Blank,
    /// The holder has died, and the next acquisition will take the lock over.
    Dead,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Manual => "manual",
            Self::Elsewhere => "elsewhere",
            Self::Blank => "blank",
            Self::Dead => "dead",
        }
    }
}

/// The process or operator that a lock file belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub state: State,
    pub pid: Option<u32>,
    pub machine: Option<String>,
    /// How long ago the lock was taken.
    pub age: Duration,
}

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut who = match self.pid {
            Some(pid) => format!("process {pid}"),
            None => "an unknown process".to_owned(),
        };
        if let Some(machine) = &self.machine {
            who = format!("{who} on machine {}", machine.escape_debug());
        }
        let age = format!("{} seconds", self.age.as_secs());
        match self.state {
            State::Running => write!(out, "{who} has held it for {age}"),
            State::Manual => write!(out, "{who} set it as a manual lock {age} ago"),
            State::Elsewhere => write!(
                out,
                "{who} has held it for {age}, and cannot be checked from this machine"
            ),
            State::Blank => write!(out, "{who} left it blank {age} ago"),
            State::Dead => write!(out, "{who} took it {age} ago, and is gone"),
        }
    }
}

/// The facts about a lock file from which its [`State`] is decided.
#[derive(Debug)]
pub struct Observation {
    pub content: LockContent,
    pub kernel_locked: bool,
    pub age: Duration,
    /// Whether the file is on a filesystem that only this machine mounts.
    pub is_local: bool,
    /// The age of the local process that has the file's pid, if there is such a process.
    pub process_age: Option<Duration>,
}

impl Observation {
    pub fn into_holder(self, this_machine: &str, global: bool) -> Holder {
        Holder {
            state: self.state(this_machine, global),
            pid: self.content.pid,
            machine: Some(self.content.machine).filter(|id| !id.is_empty()),
            age: self.age,
        }
    }

    fn state(&self, this_machine: &str, global: bool) -> State {
        match self.content.kind {
            Kind::Manual => State::Manual,
            _ if self.kernel_locked => State::Running,
            _ if global && self.may_be_from_another_machine(this_machine) => State::Elsewhere,
            Kind::Stock if self.content.pid.is_none() => State::Blank,
            Kind::Stock if self.is_writer_running() => State::Running,
            Kind::Stock | Kind::Held => State::Dead,
        }
    }

    fn may_be_from_another_machine(&self, this_machine: &str) -> bool {
        match self.content.machine.as_str() {
            "" if self.content.kind == Kind::Stock => self.content.pid.is_some() && !self.is_local,
            "" if self.is_local => false,
            machine => machine != this_machine,
        }
    }

    /// A process that is younger than the file did not write it: the writer's pid has been reused.
    fn is_writer_running(&self) -> bool {
        let skew = if self.is_local {
            MAX_LOCAL_CLOCK_SKEW
        } else {
            MAX_NETWORK_CLOCK_SKEW
        };
        self.process_age
            .is_some_and(|process_age| process_age.saturating_add(skew) >= self.age)
    }
}

#[cfg(test)]
mod tests {
    use super::State::{Blank, Dead, Elsewhere, Manual, Running};
    use super::*;

    /// A local file, an hour old, whose pid is not running.
    fn file(content: &str) -> Observation {
        Observation {
            content: LockContent::parse(content.as_bytes()),
            kernel_locked: false,
            age: Duration::from_secs(3600),
            is_local: true,
            process_age: None,
        }
    }

    impl Observation {
        fn locked(mut self) -> Self {
            self.kernel_locked = true;
            self
        }

        fn on_nfs(mut self) -> Self {
            self.is_local = false;
            self
        }

        fn running_for(mut self, seconds: u64) -> Self {
            self.process_age = Some(Duration::from_secs(seconds));
            self
        }
    }

    #[test]
    fn the_state_with_and_without_a_global_lock() {
        let ours = || file("7\nhere\nhotpath-lock 1 held");
        let theirs = || file("7\nthere\nhotpath-lock 1 held");
        for (observation, global, not_global) in [
            (ours().locked(), Running, Running),
            (ours(), Dead, Dead),
            (ours().on_nfs(), Dead, Dead),
            (ours().running_for(9999), Dead, Dead),
            (theirs(), Elsewhere, Dead),
            (theirs().locked(), Running, Running),
            (file("7\n\nhotpath-lock 1 held"), Dead, Dead),
            (file("7\n\nhotpath-lock 1 held").on_nfs(), Elsewhere, Dead),
            (file("1\nhere\nhotpath-lock 1 manual 7"), Manual, Manual),
            (file("7\nhere"), Dead, Dead),
            (file("7\nhere").on_nfs(), Dead, Dead),
            (file("7\nhere").running_for(3599), Running, Running),
            (file("7\nhere").running_for(3500), Dead, Dead),
            (file("7\nhere").running_for(3500).on_nfs(), Running, Running),
            (file("7\nthere"), Elsewhere, Dead),
            (file("7\nthere").running_for(9999), Elsewhere, Running),
            (file("7"), Dead, Dead),
            (file("7").running_for(9999), Running, Running),
            (file("7").on_nfs(), Elsewhere, Dead),
            (file(""), Blank, Blank),
            (file("").on_nfs(), Blank, Blank),
            (file("").locked(), Running, Running),
        ] {
            assert_eq!(observation.state("here", true), global, "{observation:?}");
            assert_eq!(
                observation.state("here", false),
                not_global,
                "{observation:?}"
            );
        }
    }

    #[test]
    fn a_file_cannot_put_control_characters_into_the_log() {
        let holder = file("7\na\x1b[2Jb").locked().into_holder("here", true);
        let expected = r"process 7 on machine a\u{1b}[2Jb has held it for 3600 seconds";
        assert_eq!(holder.to_string(), expected);
    }
}
