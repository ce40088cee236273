//! The ids by which every layer of the broker refers to a connection.

/// Identifies the connection of a client or a worker. An id is never reused.
pub type PeerId = u64;
