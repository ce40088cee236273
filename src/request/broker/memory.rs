//! Counts the memory that requests and replies take.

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

/// Gives freed memory back to the kernel, which glibc does not do for the middle of its heap.
#[allow(unsafe_code)]
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}
