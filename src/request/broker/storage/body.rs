//! The body of a request or reply: a byte buffer whose parts are in memory or on disk.
//!
//! A body grows at its end, in memory. The store's writer thread moves its start to disk. While a
//! body is being sent to its last reader, the parts that have been sent are freed.

use std::collections::{BTreeMap, TryReserveError, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::memory::{Charge, Meter, try_concat};
use super::spool::{BodySpool, SLOT_SIZE, Slot};
use crate::sys::fork::lock;

/// A body with less than this in memory is not worth a disk write. A body that is shorter than this
/// in total is always a single chunk.
pub const MIN_SPOOLED: usize = 4 << 10;

/// The estimated bytes of bookkeeping for a body, and for each of its chunks and extents.
const BODY_OVERHEAD: usize = 512;
const PART_OVERHEAD: usize = 128;

/// A part of a body that is in memory.
#[derive(Debug)]
pub struct Chunk {
    start: usize,
    bytes: Vec<u8>,
    charge: Charge,
}

impl Chunk {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.bytes.len()
    }

    /// The chunk's bytes from `offset` on, where `offset` is a position in the body.
    pub fn from(&self, offset: usize) -> &[u8] {
        &self.bytes[offset - self.start..]
    }
}

/// A part of a body that is on disk.
#[derive(Clone, Debug)]
struct Extent {
    range: Range<usize>,
    slot: Arc<Slot>,
}

/// The bodies that have enough in memory to be worth a disk write, oldest first.
#[derive(Debug, Default)]
pub struct SpoolQueue {
    last_id: AtomicU64,
    bodies: Mutex<BTreeMap<u64, Weak<Shared>>>,
}

impl SpoolQueue {
    pub fn oldest(&self) -> Option<Body> {
        let oldest = lock(&self.bodies).values().find_map(Weak::upgrade);
        oldest.map(Body)
    }
}

#[derive(Debug)]
struct Parts {
    len: usize,
    /// The extents come first, and the chunks follow without a gap.
    extents: VecDeque<Extent>,
    chunks: VecDeque<Arc<Chunk>>,
    /// Whether the body is in the `SpoolQueue`.
    is_queued: bool,
    overhead: Charge,
}

impl Parts {
    fn in_memory(&self) -> usize {
        self.chunks
            .front()
            .map_or(0, |first| self.len - first.start)
    }
}

#[derive(Debug)]
struct Shared {
    id: u64,
    meter: Meter,
    queue: Arc<SpoolQueue>,
    parts: Mutex<Parts>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if lock(&self.parts).is_queued {
            lock(&self.queue.bodies).remove(&self.id);
        }
    }
}

/// A handle to a body. Clones share the bytes.
///
/// No lock is held during I/O, so only `load` and `spool` can block.
#[derive(Clone, Debug)]
pub struct Body(Arc<Shared>);

impl Body {
    pub fn new(meter: &Meter, queue: &Arc<SpoolQueue>) -> Self {
        Self(Arc::new(Shared {
            id: queue.last_id.fetch_add(1, Ordering::Relaxed),
            meter: meter.clone(),
            queue: Arc::clone(queue),
            parts: Mutex::new(Parts {
                len: 0,
                extents: VecDeque::new(),
                chunks: VecDeque::new(),
                is_queued: false,
                overhead: meter.charge(BODY_OVERHEAD),
            }),
        }))
    }

    /// Fills an empty body with `bytes`. They must be few, since this allocation cannot fail
    /// gracefully.
    pub fn filled_with(self, bytes: &[u8]) -> Self {
        let mut parts = lock(&self.0.parts);
        parts.len = bytes.len();
        parts.chunks.push_back(self.chunk(0, bytes.to_vec()));
        drop(parts);
        self
    }

    pub fn len(&self) -> usize {
        lock(&self.0.parts).len
    }

    /// The number of bytes that have not been discarded, in memory or on disk.
    pub fn held(&self) -> usize {
        let parts = lock(&self.0.parts);
        parts
            .extents
            .front()
            .map_or(parts.in_memory(), |first| parts.len - first.range.start)
    }

    pub fn is_on_disk(&self) -> bool {
        !lock(&self.0.parts).extents.is_empty()
    }

