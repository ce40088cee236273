//! The libzmq contexts that all the clients of a process share.
//!
//! A context runs two threads, and terminating it blocks. So contexts last as long as the process.

use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};

use crate::sys::fork::{PerProcess, lock};

/// A context holds 1,023 sockets. A connection uses three, and closed sockets count for a moment
/// longer.
const MAX_CONNECTIONS_PER_CONTEXT: usize = 200;
const DESCRIPTORS_PER_CONTEXT: usize = 5;

/// Returns a context with room for one more connection. The reference count of the `Arc` is the
/// count of connections, so dropping the result frees the room.
pub fn lease() -> zmq::Result<Arc<zmq::Context>> {
    static CONTEXTS: PerProcess<Mutex<Vec<Arc<zmq::Context>>>> = PerProcess::new();
    let mut contexts = lock(CONTEXTS.get_or_init(Mutex::default));
    let has_room = |context: &&Arc<_>| Arc::strong_count(context) <= MAX_CONNECTIONS_PER_CONTEXT;
    if let Some(context) = contexts.iter().find(has_room) {
        return Ok(Arc::clone(context));
    }
    // libzmq aborts the process if it runs out of descriptors while it starts its threads. So first
    // check that enough are free, by opening and closing that many.
    (0..=DESCRIPTORS_PER_CONTEXT)
        .map(|_| eventfd(0, EventfdFlags::CLOEXEC))
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| zmq::Error::EMFILE)?;
    let context = Arc::new(zmq::Context::new());
    contexts.push(Arc::clone(&context));
    Ok(context)
}
