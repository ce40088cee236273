//! Directories, and the options that say what counts in them.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;

use super::{NOTHING, Rig, let_the_clock_move};
use crate::watch::job_file::samples::{encode, job_file};

#[test]
fn files_in_a_new_directory_get_what_the_mask_asks_for() {
    for change in ["modify", "close_write"] {
        let mut rig = Rig::with("w/").watching(&[&format!("w {change} auto_add")]);
        rig.mkdir("w/a/b");
        rig.write("w/a/b/f");
        assert_eq!(rig.events(), [format!("{change} w/a/b/f")]);
    }
}

#[test]
fn a_create_comes_once_under_rules_that_overlap() {
    let rules = ["w create recurse auto_add", "w/a create modify auto_add"];
    let mut rig = Rig::with("w/a/").watching(&rules);
    rig.mkdir("w/a/b");
    rig.write("w/a/b/f");
    rig.write("w/g");
    let events = [
        "create w/a/b/",
        "create w/g",
        "create w/a/b/f",
        "modify w/a/b/f",
    ];
    assert_eq!(rig.events(), events);
}

#[test]
fn recurse_takes_old_directories_and_auto_add_new_ones() {
    for (option, seen) in [
        ("recurse", "modify w/old/f"),
        ("auto_add", "modify w/new/f"),
    ] {
        let mut rig = Rig::with("w/old/").watching(&[&format!("w modify {option}")]);
        rig.mkdir("w/new");
        rig.write("w/old/f");
        rig.write("w/new/f");
        assert_eq!(rig.events(), [seen]);
    }
}

#[test]
fn a_directory_is_reported_under_its_present_name() {
    let mut rig = Rig::with("w/a/b/f out/").watching(&["w modify recurse"]);
    rig.rename("w/a", "w/c");
    rig.write("w/c/b/f");
    rig.rename("w/c", "out/c");
    rig.write("out/c/b/g");
    assert_eq!(rig.events(), ["modify w/c/b/f"]);
    assert_eq!(rig.watches(), 1);
}

#[test]
fn a_directory_that_moves_in_reports_only_what_came_after() {
    let mut rig = Rig::with("w/ out/d/e/old out/d/e/f").watching(&["w auto_add"]);
    rig.rename("out/d", "w/d");
    rig.write("w/d/e/f");
    assert_eq!(rig.events(), ["modify w/d/e/f"]);
}

#[test]
fn a_file_replaced_in_a_directory_is_reported_once() {
    for change in ["modify", "moved_to"] {
        let mut rig = Rig::with("w/f new").watching(&[&format!("w modify {change}")]);
        rig.rename("new", "w/f");
        assert_eq!(rig.events(), [format!("{change} w/f")]);
    }
}

#[test]
fn an_excluded_directory_has_no_watch_until_it_is_renamed() {
    let mut rig = Rig::with("w/tmp/a/ w/b/").watching(&["w modify recurse -tmp -*.swp"]);
    rig.write("w/tmp/a/f");
    rig.write("w/b/f.swp");
    assert_eq!(rig.events(), NOTHING);
    assert_eq!(rig.watches(), 2);
    let_the_clock_move();
    rig.events();
    rig.rename("w/tmp", "w/kept");
    rig.rename("w/b", "w/tmp");
    rig.write("w/kept/a/g");
    assert_eq!(rig.events(), ["modify w/kept/a/g"]);
    assert_eq!(rig.watches(), 3);
}

#[test]
fn no_beacons_own_listing_is_an_event() {
    let rule = "w open access close_nowrite recurse auto_add";
    let mut rig = Rig::with("w/a/b/f").watching(&[rule]);
    rig.link("alias", "w");
    let _other = Rig::in_folder(Arc::clone(&rig.folder)).watching(&["alias recurse"]);
    rig.mkdir("w/c/d");
    assert_eq!(rig.events(), NOTHING);
    drop(fs::read_dir(rig.path("w")).unwrap());
    assert_eq!(rig.events(), ["open w/", "close_nowrite w/"]);
}

