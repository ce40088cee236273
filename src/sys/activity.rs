//! Measures from `/proc` whether the processes of a group are getting anything done.

use std::collections::HashMap;
use std::fs;

use rustix::param::page_size;
use rustix::process::Pid;

/// What a process has done, or the most that any process of a group has done in an interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// The bytes that it has read or written, or the memory that it has filled if that is more.
    /// The kernel does not count `recv` as reading, but a program writes or keeps what it receives.
    pub bytes: u64,
    /// Its time on a CPU, in hundredths of a second.
    pub cpu_ticks: u64,
}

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
    /// The activity since the last sample, of the processes in `group` whose name `is_counted`.
    ///
    /// It is a maximum and not a sum, because the processes of a pipeline all read the same bytes.
    pub fn sample(&mut self, group: Pid, is_counted: fn(&str) -> bool) -> Activity {
        let counters = |pid| Some((pid, read_counters(pid, is_counted)?));
        let before = std::mem::replace(&mut self.0, members(group).filter_map(counters).collect());
        let mut most = Activity::default();
        for (pid, now) in &self.0 {
            let before = before.get(pid).copied().unwrap_or_default();
            let read = now.bytes_read.saturating_sub(before.bytes_read);
            let written = now.bytes_written.saturating_sub(before.bytes_written);
            let ticks = now.cpu_ticks.saturating_sub(before.cpu_ticks);
            let filled = now.page_faults.saturating_sub(before.page_faults) * page_size() as u64;
            most.bytes = most.bytes.max(read).max(written).max(filled);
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
fn read_counters(pid: Pid, is_counted: fn(&str) -> bool) -> Option<Counters> {
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok();
    let stat = read("stat")?;
    let (name, from_third) = stat.split_once('(')?.1.rsplit_once(") ")?;
    if !is_counted(name) {
        return None;
    }
    let field = |number: usize| from_third.split(' ').nth(number - 3)?.parse::<u64>().ok();
    let io = read("io").unwrap_or_default();
    let bytes = |key| {
        io.lines()
            .find_map(|line| line.strip_prefix(key)?.parse().ok())
    };
    Some(Counters {
        bytes_read: bytes("rchar: ").unwrap_or_default(),
        bytes_written: bytes("wchar: ").unwrap_or_default(),
        page_faults: field(10)?,
        cpu_ticks: field(14)? + field(15)?,
    })
}
