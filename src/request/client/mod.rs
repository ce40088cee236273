//! The client side of Salt's request channel, on libzmq `REQ` sockets.
//!
//! Three types matter, from the top down:
//!
//! - An [`EventLoopDriver`] runs all the clients of one event loop. The loop watches a single
//!   descriptor.
//! - A `Client` does the I/O for one of Salt's request clients, over one connection at a time.
//! - A `Session` is that client's policy: which request to send next, when to time out and when to
//!   reconnect. It has no socket and reads no clock ("sans-I/O").
//!
//! Salt's protocol has no request id, so a reply can be matched only by the connection that it
//! arrives on. A connection therefore carries one request at a time, and is closed if that request
//! ends without a reply. A late reply can then never be taken for the reply to a later request.

mod backoff;
#[expect(clippy::module_inception, reason = "each file is named for its type")]
mod client;
mod connection;
mod contexts;
mod counters;
mod driver;
mod idle_pool;
mod poller;
mod session;

pub use backoff::Backoff;
pub use client::{ClientId, Outcome};
pub use connection::{Endpoint, Keepalive};
pub use counters::Counters;
pub use driver::EventLoopDriver;
pub use session::{RequestFailure, RequestId};
