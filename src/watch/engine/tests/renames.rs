//! Renames whose events are ambiguous, each over before the engine reads the first of them.

use std::fs::File;

use super::{NOTHING, Rig};

/// Asserts that a write in each of `dirs` is reported under that name, and that each has one watch.
fn assert_watched(rig: &mut Rig, dirs: &str) {
    let files: Vec<_> = dirs.split(' ').map(|dir| format!("{dir}/probe")).collect();
    for file in &files {
        rig.write(file);
    }
    let expected: Vec<_> = files.iter().map(|it| format!("modify {it}")).collect();
    assert_eq!(rig.events(), expected);
    assert_eq!(rig.watches(), files.len());
}

#[test]
fn a_release_is_exchanged_moved_below_its_successor_and_exchanged_again() {
    for options in ["recurse auto_add", "recurse"] {
        let rig = Rig::with("w/current/one/ w/v2/two/ w/v3/three/");
        let mut rig = rig.watching(&[&format!("w modify {options}")]);
        rig.exchange("w/v2", "w/current");
        rig.rename("w/v2", "w/current/previous");
        rig.exchange("w/v3", "w/current");
        assert_eq!(rig.events(), NOTHING);
        assert_watched(
            &mut rig,
            "w w/current w/current/three w/v3 w/v3/two w/v3/previous w/v3/previous/one",
        );
    }
}

#[test]
fn what_follows_an_exchange_is_reported_in_order_under_the_new_names() {
    for (one, other) in [("w/a", "w/deep/b"), ("w/deep/b", "w/a")] {
        let mut rig = Rig::with("w/a/of-a w/deep/b/of-b").watching(&["w delete recurse"]);
        rig.exchange(one, other);
        rig.remove("w/a/of-b");
        rig.remove("w/deep/b/of-a");
        assert_eq!(rig.events(), ["delete w/a/of-b", "delete w/deep/b/of-a"]);
    }
}

#[test]
fn a_release_that_is_made_and_exchanged_at_once_is_reported_where_it_ends_up() {
    for (one, other) in [("w/next", "w/live"), ("w/live", "w/next")] {
        let mut rig = Rig::with("w/live/old").watching(&["w create delete recurse auto_add"]);
        rig.mkdir("w/next");
        rig.write("w/next/new");
        rig.exchange(one, other);
        rig.remove("w/next/old");
        let events = ["create w/next/", "delete w/next/old", "create w/live/new"];
        assert_eq!(rig.events(), events);
    }
}

#[test]
fn a_directory_and_a_file_are_exchanged() {
    for (one, other) in [("w/a", "w/b"), ("w/b", "w/a")] {
        let mut rig = Rig::with("w/a/sub/ w/b").watching(&["w modify recurse"]);
        rig.exchange(one, other);
        rig.events();
        assert_watched(&mut rig, "w w/b w/b/sub");
    }
}

#[test]
fn directories_are_exchanged_between_two_configured_paths() {
    let rules = ["v modify recurse", "w modify recurse"];
    let mut rig = Rig::with("v/a/of-v/ w/a/of-w/").watching(&rules);
    rig.exchange("v/a", "w/a");
    assert_eq!(rig.events(), NOTHING);
    assert_watched(&mut rig, "v v/a v/a/of-w w w/a w/a/of-v");
}

#[test]
fn a_file_that_is_exchanged_into_a_configured_path_replaces_it() {
    let mut rig = Rig::with("live next").watching(&["live create delete modify moved_from"]);
    rig.exchange("next", "live");
    assert_eq!(rig.events(), ["ignored live", "modify live"]);
    rig.write("next");
    rig.rename("next", "live");
    rig.rename("live", "gone");
    let events = ["ignored live", "modify live", "moved_from live"];
    assert_eq!(rig.events(), events);
}

#[test]
fn a_rename_over_an_empty_directory_and_back_is_no_exchange() {
    let mut rig = Rig::with("w/a/sub/ w/b/").watching(&["w modify recurse"]);
    // The kernel does not say that this one is deleted while it is open.
    let _in_use = File::open(rig.path("w/b")).unwrap();
    rig.rename("w/a", "w/b");
    rig.rename("w/b", "w/a");
    rig.write("w/a/sub/f");
    assert_eq!(rig.events(), ["modify w/a/sub/f"]);
    rig.let_detached_nodes_expire();
    assert_eq!(rig.events(), ["ignored w/b"]);
    assert_watched(&mut rig, "w w/a w/a/sub");
}

#[test]
fn a_directory_moves_into_its_former_child() {
    let mut rig = Rig::with("w/a/b/").watching(&["w modify recurse"]);
    rig.rename("w/a/b", "w/b");
    rig.rename("w/a", "w/b/a");
    assert_watched(&mut rig, "w w/b w/b/a");
}

#[test]
fn a_tree_that_disagrees_with_the_disk_is_scanned_again() {
    let mut rig = Rig::with("w/a/of-a/ w/b/of-b/").watching(&["w modify recurse"]);
    // As when another host changes a network file system.
    rig.exchange("w/a", "w/b");
    rig.engine.read();
    rig.engine.unhandled.events.clear();
    rig.rename("w/a", "w/c");
    rig.rename("w/b", "w/c/d");
    rig.events();
    rig.let_detached_nodes_expire();
    assert_watched(&mut rig, "w w/c w/c/of-b w/c/d w/c/d/of-a");
}
