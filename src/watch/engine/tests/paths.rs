//! A configured path means whatever is at that path now.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;

use super::{NOTHING, Rig};

#[test]
fn a_file_that_is_replaced_by_rename_is_modified_and_still_watched() {
    for change in ["modify", "close_write"] {
        let mut rig = Rig::with("etc/shadow").watching(&[&format!("etc/shadow {change}")]);
        let changed = format!("{change} etc/shadow");
        for _ in 0..3 {
            let _in_use = File::open(rig.path("etc/shadow")).unwrap();
            rig.write("etc/shadow+");
            rig.rename("etc/shadow+", "etc/shadow");
            assert_eq!(rig.events(), ["ignored etc/shadow", &changed]);
        }
        rig.write("etc/shadow");
        assert_eq!(rig.events(), [changed]);
        assert_eq!(rig.watches(), 2);
    }
}

#[test]
fn an_editors_backup_is_not_the_file() {
    let mut rig = Rig::with("f").watching(&["f modify close_write move_self"]);
    rig.rename("f", "f~");
    rig.write("f");
    let saved = ["move_self f", "ignored f", "modify f", "close_write f"];
    assert_eq!(rig.events(), saved);
    rig.write("f~");
    rig.remove("f~");
    assert_eq!(rig.events(), NOTHING);
}

#[test]
fn a_new_file_is_not_closed_before_its_writer_closes_it() {
    let mut rig = Rig::with("").watching(&["f create close_write"]);
    let mut file = File::create(rig.path("f")).unwrap();
    file.write_all(b"half").unwrap();
    assert_eq!(rig.events(), ["create f"]);
    drop(file);
    assert_eq!(rig.events(), ["close_write f"]);
}

#[test]
fn a_path_appears_with_its_parents_and_goes_with_them() {
    let mut rig = Rig::with("").watching(&["a/b/f"]);
    for _ in 0..2 {
        rig.mkdir("a/b");
        rig.write("a/b/f");
        assert_eq!(rig.events(), ["create a/b/f", "modify a/b/f"]);
        rig.remove("a");
        assert_eq!(rig.events(), ["delete a/b/f", "ignored a/b/f"]);
    }
    assert_eq!(rig.watches(), 0);
}

#[test]
fn a_file_does_not_follow_its_renamed_parent() {
    let mut rig = Rig::with("a/f").watching(&["a/f modify"]);
    rig.rename("a", "b");
    rig.write("b/f");
    assert_eq!(rig.events(), ["ignored a/f"]);
}

#[test]
fn a_write_through_another_hard_link_counts() {
    let mut rig = Rig::with("f other/").watching(&["f"]);
    fs::hard_link(rig.path("f"), rig.path("other/g")).unwrap();
    rig.write("other/g");
    rig.remove("other/g");
    assert_eq!(rig.events(), ["modify f"]);
}

#[test]
fn a_link_is_followed_to_where_it_points_now() {
    let rig = Rig::with("v1/f v2/f");
    rig.link("data", "v1");
    rig.link("f", "data/f");
    let mut rig = rig.watching(&["f modify"]);
    rig.link("data", "v2");
    assert_eq!(rig.events(), ["ignored f", "modify f"]);
    rig.write("v1/f");
    assert_eq!(rig.events(), NOTHING);
    rig.write("v2/new");
    rig.rename("v2/new", "v2/f");
    assert_eq!(rig.events(), ["ignored f", "modify f"]);
    rig.write("v2/f");
    assert_eq!(rig.events(), ["modify f"]);
}

#[test]
fn a_linked_root_is_walked_and_links_inside_it_are_not() {
    let rig = Rig::with("v1/sub/ v2/sub/old elsewhere/");
    rig.link("v2/out", "../elsewhere");
    rig.link("current", "v1");
    let mut rig = rig.watching(&["current modify recurse auto_add"]);
    rig.link("current", "v2");
    for path in ["v1/sub/f", "v2/sub/f", "elsewhere/f"] {
        rig.write(path);
    }
    assert_eq!(rig.events(), ["ignored current", "modify current/sub/f"]);
}

