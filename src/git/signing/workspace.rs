//! The temporary folder in which `ssh-keygen` and `gpg` work, apart from the user's own keys.

use std::ops::Range;
use std::path::{self, Path};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::git::{Error, Result};
use crate::sys::subprocess::Command;

/// Starts the folder's name, so that a sweep can find one that a killed process left behind.
pub const WORKSPACE_PREFIX: &str = "verify-";

/// How long a program may run. It needs milliseconds, unless it imports very many keys.
const TIMEOUT: Duration = Duration::from_secs(30);
/// With these, the shell reports that a program did not start, or was killed.
const SHELL_STATUSES: Range<u8> = 126..255;

/// Whether an object is trusted. An error completes a sentence about it, as "is not signed" does.
pub type Verdict = std::result::Result<(), &'static str>;

pub struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Dropping it removes the folder.
pub struct Workspace<'a> {
    folder: TempDir,
    check: &'a dyn Fn() -> Result<()>,
}

impl<'a> Workspace<'a> {
    /// An error of `check` ends any program that is running.
    pub fn create(parent: &Path, check: &'a dyn Fn() -> Result<()>) -> Result<Self> {
        let folder = TempDir::with_prefix_in(WORKSPACE_PREFIX, path::absolute(parent)?)?;
        Ok(Self { folder, check })
    }

    /// The cache's path is UTF-8, or else no object could have been read.
    pub fn folder(&self) -> String {
        self.folder.path().to_string_lossy().into_owned()
    }

    /// Writes the file `name`, and returns its path.
    pub fn write(&self, name: &str, content: &[u8]) -> Result<String> {
        let path = format!("{}/{name}", self.folder());
        fs_err::write(&path, content)?;
        Ok(path)
    }

    /// Runs `program` to its end. Of our environment, it gets only the `PATH`.
    pub fn run(&self, program: &str, arguments: &[&str], input: &[u8]) -> Result<Output> {
        let mut command = Command::new(program);
        command.env.retain(|name, _| name == "PATH");
        command.args(arguments).env("HOME", self.folder.path());
        command.env("LC_ALL", "C").env("TZ", "UTC");
        command.input = input.to_vec();
        let failure = |cause: &str| {
            Error::Refused(format!(
                "its signatures need {program}, which fails: {cause}"
            ))
        };
        let deadline = Instant::now() + TIMEOUT;
        let output = command.run(|_| {
            if Instant::now() > deadline {
                return Err(failure("it does not end"));
            }
            (self.check)()
        })?;
        let [stdout, stderr] = [&output.stdout, &output.stderr]
            .map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        if SHELL_STATUSES.contains(&output.status) {
            return Err(failure(&format!("status {}, {stderr}", output.status)));
        }
        Ok(Output {
            succeeded: output.status == 0,
            stdout,
            stderr,
        })
    }
}
