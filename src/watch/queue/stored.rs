//! An event as the journal stores it: `[watched path, name, inotify's mask, details]`, in msgpack.
//!
//! Every event is encoded and few are ever decoded, so making text of it is left to the decoder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use super::packed::EventRef;
use crate::journal::Binary;
use crate::watch::details::Details;

/// Replaces the content of `bytes` with `event`.
pub fn encode<'a>(event: EventRef, bytes: &'a mut Vec<u8>) -> &'a [u8] {
    let fields = (
        Binary(event.watched_path.as_os_str().as_bytes()),
        Binary(event.name.as_bytes()),
        event.change.bits(),
        event.details.map(|details| &**details),
    );
    bytes.clear();
    rmp_serde::encode::write(bytes, &fields).expect("a vector takes any bytes");
    bytes
}

pub fn decode<T>(
    bytes: &[u8],
    use_event: impl FnOnce(EventRef) -> T,
) -> Result<T, rmp_serde::decode::Error> {
    let (path, name, change, details): (_, _, _, Option<Details>) = rmp_serde::from_slice(bytes)?;
    Ok(use_event(EventRef {
        change: EventMask::from_bits_retain(change),
        name: OsStr::from_bytes(name),
        watched_path: &Path::new(OsStr::from_bytes(path)).into(),
        coalesces: false,
        details: details.map(Arc::new).as_ref(),
    }))
}
