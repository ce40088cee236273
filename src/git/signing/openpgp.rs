//! Verifies OpenPGP signatures with `gpg`, in a keyring that has only the listed keys.

use super::keys::Keys;
use super::workspace::{Output, SIGNATURE, Verdict, Workspace};
use crate::git::{Error, Result};

/// With these, gpg reads no config, and starts neither an agent nor its network daemon. Being in
/// the keyring is what makes a key trusted.
const OPTIONS: [&str; 7] = [
    "--homedir=.",
    "--no-options",
    "--batch",
    "--no-tty",
    "--no-autostart",
    "--trust-model=always",
    "--status-fd=1",
];

/// The status keywords of which gpg gives one for each signature, and what each means.
const RESULTS: [(&str, Verdict); 6] = [
    ("GOODSIG", Ok(())),
    ("BADSIG", Err("has a bad OpenPGP signature")),
    ("EXPSIG", Err("has an OpenPGP signature that has expired")),
    ("EXPKEYSIG", Err("is signed by an expired OpenPGP key")),
    ("REVKEYSIG", Err("is signed by a revoked OpenPGP key")),
    (
        "ERRSIG",
        Err("is signed by an OpenPGP key that is not listed, or cannot be used"),
    ),
];

pub struct OpenPgp(());

impl OpenPgp {
    /// Imports the keys. That merges the copies of a key, so a revocation in any file counts.
    pub fn prepare(workspace: &Workspace, keys: &Keys) -> Result<Self> {
        let mut names = Vec::new();
        for (index, content) in keys.openpgp.iter().enumerate() {
            let name = format!("keys-{index}");
            workspace.write(&name, content)?;
            names.push(name);
        }
        let mut arguments = vec!["--import"];
        arguments.extend(names.iter().map(String::as_str));
        let output = gpg(workspace, &arguments)?;
        // gpg makes a folder under /run/user for the sockets of an agent, even if it starts none.
        let _ = workspace.run("gpgconf", &["--homedir", ".", "--remove-socketdir"]);
        // The exit status says nothing, since some versions fail for lack of an agent.
        if keywords(&output).any(|word| word == "IMPORT_OK") {
            return Ok(Self(()));
        }
        Err(Error::Refused(format!(
            "gpg finds no usable key in its signers files: {}",
            output.stderr
        )))
    }

    /// Judges the workspace's signature.
    #[allow(clippy::unused_self)] // Having a value shows that the keys are imported.
    pub fn verify(&self, workspace: &Workspace) -> Result<Verdict> {
        let output = gpg(workspace, &["--verify", SIGNATURE, "-"])?;
        let result = |word| Some(RESULTS.iter().find(|(known, _)| *known == word)?.1);
        let results: Vec<_> = keywords(&output).filter_map(result).collect();
        let is_valid = output.succeeded && keywords(&output).any(|word| word == "VALIDSIG");
        Ok(match results[..] {
            [Ok(())] if is_valid => Ok(()),
            [Err(reason)] => Err(reason),
            [_, _, ..] => Err("has several signatures, which git does not accept"),
            _ => Err("has a malformed OpenPGP signature"),
        })
    }
}

fn gpg(workspace: &Workspace, arguments: &[&str]) -> Result<Output> {
    workspace.run("gpg", &[&OPTIONS, arguments].concat())
}

fn keywords(output: &Output) -> impl Iterator<Item = &str> {
    let lines = output.stdout.lines();
    lines.filter_map(|line| line.strip_prefix("[GNUPG:] ")?.split(' ').next())
}
