//! Tells from a worker's reply, without decrypting it, whether the worker accepted the request.

use super::scan::{Scanner, block_on, text};
use crate::msgpack::{Reader, Token};
use crate::request::broker::storage::{Body, MIN_SPOOLED};

/// Salt's error replies are shorter than this.
const ERROR_LIMIT: usize = 64;

/// Whether the reply to an encrypted request is in the clear, which only an error reply is.
pub fn is_refusal(reply: &Body) -> bool {
    let Some(whole) = reply.chunk_at(0).filter(|_| reply.len() < MIN_SPOOLED) else {
        return false;
    };
    match Reader::new(whole.from(0)).token() {
        Ok(Token::Str(bytes) | Token::Bin(bytes)) => is_error_text(bytes),
        // A cluster that is not ready answers with a map whose `enc` is `clear`.
        _ => block_on(Scanner::new(whole.from(0)).fields(["enc"], |_| false))
            .is_ok_and(|[enc]| text(enc.as_ref()) == Some("clear")),
    }
}

/// Whether the reply to a request that is not signed in says that it has failed. Such a reply may
/// be in the clear even if all went well.
pub fn is_error(reply: &Body) -> bool {
    let Some(whole) = reply.chunk_at(0).filter(|_| reply.len() < MIN_SPOOLED) else {
        return false;
    };
    match Reader::new(whole.from(0)).token() {
        Ok(Token::Str(bytes) | Token::Bin(bytes)) => !bytes.is_empty() && is_error_text(bytes),
        _ => block_on(Scanner::new(whole.from(0)).fields(["error"], |_| false))
            .is_ok_and(|[error]| error.is_some()),
    }
}

/// Whether the reply is encrypted, which shows that the worker accepted the request.
pub fn is_encrypted(reply: &Body) -> bool {
    let Some(whole) = reply.chunk_at(0).filter(|_| reply.len() < MIN_SPOOLED) else {
        return reply.len() >= MIN_SPOOLED;
    };
    match Reader::new(whole.from(0)).token() {
        Ok(Token::Str(bytes) | Token::Bin(bytes)) => !is_error_text(bytes),
        // A pillar reply is a map that holds the key with which the pillar is encrypted.
        _ => block_on(Scanner::new(whole.from(0)).fields(["key"], |_| false))
            .is_ok_and(|[key]| key.is_some()),
    }
}

/// An AES-GCM ciphertext can be as short as an error, but its 37 or more random bytes are not all
/// ASCII.
fn is_error_text(bytes: &[u8]) -> bool {
    bytes.len() < ERROR_LIMIT && bytes.is_ascii()
}
