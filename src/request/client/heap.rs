//! Keeps glibc from giving a large request's memory to the kernel, only to fault it in for the next.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};

const LARGE: usize = 256 << 10;
/// Salt serves files in pieces of 1 MiB, and a round trip holds about four copies of one.
const WORKING_SET: usize = 4 << 20;

/// Notes a request or a reply of `size` bytes.
///
/// glibc keeps free memory up to twice the largest block that was ever freed, unless the operator
/// has set its thresholds. So the first large message frees one such block, untouched.
pub fn note_message(size: usize) {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if size >= LARGE && !IS_DONE.swap(true, Ordering::Relaxed) {
        let mut block = Vec::<u8>::new();
        let _ = block.try_reserve_exact(WORKING_SET);
        drop(black_box(block));
    }
}
