//! The memory limit and its shares, and the sizes on which several layers must agree.

/// The largest request that counts as small. As memory fills, small requests are paused last.
pub const MAX_SMALL_REQUEST: usize = 16 << 10;
/// The most bytes that are read from one peer, or sent to it, in one turn of the event loop.
pub const READ_SIZE: usize = 256 << 10;

/// `hotpath_broker_memory_mb`, in bytes. Every threshold is a number of sixteenths of it.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit(pub usize);

impl MemoryLimit {
    pub fn max_request_size(self) -> usize {
        self.sixteenths(8)
    }

    pub fn reply_cache_capacity(self) -> usize {
        self.sixteenths(2)
    }

    /// Bodies move to disk while more memory than this is in use.
    pub fn spool_threshold(self) -> usize {
        self.sixteenths(2)
    }

    /// The bound on the queued requests of clients that have not signed in.
    pub fn max_unverified_size(self) -> usize {
        self.sixteenths(2)
    }

    pub fn sixteenths(self, count: usize) -> usize {
        self.0 / 16 * count
    }
}
