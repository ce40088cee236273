//! Finds out what a request is and whose, as far as scheduling needs to know.
//!
//! A label decides when a request runs, and never whether it is allowed: the worker gets the
//! original bytes and makes all of Salt's checks.
//!
//! Labelling takes small steps, so that no request makes the others wait. A large one is never held
//! whole: its signature is checked piece by piece, and then it is decrypted as far as its command.

use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use super::PeerId;
use super::body::{Body, MIN_SPOOLED};
use super::scan::{self, Error, Field, Scanner, Source};
use crate::msgpack::{Reader, Token};

/// The most ciphertext that is decrypted in one step, and the most whose signature is checked.
const STEP: usize = 64 << 10;
const CHECK_STEP: usize = 256 << 10;
/// Salt's ciphertext is an initial vector, blocks of AES, and a signature of both.
const BLOCK: usize = 16;
/// The longest signature, which is the HMAC that goes with CBC.
const SIGNATURE: usize = 32;
/// A minion's id is a file name.
const MAX_ID: usize = 255;
/// Salt's error replies are shorter than this.
const ERROR_LIMIT: usize = 64;
/// A pillar request with more than this outside its load shares no reply.
const MAX_AROUND_LOAD: usize = 400;
/// What Salt puts before the msgpack in a plain text.
const PLAIN_TEXT_MARK: &[u8] = b"pickle::";

/// Changes whenever one of the keys behind a minion's request does.
pub type Stamp = i64;

/// The master's keys, and Salt's own decryption.
pub trait Keys: fmt::Debug + Send + Sync {
    /// Decrypts with the session key of `minion`, or else the shared key.
    fn decrypt(&self, minion: Option<&str>, ciphertext: &[u8]) -> Option<Vec<u8>>;

    /// The same key, for a ciphertext that comes in pieces.
    fn cipher(&self, minion: Option<&str>) -> Option<Box<dyn Cipher>>;

    /// `None` if the minion's key is gone, or a request made at `sent_at` has expired.
    fn stamp(&self, minion: &str, sent_at: Option<u64>) -> Option<Stamp>;

    /// A worker has accepted a request that the broker could not read. Returns why it could not,
    /// unless a key's rotation explains it.
    fn note_unread(&self, unread: &Unread) -> Option<String>;
}

/// The lengths of what stands before and after the blocks of a ciphertext.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    pub vector: usize,
    pub signature: usize,
}

/// Checks and decrypts one ciphertext in pieces.
pub trait Cipher: Send {
    /// Whether the key is one minion's own, and not the shared one.
    fn has_session_key(&self) -> bool;

    fn framing(&self) -> Option<Framing>;

    /// Takes the next piece of what was signed.
    fn update(&mut self, piece: &[u8]);

    fn verify(&mut self, signature: &[u8]) -> bool;

    /// Decrypts from the block of that `number` on. `blocks` starts a vector's length before it.
    fn decrypt_blocks(&mut self, number: usize, blocks: &[u8]) -> Option<Vec<u8>>;
}

/// Whose turn a request uses.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sender {
    Minion(Arc<str>),
    Connection(PeerId),
}

impl fmt::Display for Sender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Minion(id) => write!(formatter, "the minion '{}'", id.escape_debug()),
            Self::Connection(_) => formatter.write_str("a client"),
        }
    }
}

/// What makes two pillar requests one: the same bytes, under the same keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PillarKey {
    pub stamp: Stamp,
    /// The request, with its ciphertext cut down to the signature, which has been checked.
    pub request: Arc<[u8]>,
}

/// Writes of one minion whose order matters, whichever connections they come on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Events,
    /// With a hash of the file's path.
    Upload(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    SignIn,
    Pillar,
    /// Asks the file server for something small, and changes nothing.
    Read,
    /// The same, for a file's content or a listing.
    Download,
    /// Changes something, so it always runs, after the writes before it on its connection.
    Write(Option<Stream>),
    /// Always runs, and waits for nothing.
    Other,
    /// Like `Other`, but most likely a worker will refuse it.
    Unreadable,
}

impl Kind {
    fn of_clear(command: &str) -> Self {
        match command {
            "_auth" => Self::SignIn,
            "ping" | "publish" | "runner" | "wheel" | "mk_token" | "get_token" => Self::Other,
            _ => Self::Unreadable,
        }
    }

