//! Classifies a process by its command line, to tell which of git's lock files it may own. No I/O.

use std::path::Path;

/// What the holder of a lock does to the repository. An update and a checkout can run at the same
/// time, each under its own lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fetching, under `update.lk`.
    Update,
    /// Changing the working tree, under `checkout.lk` in the same folder.
    Checkout,
}

impl Operation {
    /// The operation that the lock file at `path` protects. `None` for `mountpoint.lk`, which
    /// protects no repository.
    pub fn for_lock_file(path: &Path) -> Option<Self> {
        let mut kinds = [Self::Update, Self::Checkout].into_iter();
        kinds.find(|operation| path.ends_with(operation.lock_file_name()))
    }

    pub(super) fn lock_file_name(self) -> &'static str {
        match self {
            Self::Update => "update.lk",
            Self::Checkout => "checkout.lk",
        }
    }

    /// The operation during which Salt creates git's lock file `name`, a path relative to the git
    /// folder.
    pub(super) fn for_git_lock(name: &Path) -> Self {
        let checkout_locks = ["index.lock", "HEAD.lock", "ORIG_HEAD.lock", "refs/heads"];
        if is_among(name, &checkout_locks) {
            Self::Checkout
        } else {
            Self::Update
        }
    }
}

/// The kinds of process that can run in a repository.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// A process other than git, or a git command that only reads.
    LocksNothing,
    /// A helper that transfers or stores a fetch's data. It locks nothing, but can outlive the
    /// fetch.
    Transport,
    /// A command that Salt runs for this operation, or a helper that takes git's locks for that
    /// command.
    Performs(Operation),
    /// A command that reads, but may also refresh the index, such as `git status`.
    RefreshesIndex,
    /// Any other git, such as `gc` or an alias.
    Unknown,
}

impl Command {
    /// `name` is the process's `comm`, and `line` is its NUL-separated `/proc/<pid>/cmdline`.
    pub fn classify(name: &str, line: &str) -> Self {
        if name == "git" {
            return git_subcommand(line).map_or(Self::Unknown, Self::from_subcommand);
        }
        let last_word = line.split_terminator('\0').next_back().unwrap_or("");
        // Git passes the remote command as the last argument of ssh, or of ssh's replacement.
        if last_word.starts_with("git-upload-pack '") || name.starts_with("git-remote-http") {
            Self::Transport
        } else {
            Self::LocksNothing
        }
    }

    fn from_subcommand(command: &str) -> Self {
        match command {
            "annotate" | "archive" | "blame" | "cat-file" | "count-objects" | "diff-tree"
            | "for-each-ref" | "fsck" | "grep" | "help" | "log" | "ls-files" | "ls-remote"
            | "ls-tree" | "merge-base" | "name-rev" | "rev-list" | "rev-parse" | "shortlog"
            | "show" | "show-branch" | "show-ref" | "verify-pack" | "version" | "whatchanged" => {
                Self::LocksNothing
            }
            "index-pack" | "remote-ftp" | "remote-ftps" | "remote-http" | "remote-https"
            | "unpack-objects" => Self::Transport,
            "fetch" | "fetch-pack" | "remote" => Self::Performs(Operation::Update),
            "checkout" | "checkout--worker" | "clean" | "read-tree" | "reset" => {
                Self::Performs(Operation::Checkout)
            }
            "describe" | "diff" | "status" => Self::RefreshesIndex,
            // The helper for another kind of remote may write refs itself.
            _ if command.starts_with("remote-") => Self::Performs(Operation::Update),
            _ if command.starts_with("credential") => Self::LocksNothing,
            _ => Self::Unknown,
        }
    }

    pub fn is_part_of(self, operation: Operation) -> bool {
        self == Self::Performs(operation)
            || (self, operation) == (Self::Transport, Operation::Update)
    }

    /// Whether this command, with any arguments, could have created git's lock file `name`. This is
    /// broader than [`Operation::for_git_lock`]: a fetch can write a branch, and a checkout can
    /// delete a ref.
    pub fn may_own(self, name: &Path) -> bool {
        match self {
            Self::LocksNothing | Self::Transport => false,
            Self::Performs(Operation::Update) => !is_among(name, &["index.lock", "ORIG_HEAD.lock"]),
            Self::Performs(Operation::Checkout) => {
                let fetch_locks = ["shallow.lock", "objects", "refs/remotes", "refs/tags"];
                !is_among(name, &fetch_locks)
            }
            Self::RefreshesIndex => name == Path::new("index.lock"),
            Self::Unknown => true,
        }
    }
}

/// Whether `name` is one of `prefixes`, is inside one of them, or is the reflog of such a ref.
fn is_among(name: &Path, prefixes: &[&str]) -> bool {
    let name = name.strip_prefix("logs").unwrap_or(name);
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// The first argument after git's global options.
fn git_subcommand(line: &str) -> Option<&str> {
    let mut words = line.split('\0').skip(1);
    loop {
        match words.next()? {
            "-c" | "-C" | "--git-dir" | "--work-tree" => drop(words.next()),
            option if option.starts_with('-') => {}
            command => return Some(command),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn command(line: &str) -> Command {
        let name = line.split(' ').next().unwrap();
        Command::classify(name, &format!("{}\0", line.replace(' ', "\0")))
    }

    #[test]
    fn no_argument_is_taken_for_gits_command() {
        for (line, expected) in [
            (
                "git fetch origin show",
                Command::Performs(Operation::Update),
            ),
            (
                "git -c a=b -C fetch --no-pager log fetch",
                Command::LocksNothing,
            ),
            (
                "git --work-tree log checkout",
                Command::Performs(Operation::Checkout),
            ),
            ("git -c", Command::Unknown),
            ("less fetch", Command::LocksNothing),
        ] {
            assert_eq!(command(line), expected, "{line}");
        }
    }

    #[test]
    fn only_the_ssh_of_a_fetch_is_part_of_an_update() {
        let is_part = |line| Command::classify("ssh", line).is_part_of(Operation::Update);
        assert!(is_part("ssh\0host\0git-upload-pack '/a.git'\0"));
        assert!(!is_part("ssh\0host\0git-receive-pack '/a.git'\0"));
        assert!(!is_part("ssh: /run/control [mux]\0"));
    }

    #[test]
    fn a_command_may_own_only_what_it_can_lock() {
        let fetch_locks = ["shallow.lock", "logs/refs/remotes/origin/a.lock"];
        let shared_locks = ["HEAD.lock", "refs/heads/a.lock", "packed-refs.lock"];
        let index = ["index.lock"];
        for (line, expected) in [
            ("git log", [false, false, false]),
            ("git remote-https origin", [false, false, false]),
            ("git index-pack --stdin", [false, false, false]),
            ("git fetch", [true, true, false]),
            ("git fetch-pack --stateless-rpc", [true, true, false]),
            ("git remote-hg origin", [true, true, false]),
            ("git checkout a", [false, true, true]),
            ("git diff", [false, false, true]),
            ("git gc", [true, true, true]),
        ] {
            for (names, expected) in [&fetch_locks[..], &shared_locks, &index]
                .into_iter()
                .zip(expected)
            {
                for name in names {
                    let may_own = command(line).may_own(Path::new(name));
                    assert_eq!(may_own, expected, "{line}: {name}");
                }
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn no_value_or_argument_hides_the_command(value in "[^\0]{0,12}", rest in "(?s).{0,20}") {
            let line = format!("git\0-c\0{value}\0--bare\0fetch\0{rest}");
            prop_assert_eq!(Command::classify("git", &line), Command::Performs(Operation::Update));
        }
    }
}
