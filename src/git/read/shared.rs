//! A [`Reader`] that the threads of one process share, and that is safe to inherit across a fork.
//!
//! A child that is forked while another thread holds the reader's mutex would inherit it locked.
//! So the mutex is only held together with the GIL, without which Python cannot fork. Slow work,
//! which releases the GIL, takes the reader out of the mutex first.

use std::sync::{Mutex, MutexGuard};

use super::reader::Reader;
use crate::git::cache::store::Cache;
use crate::sys::fork::{lock, with_guarded_library_locks};

/// A way to let the process's other threads run during slow work. The bindings release the GIL.
pub trait Detach {
    fn detach<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T;
}

pub struct SharedReader {
    cache: Cache,
    submodules: bool,
    reader: Mutex<Reader>,
}

impl SharedReader {
    pub fn new(cache: Cache, submodules: bool) -> Self {
        Self {
            reader: Mutex::new(Reader::new(cache.clone(), submodules)),
            cache,
            submodules,
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// Borrows the reader for a quick read. Updates never take this mutex.
    pub fn lock(&self) -> MutexGuard<'_, Reader> {
        lock(&self.reader)
    }

    /// Lends the reader to slow `work`. Meanwhile other threads get a new reader, and may fork.
    pub fn lend<T: Send>(
        &self,
        runtime: &impl Detach,
        work: impl FnOnce(&mut Reader) -> T + Send,
    ) -> T {
        let spare = Reader::new(self.cache.clone(), self.submodules);
        let mut reader = std::mem::replace(&mut *self.lock(), spare);
        let result = runtime.detach(|| with_guarded_library_locks(|| work(&mut reader)));
        *self.lock() = reader;
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::git::cache::manifest::Manifest;

    struct Inline;

    impl Detach for Inline {
        fn detach<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
            work()
        }
    }

    /// Python caches file lists by revision, so a repeated number would serve a stale list.
    #[test]
    fn a_read_during_a_loan_does_not_repeat_an_old_revision() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::new(root.path(), "gitfs", "remote");
        cache.update_lock(false).unwrap();
        let publish = || cache.publish(cache.create_staging().unwrap(), Manifest::default());
        let shared = SharedReader::new(cache.clone(), false);
        let revision = || shared.lock().revision().unwrap().unwrap();

        publish().unwrap();
        let old = revision();
        publish().unwrap();
        assert_ne!(shared.lend(&Inline, |_| revision()), old);
    }
}