    /// If the allocation fails, only a part of `bytes` may have been appended.
    pub fn append(&self, bytes: &[u8]) -> Result<(), TryReserveError> {
        let parts = &mut *lock(&self.0.parts);
        for piece in bytes.chunks(SLOT_SIZE) {
            // Extend a short last chunk, or a peer that sends single bytes would cost a chunk for
            // each.
            let last = parts
                .chunks
                .back_mut()
                .and_then(Arc::get_mut)
                .filter(|last| last.bytes.len() < MIN_SPOOLED);
            if let Some(last) = last {
                last.bytes.try_reserve_exact(piece.len())?;
                last.bytes.extend(piece);
                last.charge.add(piece.len());
            } else {
                parts.chunks.try_reserve(1)?;
                parts
                    .chunks
                    .push_back(self.chunk(parts.len, try_concat(&[piece])?));
            }
            parts.len += piece.len();
        }
        self.update_queue(parts);
        Ok(())
    }

    /// The chunk that holds the byte at `offset`, or `None` if that byte is not in memory.
    pub fn chunk_at(&self, offset: usize) -> Option<Arc<Chunk>> {
        let chunks = &lock(&self.0.parts).chunks;
        let index = chunks.partition_point(|chunk| chunk.range().end <= offset);
        chunks
            .get(index)
            .filter(|chunk| chunk.start <= offset)
            .cloned()
    }

    /// Frees the parts that end at or before `offset`, unless a clone of the body may still need
    /// them.
    pub fn discard_before(&self, offset: usize) {
        let parts = &mut *lock(&self.0.parts);
        // Check under the lock: the writer thread clones the body first, and then locks its parts.
        if Arc::strong_count(&self.0) > 1 {
            return;
        }
        let count = parts
            .extents
            .partition_point(|extent| extent.range.end <= offset);
        parts.extents.drain(..count);
        let count = parts
            .chunks
            .partition_point(|chunk| chunk.range().end <= offset);
        parts.chunks.drain(..count);
        self.update_queue(parts);
    }

    /// Reads at most `size` bytes from disk, starting at `offset`, which must be on disk.
    pub fn load(&self, offset: usize, size: usize) -> io::Result<Arc<Chunk>> {
        let extents: Vec<_> = {
            let all = &lock(&self.0.parts).extents;
            let first = all.partition_point(|extent| extent.range.end <= offset);
            let is_wanted = |extent: &&Extent| extent.range.start < offset + size;
            all.range(first..).take_while(is_wanted).cloned().collect()
        };
        let last = extents.last().ok_or(io::ErrorKind::UnexpectedEof)?;
        let end = last.range.end.min(offset + size);
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(end - offset)?;
        bytes.resize(end - offset, 0);
        for Extent { range, slot } in &extents {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            slot.read(from - range.start, &mut bytes[from - offset..to - offset])?;
        }
        Ok(self.chunk(offset, bytes))
    }

    /// Moves about one slot's worth of the first chunks to disk, and returns whether that
    /// succeeded.
    pub fn spool(&self, spool: &mut BodySpool, mut report: impl FnMut(io::Error)) -> bool {
        let (chunks, last) = {
            let parts = lock(&self.0.parts);
            let Some(first) = parts.chunks.front() else {
                return true;
            };
            let is_wanted = |chunk: &&Arc<Chunk>| chunk.start < first.start + SLOT_SIZE;
            let chunks: Vec<_> = parts.chunks.iter().take_while(is_wanted).cloned().collect();
            (chunks, parts.extents.back().cloned())
        };
        let pieces: Vec<_> = chunks.iter().map(|chunk| &chunk.bytes[..]).collect();
        let Ok(bytes) = try_concat(&pieces).map_err(|error| report(error.into())) else {
            return false;
        };
        let (mut rest, mut end) = (&bytes[..], chunks[0].start);

        // Fill up the body's last slot first. If that write fails, a new slot in another folder may
        // still work.
        let mut last_grows_by = 0;
        if let Some(Extent { range, slot }) = last {
            let count = rest.len().min(SLOT_SIZE - range.len());
            if slot.write(range.len(), &rest[..count]).is_ok() {
                (last_grows_by, rest, end) = (count, &rest[count..], end + count);
            }
        }
        let mut extents = Vec::new();
        for piece in rest.chunks(SLOT_SIZE) {
            let Some(slot) = spool.put(piece, &mut report) else {
                return false;
            };
            let (range, slot) = (end..end + piece.len(), Arc::new(slot));
            end = range.end;
            extents.push(Extent { range, slot });
        }

        // The parts that were written are unchanged: our clones of the chunks kept them from
        // growing, and the caller's clone of the body kept them from being discarded.
        let parts = &mut *lock(&self.0.parts);
        if let Some(last) = parts.extents.back_mut() {
            last.range.end += last_grows_by;
        }
        parts.overhead.add(extents.len() * PART_OVERHEAD);
        parts.extents.extend(extents);
        parts.chunks.drain(..chunks.len());
        self.update_queue(parts);
        true
    }

