//! SSH host key verification against `known_hosts` files, with trust on first use.
//!
//! The format is in sshd(8). libssh2 has a parser, but it knows no wildcards or `@revoked`, and it
//! fails on the first line that it cannot read.

use std::io::{self, Write};
use std::path::Path;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use fs_err::{self as fs, File};
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use crate::git::config::KnownHosts;
use crate::git::fs::write_atomically;
use crate::git::{Error, Result};
use crate::sys::fork::PrivateFd;

/// The first line of the file of remembered keys. The rest is in OpenSSH's format.
const HEADER: &str = "# hotpath-known-hosts 1\n";

/// Each type of key, and the algorithms that use it, in libssh2's own order of preference.
const KEY_TYPES: [(&str, &str); 5] = [
    ("ecdsa-sha2-nistp256", "ecdsa-sha2-nistp256"),
    ("ecdsa-sha2-nistp384", "ecdsa-sha2-nistp384"),
    ("ecdsa-sha2-nistp521", "ecdsa-sha2-nistp521"),
    ("ssh-ed25519", "ssh-ed25519"),
    ("ssh-rsa", "rsa-sha2-512,rsa-sha2-256,ssh-rsa"),
];

impl KnownHosts {
    /// Accepts or refuses a host's `key`. Returns a notice if the host was trusted on first use.
    pub(super) fn check(&self, host: &str, port: u16, key: &[u8]) -> Result<Option<String>> {
        let name = entry_name(host, port);
        let fingerprint = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(key));
        let subject = format!("the SSH host key of {name} (SHA256:{fingerprint})");
        let changed = |file: &Path| {
            Error::Refused(format!(
                "{subject} has changed: it does not match the one in {0}. Someone may be posing \
                 as the host. If the change is genuine, run: ssh-keygen -R '{name}' -f {0}",
                file.display()
            ))
        };

        let texts = self.read_files()?;
        let file_with = |name: &str, verdict| {
            let mut texts = texts.iter();
            texts.find_map(|(file, text)| (look_up(text, name, key) == verdict).then_some(*file))
        };
        if let Some(file) = file_with(&name, Verdict::Revoked).or(file_with(host, Verdict::Revoked))
        {
            let file = file.display();
            return Err(Error::Refused(format!("{subject} is revoked in {file}")));
        }
        // As in OpenSSH, an entry without a port can confirm a key on another port, but cannot
        // reject one.
        match (
            file_with(&name, Verdict::Match),
            file_with(&name, Verdict::Mismatch),
        ) {
            (None, Some(file)) => return Err(changed(file)),
            (None, None) if file_with(host, Verdict::Match).is_none() => {}
            _ => return Ok(None),
        }
        if self.strict {
            return Err(Error::Refused(format!(
                "{subject} is unknown: it is in no known_hosts file, and \
                 hotpath_git_strict_host_keys is on"
            )));
        }

