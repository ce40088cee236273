//! The option `catch_up`: a second engine starts from the inventory of the first.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use proptest::prelude::*;

use super::model::{INITIAL_TREE, Model, operation, walk};
use super::{Fixture, NOTHING, wait_for_clock_to_advance};
use crate::sys::fork::lock;
use crate::watch::inventory::Inventory;
use crate::watch::os::disk::{self, Stamp};

const RULE: &str = "w recurse auto_add catch_up";

impl Fixture {
    /// Takes the inventory, through its stored form.
    fn inventory(&mut self) -> Inventory {
        wait_for_clock_to_advance();
        let inventory = self.engine.take_inventory().unwrap();
        Inventory::decode(&inventory.encode().unwrap()).unwrap()
    }

    /// A new engine in the same folder, which has not run any scan.
    fn started_from(&self, inventory: Inventory, rules: &[&str]) -> Self {
        let mut next = Self::in_folder(Arc::clone(&self.folder));
        next.set_rules(rules);
        next.engine.catch_up_from(inventory);
        next
    }

    fn restarted(mut self, rules: &[&str], while_down: impl FnOnce(&Self)) -> Self {
        let inventory = self.inventory();
        while_down(&self);
        self.started_from(inventory, rules)
    }

    fn sorted_events(&mut self) -> Vec<String> {
        let mut events = self.events();
        events.sort();
        events
    }
}

#[test]
fn each_kind_of_change_is_reported_once() {
    let fixture =
        Fixture::with("w/same w/edited w/deleted w/gone/below/f w/kind").watching(&[RULE]);
    let mut fixture = fixture.restarted(&[RULE], |down| {
        down.write("w/edited");
        down.remove("w/deleted");
        down.remove("w/gone");
        down.remove("w/kind");
        down.mkdir("w/kind/new");
    });
    let expected = [
        "create w/kind/",
        "create w/kind/new/",
        "delete w/deleted",
        "delete w/gone/",
        "delete w/gone/below/",
        "delete w/gone/below/f",
        "delete w/kind",
        "modify w/edited",
    ];
    assert_eq!(fixture.sorted_events(), expected);
    assert_eq!(fixture.restarted(&[RULE], |_| ()).events(), NOTHING);
}

#[test]
fn a_directory_that_is_swapped_for_an_older_one_reports_its_files() {
    let fixture = Fixture::with("w/conf/f out/conf/f").watching(&[RULE]);
    let mut fixture = fixture.restarted(&[RULE], |down| down.exchange("w/conf", "out/conf"));
    assert_eq!(fixture.events(), ["modify w/conf/f"]);
}

#[test]
fn configured_files_and_wildcards_appear_change_and_vanish() {
    let rules = [
        "w/* catch_up",
        "file catch_up",
        "missing/file catch_up",
        "dir catch_up",
    ];
    let fixture = Fixture::with("w/same w/deleted file dir/f").watching(&rules);
    let mut fixture = fixture.restarted(&rules, |down| {
        down.remove("w/deleted");
        down.mkdir("w/new");
        down.mkdir("w/new/below");
        down.write("file");
        down.mkdir("missing/file");
        down.remove("dir");
    });
    let expected = [
        "create missing/file/",
        "create w/new/",
        "create w/new/below/",
        "delete dir/",
        "delete dir/f",
        "delete w/deleted",
        "modify file",
    ];
    assert_eq!(fixture.sorted_events(), expected);
}

#[test]
fn what_the_old_config_did_not_cover_reports_nothing() {
    let before = ["flat catch_up", "w recurse catch_up -hidden", "plain"];
    let after = [
        "flat recurse catch_up",
        "w recurse catch_up",
        "plain catch_up",
        "new catch_up",
    ];
    let fixture = Fixture::with("flat/below/f w/hidden/f plain/f new/f").watching(&before);
    let mut fixture = fixture.restarted(&after, |down| {
        for path in ["flat/below/f", "w/hidden/f", "plain/f", "new/f"] {
            down.write(path);
        }
    });
    assert_eq!(fixture.events(), NOTHING);
}

#[test]
fn a_directory_from_auto_add_stays_covered() {
    let rules = ["w modify auto_add catch_up"];
    let mut fixture = Fixture::with("w/old/f").watching(&rules);
    fixture.mkdir("w/added");
    fixture.events();
    let mut fixture = fixture.restarted(&rules, |down| {
        down.write("w/old/f");
        down.write("w/added/f");
    });
    assert_eq!(fixture.events(), ["modify w/added/f"]);
}

