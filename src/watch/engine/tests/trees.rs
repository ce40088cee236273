//! Directory trees, and the options that select which of their changes are reported.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use super::{Fixture, NOTHING, wait_for_clock_to_advance};
use crate::watch::job_file::samples::{encode, job_file};

#[test]
fn files_in_a_new_directory_get_what_the_mask_asks_for() {
    for change in ["modify", "close_write"] {
        let mut fixture = Fixture::with("w/").watching(&[&format!("w {change} auto_add")]);
        fixture.mkdir("w/a/b");
        fixture.write("w/a/b/f");
        assert_eq!(fixture.events(), [format!("{change} w/a/b/f")]);
    }
}

#[test]
fn a_create_comes_once_under_rules_that_overlap() {
    let rules = ["w create recurse auto_add", "w/a create modify auto_add"];
    let mut fixture = Fixture::with("w/a/").watching(&rules);
    fixture.mkdir("w/a/b");
    fixture.write("w/a/b/f");
    fixture.write("w/g");
    let events = [
        "create w/a/b/",
        "create w/g",
        "create w/a/b/f",
        "modify w/a/b/f",
    ];
    assert_eq!(fixture.events(), events);
}

#[test]
fn recurse_watches_existing_directories_and_auto_add_new_ones() {
    for (option, seen) in [
        ("recurse", "modify w/old/f"),
        ("auto_add", "modify w/new/f"),
    ] {
        let mut fixture = Fixture::with("w/old/").watching(&[&format!("w modify {option}")]);
        fixture.mkdir("w/new");
        fixture.write("w/old/f");
        fixture.write("w/new/f");
        assert_eq!(fixture.events(), [seen]);
    }
}

#[test]
fn a_directory_is_reported_under_its_present_name() {
    let mut fixture = Fixture::with("w/a/b/f out/").watching(&["w modify recurse"]);
    fixture.rename("w/a", "w/c");
    fixture.write("w/c/b/f");
    fixture.rename("w/c", "out/c");
    fixture.write("out/c/b/g");
    assert_eq!(fixture.events(), ["modify w/c/b/f"]);
    assert_eq!(fixture.watches(), 1);
}

#[test]
fn a_directory_that_moves_in_reports_only_what_came_after() {
    let mut fixture = Fixture::with("w/ out/d/e/old out/d/e/f").watching(&["w auto_add"]);
    fixture.rename("out/d", "w/d");
    fixture.write("w/d/e/f");
    assert_eq!(fixture.events(), ["modify w/d/e/f"]);
}

#[test]
fn a_file_replaced_in_a_directory_is_reported_once() {
    for change in ["modify", "moved_to"] {
        let mut fixture = Fixture::with("w/f new").watching(&[&format!("w modify {change}")]);
        fixture.rename("new", "w/f");
        assert_eq!(fixture.events(), [format!("{change} w/f")]);
    }
}

#[test]
fn an_excluded_directory_has_no_watch_until_it_is_renamed() {
    let mut fixture = Fixture::with("w/tmp/a/ w/b/").watching(&["w modify recurse -tmp -*.swp"]);
    fixture.write("w/tmp/a/f");
    fixture.write("w/b/f.swp");
    assert_eq!(fixture.events(), NOTHING);
    assert_eq!(fixture.watches(), 2);
    wait_for_clock_to_advance();
    fixture.events();
    fixture.rename("w/tmp", "w/kept");
    fixture.rename("w/b", "w/tmp");
    fixture.write("w/kept/a/g");
    assert_eq!(fixture.events(), ["modify w/kept/a/g"]);
    assert_eq!(fixture.watches(), 3);
}

#[test]
fn listings_by_our_own_beacons_are_not_reported() {
    let rule = "w open access close_nowrite recurse auto_add";
    let mut fixture = Fixture::with("w/a/b/f").watching(&[rule]);
    fixture.link("alias", "w");
    let _other = Fixture::in_folder(Arc::clone(&fixture.folder)).watching(&["alias recurse"]);
    fixture.mkdir("w/c/d");
    assert_eq!(fixture.events(), NOTHING);
    drop(fs::read_dir(fixture.path("w")).unwrap());
    assert_eq!(fixture.events(), ["open w/", "close_nowrite w/"]);
}

