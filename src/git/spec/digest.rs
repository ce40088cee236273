//! Hexadecimal hashes: of served files, for names in the cache, and as checksums.

use sha2::Digest;

/// Hashes `data` with the algorithm that Python's `hashlib` calls `name`. `None` for a rare one.
pub fn by_name(name: &str, data: &[u8]) -> Option<String> {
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

/// The first 96 bits of the SHA-256 of `value`, which are safe to use in a path.
pub fn short_hash(value: impl AsRef<[u8]>) -> String {
    hex(&sha2::Sha256::digest(value)[..12])
}

/// Adds a last line with a checksum of `text`.
pub fn append_checksum(text: &str) -> String {
    format!("{text}sum {}\n", short_hash(text))
}

/// Undoes [`append_checksum`]. `None` if the text is truncated or damaged.
pub fn strip_checksum(stored: &str) -> Option<&str> {
    let (text, sum) = stored.strip_suffix('\n')?.rsplit_once("sum ")?;
    (short_hash(text) == sum).then_some(text)
}

fn hex(bytes: &[u8]) -> String {
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles
        .filter_map(|nibble| char::from_digit(nibble.into(), 16))
        .collect()
}
