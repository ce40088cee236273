//! The command under which a request is counted and shown.
//!
//! The names are a fixed set, so a peer's text never becomes a key of the status or a label of a
//! metric.

/// The commands that Salt's workers serve in the clear.
const CLEAR: &[&str] = &[
    "_auth",
    "get_token",
    "mk_token",
    "ping",
    "publish",
    "runner",
    "wheel",
];

/// The commands that they serve encrypted, in any reviewed release.
const ENCRYPTED: &[&str] = &[
    "_dir_list",
    "_file_envs",
    "_file_find",
    "_file_hash",
    "_file_hash_and_stat",
    "_file_list",
    "_file_list_emptydirs",
    "_file_recv",
    "_handle_minion_event",
    "_master_opts",
    "_master_tops",
    "_mine",
    "_mine_delete",
    "_mine_flush",
    "_mine_get",
    "_minion_event",
    "_pillar",
    "_register_resources",
    "_return",
    "_serve_file",
    "_symlink_list",
    "_syndic_return",
    "minion_pub",
    "minion_publish",
    "minion_runner",
    "pub_ret",
    "revoke_auth",
    "verify_minion",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Command(&'static str);

impl Command {
    /// Any name that Salt does not serve.
    pub const OTHER: Self = Self("other");
    /// The broker could not decrypt the request, or found no command in it.
    pub const UNREADABLE: Self = Self("unreadable");

    pub fn of_clear(name: Option<&str>) -> Self {
        Self::among(CLEAR, name)
    }

    pub fn of_encrypted(name: Option<&str>) -> Self {
        Self::among(ENCRYPTED, name)
    }

    fn among(known: &[&'static str], name: Option<&str>) -> Self {
        name.map_or(Self::UNREADABLE, |name| {
            let found = known.iter().copied().find(|&known| known == name);
            found.map_or(Self::OTHER, Self)
        })
    }

    pub fn name(self) -> &'static str {
        self.0
    }
}
