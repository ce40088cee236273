//! Converts paths to text. Salt can only send valid Unicode, but a file name can be any bytes.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

/// Writes each byte that is not UTF-8 as `\x80` to `\xff`.
///
/// A backslash that would read as an escape becomes `\x5c`, so no two names give the same text.
/// Other backslashes stay, as in systemd's `dev-disk-by\x2duuid`.
pub fn escape(name: &(impl AsRef<OsStr> + ?Sized)) -> Cow<'_, str> {
    let name = name.as_ref();
    if let Some(text) = name.to_str().filter(|text| !text.contains('\\')) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::new();
    for chunk in name.as_bytes().utf8_chunks() {
        for (index, character) in chunk.valid().char_indices() {
            if reads_as_escape(&chunk.valid().as_bytes()[index..]) {
                escaped.push_str(r"\x5c");
            } else {
                escaped.push(character);
            }
        }
        for byte in chunk.invalid() {
            write!(escaped, r"\x{byte:02x}").expect("a string takes any text");
        }
    }
    Cow::Owned(escaped)
}

/// The longest prefix of `path` that has only whole components and fits in `max_bytes`.
pub fn leading_directories(path: &str, max_bytes: usize) -> &str {
    match path.as_bytes().get(..=max_bytes) {
        Some(start) => {
            &path[..start
                .iter()
                .rposition(|&byte| byte == b'/')
                .unwrap_or(0)
                .max(1)]
        }
        None => path,
    }
}

/// Quotes `path` for the log, and truncates it if it is very long.
pub fn quote(path: &(impl AsRef<OsStr> + ?Sized)) -> String {
    let whole = escape(path);
    match leading_directories(&whole, 1024) {
        start if start.len() < whole.len() => format!("{start:?}... ({} bytes)", whole.len()),
        _ => format!("{whole:?}"),
    }
}

fn reads_as_escape(text: &[u8]) -> bool {
    matches!(
        text,
        [b'\\', b'x', b'5', b'c', ..]
            | [b'\\', b'x', b'8' | b'9' | b'a'..=b'f', b'0'..=b'9' | b'a'..=b'f', ..]
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn unescape(text: &str) -> Vec<u8> {
        let (mut bytes, mut at) = (Vec::new(), 0);
        while at < text.len() {
            if reads_as_escape(&text.as_bytes()[at..]) {
                bytes.push(u8::from_str_radix(&text[at + 2..at + 4], 16).unwrap());
                at += 4;
            } else {
                bytes.push(text.as_bytes()[at]);
                at += 1;
            }
        }
        bytes
    }

    #[test]
    fn only_invalid_bytes_and_ambiguous_backslashes_are_escaped() {
        assert_eq!(escape(OsStr::from_bytes(b"caf\xe9")), r"caf\xe9");
        assert_eq!(escape(r"caf\xe9"), r"caf\x5cxe9");
        assert_eq!(escape(r"café by\x2duuid"), r"café by\x2duuid");
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn every_escaped_name_round_trips(
            name in prop::collection::vec(prop::sample::select(&b"\\\\xx5cef\xff\xc3\xa9"[..]), 0..12)
        ) {
            prop_assert_eq!(unescape(&escape(OsStr::from_bytes(&name))), name);
        }
    }
}
