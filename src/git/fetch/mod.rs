//! Updating a remote's cache: the only code that publishes.
//!
//! [`pool`] runs updates in threads, and aborts those that [`stall`]. [`update`] is one update from
//! start to end: it asks [`policy`] whether to go ahead, takes the lock, has [`download`] fill a
//! staging repository, adds the [`submodules`], publishes the result, and then runs [`gc`].

pub mod announce;
pub mod changes;
mod context;
mod download;
mod gc;
mod haves;
pub mod outcome;
pub mod policy;
pub mod pool;
mod shallow;
mod short_listing;
mod stall;
mod submodules;
pub mod update;
mod verify;
