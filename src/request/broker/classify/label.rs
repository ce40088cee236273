//! The result of classification: what the scheduler knows about a request.

use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use super::command::Command;
use super::keys::{KeyEpoch, ReadFailure};
use super::scan::Field;
use crate::request::broker::peer_id::PeerId;

/// The unit of fair queueing: a request's verified minion, or else its connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sender {
    Minion(Arc<str>),
    Connection(PeerId),
}

impl fmt::Display for Sender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minion(id) => write!(formatter, "the minion '{}'", id.escape_debug()),
            Self::Connection(_) => formatter.write_str("a client"),
        }
    }
}

/// Identifies a pillar request and its retries: the same bytes, under the same keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PillarKey {
    pub epoch: KeyEpoch,
    /// The request with its ciphertext replaced by the verified signature, which serves as a hash.
    pub request: Arc<[u8]>,
}

/// A stream of one minion's writes that must stay in order, even across connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteStream {
    Events,
    /// The chunks of one `cp.push`, identified by a hash of the file's path.
    Upload(u64),
}

/// How a request is scheduled, by its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    SignIn,
    Pillar,
    /// A read-only file server request with a small reply.
    Read,
    /// A read-only file server request for a file's content or a listing.
    Download,
    /// Changes state on the master. It runs even if its client has left, and only after the earlier
    /// writes of its connection and of its stream.
    Write(Option<WriteStream>),
    /// Runs even if its client has left, and waits for no other request.
    Other,
    /// The broker could not tell. It runs like `Other`, but a worker will most likely refuse it.
    Unreadable,
}

impl Kind {
    pub(super) fn of_clear(command: &str) -> Self {
        match command {
            "_auth" => Self::SignIn,
            "ping" | "publish" | "runner" | "wheel" | "mk_token" | "get_token" => Self::Other,
            _ => Self::Unreadable,
        }
    }

    pub(super) fn of_encrypted(command: &str, path: Option<&Field>) -> Self {
        match command {
            "_pillar" => Self::Pillar,
            "_file_find" | "_file_hash" | "_file_hash_and_stat" | "_file_envs" => Self::Read,
            "_serve_file"
            | "_file_list"
            | "_file_list_emptydirs"
            | "_dir_list"
            | "_symlink_list" => Self::Download,
            "_minion_event" => Self::Write(Some(WriteStream::Events)),
            "_file_recv" => {
                let mut hasher = DefaultHasher::new();
                hasher.write(path.map_or(&[], |path| &path.head));
                Self::Write(Some(WriteStream::Upload(hasher.finish())))
            }
            "minion_runner" | "minion_pub" | "minion_publish" | "pub_ret" | "_mine_get"
            | "_master_tops" | "_master_opts" | "verify_minion" => Self::Other,
            _ => Self::Write(None),
        }
    }

    /// Whether the request can be dropped once no client awaits its reply.
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::Pillar | Self::Read | Self::Download)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub kind: Kind,
    pub command: Command,
    pub sender: Sender,
    /// Where the request came from. The event loop sets it, since the request does not say.
    pub address: Option<IpAddr>,
    /// The index of the worker pool that runs the request.
    pub pool: usize,
    /// Whether the request was decrypted, which proves that its sender has a key.
    pub is_signed_in: bool,
    /// Set for a pillar request that may share the reply of an identical one.
    pub pillar_key: Option<PillarKey>,
    /// Set for an encrypted request that the broker could not read.
    pub read_failure: Option<ReadFailure>,
}

/// Which pool of workers runs each command.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    pub by_command: HashMap<String, usize>,
    pub default: usize,
}

impl Routes {
    /// The label of a request whose sender has not been verified.
    pub(super) fn label(&self, kind: Kind, client: PeerId, command: Option<&str>) -> Label {
        let pool = command.and_then(|command| self.by_command.get(command));
        Label {
            kind,
            command: Command::of_clear(command),
            sender: Sender::Connection(client),
            address: None,
            pool: pool.copied().unwrap_or(self.default),
            is_signed_in: false,
            pillar_key: None,
            read_failure: None,
        }
    }
}
