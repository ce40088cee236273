//! A connection pool that keeps a closed client's connection open for a moment.
//!
//! Salt often closes a client and at once opens another to the same master. Only a connection whose
//! last request was answered enters the pool, so its next user cannot receive a late reply.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::connection::{Connection, Endpoint};
use crate::sys;
use crate::sys::fork::{PerProcess, lock};

/// Counted from the connection's last reply, which is the latest proof that it works.
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_IDLE_CONNECTIONS: usize = 4;

struct IdleConnection {
    endpoint: Endpoint,
    connection: Connection,
    expires_at: Instant,
}

#[derive(Default)]
struct IdlePool {
    /// Oldest first.
    connections: VecDeque<IdleConnection>,
    /// Whether the thread that closes expired connections is running. An event loop cannot do that
    /// job, because a closed client's loop may never run again.
    has_reaper: bool,
}

fn pool() -> &'static Mutex<IdlePool> {
    static POOL: PerProcess<Mutex<IdlePool>> = PerProcess::new();
    POOL.get_or_init(Mutex::default)
}

/// Adds `connection` to the pool, or closes it if it cannot be reused.
pub fn put(endpoint: &Endpoint, connection: Connection, replied_at: Instant, now: Instant) {
    let expires_at = replied_at + IDLE_TIMEOUT;
    // An endpoint with a fallback has a fixed source port, which other processes may need.
    if expires_at <= now || endpoint.fallback_address.is_some() {
        return;
    }
    let mut pool = lock(pool());
    pool.has_reaper = pool.has_reaper || sys::thread::spawn("hotpath-idle", reap).is_ok();
    if pool.has_reaper {
        if pool.connections.len() == MAX_IDLE_CONNECTIONS {
            pool.connections.pop_front();
        }
        pool.connections.push_back(IdleConnection {
            endpoint: endpoint.clone(),
            connection,
            expires_at,
        });
    }
}

/// Takes the newest connection with exactly this address and these options, if it is still up.
pub fn take(endpoint: &Endpoint, now: Instant) -> Option<Connection> {
    let mut pool = lock(pool());
    let is_match = |idle: &IdleConnection| idle.endpoint == *endpoint && now < idle.expires_at;
    let index = pool.connections.iter().rposition(is_match)?;
    let mut connection = pool.connections.remove(index)?.connection;
    connection.is_reusable().then_some(connection)
}

/// Closes connections as they expire, and returns once the pool is empty.
fn reap() {
    loop {
        let (mut pool, now) = (lock(pool()), Instant::now());
        pool.connections.retain(|idle| now < idle.expires_at);
        let Some(next_expiry) = pool.connections.iter().map(|idle| idle.expires_at).min() else {
            pool.has_reaper = false;
            return;
        };
        drop(pool);
        thread::sleep(next_expiry - now);
    }
}