    fn chunk(&self, start: usize, bytes: Vec<u8>) -> Arc<Chunk> {
        let charge = self.0.meter.charge(PART_OVERHEAD + bytes.len());
        Arc::new(Chunk {
            start,
            bytes,
            charge,
        })
    }

    fn update_queue(&self, parts: &mut Parts) {
        let belongs = parts.in_memory() >= MIN_SPOOLED;
        if belongs != parts.is_queued {
            parts.is_queued = belongs;
            let mut bodies = lock(&self.0.queue.bodies);
            if belongs {
                bodies.insert(self.0.id, Arc::downgrade(&self.0));
            } else {
                bodies.remove(&self.0.id);
            }
        }
    }

    #[cfg(test)]
    pub fn of(bytes: &[u8]) -> Self {
        let body = Self::new(&Meter::default(), &Arc::default());
        body.append(bytes).unwrap();
        body
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(100))]

        #[test]
        fn bytes_survive_any_history_and_nothing_is_left_behind(
            steps in vec((0..4u8, prop_oneof![1..100usize, 1..3 * SLOT_SIZE]), 1..30),
            slots in 0..12usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let (memory, disk, queue) = (Meter::default(), Meter::default(), Arc::default());
            let mut spool = BodySpool::new(vec![folder.path().into()], slots * SLOT_SIZE, disk.clone());
            let body = Body::new(&memory, &queue);
            let (mut model, mut read, mut random) = (Vec::new(), 0, fastrand::Rng::with_seed(1));
            let drain = std::iter::repeat_n((3, SLOT_SIZE), 200);
            for (step, size) in steps.into_iter().chain(drain) {
                match step {
                    0 | 1 => {
                        let mut bytes = vec![0; size];
                        random.fill(&mut bytes);
                        body.append(&bytes).unwrap();
                        model.extend(bytes);
                    }
                    2 => _ = queue.oldest().map(|oldest| oldest.spool(&mut spool, drop)),
                    _ if read < model.len() => {
                        let chunk = body.chunk_at(read).unwrap_or_else(|| body.load(read, size).unwrap());
                        let end = chunk.range().end.min(read + size);
                        prop_assert!(chunk.from(read)[..end - read] == model[read..end]);
                        read = end;
                        body.discard_before(read);
                    }
                    _ => {}
                }
            }
            prop_assert_eq!((read, body.held(), disk.get()), (model.len(), 0, 0));
            drop(body);
            prop_assert_eq!((memory.get(), lock(&queue.bodies).len()), (0, 0));
        }
    }

    #[test]
    fn single_byte_appends_waste_no_memory_or_disk() {
        let folder = tempfile::tempdir().unwrap();
        let (memory, disk, queue) = (Meter::default(), Meter::default(), Arc::default());
        let mut spool = BodySpool::new(vec![folder.path().into()], usize::MAX, disk.clone());
        let body = Body::new(&memory, &queue);
        for _ in 0..2 * SLOT_SIZE {
            body.append(b"x").unwrap();
            queue.oldest().map(|oldest| oldest.spool(&mut spool, drop));
            assert!(memory.get() < 2 * MIN_SPOOLED);
        }
        assert_eq!(disk.get(), 2 * SLOT_SIZE);
    }
}
