//! Rate limiting for the broker's warnings, so that no peer can flood the log.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

const SUMMARY_INTERVAL: Duration = Duration::from_secs(60);

/// A kind of warning. Each kind is throttled separately.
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
    UnreadableButAccepted,
    Unverified,
}

/// A topic whose messages are being suppressed.
#[derive(Debug)]
struct Throttled {
    since: Instant,
    suppressed: u64,
    latest: String,
}

/// Passes the first message of each topic at once, and then one summary each minute.
#[derive(Debug, Default)]
pub struct LogThrottle {
    throttled: BTreeMap<Topic, Throttled>,
    ready: Vec<String>,
}

impl LogThrottle {
    pub fn add(&mut self, now: Instant, topic: Topic, message: String) {
        if let Some(throttled) = self.throttled.get_mut(&topic) {
            throttled.suppressed += 1;
            throttled.latest = message;
        } else {
            self.ready.push(message);
            let throttled = Throttled {
                since: now,
                suppressed: 0,
                latest: String::new(),
            };
            self.throttled.insert(topic, throttled);
        }
    }

    /// Takes the remaining messages and summaries, due or not. Call it when the broker stops.
    pub fn take_remaining(&mut self, now: Instant) -> Vec<String> {
        self.take(now + SUMMARY_INTERVAL)
    }

    /// Takes the messages and summaries that are ready to be logged.
    pub fn take(&mut self, now: Instant) -> Vec<String> {
        self.throttled.retain(|_, throttled| {
            if now - throttled.since < SUMMARY_INTERVAL {
                return true;
            }
            throttled.since = now;
            let count = mem::take(&mut throttled.suppressed);
            if count > 0 {
                let summary = format!(
                    "{} ({count} like this in the last minute)",
                    throttled.latest
                );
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
        let (start, mut log_throttle) = (Instant::now(), LogThrottle::default());
        for number in 0..1000 {
            log_throttle.add(start, Topic::Garbage, format!("junk {number}"));
        }
        log_throttle.add(start, Topic::Memory, "full".into());
        assert_eq!(log_throttle.take(start), ["junk 0", "full"]);
        assert!(log_throttle.take(start + SUMMARY_INTERVAL / 2).is_empty());
        let summary = "junk 999 (999 like this in the last minute)";
        assert_eq!(log_throttle.take(start + SUMMARY_INTERVAL), [summary]);
        assert!(log_throttle.take(start + SUMMARY_INTERVAL * 2).is_empty());
        assert!(log_throttle.throttled.is_empty());
    }
}
