//! Computes the SHA-256 of a regular file, without ever opening anything else.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use sha2::{Digest, Sha256};

use super::disk::{self, Stamp};
use super::long_path::ShortPath;
use super::own_reads;
use crate::sys::fork::PrivateFd;

/// A larger file gets no checksum.
pub const MAX_BYTES: u64 = 64 * 1024 * 1024;
/// A file that changes during this many reads in a row gets no checksum.
const MAX_READS: usize = 3;

#[derive(Clone, Debug)]
pub struct Checksum {
    /// In hexadecimal.
    pub sha256: String,
    /// The file as it was while it was read.
    pub meta: Metadata,
}

pub fn is_eligible(meta: &Metadata) -> bool {
    meta.is_file() && meta.len() <= MAX_BYTES
}

/// `None` if `path` is not eligible, or keeps changing. No beacon of this process reports the read.
pub fn compute(path: &Path, follow: bool) -> io::Result<Option<Checksum>> {
    // `O_PATH` pins the inode without opening it, so no pipe or device can take the file's place
    // between the check of its type and the read.
    let mut flags = OFlags::PATH | OFlags::CLOEXEC;
    flags.set(OFlags::NOFOLLOW, !follow);
    let short = ShortPath::to(path)?;
    own_reads::track(path, || {
        let inode =
            PrivateFd::open(|| Ok(File::from(rustix::fs::open(&*short, flags, Mode::empty())?)))?;
        if is_made_by_the_kernel(&inode)? {
            return Ok(None);
        }
        for _ in 0..MAX_READS {
            let meta = inode.metadata()?;
            if !is_eligible(&meta) {
                break;
            }
            let sha256 = read(&inode, meta.len())?;
            if Stamp::of(&inode.metadata()?) == Stamp::of(&meta) {
                return Ok(Some(Checksum { sha256, meta }));
            }
        }
        Ok(None)
    })
}

/// The files of `/proc` and `/sys` only look regular. Their sizes are wrong, and a read can block
/// or have effects.
fn is_made_by_the_kernel(inode: &File) -> io::Result<bool> {
    let kind = i128::from(rustix::fs::fstatfs(inode)?.f_type);
    let kinds = [
        libc::PROC_SUPER_MAGIC,
        libc::SYSFS_MAGIC,
        libc::DEBUGFS_MAGIC,
        libc::TRACEFS_MAGIC,
    ];
    Ok(kinds.map(i128::from).contains(&kind))
}

fn read(inode: &File, size: u64) -> io::Result<String> {
    let link = format!("/proc/self/fd/{}", inode.as_raw_fd());
    // With `O_NONBLOCK`, the open does not wait for another process to give up a lease.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file =
        PrivateFd::open(|| disk::open_keeping_atime(Path::new(&link), flags).map(File::from))
            // Hide the error's kind, so that a missing /proc does not pass for a missing file.
            .map_err(io::Error::other)?;
    let mut hasher = Sha256::new();
    let mut content = io::BufReader::with_capacity(64 * 1024, (&*file).take(size));
    io::copy(&mut content, &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rustix::fs::CWD;

    use super::*;

    #[test]
    fn only_a_regular_file_within_the_limit_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let sha256 = |name, follow| compute(&path(name), follow).unwrap().map(|sum| sum.sha256);
        fs::write(path("file"), "abc").unwrap();
        File::create(path("large"))
            .unwrap()
            .set_len(MAX_BYTES + 1)
            .unwrap();
        rustix::fs::mkfifoat(CWD, path("pipe"), Mode::RWXU).unwrap();
        for (link, target) in [
            ("link", "file"),
            ("device", "/dev/zero"),
            ("proc", "/proc/version"),
        ] {
            std::os::unix::fs::symlink(target, path(link)).unwrap();
        }
        let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(sha256("file", false).unwrap(), abc);
        assert_eq!(sha256("link", true).unwrap(), abc);
        assert_eq!(sha256("link", false), None);
        for name in ["large", "pipe", "device", "proc", "."] {
            assert_eq!(sha256(name, true), None, "{name}");
        }
    }
}
