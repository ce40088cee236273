//! The broker's transport: ZMTP over non-blocking TCP and Unix sockets.
//!
//! The broker has a [`Connection`] for each client and each worker. A worker process holds the
//! other end of its connection as a [`WorkerLink`].

mod connection;
mod endpoint;
mod socket;
mod worker_link;
pub mod zmtp;

pub use connection::{Connection, Incoming, SendError};
pub use endpoint::{Endpoint, accept};
pub use worker_link::{DispatchHeader, Outcome, WORKER_FAILED, WorkerLink};
