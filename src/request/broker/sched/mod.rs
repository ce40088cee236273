//! The broker's policy: [`Admission`] decides what is read, and the [`Scheduler`] what runs next.
//!
//! Nothing here does I/O or reads a clock. The time is an argument, so the tests simulate it.

mod admission;
mod download_speeds;
mod pool;
mod reply_cache;
mod round_robin;
mod scheduler;
#[cfg(test)]
mod simulation;
mod statistics;
mod write_order;

pub use admission::{Admission, Headroom, MemoryUsage, Priority, Upload};
pub use pool::HANG_TIMEOUT;
pub use reply_cache::ReplyCache;
pub use round_robin::{QueueEntry, RoundRobinQueue};
pub use scheduler::{Finished, ReplyTo, Scheduler};
pub use statistics::Statistics;