        let file = self.remembered.display();
        match self.trust_on_first_use(&name, key)? {
            Verdict::Match => Ok(None),
            Verdict::Mismatch | Verdict::Revoked => Err(changed(&self.remembered)),
            Verdict::Unknown => Ok(Some(format!(
                "trusting {subject} on first use, and remembering it in {file}"
            ))),
        }
    }

    /// Every host key algorithm, starting with those whose key [`KnownHosts::check`] can confirm.
    ///
    /// The entries for the port itself come first. None is ruled out, since the entries without a
    /// port may be about another server.
    pub(super) fn algorithms(&self, host: &str, port: u16) -> Result<[&'static str; 5]> {
        let texts = self.read_files()?.into_iter().map(|(_, text)| text + "\n");
        let (configured, name): (String, _) = (texts.collect(), entry_name(host, port));
        let remembered = read(&self.remembered)?;
        let sources = [
            (&configured, &*name),
            (&remembered, &name),
            (&configured, host),
        ];
        let known_types = sources.into_iter().flat_map(|(text, name)| {
            let found = entries(text).filter(move |entry| entry.matches_host(name));
            found
                .filter(|entry| !entry.revoked)
                .map(|entry| entry.key_type)
        });
        let known_types: Vec<_> = known_types.collect();
        let rank = |key_type| known_types.iter().position(|&known| known == key_type);
        let mut types = KEY_TYPES;
        types.sort_by_key(|&(key_type, _)| rank(key_type).unwrap_or(usize::MAX));
        Ok(types.map(|(_, algorithms)| algorithms))
    }

    fn read_files(&self) -> Result<Vec<(&Path, String)>> {
        let files = self.files.iter();
        files.map(|file| Ok((&**file, read(file)?))).collect()
    }

    fn trust_on_first_use(&self, name: &str, key: &[u8]) -> Result<Verdict> {
        // Checking a known host must work without write permission and on a full disk.
        let verdict = look_up(&self.read_remembered()?, name, key);
        if verdict != Verdict::Unknown {
            return Ok(verdict);
        }
        let file = self.open_remembered()?;
        file.lock()?;
        let text = self.read_remembered()?;
        let verdict = look_up(&text, name, key);
        if verdict == Verdict::Unknown {
            let start = match text.chars().last() {
                None => HEADER,
                Some('\n') => "",
                Some(_) => "\n",
            };
            let key_type =
                key_type_of(key).ok_or_else(|| Error::refused("the host key is malformed"))?;
            let line = format!("{start}{name} {key_type} {}\n", BASE64_STANDARD.encode(key));
            let length = file.metadata()?.len();
            // A partial line, left by a full disk, would read as a different key for this host.
            let written = (&*file).write_all(line.as_bytes());
            written.inspect_err(|_| drop(file.set_len(length)))?;
            file.sync_all()?;
        }
        Ok(verdict)
    }

    fn read_remembered(&self) -> Result<String> {
        let text = read(&self.remembered)?;
        if text.starts_with("# hotpath-known-hosts ") && !text.starts_with(HEADER) {
            let path = self.remembered.display();
            return Err(Error::Refused(format!("{path} is from a later release")));
        }
        Ok(text)
    }

    fn open_remembered(&self) -> io::Result<PrivateFd<File>> {
        let path = &self.remembered;
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let open = || PrivateFd::open(|| File::options().append(true).create(true).open(path));
        open().or_else(|error| {
            if error.kind() != io::ErrorKind::PermissionDenied || !path.exists() {
                return Err(error);
            }
            // Our error message advises `ssh-keygen -R`. If root runs that, root then owns the
            // file, so it is replaced with a copy of our own.
            write_atomically(path, &fs::read(path)?)?;
            open()
        })
    }
}

fn entry_name(host: &str, port: u16) -> String {
    match port {
        22 => host.to_owned(),
        _ => format!("[{host}]:{port}"),
    }
}

/// A missing file reads as empty. An unreadable one is an error, because it might hold the key.
fn read(path: &Path) -> io::Result<String> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(String::new()),
        // The file's folder cannot be entered, as when it is in another user's home.
        Err(error) if error.kind() == PermissionDenied && !path.exists() => Ok(String::new()),
        Err(error) => Err(error),
    }
}

/// What a file says about a host's key. Of several entries for one host, the greatest verdict wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Unknown,
    Mismatch,
    Match,
    Revoked,
}

fn look_up(text: &str, name: &str, key: &[u8]) -> Verdict {
    let verdicts = entries(text).filter(|entry| entry.matches_host(name));
    let verdicts = verdicts.map(|entry| match (entry.revoked, entry.key == key) {
        (true, true) => Verdict::Revoked,
        (true, false) => Verdict::Unknown,
        (false, true) => Verdict::Match,
        (false, false) => Verdict::Mismatch,
    });
    verdicts.max().unwrap_or(Verdict::Unknown)
}

struct Entry<'a> {
    revoked: bool,
    hosts: &'a str,
    key_type: &'a str,
    key: Vec<u8>,
}

fn entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    text.lines().filter_map(|line| {
        let mut words = line.split_ascii_whitespace().peekable();
        let revoked = words.next_if_eq(&"@revoked").is_some();
        Some(Entry {
            revoked,
            hosts: words.next().filter(|word| !word.starts_with(['#', '@']))?,
            key_type: words.next()?,
            key: BASE64_STANDARD.decode(words.next()?).ok()?,
        })
    })
}

