//! Whether an SSH server is who it was before.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use fs_err::{self as fs, File};
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use super::{Error, Result, store};
use crate::sys::fork::PrivateFd;

/// The first line of the file of remembered keys. The rest is in OpenSSH's format.
const MARK: &str = "# hotpath-known-hosts 1\n";

const KINDS: [&str; 5] = [
    "ssh-ed25519",
    "ssh-rsa",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
];

#[derive(Clone, Debug, Default)]
pub struct KnownHosts {
    /// The operator's files, which we only read. What they say of a host is final.
    pub files: Vec<PathBuf>,
    /// Where keys that were trusted on first use are kept.
    pub remembered: PathBuf,
    pub strict: bool,
}

impl KnownHosts {
    /// Accepts or refuses `key`. Returns a notice if this is the first that we see of the host.
    pub fn check(&self, host: &str, port: u16, key: &[u8]) -> Result<Option<String>> {
        let name = match port {
            22 => host.to_owned(),
            _ => format!("[{host}]:{port}"),
        };
        let print = BASE64_STANDARD_NO_PAD.encode(Sha256::digest(key));
        let subject = format!("the SSH host key of {name} (SHA256:{print})");
        let changed = |file: &Path| {
            Error::Refused(format!(
                "{subject} has changed: it does not match the one in {0}. Someone may be posing \
                 as the host. If the change is genuine, run: ssh-keygen -R '{name}' -f {0}",
                file.display()
            ))
        };

        let texts = self.read_files()?;
        let says = |name: &str, verdict| {
            let mut texts = texts.iter();
            texts.find_map(|(file, text)| (judge(text, name, key) == verdict).then_some(*file))
        };
        if let Some(file) = says(&name, Verdict::Revoked).or(says(host, Verdict::Revoked)) {
            let file = file.display();
            return Err(Error::Refused(format!("{subject} is revoked in {file}")));
        }
        // Like OpenSSH, we let an entry without a port vouch for a key, but not speak against one.
        match (says(&name, Verdict::Same), says(&name, Verdict::Other)) {
            (None, Some(file)) => return Err(changed(file)),
            (None, None) if says(host, Verdict::Same).is_none() => {}
            _ => return Ok(None),
        }
        if self.strict {
            return Err(Error::Refused(format!(
                "{subject} is unknown: it is in no known_hosts file, and \
                 hotpath_git_strict_host_keys is on"
            )));
        }

        let file = self.remembered.display();
        match self.recall_or_remember(&name, key)? {
            Verdict::Same => Ok(None),
            Verdict::Other | Verdict::Revoked => Err(changed(&self.remembered)),
            Verdict::Unknown => Ok(Some(format!(
                "trusting {subject} on first use, and remembering it in {file}"
            ))),
        }
    }

    /// Writes the file from which libgit2 learns which kind of key to ask each host for.
    pub fn write_hints(&self, home: &Path) -> Result<()> {
        let texts = self.read_files()?;
        let given = || texts.iter().flat_map(|(_, text)| entries(text));
        let remembered = read(&self.remembered)?;
        let is_in_force = |entry: &Entry| !given().any(|given| given.is_for(entry.hosts));
        let mut hints = Vec::from("# hotpath-host-key-hints 1\n");
        for entry in given().chain(entries(&remembered).filter(is_in_force)) {
            if entry.is_fit_for_libssh2() {
                let key = BASE64_STANDARD.encode(&entry.key);
                writeln!(hints, "{} {} {key}", entry.hosts, entry.kind)?;
            }
        }
        let path = home.join(".ssh/known_hosts");
        if !fs::read(&path).is_ok_and(|before| before == hints) {
            fs::create_dir_all(home.join(".ssh"))?;
            store::replace(&path, &hints)?;
        }
        Ok(())
    }

    fn read_files(&self) -> Result<Vec<(&Path, String)>> {
        let files = self.files.iter();
        files.map(|file| Ok((&**file, read(file)?))).collect()
    }

    fn recall_or_remember(&self, name: &str, key: &[u8]) -> Result<Verdict> {
        // A known host needs no right to write, and no space.
        let verdict = judge(&self.read_remembered()?, name, key);
        if verdict != Verdict::Unknown {
            return Ok(verdict);
        }
        let file = self.open_remembered()?;
        file.lock()?;
        let text = self.read_remembered()?;
        let verdict = judge(&text, name, key);
        if verdict == Verdict::Unknown {
            let start = match text.chars().last() {
                None => MARK,
                Some('\n') => "",
                Some(_) => "\n",
            };
            let kind = kind_of(key).ok_or_else(|| Error::refused("the host key is malformed"))?;
            let line = format!("{start}{name} {kind} {}\n", BASE64_STANDARD.encode(key));
            let length = file.metadata()?.len();
            // Half a line, left by a full disk, would read as another key of this host.
            ((&*file).write_all(line.as_bytes())).inspect_err(|_| drop(file.set_len(length)))?;
            file.sync_all()?;
        }
        Ok(verdict)
    }

    fn read_remembered(&self) -> Result<String> {
        let text = read(&self.remembered)?;
        if text.starts_with("# hotpath-known-hosts ") && !text.starts_with(MARK) {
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
            // `ssh-keygen -R`, run by root as our own message advises, leaves the file to root.
            store::replace(path, &fs::read(path)?)?;
            open()
        })
    }
}

