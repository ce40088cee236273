//! One run of `git` against a remote: its environment and config, its progress, and its error.
//!
//! Every user of the host can read a command line. So the URL and each secret go through the
//! environment, which only the same user can read.

use std::cell::RefCell;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::{Duration, Instant};

use super::messages;
use crate::git::config::Settings;
use crate::git::net::control::FetchControl;
use crate::git::spec::url::{Address, Scheme, Server, split_login};
use crate::git::{Error, Result};
use crate::sys::activity::{ActivityMeter, Role};
use crate::sys::owner::as_process_user;
use crate::sys::subprocess::{Command, NOT_FOUND, Output};

/// The name under which git knows the remote.
pub const REMOTE: &str = "hotpath";

/// The variables that would point git at another repository, or print secrets.
const UNWANTED_VARIABLES: [&str; 17] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_CONFIG",
    "GIT_CURL_VERBOSE",
    "GIT_GRAFT_FILE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_INTERNAL_SUPER_PREFIX",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_QUARANTINE_PATH",
    "GIT_REFERENCE_BACKEND",
    "GIT_REPLACE_REF_BASE",
    "GIT_SHALLOW_FILE",
    "GIT_TRACE_REDACT",
    "GIT_WORK_TREE",
];

/// These override the user's config. A git that is too old to know a key lacks its feature too.
const FIXED_CONFIG: [(&str, &str); 3] = [
    ("core.fsmonitor", ""),
    ("core.hooksPath", "/dev/null"),
    ("protocol.ext.allow", "never"),
];

const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);

/// A process that uses this much CPU time between two samples is computing, and not just waking up.
const MIN_BUSY_TICKS: u64 = 3;

/// How many of git's last lines an error quotes, and how much of each.
const MAX_LINES: usize = 6;
const MAX_LINE_LENGTH: usize = 1000;

/// The update for which git runs.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub settings: &'a Settings,
    pub control: &'a FetchControl,
    pub notices: &'a RefCell<Vec<String>>,
}

pub struct Invocation<'a> {
    pub command: Command,
    pub caller: Caller<'a>,
    /// The server that the URL names as it is written, if we can parse it. git may rewrite the URL.
    pub server: Option<Server>,
    /// The same for the remote's own URL. It differs from `server` for a submodule.
    pub origin: Option<Server>,
    /// Whether the remote's keys and `ssl_verify` were configured for this URL's server.
    pub is_origin: bool,
    /// Whether git gets the `user`, `password` and `privkey` of Salt's config.
    pub has_salts_login: bool,
}

impl<'a> Invocation<'a> {
    /// A `git` without arguments, for which [`REMOTE`] is `url`.
    pub fn new(caller: Caller<'a>, url: &str, has_salts_login: bool) -> Result<Self> {
        let is_submodule = url != caller.settings.url;
        let (server, origin) = (server_of(url), server_of(&caller.settings.url));
        let pair = origin.as_ref().zip(server.as_ref());
        let mut git = Self {
            command: command(),
            caller,
            is_origin: !is_submodule || pair.is_some_and(|(ours, its)| ours.is_same_origin(its)),
            has_salts_login,
            server,
            origin,
        };
        for (key, value) in FIXED_CONFIG {
            git.set_config(key, value);
        }
        if is_submodule {
            git.restrict_to_submodule(url)?;
        }
        git.set_url(url)?;
        Ok(git)
    }

    /// Adds a setting as `git -c` does, but off the command line. `GIT_CONFIG_COUNT` needs git 2.31.
    pub fn set_config(&mut self, key: &str, value: &str) {
        assert!(
            !key.contains('='),
            "git would take part of a key as its value"
        );
        let variable = self.command.env.entry("GIT_CONFIG_PARAMETERS".into());
        let settings = variable.or_default();
        if !settings.is_empty() {
            settings.push(" ");
        }
        settings.push(quote(format!("{key}={value}")));
    }

    /// git puts the URL on the command lines of its own children, so it gets none with a secret.
    fn set_url(&mut self, written: &str) -> Result<()> {
        const SHORTHAND: &str = "hotpath-login:";

        if written.starts_with("ext::") || written.starts_with("fd::") {
            return Err(Error::refused("its URL may not start with ext:: or fd::"));
        }
        let mut url = match &self.server {
            Some(server) if server.is_http() && server.url.contains(['?', '#']) => {
                return Err(Error::refused(
                    "its URL has a ? or a #, and git would show what follows on a command line",
                ));
            }
            Some(server) => server.url.clone(),
            None if has_secret_login(written) => {
                return Err(Error::refused(
                    "the login in its URL would be on a command line: use a credential helper",
                ));
            }
            None => written.to_owned(),
        };
        let has_stripped_login = |server: &Server| match server.scheme {
            Scheme::Ssh => server.password.is_some(),
            _ => server.user.is_some(),
        };
        if self.server.as_ref().is_some_and(has_stripped_login) {
            // Stripping the login must not make one of the user's `insteadOf` rules match. git
            // rewrites a URL only once, so a rule of our own keeps the user's from applying.
            let (prefix, rest) = url.split_at(url.find('=').unwrap_or(url.len()));
            self.set_config(&format!("url.{prefix}.insteadOf"), SHORTHAND);
            url = format!("{SHORTHAND}{rest}");
        }
        self.set_config(&format!("remote.{REMOTE}.url"), &url);
        Ok(())
    }