#[test]
fn a_file_that_is_closed_after_the_stop_is_reported_and_a_chmod_before_it_is_not() {
    let rules = ["w close_write catch_up"];
    let mut fixture = Fixture::with("w/open w/chmod").watching(&rules);
    let mut file = File::create(fixture.path("w/open")).unwrap();
    file.write_all(b"new").unwrap();
    let mode = fs::metadata(fixture.path("w")).unwrap().permissions();
    fs::set_permissions(fixture.path("w/chmod"), mode).unwrap();
    assert_eq!(fixture.events(), NOTHING);
    let mut fixture = fixture.restarted(&rules, |_| drop(file));
    assert_eq!(fixture.events(), ["close_write w/open"]);
}

#[test]
fn each_change_around_a_stop_is_reported_by_one_run() {
    let mut fixture = Fixture::with("w/before w/both").watching(&[RULE]);
    fixture.write("w/before");
    fixture.write("w/both");
    assert_eq!(fixture.events(), ["modify w/before", "modify w/both"]);
    fixture.write("w/both");
    fixture.mkdir("w/after");
    wait_for_clock_to_advance();
    let inventory = fixture.engine.take_last_inventory().unwrap();
    assert_eq!(lock(&fixture.outbox).backlog.waiting(), 0);
    let events = fixture.started_from(inventory, &[RULE]).sorted_events();
    assert_eq!(events, ["create w/after/", "modify w/both"]);
}

#[test]
fn a_stop_in_the_middle_of_a_catch_up_loses_and_repeats_nothing() {
    let fixture = Fixture::with("w/f w/a/f w/a/b/f w/a/b/c/f").watching(&[RULE]);
    let paths = ["w/a/b/c/f", "w/a/b/f", "w/a/f", "w/f"];
    let mut fixture = fixture.restarted(&[RULE], |down| {
        for path in paths {
            down.write(path);
        }
    });
    wait_for_clock_to_advance();
    while lock(&fixture.outbox).backlog.waiting() < 2 {
        fixture.engine.run_scan_batch();
    }
    let mut next = fixture.restarted(&[RULE], |_| ());
    assert_eq!(next.sorted_events(), ["modify w/a/b/c/f", "modify w/a/b/f"]);
}

#[test]
fn a_catch_up_that_is_larger_than_the_backlog_waits_for_room() {
    let mut fixture = Fixture::with("w/")
        .watching(&[RULE])
        .restarted(&[RULE], |down| {
            for number in 0..300 {
                down.mkdir(&format!("w/{number}/below"));
            }
        });
    lock(&fixture.outbox).backlog.set_bound(10);
    assert_eq!(fixture.events().iter().collect::<BTreeSet<_>>().len(), 600);
    assert_eq!(lock(&fixture.outbox).overflows, 0);
}

/// Each path below `w`, with a slash after a directory, and each file's stamp.
fn on_disk(fixture: &Fixture) -> BTreeMap<String, Option<Stamp>> {
    let entry = |path: String| match disk::lstat(&fixture.path(&path)).unwrap() {
        meta if meta.is_dir() => (format!("{path}/"), None),
        meta => (path, Some(Stamp::of(&meta))),
    };
    walk(fixture, "w").into_iter().map(entry).collect()
}

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn the_events_are_the_difference_between_the_stop_and_the_start(
        while_up in prop::collection::vec(operation(), 0..12),
        while_down in prop::collection::vec(operation(), 0..12),
    ) {
        let mut fixture = Fixture::with(INITIAL_TREE).watching(&[RULE]);
        for operation in &while_up {
            Model::default().apply(&fixture, operation);
        }
        fixture.events();
        let (before, inventory) = (on_disk(&fixture), fixture.inventory());
        for operation in &while_down {
            Model::default().apply(&fixture, operation);
        }
        let after = on_disk(&fixture);
        let deleted = before.keys().filter(|path| !after.contains_key(*path));
        let mut expected: Vec<_> = deleted.map(|path| format!("delete {path}")).collect();
        for (path, stamp) in &after {
            if !before.contains_key(path) {
                expected.push(format!("create {path}"));
            }
            if stamp.is_some() && before.get(path) != Some(stamp) {
                expected.push(format!("modify {path}"));
            }
        }
        expected.sort();
        prop_assert_eq!(fixture.started_from(inventory, &[RULE]).sorted_events(), expected);
    }
}
