//! Verifies PGP signatures with `gpg`, in a keyring that has only the listed keys.

use super::keys::Keys;
use super::signature::Signed;
use super::workspace::{Output, Verdict, Workspace};
use crate::git::{Error, Result};

/// With these, gpg reads no config, and starts neither an agent nor its network daemon. Being in
/// the keyring is what makes a key trusted.
const OPTIONS: [&str; 6] = [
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

pub struct OpenPgp {
    /// gpg's home folder, which has the keyring.
    home: String,
}

impl OpenPgp {
    /// Imports the keys. That merges the copies of a key, so a revocation in any file counts.
    pub fn prepare(workspace: &Workspace, keys: &Keys) -> Result<Self> {
        let (home, mut paths) = (workspace.folder(), Vec::new());
        for (index, content) in keys.openpgp.iter().enumerate() {
            paths.push(workspace.write(&format!("keys-{index}"), content)?);
        }
        let mut arguments = vec!["--import"];
        arguments.extend(paths.iter().map(String::as_str));
        let keyring = Self { home };
        let output = keyring.gpg(workspace, &arguments, &[])?;
        // gpg makes a folder under /run/user for the sockets of an agent, even if it starts none.
        let remove_sockets = ["--homedir", &keyring.home, "--remove-socketdir"];
        let _ = workspace.run("gpgconf", &remove_sockets, &[]);
        // The exit status says nothing, since some versions fail for lack of an agent.
        if keywords(&output).any(|word| word == "IMPORT_OK") {
            return Ok(keyring);
        }
        Err(Error::Refused(format!(
            "gpg finds no usable key in its signers files: {}",
            output.stderr
        )))
    }

    pub fn verify(&self, workspace: &Workspace, signed: &Signed) -> Result<Verdict> {
        let signature = workspace.write("signature", &signed.signature)?;
        let output = self.gpg(workspace, &["--verify", &signature, "-"], &signed.payload)?;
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

    fn gpg(&self, workspace: &Workspace, action: &[&str], input: &[u8]) -> Result<Output> {
        let arguments = [&["--homedir", &self.home][..], &OPTIONS, action].concat();
        workspace.run("gpg", &arguments, input)
    }
}

fn keywords(output: &Output) -> impl Iterator<Item = &str> {
    let lines = output.stdout.lines();
    lines.filter_map(|line| line.strip_prefix("[GNUPG:] ")?.split(' ').next())
}