#[test]
fn a_loop_of_links_is_watched_until_it_is_mended() {
    let rig = Rig::with("f");
    rig.link("a", "b");
    rig.link("b", "a");
    let mut rig = rig.watching(&["a create"]);
    rig.link("b", "f");
    assert_eq!(rig.events(), ["create a"]);
}

#[test]
fn dont_follow_watches_the_link_and_onlydir_no_file() {
    let rig = Rig::with("f");
    rig.link("link", "f");
    let mut rig = rig.watching(&["link dont_follow", "f onlydir"]);
    rig.write("f");
    rig.remove("f");
    rig.remove("link");
    assert_eq!(rig.events(), ["delete link", "ignored link"]);
}

#[test]
fn an_exchange_leaves_the_path_watched() {
    for (one, other) in [("live", "next"), ("next", "live")] {
        let mut rig = Rig::with("live/f next/f").watching(&["live modify"]);
        rig.exchange(one, other);
        rig.events();
        rig.write("next/f");
        rig.write("live/f");
        assert_eq!(rig.events(), ["modify live/f"]);
    }
}

#[test]
fn a_wildcard_takes_in_later_matches() {
    let mut rig = Rig::with("a/old.conf a/x.txt").watching(&["*/*.conf modify"]);
    rig.mkdir("b");
    for path in ["a/old.conf", "a/x.txt", "a/.hidden.conf", "b/new.conf"] {
        rig.write(path);
    }
    assert_eq!(rig.events(), ["modify a/old.conf", "modify b/new.conf"]);
}

#[test]
fn a_name_that_exists_is_no_wildcard() {
    let mut rig = Rig::with("f[1] f1").watching(&["f[1] modify"]);
    rig.write("f1");
    rig.write("f[1]");
    assert_eq!(rig.events(), ["modify f[1]"]);
}

#[test]
fn the_tag_is_the_directory_or_else_the_watched_file() {
    let mut rig = Rig::with("d/f").watching(&["d/ modify", "d/f modify"]);
    rig.write("d/f");
    let tags: Vec<_> = rig.reports().into_iter().map(|it| it.tag).collect();
    assert_eq!(
        tags,
        ["d", "d/f"].map(|it| rig.path(it).display().to_string())
    );
}

#[test]
fn a_replacement_that_is_gone_again_is_still_reported() {
    let mut rig = Rig::with("f new").watching(&["f"]);
    rig.rename("new", "f");
    rig.remove("f");
    assert_eq!(rig.events(), ["ignored f", "modify f", "delete f"]);
}

/// A name in `/proc` comes as one that another host makes on a network file system: with no event.
#[test]
fn a_path_that_comes_with_no_event_is_found() {
    let rig = Rig::with("w/");
    let folder = File::open(rig.path("w")).unwrap();
    // Above the numbers that other tests get.
    let open = || rustix::io::fcntl_dupfd_cloexec(&folder, 900).unwrap();
    let path = format!("/proc/self/fd/{}", open().as_raw_fd());
    rig.link("link", &path);
    let mut rig = rig.watching(&[&format!("{path} create"), "link create"]);
    let tick = |rig: &mut Rig| {
        rig.engine.look_around();
        let mut paths: Vec<_> = rig.reports().into_iter().map(|it| it.path).collect();
        paths.sort_by_key(|it| !it.starts_with("/proc"));
        paths
    };
    assert_eq!(tick(&mut rig), NOTHING);

    let _open = open();
    let link = rig.path("link").display().to_string();
    assert_eq!(tick(&mut rig), [&*path, &*link]);
    rig.write("w/f");
    assert_eq!(tick(&mut rig), [format!("{path}/f"), format!("{link}/f")]);
    assert_eq!(tick(&mut rig), NOTHING);
}
