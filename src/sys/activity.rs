//! Measures from `/proc` whether the processes of a group are getting anything done.

use std::collections::HashMap;
use std::fs;

use rustix::param::page_size;
use rustix::process::Pid;

/// What a process has done, or the most that any process of a group has done in an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// The bytes that it has received, as its [`Role`] counts them.
    pub bytes: u64,
    /// Its time on a CPU, in hundredths of a second.
    pub cpu_ticks: u64,
}

/// What a process does with the data of a transfer.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// Counts what it has read or written, or the memory that it has filled if that is more. The
    /// kernel does not count `recv` as reading, but a program writes or keeps what it receives.
    Receiver,
    /// Counts only what it has read and not passed on, such as a part of a packet. The rest is either
    /// counted at a receiver, or is keep-alives, which a tunnel reads in both directions and wraps.
    Tunnel,
}

/// Gives a process its role, from its name and its parent's.
pub type RoleOf = fn(&str, &str) -> Option<Role>;

#[derive(Clone, Copy, Debug, Default)]
struct Counters {
    bytes_read: u64,
    bytes_written: u64,
    page_faults: u64,
    cpu_ticks: u64,
}

/// Remembers each process's counters from one sample to the next.
#[derive(Debug, Default)]
pub struct ActivityMeter(HashMap<Pid, Counters>);

impl ActivityMeter {
    /// The activity since the last sample, of the processes in `group` that have a role.
    ///
    /// It is a maximum and not a sum, because the processes of a pipeline all read the same bytes.
    pub fn sample(&mut self, group: Pid, role_of: RoleOf) -> Activity {
        let (last, mut most) = (std::mem::take(&mut self.0), Activity::default());
        for pid in members(group) {
            let Some((role, now)) = read_counters(pid, role_of) else {
                continue;
            };
            self.0.insert(pid, now);
            let before = last.get(&pid).copied().unwrap_or_default();
            let read = now.bytes_read.saturating_sub(before.bytes_read);
            let written = now.bytes_written.saturating_sub(before.bytes_written);
            let ticks = now.cpu_ticks.saturating_sub(before.cpu_ticks);
            let filled = now.page_faults.saturating_sub(before.page_faults) * page_size() as u64;
            most.bytes = most.bytes.max(match role {
                Role::Receiver => read.max(written).max(filled),
                Role::Tunnel => read.saturating_sub(written),
            });
            most.cpu_ticks = most.cpu_ticks.max(ticks);
        }
        most
    }
}

fn members(group: Pid) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter(move |&pid| group_of(pid) == group.as_raw_nonzero().get())
}

/// rustix's `getpgid` does not allow for kernel threads, whose group is 0.
#[allow(unsafe_code)]
fn group_of(pid: Pid) -> i32 {
    // SAFETY: the call takes and returns a plain number.
    unsafe { libc::getpgid(pid.as_raw_nonzero().get()) }
}

/// The fields are described in `proc_pid_stat(5)` and `proc_pid_io(5)`.
fn read_counters(pid: Pid, role_of: RoleOf) -> Option<(Role, Counters)> {
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok();
    let stat = read("stat")?;
    let (name, from_third) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let field = |number: usize| from_third.split(' ').nth(number - 3)?.parse::<u64>().ok();
    let parent = fs::read_to_string(format!("/proc/{}/comm", field(4)?)).unwrap_or_default();
    let role = role_of(name, parent.trim_end())?;
    let io = read("io").unwrap_or_default();
    let bytes = |key| {
        io.lines()
            .find_map(|line| line.strip_prefix(key)?.parse().ok())
    };
    let counters = Counters {
        bytes_read: bytes("rchar: ").unwrap_or_default(),
        bytes_written: bytes("wchar: ").unwrap_or_default(),
        page_faults: field(10)?,
        cpu_ticks: field(14)? + field(15)?,
    };
    Some((role, counters))
}
