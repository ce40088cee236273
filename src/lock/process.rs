//! Inspects and signals other processes, through proc(5).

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

/// The age of the process `pid`, or `None` if it is not running. A process that exists but is
/// hidden from us in `/proc` counts as infinitely old.
pub fn age(pid: u32) -> Option<Duration> {
    let pid = i32::try_from(pid).ok()?;
    if let Ok(stat) = fs::read(format!("/proc/{pid}/stat")) {
        return Process::parse(&stat).map(|process| process.age());
    }
    let exists = rustix::process::test_kill_process(Pid::from_raw(pid)?) != Err(Errno::SRCH);
    exists.then_some(Duration::MAX)
}

/// A snapshot of a running process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub session: i32,
    pub name: String,
    /// The start time, in clock ticks since boot. Together with the pid it identifies the process,
    /// even if the pid is reused.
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

    /// Parses `/proc/<pid>/stat`. Returns `None` for a zombie.
    fn parse(stat: &[u8]) -> Option<Self> {
        let stat = String::from_utf8_lossy(stat);
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        // Fields are numbered as in proc(5). The first two have been split off.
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

    pub fn working_dir(&self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/cwd", self.pid)).ok()
    }

    pub fn command(&self) -> Command {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        Command::classify(&self.name, &String::from_utf8_lossy(&line))
    }

    /// Whether the process's standard error is a pipe whose read end has been closed.
    pub fn has_orphaned_stderr(&self) -> bool {
        let path = format!("/proc/{}/fd/2", self.pid);
        if !fs::read_link(&path)
            .is_ok_and(|target| target.as_os_str().as_bytes().starts_with(b"pipe:"))
        {
            return false;
        }
        // This opens another write end. If a forked child kept it open, a live reader would never
        // see end-of-file, hence the `PrivateFd`.
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        PrivateFd::create(|| Ok(rustix::fs::open(path, flags, Mode::empty())?)).is_ok_and(|pipe| {
            let mut poll_fds = [PollFd::new(&*pipe, PollFlags::OUT)];
            poll(&mut poll_fds, Some(&Timespec::default())).is_ok()
                && poll_fds[0].revents().contains(PollFlags::ERR)
        })
    }

    pub fn is_running(&self) -> bool {
        Self::find(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// Sends `signal`, unless the process has ended or we lack the permission.
    pub fn signal(&self, signal: Signal) {
        let Some(pid) = Pid::from_raw(self.pid) else {
            return;
        };
        // Open the pidfd before checking the start time, so that it cannot refer to a later process
        // with the same pid.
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
        fn a_name_with_spaces_or_parentheses_does_not_shift_the_fields(name in "[ ()Z0-9\n]{0,15}") {
            let parsed = Process::parse(&stat(&name, "S"));
            prop_assert_eq!(parsed, Some(Process { pid: 7, parent: 6, session: 4, name, started: 99 }));
        }
    }
}
