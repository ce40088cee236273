//! A queue of events that costs little more than their names.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use inotify::EventMask;

/// A change to `name` in the watched directory `place`, or with no name to `place` itself.
#[derive(Clone, Copy, Debug)]
pub struct EventRef<'a> {
    pub change: EventMask,
    pub name: &'a OsStr,
    pub place: &'a Arc<Path>,
    /// It is merged into an equal event that is still waiting.
    pub coalesces: bool,
}

impl EventRef<'_> {
    pub fn path(&self) -> PathBuf {
        if self.name.is_empty() {
            self.place.to_path_buf()
        } else {
            self.place.join(self.name)
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Record {
    change: EventMask,
    name_len: u16,
    /// Its place is not that of the record before it.
    starts_place: bool,
    coalesces: bool,
}

#[derive(Debug, Default)]
pub struct PackedEvents {
    records: VecDeque<Record>,
    places: VecDeque<Arc<Path>>,
    names: Vec<u8>,
    /// Where the name of the first record starts.
    names_start: usize,
}

impl PackedEvents {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn push(&mut self, event: EventRef) {
        let starts_place = !(self.places.back()).is_some_and(|it| Arc::ptr_eq(it, event.place));
        if starts_place {
            self.places.push_back(Arc::clone(event.place));
        }
        self.names.extend_from_slice(event.name.as_bytes());
        self.records.push_back(Record {
            change: event.change,
            name_len: (event.name.len().try_into()).expect("no file system has names of 64 KiB"),
            starts_place,
            coalesces: event.coalesces,
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = EventRef<'_>> {
        let (mut names, mut place) = (&self.names[self.names_start..], 0);
        self.records.iter().enumerate().map(move |(index, record)| {
            let name;
            (name, names) = names.split_at(record.name_len.into());
            place += usize::from(record.starts_place && index > 0);
            EventRef {
                change: record.change,
                name: OsStr::from_bytes(name),
                place: &self.places[place],
                coalesces: record.coalesces,
            }
        })
    }

    pub fn pop(&mut self) {
        if let Some(record) = self.records.pop_front() {
            self.names_start += usize::from(record.name_len);
            if self.records.front().is_none_or(|next| next.starts_place) {
                self.places.pop_front();
            }
        }
    }

    /// Empties it, and gives back the memory that many events took.
    pub fn clear(&mut self) {
        if self.len() > 64 {
            *self = Self::default();
        }
        self.records.clear();
        self.places.clear();
        self.names.clear();
        self.names_start = 0;
    }
}
