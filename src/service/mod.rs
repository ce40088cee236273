//! The service beacon's state machine, which decides when a service's status fires an event.
//!
//! It does no I/O and reads no clock: Python passes in each status and the time.

use std::collections::HashMap;
use std::time::Duration;

/// The options of one service.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub on_change_only: bool,
    pub emit_at_startup: bool,
    /// How long a new status must last before it is reported (debouncing).
    pub delay: Duration,
    /// If set, report only a service whose `running` has this value.
    pub only_when_running_is: Option<bool>,
}

/// The result of `service.status`: whether the service is running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Status {
    One(bool),
    /// A wildcard gives the status of each service that it matches.
    Many(Vec<(String, bool)>),
}

impl Status {
    fn has(&self, is_running: bool) -> bool {
        match self {
            Self::One(running) => *running == is_running,
            Self::Many(all) => all.iter().any(|(_, running)| *running == is_running),
        }
    }
}

#[derive(Debug)]
struct ServiceState {
    status: Status,
    /// The time of the last change, until it is reported.
    changed_at: Option<Duration>,
}

/// The last status of each service of one beacon.
#[derive(Debug, Default)]
pub struct Tracker(HashMap<String, ServiceState>);

impl Tracker {
    /// Records the status of `service` at the time `now`, and returns whether to fire an event.
    pub fn observe(
        &mut self,
        service: &str,
        status: Status,
        policy: Policy,
        now: Duration,
    ) -> bool {
        let state = self
            .0
            .entry(service.to_owned())
            .or_insert_with(|| ServiceState {
                status: status.clone(),
                changed_at: policy.emit_at_startup.then_some(now),
            });
        if state.status != status {
            *state = ServiceState {
                status,
                changed_at: Some(now),
            };
        }
        let has_delay_passed = |since: &mut Duration| now.saturating_sub(*since) >= policy.delay;
        let is_due = if policy.on_change_only {
            state.changed_at.take_if(has_delay_passed).is_some()
        } else {
            state.changed_at = None;
            true
        };
        is_due
            && policy
                .only_when_running_is
                .is_none_or(|wanted| state.status.has(wanted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON_CHANGE: Policy = Policy {
        on_change_only: true,
        emit_at_startup: false,
        delay: Duration::ZERO,
        only_when_running_is: None,
    };

    /// Feeds the tracker one status each second (`U` is up, `d` is down), and marks each event with
    /// `^`.
    fn events(statuses: &str, policy: Policy) -> String {
        let mut tracker = Tracker::default();
        let mut fires = |(second, status)| {
            let now = Duration::from_secs(second);
            tracker.observe("web", Status::One(status == 'U'), policy, now)
        };
        ((0..).zip(statuses.chars()))
            .map(|tick| if fires(tick) { '^' } else { '.' })
            .collect()
    }

    #[test]
    fn without_on_change_only_every_status_fires() {
        let policy = Policy {
            on_change_only: false,
            ..ON_CHANGE
        };
        assert_eq!(events("UUd", policy), "^^^");
    }

    #[test]
    fn each_change_fires_once() {
        assert_eq!(events("UUddUU", ON_CHANGE), "..^.^.");
    }

    #[test]
    fn the_first_status_fires_with_emit_at_startup() {
        let policy = Policy {
            emit_at_startup: true,
            ..ON_CHANGE
        };
        assert_eq!(events("UUU", policy), "^..");
    }

    #[test]
    fn a_restart_within_the_delay_fires_once() {
        let policy = Policy {
            delay: Duration::from_secs(3),
            ..ON_CHANGE
        };
        assert_eq!(events("UddUUUUUU", policy), "......^..");
    }

    #[test]
    fn every_stop_fires_when_only_stops_are_wanted() {
        let policy = Policy {
            only_when_running_is: Some(false),
            ..ON_CHANGE
        };
        assert_eq!(events("UddUUd", policy), ".^...^");
    }
}
