//! The git provider: a cache of each remote, with a single writer and any number of readers.
//!
//! A [`Remote`] is one configured repository. A [`FetchPool`] updates several in parallel, and a
//! [`Saltenv`] overlays several for the file server.
//!
//! The cache is copy-on-write: nothing that a reader can see is ever changed. An update builds a
//! new bare repository beside the old one, and hard-links the packs that it keeps. It then
//! *publishes* the result by replacing one small file, the manifest, which names that repository
//! and lists every ref. The next update removes whatever the manifest does not name, so no other
//! crash recovery is needed.
//!
//! Each layer imports only from those below it:
//!
//! | Layer | Job |
//! |---|---|
//! | `remote` | Ties a remote's settings to its cache and its reader |
//! | `fetch` | Decides when to update, runs the updates, and collects garbage |
//! | `net`, `read` | The transports; the file server's and pillar's reads |
//! | `cache` | A remote's folder and the files in it |
//! | `config`, `fs` | A remote's settings; file helpers |
//! | `signing` | Verifies signatures |
//! | `spec`, `error` | URLs, refspecs and hashes; the error type |
//!
//! `docs/internals/git-provider.md` describes the files on disk and the fetch policy.

mod cache;
mod config;
mod error;
mod fetch;
mod fs;
mod net;
mod read;
mod remote;
mod signing;
mod spec;

pub use cache::health::{Failure, FetchHealth, HealthChange};
pub use cache::manifest::RefKinds;
pub use cache::store::Cache;
pub use cache::verification::RefusedRef;
pub use config::{Access, Depth, KnownHosts, Settings, TransportKind};
pub use error::{Error, Result};
pub use fetch::announce::{Announcer, Entry};
pub use fetch::changes::View;
pub use fetch::outcome::{FetchReport, Outcome};
pub use fetch::policy::{FetchReason, Lookup, LookupBackoff};
pub use fetch::pool::FetchPool;
pub use fetch::update::FetchJob;
pub use read::diff::LinkReach;
pub use read::layout::Layout;
pub use read::listing::Listing;
pub use read::reader::Reader;
pub use read::saltenv::{Found, Layer, Listed, Saltenv};
pub use read::shared::{Detach, SharedReader};
pub use read::snapshot::Snapshot;
pub use read::withdraw::withdraw;
pub use remote::{CacheStatus, Remote};
pub use signing::Signers;
pub use spec::redact::{redact, without_login};
