//! The journal's file, in a private folder that one process at a time has locked.

use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::record::{Record, VERSION};
use crate::sys::fork::PrivateFd;

/// How many records go into one write.
const RECORDS_PER_WRITE: usize = 512;

#[derive(Debug)]
pub struct JournalFile {
    folder: PathBuf,
    path: PathBuf,
    /// The folder, which holds the lock: `saltutil.clear_cache` deletes every file, but no folder.
    lock: Option<PrivateFd<File>>,
    file: Option<PrivateFd<File>>,
    size: u64,
}

impl JournalFile {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            // A release with another format leaves this file alone.
            path: folder.join(format!("journal-v{VERSION}")),
            folder,
            lock: None,
            file: None,
            size: 0,
        }
    }

    /// Locks and reads the file, if there is one. `WouldBlock` means that it is in use.
    pub fn load(&mut self) -> io::Result<Option<Vec<u8>>> {
        if !self.path.exists() {
            return Ok(None);
        }
        self.lock()?;
        let mut bytes = Vec::new();
        self.file
            .insert(open(&self.path)?)
            .read_to_end(&mut bytes)?;
        self.size = bytes.len() as u64;
        Ok(Some(bytes))
    }

    fn lock(&mut self) -> io::Result<()> {
        if self.lock.as_ref().is_none_or(|folder| is_deleted(folder)) {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.folder)?;
            let folder = PrivateFd::open(|| File::open(&self.folder))?;
            // A file system without locks is no reason to do without a journal.
            if let Err(fs::TryLockError::WouldBlock) = folder.try_lock() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.lock = Some(folder);
        }
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Whether this process has loaded or written the file.
    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    pub fn is_deleted(&self) -> bool {
        self.file.as_ref().is_some_and(|file| is_deleted(file))
    }

    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        write(file, &mut self.size, records)?;
        file.sync_data()
    }

    /// Replaces the file's content with `records`. `WouldBlock` means that it is in use.
    pub fn rewrite(&mut self, records: &[Record]) -> io::Result<()> {
        self.lock()?;
        let draft = self.path.with_extension("new");
        self.replace(&draft, records).or_else(|_| {
            let _ = fs::remove_file(&draft);
            self.overwrite(records)
        })
    }

    /// Writes `draft` and renames it, so that a crash leaves either the old or the new content.
    fn replace(&mut self, draft: &Path, records: &[Record]) -> io::Result<()> {
        let (file, mut size) = (open(draft)?, 0);
        file.set_len(0)?;
        write(&file, &mut size, records)?;
        file.sync_data()?;
        fs::rename(draft, &self.path)?;
        (self.file, self.size) = (Some(file), size);
        self.lock
            .as_ref()
            .map_or(Ok(()), |folder| folder.sync_all())
    }

    /// Writes as much as fits over the old content. A full disk has no room for a draft, and the
    /// old content must not stay: it has confirmed events, and may claim a clean ending.
    fn overwrite(&mut self, records: &[Record]) -> io::Result<()> {
        let file = self.file.insert(open(&self.path)?);
        self.size = 0;
        let written = write(file, &mut self.size, records);
        file.set_len(self.size)?;
        written.and(file.sync_data())
    }
}

impl fmt::Display for JournalFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}

fn open(path: &Path) -> io::Result<PrivateFd<File>> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600);
    PrivateFd::open(|| options.custom_flags(libc::O_NOFOLLOW).open(path))
}

fn is_deleted(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
}

/// Writes `records` at `offset`, and advances it. After an error, the file is cut back to the last
/// whole record, and `offset` is there.
fn write(file: &File, offset: &mut u64, records: &[Record]) -> io::Result<()> {
    let mut bytes = Vec::new();
    let mut write_all = |records: &[Record]| {
        bytes.clear();
        for record in records {
            record.append_to(&mut bytes);
        }
        file.write_all_at(&bytes, *offset)?;
        *offset += bytes.len() as u64;
        Ok(())
    };
    // Where a group does not fit, some of its records may.
    let written = records.chunks(RECORDS_PER_WRITE).try_for_each(|group| {
        write_all(group).or_else(|_: io::Error| group.chunks(1).try_for_each(&mut write_all))
    });
    if written.is_err() {
        let _ = file.set_len(*offset);
    }
    written
}
