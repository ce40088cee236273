//! What the parts share of the operating system and the C libraries.
//!
//! - [`fork`] keeps what a process holds out of its forked children.
//! - [`thread`] starts native threads.
//! - [`tcp_info`] reads a TCP connection's progress from the kernel.
//! - [`owner`] has root write into another user's folder as that user.
//! - [`panic`] describes a caught panic, and [`versions`] names the linked C libraries.

pub mod fork;
pub mod owner;
pub mod panic;
pub mod tcp_info;
pub mod thread;
pub mod versions;
