//! Follows each request from its dispatch to its end, and takes the snapshots for the status.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::durations::{Distribution, Durations};
use super::heavy_hitters::Usage;
use super::worker_time::{Consumer, Source, WorkerTime};
use crate::request::broker::classify::{Command, Label, Sender};
use crate::request::broker::peer_id::PeerId;

/// A snapshot lists at most this many of the requests that have ended since the one before.
const MAX_ENDED: usize = 64;

/// What may be shown of a request that a worker has been given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The worker's process, if it has told.
    pub pid: Option<u32>,
    pub minion: Option<Arc<str>>,
    pub address: Option<IpAddr>,
    pub command: Command,
    pub waited: Duration,
    pub ran: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ended {
    pub request: Request,
    pub at: Instant,
    pub has_failed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queue {
    pub count: usize,
    pub oldest_wait: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandSnapshot {
    pub count: u64,
    pub errors: u64,
    pub recent_worker_time: Duration,
    pub wait: Distribution,
    pub run: Distribution,
}

/// Each list starts with its largest entry. `_broker/activity.py` documents the fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub running: Vec<Request>,
    pub queues: Vec<(Command, Queue)>,
    pub commands: Vec<(Command, CommandSnapshot)>,
    pub top_consumers: Vec<Consumer>,
    /// The slowest requests that have ended since the last snapshot.
    pub ended: Vec<Ended>,
}

#[derive(Debug)]
struct Running {
    /// Its `ran` is the time that has been charged so far.
    request: Request,
    since: Instant,
    is_counted: bool,
}

impl Running {
    /// Charges the time since the last call. A request that hangs thus shows before it ends.
    fn charge(&mut self, now: Instant, worker_time: &mut WorkerTime) {
        let (request, ran) = (&mut self.request, now - self.since);
        let usage = Usage {
            time: ran.saturating_sub(mem::replace(&mut request.ran, ran)),
            requests: (!mem::replace(&mut self.is_counted, true)).into(),
        };
        let minion = request.minion.clone();
        let source = minion.map_or(Source::Address(request.address), Source::Minion);
        worker_time.add(now, source, request.command, usage);
    }
}

#[derive(Debug, Default)]
struct CommandTotals {
    count: u64,
    errors: u64,
    waits: Durations,
    runs: Durations,
}

#[derive(Debug, Default)]
pub struct Activity {
    /// By worker.
    running: BTreeMap<PeerId, Running>,
    commands: BTreeMap<Command, CommandTotals>,
    worker_time: WorkerTime,
    /// Slowest first.
    ended: Vec<Ended>,
}

impl Activity {
    pub fn start(
        &mut self,
        now: Instant,
        worker: PeerId,
        pid: Option<u32>,
        label: Label,
        waited: Duration,
    ) {
        let request = Request {
            pid,
            minion: match label.sender {
                Sender::Minion(id) => Some(id),
                Sender::Connection(_) => None,
            },
            address: label.address,
            command: label.command,
            waited,
            ran: Duration::ZERO,
        };
        self.commands.entry(label.command).or_default();
        let running = Running {
            request,
            since: now,
            is_counted: false,
        };
        self.running.insert(worker, running);
    }

    /// Forgets the request of a worker that died before reading it, since another worker runs it.
    pub fn cancel(&mut self, worker: PeerId) {
        self.running.remove(&worker);
    }

    /// Records that `worker` has replied to its request, or has died in it.
    pub fn end(&mut self, now: Instant, worker: PeerId, has_failed: bool) {
        let Some(mut running) = self.running.remove(&worker) else {
            return;
        };
        running.charge(now, &mut self.worker_time);
        let request = running.request;
        let totals = self.commands.entry(request.command).or_default();
        totals.count += 1;
        totals.errors += u64::from(has_failed);
        totals.waits.add(request.waited);
        totals.runs.add(request.ran);

        let is_slower = |other: &Ended| other.request.ran >= request.ran;
        if let rank @ ..MAX_ENDED = self.ended.partition_point(is_slower) {
            let ended = Ended {
                request,
                at: now,
                has_failed,
            };
            self.ended.truncate(MAX_ENDED - 1);
            self.ended.insert(rank, ended);
        }
    }

    /// Call this about once a second. `queued` has the command and arrival of each waiting request.
    pub fn take_snapshot(
        &mut self,
        now: Instant,
        queued: impl Iterator<Item = (Command, Instant)>,
    ) -> Snapshot {
        self.worker_time.expire(now);
        let mut running = Vec::new();
        for each in self.running.values_mut() {
            each.charge(now, &mut self.worker_time);
            running.push(each.request.clone());
        }
        running.sort_by_key(|request| Reverse(request.ran));
        Snapshot {
            running,
            queues: queues(now, queued),
            commands: self.commands(),
            top_consumers: self.worker_time.top_consumers(),
            ended: mem::take(&mut self.ended),
        }
    }

    fn commands(&mut self) -> Vec<(Command, CommandSnapshot)> {
        let mut commands = Vec::new();
        for (&command, totals) in &mut self.commands {
            let snapshot = CommandSnapshot {
                count: totals.count,
                errors: totals.errors,
                recent_worker_time: self.worker_time.of_command(command),
                wait: totals.waits.distribution(),
                run: totals.runs.distribution(),
            };
            commands.push((command, snapshot));
        }
        commands.sort_by_key(|(_, snapshot)| Reverse(snapshot.recent_worker_time));
        commands
    }
}

fn queues(
    now: Instant,
    waiting: impl Iterator<Item = (Command, Instant)>,
) -> Vec<(Command, Queue)> {
    let mut queues = BTreeMap::<_, Queue>::new();
    for (command, arrived_at) in waiting {
        let queue = queues.entry(command).or_default();
        queue.count += 1;
        queue.oldest_wait = queue.oldest_wait.max(now - arrived_at);
    }
    let mut queues = Vec::from_iter(queues);
    queues.sort_by_key(|(_, queue)| Reverse(queue.count));
    queues
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::broker::classify::Kind;

    const SECOND: Duration = Duration::from_secs(1);

    struct Master {
        activity: Activity,
        now: Instant,
    }

    impl Master {
        fn new() -> Self {
            Self {
                activity: Activity::default(),
                now: Instant::now(),
            }
        }

        fn start(&mut self, worker: PeerId, minion: &str, command: &str) {
            let label = Label {
                kind: Kind::Other,
                command: Command::of_encrypted(Some(command)),
                sender: Sender::Minion(minion.into()),
                address: None,
                pool: 0,
                is_signed_in: true,
                pillar_key: None,
                read_failure: None,
            };
            self.activity.start(self.now, worker, None, label, SECOND);
        }

        fn run(&mut self, minion: &str, command: &str, time: Duration) {
            self.start(0, minion, command);
            self.now += time;
            self.activity.end(self.now, 0, false);
        }

        fn after(&mut self, seconds: u32) -> Snapshot {
            let each_second = (0..seconds).map(|_| {
                self.now += SECOND;
                self.activity.take_snapshot(self.now, [].into_iter())
            });
            each_second.reduce(|_, latest| latest).unwrap()
        }
    }

    fn consumer(minion: &str, time: Duration, requests: u64, command: &str) -> Consumer {
        Consumer {
            source: Source::Minion(minion.into()),
            time,
            requests,
            command: Command::of_encrypted(Some(command)),
        }
    }

    #[test]
    fn a_hung_request_is_charged_as_it_runs_and_forgotten_a_minute_after_its_end() {
        let mut master = Master::new();
        master.run("web", "_return", SECOND);
        master.start(1, "web", "_pillar");
        let early = master.after(20);
        assert_eq!(early.running[0].ran, 20 * SECOND);
        let expected = consumer("web", 21 * SECOND, 2, "_pillar");
        assert_eq!(early.top_consumers, [expected]);

        let late = master.after(580);
        let charged = late.commands[0].1.recent_worker_time.as_secs();
        assert!((55..=65).contains(&charged), "{charged}");
        assert_eq!(late.commands[0].1.count, 0);

        master.activity.end(master.now, 1, true);
        let ended = master.after(1);
        assert_eq!(ended.ended[0].request.ran, 600 * SECOND);
        let (_, pillar) = &ended.commands[0];
        assert_eq!((pillar.count, pillar.errors), (1, 1));
        assert_eq!((pillar.wait.sum, pillar.run.sum), (SECOND, 600 * SECOND));

        let calm = master.after(65);
        assert!(calm.running.is_empty() && calm.ended.is_empty() && calm.top_consumers.is_empty());
    }

    #[test]
    fn a_busy_minion_stands_out_among_100_000_that_make_up_commands() {
        let (mut master, time) = (Master::new(), Duration::from_micros(200));
        for number in 0..100_000 {
            master.run(&format!("minion{number}"), &format!("cmd{number}"), time);
            if number % 20 == 0 {
                master.run("busy", "_return", time);
            }
        }
        master.run("slow", "_pillar", 2 * SECOND);
        let snapshot = master.after(1);
        let expected = [
            consumer("slow", 2 * SECOND, 1, "_pillar"),
            consumer("busy", SECOND, 5000, "_return"),
        ];
        assert_eq!(snapshot.top_consumers[..2], expected);
        assert!(snapshot.top_consumers.len() <= 10);
        let counts = snapshot.commands.iter();
        let counts: Vec<_> = counts.map(|(key, of)| (key.name(), of.count)).collect();
        assert_eq!(
            counts,
            [("other", 100_000), ("_pillar", 1), ("_return", 5000)]
        );
        assert_eq!(snapshot.ended.len(), MAX_ENDED);
        assert_eq!(snapshot.ended[0].request.minion.as_deref(), Some("slow"));
    }

    #[test]
    fn a_request_that_moves_to_another_worker_counts_once() {
        let mut master = Master::new();
        master.start(1, "web", "_return");
        master.activity.cancel(1);
        master.run("web", "_return", SECOND);
        let snapshot = master.after(1);
        assert_eq!(
            (snapshot.running.len(), snapshot.commands[0].1.count),
            (0, 1)
        );
    }
}
