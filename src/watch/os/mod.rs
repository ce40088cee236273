//! The beacon's calls into the operating system: inotify, reads of files and the mount table.
//!
//! Nothing here knows about rules or the watch tree.

pub mod checksum;
pub mod disk;
pub mod inbox;
pub mod instance;
pub mod instances;
pub mod long_path;
pub mod mounts;
pub mod own_reads;
pub mod watches;
