//! File helpers that several layers share: atomic replacement, file stamps and unique names.

use std::fs::{Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::error::with_path;
use super::spec::digest;

/// Starts the name of each temporary file of [`write_atomically`], so that a sweep can find those
/// that a killed process left behind.
pub const DRAFT_PREFIX: &str = "draft-";

/// A file's length, and its modification time in nanoseconds. A change to the file changes it.
pub type FileStamp = (u64, u128);

/// Replaces the file at `path` by a rename, so that no reader sees it half written.
///
/// It does not call `fsync`: a file that a power cut damages is detected, and written again.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::Builder::new()
        .prefix(DRAFT_PREFIX)
        // The umask decides, as for any other file. The crate's default is 0600.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(path))?;
    draft.write_all(content)?;
    // The file is closed before the rename, because NFS sends the data on close.
    let renamed = draft.into_temp_path().persist(path);
    renamed.map_err(|failure| with_path(path, &failure.error))
}

pub fn file_stamp(metadata: &Metadata) -> FileStamp {
    let time = metadata.modified().unwrap_or(UNIX_EPOCH);
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    (metadata.len(), since_epoch.as_nanos())
}

/// The modification time of `path`, or `None` if it cannot be read.
pub fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

/// Whether a bare repository is still whole. A sweep removes its `HEAD` before anything else.
pub fn repository_exists(repository: &Path) -> bool {
    repository.join("HEAD").exists()
}

/// A name that has never been used. Forked workers share their random seed, so the pid is mixed in.
pub fn unique_name() -> String {
    let (now, pid) = (SystemTime::now(), std::process::id());
    digest::short_hash(format!("{now:?} {pid} {}", fastrand::u64(..)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_replaced_file_has_the_mode_of_any_new_file() {
        let folder = tempfile::tempdir().unwrap();
        let [plain, replaced] = ["plain", "replaced"].map(|name| folder.path().join(name));
        fs::write(&plain, "").unwrap();
        write_atomically(&replaced, b"old").unwrap();
        write_atomically(&replaced, b"new").unwrap();

        assert_eq!(fs::read(&replaced).unwrap(), b"new");
        let mode = |path: &Path| path.metadata().unwrap().permissions();
        assert_eq!(mode(&replaced), mode(&plain));
    }

    #[test]
    fn a_failed_replacement_names_the_path_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let occupied = folder.path().join("occupied");
        fs::create_dir(&occupied).unwrap();

        let error = write_atomically(&occupied, b"new").unwrap_err();
        assert!(error.to_string().contains(occupied.to_str().unwrap()));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
