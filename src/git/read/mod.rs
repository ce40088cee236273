//! Reading what an update has published. No read waits for an update or talks to a remote.
//!
//! A [`reader::Reader`] follows one remote's cache from one publication to the next. Each of Salt's
//! three roles builds on it:
//!
//! - gitfs looks files up in a [`saltenv::Saltenv`], straight from the packs.
//! - git pillar reads a [`snapshot::Snapshot`], which is a checkout inside the cache.
//! - winrepo gets a checkout outside the cache, from [`export`].
//!
//! [`diff`] tells an update which of the paths that those serve it is about to change.

pub mod blobs;
pub mod by_id;
mod checkout;
pub mod diff;
mod export;
mod filters;
mod inventory;
pub mod layout;
mod legacy;
pub mod link_index;
mod linked;
pub mod listing;
pub mod open_cache;
pub mod reader;
pub mod saltenv;
pub mod shared;
pub mod snapshot;
pub mod tree;
pub mod withdraw;
