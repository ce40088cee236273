//! Renames whose events are ambiguous. Each is complete before the engine reads its first event.

use std::fs::File;

use super::{Fixture, NOTHING};

/// Asserts that a write in each of `dirs` is reported under that name, and that each has one watch.
fn assert_watched(fixture: &mut Fixture, dirs: &str) {
    let files: Vec<_> = dirs.split(' ').map(|dir| format!("{dir}/probe")).collect();
    for file in &files {
        fixture.write(file);
    }
    let expected: Vec<_> = files.iter().map(|file| format!("modify {file}")).collect();
    assert_eq!(fixture.events(), expected);
    assert_eq!(fixture.watches(), files.len());
}

#[test]
fn a_release_is_exchanged_moved_below_its_successor_and_exchanged_again() {
    for options in ["recurse auto_add", "recurse"] {
        let fixture = Fixture::with("w/current/one/ w/v2/two/ w/v3/three/");
        let mut fixture = fixture.watching(&[&format!("w modify {options}")]);
        fixture.exchange("w/v2", "w/current");
        fixture.rename("w/v2", "w/current/previous");
        fixture.exchange("w/v3", "w/current");
        assert_eq!(fixture.events(), NOTHING);
        assert_watched(
            &mut fixture,
            "w w/current w/current/three w/v3 w/v3/two w/v3/previous w/v3/previous/one",
        );
    }
}

#[test]
fn what_follows_an_exchange_is_reported_in_order_under_the_new_names() {
    for (one, other) in [("w/a", "w/deep/b"), ("w/deep/b", "w/a")] {
        let mut fixture = Fixture::with("w/a/of-a w/deep/b/of-b").watching(&["w delete recurse"]);
        fixture.exchange(one, other);
        fixture.remove("w/a/of-b");
        fixture.remove("w/deep/b/of-a");
        assert_eq!(
            fixture.events(),
            ["delete w/a/of-b", "delete w/deep/b/of-a"]
        );
    }
}

#[test]
fn a_release_that_is_made_and_exchanged_at_once_is_reported_where_it_ends_up() {
    for (one, other) in [("w/next", "w/live"), ("w/live", "w/next")] {
        let mut fixture =
            Fixture::with("w/live/old").watching(&["w create delete recurse auto_add"]);
        fixture.mkdir("w/next");
        fixture.write("w/next/new");
        fixture.exchange(one, other);
        fixture.remove("w/next/old");
        let events = ["create w/next/", "delete w/next/old", "create w/live/new"];
        assert_eq!(fixture.events(), events);
    }
}

#[test]
fn a_directory_and_a_file_are_exchanged() {
    for (one, other) in [("w/a", "w/b"), ("w/b", "w/a")] {
        let mut fixture = Fixture::with("w/a/sub/ w/b").watching(&["w modify recurse"]);
        fixture.exchange(one, other);
        fixture.events();
        assert_watched(&mut fixture, "w w/b w/b/sub");
    }
}

#[test]
fn directories_are_exchanged_between_two_configured_paths() {
    let rules = ["v modify recurse", "w modify recurse"];
    let mut fixture = Fixture::with("v/a/of-v/ w/a/of-w/").watching(&rules);
    fixture.exchange("v/a", "w/a");
    assert_eq!(fixture.events(), NOTHING);
    assert_watched(&mut fixture, "v v/a v/a/of-w w w/a w/a/of-v");
}

#[test]
fn a_file_that_is_exchanged_into_a_configured_path_replaces_it() {
    let mut fixture =
        Fixture::with("live next").watching(&["live create delete modify moved_from"]);
    fixture.exchange("next", "live");
    assert_eq!(fixture.events(), ["ignored live", "modify live"]);
    fixture.write("next");
    fixture.rename("next", "live");
    fixture.rename("live", "gone");
    let events = ["ignored live", "modify live", "moved_from live"];
    assert_eq!(fixture.events(), events);
}

#[test]
fn a_rename_over_an_empty_directory_and_back_is_no_exchange() {
    let mut fixture = Fixture::with("w/a/sub/ w/b/").watching(&["w modify recurse"]);
    // The kernel sends no delete event for this directory while it is open.
    let _in_use = File::open(fixture.path("w/b")).unwrap();
    fixture.rename("w/a", "w/b");
    fixture.rename("w/b", "w/a");
    fixture.write("w/a/sub/f");
    assert_eq!(fixture.events(), ["modify w/a/sub/f"]);
    fixture.expire_detached_nodes();
    assert_eq!(fixture.events(), ["ignored w/b"]);
    assert_watched(&mut fixture, "w w/a w/a/sub");
}

#[test]
fn a_directory_moves_into_its_former_child() {
    let mut fixture = Fixture::with("w/a/b/").watching(&["w modify recurse"]);
    fixture.rename("w/a/b", "w/b");
    fixture.rename("w/a", "w/b/a");
    assert_watched(&mut fixture, "w w/b w/b/a");
}

#[test]
fn a_tree_that_disagrees_with_the_disk_is_scanned_again() {
    let mut fixture = Fixture::with("w/a/of-a/ w/b/of-b/").watching(&["w modify recurse"]);
    // As when another host changes a network file system.
    fixture.exchange("w/a", "w/b");
    fixture.engine.read();
    fixture.engine.unhandled.events.clear();
    fixture.rename("w/a", "w/c");
    fixture.rename("w/b", "w/c/d");
    fixture.events();
    fixture.expire_detached_nodes();
    assert_watched(&mut fixture, "w w/c w/c/of-b w/c/d w/c/d/of-a");
}
