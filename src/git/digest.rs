//! Hashes, in hexadecimal.

use sha2::Digest;

/// Hashes `data` with the algorithm that Python's `hashlib` calls `name`, if we have it.
pub fn named(name: &str, data: &[u8]) -> Option<String> {
    Some(match name {
        "md5" => hex(&md5::Md5::digest(data)),
        "sha1" => hex(&sha1::Sha1::digest(data)),
        "sha224" => hex(&sha2::Sha224::digest(data)),
        "sha256" => hex(&sha2::Sha256::digest(data)),
        "sha384" => hex(&sha2::Sha384::digest(data)),
        "sha512" => hex(&sha2::Sha512::digest(data)),
        _ => return None,
    })
}

/// A short name for a value, safe to use in a path.
pub fn key(value: impl AsRef<[u8]>) -> String {
    hex(&sha2::Sha256::digest(value)[..12])
}

/// Adds a line by which [`unseal`] tells whether `text` is whole.
pub fn seal(text: &str) -> String {
    format!("{text}sum {}\n", key(text))
}

pub fn unseal(sealed: &str) -> Option<&str> {
    let (text, sum) = sealed.strip_suffix('\n')?.rsplit_once("sum ")?;
    (key(text) == sum).then_some(text)
}

/// A name that nothing has had before. Forked workers share their seed, so the pid is part of it.
pub fn unique() -> String {
    let now = std::time::SystemTime::now();
    let pid = std::process::id();
    key(format!("{now:?} {pid} {}", fastrand::u64(..)))
}

fn hex(bytes: &[u8]) -> String {
    let halves = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    (halves.filter_map(|half| char::from_digit(half.into(), 16))).collect()
}
