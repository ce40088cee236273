//! Memory accounting: counters of the bytes in use, and guards that release their share on drop.

use std::collections::TryReserveError;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A count of bytes in use. Clones share the count.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<AtomicUsize>);

impl Meter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub fn charge(&self, size: usize) -> Charge {
        self.0.fetch_add(size, Ordering::Relaxed);
        let meter = self.clone();
        Charge { meter, size }
    }
}

/// A guard for bytes that count towards a [`Meter`] until the guard is dropped.
#[derive(Debug)]
pub struct Charge {
    meter: Meter,
    size: usize,
}

impl Charge {
    pub fn add(&mut self, size: usize) {
        self.meter.0.fetch_add(size, Ordering::Relaxed);
        self.size += size;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.0.fetch_sub(self.size, Ordering::Relaxed);
    }
}

/// Like `concat`, but returns an error instead of aborting if the allocation fails.
pub fn try_concat(pieces: &[&[u8]]) -> Result<Vec<u8>, TryReserveError> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(pieces.iter().map(|piece| piece.len()).sum())?;
    for piece in pieces {
        bytes.extend_from_slice(piece);
    }
    Ok(bytes)
}

/// Returns freed memory to the kernel. By itself, glibc does so only for the top of its heap.
#[allow(unsafe_code)]
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
