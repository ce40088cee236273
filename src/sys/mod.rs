//! What the parts share of the operating system and the C libraries.
//!
//! - [`fork`] keeps what a process holds out of its forked children.
//! - [`thread`] starts native threads.
//! - [`owner`] has root write into another user's folder as that user.
//! - [`panic`] describes a caught panic, and [`versions`] names the linked C libraries.

pub mod fork;
pub mod owner;
pub mod panic;
pub mod thread;
pub mod versions;
