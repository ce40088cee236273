//! Random file operations and config changes, held to the rule: each change that fits a mask is
//! reported under its present name, and nothing else is.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use inotify::EventMask;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};

use super::Rig;
use crate::sys::fork::lock;
use crate::watch::kernel::KernelEvent;
use crate::watch::tree::Role;

const CHANGES: [&str; 4] = ["create", "delete", "modify", "close_write"];

#[derive(Clone, Debug)]
struct ModelRule {
    path: &'static str,
    changes: Vec<&'static str>,
    is_deep: bool,
    /// Excludes the `b` right below `path`, with all in it.
    excludes_b: bool,
}

impl ModelRule {
    fn covers(&self, path: &str) -> bool {
        let depth = |path: &str| path.split('/').count();
        let mut pairs = self.path.split('/').zip(path.split('/'));
        let is_excluded = self.excludes_b && path.split('/').nth(depth(self.path)) == Some("b");
        !is_excluded
            && pairs.all(|(wanted, name)| wanted == "*" || wanted == name)
            && (depth(path).checked_sub(depth(self.path))).is_some_and(|n| n <= 1 || self.is_deep)
    }

    fn text(&self) -> String {
        let options = if self.is_deep { "recurse auto_add" } else { "" };
        let exclude = if self.excludes_b { "-b" } else { "" };
        format!(
            "{} {} {options} {exclude}",
            self.path,
            self.changes.join(" ")
        )
    }
}

#[derive(Clone, Debug)]
enum Operation {
    Mkdir(String),
    Write(String),
    Remove(String),
    Rename(String, String),
    Exchange(String, String),
    /// Exchanges or renames two of the paths that exist, picked by these indexes.
    Shuffle(Index, Index, Shuffle),
}

#[derive(Clone, Copy, Debug)]
enum Shuffle {
    Exchange,
    RenameOver,
    MoveInto,
}

/// What the engine gets to do in the midst of a burst.
#[derive(Clone, Debug)]
enum Interruption {
    /// It handles the events so far in two reads, which may part the halves of a rename.
    Read(Index),
    /// It handles the events so far, and makes one batch of scans.
    Scan,
    /// The kernel drops the events from this one on.
    KernelOverflow(Index),
    /// The backlog gets this bound.
    Bound(usize),
}

impl Interruption {
    fn apply(&self, rig: &mut Rig) {
        let engine = &mut rig.engine;
        engine.read();
        let events = &mut engine.unhandled.events;
        match self {
            Self::Read(index) => {
                let rest = events.split_off(index.index(events.len() + 1));
                let emptied_at = engine.unhandled.emptied_at.take();
                engine.handle_events();
                (engine.unhandled.events, engine.unhandled.emptied_at) = (rest, emptied_at);
                engine.handle_events();
            }
            Self::Scan => engine.advance(1),
            Self::KernelOverflow(index) => {
                events.truncate(index.index(events.len() + 1));
                events.push(KernelEvent {
                    watch: -1,
                    change: EventMask::Q_OVERFLOW,
                    cookie: 0,
                    name: Box::default(),
                });
            }
            Self::Bound(bound) => lock(&rig.outbox).backlog.set_bound(*bound),
        }
    }
}

/// Operations that the engine hears of all at once, under these rules if there are new ones.
type Burst = (Option<Vec<ModelRule>>, Vec<Operation>);

fn rules() -> impl Strategy<Value = Vec<ModelRule>> {
    let paths = select(&["w", "w/a", "w/a/b", "w/*/a", "w/b"][..]);
    let rule = (
        paths,
        subsequence(&CHANGES, 1..=4),
        any::<bool>(),
        prop::bool::weighted(0.2),
    );
    let rule = rule.prop_map(|(path, changes, is_deep, excludes_b)| ModelRule {
        path,
        changes,
        is_deep,
        excludes_b,
    });
    prop::collection::vec(rule, 1..4)
}

fn operation() -> impl Strategy<Value = Operation> {
    let path = || "(w|w|w|out)(/[ab]){1,3}";
    let shuffle = prop_oneof![
        3 => Just(Shuffle::Exchange),
        1 => Just(Shuffle::RenameOver),
        2 => Just(Shuffle::MoveInto),
    ];
    prop_oneof![
        5 => path().prop_map(Operation::Mkdir),
        5 => path().prop_map(Operation::Write),
        1 => path().prop_map(Operation::Remove),
        4 => (path(), path()).prop_map(|(from, to)| Operation::Rename(from, to)),
        1 => (path(), path()).prop_map(|(one, other)| Operation::Exchange(one, other)),
        6 => (any::<[Index; 2]>(), shuffle)
            .prop_map(|([one, other], how)| Operation::Shuffle(one, other, how)),
    ]
}

