//! Request counters for the status. A daemon shares them with its forked children through a
//! memory-mapped file.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sys::fork::PerProcess;

const FORMAT_VERSION: u64 = 1;

/// The only state that a forked child is meant to inherit: a job's requests count as its daemon's.
static SHARED: OnceLock<&'static Counters> = OnceLock::new();

#[derive(Debug, Default)]
#[repr(transparent)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn increment(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
#[repr(C)]
pub struct Counters {
    pub(super) requests: Counter,
    pub(super) replies: Counter,
    pub(super) timeouts: Counter,
    pub(super) reconnects: Counter,
}

/// The layout of the file that `hotpath.status` reads: five 64-bit numbers in native byte order.
#[repr(C)]
struct CountersFile {
    format: AtomicU64,
    counters: Counters,
}

impl Counters {
    /// The shared counters if this process or an ancestor has called [`Self::share`], and otherwise
    /// the process's own.
    pub fn of_this_process() -> &'static Self {
        static OWN: PerProcess<Counters> = PerProcess::new();
        SHARED
            .get()
            .copied()
            .unwrap_or_else(|| OWN.get_or_init(Self::default))
    }

    /// Creates the file `path`. Drivers that are created from now on, in this process and in its
    /// forked children, count in that file.
    pub fn share(path: &Path) -> io::Result<()> {
        SHARED
            .set(Self::in_new_file(path)?)
            .map_err(|_| io::Error::other("the counters are shared already"))
    }

    #[allow(unsafe_code)]
    fn in_new_file(path: &Path) -> io::Result<&'static Self> {
        const SIZE: usize = size_of::<CountersFile>();
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o600);
        let mut file = options.open(path)?;
        // Writing allocates the block, so a full disk is an error now instead of a SIGBUS later.
        file.write_all(&[0; SIZE])?;
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: the kernel picks a free address.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), SIZE, access, libc::MAP_SHARED, fd, 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the mapping is aligned, large enough and never unmapped. A `CountersFile` holds
        // only atomics, so any bytes are valid and other processes may change them.
        let mapped = unsafe { &*address.cast::<CountersFile>() };
        mapped.format.store(FORMAT_VERSION, Ordering::Relaxed);
        Ok(&mapped.counters)
    }

    pub fn read(&self) -> [(&'static str, u64); 4] {
        [
            ("requests", &self.requests),
            ("replies", &self.replies),
            ("timeouts", &self.timeouts),
            ("reconnects", &self.reconnects),
        ]
        .map(|(name, counter)| (name, counter.0.load(Ordering::Relaxed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::fork::holds_in_child;

    #[test]
    fn the_file_has_what_a_process_and_its_children_counted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("client");
        let counters = Counters::in_new_file(&path).unwrap();
        counters.requests.increment();
        assert!(holds_in_child(|| {
            counters.requests.increment();
            counters.reconnects.increment();
            true
        }));
        let expected = [FORMAT_VERSION, 2, 0, 0, 1].map(u64::to_ne_bytes).concat();
        assert_eq!(std::fs::read(&path).unwrap(), expected);
        assert!(Counters::in_new_file(&path).is_err());
    }
}