    /// Whoever can push chooses a submodule's URL, so git applies its policy for such URLs.
    fn restrict_to_submodule(&mut self, url: &str) -> Result<()> {
        self.command.env("GIT_PROTOCOL_FROM_USER", "0");
        // ssh may put the user's name into the shell command of a `ProxyCommand`.
        let is_plain = |user: &str| {
            user.chars()
                .all(|c| c.is_alphanumeric() || "-._@+".contains(c))
        };
        match Address::parse(url)? {
            // The caller allows a local submodule only in a local repository.
            Address::Local(_) => self.set_config("protocol.file.allow", "always"),
            _ if url
                .split_once("::")
                .is_some_and(|(name, _)| !name.contains('[')) =>
            {
                return Err(Error::refused(
                    "a submodule's URL may not name a remote helper",
                ));
            }
            Address::Network(Server {
                scheme: Scheme::Ssh,
                user: Some(user),
                ..
            }) if !is_plain(&user) => {
                return Err(Error::refused("a submodule's URL may not have such a user"));
            }
            _ => {}
        }
        Ok(())
    }

    /// Runs git under the stall limit and the deadline, and returns its standard output.
    pub fn run(self) -> Result<Vec<u8>> {
        let control = self.caller.control;
        let (mut meter, mut sampled, mut bytes) = (ActivityMeter::default(), Instant::now(), 0);
        let check = |group| {
            if sampled.elapsed() >= SAMPLE_INTERVAL {
                sampled = Instant::now();
                let activity = meter.sample(group, role_in_the_transfer);
                bytes += activity.bytes;
                control.set_bytes(bytes);
                if activity.cpu_ticks >= MIN_BUSY_TICKS {
                    return control.step();
                }
            }
            control.check()
        };
        // Only the user that git runs as may read its counters.
        let output = control.transfer(|| as_process_user(|| self.command.run(check))?)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let notices = stderr.lines().filter_map(messages::first_use_notice);
        self.caller.notices.borrow_mut().extend(notices);
        match output.status {
            0 => Ok(output.stdout),
            NOT_FOUND => Err(Error::refused("the git command is not in the PATH")),
            _ => Err(Error::Command(self.describe_failure(&output))),
        }
    }

    fn describe_failure(&self, output: &Output) -> String {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let is_filler = |line: &&str| {
            let starts = [
                "@@@",
                "Please make sure you have",
                "and the repository exists",
            ];
            line.is_empty() || starts.iter().any(|start| line.starts_with(start))
        };
        let lines = stderr.split(['\n', '\r']).map(str::trim);
        let lines: Vec<_> = lines.filter(|line| !is_filler(line)).collect();
        // A line is redacted before it is cut, since a part of a secret would not be recognised.
        let shorten = |line: &&str| -> String {
            let line = self.caller.settings.sanitize(line);
            line.chars().take(MAX_LINE_LENGTH).collect()
        };
        let last = lines[lines.len().saturating_sub(MAX_LINES)..].iter();
        let last: Vec<_> = last.map(shorten).collect();
        let (status, advice) = (output.status, messages::advice(&stderr));
        format!(
            "git exited with status {status}: {}{advice}",
            last.join(" | ")
        )
    }
}

/// A `git` with the user's environment, but which uses no other repository and cannot prompt.
fn command() -> Command {
    let mut command = Command::new("git");
    for name in UNWANTED_VARIABLES {
        command.env.remove(OsStr::new(name));
    }
    // `SSH_ASKPASS` is usually a desktop's dialog, unless it is forced on ssh to supply a secret.
    if env::var_os("SSH_ASKPASS_REQUIRE").is_none_or(|value| value != "force") {
        command.env.remove(OsStr::new("SSH_ASKPASS"));
        command.env.remove(OsStr::new("DISPLAY"));
        command.env("SSH_ASKPASS_REQUIRE", "never");
    }
    command.env("GIT_TERMINAL_PROMPT", "0");
    command.env("GCM_INTERACTIVE", "never");
    // Some errors are recognised by their English text.
    command.env("LANGUAGE", "C");
    // A service may have no `HOME`, without which git reads none of the user's config.
    if let Some(home) = env::home_dir() {
        command.env("HOME", home);
    }
    command
}

/// How a process's activity counts as progress. That of a credential helper or of a `ProxyCommand`
/// does not, since it may be a loop that retries for ever.
fn role_in_the_transfer(name: &str, parent: &str) -> Option<Role> {
    match name {
        // The hop to a jump host.
        "ssh" if parent == "ssh" => Some(Role::Tunnel),
        "git" | "git-upload-pack" | "ssh" => Some(Role::Receiver),
        _ => name.starts_with("git-remote-").then_some(Role::Receiver),
    }
}

fn server_of(url: &str) -> Option<Server> {
    match Address::parse(url) {
        Ok(Address::Network(server)) => Some(server),
        _ => None,
    }
}

/// Whether a URL that only git understands has a password, or an HTTP user, which may be a token.
fn has_secret_login(url: &str) -> bool {
    url.split_once("://").is_some_and(|(scheme, rest)| {
        let is_http = scheme.to_ascii_lowercase().contains("http");
        let (login, _) = split_login(rest);
        login.is_some_and(|login| is_http || login.contains(':'))
    })
}

/// Quotes `text` as one word, for a shell and for `GIT_CONFIG_PARAMETERS`.
pub fn quote(text: impl AsRef<OsStr>) -> OsString {
    let pieces = text.as_ref().as_bytes().split(|&byte| byte == b'\'');
    let escaped = pieces.collect::<Vec<_>>().join(&br"'\''"[..]);
    OsString::from_vec([b"'", &escaped[..], b"'"].concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(50))]

        #[test]
        fn git_reads_back_any_quoted_value(value in r#"['"\\!$ =\naé]{0,8}"#) {
            let mut git = Command::new("git");
            git.env("GIT_CONFIG_PARAMETERS", quote(format!("a.b={value}")));
            let output = git.args(["config", "a.b"]).run(|_| Result::Ok(())).unwrap();
            prop_assert_eq!(output.stdout, format!("{value}\n").into_bytes());
        }
    }
}
