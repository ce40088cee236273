//! Reads the size of an object's entry in a pack. The formats are in gitformat-pack(5).
//!
//! libgit2 reports only an object's size with its deltas applied, which for a tree can be a
//! thousand times as much.

use std::cmp::Ordering;
use std::io;
use std::path::Path;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use git2::Oid;

/// The offsets of the tables in an index of version 2, the only version that libgit2 writes.
const FANOUT_START: u64 = 8;
const IDS_START: u64 = FANOUT_START + 256 * 4;
const ID_BYTES: u64 = 20;
/// An id, a checksum and an offset.
const BYTES_PER_OBJECT: u64 = ID_BYTES + 4 + 4;
/// An offset with this bit set is an index into the table of 64-bit offsets.
const LARGE_OFFSET: u64 = 1 << 31;

/// About how many objects an index file of this length lists.
pub fn object_count(index_length: u64) -> u64 {
    index_length.saturating_sub(IDS_START + 2 * ID_BYTES) / BYTES_PER_OBJECT
}

pub struct PackIndex {
    index: File,
    pack: File,
}

impl PackIndex {
    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        Ok(Self {
            index: File::open(folder.join(format!("{name}.idx")))?,
            pack: File::open(folder.join(format!("{name}.pack")))?,
        })
    }

    /// The size of the object's entry, which may be a delta, before compression.
    pub fn entry_size(&self, id: Oid) -> io::Result<Option<u64>> {
        let Some(position) = self.position(id)? else {
            return Ok(None);
        };
        let count = self.fanout(u8::MAX)?;
        let mut offset = self.word(IDS_START + count * (ID_BYTES + 4) + position * 4)?;
        if offset >= LARGE_OFFSET {
            let at = IDS_START + count * BYTES_PER_OBJECT + (offset - LARGE_OFFSET) * 8;
            offset = u64::from_be_bytes(read(&self.index, at)?);
        }
        // The size is a varint: four bits, and seven more for as long as the previous byte's top
        // bit is set.
        let header: [u8; 9] = read(&self.pack, offset)?;
        let more = header.windows(2).take_while(|pair| pair[0] & 0x80 != 0);
        let high = more.zip((4..).step_by(7));
        let high = high.map(|(pair, shift): (_, u32)| u64::from(pair[1] & 0x7f) << shift);
        Ok(Some(u64::from(header[0] & 0x0f) + high.sum::<u64>()))
    }

    fn position(&self, id: Oid) -> io::Result<Option<u64>> {
        let first = id.as_bytes()[0];
        let mut low = first
            .checked_sub(1)
            .map_or(Ok(0), |byte| self.fanout(byte))?;
        let mut high = self.fanout(first)?;
        while low < high {
            let middle = low.midpoint(high);
            let found: [u8; 20] = read(&self.index, IDS_START + middle * ID_BYTES)?;
            match found[..].cmp(id.as_bytes()) {
                Ordering::Less => low = middle + 1,
                Ordering::Greater => high = middle,
                Ordering::Equal => return Ok(Some(middle)),
            }
        }
        Ok(None)
    }

    /// How many ids start with `byte` or a lower one.
    fn fanout(&self, byte: u8) -> io::Result<u64> {
        self.word(FANOUT_START + u64::from(byte) * 4)
    }

    fn word(&self, at: u64) -> io::Result<u64> {
        Ok(u32::from_be_bytes(read(&self.index, at)?).into())
    }
}

fn read<const N: usize>(file: &File, at: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, at)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use fs_err as fs;
    use git2::Repository;
    use proptest::prelude::*;

    use super::*;

    /// Packs `blobs` in `folder`, and returns the pack's name and their ids.
    fn pack(folder: &Path, blobs: &[Vec<u8>]) -> (String, Vec<Oid>) {
        let repository = Repository::init_bare(folder.join("source")).unwrap();
        let mut pack = repository.packbuilder().unwrap();
        let ids: Vec<_> = blobs
            .iter()
            .map(|content| repository.blob(content).unwrap())
            .collect();
        for &id in &ids {
            pack.insert_object(id, None).unwrap();
        }
        pack.write(folder, 0o600).unwrap();
        (format!("pack-{}", pack.name().unwrap().unwrap()), ids)
    }

    #[test]
    fn a_whole_object_has_its_size_and_a_delta_a_small_one() {
        let mut rng = fastrand::Rng::with_seed(1);
        let sizes = (0..300).chain([2047, 2048, 300_000]);
        let mut blobs: Vec<Vec<_>> = sizes
            .map(|n| (0..n).map(|_| rng.u8(..)).collect())
            .collect();
        blobs.push(blobs.last().unwrap()[1..].to_vec());
        let folder = tempfile::tempdir().unwrap();
        let (name, mut ids) = pack(folder.path(), &blobs);
        let index = PackIndex::open(folder.path(), &name).unwrap();

        let length = index.index.metadata().unwrap().len();
        assert_eq!(object_count(length), blobs.len() as u64);
        assert!(index.entry_size(ids.pop().unwrap()).unwrap().unwrap() < 100);
        for (id, blob) in ids.into_iter().zip(blobs) {
            assert_eq!(index.entry_size(id).unwrap(), Some(blob.len() as u64));
        }
        assert_eq!(index.entry_size(Oid::ZERO_SHA1).unwrap(), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn damaged_files_give_a_size_or_an_error_that_names_them(
            byte: u8,
            start in 0..1100_usize,
            length in 0..1200_usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let mut bytes = vec![0; length];
            bytes[start.min(length)..].fill(byte);
            fs::write(folder.path().join("a.idx"), &bytes).unwrap();
            fs::write(folder.path().join("a.pack"), [byte; 30]).unwrap();
            let id = Oid::from_bytes(&[byte; 20]).unwrap();
            if let Err(error) = PackIndex::open(folder.path(), "a").unwrap().entry_size(id) {
                prop_assert!(error.to_string().contains(folder.path().to_str().unwrap()));
            }
        }
    }
}