#[test]
fn oneshot_fires_once_for_each_arming() {
    let mut fixture = Fixture::with("w/").watching(&["w modify oneshot"]);
    for _ in 0..2 {
        fixture.write("w/a");
        fixture.write("w/b");
        assert_eq!(fixture.events(), ["modify w/a", "ignored w"]);
        fixture.engine.rearm_oneshot();
    }
}

#[test]
fn excl_unlink_drops_writes_to_a_deleted_file() {
    for (flag, events) in [("excl_unlink", &[][..]), ("", &["modify w/f"])] {
        let mut fixture = Fixture::with("w/").watching(&[&format!("w modify {flag}")]);
        let mut file = File::create(fixture.path("w/f")).unwrap();
        fixture.remove("w/f");
        file.write_all(b"x").unwrap();
        assert_eq!(fixture.events(), events);
    }
}

#[test]
fn a_new_config_applies_with_no_gap() {
    let mut fixture = Fixture::with("a/sub/ b/ c/").watching(&["a modify", "b modify"]);
    fixture.write("a/f");
    fixture.configure(&["a create recurse", "c create"]);
    for path in ["a/f", "a/sub/f", "b/f", "c/f"] {
        fixture.write(path);
    }
    assert_eq!(
        fixture.events(),
        ["modify a/f", "create a/sub/f", "create c/f"]
    );
    fixture.configure(&["a create"]);
    assert_eq!(fixture.watches(), 1);
}

fn fixture_with_job_folder() -> Fixture {
    let mut fixture = Fixture::with("w/ proc/");
    fixture.job_folder = Some(fixture.path("proc"));
    fixture.watching(&["w modify auto_add"])
}

fn start_job(fixture: &Fixture, function: &str, pid: u32) {
    let file = job_file(&encode(function), pid);
    fs::write(fixture.path("proc").join(function), file).unwrap();
}

#[test]
fn a_state_run_drops_its_own_changes_and_no_others() {
    let mut fixture = fixture_with_job_folder();
    start_job(&fixture, "cmd.run", std::process::id());
    fixture.write("w/before");
    start_job(&fixture, "state.apply", std::process::id());
    fixture.mkdir("w/d");
    fixture.write("w/d/during");
    fixture.engine.advance(usize::MAX);
    fixture.write("w/during");
    fixture.remove("proc/state.apply");
    fixture.write("w/d/after");
    assert_eq!(fixture.events(), ["modify w/before", "modify w/d/after"]);
}

#[test]
fn a_killed_state_run_no_longer_mutes_changes() {
    let mut fixture = fixture_with_job_folder();
    start_job(&fixture, "state.apply", u32::MAX);
    fixture.write("w/f");
    assert_eq!(fixture.events(), ["modify w/f"]);
}

#[test]
fn a_file_that_is_open_when_its_directory_is_listed_is_closed_once() {
    let mut fixture = Fixture::with("w/").watching(&["w modify close_write auto_add"]);
    fixture.mkdir("w/d");
    let mut file = File::create(fixture.path("w/d/f")).unwrap();
    file.write_all(b"x").unwrap();
    fixture.engine.advance(usize::MAX);
    file.write_all(b"x").unwrap();
    drop(file);
    assert_eq!(fixture.events(), ["modify w/d/f", "close_write w/d/f"]);
}

#[test]
fn an_old_file_in_a_new_directory_was_moved_there() {
    let mut fixture = Fixture::with("w/f").watching(&["w move auto_add"]);
    fixture.mkdir("w/d");
    fixture.rename("w/f", "w/d/f");
    assert_eq!(fixture.events(), ["moved_from w/f", "moved_to w/d/f"]);
}

#[test]
fn an_exchange_in_a_directory_that_then_moves_is_followed() {
    let mut fixture = Fixture::with("w/a/d/ out/").watching(&["w modify recurse auto_add"]);
    fixture.exchange("out", "w/a/d");
    fixture.rename("w/a", "w/b");
    fixture.events();
    fixture.write("out/f");
    fixture.write("w/b/d/f");
    assert_eq!(fixture.events(), ["modify w/b/d/f"]);
}
