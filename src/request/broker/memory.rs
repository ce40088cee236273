//! Counts the memory that requests and replies take.

use std::collections::TryReserveError;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A running total of bytes. Clones share it.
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

/// Bytes that count towards a [`Meter`] until this is dropped.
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

/// Joins `pieces`. Where `concat` would abort for lack of memory, this fails.
pub fn try_concat(pieces: &[&[u8]]) -> Result<Vec<u8>, TryReserveError> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(pieces.iter().map(|piece| piece.len()).sum())?;
    for piece in pieces {
        bytes.extend_from_slice(piece);
    }
    Ok(bytes)
}

/// Gives freed memory back to the kernel, which glibc does not do for the middle of its heap.
#[allow(unsafe_code)]
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
