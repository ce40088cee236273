//! What the clients of a process have done, or those of a daemon and all its children.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sys::fork::PerProcess;

const FORMAT: u64 = 1;

/// Unlike all else, a forked child is meant to use this: a job's requests are its daemon's.
static SHARED: OnceLock<&'static Counters> = OnceLock::new();

#[derive(Debug, Default)]
#[repr(transparent)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self) {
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

/// The file that `hotpath.status` reads: five numbers in the machine's byte order.
#[repr(C)]
struct Page {
    format: AtomicU64,
    counters: Counters,
}

impl Counters {
    /// Those that this process counts in.
    pub fn of_this_process() -> &'static Self {
        static OWN: PerProcess<Counters> = PerProcess::new();
        (SHARED.get().copied()).unwrap_or_else(|| OWN.get_or_init(Self::default))
    }

    /// From now on, new reactors here and in forked children count in the new file `path`.
    pub fn share(path: &Path) -> io::Result<()> {
        (SHARED.set(Self::in_new_file(path)?))
            .map_err(|_| io::Error::other("the counters are shared already"))
    }

    #[allow(unsafe_code)]
    fn in_new_file(path: &Path) -> io::Result<&'static Self> {
        const SIZE: usize = size_of::<Page>();
        let mut options = OpenOptions::new();
        let mut file = (options.read(true).write(true).create_new(true).mode(0o600)).open(path)?;
        // Written, not just sized, so that a full disk is an error now and no SIGBUS later.
        file.write_all(&[0; SIZE])?;
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: the kernel picks a free address.
        let at = unsafe { libc::mmap(std::ptr::null_mut(), SIZE, access, libc::MAP_SHARED, fd, 0) };
        if at == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the mapping is aligned, large enough and never unmapped. A `Page` is all
        // atomics, so any bytes are valid and other processes may change them.
        let page = unsafe { &*at.cast::<Page>() };
        page.format.store(FORMAT, Ordering::Relaxed);
        Ok(&page.counters)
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
        counters.requests.add();
        assert!(holds_in_child(|| {
            counters.requests.add();
            counters.reconnects.add();
            true
        }));
        let expected = [FORMAT, 2, 0, 0, 1].map(u64::to_ne_bytes).concat();
        assert_eq!(std::fs::read(&path).unwrap(), expected);
        assert!(Counters::in_new_file(&path).is_err());
    }
}
