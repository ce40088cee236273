//! What a process in a repository has to do with git's lock files, by its command line. No I/O.

use std::path::Path;

/// What a lock's holder does. Both kinds can go on at once, each under its own lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Fetching, under `update.lk`.
    Update,
    /// Changing the working tree, under `checkout.lk` in the same folder.
    Checkout,
}

impl Work {
    /// The work that Salt does under the lock file at `path`, if it is work on a repository.
    pub fn under(path: &Path) -> Option<Self> {
        let mut kinds = [Self::Update, Self::Checkout].into_iter();
        kinds.find(|work| path.ends_with(work.lock_name()))
    }

    pub(super) fn lock_name(self) -> &'static str {
        match self {
            Self::Update => "update.lk",
            Self::Checkout => "checkout.lk",
        }
    }

    /// The work in which Salt creates the lock file `name`, which is relative to the git folder.
    pub(super) fn that_locks(name: &Path) -> Self {
        let of_checkouts = ["index.lock", "HEAD.lock", "ORIG_HEAD.lock", "refs/heads"];
        if is_among(name, &of_checkouts) {
            Self::Checkout
        } else {
            Self::Update
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Not git, or a git that locks nothing.
    Harmless,
    /// Carries or stores a fetch's data. It locks nothing, but can outlive the fetch.
    Transport,
    /// One that Salt runs for this work, or a helper that locks files for it.
    Does(Work),
    /// Reads, but may refresh the index.
    Compares,
    /// Any other git, such as `gc` or an alias.
    Unknown,
}

impl Command {
    /// `name` is the kernel's for the process, and `line` its command line as `/proc` gives it.
    pub fn of(name: &str, line: &str) -> Self {
        if name == "git" {
            return git_command(line).map_or(Self::Unknown, Self::of_git);
        }
        let last_word = line.split_terminator('\0').next_back().unwrap_or("");
        // That is how git calls ssh, or whatever stands in for it.
        if last_word.starts_with("git-upload-pack '") || name.starts_with("git-remote-http") {
            Self::Transport
        } else {
            Self::Harmless
        }
    }

    fn of_git(command: &str) -> Self {
        match command {
            "annotate" | "archive" | "blame" | "cat-file" | "count-objects" | "diff-tree"
            | "for-each-ref" | "fsck" | "grep" | "help" | "log" | "ls-files" | "ls-remote"
            | "ls-tree" | "merge-base" | "name-rev" | "rev-list" | "rev-parse" | "shortlog"
            | "show" | "show-branch" | "show-ref" | "verify-pack" | "version" | "whatchanged" => {
                Self::Harmless
            }
            "index-pack" | "remote-ftp" | "remote-ftps" | "remote-http" | "remote-https"
            | "unpack-objects" => Self::Transport,
            "fetch" | "fetch-pack" | "remote" => Self::Does(Work::Update),
            "checkout" | "checkout--worker" | "clean" | "read-tree" | "reset" => {
                Self::Does(Work::Checkout)
            }
            "describe" | "diff" | "status" => Self::Compares,
            // The helper for another kind of remote may write refs itself.
            _ if command.starts_with("remote-") => Self::Does(Work::Update),
            _ if command.starts_with("credential") => Self::Harmless,
            _ => Self::Unknown,
        }
    }

    pub fn is_part_of(self, work: Work) -> bool {
        self == Self::Does(work) || (self, work) == (Self::Transport, Work::Update)
    }

    /// Whether it could have created the lock file `name`, with any arguments. So this is wider
    /// than [`Work::that_locks`]: a fetch can write a branch, and a checkout can delete a ref.
    pub fn may_own(self, name: &Path) -> bool {
        match self {
            Self::Harmless | Self::Transport => false,
            Self::Does(Work::Update) => !is_among(name, &["index.lock", "ORIG_HEAD.lock"]),
            Self::Does(Work::Checkout) => {
                let of_fetches = ["shallow.lock", "objects", "refs/remotes", "refs/tags"];
                !is_among(name, &of_fetches)
            }
            Self::Compares => name == Path::new("index.lock"),
            Self::Unknown => true,
        }
    }
}

/// Whether `name` is one of `places`, lies in one, or is the log of such a ref.
fn is_among(name: &Path, places: &[&str]) -> bool {
    let name = name.strip_prefix("logs").unwrap_or(name);
    places.iter().any(|place| name.starts_with(place))
}

/// The word after git's own options.
fn git_command(line: &str) -> Option<&str> {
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
        Command::of(name, &format!("{}\0", line.replace(' ', "\0")))
    }

    #[test]
    fn no_argument_is_taken_for_gits_command() {
        for (line, expected) in [
            ("git fetch origin show", Command::Does(Work::Update)),
            (
                "git -c a=b -C fetch --no-pager log fetch",
                Command::Harmless,
            ),
            ("git -c", Command::Unknown),
            ("less fetch", Command::Harmless),
        ] {
            assert_eq!(command(line), expected, "{line}");
        }
    }

    #[test]
    fn only_the_ssh_of_a_fetch_is_part_of_an_update() {
        let is_part = |line| Command::of("ssh", line).is_part_of(Work::Update);
        assert!(is_part("ssh\0host\0git-upload-pack '/a.git'\0"));
        assert!(!is_part("ssh\0host\0git-receive-pack '/a.git'\0"));
        assert!(!is_part("ssh: /run/control [mux]\0"));
    }

    #[test]
    fn a_command_may_own_only_what_it_can_lock() {
        let of_fetches = ["shallow.lock", "logs/refs/remotes/origin/a.lock"];
        let of_both = ["HEAD.lock", "refs/heads/a.lock", "packed-refs.lock"];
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
            for (names, expected) in [&of_fetches[..], &of_both, &index]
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
            prop_assert_eq!(Command::of("git", &line), Command::Does(Work::Update));
        }
    }
}
