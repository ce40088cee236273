//! The journal on a real disk, and its replay of any bytes.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use proptest::prelude::*;
use tempfile::TempDir;

use super::record::Record;
use super::{Contents, Ending, Journal};

const ANY: usize = usize::MAX / 2;

fn open(top: &TempDir) -> Journal {
    Journal::open(top.path().join("journal")).unwrap()
}

fn file(top: &TempDir) -> PathBuf {
    top.path().join("journal/journal-v1")
}

fn push(journal: &Journal, events: &str) {
    for event in events.bytes() {
        journal.contents().push("queue", &[event], ANY, ANY);
    }
}

fn take(contents: &mut Contents, count: usize) -> String {
    let (events, _) = contents.take("queue", count, ANY, |event| (event.to_vec(), 1));
    String::from_utf8(events.concat()).unwrap()
}

fn flush(journal: &Journal) {
    journal.shared.request_flush();
    journal.shared.wait_for_flush(Duration::from_secs(60));
}

/// Ends the journal as SIGKILL would.
fn kill(journal: &Journal) {
    journal
        .shared
        .stop(Ending::Interrupted, Duration::from_secs(60));
}

fn close(journal: &Journal) {
    journal.shared.stop(Ending::Clean, Duration::from_secs(60));
}

fn encode(records: &[Record]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for record in records {
        record.append_to(&mut bytes);
    }
    bytes
}

#[test]
fn what_is_unconfirmed_outlives_a_stop_and_a_kill() {
    for (end, ending) in [
        (close as fn(&Journal), Ending::Clean),
        (kill, Ending::Interrupted),
    ] {
        let top = tempfile::tempdir().unwrap();
        let journal = open(&top);
        push(&journal, "abcde");
        journal.contents().set_state("position", b"5");
        flush(&journal);
        assert_eq!(take(&mut journal.contents(), 3), "abc");
        journal.confirm("queue", 2);
        flush(&journal);
        end(&journal);

        let journal = open(&top);
        assert_eq!(journal.previous_ending(), ending);
        assert_eq!(take(&mut journal.contents(), ANY), "cde");
        assert!(journal.contents().states().eq([("position", &b"5"[..])]));
        flush(&journal);
        kill(&journal);
        assert_eq!(open(&top).previous_ending(), Ending::Interrupted);
    }
}

#[test]
fn the_file_is_private_absent_until_needed_and_untouched_while_idle() {
    let top = tempfile::tempdir().unwrap();
    let journal = open(&top);
    flush(&journal);
    assert_eq!(fs::read_dir(top.path()).unwrap().count(), 0);
    journal.contents().set_state("position", b"5");
    flush(&journal);
    let before = fs::metadata(file(&top)).unwrap();
    let folder = fs::metadata(top.path().join("journal")).unwrap();
    assert_eq!(
        (before.permissions().mode() | folder.permissions().mode()) & 0o77,
        0
    );
    journal.contents().set_state("position", b"5");
    flush(&journal);
    let after = fs::metadata(file(&top)).unwrap();
    assert_eq!((before.ino(), before.len()), (after.ino(), after.len()));
}

#[test]
fn the_file_shrinks_once_its_events_are_confirmed() {
    let top = tempfile::tempdir().unwrap();
    let journal = open(&top);
    push(&journal, &"x".repeat(5000));
    flush(&journal);
    assert!(fs::metadata(file(&top)).unwrap().len() > 100_000);
    take(&mut journal.contents(), 4999);
    journal.confirm("queue", 4999);
    flush(&journal);
    assert!(fs::metadata(file(&top)).unwrap().len() < 100);
}

#[test]
fn a_deleted_file_or_folder_is_written_again() {
    let top = tempfile::tempdir().unwrap();
    let journal = open(&top);
    push(&journal, "a");
    flush(&journal);
    fs::remove_file(file(&top)).unwrap();
    push(&journal, "b");
    flush(&journal);
    fs::remove_dir_all(top.path().join("journal")).unwrap();
    close(&journal);
    assert_eq!(take(&mut open(&top).contents(), ANY), "ab");
}

