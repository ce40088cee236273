//! Bursts of events, overflows of the kernel's queue and of the backlog, and the repair that
//! follows.

use std::collections::BTreeSet;
use std::fs;

use super::{Fixture, NOTHING};
use crate::sys::fork::lock;
use crate::watch::ByteBudget;

const RULE: &str = "w recurse auto_add";
const TREE: &str = "w/quiet w/written w/deleted w/gone/f w/renamed/f w/flood/";

/// Changes everything except `w/quiet`. It is called after an overflow, when the events are lost.
fn change_the_tree(fixture: &Fixture) {
    fixture.write("w/written");
    fixture.remove("w/deleted");
    fixture.remove("w/gone");
    fixture.rename("w/renamed", "w/other");
    fixture.mkdir("w/new");
    fixture.write("w/new/f");
}

fn assert_repaired(fixture: &mut Fixture) {
    let mut events = fixture.events();
    events.retain(|event| !event.contains("flood"));
    assert_eq!(events.remove(0), "q_overflow w");
    events.sort();
    let found = [
        "create w/new/",
        "create w/new/f",
        "create w/other/",
        "create w/other/f",
        "delete w/deleted",
        "delete w/gone/",
        "delete w/gone/f",
        "delete w/renamed/",
        "delete w/renamed/f",
        "modify w/new/f",
        "modify w/other/f",
        "modify w/written",
    ];
    assert_eq!(events, found);
    fixture.write("w/other/f");
    fixture.write("w/new/f");
    assert_eq!(fixture.events(), ["modify w/other/f", "modify w/new/f"]);
    assert_eq!(fixture.watches(), 4);
}

#[test]
fn an_overflow_in_the_kernel_is_reported_and_repaired() {
    let mut fixture = Fixture::with(TREE).watching(&[RULE]);
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    for index in 0..=limit.trim().parse::<usize>().unwrap() {
        fixture.write(["w/flood/a", "w/flood/b"][index % 2]);
    }
    change_the_tree(&fixture);
    assert_repaired(&mut fixture);
    assert!(lock(&fixture.outbox).warnings[0].contains("max_queued_events"));
}

#[test]
fn a_full_backlog_is_reported_and_repaired() {
    let mut fixture = Fixture::with(TREE).watching(&[RULE]);
    lock(&fixture.outbox).backlog.set_bound(10);
    for number in 0..20 {
        fixture.write(&format!("w/flood/{number}"));
    }
    fixture.engine.advance(usize::MAX);
    change_the_tree(&fixture);
    assert_repaired(&mut fixture);
    assert!(lock(&fixture.outbox).warnings[0].contains("hotpath_inotify_backlog"));
}

#[test]
fn a_repair_finds_more_than_the_backlog_holds() {
    let mut fixture = Fixture::with("w/0/ w/1/ w/2/").watching(&["w create recurse"]);
    lock(&fixture.outbox).backlog.set_bound(10);
    let mut expected = vec!["q_overflow w".to_owned()];
    for number in 0..90 {
        let path = format!("w/{}/{number}", number % 3);
        fixture.write(&path);
        expected.push(format!("create {path}"));
    }
    let mut events = fixture.events();
    events.sort();
    expected.sort();
    assert_eq!(events, expected);
}

#[test]
fn the_bound_holds_while_a_flat_directory_is_reported_from_one_listing() {
    for (dir, overflows) in [("w", 1), ("w/new", 0)] {
        let mut fixture = Fixture::with("w/").watching(&["w create auto_add"]);
        lock(&fixture.outbox).backlog.set_bound(20);
        fixture.mkdir(dir);
        for number in 0..2000 {
            fixture.write(&format!("{dir}/{number}"));
        }
        let (mut paths, mut batches) = (Vec::new(), 0);
        fixture.engine.advance(0);
        for _ in 0..1000 {
            while fixture.engine.has_scans_to_run() {
                fixture.engine.advance(1);
                batches += 1;
            }
            let mut outbox = lock(&fixture.outbox);
            assert!(outbox.backlog.waiting() <= 20);
            outbox.backlog.mark_due();
            let small_budget = ByteBudget {
                share: 500,
                ..ByteBudget::ALL
            };
            paths.extend(
                outbox
                    .take(small_budget)
                    .0
                    .into_iter()
                    .map(|report| report.path),
            );
        }
        // The extra event is for the overflow, or for the new directory.
        assert_eq!(paths.iter().collect::<BTreeSet<_>>().len(), 2001);
        assert_eq!(
            (paths.len(), lock(&fixture.outbox).overflows),
            (2001, overflows)
        );
        assert!(batches < 10, "{batches}");
    }
}