    fn of_encrypted(command: &str, path: Option<&Field>) -> Self {
        match command {
            "_pillar" => Self::Pillar,
            "_file_find" | "_file_hash" | "_file_hash_and_stat" | "_file_envs" => Self::Read,
            "_serve_file"
            | "_file_list"
            | "_file_list_emptydirs"
            | "_dir_list"
            | "_symlink_list" => Self::Download,
            "_minion_event" => Self::Write(Some(Stream::Events)),
            "_file_recv" => {
                let mut hasher = DefaultHasher::new();
                hasher.write(path.map_or(&[], |path| &path.head));
                Self::Write(Some(Stream::Upload(hasher.finish())))
            }
            "minion_runner" | "minion_pub" | "minion_publish" | "pub_ret" | "_mine_get"
            | "_master_tops" | "_master_opts" | "verify_minion" => Self::Other,
            _ => Self::Write(None),
        }
    }

    /// Whether running it is pointless once nobody waits for the answer.
    pub fn is_only_a_question(self) -> bool {
        matches!(self, Self::Pillar | Self::Read | Self::Download)
    }
}

/// What is known of an encrypted request that could not be read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unread {
    /// The minion whose session key it claims to be under.
    pub minion: Option<Arc<str>>,
    pub was_decrypted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub kind: Kind,
    pub sender: Sender,
    pub pool: usize,
    /// It was decrypted, so its sender has a key.
    pub is_signed_in: bool,
    /// Without one, it shares no other request's reply.
    pub pillar_key: Option<PillarKey>,
    pub unread: Option<Unread>,
}

/// Which pool of workers runs each command.
#[derive(Clone, Debug, Default)]
pub struct Routes {
    pub by_command: HashMap<String, usize>,
    pub default: usize,
}

impl Routes {
    fn label(&self, kind: Kind, client: PeerId, command: Option<&str>) -> Label {
        let pool = command.and_then(|command| self.by_command.get(command));
        Label {
            kind,
            sender: Sender::Connection(client),
            pool: pool.copied().unwrap_or(self.default),
            is_signed_in: false,
            pillar_key: None,
            unread: None,
        }
    }
}

/// Labels `request`, which came from `client`. The error is never `Unreadable`: that is a label.
///
/// Before a long check under one minion's key begins, `on_session_key` is told that minion.
pub async fn label(
    request: impl Source,
    client: PeerId,
    routes: &Routes,
    keys: &dyn Keys,
    on_session_key: impl FnOnce(&str),
) -> Result<Label, Error> {
    let mut unread = None;
    match read_label(request, client, routes, keys, on_session_key, &mut unread).await {
        Err(Error::Unreadable) => Ok(Label {
            unread,
            ..routes.label(Kind::Unreadable, client, None)
        }),
        result => result,
    }
}

/// `progress` says how far it came with an encrypted request.
async fn read_label(
    request: impl Source,
    client: PeerId,
    routes: &Routes,
    keys: &dyn Keys,
    on_session_key: impl FnOnce(&str),
    progress: &mut Option<Unread>,
) -> Result<Label, Error> {
    let mut outer = Scanner::new(request);
    let [enc, load, version, id] =
        (outer.fields(["enc", "load", "version", "id"], |_| false)).await?;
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

    let claimed = minion_id(id.as_ref()).filter(|_| version.and_then(|it| it.number()) > Some(2));
    let progress = progress.insert(Unread::default());
    progress.minion = claimed.map(Arc::from);
    let ciphertext = load.string().ok_or(Error::Unreadable)?;
    let mut request = outer.into_source();
    let [command, id, sent_at, path] = if ciphertext.len() <= STEP {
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
    label.is_signed_in = true;
    if let Some(minion) = minion {
        label.sender = Sender::Minion(minion.into());
        if kind == Kind::Pillar
            && request.len() - ciphertext.len() <= MAX_AROUND_LOAD
            && let Some(stamp) = keys.stamp(minion, sent_at.and_then(|it| it.number()))
        {
            let signature = ciphertext.end.saturating_sub(SIGNATURE);
            let before = request.read(0..ciphertext.start).await?;
            let after = request.read(signature..request.len()).await?;
            let request = [before, after].concat().into();
            label.pillar_key = Some(PillarKey { stamp, request });
        }
    }
    Ok(label)
}

/// Finds the command, the minion, the time and the path in a decrypted load.
async fn load_fields(plain_text: impl Source, is_large: bool) -> Result<[Option<Field>; 4], Error> {
    let is_enough = |[command, id, _, path]: &[Option<Field>; 4]| {
        let has_details = match text(command.as_ref()) {
            // Salt adds the time last.
            None | Some("_pillar") => false,
            Some("_file_recv") => path.is_some(),
            Some(_) => true,
        };
        is_large && id.is_some() && has_details
    };
    let mut scanner = Scanner::new(plain_text);
    let scan = async {
        scanner.expect(PLAIN_TEXT_MARK).await?;
        scanner.fields(["cmd", "id", "ts", "path"], is_enough).await
    };
    match scan.await {
        Err(Error::NotMsgpack) => Err(Error::Unreadable),
        // Its command lies too far in. Its signature was good all the same.
        Err(Error::Unreadable) => Ok([const { None }; 4]),
        result => result,
    }
}

/// Decrypts any part of a ciphertext on demand. Its padding is left on.
struct PlainText<'a, S> {
    request: &'a mut S,
    /// The initial vector and the blocks.
    signed: Range<usize>,
    vector: usize,
    cipher: Box<dyn Cipher>,
}

