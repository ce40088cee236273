//! How a remote's updates have gone, in one small file that any process can read.
//!
//! The file has a fixed length and is overwritten in place. That is cheap for an idle update, and
//! still works when the disk is full, which is just when an operator needs it.

use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::digest;
use crate::sys::fork::PrivateFd;

const MARK: &str = "hotpath-git-health 1\n";
const LENGTH: usize = 2048;
const LONGEST_MESSAGE: usize = 1700;

/// How often a writer tries for the file's lock. Its holder needs microseconds, unless it is frozen.
const LOCK_TRIES: usize = 3000;
/// How often a reader looks, since it may meet a write half done.
const READ_TRIES: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// When the last update that succeeded began.
    pub last_success: Option<SystemTime>,
    /// It stays after a recovery.
    pub last_failure: Option<Failure>,
    /// When the first of the present run of failures ended.
    pub failing_since: Option<SystemTime>,
    /// Of the last update, however it ended.
    pub duration: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// One line, with no secrets.
    pub message: String,
    pub stalled: bool,
    pub at: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Failing,
    Recovered { after: Duration },
}

impl Failure {
    pub fn age(&self) -> Duration {
        self.at.elapsed().unwrap_or(Duration::MAX)
    }
}

impl Health {
    /// Why the last update failed, if it did.
    pub fn failure(self) -> Option<Failure> {
        self.failing_since.and(self.last_failure)
    }

    /// Waits for nobody. A file that is missing or damaged says that nothing is known.
    pub(super) fn read(path: &Path) -> Self {
        let mut looks = (0..READ_TRIES).map_while(|_| fs::read(path).ok());
        (looks.find_map(|bytes| Self::decode(&bytes))).unwrap_or_default()
    }

    /// Adds an update that has just ended. Of all processes, only one is told of each change.
    pub(super) fn record(
        path: &Path,
        took: Duration,
        failure: Option<Failure>,
    ) -> io::Result<Option<Change>> {
        let mut options = File::options();
        let file = PrivateFd::open(|| options.write(true).create(true).open(path))?;
        for _ in (0..LOCK_TRIES).take_while(|_| file.try_lock().is_err()) {
            thread::sleep(Duration::from_millis(1));
        }
        let mut health = Self::read(path);
        let change = health.add(SystemTime::now() - took, took, failure);
        file.write_all_at(health.encode().as_bytes(), 0)?;
        Ok(change)
    }

    fn add(&mut self, began: SystemTime, took: Duration, fault: Option<Failure>) -> Option<Change> {
        self.duration = Some(took);
        let Some(failure) = fault else {
            self.last_success = Some(began);
            let after = (began + took).duration_since(self.failing_since.take()?);
            return Some(Change::Recovered {
                after: after.unwrap_or_default(),
            });
        };
        let change = self.failing_since.is_none().then_some(Change::Failing);
        self.failing_since.get_or_insert(failure.at);
        self.last_failure = Some(failure);
        change
    }

    fn encode(&self) -> String {
        let since_epoch = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut text = MARK.to_owned();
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
            let fits = |&(place, _): &(usize, char)| place < LONGEST_MESSAGE;
            text.extend((failure.message.char_indices().take_while(fits)).map(|(_, it)| it));
            text.push('\n');
        }
        let sealed = digest::seal(&text);
        format!("{sealed}{}", " ".repeat(LENGTH - sealed.len()))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes.get(..LENGTH)?).ok()?;
        let body = digest::unseal(text.trim_end_matches(' '))?;
        let mut health = Self::default();
        for line in body.strip_prefix(MARK)?.split_terminator('\n') {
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
        let changes = |fault: Option<Failure>| {
            let record = || Health::record(&path, Duration::ZERO, fault.clone()).unwrap();
            thread::scope(|scope| {
                let writers = [(); 4].map(|()| scope.spawn(record));
                let told = writers.into_iter().filter_map(|it| it.join().unwrap());
                told.collect::<Vec<_>>()
            })
        };
        assert_eq!(changes(None), []);
        assert_eq!(changes(Some(failure("a", 1))), [Change::Failing]);
        assert_eq!(changes(Some(failure(&"é".repeat(5000), 2))), []);
        assert_eq!(Health::read(&path).failing_since, Some(failure("a", 1).at));
        assert!(matches!(changes(None)[..], [Change::Recovered { .. }]));
        assert_eq!(Health::read(&path).failure(), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn it_comes_back_whole_or_not_at_all(
            updates in prop::collection::vec((prop::option::of("(sum |[ é0-9]){0,6}"), any::<u64>()), 0..4),
            place in 0..LENGTH,
        ) {
            let mut health = Health::default();
            for (message, nanos) in updates {
                let span = Duration::from_nanos(nanos);
                health.add(UNIX_EPOCH + span, span, message.map(|it| failure(&it, nanos)));
            }
            let mut bytes = health.encode().into_bytes();
            prop_assert_eq!(Health::decode(&bytes), Some(health));
            prop_assert_eq!(Health::decode(&bytes[..place]), None);
            bytes[place] ^= 1;
            prop_assert_eq!(Health::decode(&bytes), None);
        }
    }
}
