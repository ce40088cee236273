//! Keeps a closed client's connection for a moment, since Salt often opens the next at once.
//!
//! Only a connection whose last request was answered comes here, so no reply is on its way to one.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::connection::{Connection, Endpoint};
use crate::sys;
use crate::sys::fork::{PerProcess, lock};

/// Counted from the last reply, which is the last proof that the connection works.
const LINGER: Duration = Duration::from_millis(200);
const PLACES: usize = 4;

struct Parked {
    endpoint: Endpoint,
    connection: Connection,
    until: Instant,
}

#[derive(Default)]
struct Lot {
    parked: VecDeque<Parked>,
    /// Whether a thread closes them. No event loop can: a client's may never run again.
    is_attended: bool,
}

fn lot() -> &'static Mutex<Lot> {
    static LOT: PerProcess<Mutex<Lot>> = PerProcess::new();
    LOT.get_or_init(Mutex::default)
}

/// Parks `connection`, or closes it.
pub fn park(endpoint: &Endpoint, connection: Connection, replied_at: Instant, now: Instant) {
    let until = replied_at + LINGER;
    // A fixed source port must be free for other processes.
    if until <= now || endpoint.spare_address.is_some() {
        return;
    }
    let mut lot = lock(lot());
    lot.is_attended = lot.is_attended || sys::thread::spawn("hotpath-parking", attend).is_ok();
    if lot.is_attended {
        if lot.parked.len() == PLACES {
            lot.parked.pop_front();
        }
        lot.parked.push_back(Parked {
            endpoint: endpoint.clone(),
            connection,
            until,
        });
    }
}

/// A sound connection that was made with just these options, if one is parked.
pub fn take(endpoint: &Endpoint, now: Instant) -> Option<Connection> {
    let mut lot = lock(lot());
    let index = (lot.parked.iter()).rposition(|it| it.endpoint == *endpoint && now < it.until)?;
    let mut connection = lot.parked.remove(index)?.connection;
    connection.is_sound().then_some(connection)
}

fn attend() {
    loop {
        let (mut lot, now) = (lock(lot()), Instant::now());
        lot.parked.retain(|parked| now < parked.until);
        let Some(next) = lot.parked.iter().map(|parked| parked.until).min() else {
            lot.is_attended = false;
            return;
        };
        drop(lot);
        thread::sleep(next - now);
    }
}
