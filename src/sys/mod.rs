//! The code that the parts share for dealing with the operating system and the C libraries.
//!
//! - [`fork`] keeps a process's descriptors, locks and state out of its forked children.
//! - [`thread`] starts native threads with all signals blocked.
//! - [`subprocess`] runs a program that dies, with its children, when its caller does.
//! - [`activity`] measures whether such a program makes progress.
//! - [`tcp_info`] reads a TCP connection's progress from the kernel.
//! - [`owner`] lets root write into another user's folder as that user.
//! - [`panic`](mod@panic) describes a caught panic.
//! - [`versions`] reports the versions of the linked C libraries.

pub mod activity;
pub mod fork;
pub mod owner;
pub mod panic;
pub mod subprocess;
pub mod tcp_info;
pub mod thread;
pub mod versions;
