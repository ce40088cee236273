//! Storage for the bodies of requests and replies, with an account of the memory that they take.
//!
//! The [`Store`] creates each [`Body`], and spools bodies to disk while memory is short. A
//! [`Cursor`] reads a body back without blocking.

mod body;
mod memory;
mod spool;
mod store;

pub use body::{Body, MIN_SPOOLED};
pub use memory::{Charge, release_free_memory, try_concat};
pub use store::{Cursor, Store};
