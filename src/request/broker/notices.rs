//! Messages for the log, at a rate that no peer can raise.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

const QUIET_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    BadPeer,
    TooLarge,
    Garbage,
    Stalled,
    Memory,
    Descriptors,
    Worker,
    Stuck,
    Spool,
    Refused,
    Unreadable,
    UnreadButAccepted,
    Unverified,
}

#[derive(Debug)]
struct Quiet {
    since: Instant,
    held_back: u64,
    latest: String,
}

/// Lets one message on each topic through at once, and then a summary each minute.
#[derive(Debug, Default)]
pub struct Notices {
    quiet: BTreeMap<Topic, Quiet>,
    ready: Vec<String>,
}

impl Notices {
    pub fn add(&mut self, now: Instant, topic: Topic, message: String) {
        if let Some(quiet) = self.quiet.get_mut(&topic) {
            quiet.held_back += 1;
            quiet.latest = message;
        } else {
            self.ready.push(message);
            let quiet = Quiet {
                since: now,
                held_back: 0,
                latest: String::new(),
            };
            self.quiet.insert(topic, quiet);
        }
    }

    /// Takes the counts that are not due yet, as the broker stops.
    pub fn take_last(&mut self, now: Instant) -> Vec<String> {
        self.take(now + QUIET_TIME)
    }

    /// Takes the messages that are due.
    pub fn take(&mut self, now: Instant) -> Vec<String> {
        self.quiet.retain(|_, quiet| {
            if now - quiet.since < QUIET_TIME {
                return true;
            }
            quiet.since = now;
            let count = mem::take(&mut quiet.held_back);
            if count > 0 {
                let summary = format!("{} ({count} like this in the last minute)", quiet.latest);
                self.ready.push(summary);
            }
            count > 0
        });
        mem::take(&mut self.ready)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_one_line_and_a_count_each_minute() {
        let (start, mut notices) = (Instant::now(), Notices::default());
        for number in 0..1000 {
            notices.add(start, Topic::Garbage, format!("junk {number}"));
        }
        notices.add(start, Topic::Memory, "full".into());
        assert_eq!(notices.take(start), ["junk 0", "full"]);
        assert!(notices.take(start + QUIET_TIME / 2).is_empty());
        let summary = "junk 999 (999 like this in the last minute)";
        assert_eq!(notices.take(start + QUIET_TIME), [summary]);
        assert!(notices.take(start + QUIET_TIME * 2).is_empty());
        assert!(notices.quiet.is_empty());
    }
}
