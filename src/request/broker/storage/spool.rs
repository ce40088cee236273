//! The spool: disk space for bodies, allocated in fixed-size slots.
//!
//! All bodies share one file per folder, so thousands of bodies take one descriptor. The file is
//! unlinked: only this process can open it, and the kernel frees it when the process dies.
//!
//! Everything here can block, except dropping a [`Slot`], so only the store's threads call it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use super::memory::{Charge, Meter};
use crate::sys::fork::lock;

pub const SLOT_SIZE: usize = 64 << 10;

/// How long a folder is skipped after a write to it has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Salt's own caches need space too, so the spool leaves a tenth of a file system free, up to this
/// many bytes.
const MAX_LEFT_FREE: u64 = 1 << 30;

#[derive(Debug)]
struct SpoolFile {
    file: File,
    folder: PathBuf,
    /// Offsets of slots that were dropped, and still take space in the file system.
    dropped: Mutex<BTreeSet<u64>>,
}

/// [`SLOT_SIZE`] bytes of a spool file. Dropping the slot frees them for reuse.
#[derive(Debug)]
pub struct Slot {
    file: Arc<SpoolFile>,
    offset: u64,
    _charge: Charge,
}

impl Slot {
    pub fn read(&self, position: usize, buffer: &mut [u8]) -> io::Result<()> {
        let SpoolFile { file, folder, .. } = &*self.file;
        file.read_exact_at(buffer, self.offset + position as u64)
            .map_err(|error| in_folder(folder, &error))
    }

    /// Writes `bytes` at `position` in the slot. They must not pass its end.
    pub fn write(&self, position: usize, bytes: &[u8]) -> io::Result<()> {
        assert!(position + bytes.len() <= SLOT_SIZE);
        self.file
            .file
            .write_all_at(bytes, self.offset + position as u64)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.file.dropped).insert(self.offset);
    }
}

#[derive(Debug, Default)]
struct Folder {
    path: PathBuf,
    file: Option<Arc<SpoolFile>>,
    /// Offsets of the free slots below `end` whose space was returned to the file system.
    holes: BTreeSet<u64>,
    end: u64,
    failed_at: Option<Instant>,
}

impl Folder {
    /// Writes `bytes` to a new slot. Free slots are reused, lowest first, so the file is never
    /// longer than its peak use.
    fn put(&mut self, bytes: &[u8], charge: Charge) -> io::Result<Slot> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(SpoolFile {
                file: tempfile::tempfile_in(&self.path)?,
                folder: self.path.clone(),
                dropped: Mutex::default(),
            })),
        };
        let mut offset = lock(&file.dropped).pop_first();
        if offset.is_none() {
            check_free_space(&file.file)?;
            offset = self.holes.pop_first();
        }
        let slot = Slot {
            file: Arc::clone(file),
            offset: offset.unwrap_or(self.end),
            _charge: charge,
        };
        self.end = self.end.max(slot.offset + SLOT_SIZE as u64);
        slot.write(0, bytes).map(|()| slot)
    }

    fn release_space(&mut self) {
        if self
            .file
            .take_if(|file| Arc::strong_count(file) == 1)
            .is_some()
        {
            (self.holes, self.end) = (BTreeSet::new(), 0);
        }
        let Some(file) = &self.file else { return };
        let dropped = Vec::from_iter(mem::take(&mut *lock(&file.dropped)));
        for run in dropped.chunk_by(|first, next| next - first == SLOT_SIZE as u64) {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If the file system cannot punch holes, the slots are still reused, and their space is
            // returned when the file is closed.
            let _ = fallocate(&file.file, hole, run[0], (run.len() * SLOT_SIZE) as u64);
        }
        self.holes.extend(dropped);
    }
}

#[derive(Debug)]
pub struct BodySpool {
    /// In order of preference: a folder is used only while those before it fail.
    folders: Vec<Folder>,
    limit: usize,
    used: Meter,
}

impl BodySpool {
    pub fn new(folders: Vec<PathBuf>, limit: usize, used: Meter) -> Self {
        let folder = |path| Folder {
            path,
            ..Folder::default()
        };
        Self {
            folders: folders.into_iter().map(folder).collect(),
            limit,
            used,
        }
    }

    /// Writes `bytes` to the start of a new slot. Calls `report` with each error, even if a later
    /// folder works.
    pub fn put(&mut self, bytes: &[u8], mut report: impl FnMut(io::Error)) -> Option<Slot> {
        if self.used.get() + SLOT_SIZE > self.limit {
            let limit = self.limit >> 20;
            report(io::Error::other(format!(
                "the {limit} MiB of hotpath_broker_disk_mb are in use"
            )));
            return None;
        }
        for folder in &mut self.folders {
            if folder
                .failed_at
                .is_some_and(|time| time.elapsed() < RETRY_INTERVAL)
            {
                continue;
            }
            match folder.put(bytes, self.used.charge(SLOT_SIZE)) {
                Ok(slot) => return Some(slot),
                Err(error) => {
                    folder.failed_at = Some(Instant::now());
                    report(in_folder(&folder.path, &error));
                }
            }
        }
        None
    }

    /// Gives the space of dropped slots back to the file system, and closes files that are empty.
    pub fn release_space(&mut self) {
        self.folders.iter_mut().for_each(Folder::release_space);
    }
}

fn check_free_space(file: &File) -> io::Result<()> {
    let volume = fstatvfs(file)?;
    let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
    if bytes(volume.f_bavail) < bytes(volume.f_blocks / 10).min(MAX_LEFT_FREE) {
        let cause = "its file system is nearly full";
        return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
    }
    Ok(())
}

fn in_folder(folder: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", folder.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn content(slot: &Slot) -> [u8; 4] {
        let mut bytes = [0; 4];
        slot.read(0, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn the_spool_is_bounded_and_leaves_nothing_behind() {
        let (folder, used) = (tempfile::tempdir().unwrap(), Meter::default());
        let mut spool = BodySpool::new(vec![folder.path().into()], 2 * SLOT_SIZE, used.clone());
        let first = spool.put(b"1111", drop).unwrap();
        for round in 0..1000 {
            let second = spool.put(b"2222", drop).unwrap();
            assert!(spool.put(b"3333", drop).is_none());
            assert_eq!((content(&first), content(&second)), (*b"1111", *b"2222"));
            drop(second);
            if round % 2 == 0 {
                spool.release_space();
            }
        }
        assert!(first.file.file.metadata().unwrap().size() <= 2 * SLOT_SIZE as u64);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        drop(first);
        spool.release_space();
        assert!(spool.folders[0].file.is_none() && used.get() == 0);
    }

    #[test]
    fn a_folder_that_fails_is_named_once_and_the_next_is_used() {
        let folder = tempfile::tempdir().unwrap();
        let folders = vec![folder.path().join("missing"), folder.path().into()];
        let mut spool = BodySpool::new(folders, usize::MAX, Meter::default());
        let mut errors = Vec::new();
        for _ in 0..2 {
            let slot = spool.put(b"1111", |error| errors.push(error.to_string()));
            assert_eq!(content(&slot.unwrap()), *b"1111");
        }
        assert!(errors.len() == 1 && errors[0].contains("/missing: "));
    }
}
