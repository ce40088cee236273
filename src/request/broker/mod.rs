//! The request broker: the master's end of the request channel.
//!
//! The [`Broker`] is an epoll loop between the request port and the master's worker processes. It
//! runs on one thread, which never blocks on a peer or a disk. Each worker process talks to it
//! through a [`WorkerLink`].
//!
//! The modules are layers. Each imports only from the rows below its own:
//!
//! | Module | Job |
//! |---|---|
//! | `server` | The event loop, which joins the other layers |
//! | `net`, `sched`, `activity` | Sockets and ZMTP; the policy; the record of what workers do |
//! | `classify` | Finds a request's command and sender |
//! | `storage` | Holds the bodies of requests and replies, in memory or on disk |
//! | `limits`, `peer_id` | Sizes and ids that the layers share |
//!
//! `docs/internals/request-broker.md` follows a request through them.

pub mod activity;
mod classify;
mod limits;
mod net;
mod peer_id;
mod sched;
mod server;
mod storage;

pub use classify::{Cipher, Framing, KeyEpoch, Keys, ReadFailure, Routes};
pub use net::{DispatchHeader, Endpoint, Outcome, WORKER_FAILED, WorkerLink};
pub use sched::Statistics;
pub use server::{Broker, Heartbeat, Settings};
pub use storage::try_concat;
