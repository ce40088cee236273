//! The files of trusted keys: which they are, and what they hold.

use std::path::{Path, PathBuf};

use crate::git::spec::digest;
use crate::git::{Error, Result};

const ARMOR: &str = "-----BEGIN PGP PUBLIC KEY BLOCK-----";
/// The first byte of a binary PGP public key, in each of the packet header's forms.
const KEY_PACKET_TAGS: [u8; 4] = [0x98, 0x99, 0x9a, 0xc6];

/// A remote's `signers`: it serves only what a key in one of these files has signed.
#[derive(Clone, Debug)]
pub struct Signers {
    files: Vec<PathBuf>,
    /// Why the setting is invalid. Nothing can be verified then.
    error: Option<String>,
    id: String,
}

impl Signers {
    pub fn new(files: Vec<PathBuf>, error: Option<String>) -> Self {
        let paths = files.iter().map(|file| file.as_os_str().as_encoded_bytes());
        let id = digest::short_hash(paths.collect::<Vec<_>>().join(&0));
        Self { files, error, id }
    }

    /// A hash of the files' paths. It stays the same when the keys in them change.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Reads the files. An empty one is valid, and lists no key.
    pub fn read(&self) -> Result<Keys> {
        if let Some(error) = &self.error {
            return Err(Error::refused(error));
        }
        let mut keys = Keys::default();
        for file in &self.files {
            let content = std::fs::read(file);
            let content = content.map_err(|error| unusable(file, &error.to_string()))?;
            if !keys.add(content) {
                let cause = "it has neither allowed SSH signers nor OpenPGP public keys";
                return Err(unusable(file, cause));
            }
        }
        Ok(keys)
    }
}

fn unusable(file: &Path, cause: &str) -> Error {
    let file = file.display();
    Error::Refused(format!("its signers file {file} cannot be used: {cause}"))
}

#[derive(Debug, Default)]
pub struct Keys {
    /// The lines of an allowed-signers file, as ssh-keygen(1) describes it.
    pub(super) ssh: String,
    /// The content of each file that has PGP keys.
    pub(super) openpgp: Vec<Vec<u8>>,
    /// The hash of each file.
    hashes: String,
}

impl Keys {
    /// A hash that changes with any edit of the files.
    pub fn digest(&self) -> String {
        digest::short_hash(&self.hashes)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ssh.is_empty() && self.openpgp.is_empty()
    }

    /// Adds the keys of one file. Returns false if it has content, but no key.
    fn add(&mut self, content: Vec<u8>) -> bool {
        self.hashes += &digest::short_hash(&content);
        if content
            .first()
            .is_some_and(|tag| KEY_PACKET_TAGS.contains(tag))
        {
            self.openpgp.push(content);
            return true;
        }
        let text = String::from_utf8_lossy(&content);
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let lines: Vec<_> = lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .collect();
        let ssh: String = lines.iter().filter_map(|line| ssh_signer(line)).collect();
        let is_armored = lines.contains(&ARMOR);
        let is_understood = is_armored || !ssh.is_empty() || lines.is_empty();
        self.ssh += &ssh;
        if is_armored {
            self.openpgp.push(content);
        }
        is_understood
    }
}

/// The allowed-signers line for `line`, if that has an SSH key.
///
/// The line of a `.pub` file has no principal, so it gets the one that matches any.
fn ssh_signer(line: &str) -> Option<String> {
    let words: Vec<_> = line.split_whitespace().collect();
    // A key's data starts with the length of its type's name, whose zeros encode as `AAAA`.
    let is_key = |pair: &[&str]| {
        let is_type = ["ssh-", "ecdsa-", "sk-"].map(|start| pair[0].starts_with(start));
        is_type.contains(&true) && pair[1].starts_with("AAAA")
    };
    Some(match words.windows(2).position(is_key)? {
        0 => format!("* {line}\n"),
        _ => format!("{line}\n"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_key_counts_among_any_other_lines_unless_it_is_commented_out(
            noise in "([ -~é]{0,12}\r?\n){0,4}",
        ) {
            let mut keys = Keys::default();
            let text = format!("{noise}# old ssh-rsa AAAAB\r\n ssh-ed25519 AAAAC me\r\n");
            prop_assert!(keys.add(text.into_bytes()));
            prop_assert_eq!(keys.ssh, "* ssh-ed25519 AAAAC me\n");
        }

        #[test]
        fn any_bytes_are_judged(content: Vec<u8>) {
            Keys::default().add(content);
        }
    }
}
