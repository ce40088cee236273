//! The master's end of the request channel.
//!
//! The [`Broker`] moves bytes between sockets, on one thread that never waits for a peer or a disk.
//! Each worker process holds the other end of one of those sockets, a [`WorkerLink`]. On its way, a
//! request meets:
//!
//! 1. [`admission`], which decides whether there is memory to read it;
//! 2. the [`store`], which holds its [`body`] in memory or on disk, and later that of its reply;
//! 3. [`label`], which finds out what it is and whose;
//! 4. the [`scheduler`], which decides when it runs.
//!
//! The first and the last do no I/O and read no clock.
//!
//! The wire protocol is spoken here and not by libzmq, whose sockets neither tell of a departed
//! peer nor let one peer be left unread.

mod admission;
mod body;
mod client;
mod connection;
mod endpoint;
mod kept;
mod label;
mod labelling;
mod link;
mod memory;
mod notices;
mod order;
mod pool;
mod rota;
mod scan;
mod scheduler;
mod server;
#[cfg(test)]
mod simulation;
mod socket;
mod speeds;
mod spool;
mod statistics;
mod store;
mod zmtp;

pub use client::Heartbeat;
pub use endpoint::Endpoint;
pub use label::{Cipher, Framing, Keys, Routes, Stamp, Unread};
pub use link::{Briefing, WORKER_FAILED, WorkerLink};
pub use memory::try_concat;
pub use server::{Broker, Settings};
pub use statistics::Statistics;

/// Names one connection, of a client or a worker. It is never reused.
type PeerId = u64;