#[test]
fn a_second_user_warns_and_leaves_the_file_alone() {
    let top = tempfile::tempdir().unwrap();
    let (first, early) = (open(&top), open(&top));
    push(&first, "a");
    flush(&first);
    for second in [early, open(&top)] {
        push(&second, "b");
        close(&second);
        assert_eq!(take(&mut second.contents(), ANY), "b");
        assert!(
            second
                .contents()
                .take_warnings()
                .first()
                .unwrap()
                .contains("in use")
        );
    }
    close(&first);
    assert_eq!(take(&mut open(&top).contents(), ANY), "a");
}

#[test]
fn a_full_queue_drops_its_oldest_waiting_events() {
    let mut contents = Contents::default();
    contents.push("queue", b"a", 2, ANY);
    assert_eq!(take(&mut contents, 1), "a");
    let dropped = [b"b", b"c", b"d"].map(|event| contents.push("queue", event, 2, ANY));
    assert_eq!(dropped, [0, 0, 1]);
    assert_eq!(contents.push("queue", b"ee", ANY, 4), 1);
    assert_eq!(take(&mut contents, ANY), "dee");
}

#[test]
fn a_copy_without_room_makes_the_ending_unclean_until_it_is_confirmed() {
    for (confirmed, ending, left) in [(1, Ending::Interrupted, "b"), (3, Ending::Clean, "")] {
        let top = tempfile::tempdir().unwrap();
        let journal = open(&top);
        let mirror = journal.mirror("queue", 2);
        for event in [b"a", b"b", b"c"] {
            mirror.push(event);
        }
        assert_eq!(take(&mut journal.contents(), ANY), "");
        assert_eq!(journal.contents().take_warnings().len(), 1);
        journal.contents().mark_taken("queue", 3);
        journal.confirm("queue", confirmed);
        close(&journal);
        let journal = open(&top);
        assert_eq!(journal.previous_ending(), ending);
        assert_eq!(take(&mut journal.contents(), ANY), left);
    }
}

#[test]
fn one_bad_byte_costs_at_most_one_event() {
    let mut contents = Contents::default();
    for event in b"abcde" {
        contents.push("queue", &[*event], ANY, ANY);
    }
    let bytes = encode(&[contents.snapshot(), vec![Record::Closed]].concat());
    for index in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[index] ^= 0x10;
        let (mut contents, ending) = Contents::replay(&damaged);
        assert_eq!(ending, Ending::Damaged);
        assert!(take(&mut contents, ANY).len() >= 4);
        assert_ne!(Contents::replay(&bytes[..index]).1, Ending::Clean);
    }
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn noise_between_records_costs_none_of_them(
        noise in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..40), 3),
        cut in 0_usize..20,
    ) {
        let mut bytes = Vec::new();
        for (number, noise) in (0..).zip(noise) {
            let record = encode(&[Record::Event("queue".into(), number, (*b"x").into())]);
            bytes.extend([&record[..cut], &noise, &record].concat());
        }
        prop_assert_eq!(take(&mut Contents::replay(&bytes).0, ANY), "xxx");
    }

    #[test]
    fn the_appended_changes_replay_to_the_unconfirmed_events(
        steps in prop::collection::vec((0..4, 0_usize..4), 0..60),
    ) {
        let (mut contents, mut bytes) = (Contents::default(), Vec::new());
        let (mut unconfirmed, mut taken) = (VecDeque::new(), 0);
        for (event, (step, count)) in (b'0'..).zip(steps) {
            match step {
                0 => {
                    contents.push("queue", &[event], ANY, ANY);
                    unconfirmed.push_back(char::from(event));
                }
                1 => taken += take(&mut contents, count).len(),
                2 => {
                    contents.confirm("queue", count);
                    taken -= unconfirmed.drain(..count.min(taken)).len();
                }
                _ => {
                    bytes.extend(encode(&contents.changes()));
                    let replayed = take(&mut Contents::replay(&bytes).0, ANY);
                    prop_assert_eq!(replayed, String::from_iter(&unconfirmed));
                }
            }
        }
    }
}