#[test]
fn oneshot_fires_once_for_each_arming() {
    let mut rig = Rig::with("w/").watching(&["w modify oneshot"]);
    for _ in 0..2 {
        rig.write("w/a");
        rig.write("w/b");
        assert_eq!(rig.events(), ["modify w/a", "ignored w"]);
        rig.engine.rearm();
    }
}

#[test]
fn excl_unlink_drops_writes_to_a_deleted_file() {
    for (flag, events) in [("excl_unlink", &[][..]), ("", &["modify w/f"])] {
        let mut rig = Rig::with("w/").watching(&[&format!("w modify {flag}")]);
        let mut file = File::create(rig.path("w/f")).unwrap();
        rig.remove("w/f");
        file.write_all(b"x").unwrap();
        assert_eq!(rig.events(), events);
    }
}

#[test]
fn a_new_config_applies_with_no_gap() {
    let mut rig = Rig::with("a/sub/ b/ c/").watching(&["a modify", "b modify"]);
    rig.write("a/f");
    rig.configure(&["a create recurse", "c create"]);
    for path in ["a/f", "a/sub/f", "b/f", "c/f"] {
        rig.write(path);
    }
    assert_eq!(rig.events(), ["modify a/f", "create a/sub/f", "create c/f"]);
    rig.configure(&["a create"]);
    assert_eq!(rig.watches(), 1);
}

fn heeding_state_runs() -> Rig {
    let mut rig = Rig::with("w/ proc/");
    rig.job_folder = Some(rig.path("proc"));
    rig.watching(&["w modify auto_add"])
}

fn start_job(rig: &Rig, function: &str, pid: u32) {
    let file = job_file(&encode(function), pid);
    fs::write(rig.path("proc").join(function), file).unwrap();
}

#[test]
fn a_state_run_drops_its_own_changes_and_no_others() {
    let mut rig = heeding_state_runs();
    start_job(&rig, "cmd.run", std::process::id());
    rig.write("w/before");
    start_job(&rig, "state.apply", std::process::id());
    rig.mkdir("w/d");
    rig.write("w/d/during");
    rig.engine.advance(usize::MAX);
    rig.write("w/during");
    rig.remove("proc/state.apply");
    rig.write("w/d/after");
    assert_eq!(rig.events(), ["modify w/before", "modify w/d/after"]);
}

#[test]
fn a_killed_state_run_drops_nothing_more() {
    let mut rig = heeding_state_runs();
    start_job(&rig, "state.apply", u32::MAX);
    rig.write("w/f");
    assert_eq!(rig.events(), ["modify w/f"]);
}

#[test]
fn a_file_that_is_open_when_its_directory_is_listed_is_closed_once() {
    let mut rig = Rig::with("w/").watching(&["w modify close_write auto_add"]);
    rig.mkdir("w/d");
    let mut file = File::create(rig.path("w/d/f")).unwrap();
    file.write_all(b"x").unwrap();
    rig.engine.advance(usize::MAX);
    file.write_all(b"x").unwrap();
    drop(file);
    assert_eq!(rig.events(), ["modify w/d/f", "close_write w/d/f"]);
}

#[test]
fn an_old_file_in_a_new_directory_was_moved_there() {
    let mut rig = Rig::with("w/f").watching(&["w move auto_add"]);
    rig.mkdir("w/d");
    rig.rename("w/f", "w/d/f");
    assert_eq!(rig.events(), ["moved_from w/f", "moved_to w/d/f"]);
}

#[test]
fn an_exchange_in_a_directory_that_then_moves_is_followed() {
    let mut rig = Rig::with("w/a/d/ out/").watching(&["w modify recurse auto_add"]);
    rig.exchange("out", "w/a/d");
    rig.rename("w/a", "w/b");
    rig.events();
    rig.write("out/f");
    rig.write("w/b/d/f");
    assert_eq!(rig.events(), ["modify w/b/d/f"]);
}
