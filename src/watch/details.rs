//! The optional fields of an event: those of the options `details`, `checksum` and `catch_up`.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A file's size, permissions and owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub size: u64,
    /// The permission bits, without the file's type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Attributes {
    pub fn of(meta: &Metadata) -> Self {
        Self {
            size: meta.len(),
            mode: meta.mode() & 0o7777,
            uid: meta.uid(),
            gid: meta.gid(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// When the beacon saw the change, in seconds since the epoch.
    pub time: Option<f64>,
    pub attributes: Option<Attributes>,
    /// The path that the file had before a rename, as text.
    pub moved_from: Option<String>,
    /// In hexadecimal.
    pub sha256: Option<String>,
    /// The change happened while the minion was down.
    pub is_offline: bool,
}

impl Details {
    /// The most bytes that these fields add to an event in msgpack.
    pub fn cost(&self) -> usize {
        // A key has a header of one byte. A number, or a string's header, has at most nine.
        let field = |key: &str, text: &str| 1 + key.len() + 9 + text.len();
        let attributes = ["size", "mode", "uid", "gid"].map(|key| field(key, ""));
        let fields = [
            self.time.map(|_| field("time", "")),
            self.attributes.map(|_| attributes.iter().sum()),
            self.moved_from
                .as_ref()
                .map(|path| field("moved_from", path)),
            self.sha256.as_ref().map(|digest| field("sha256", digest)),
            self.is_offline.then(|| field("offline", "")),
        ];
        fields.into_iter().flatten().sum()
    }
}

impl Serialize for Details {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let attributes = self
            .attributes
            .map(|file| (file.size, file.mode, file.uid, file.gid));
        let (moved_from, sha256) = (&self.moved_from, &self.sha256);
        (self.time, attributes, moved_from, sha256, self.is_offline).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Details {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (time, attributes, moved_from, sha256, is_offline): (_, Option<_>, _, _, _) =
            Deserialize::deserialize(deserializer)?;
        Ok(Self {
            time,
            attributes: attributes.map(|(size, mode, uid, gid)| Attributes {
                size,
                mode,
                uid,
                gid,
            }),
            moved_from,
            sha256,
            is_offline,
        })
    }
}