fn interruption() -> impl Strategy<Value = Interruption> {
    prop_oneof![
        3 => any::<Index>().prop_map(Interruption::Read),
        6 => Just(Interruption::Scan),
        2 => any::<Index>().prop_map(Interruption::KernelOverflow),
        1 => (1..8_usize).prop_map(Interruption::Bound),
    ]
}

fn bursts() -> impl Strategy<Value = Vec<Burst>> {
    let burst = (
        prop::option::weighted(0.15, rules()),
        prop::collection::vec(operation(), 1..8),
    );
    prop::collection::vec(burst, 1..16)
}

fn is_within(path: &str, dir: &str) -> bool {
    (path.strip_prefix(dir)).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// What one burst must and may lead to.
#[derive(Debug, Default)]
struct Model {
    required: Vec<(&'static str, String)>,
    /// The changes that may be reported besides.
    excused: Vec<(&'static str, String)>,
    /// After a rename, a look at these may find what it put there.
    upset: Vec<String>,
}

impl Model {
    fn apply(&mut self, rig: &Rig, operation: &Operation) {
        let exists = |path: &str| rig.path(path).exists();
        let has_room = |path: &str| rig.path(path).parent().unwrap().is_dir();
        match operation {
            Operation::Mkdir(path) if has_room(path) && !exists(path) => {
                rig.mkdir(path);
                self.require(&["create"], path);
            }
            Operation::Write(path) if has_room(path) && !rig.path(path).is_dir() => {
                if !exists(path) {
                    self.require(&["create"], path);
                }
                rig.write(path);
                self.require(&["modify", "close_write"], path);
            }
            Operation::Remove(path) if exists(path) => {
                let is_old = !self.was_touched(path);
                let doomed = walk(rig, path);
                rig.remove(path);
                self.excuse_within(path);
                (self.excused).extend(doomed.into_iter().map(|path| ("delete", path)));
                if is_old {
                    self.require(&["delete"], path);
                }
            }
            Operation::Rename(from, to) if from != to => {
                let replaces_a_file = rig.path(to).is_file() && !self.was_touched(to);
                if fs::rename(rig.path(from), rig.path(to)).is_ok() {
                    self.upset([from, to]);
                    if replaces_a_file {
                        self.require(&["modify", "close_write"], to);
                    }
                }
            }
            Operation::Exchange(one, other)
                if exists(one)
                    && exists(other)
                    && !is_within(one, other)
                    && !is_within(other, one) =>
            {
                rig.exchange(one, other);
                self.upset([one, other]);
            }
            Operation::Shuffle(one, other, how) => {
                let all = everything(rig);
                let (one, other) = (one.get(&all).clone(), other.get(&all).clone());
                let operation = match how {
                    Shuffle::Exchange => Operation::Exchange(one, other),
                    // Without `w` and `out`, most later operations would have nowhere to go.
                    _ if !one.contains('/') => return,
                    Shuffle::RenameOver => Operation::Rename(one, other),
                    Shuffle::MoveInto => Operation::Rename(one, format!("{other}/a")),
                };
                self.apply(rig, &operation);
            }
            _ => {}
        }
    }

    fn require(&mut self, changes: &[&'static str], path: &str) {
        (self.required).extend(changes.iter().map(|&change| (change, path.to_owned())));
    }

    /// What has gone again before its directory had a watch cannot be known.
    fn excuse_within(&mut self, dir: &str) {
        let gone = (self.required).extract_if(.., |(_, path)| is_within(path, dir));
        self.excused.extend(gone);
    }

    fn upset(&mut self, paths: [&String; 2]) {
        for path in paths {
            self.excuse_within(path);
            self.upset.push(path.clone());
        }
    }

    fn is_upset(&self, path: &str) -> bool {
        self.upset.iter().any(|dir| is_within(path, dir))
    }

    fn was_touched(&self, path: &str) -> bool {
        let mut changes = self.required.iter().chain(&self.excused);
        self.is_upset(path) || changes.any(|(_, changed)| is_within(path, changed))
    }

    fn check(&self, rules: &[ModelRule], events: &[String]) -> Result<(), TestCaseError> {
        let is_asked = |change, path| {
            (rules.iter()).any(|rule| rule.changes.contains(&change) && rule.covers(path))
        };
        let events: BTreeSet<_> = (events.iter())
            .filter_map(|event| event.trim_end_matches('/').split_once(' '))
            .filter(|&(change, _)| change != "ignored")
            .collect();
        for (change, path) in &self.required {
            // To a watch, a name that is taken twice in one burst was only replaced.
            let is_needed =
                is_asked(*change, path) && !(*change == "create" && self.is_upset(path));
            let is_there = events.contains(&(*change, path));
            prop_assert!(is_there || !is_needed, "no {change} {path} in {events:?}");
        }
        for (change, path) in events {
            let mut made = self.required.iter().chain(&self.excused);
            let is_real = self.is_upset(path) || made.any(|it| (it.0, &*it.1) == (change, path));
            prop_assert!(
                is_real && is_asked(change, path),
                "spurious {change} {path}"
            );
        }
        Ok(())
    }
}

/// `path` and all below it.
fn walk(rig: &Rig, path: &str) -> Vec<String> {
    let names = fs::read_dir(rig.path(path)).into_iter().flatten();
    let below = names.flat_map(|entry| {
        let name = entry.unwrap().file_name();
        walk(rig, &format!("{path}/{}", name.display()))
    });
    std::iter::once(path.to_owned()).chain(below).collect()
}

fn everything(rig: &Rig) -> Vec<String> {
    let mut paths = [walk(rig, "w"), walk(rig, "out")].concat();
    paths.sort();
    paths
}

fn play(rig: &mut Rig, rules: &[ModelRule], burst: &[Operation]) -> Result<(), TestCaseError> {
    let mut model = Model::default();
    for operation in burst {
        model.apply(rig, operation);
    }
    model.check(rules, &rig.events())
}

fn texts(rules: &[ModelRule]) -> Vec<String> {
    rules.iter().map(ModelRule::text).collect()
}

/// Whatever came before, a new file in each directory is reported, and no watch is left over.
fn check_all_is_watched(rig: &mut Rig, rules: &[ModelRule]) -> Result<(), TestCaseError> {
    let probes = (everything(rig).into_iter()).flat_map(|path| [format!("{path}/probe"), path]);
    play(
        rig,
        rules,
        &probes.map(Operation::Write).collect::<Vec<_>>(),
    )?;
    rig.let_detached_nodes_expire();
    let mut fresh = Rig::in_folder(rig.folder.clone());
    fresh.configure(&texts(rules));
    prop_assert_eq!(rig.watches(), fresh.watches());
    prop_assert_eq!(remembered(rig), remembered(&fresh));
    Ok(())
}

/// Each name that the engine knows below a configured path, and whether it is a directory.
fn remembered(rig: &Rig) -> BTreeSet<(PathBuf, bool)> {
    let tree = &rig.engine.tree;
    let nodes = (rig.engine.tops.iter()).flat_map(|&top| tree.subtree(top));
    (nodes
        .map(|id| &tree[id])
        .filter(|node| node.role != Role::Step))
    .flat_map(|node| {
        let entries = node.entries().into_iter().flatten();
        entries.map(|(name, entry)| (node.path.join(&**name), entry.is_dir))
    })
    .collect()
}

const START: &str = "w/a/a/ w/a/b/a/ w/b out/a/b out/b/a/";

proptest! {
    #![proptest_config(crate::seeded(400))]

    /// Each burst is over before the engine reads its first event.
    #[test]
    fn the_events_are_those_of_the_model(mut rules in rules(), bursts in bursts()) {
        let mut rig = Rig::with(START);
        rig.configure(&texts(&rules));
        for (new_rules, burst) in bursts {
            if let Some(new_rules) = new_rules {
                rules = new_rules;
                rig.configure(&texts(&rules));
            }
            play(&mut rig, &rules, &burst)?;
        }
        check_all_is_watched(&mut rig, &rules)?;
    }

    #[test]
    fn all_is_watched_after_a_burst_with_half_done_scans_and_overflows(
        rules in rules(),
        steps in prop::collection::vec(
            (operation(), prop::option::weighted(0.3, interruption())),
            1..40,
        ),
    ) {
        let mut rig = Rig::with(START);
        rig.configure(&texts(&rules));
        for (operation, interruption) in steps {
            Model::default().apply(&rig, &operation);
            if let Some(interruption) = interruption {
                interruption.apply(&mut rig);
            }
        }
        rig.events();
        Interruption::Bound(1_000_000).apply(&mut rig);
        rig.let_detached_nodes_expire();
        rig.events();
        check_all_is_watched(&mut rig, &rules)?;
    }
}

proptest! {
    #![proptest_config(crate::seeded(20))]

    /// Only here can the engine look at the disk between a change and its event.
    #[test]
    fn all_is_watched_after_a_race_with_another_thread(
        rules in rules(),
        operations in prop::collection::vec(operation(), 200),
    ) {
        let mut rig = Rig::with(START);
        rig.configure(&texts(&rules));
        let other = Rig::in_folder(rig.folder.clone());
        let changer = std::thread::spawn(move || {
            for operation in &operations {
                Model::default().apply(&other, operation);
            }
        });
        while !changer.is_finished() {
            rig.events();
        }
        changer.join().unwrap();
        rig.events();
        rig.let_detached_nodes_expire();
        rig.events();
        check_all_is_watched(&mut rig, &rules)?;
    }
}