impl<'a, S: Source> PlainText<'a, S> {
    /// Nothing is decrypted before the signature has been checked, so a forger learns nothing.
    async fn verify(
        request: &'a mut S,
        ciphertext: Range<usize>,
        mut cipher: Box<dyn Cipher>,
    ) -> Result<Self, Error> {
        let Framing { vector, signature } = cipher.framing().ok_or(Error::Unreadable)?;
        let signed = ciphertext.start..ciphertext.end - signature;
        for start in signed.clone().step_by(CHECK_STEP) {
            if start > signed.start {
                scan::yield_now().await;
            }
            let piece = request
                .read(start..signed.end.min(start + CHECK_STEP))
                .await?;
            cipher.update(&piece);
        }
        let signature = request.read(signed.end..ciphertext.end).await?;
        if !cipher.verify(&signature) {
            return Err(Error::Unreadable);
        }
        Ok(Self {
            request,
            signed,
            vector,
            cipher,
        })
    }
}

impl<S: Source> Source for PlainText<'_, S> {
    fn len(&self) -> usize {
        self.signed.len() - self.vector
    }

    async fn read(&mut self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let skipped = range.start % BLOCK;
        let first = self.signed.start + range.start - skipped;
        let end = self.signed.start + self.vector + range.end.next_multiple_of(BLOCK);
        let blocks = self.request.read(first..end.min(self.signed.end)).await?;
        let plain_text = self.cipher.decrypt_blocks(range.start / BLOCK, &blocks);
        let plain_text = plain_text.unwrap_or_default();
        let wanted = plain_text.get(skipped..skipped + range.len());
        wanted.map(<[u8]>::to_vec).ok_or(Error::Unreadable)
    }
}

/// Whether a worker's reply to an encrypted request is in the clear, as only an error is.
pub fn is_refusal(reply: &Body) -> bool {
    let Some(whole) = reply.chunk_at(0).filter(|_| reply.len() < MIN_SPOOLED) else {
        return false;
    };
    match Reader::new(whole.from(0)).token() {
        Ok(Token::Str(bytes) | Token::Bin(bytes)) => is_error_text(bytes),
        // A cluster that is not ready says so in a clear load.
        _ => scan::finish(Scanner::new(whole.from(0)).fields(["enc"], |_| false))
            .is_ok_and(|[enc]| text(enc.as_ref()) == Some("clear")),
    }
}

/// Whether a worker's reply is encrypted, as it is only for a request that the worker accepted.
pub fn is_encrypted(reply: &Body) -> bool {
    let Some(whole) = reply.chunk_at(0).filter(|_| reply.len() < MIN_SPOOLED) else {
        return reply.len() >= MIN_SPOOLED;
    };
    match Reader::new(whole.from(0)).token() {
        Ok(Token::Str(bytes) | Token::Bin(bytes)) => !is_error_text(bytes),
        // A pillar comes with a key of its own.
        _ => scan::finish(Scanner::new(whole.from(0)).fields(["key"], |_| false))
            .is_ok_and(|[key]| key.is_some()),
    }
}

/// A ciphertext of AES-GCM can be as short, but its 37 or more random bytes are not ASCII.
fn is_error_text(bytes: &[u8]) -> bool {
    bytes.len() < ERROR_LIMIT && bytes.is_ascii()
}

fn text(field: Option<&Field>) -> Option<&str> {
    field?.text()
}

