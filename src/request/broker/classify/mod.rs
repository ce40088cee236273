//! Request classification: finds a request's command and sender, as far as scheduling needs them.
//!
//! The resulting [`Label`] decides when a request runs, never whether it is allowed: the worker
//! gets the original bytes and makes all of Salt's checks.
//!
//! A [`Classification`] works in short steps, so that no request makes the others wait.

mod classification;
mod command;
mod keys;
mod label;
mod plain_text;
mod reply;
mod request;
mod scan;
#[cfg(test)]
mod tests;

pub use classification::Classification;
pub use command::Command;
pub use keys::{Cipher, Framing, KeyEpoch, Keys, ReadFailure};
pub use label::{Kind, Label, PillarKey, Routes, Sender, WriteStream};
pub use reply::{is_encrypted, is_error, is_refusal};
pub use scan::Error;