#[test]
fn the_results_of_scans_do_not_pile_up_while_nothing_is_taken() {
    let mut fixture = Fixture::with("w/").watching(&["w modify auto_add"]);
    lock(&fixture.outbox).backlog.set_bound(10);
    for dir in 0..10 {
        fixture.mkdir(&format!("w/{dir}"));
        for number in 0..50 {
            fixture.write(&format!("w/{dir}/{number}"));
        }
        fixture.engine.advance(usize::MAX);
    }
    assert!(lock(&fixture.outbox).backlog.deferred() <= 100);
    let events: BTreeSet<_> = fixture.events().into_iter().collect();
    assert!(events.contains("q_overflow w"));
    assert_eq!(events.len(), 501);
}

#[test]
fn a_directory_deleted_before_its_repair_reports_its_files_as_deleted() {
    let mut fixture = Fixture::with("w/gone/below/f").watching(&[RULE]);
    let is_stale = |fixture: &Fixture, path| {
        let tree = &fixture.engine.tree;
        let mut nodes = tree.subtree(fixture.engine.tops[0]).into_iter();
        nodes.any(|id| *tree[id].path == fixture.path(path) && tree[id].is_stale)
    };
    fixture.engine.overflow("a test");
    while is_stale(&fixture, "w") {
        fixture.engine.run_scan_batch();
    }
    assert!(is_stale(&fixture, "w/gone"));
    fixture.remove("w/gone");
    let mut events = fixture.events();
    events.retain(|event| event.starts_with("delete "));
    let expected = ["w/gone/below/f", "w/gone/below/", "w/gone/"];
    assert_eq!(events, expected.map(|path| format!("delete {path}")));
}

#[test]
fn each_create_comes_once_while_a_writer_races_the_watches() {
    let mut fixture =
        Fixture::with("w/").watching(&["w create auto_add", "w create recurse auto_add"]);
    let top = fixture.path("w");
    let writer = std::thread::spawn(move || {
        for number in 0..3000 {
            let dir = top.join(format!("{}/{}", number / 100, number / 20));
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join(number.to_string()), "x").unwrap();
        }
    });
    let mut events = Vec::new();
    while !writer.is_finished() {
        events.extend(fixture.events());
    }
    events.extend(fixture.events());
    assert_eq!(events.len(), 30 + 150 + 3000);
    assert_eq!(events.iter().collect::<BTreeSet<_>>().len(), events.len());
    assert_eq!(fixture.events(), NOTHING);
}

#[test]
fn a_repair_reports_renames_if_the_mask_has_only_renames() {
    let mut fixture = Fixture::with("w/a w/b w/c out/d").watching(&["w move"]);
    lock(&fixture.outbox).backlog.set_bound(1);
    for (from, to) in [
        ("w/a", "out/a"),
        ("w/b", "out/b"),
        ("w/c", "out/c"),
        ("out/d", "w/d"),
    ] {
        fixture.rename(from, to);
    }
    assert_eq!(
        fixture.events()[2..],
        ["q_overflow w", "moved_from w/c", "moved_to w/d"]
    );
}

#[test]
fn a_path_that_is_added_while_the_backlog_is_full_is_watched() {
    let mut fixture = Fixture::with("w/ new/").watching(&["w create"]);
    lock(&fixture.outbox).backlog.set_bound(1);
    fixture.write("w/a");
    fixture.write("w/b");
    fixture.configure(&["w create", "new create"]);
    for name in ["new/a", "new/b", "new/c"] {
        fixture.write(name);
    }
    let events = fixture.events();
    let new = events
        .iter()
        .filter(|event| event.starts_with("create new/"));
    assert_eq!((new.count(), events.len()), (3, 6));
}
