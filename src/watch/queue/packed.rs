//! A compact FIFO queue of events: each costs an 8-byte header plus its file name.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use inotify::EventMask;

use crate::watch::details::Details;

/// A change to `name` in the directory `watched_path`, or to `watched_path` itself if `name` is
/// empty.
#[derive(Clone, Copy, Debug)]
pub struct EventRef<'a> {
    pub change: EventMask,
    pub name: &'a OsStr,
    pub watched_path: &'a Arc<Path>,
    /// Whether to merge this event into an equal one that is still waiting.
    pub coalesces: bool,
    pub details: Option<&'a Arc<Details>>,
}

impl EventRef<'_> {
    pub fn path(&self) -> PathBuf {
        if self.name.is_empty() {
            self.watched_path.to_path_buf()
        } else {
            self.watched_path.join(self.name)
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Header {
    change: EventMask,
    name_len: u16,
    /// The event's `watched_path` differs from that of the previous event.
    starts_new_path: bool,
    flags: u8,
}

impl Header {
    const COALESCES: u8 = 1;
    const HAS_DETAILS: u8 = 2;

    fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

#[derive(Debug, Default)]
pub struct PackedEvents {
    headers: VecDeque<Header>,
    /// One path for each run of events that share it.
    watched_paths: VecDeque<Arc<Path>>,
    /// The events' names, concatenated.
    names: Vec<u8>,
    /// The offset in `names` of the first event's name.
    names_start: usize,
    /// One for each event that has details.
    details: VecDeque<Arc<Details>>,
}

impl PackedEvents {
    pub fn len(&self) -> usize {
        self.headers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    pub fn push(&mut self, event: EventRef) {
        let starts_new_path = !self
            .watched_paths
            .back()
            .is_some_and(|last| Arc::ptr_eq(last, event.watched_path));
        if starts_new_path {
            self.watched_paths.push_back(Arc::clone(event.watched_path));
        }
        self.names.extend_from_slice(event.name.as_bytes());
        self.details.extend(event.details.cloned());
        self.headers.push_back(Header {
            change: event.change,
            name_len: event
                .name
                .len()
                .try_into()
                .expect("no file system has names of 64 KiB"),
            starts_new_path,
            flags: (u8::from(event.coalesces) * Header::COALESCES)
                | (u8::from(event.details.is_some()) * Header::HAS_DETAILS),
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = EventRef<'_>> {
        let (mut names, mut watched_path) = (&self.names[self.names_start..], 0);
        let mut details = self.details.iter();
        self.headers.iter().enumerate().map(move |(index, header)| {
            let name;
            (name, names) = names.split_at(header.name_len.into());
            watched_path += usize::from(header.starts_new_path && index > 0);
            EventRef {
                change: header.change,
                name: OsStr::from_bytes(name),
                watched_path: &self.watched_paths[watched_path],
                coalesces: header.has(Header::COALESCES),
                details: header
                    .has(Header::HAS_DETAILS)
                    .then(|| details.next())
                    .flatten(),
            }
        })
    }

    pub fn pop(&mut self) {
        if let Some(header) = self.headers.pop_front() {
            self.names_start += usize::from(header.name_len);
            if header.has(Header::HAS_DETAILS) {
                self.details.pop_front();
            }
            if self.headers.front().is_none_or(|next| next.starts_new_path) {
                self.watched_paths.pop_front();
            }
        }
    }

    /// Empties the queue, and frees its memory if it was long.
    pub fn clear(&mut self) {
        if self.len() > 64 {
            *self = Self::default();
        }
        self.headers.clear();
        self.watched_paths.clear();
        self.names.clear();
        self.details.clear();
        self.names_start = 0;
    }
}
