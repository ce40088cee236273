//! The queue that carries events, warnings and counters from the worker thread to the minion's loop.

pub mod backlog;
pub mod outbox;
pub mod packed;
mod report;
mod stored;
