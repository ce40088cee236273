//! The beacon's calls into the operating system: inotify, directory listings and the mount table.
//!
//! Nothing here knows about rules or the watch tree.

pub mod disk;
pub mod instance;
pub mod long_path;
pub mod mounts;
pub mod own_listings;
