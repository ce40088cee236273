//! The git provider: a cache of each remote that one writer updates and any number of readers use.
//!
//! A [`Remote`] is one configured repository. A [`Batch`] updates several at once, and a
//! [`Saltenv`] lays several over each other for the file server.
//!
//! Nothing that a reader can see is ever changed. An update builds a new bare repository beside
//! the old one, hard-linking the packs that it keeps, and then replaces one small file, the
//! manifest, which names that repository and holds every ref. Whatever the manifest does not name
//! is rubbish, and the next update removes it. That is all the crash recovery there is.

mod address;
mod batch;
mod blobs;
mod checkout;
mod digest;
mod download;
mod error;
mod export;
mod filters;
mod health;
mod inventory;
mod known_hosts;
mod legacy;
mod link;
mod local;
mod manifest;
mod network;
mod objects;
mod occasion;
mod pace;
mod pins;
mod redact;
mod refspec;
mod remote;
mod runtime;
mod saltenv;
mod shallow;
mod snapshot;
mod socket;
mod store;
mod submodules;
mod tree;
mod update;
mod upkeep;
mod view;

pub use batch::Batch;
pub use error::{Error, Result};
pub use health::{Change, Failure, Health};
pub use known_hosts::KnownHosts;
pub use manifest::RefKinds;
pub use occasion::Occasion;
pub use redact::{redact, without_login};
pub use remote::{Access, Remote, Settings};
pub use saltenv::{Found, Layer, Listed, Listing, Saltenv};
pub use shallow::Depth;
pub use snapshot::{Layout, Snapshot};
pub use update::{Outcome, Report};
pub use view::View;
