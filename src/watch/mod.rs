//! The inotify beacon: a [`Watcher`] reports each file change that its [`Rule`]s ask for.
//!
//! inotify(7) watches inodes, but a configured path means whatever is at that path now. So a rule
//! also watches every directory on the way to its path, and notices when the path is replaced. It
//! remembers the names in each directory that it covers, so that a scan can find the changes that
//! had no event: those in a new directory before its watch was added, and those lost in an overflow.
//!
//! The modules, from the top down. Each uses only those in later rows.
//!
//! | Module | Job |
//! |---|---|
//! | `watcher` | The handle that the minion's loop holds |
//! | `worker` | The task that makes a beacon's file system calls |
//! | `engine` | Turns kernel events and scans into updates of the tree, and into beacon events |
//! | `inventory_file` | When and how the inventory is written |
//! | `tree`, `state_runs` | What is known of the watched paths, and of Salt's running jobs |
//! | `inventory`, `checksums` | What `catch_up` keeps between runs, and the files to checksum |
//! | `rule`, `queue`, `os`, `job_file` | Config, the outgoing events, system calls, Salt's job file |
//! | `pool` | The threads that all beacons share |
//! | `details`, `mask`, `text` | An event's optional fields, its type's name, and paths as Unicode |
//! | `shared` | One value for all beacons, which ends with the last of them |
//!
//! `docs/internals/beacons.md` follows an event from the kernel to the master.

mod checksums;
mod details;
mod engine;
mod inventory;
mod inventory_file;
mod job_file;
mod mask;
mod os;
mod pool;
mod queue;
mod rule;
mod shared;
mod state_runs;
mod text;
mod tree;
mod watcher;
mod worker;

pub use details::Details;
pub use queue::backlog::{ByteBudget, Report};
pub use rule::{Audit, Options, Rule, RuleError};
pub use watcher::Watcher;
pub use worker::{Config, TickKind};
