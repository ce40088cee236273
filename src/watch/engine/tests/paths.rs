//! Watch roots: a configured path means whatever is at that path now.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;

use super::{Fixture, NOTHING};

#[test]
fn a_file_that_is_replaced_by_rename_is_modified_and_still_watched() {
    for change in ["modify", "close_write"] {
        let mut fixture = Fixture::with("etc/shadow").watching(&[&format!("etc/shadow {change}")]);
        let changed = format!("{change} etc/shadow");
        for _ in 0..3 {
            let _in_use = File::open(fixture.path("etc/shadow")).unwrap();
            fixture.write("etc/shadow+");
            fixture.rename("etc/shadow+", "etc/shadow");
            assert_eq!(fixture.events(), ["ignored etc/shadow", &changed]);
        }
        fixture.write("etc/shadow");
        assert_eq!(fixture.events(), [changed]);
        assert_eq!(fixture.watches(), 2);
    }
}

#[test]
fn an_editors_backup_is_not_the_file() {
    let mut fixture = Fixture::with("f").watching(&["f modify close_write move_self"]);
    fixture.rename("f", "f~");
    fixture.write("f");
    let saved = ["move_self f", "ignored f", "modify f", "close_write f"];
    assert_eq!(fixture.events(), saved);
    fixture.write("f~");
    fixture.remove("f~");
    assert_eq!(fixture.events(), NOTHING);
}

#[test]
fn a_new_file_is_not_closed_before_its_writer_closes_it() {
    let mut fixture = Fixture::with("").watching(&["f create close_write"]);
    let mut file = File::create(fixture.path("f")).unwrap();
    file.write_all(b"half").unwrap();
    assert_eq!(fixture.events(), ["create f"]);
    drop(file);
    assert_eq!(fixture.events(), ["close_write f"]);
}

#[test]
fn a_path_is_created_and_deleted_with_its_parents() {
    let mut fixture = Fixture::with("").watching(&["a/b/f"]);
    for _ in 0..2 {
        fixture.mkdir("a/b");
        fixture.write("a/b/f");
        assert_eq!(fixture.events(), ["create a/b/f", "modify a/b/f"]);
        fixture.remove("a");
        assert_eq!(fixture.events(), ["delete a/b/f", "ignored a/b/f"]);
    }
    assert_eq!(fixture.watches(), 0);
}

#[test]
fn a_file_does_not_follow_its_renamed_parent() {
    let mut fixture = Fixture::with("a/f").watching(&["a/f modify"]);
    fixture.rename("a", "b");
    fixture.write("b/f");
    assert_eq!(fixture.events(), ["ignored a/f"]);
}

#[test]
fn a_write_through_another_hard_link_counts() {
    let mut fixture = Fixture::with("f other/").watching(&["f"]);
    fs::hard_link(fixture.path("f"), fixture.path("other/g")).unwrap();
    fixture.write("other/g");
    fixture.remove("other/g");
    assert_eq!(fixture.events(), ["modify f"]);
}

#[test]
fn a_link_is_followed_to_where_it_points_now() {
    let fixture = Fixture::with("v1/f v2/f");
    fixture.link("data", "v1");
    fixture.link("f", "data/f");
    let mut fixture = fixture.watching(&["f modify"]);
    fixture.link("data", "v2");
    assert_eq!(fixture.events(), ["ignored f", "modify f"]);
    fixture.write("v1/f");
    assert_eq!(fixture.events(), NOTHING);
    fixture.write("v2/new");
    fixture.rename("v2/new", "v2/f");
    assert_eq!(fixture.events(), ["ignored f", "modify f"]);
    fixture.write("v2/f");
    assert_eq!(fixture.events(), ["modify f"]);
}

#[test]
fn a_linked_root_is_walked_and_links_inside_it_are_not() {
    let fixture = Fixture::with("v1/sub/ v2/sub/old elsewhere/");
    fixture.link("v2/out", "../elsewhere");
    fixture.link("current", "v1");
    let mut fixture = fixture.watching(&["current modify recurse auto_add"]);
    fixture.link("current", "v2");
    for path in ["v1/sub/f", "v2/sub/f", "elsewhere/f"] {
        fixture.write(path);
    }
    assert_eq!(
        fixture.events(),
        ["ignored current", "modify current/sub/f"]
    );
}

