//! Reads the few fields of a request that decide its [`Label`].
//!
//! A request is a msgpack map. Its `load` is either a map in the clear or a ciphertext. A large
//! ciphertext is never held whole: its signature is verified piece by piece, and it is then
//! decrypted only as far as its command.

use std::sync::Arc;

use super::command::Command;
use super::keys::{Keys, ReadFailure};
use super::label::{Kind, Label, PillarKey, Routes, Sender};
use super::plain_text::PlainText;
use super::scan::{Error, Field, Scanner, Source, text};
use crate::request::broker::peer_id::PeerId;

/// The largest ciphertext that is decrypted whole, in one step.
pub const DECRYPT_STEP: usize = 64 << 10;
/// The length of the longest signature, which is the HMAC that goes with AES-CBC.
pub const MAX_SIGNATURE: usize = 32;
/// A minion's id is also a file name, so it has the same limit.
const MAX_ID: usize = 255;
/// A pillar request with more bytes than this outside its load gets no [`PillarKey`], which would
/// have to hold them.
const MAX_AROUND_LOAD: usize = 400;
/// What Salt puts before the msgpack in a plain text.
pub const PLAIN_TEXT_PREFIX: &[u8] = b"pickle::";

/// Classifies `request`, which came from `client`.
///
/// Never returns `Error::Unreadable`: such a request gets a label of `Kind::Unreadable`.
///
/// Calls `on_session_key` with the claimed minion before it starts to verify a large request with
/// that minion's session key.
pub async fn classify(
    request: impl Source,
    client: PeerId,
    routes: &Routes,
    keys: &dyn Keys,
    on_session_key: impl FnOnce(&str),
) -> Result<Label, Error> {
    let mut failure = None;
    match read_label(request, client, routes, keys, on_session_key, &mut failure).await {
        Err(Error::Unreadable) => Ok(Label {
            read_failure: failure,
            ..routes.label(Kind::Unreadable, client, None)
        }),
        result => result,
    }
}

/// For an encrypted request, `progress` records how far reading got before any error.
async fn read_label(
    request: impl Source,
    client: PeerId,
    routes: &Routes,
    keys: &dyn Keys,
    on_session_key: impl FnOnce(&str),
    progress: &mut Option<ReadFailure>,
) -> Result<Label, Error> {
    let mut outer = Scanner::new(request);
    let [enc, load, version, id] = outer
        .fields(["enc", "load", "version", "id"], |_| false)
        .await?;
    if !outer.is_at_end() {
        return Err(Error::NotMsgpack);
    }
    let (enc, load) = text(enc.as_ref()).zip(load).ok_or(Error::Unreadable)?;
    if enc != "aes" {
        outer.position = load.range.start;
        let [command, id, key] = outer.fields(["cmd", "id", "pub"], |_| false).await?;
        let command = text(command.as_ref());
        let is_string = |field: Option<Field>| field.is_some_and(|field| field.string().is_some());
        let kind = match Kind::of_clear(command.unwrap_or_default()) {
            Kind::SignIn if !(is_string(id) && is_string(key)) => Kind::Unreadable,
            kind => kind,
        };
        return Ok(routes.label(kind, client, command));
    }

    let claimed =
        minion_id(id.as_ref()).filter(|_| version.and_then(|field| field.number()) > Some(2));
    let progress = progress.insert(ReadFailure::default());
    progress.minion = claimed.map(Arc::from);
    let ciphertext = load.string().ok_or(Error::Unreadable)?;
    let mut request = outer.into_source();
    let [command, id, sent_at, path] = if ciphertext.len() <= DECRYPT_STEP {
        let plain_text = keys.decrypt(claimed, &request.read(ciphertext.clone()).await?);
        let plain_text = plain_text.ok_or(Error::Unreadable)?;
        progress.was_decrypted = true;
        load_fields(&plain_text[..], false).await?
    } else {
        let cipher = keys.cipher(claimed).ok_or(Error::Unreadable)?;
        if let Some(minion) = claimed.filter(|_| cipher.has_session_key()) {
            on_session_key(minion);
        }
        let plain_text = PlainText::verify(&mut request, ciphertext.clone(), cipher).await?;
        progress.was_decrypted = true;
        load_fields(plain_text, true).await?
    };

    let (command, minion) = (text(command.as_ref()), claimed.or(minion_id(id.as_ref())));
    let kind = Kind::of_encrypted(command.unwrap_or_default(), path.as_ref());
    let mut label = routes.label(kind, client, command);
    label.command = Command::of_encrypted(command);
    label.is_signed_in = true;
    if let Some(minion) = minion {
        label.sender = Sender::Minion(minion.into());
        if kind == Kind::Pillar
            && request.len() - ciphertext.len() <= MAX_AROUND_LOAD
            && let Some(epoch) = keys.epoch(minion, sent_at.and_then(|field| field.number()))
        {
            let signature = ciphertext.end.saturating_sub(MAX_SIGNATURE);
            let before = request.read(0..ciphertext.start).await?;
            let after = request.read(signature..request.len()).await?;
            let request = [before, after].concat().into();
            label.pillar_key = Some(PillarKey { epoch, request });
        }
    }
    Ok(label)
}

/// Finds `cmd`, `id`, `ts` and `path` in a decrypted load. In a large load, the scan stops as soon
/// as it has the fields that the command needs.
async fn load_fields(plain_text: impl Source, is_large: bool) -> Result<[Option<Field>; 4], Error> {
    let is_enough = |[command, id, _, path]: &[Option<Field>; 4]| {
        let has_details = match text(command.as_ref()) {
            // A pillar request needs `ts`, which Salt adds last.
            None | Some("_pillar") => false,
            Some("_file_recv") => path.is_some(),
            Some(_) => true,
        };
        is_large && id.is_some() && has_details
    };
    let mut scanner = Scanner::new(plain_text);
    let scan = async {
        scanner.expect(PLAIN_TEXT_PREFIX).await?;
        scanner.fields(["cmd", "id", "ts", "path"], is_enough).await
    };
    match scan.await {
        Err(Error::NotMsgpack) => Err(Error::Unreadable),
        // The command lies beyond the scan limit. The signature was valid, so the request still
        // counts as signed in.
        Err(Error::Unreadable) => Ok([const { None }; 4]),
        result => result,
    }
}

fn minion_id(field: Option<&Field>) -> Option<&str> {
    text(field).filter(|id| id.len() <= MAX_ID)
}
