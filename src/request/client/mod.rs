//! The asking end of the request channel.
//!
//! Two types matter. A [`Reactor`] runs the clients of one event loop, which only has to watch one
//! descriptor. A `Session` is one client's policy: what to send next, when to give up and when to
//! connect again. It has no socket and reads no clock.
//!
//! The wire has no room for a request's number, so a connection carries one request at a time and
//! is dropped with any request that ends unanswered. That is why a late reply reaches nobody.

mod backoff;
mod connection;
mod contexts;
mod counters;
mod line;
mod parking;
mod poller;
mod reactor;
mod session;

pub use backoff::Backoff;
pub use connection::{Endpoint, Keepalive};
pub use counters::Counters;
pub use reactor::{LineId, Reactor};
pub use session::{End, Ticket};

/// How a request ended.
pub type Outcome = Result<zmq::Message, End>;
