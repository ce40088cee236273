//! What the workers are doing and have done lately: by request, by command and by minion.
//!
//! [`Activity`] only observes, and decides nothing. Like the scheduler, it does no I/O and reads no
//! clock. Its size does not depend on the number of minions or requests.

mod durations;
mod heavy_hitters;
mod tracker;
mod worker_time;

pub use durations::{BUCKET_BOUNDS, Distribution};
pub use tracker::{Activity, Ended, Request, Snapshot};
pub use worker_time::{Consumer, Source};
