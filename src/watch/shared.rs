//! A value that all beacons of a process share, and that lasts only as long as one of them holds it.

use std::sync::{Arc, Mutex, Weak};

use crate::sys::fork::{PerProcess, lock};

#[derive(Debug)]
pub struct Shared<T: 'static>(PerProcess<Mutex<Weak<T>>>);

impl<T> Shared<T> {
    pub const fn new() -> Self {
        Self(PerProcess::new())
    }

    /// The value that is in use, or else the result of `create`.
    pub fn get_or_create<E>(&self, create: impl FnOnce() -> Result<T, E>) -> Result<Arc<T>, E> {
        let mut slot = lock(self.0.get_or_init(Mutex::default));
        let value = slot.upgrade().map_or_else(|| create().map(Arc::new), Ok)?;
        *slot = Arc::downgrade(&value);
        Ok(value)
    }
}