#[test]
fn a_symlink_loop_is_watched_until_it_resolves() {
    let fixture = Fixture::with("f");
    fixture.link("a", "b");
    fixture.link("b", "a");
    let mut fixture = fixture.watching(&["a create"]);
    fixture.link("b", "f");
    assert_eq!(fixture.events(), ["create a"]);
}

#[test]
fn dont_follow_watches_the_link_and_onlydir_ignores_a_file() {
    let fixture = Fixture::with("f");
    fixture.link("link", "f");
    let mut fixture = fixture.watching(&["link dont_follow", "f onlydir"]);
    fixture.write("f");
    fixture.remove("f");
    fixture.remove("link");
    assert_eq!(fixture.events(), ["delete link", "ignored link"]);
}

#[test]
fn an_exchange_leaves_the_path_watched() {
    for (one, other) in [("live", "next"), ("next", "live")] {
        let mut fixture = Fixture::with("live/f next/f").watching(&["live modify"]);
        fixture.exchange(one, other);
        fixture.events();
        fixture.write("next/f");
        fixture.write("live/f");
        assert_eq!(fixture.events(), ["modify live/f"]);
    }
}

#[test]
fn a_wildcard_matches_paths_that_are_created_later() {
    let mut fixture = Fixture::with("a/old.conf a/x.txt").watching(&["*/*.conf modify"]);
    fixture.mkdir("b");
    for path in ["a/old.conf", "a/x.txt", "a/.hidden.conf", "b/new.conf"] {
        fixture.write(path);
    }
    assert_eq!(fixture.events(), ["modify a/old.conf", "modify b/new.conf"]);
}

#[test]
fn an_existing_name_is_not_read_as_a_wildcard() {
    let mut fixture = Fixture::with("f[1] f1").watching(&["f[1] modify"]);
    fixture.write("f1");
    fixture.write("f[1]");
    assert_eq!(fixture.events(), ["modify f[1]"]);
}

#[test]
fn the_tag_is_the_directory_or_else_the_watched_file() {
    let mut fixture = Fixture::with("d/f").watching(&["d/ modify", "d/f modify"]);
    fixture.write("d/f");
    let tags: Vec<_> = fixture
        .reports()
        .into_iter()
        .map(|report| report.tag)
        .collect();
    assert_eq!(
        tags,
        ["d", "d/f"].map(|path| fixture.path(path).display().to_string())
    );
}

#[test]
fn a_replacement_that_is_gone_again_is_still_reported() {
    let mut fixture = Fixture::with("f new").watching(&["f"]);
    fixture.rename("new", "f");
    fixture.remove("f");
    assert_eq!(fixture.events(), ["ignored f", "modify f", "delete f"]);
}

/// A name in `/proc` appears without an event, like one that another host creates on a network file
/// system.
#[test]
fn a_path_that_appears_without_an_event_is_found() {
    let fixture = Fixture::with("w/");
    let folder = File::open(fixture.path("w")).unwrap();
    // A descriptor number above those that other tests use.
    let open = || rustix::io::fcntl_dupfd_cloexec(&folder, 900).unwrap();
    let path = format!("/proc/self/fd/{}", open().as_raw_fd());
    fixture.link("link", &path);
    let mut fixture = fixture.watching(&[&format!("{path} create"), "link create"]);
    let tick = |fixture: &mut Fixture| {
        fixture.engine.poll_for_changes();
        let mut paths: Vec<_> = fixture
            .reports()
            .into_iter()
            .map(|report| report.path)
            .collect();
        paths.sort_by_key(|path| !path.starts_with("/proc"));
        paths
    };
    assert_eq!(tick(&mut fixture), NOTHING);

    let _open = open();
    let link = fixture.path("link").display().to_string();
    assert_eq!(tick(&mut fixture), [&*path, &*link]);
    fixture.write("w/f");
    assert_eq!(
        tick(&mut fixture),
        [format!("{path}/f"), format!("{link}/f")]
    );
    assert_eq!(tick(&mut fixture), NOTHING);
}