fn minion_id(field: Option<&Field>) -> Option<&str> {
    text(field).filter(|id| id.len() <= MAX_ID)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use rmp::encode;

    use super::*;

    /// Its blocks are the plain text, its signature is their sum, and it has no key for `stranger`.
    #[derive(Debug, Default)]
    struct NullCipher(u8);

    impl NullCipher {
        fn encrypt(plain_text: &[u8]) -> Vec<u8> {
            let (mut cipher, mut out) = (Self::default(), [&[0; BLOCK], plain_text].concat());
            out.resize(out.len().next_multiple_of(BLOCK), 0);
            out.chunks(STEP).for_each(|piece| cipher.update(piece));
            [out, vec![cipher.0; SIGNATURE]].concat()
        }
    }

    impl Cipher for NullCipher {
        fn has_session_key(&self) -> bool {
            true
        }

        fn framing(&self) -> Option<Framing> {
            let (vector, signature) = (BLOCK, SIGNATURE);
            Some(Framing { vector, signature })
        }

        fn update(&mut self, piece: &[u8]) {
            assert!(piece.len() <= CHECK_STEP);
            self.0 = (piece.iter()).fold(self.0, |sum, &byte| sum.wrapping_add(byte));
        }

        fn verify(&mut self, signature: &[u8]) -> bool {
            signature == [self.0; SIGNATURE]
        }

        fn decrypt_blocks(&mut self, _: usize, blocks: &[u8]) -> Option<Vec<u8>> {
            assert!(blocks.len() <= STEP && blocks.len().is_multiple_of(BLOCK));
            Some(blocks[BLOCK..].to_vec())
        }
    }

    impl Keys for NullCipher {
        fn decrypt(&self, minion: Option<&str>, ciphertext: &[u8]) -> Option<Vec<u8>> {
            assert!(ciphertext.len() <= STEP);
            self.cipher(minion)?;
            (ciphertext.get(BLOCK..ciphertext.len().checked_sub(SIGNATURE)?)).map(<[u8]>::to_vec)
        }

        fn cipher(&self, minion: Option<&str>) -> Option<Box<dyn Cipher>> {
            (minion != Some("stranger")).then(|| Box::new(Self::default()) as _)
        }

        fn stamp(&self, _: &str, _: Option<u64>) -> Option<Stamp> {
            Some(7)
        }

        fn note_unread(&self, _: &Unread) -> Option<String> {
            None
        }
    }

    fn bin(bytes: impl AsRef<[u8]>) -> Vec<u8> {
        let mut out = Vec::new();
        encode::write_bin(&mut out, bytes.as_ref()).unwrap();
        out
    }

    fn map(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
        let mut out = Vec::new();
        encode::write_map_len(&mut out, entries.len().try_into().unwrap()).unwrap();
        for (key, value) in entries {
            encode::write_str(&mut out, key).unwrap();
            out.extend(value);
        }
        out
    }

    fn encrypted(version: u8, id: &str, load: &[(&str, Vec<u8>)]) -> Vec<u8> {
        let load = bin(NullCipher::encrypt(&[PLAIN_TEXT_MARK, &map(load)].concat()));
        map(&[
            ("enc", bin("aes")),
            ("load", load),
            ("version", vec![version]),
            ("id", bin(id)),
        ])
    }

    /// `None` means that it is not msgpack.
    fn label_of(body: &[u8]) -> Option<Label> {
        let routes = Routes {
            by_command: [("_auth".into(), 1), ("_pillar".into(), 2)].into(),
            default: 0,
        };
        scan::finish(label(body, 9, &routes, &NullCipher::default(), |_| {})).ok()
    }

    fn read(body: &[u8]) -> Option<(Kind, Sender, usize)> {
        label_of(body).map(|label| (label.kind, label.sender, label.pool))
    }

    fn minion(id: &str) -> Sender {
        Sender::Minion(id.into())
    }

    #[test]
    fn only_exact_names_are_questions() {
        for (command, kind, pool) in [
            ("_pillar", Kind::Pillar, 2),
            ("_file_hash", Kind::Read, 0),
            ("_file_list", Kind::Download, 0),
            ("_minion_event", Kind::Write(Some(Stream::Events)), 0),
            ("_syndic_return", Kind::Write(None), 0),
            ("_pillar_2", Kind::Write(None), 0),
            ("minion_runner", Kind::Other, 0),
        ] {
            let request = encrypted(3, "web", &[("cmd", bin(command))]);
            assert_eq!(read(&request), Some((kind, minion("web"), pool)));
        }
    }

    #[test]
    fn the_command_is_the_one_that_python_would_see() {
        let nested = map(&[("cmd", bin("_pillar"))]);
        let load = [
            ("cmd", bin("_pillar")),
            ("cmd", bin("_return")),
            ("data", nested),
        ];
        assert_eq!(
            read(&encrypted(3, "web", &load)).unwrap().0,
            Kind::Write(None)
        );
    }

    #[test]
    fn a_sender_is_named_by_what_was_decrypted() {
        let load = [("cmd", bin("_return")), ("id", bin("inner"))];
        assert_eq!(
            read(&encrypted(2, "outer", &load)).unwrap().1,
            minion("inner")
        );
        let unverified = (Kind::Unreadable, Sender::Connection(9), 0);
        assert_eq!(read(&encrypted(3, "stranger", &load)), Some(unverified));
    }

    #[test]
    fn a_clear_request_is_never_a_question() {
        let clear = |command| {
            let load = [("cmd", bin(command)), ("id", bin("a")), ("pub", bin("k"))];
            map(&[("enc", bin("clear")), ("load", map(&load))])
        };
        assert_eq!(
            read(&clear("_auth")),
            Some((Kind::SignIn, Sender::Connection(9), 1))
        );
        assert_eq!(read(&clear("_pillar")).unwrap().0, Kind::Unreadable);
    }

    #[test]
    fn a_large_request_gets_the_label_of_a_small_one_unless_it_is_forged() {
        for version in [2, 3] {
            for size in [1, STEP - 100, STEP, 5 << 20] {
                let load = [
                    ("grains", bin(vec![1; size])),
                    ("id", bin("web")),
                    ("cmd", bin("_pillar")),
                ];
                let mut request = encrypted(version, "web", &load);
                assert_eq!(read(&request), Some((Kind::Pillar, minion("web"), 2)));
                assert!(
                    label_of(&request)
                        .unwrap()
                        .pillar_key
                        .unwrap()
                        .request
                        .len()
                        < 100
                );
                if size >= STEP {
                    request[size / 2] += 1;
                    let unverified = (Kind::Unreadable, Sender::Connection(9), 0);
                    assert_eq!(read(&request), Some(unverified));
                }
            }
        }
    }

    #[test]
    fn an_upload_is_known_by_its_path() {
        let kind = |path, size| {
            let load = [
                ("cmd", bin("_file_recv")),
                ("id", bin("web")),
                ("data", bin(vec![0; size])),
                ("path", bin(path)),
            ];
            read(&encrypted(3, "web", &load)).unwrap().0
        };
        assert_eq!(kind("a", 1), kind("a", 1 << 20));
        assert_ne!(kind("a", 1), kind("b", 1));
    }

    #[test]
    fn only_a_reply_in_the_clear_is_a_refusal() {
        let is_refusal = |reply: &[u8]| is_refusal(&Body::of(reply));
        assert!(is_refusal(&bin("bad load")));
        assert!(is_refusal(&map(&[("enc", bin("clear"))])));
        assert!(!is_refusal(&bin([0xff; 37])));
        assert!(!is_refusal(&map(&[
            ("key", bin("k")),
            ("pillar", bin("p"))
        ])));
    }

    #[test]
    fn only_a_ciphertext_or_a_pillar_shows_that_a_request_was_accepted() {
        let is_encrypted = |reply: &[u8]| is_encrypted(&Body::of(reply));
        assert!(is_encrypted(&bin([0xff; 37])));
        assert!(is_encrypted(&map(&[("key", bin("k"))])));
        assert!(!is_encrypted(&bin("bad load")));
        assert!(!is_encrypted(&map(&[("msg", bin("bad load"))])));
        assert!(!is_encrypted(&map(&[])));
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn garbage_is_called_not_msgpack_exactly_when_it_is_not(
            damage in vec((any::<Index>(), any::<u8>()), 1..4),
        ) {
            let mut body = encrypted(3, "web", &[("cmd", bin("_pillar")), ("ts", vec![1])]);
            for (index, byte) in damage {
                *index.get_mut(&mut body) = byte;
            }
            let mut reader = Reader::new(&body);
            let is_msgpack = reader.skip().is_ok() && reader.is_empty();
            prop_assert_eq!(read(&body).is_some(), is_msgpack);
        }
    }
}
