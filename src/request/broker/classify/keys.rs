//! The interface to the master's keys and Salt's decryption, which `_broker/keys.py` implements.

use std::fmt;
use std::sync::Arc;

/// A fingerprint of the keys that a minion's request depends on. It changes if any of them does.
pub type KeyEpoch = i64;

/// The master's keys.
pub trait Keys: fmt::Debug + Send + Sync {
    /// Decrypts with the session key of `minion`, or with the shared key if that is `None`.
    fn decrypt(&self, minion: Option<&str>, ciphertext: &[u8]) -> Option<Vec<u8>>;

    /// An incremental cipher with the same key, for a ciphertext too large to decrypt in one step.
    fn cipher(&self, minion: Option<&str>) -> Option<Box<dyn Cipher>>;

    /// `None` if the minion's key is gone, or a request made at `sent_at` has expired.
    fn epoch(&self, minion: &str, sent_at: Option<u64>) -> Option<KeyEpoch>;

    /// Records that a worker accepted a request that the broker could not read.
    ///
    /// Returns the cause to log, or `None` if a key rotation explains the failure.
    fn note_read_failure(&self, failure: &ReadFailure) -> Option<String>;
}

/// The layout of Salt's ciphertext: an initialization vector (IV), AES blocks, and a signature
/// over both.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    pub iv_len: usize,
    pub signature_len: usize,
}

/// Verifies and decrypts one ciphertext in pieces.
pub trait Cipher: Send {
    /// Whether the key is one minion's session key, and not the shared key.
    fn has_session_key(&self) -> bool;

    fn framing(&self) -> Option<Framing>;

    /// Adds the next piece of the signed bytes to the signature check.
    fn update(&mut self, piece: &[u8]);

    fn verify(&mut self, signature: &[u8]) -> bool;

    /// Decrypts from the block with the index `number` on. `blocks` starts `iv_len` bytes before
    /// that block.
    fn decrypt_blocks(&mut self, number: usize, blocks: &[u8]) -> Option<Vec<u8>>;
}

/// What is known about an encrypted request that the broker could not read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReadFailure {
    /// The minion whose session key the request claims to use.
    pub minion: Option<Arc<str>>,
    pub was_decrypted: bool,
}
