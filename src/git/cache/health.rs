//! The health file: the last success and failure of a remote's updates, for any process to read.
//!
//! The file has a fixed length and is overwritten in place. That is cheap for an idle update, and
//! still works when the disk is full, which is just when an operator needs it. A checksum lets
//! readers detect a torn write.

use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::git::spec::digest;
use crate::sys::fork::PrivateFd;

const HEADER: &str = "hotpath-git-health 1\n";
const FILE_LENGTH: usize = 2048;
const MAX_MESSAGE_BYTES: usize = 1700;

/// How often a writer tries to lock the file, a millisecond apart, before it writes without the
/// lock. The holder needs only microseconds, unless its process is frozen.
const MAX_LOCK_ATTEMPTS: usize = 3000;
/// How often a reader reads the file before it gives up, since it may see a write half done.
const MAX_READ_ATTEMPTS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FetchHealth {
    /// When the last update that succeeded began.
    pub last_success: Option<SystemTime>,
    /// The last failure, which is kept after a recovery.
    pub last_failure: Option<Failure>,
    /// When the first update in the current run of failures ended. `None` if the last one
    /// succeeded.
    pub failing_since: Option<SystemTime>,
    /// The duration of the last update, whether or not it succeeded.
    pub duration: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// One line, with no secrets.
    pub message: String,
    pub stalled: bool,
    pub at: SystemTime,
}

/// A transition between healthy and failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthChange {
    Failing,
    Recovered { after: Duration },
}

impl FetchHealth {
    /// The failure of the last update, or `None` if that succeeded.
    pub fn current_failure(&self) -> Option<&Failure> {
        self.failing_since.and(self.last_failure.as_ref())
    }

    /// Takes no lock. If the file is missing or damaged, every field is `None`.
    pub(super) fn read(path: &Path) -> Self {
        let mut attempts = (0..MAX_READ_ATTEMPTS).map_while(|_| fs::read(path).ok());
        attempts
            .find_map(|bytes| Self::decode(&bytes))
            .unwrap_or_default()
    }

    /// Adds an update that has just ended. Each change is returned to only one process, which
    /// alerts.
    pub(super) fn record(
        path: &Path,
        duration: Duration,
        failure: Option<Failure>,
    ) -> io::Result<Option<HealthChange>> {
        let mut options = File::options();
        let file = PrivateFd::open(|| options.write(true).create(true).open(path))?;
        for _ in (0..MAX_LOCK_ATTEMPTS).take_while(|_| file.try_lock().is_err()) {
            thread::sleep(Duration::from_millis(1));
        }
        let mut health = Self::read(path);
        let change = health.add(SystemTime::now() - duration, duration, failure);
        file.write_all_at(health.encode().as_bytes(), 0)?;
        Ok(change)
    }

    fn add(
        &mut self,
        began: SystemTime,
        duration: Duration,
        failure: Option<Failure>,
    ) -> Option<HealthChange> {
        self.duration = Some(duration);
        let Some(failure) = failure else {
            self.last_success = Some(began);
            let after = (began + duration).duration_since(self.failing_since.take()?);
            return Some(HealthChange::Recovered {
                after: after.unwrap_or_default(),
            });
        };
        let change = self
            .failing_since
            .is_none()
            .then_some(HealthChange::Failing);
        self.failing_since.get_or_insert(failure.at);
        self.last_failure = Some(failure);
        change
    }

    fn encode(&self) -> String {
        let since_epoch = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut text = HEADER.to_owned();
        for (key, span) in [
            ("succeeded", self.last_success.map(since_epoch)),
            ("failing-since", self.failing_since.map(since_epoch)),
            ("duration", self.duration),
        ] {
            if let Some(span) = span {
                let _ = writeln!(text, "{key} {}", span.as_nanos());
            }
        }
        if let Some(failure) = &self.last_failure {
            let key = if failure.stalled { "stalled" } else { "failed" };
            let _ = write!(text, "{key} {} ", since_epoch(failure.at).as_nanos());
            let fits = |&(offset, _): &(usize, char)| offset < MAX_MESSAGE_BYTES;
            text.extend(
                failure
                    .message
                    .char_indices()
                    .take_while(fits)
                    .map(|(_, c)| c),
            );
            text.push('\n');
        }
        let stored = digest::append_checksum(&text);
        format!("{stored}{}", " ".repeat(FILE_LENGTH - stored.len()))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes.get(..FILE_LENGTH)?).ok()?;
        let body = digest::strip_checksum(text.trim_end_matches(' '))?;
        let mut health = Self::default();
        for line in body.strip_prefix(HEADER)?.split_terminator('\n') {
            let mut words = line.splitn(3, ' ');
            let key = words.next()?;
            let span = Duration::from_nanos(words.next()?.parse().ok()?);
            match key {
                "succeeded" => health.last_success = Some(UNIX_EPOCH + span),
                "failing-since" => health.failing_since = Some(UNIX_EPOCH + span),
                "duration" => health.duration = Some(span),
                "failed" | "stalled" => {
                    health.last_failure = Some(Failure {
                        message: words.next()?.to_owned(),
                        stalled: key == "stalled",
                        at: UNIX_EPOCH + span,
                    });
                }
                _ => return None,
            }
        }
        Some(health)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn failure(message: &str, nanos: u64) -> Failure {
        Failure {
            message: message.to_owned(),
            stalled: nanos.is_multiple_of(2),
            at: UNIX_EPOCH + Duration::from_nanos(nanos),
        }
    }

    #[test]
    fn of_many_writers_one_is_told_of_each_change() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("health");
        let changes = |result: Option<Failure>| {
            let record = || FetchHealth::record(&path, Duration::ZERO, result.clone()).unwrap();
            thread::scope(|scope| {
                let writers = [(); 4].map(|()| scope.spawn(record));
                let told = writers
                    .into_iter()
                    .filter_map(|writer| writer.join().unwrap());
                told.collect::<Vec<_>>()
            })
        };
        assert_eq!(changes(None), []);
        assert_eq!(changes(Some(failure("a", 1))), [HealthChange::Failing]);
        assert_eq!(changes(Some(failure(&"é".repeat(5000), 2))), []);
        assert_eq!(
            FetchHealth::read(&path).failing_since,
            Some(failure("a", 1).at)
        );
        assert!(matches!(
            changes(None)[..],
            [HealthChange::Recovered { .. }]
        ));
        assert_eq!(FetchHealth::read(&path).current_failure(), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn it_round_trips_and_any_damage_is_detected(
            updates in prop::collection::vec((prop::option::of("(sum |[ é0-9]){0,6}"), any::<u64>()), 0..4),
            offset in 0..FILE_LENGTH,
        ) {
            let mut health = FetchHealth::default();
            for (message, nanos) in updates {
                let span = Duration::from_nanos(nanos);
                health.add(UNIX_EPOCH + span, span, message.map(|text| failure(&text, nanos)));
            }
            let mut bytes = health.encode().into_bytes();
            prop_assert_eq!(FetchHealth::decode(&bytes), Some(health));
            prop_assert_eq!(FetchHealth::decode(&bytes[..offset]), None);
            bytes[offset] ^= 1;
            prop_assert_eq!(FetchHealth::decode(&bytes), None);
        }
    }
}
