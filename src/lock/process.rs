//! Other processes, as `/proc` shows them.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};
use rustix::time::{ClockId, clock_gettime};

use super::command::Command;
use crate::sys::fork::PrivateFd;

/// For how long the process `pid` has run, if it does. One that is hidden from us counts as old.
pub fn age(pid: u32) -> Option<Duration> {
    let pid = i32::try_from(pid).ok()?;
    if let Ok(stat) = fs::read(format!("/proc/{pid}/stat")) {
        return Process::parse(&stat).map(|process| process.age());
    }
    let exists = rustix::process::test_kill_process(Pid::from_raw(pid)?) != Err(Errno::SRCH);
    exists.then_some(Duration::MAX)
}

/// A process that was running when we looked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub session: i32,
    pub name: String,
    /// In clock ticks since boot. With the pid, it tells this process from any other.
    started: u64,
}

impl Process {
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?))
            .collect()
    }

    fn find(pid: i32) -> Option<Self> {
        Self::parse(&fs::read(format!("/proc/{pid}/stat")).ok()?)
    }

    /// Reads `/proc/<pid>/stat`. A zombie is no process.
    fn parse(stat: &[u8]) -> Option<Self> {
        let stat = String::from_utf8_lossy(stat);
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // As proc(5) numbers them.
        let field = |number: usize| fields.get(number - 3).copied();
        let (state, threads) = (field(3)?, field(20)?);
        if matches!(state, "Z" | "X") && matches!(threads, "0" | "1") {
            return None;
        }
        Some(Self {
            pid: pid.parse().ok()?,
            parent: field(4)?.parse().ok()?,
            session: field(6)?.parse().ok()?,
            name: name.to_owned(),
            started: field(22)?.parse().ok()?,
        })
    }

    pub fn age(&self) -> Duration {
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let started = self.started.saturating_mul(1000) / rustix::param::clock_ticks_per_second();
        uptime.saturating_sub(Duration::from_millis(started))
    }

    pub fn folder(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/cwd", self.pid)).ok()
    }

    pub fn command(&self) -> Command {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        Command::of(&self.name, &String::from_utf8_lossy(&line))
    }

    /// Whether its standard error is a pipe that has lost its reader.
    pub fn is_unheard(&self) -> bool {
        let path = format!("/proc/{}/fd/2", self.pid);
        if !fs::read_link(&path).is_ok_and(|it| it.as_os_str().as_bytes().starts_with(b"pipe:")) {
            return false;
        }
        // A child that kept this open would keep a living reader from ever seeing the end.
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        PrivateFd::create(|| Ok(rustix::fs::open(path, flags, Mode::empty())?)).is_ok_and(|pipe| {
            let mut asked = [PollFd::new(&*pipe, PollFlags::OUT)];
            poll(&mut asked, Some(&Timespec::default())).is_ok()
                && asked[0].revents().contains(PollFlags::ERR)
        })
    }

    pub fn is_running(&self) -> bool {
        Self::find(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// Does nothing if the process has ended, or is not ours to signal.
    pub fn signal(&self, signal: Signal) {
        let Some(pid) = Pid::from_raw(self.pid) else {
            return;
        };
        // Opened before the check, so that it cannot stand for a later owner of the pid.
        let handle = pidfd_open(pid, PidfdFlags::empty());
        if self.is_running() {
            let _ = match handle {
                Ok(handle) => pidfd_send_signal(handle, signal),
                Err(_) => kill_process(pid, signal), // Before Linux 5.3.
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stat(name: &str, state: &str) -> Vec<u8> {
        format!("7 ({name}) {state} 6 5 4 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 99 0 0\n").into_bytes()
    }

    #[test]
    fn a_zombie_is_not_running() {
        assert_eq!(Process::parse(&stat("git", "Z")), None);
    }

    #[test]
    fn a_pid_beyond_any_process_is_not_running() {
        assert_eq!(age(u32::MAX), None);
        assert_eq!(age(1 << 30), None);
        assert!(age(std::process::id()).is_some_and(|age| age < Duration::from_secs(3600)));
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn no_name_shifts_the_fields(name in "[ ()Z0-9\n]{0,15}") {
            let parsed = Process::parse(&stat(&name, "S"));
            prop_assert_eq!(parsed, Some(Process { pid: 7, parent: 6, session: 4, name, started: 99 }));
        }
    }
}
