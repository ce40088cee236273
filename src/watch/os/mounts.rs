//! Detects mounts and unmounts, which inotify does not report, from `/proc/self/mountinfo`.
//!
//! The kernel signals a change of that file with `POLLPRI`. See proc(5).

use std::collections::HashSet;
use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::sys::fork::{PrivateFd, lock};
use crate::watch::shared::Shared;

const TABLE: &str = "/proc/self/mountinfo";

#[derive(Debug, PartialEq, Eq, Hash)]
struct Mount {
    /// The line's first four fields: mount ID, parent ID, device, and root within that device.
    identity: Vec<u8>,
    point: PathBuf,
}

/// The mount table as all beacons of this process see it, so that they need only one descriptor.
#[derive(Debug, Default)]
struct Table {
    /// `None` before the first use, and while `/proc` is not mounted.
    file: Option<PrivateFd<File>>,
    /// Grows with each change.
    version: u64,
    /// The mounts of this version, while any beacon holds them.
    list: Weak<HashSet<Mount>>,
}

impl Table {
    fn current(table: &Mutex<Self>) -> MutexGuard<'_, Self> {
        let mut table = lock(table);
        if table.has_changed() {
            table.version += 1;
            table.list = Weak::new();
        }
        table
    }

    fn has_changed(&mut self) -> bool {
        let Some(file) = &self.file else {
            self.file = open();
            return true;
        };
        let mut sources = [PollFd::new(&**file, PollFlags::PRI)];
        poll(&mut sources, Some(&Timespec::default())) != Ok(0)
    }

    fn list(&mut self) -> Option<Arc<HashSet<Mount>>> {
        let list = self.list.upgrade().or_else(|| read().map(Arc::new))?;
        self.list = Arc::downgrade(&list);
        Some(list)
    }
}

/// One beacon's view of the mount table.
#[derive(Debug)]
pub struct Mounts {
    table: Arc<Mutex<Table>>,
    /// The table's version at the last check.
    version: u64,
    /// The mounts at the last check. Kept only on request, because a container host has thousands
    /// and changes them all the time.
    list: Option<Arc<HashSet<Mount>>>,
}

impl Mounts {
    pub fn new() -> Self {
        static TABLE_IN_USE: Shared<Mutex<Table>> = Shared::new();
        let Ok(table) = TABLE_IN_USE.get_or_create(|| Ok::<_, Infallible>(Mutex::default()));
        let version = Table::current(&table).version;
        Self {
            table,
            version,
            list: None,
        }
    }

    /// Sets whether to keep the list of mounts, without which [`Self::changed_points`] returns
    /// nothing.
    pub fn keep_list(&mut self, is_needed: bool) {
        if is_needed {
            self.list
                .get_or_insert_with(|| Table::current(&self.table).list().unwrap_or_default());
        } else {
            self.list = None;
        }
    }

    /// Whether anything may have been mounted or unmounted since the last call.
    pub fn have_changed(&mut self) -> bool {
        let version = Table::current(&self.table).version;
        std::mem::replace(&mut self.version, version) != version
    }

    /// The mount points that were mounted or unmounted since the last call.
    pub fn changed_points(&mut self) -> Vec<PathBuf> {
        if let Some(list) = &mut self.list
            && let Some(now) = Table::current(&self.table).list()
        {
            let before = std::mem::replace(list, now);
            let changed = before.symmetric_difference(list);
            return changed.map(|mount| mount.point.clone()).collect();
        }
        Vec::new()
    }
}

fn open() -> Option<PrivateFd<File>> {
    PrivateFd::open(|| File::open(TABLE)).ok()
}

fn read() -> Option<HashSet<Mount>> {
    let table = fs::read(TABLE).ok()?;
    let lines = table.split(|&byte| byte == b'\n');
    Some(lines.filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').take(5).collect();
    Some(Mount {
        point: unescape(fields.get(4)?),
        identity: fields[..4].join(&b' '),
    })
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        let (byte, rest) = match *field {
            [b'\\', high, middle, low, ref rest @ ..] => {
                ((high & 3) << 6 | (middle & 7) << 3 | (low & 7), rest)
            }
            [byte, ref rest @ ..] => (byte, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    /// Mostly the bytes that mean something to the parser.
    fn text() -> impl Strategy<Value = Vec<u8>> {
        let special = proptest::sample::select(&b" \t\n\\0147"[..]);
        vec(prop_oneof![3 => special, 1 => any::<u8>()], 0..40)
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn an_escaped_mount_point_round_trips(point in text()) {
            let mut line = b"36 35 0:7 / ".to_vec();
            for &byte in &point {
                if b" \t\n\\".contains(&byte) {
                    line.extend(format!("\\{byte:03o}").bytes());
                } else {
                    line.push(byte);
                }
            }
            line.extend(b" rw - tmpfs volume rw");
            let point = OsString::from_vec(point).into();
            prop_assert_eq!(parse(&line), Some(Mount { identity: b"36 35 0:7 /".into(), point }));
        }

        #[test]
        fn any_line_with_five_fields_is_a_mount(line in text()) {
            let has_five = line.split(|&byte| byte == b' ').nth(4).is_some();
            prop_assert_eq!(parse(&line).is_some(), has_five);
        }
    }
}
