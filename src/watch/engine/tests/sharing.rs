//! Several beacons on one inotify instance.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Fixture, NOTHING};
use crate::sys::fork::lock;
use crate::watch::os::instances::Instances;

/// One fixture for each rule, all in the same folder and on the same instance.
fn sharing<const N: usize>(paths: &str, rules: [&str; N]) -> [Fixture; N] {
    let folder = Fixture::with(paths).folder;
    let instances = Instances::new(1, 1).unwrap();
    rules.map(|rule| Fixture::sharing(Arc::clone(&folder), &instances).watching(&[rule]))
}

#[test]
fn each_beacon_has_its_own_mask_and_outlives_the_other() {
    let [mut creates, mut deletes] = sharing("w/", ["w create", "w delete"]);
    creates.write("w/a");
    creates.remove("w/a");
    assert_eq!(creates.events(), ["create w/a"]);
    assert_eq!(deletes.events(), ["delete w/a"]);
    drop(deletes);
    creates.write("w/b");
    assert_eq!(creates.events(), ["create w/b"]);
    assert_eq!(creates.watches(), 1);
}

#[test]
fn a_beacon_that_ends_leaves_no_watch() {
    let [small, large] = sharing("v/ w/a/b/", ["v", "w recurse"]);
    assert_eq!(small.watches(), 4);
    drop(large);
    assert_eq!(small.watches(), 1);
}

#[test]
fn a_new_beacon_gets_no_event_from_before_its_start() {
    let instances = Instances::new(1, 1).unwrap();
    let mut old = Fixture::sharing(Fixture::with("w/a").folder, &instances).watching(&["w"]);
    let mut new = Fixture::sharing(Arc::clone(&old.folder), &instances);
    new.set_rules(&["w"]);
    old.write("w/a");
    new.engine.run_scan_batch();
    assert_eq!(new.events(), NOTHING);
    assert_eq!(old.events(), ["modify w/a"]);
}

#[test]
fn a_flooded_beacon_that_is_stuck_overflows_alone() {
    let [mut stuck, mut calm] = sharing("w/a w/b w/calm", ["w modify", "w/calm modify"]);
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let files = ["w/a", "w/b"].map(|path| fs::File::create(stuck.path(path)).unwrap());
    for _ in 0..9 {
        for index in 0..limit.trim().parse::<usize>().unwrap() / 2 {
            files[index % 2].set_len(0).unwrap();
        }
        calm.write("w/calm");
        calm.engine.read();
        assert_eq!(calm.engine.unhandled.events.len(), 1);
        assert_eq!(calm.events(), ["modify w/calm"]);
    }
    stuck.engine.advance(0);
    assert_eq!(lock(&stuck.outbox).overflows, 1);
}

#[test]
fn an_overflow_of_the_shared_queue_is_repaired_in_every_beacon() {
    let [flooded, mut calm] = sharing("w/a w/b v/", ["w modify", "v create"]);
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let files = ["w/a", "w/b"].map(|path| fs::File::create(calm.path(path)).unwrap());
    for index in 0..=limit.trim().parse::<usize>().unwrap() {
        files[index % 2].set_len(0).unwrap();
    }
    flooded.write("v/new");
    assert_eq!(calm.events(), ["q_overflow v", "create v/new"]);
}

#[test]
fn a_watch_survives_another_beacon_that_keeps_adding_and_removing_it() {
    let [mut restless, mut steady] = sharing("v/ w/", ["v create", "v create"]);
    let is_done = AtomicBool::new(false);
    let missed = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                restless.configure(&["w create"]);
                restless.configure(&["v create"]);
            }
        });
        let missed = (0..200).find(|number| {
            steady.configure(&["w create"]);
            steady.write(&format!("w/{number}"));
            let events = steady.events();
            steady.configure(&["v create"]);
            events != [format!("create w/{number}")]
        });
        is_done.store(true, Ordering::Relaxed);
        missed
    });
    assert_eq!(missed, None);
}
