//! The text format of a lock file.
//!
//! Stock Salt writes a pid and, in later releases, a machine id on a second line. It reads no
//! further, so we add a third line: `hotpath-lock 1 held`, or `hotpath-lock 1 manual <pid>`.

use std::fmt;

/// The name and version of the format. A file with another version is treated as stock Salt's.
const FORMAT_TAG: &str = "hotpath-lock 1";

/// The pid on the first line of a manual lock. Pid 1 always runs, so stock Salt never reclaims the
/// lock.
const INIT_PID: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Written by stock Salt. Only the pid tells whether the holder is alive.
    Stock,
    /// Written by us. The holder has a kernel lock on the file for as long as it lives.
    Held,
    /// Set by an operator. No process holds the lock, and it stays until the file is removed.
    Manual,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockContent {
    pub kind: Kind,
    pub pid: Option<u32>,
    /// The machine id, or empty if the file has none.
    pub machine: String,
}

impl LockContent {
    pub fn held(pid: u32, machine: &str) -> Self {
        Self {
            kind: Kind::Held,
            pid: Some(pid),
            machine: machine.trim().to_owned(),
        }
    }

    /// Parses leniently and never fails, because a crash can leave any bytes in a file.
    pub fn parse(content: &[u8]) -> Self {
        let content = String::from_utf8_lossy(content);
        let mut lines = content.lines().map(str::trim);
        let mut line = || lines.next().unwrap_or("");
        let (pid, machine, tag) = (line(), line(), line());
        let words = tag.strip_prefix(FORMAT_TAG).unwrap_or("");
        let (kind, pid) = match words.strip_prefix(" manual ") {
            Some(setter) => (Kind::Manual, setter),
            None if words == " held" => (Kind::Held, pid),
            None => (Kind::Stock, pid),
        };
        Self {
            kind,
            pid: pid.parse().ok().filter(|&pid| pid != 0),
            machine: machine.to_owned(),
        }
    }
}

impl fmt::Display for LockContent {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (pid, machine) = (self.pid.unwrap_or(0), &self.machine);
        match self.kind {
            Kind::Stock => writeln!(out, "{pid}\n{machine}"),
            Kind::Held => writeln!(out, "{pid}\n{machine}\n{FORMAT_TAG} held"),
            Kind::Manual => writeln!(out, "{INIT_PID}\n{machine}\n{FORMAT_TAG} manual {pid}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_what_each_salt_writes() {
        for (content, kind, pid, machine) in [
            ("42", Kind::Stock, Some(42), ""),
            ("42\nabc\n", Kind::Stock, Some(42), "abc"),
            (" 42\r\nabc\r\n", Kind::Stock, Some(42), "abc"),
            (
                "42\nabc\nhotpath-lock 1 held\n",
                Kind::Held,
                Some(42),
                "abc",
            ),
            (
                "1\n\nhotpath-lock 1 manual 42\n",
                Kind::Manual,
                Some(42),
                "",
            ),
            (
                "42\nabc\nhotpath-lock 12 held",
                Kind::Stock,
                Some(42),
                "abc",
            ),
            ("", Kind::Stock, None, ""),
            ("\0\0\0", Kind::Stock, None, ""),
            ("0", Kind::Stock, None, ""),
            ("-1", Kind::Stock, None, ""),
        ] {
            let machine = machine.to_owned();
            let expected = LockContent { kind, pid, machine };
            assert_eq!(
                LockContent::parse(content.as_bytes()),
                expected,
                "{content:?}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_bytes_parse_to_content_that_round_trips(content: Vec<u8>) {
            let parsed = LockContent::parse(&content);
            prop_assert_eq!(LockContent::parse(parsed.to_string().as_bytes()), parsed);
        }

        #[test]
        fn our_content_round_trips_whatever_bytes_follow_it(
            pid in 1u32.., machine in "[0-9a-z_]{0,32}", manual: bool, tail: Vec<u8>,
        ) {
            let kind = if manual { Kind::Manual } else { Kind::Held };
            let ours = LockContent { kind, ..LockContent::held(pid, &machine) };
            let content = [ours.to_string().into_bytes(), tail].concat();
            prop_assert_eq!(LockContent::parse(&content), ours);
        }
    }
}