impl Entry<'_> {
    fn matches_host(&self, name: &str) -> bool {
        if let Some((salt, sum)) = self.hashed() {
            let mac = Hmac::<sha1::Sha1>::new_from_slice(&salt);
            return mac.is_ok_and(|mac| mac.chain_update(name).verify_slice(&sum).is_ok());
        }
        let matches = |pattern: &str| matches_wildcard(pattern.as_bytes(), name.as_bytes());
        let patterns = || self.hosts.split(',');
        patterns().any(matches)
            && !patterns()
                .filter_map(|pattern| pattern.strip_prefix('!'))
                .any(matches)
    }

    /// The salt and the HMAC of a hashed host name.
    fn hashed(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let (salt, sum) = self.hosts.strip_prefix("|1|")?.split_once('|')?;
        let decode = |text| BASE64_STANDARD.decode(text).ok();
        decode(salt).zip(decode(sum))
    }
}

/// The type of an SSH public key, which starts with that name as a string (RFC 4253, section 6.6).
fn key_type_of(key: &[u8]) -> Option<&str> {
    let (length, rest) = key.split_first_chunk()?;
    let name = str::from_utf8(rest.get(..u32::from_be_bytes(*length) as usize)?).ok()?;
    name.bytes()
        .all(|byte| byte.is_ascii_graphic())
        .then_some(name)
}

/// Whether `name` matches `pattern`, which may have `*` and `?`. Case is ignored.
fn matches_wildcard(pattern: &[u8], name: &[u8]) -> bool {
    // `reaches[n]` says whether the pattern so far matches the first n bytes of the name.
    let mut reaches = vec![false; name.len() + 1];
    reaches[0] = true;
    for &symbol in pattern {
        if symbol == b'*' {
            let first = reaches.iter().position(|&reached| reached);
            reaches[first.unwrap_or(name.len() + 1)..].fill(true);
            continue;
        }
        for (at, byte) in name.iter().enumerate().rev() {
            reaches[at + 1] = reaches[at] && (symbol == b'?' || symbol.eq_ignore_ascii_case(byte));
        }
        reaches[0] = false;
    }
    reaches[name.len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY: &[u8] = b"\0\0\0\x0bssh-ed25519 the genuine key";
    const FORGED: &[u8] = b"\0\0\0\x07ssh-rsa another";

    fn line(hosts: &str, key: &[u8]) -> String {
        format!("{hosts} ssh-ed25519 {} note\n", BASE64_STANDARD.encode(key))
    }

    #[test]
    fn patterns_negations_and_markers_apply() {
        for (hosts, verdict) in [
            ("other,Git.Example.org", Verdict::Match),
            ("*.exam?le.org", Verdict::Match),
            ("*.example.org,!git.*", Verdict::Unknown),
            ("example.org", Verdict::Unknown),
            ("#git.example.org", Verdict::Unknown),
            ("@cert-authority *", Verdict::Unknown),
            ("@revoked *", Verdict::Revoked),
        ] {
            let found = look_up(&line(hosts, KEY), "git.example.org", KEY);
            assert_eq!(found, verdict, "{hosts}");
        }
    }

    #[test]
    fn the_first_key_is_remembered_until_the_operator_names_another() {
        let folder = tempfile::tempdir().unwrap();
        let configured = folder.path().join("configured");
        let hosts = KnownHosts {
            files: vec![configured.clone()],
            remembered: folder.path().join("remembered"),
            strict: false,
        };
        assert!(hosts.check("host", 2222, KEY).unwrap().is_some());
        assert!(hosts.check("host", 2222, KEY).unwrap().is_none());
        assert!(hosts.check("host", 2222, FORGED).is_err());
        assert!(read(&hosts.remembered).unwrap().starts_with(HEADER));

        fs::write(configured, line("[host]:2222", FORGED)).unwrap();
        assert!(hosts.check("host", 2222, KEY).is_err());
        assert!(hosts.check("host", 2222, FORGED).unwrap().is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn no_other_line_hides_a_known_host(noise in r"[ -~é]{0,12}( [|1a-z=*?!,@]{0,12}){0,3}", key: Vec<u8>) {
            let text = format!("{noise}\n{}", line("host", KEY));
            prop_assert_eq!(look_up(&text, "host", FORGED), Verdict::Mismatch);
            prop_assert!(entries(&text).count() <= 2 && key_type_of(&key).is_none_or(str::is_ascii));
        }
    }
}
