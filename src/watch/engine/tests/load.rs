//! Floods, and what is left when they pass a bound.

use std::collections::BTreeSet;
use std::fs;

use super::{NOTHING, Rig};
use crate::sys::fork::lock;
use crate::watch::Budget;

const RULE: &str = "w recurse auto_add";
const TREE: &str = "w/quiet w/written w/deleted w/gone/f w/renamed/f w/flood/";

/// Changes all but the quiet file, once no event can tell of it.
fn change_the_tree(rig: &Rig) {
    rig.write("w/written");
    rig.remove("w/deleted");
    rig.remove("w/gone");
    rig.rename("w/renamed", "w/other");
    rig.mkdir("w/new");
    rig.write("w/new/f");
}

fn assert_repaired(rig: &mut Rig) {
    let mut events = rig.events();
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
    rig.write("w/other/f");
    rig.write("w/new/f");
    assert_eq!(rig.events(), ["modify w/other/f", "modify w/new/f"]);
    assert_eq!(rig.watches(), 4);
}

#[test]
fn an_overflow_in_the_kernel_is_reported_and_repaired() {
    let mut rig = Rig::with(TREE).watching(&[RULE]);
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    for turn in 0..=limit.trim().parse::<usize>().unwrap() {
        rig.write(["w/flood/a", "w/flood/b"][turn % 2]);
    }
    change_the_tree(&rig);
    assert_repaired(&mut rig);
    assert!(lock(&rig.outbox).warnings[0].contains("max_queued_events"));
}

#[test]
fn a_full_backlog_is_reported_and_repaired() {
    let mut rig = Rig::with(TREE).watching(&[RULE]);
    lock(&rig.outbox).backlog.set_bound(10);
    for number in 0..20 {
        rig.write(&format!("w/flood/{number}"));
    }
    rig.engine.advance(usize::MAX);
    change_the_tree(&rig);
    assert_repaired(&mut rig);
    assert!(lock(&rig.outbox).warnings[0].contains("hotpath_inotify_backlog"));
}

#[test]
fn a_repair_finds_more_than_the_backlog_holds() {
    let mut rig = Rig::with("w/0/ w/1/ w/2/").watching(&["w create recurse"]);
    lock(&rig.outbox).backlog.set_bound(10);
    let mut expected = vec!["q_overflow w".to_owned()];
    for number in 0..90 {
        let path = format!("w/{}/{number}", number % 3);
        rig.write(&path);
        expected.push(format!("create {path}"));
    }
    let mut events = rig.events();
    events.sort();
    expected.sort();
    assert_eq!(events, expected);
}

#[test]
fn the_bound_holds_while_a_flat_directory_is_reported_from_one_listing() {
    for (dir, overflows) in [("w", 1), ("w/new", 0)] {
        let mut rig = Rig::with("w/").watching(&["w create auto_add"]);
        lock(&rig.outbox).backlog.set_bound(20);
        rig.mkdir(dir);
        for number in 0..2000 {
            rig.write(&format!("{dir}/{number}"));
        }
        let (mut paths, mut batches) = (Vec::new(), 0);
        rig.engine.advance(0);
        for _ in 0..1000 {
            while rig.engine.has_visits_to_make() {
                rig.engine.advance(1);
                batches += 1;
            }
            let mut outbox = lock(&rig.outbox);
            assert!(outbox.backlog.waiting() <= 20);
            outbox.backlog.fall_due();
            let few = Budget {
                share: 500,
                ..Budget::ALL
            };
            paths.extend(outbox.take(few).0.into_iter().map(|it| it.path));
        }
        // The one more is that of the overflow, or of the new directory.
        assert_eq!(paths.iter().collect::<BTreeSet<_>>().len(), 2001);
        assert_eq!(
            (paths.len(), lock(&rig.outbox).overflows),
            (2001, overflows)
        );
        assert!(batches < 10, "{batches}");
    }
}

#[test]
fn the_results_of_scans_do_not_pile_up_while_nothing_is_taken() {
    let mut rig = Rig::with("w/").watching(&["w modify auto_add"]);
    lock(&rig.outbox).backlog.set_bound(10);
    for dir in 0..10 {
        rig.mkdir(&format!("w/{dir}"));
        for number in 0..50 {
            rig.write(&format!("w/{dir}/{number}"));
        }
        rig.engine.advance(usize::MAX);
    }
    assert!(lock(&rig.outbox).backlog.deferred() <= 100);
    let events: BTreeSet<_> = rig.events().into_iter().collect();
    assert!(events.contains("q_overflow w"));
    assert_eq!(events.len(), 501);
}

#[test]
fn a_directory_that_goes_before_its_repair_takes_its_files_along() {
    let mut rig = Rig::with("w/gone/below/f").watching(&[RULE]);
    let is_deaf = |rig: &Rig, path| {
        let tree = &rig.engine.tree;
        let mut nodes = tree.subtree(rig.engine.tops[0]).into_iter();
        nodes.any(|id| *tree[id].path == rig.path(path) && tree[id].is_deaf)
    };
    rig.engine.overflow("a test");
    while is_deaf(&rig, "w") {
        rig.engine.make_visits();
    }
    assert!(is_deaf(&rig, "w/gone"));
    rig.remove("w/gone");
    let mut events = rig.events();
    events.retain(|event| event.starts_with("delete "));
    let expected = ["w/gone/below/f", "w/gone/below/", "w/gone/"];
    assert_eq!(events, expected.map(|path| format!("delete {path}")));
}

#[test]
fn each_create_comes_once_while_a_writer_races_the_watches() {
    let mut rig = Rig::with("w/").watching(&["w create auto_add", "w create recurse auto_add"]);
    let top = rig.path("w");
    let writer = std::thread::spawn(move || {
        for number in 0..3000 {
            let dir = top.join(format!("{}/{}", number / 100, number / 20));
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join(number.to_string()), "x").unwrap();
        }
    });
    let mut events = Vec::new();
    while !writer.is_finished() {
        events.extend(rig.events());
    }
    events.extend(rig.events());
    assert_eq!(events.len(), 30 + 150 + 3000);
    assert_eq!(events.iter().collect::<BTreeSet<_>>().len(), events.len());
    assert_eq!(rig.events(), NOTHING);
}

#[test]
fn a_repair_says_rename_to_a_mask_of_renames() {
    let mut rig = Rig::with("w/a w/b w/c out/d").watching(&["w move"]);
    lock(&rig.outbox).backlog.set_bound(1);
    for (from, to) in [
        ("w/a", "out/a"),
        ("w/b", "out/b"),
        ("w/c", "out/c"),
        ("out/d", "w/d"),
    ] {
        rig.rename(from, to);
    }
    assert_eq!(
        rig.events()[2..],
        ["q_overflow w", "moved_from w/c", "moved_to w/d"]
    );
}

#[test]
fn a_path_that_is_added_while_the_backlog_is_full_is_watched() {
    let mut rig = Rig::with("w/ new/").watching(&["w create"]);
    lock(&rig.outbox).backlog.set_bound(1);
    rig.write("w/a");
    rig.write("w/b");
    rig.configure(&["w create", "new create"]);
    for name in ["new/a", "new/b", "new/c"] {
        rig.write(name);
    }
    let events = rig.events();
    let new = events
        .iter()
        .filter(|event| event.starts_with("create new/"));
    assert_eq!((new.count(), events.len()), (3, 6));
}
