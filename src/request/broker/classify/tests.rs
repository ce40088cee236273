//! Tests of classification, with a fake cipher in place of Salt's.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use rmp::encode;

use super::keys::{Cipher, Framing, KeyEpoch, Keys, ReadFailure};
use super::label::{Kind, Label, Routes, Sender, WriteStream};
use super::plain_text::{BLOCK, VERIFY_STEP};
use super::reply::{is_encrypted, is_error, is_refusal};
use super::request::{DECRYPT_STEP, MAX_SIGNATURE, PLAIN_TEXT_PREFIX, classify};
use super::scan::block_on;
use crate::msgpack::Reader;
use crate::request::broker::storage::Body;

/// A cipher whose blocks are the plain text, and whose signature is the sum of their bytes. It
/// has a key for every minion except `stranger`.
#[derive(Debug, Default)]
struct NullCipher(u8);

impl NullCipher {
    fn encrypt(plain_text: &[u8]) -> Vec<u8> {
        let (mut cipher, mut out) = (Self::default(), [&[0; BLOCK], plain_text].concat());
        out.resize(out.len().next_multiple_of(BLOCK), 0);
        out.chunks(DECRYPT_STEP)
            .for_each(|piece| cipher.update(piece));
        [out, vec![cipher.0; MAX_SIGNATURE]].concat()
    }
}

impl Cipher for NullCipher {
    fn has_session_key(&self) -> bool {
        true
    }

    fn framing(&self) -> Option<Framing> {
        Some(Framing {
            iv_len: BLOCK,
            signature_len: MAX_SIGNATURE,
        })
    }

    fn update(&mut self, piece: &[u8]) {
        assert!(piece.len() <= VERIFY_STEP);
        self.0 = piece
            .iter()
            .fold(self.0, |sum, &byte| sum.wrapping_add(byte));
    }

    fn verify(&mut self, signature: &[u8]) -> bool {
        signature == [self.0; MAX_SIGNATURE]
    }

    fn decrypt_blocks(&mut self, _: usize, blocks: &[u8]) -> Option<Vec<u8>> {
        assert!(blocks.len() <= DECRYPT_STEP && blocks.len().is_multiple_of(BLOCK));
        Some(blocks[BLOCK..].to_vec())
    }
}

impl Keys for NullCipher {
    fn decrypt(&self, minion: Option<&str>, ciphertext: &[u8]) -> Option<Vec<u8>> {
        assert!(ciphertext.len() <= DECRYPT_STEP);
        self.cipher(minion)?;
        ciphertext
            .get(BLOCK..ciphertext.len().checked_sub(MAX_SIGNATURE)?)
            .map(<[u8]>::to_vec)
    }

    fn cipher(&self, minion: Option<&str>) -> Option<Box<dyn Cipher>> {
        (minion != Some("stranger")).then(|| Box::new(Self::default()) as _)
    }

    fn epoch(&self, _: &str, _: Option<u64>) -> Option<KeyEpoch> {
        Some(7)
    }

    fn note_read_failure(&self, _: &ReadFailure) -> Option<String> {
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
    let load = bin(NullCipher::encrypt(
        &[PLAIN_TEXT_PREFIX, &map(load)].concat(),
    ));
    map(&[
        ("enc", bin("aes")),
        ("load", load),
        ("version", vec![version]),
        ("id", bin(id)),
    ])
}

/// `None` means that `body` is not msgpack.
fn label_of(body: &[u8]) -> Option<Label> {
    let routes = Routes {
        by_command: [("_auth".into(), 1), ("_pillar".into(), 2)].into(),
        default: 0,
    };
    block_on(classify(body, 9, &routes, &NullCipher::default(), |_| {})).ok()
}

fn read(body: &[u8]) -> Option<(Kind, Sender, usize)> {
    label_of(body).map(|label| (label.kind, label.sender, label.pool))
}

fn minion(id: &str) -> Sender {
    Sender::Minion(id.into())
}

#[test]
fn only_exact_command_names_are_read_only() {
    for (command, kind, pool) in [
        ("_pillar", Kind::Pillar, 2),
        ("_file_hash", Kind::Read, 0),
        ("_file_list", Kind::Download, 0),
        ("_minion_event", Kind::Write(Some(WriteStream::Events)), 0),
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
fn a_clear_request_is_never_read_only() {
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
        for size in [1, DECRYPT_STEP - 100, DECRYPT_STEP, 5 << 20] {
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
            if size >= DECRYPT_STEP {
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
fn a_reply_in_the_clear_to_a_request_in_the_clear_need_not_be_an_error() {
    let is_error = |reply: &[u8]| is_error(&Body::of(reply));
    assert!(is_error(&bin("bad load")));
    assert!(is_error(&map(&[("error", map(&[]))])));
    assert!(!is_error(&map(&[("enc", bin("clear"))])));
    assert!(!is_error(&bin([0xff; 37])));
}

#[test]
fn only_a_command_that_salt_serves_in_that_form_is_named() {
    let name = |request: Vec<u8>| label_of(&request).unwrap().command.name();
    let signed_in = |id, command| encrypted(3, id, &[("cmd", bin(command))]);
    let clear = |command| {
        map(&[
            ("enc", bin("clear")),
            ("load", map(&[("cmd", bin(command))])),
        ])
    };
    assert_eq!(name(signed_in("web", "_pillar")), "_pillar");
    assert_eq!(name(signed_in("web", "publish")), "other");
    assert_eq!(name(signed_in("stranger", "_pillar")), "unreadable");
    assert_eq!(name(clear("publish")), "publish");
    assert_eq!(name(clear("_pillar")), "other");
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
    fn only_invalid_msgpack_is_reported_as_not_msgpack(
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
