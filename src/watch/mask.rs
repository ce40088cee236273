//! inotify's event masks: parses their names in the config, and formats them for events.

use inotify::EventMask;

/// Each kind of change, and the name that it has in an event.
const CHANGES: [(EventMask, &str); 15] = [
    (EventMask::ACCESS, "IN_ACCESS"),
    (EventMask::ATTRIB, "IN_ATTRIB"),
    (EventMask::CLOSE_NOWRITE, "IN_CLOSE_NOWRITE"),
    (EventMask::CLOSE_WRITE, "IN_CLOSE_WRITE"),
    (EventMask::CREATE, "IN_CREATE"),
    (EventMask::DELETE, "IN_DELETE"),
    (EventMask::DELETE_SELF, "IN_DELETE_SELF"),
    (EventMask::IGNORED, "IN_IGNORED"),
    (EventMask::MODIFY, "IN_MODIFY"),
    (EventMask::MOVE_SELF, "IN_MOVE_SELF"),
    (EventMask::MOVED_FROM, "IN_MOVED_FROM"),
    (EventMask::MOVED_TO, "IN_MOVED_TO"),
    (EventMask::OPEN, "IN_OPEN"),
    (EventMask::Q_OVERFLOW, "IN_Q_OVERFLOW"),
    (EventMask::UNMOUNT, "IN_UNMOUNT"),
];

/// The events that add a name to a directory or remove one.
pub const NAME_CHANGES: EventMask =
    NAME_ADDED.union(EventMask::DELETE.union(EventMask::MOVED_FROM));
pub const NAME_ADDED: EventMask = EventMask::CREATE.union(EventMask::MOVED_TO);
/// The events that reading a file or listing a directory causes.
pub const READS: EventMask =
    EventMask::OPEN.union(EventMask::ACCESS.union(EventMask::CLOSE_NOWRITE));
/// The events that a change to a file's content or attributes causes.
pub const EDITS: EventMask =
    EventMask::MODIFY.union(EventMask::CLOSE_WRITE.union(EventMask::ATTRIB));
/// The events that the kernel sends whatever the mask. The beacon does the same.
pub const ALWAYS_SENT: EventMask = EventMask::IGNORED.union(EventMask::UNMOUNT);
const DEFAULT: EventMask = EventMask::CREATE.union(EventMask::DELETE.union(EventMask::MODIFY));

/// The `mask` of a configured path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::struct_excessive_bools)] // They are inotify's own independent flags.
pub struct Mask {
    pub changes: EventMask,
    pub dont_follow: bool,
    pub excl_unlink: bool,
    pub oneshot: bool,
    pub onlydir: bool,
}

impl Mask {
    /// Parses names such as `modify`, `MODIFY` or `IN_MODIFY`. The error is the first unknown name.
    pub fn parse<S: AsRef<str>>(names: &[S]) -> Result<Self, &S> {
        let mut mask = Self {
            changes: EventMask::empty(),
            dont_follow: false,
            excl_unlink: false,
            oneshot: false,
            onlydir: false,
        };
        for name in names {
            let upper = name.as_ref().trim().to_ascii_uppercase().replace('-', "_");
            match upper.strip_prefix("IN_").unwrap_or(&upper) {
                "DONT_FOLLOW" => mask.dont_follow = true,
                "EXCL_UNLINK" => mask.excl_unlink = true,
                "ONESHOT" => mask.oneshot = true,
                "ONLYDIR" => mask.onlydir = true,
                change => mask.changes |= changes_named(change).ok_or(name)?,
            }
        }
        if mask.changes.is_empty() {
            mask.changes = DEFAULT;
        }
        Ok(mask)
    }

    pub fn wants(self, change: EventMask) -> bool {
        (self.changes | ALWAYS_SENT).intersects(change)
    }
}

fn changes_named(name: &str) -> Option<EventMask> {
    match name {
        "ALL_EVENTS" => Some(EventMask::from_bits_truncate(libc::IN_ALL_EVENTS)),
        "CLOSE" => Some(EventMask::CLOSE_WRITE | EventMask::CLOSE_NOWRITE),
        "MOVE" => Some(EventMask::MOVED_FROM | EventMask::MOVED_TO),
        _ => CHANGES
            .iter()
            .find(|(_, known)| known["IN_".len()..] == *name)
            .map(|(change, _)| *change),
    }
}

/// The `change` field of an event, such as `IN_CREATE|IN_ISDIR`.
pub fn describe(change: EventMask) -> String {
    let known = CHANGES.iter().find(|(kind, _)| change.contains(*kind));
    let name = known.map_or("IN_UNKNOWN", |(_, name)| name);
    if change.contains(EventMask::ISDIR) {
        [name, "|IN_ISDIR"].concat()
    } else {
        name.to_owned()
    }
}

/// Adds `IN_ISDIR` to `change` for a directory, as the kernel does.
pub fn with_dir_flag(change: EventMask, is_dir: bool) -> EventMask {
    if is_dir {
        change | EventMask::ISDIR
    } else {
        change
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_means_the_same() {
        for name in [
            "close_write",
            "CLOSE_WRITE",
            "IN_CLOSE_WRITE",
            "close-write",
        ] {
            assert_eq!(
                Mask::parse(&[name]).unwrap().changes,
                EventMask::CLOSE_WRITE
            );
        }
    }

    #[test]
    fn flags_alone_keep_the_default_changes() {
        let mask = Mask::parse(&["dont_follow"]).unwrap();
        assert!(mask.dont_follow);
        assert_eq!(mask.changes, DEFAULT);
    }

    #[test]
    fn an_unknown_name_is_the_error() {
        assert_eq!(Mask::parse(&["modify", "isdir"]), Err(&"isdir"));
    }
}
