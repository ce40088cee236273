//! The inotify beacon: a [`Watcher`] reports each change that its [`Rule`]s ask for.
//!
//! A configured path means whatever is at that path now. So each rule watches every directory on
//! the way there, and keeps the names in each directory that it covers. Those names let it report
//! what happened while it could not listen: in a new directory, or past an overflow.

mod backlog;
mod disk;
mod engine;
mod job_file;
mod kernel;
mod long_path;
mod mask;
mod mounts;
mod outbox;
mod own_reads;
mod packed;
mod regex;
mod rule;
mod state_runs;
mod text;
mod tree;
mod watcher;
mod wildcard;
mod worker;

pub use backlog::{Budget, Report};
pub use rule::{Options, Rule, RuleError};
pub use watcher::Watcher;
pub use worker::{Config, Turn};