/// A file that exists but cannot be read might hold the key, so that is an error.
fn read(path: &Path) -> io::Result<String> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(String::new()),
        // It would be in another user's home.
        Err(error) if error.kind() == PermissionDenied && !path.exists() => Ok(String::new()),
        Err(error) => Err(error),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Unknown,
    Other,
    Same,
    Revoked,
}

fn judge(text: &str, name: &str, key: &[u8]) -> Verdict {
    let verdicts = entries(text).filter(|entry| entry.is_for(name));
    let verdicts = verdicts.map(|entry| match (entry.revoked, entry.key == key) {
        (true, true) => Verdict::Revoked,
        (true, false) => Verdict::Unknown,
        (false, true) => Verdict::Same,
        (false, false) => Verdict::Other,
    });
    verdicts.max().unwrap_or(Verdict::Unknown)
}

struct Entry<'a> {
    revoked: bool,
    hosts: &'a str,
    kind: &'a str,
    key: Vec<u8>,
}

fn entries(text: &str) -> impl Iterator<Item = Entry<'_>> {
    text.lines().filter_map(|line| {
        let mut words = line.split_ascii_whitespace().peekable();
        let revoked = words.next_if_eq(&"@revoked").is_some();
        Some(Entry {
            revoked,
            hosts: words.next().filter(|word| !word.starts_with(['#', '@']))?,
            kind: words.next()?,
            key: BASE64_STANDARD.decode(words.next()?).ok()?,
        })
    })
}

impl Entry<'_> {
    fn is_for(&self, name: &str) -> bool {
        if let Some((salt, sum)) = self.hashed() {
            let mac = Hmac::<sha1::Sha1>::new_from_slice(&salt);
            return mac.is_ok_and(|mac| mac.chain_update(name).verify_slice(&sum).is_ok());
        }
        let matches = |pattern: &str| wildcard(pattern.as_bytes(), name.as_bytes());
        let patterns = || self.hosts.split(',');
        patterns().any(matches)
            && !patterns()
                .filter_map(|it| it.strip_prefix('!'))
                .any(matches)
    }

    fn hashed(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        let (salt, sum) = self.hosts.strip_prefix("|1|")?.split_once('|')?;
        let decode = |text| BASE64_STANDARD.decode(text).ok();
        decode(salt).zip(decode(sum))
    }

    /// One line that libssh2 cannot parse would fail every connection.
    fn is_fit_for_libssh2(&self) -> bool {
        let is_plain = |host: &str| (1..200).contains(&host.len()) && !host.starts_with('|');
        let has_fit_hosts = match self.hashed() {
            Some((salt, sum)) => salt.len() == 20 && sum.len() == 20,
            None => self.hosts.len() < 400 && self.hosts.split(',').all(is_plain),
        };
        has_fit_hosts
            && !self.revoked
            && (32..2500).contains(&self.key.len())
            && KINDS.contains(&self.kind)
    }
}

/// An SSH key starts with the length of its kind's name, and that name.
fn kind_of(key: &[u8]) -> Option<&str> {
    let (length, rest) = key.split_first_chunk()?;
    let name = str::from_utf8(rest.get(..u32::from_be_bytes(*length) as usize)?).ok()?;
    (name.bytes().all(|byte| byte.is_ascii_graphic())).then_some(name)
}

/// Matches with `*` and `?`, ignoring case.
fn wildcard(pattern: &[u8], name: &[u8]) -> bool {
    // Whether the pattern so far can stand for the first n bytes of the name.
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
            ("other,Git.Example.org", Verdict::Same),
            ("*.exam?le.org", Verdict::Same),
            ("*.example.org,!git.*", Verdict::Unknown),
            ("example.org", Verdict::Unknown),
            ("#git.example.org", Verdict::Unknown),
            ("@cert-authority *", Verdict::Unknown),
            ("@revoked *", Verdict::Revoked),
        ] {
            let found = judge(&line(hosts, KEY), "git.example.org", KEY);
            assert_eq!(found, verdict, "{hosts}");
        }
    }

    #[test]
    fn the_first_key_is_remembered_until_the_operator_names_another() {
        let folder = tempfile::tempdir().unwrap();
        let given = folder.path().join("given");
        let hosts = KnownHosts {
            files: vec![given.clone()],
            remembered: folder.path().join("remembered"),
            strict: false,
        };
        assert!(hosts.check("host", 2222, KEY).unwrap().is_some());
        assert!(hosts.check("host", 2222, KEY).unwrap().is_none());
        assert!(hosts.check("host", 2222, FORGED).is_err());
        assert!(read(&hosts.remembered).unwrap().starts_with(MARK));

        fs::write(given, line("[host]:2222", FORGED)).unwrap();
        assert!(hosts.check("host", 2222, KEY).is_err());
        assert!(hosts.check("host", 2222, FORGED).unwrap().is_none());
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn no_other_line_hides_a_known_host(noise in r"[ -~é]{0,12}( [|1a-z=*?!,@]{0,12}){0,3}", key: Vec<u8>) {
            let text = format!("{noise}\n{}", line("host", KEY));
            prop_assert_eq!(judge(&text, "host", FORGED), Verdict::Other);
            prop_assert!(entries(&text).count() <= 2 && kind_of(&key).is_none_or(str::is_ascii));
        }
    }
}
