//! Model-based property tests, with random file operations and config changes.
//!
//! The property: each change that fits a mask is reported under its current name, and nothing else
//! is.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};

use super::Fixture;
use crate::sys::fork::lock;
use crate::watch::os::inbox::KernelEvent;
use crate::watch::tree::NodeKind;

const CHANGES: [&str; 4] = ["create", "delete", "modify", "close_write"];

#[derive(Clone, Debug)]
struct ModelRule {
    path: &'static str,
    changes: Vec<&'static str>,
    is_recursive: bool,
    /// Excludes the `b` directly below `path`, with its contents.
    excludes_b: bool,
}

impl ModelRule {
    fn covers(&self, path: &str) -> bool {
        let depth = |path: &str| path.split('/').count();
        let mut pairs = self.path.split('/').zip(path.split('/'));
        let is_excluded = self.excludes_b && path.split('/').nth(depth(self.path)) == Some("b");
        !is_excluded
            && pairs.all(|(wanted, name)| wanted == "*" || wanted == name)
            && depth(path)
                .checked_sub(depth(self.path))
                .is_some_and(|n| n <= 1 || self.is_recursive)
    }

    fn text(&self) -> String {
        let options = if self.is_recursive {
            "recurse auto_add"
        } else {
            ""
        };
        let exclude = if self.excludes_b { "-b" } else { "" };
        format!(
            "{} {} {options} {exclude}",
            self.path,
            self.changes.join(" ")
        )
    }
}

#[derive(Clone, Debug)]
pub enum Operation {
    Mkdir(String),
    Write(String),
    Remove(String),
    Rename(String, String),
    Exchange(String, String),
    /// Exchanges or renames two of the paths that exist, picked by these indexes.
    Shuffle(Index, Index, Shuffle),
}

#[derive(Clone, Copy, Debug)]
pub enum Shuffle {
    Exchange,
    RenameOver,
    MoveInto,
}

/// Something that happens to the engine in the middle of a burst.
#[derive(Clone, Debug)]
enum Interruption {
    /// The engine handles the events so far in two reads, which may split the two events of a
    /// rename.
    Read(Index),
    /// The engine handles the events so far, and runs one batch of scans.
    Scan,
    /// The kernel drops the events from this one on.
    KernelOverflow(Index),
    /// The backlog gets this bound.
    Bound(usize),
}

impl Interruption {
    fn apply(&self, fixture: &mut Fixture) {
        let engine = &mut fixture.engine;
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
                events.push(KernelEvent::overflow());
            }
            Self::Bound(bound) => lock(&fixture.outbox).backlog.set_bound(*bound),
        }
    }
}

/// New rules, if any, and then operations whose events the engine reads all at once.
type Burst = (Option<Vec<ModelRule>>, Vec<Operation>);

fn rules() -> impl Strategy<Value = Vec<ModelRule>> {
    let paths = select(&["w", "w/a", "w/a/b", "w/*/a", "w/b"][..]);
    let rule = (
        paths,
        subsequence(&CHANGES, 1..=4),
        any::<bool>(),
        prop::bool::weighted(0.2),
    );
    let rule = rule.prop_map(|(path, changes, is_recursive, excludes_b)| ModelRule {
        path,
        changes,
        is_recursive,
        excludes_b,
    });
    prop::collection::vec(rule, 1..4)
}

pub fn operation() -> impl Strategy<Value = Operation> {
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
    path.strip_prefix(dir)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The events that one burst must cause, and those that it may cause.
#[derive(Debug, Default)]
pub struct Model {
    required: Vec<(&'static str, String)>,
    /// The changes that may be reported but need not be.
    allowed: Vec<(&'static str, String)>,
    /// The paths that a rename touched. A scan may report anything at or below them.
    renamed: Vec<String>,
}

impl Model {
    pub fn apply(&mut self, fixture: &Fixture, operation: &Operation) {
        let exists = |path: &str| fixture.path(path).exists();
        let has_parent = |path: &str| fixture.path(path).parent().unwrap().is_dir();
        match operation {
            Operation::Mkdir(path) if has_parent(path) && !exists(path) => {
                fixture.mkdir(path);
                self.require(&["create"], path);
            }
            Operation::Write(path) if has_parent(path) && !fixture.path(path).is_dir() => {
                if !exists(path) {
                    self.require(&["create"], path);
                }
                fixture.write(path);
                self.require(&["modify", "close_write"], path);
            }
            Operation::Remove(path) if exists(path) => {
                let is_old = !self.was_touched(path);
                let removed = walk(fixture, path);
                fixture.remove(path);
                self.make_optional_within(path);
                self.allowed
                    .extend(removed.into_iter().map(|path| ("delete", path)));
                if is_old {
                    self.require(&["delete"], path);
                }
            }
            Operation::Rename(from, to) if from != to => {
                let replaces_a_file = fixture.path(to).is_file() && !self.was_touched(to);
                if fs::rename(fixture.path(from), fixture.path(to)).is_ok() {
                    self.mark_renamed([from, to]);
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
                fixture.exchange(one, other);
                self.mark_renamed([one, other]);
            }
            Operation::Shuffle(one, other, how) => {
                let all = all_paths(fixture);
                let (one, other) = (one.get(&all).clone(), other.get(&all).clone());
                let operation = match how {
                    Shuffle::Exchange => Operation::Exchange(one, other),
                    // Without `w` and `out`, most later operations would have nowhere to go.
                    _ if !one.contains('/') => return,
                    Shuffle::RenameOver => Operation::Rename(one, other),
                    Shuffle::MoveInto => Operation::Rename(one, format!("{other}/a")),
                };
                self.apply(fixture, &operation);
            }
            _ => {}
        }
    }

    fn require(&mut self, changes: &[&'static str], path: &str) {
        self.required
            .extend(changes.iter().map(|&change| (change, path.to_owned())));
    }

    /// Makes the events below `dir` optional: a file that is gone again before its directory is
    /// watched cannot be seen.
    fn make_optional_within(&mut self, dir: &str) {
        let gone = self
            .required
            .extract_if(.., |(_, path)| is_within(path, dir));
        self.allowed.extend(gone);
    }

    fn mark_renamed(&mut self, paths: [&String; 2]) {
        for path in paths {
            self.make_optional_within(path);
            self.renamed.push(path.clone());
        }
    }

    fn is_renamed(&self, path: &str) -> bool {
        self.renamed.iter().any(|dir| is_within(path, dir))
    }

    fn was_touched(&self, path: &str) -> bool {
        let mut changes = self.required.iter().chain(&self.allowed);
        self.is_renamed(path) || changes.any(|(_, changed)| is_within(path, changed))
    }

    fn check(&self, rules: &[ModelRule], events: &[String]) -> Result<(), TestCaseError> {
        let is_asked = |change, path| {
            rules
                .iter()
                .any(|rule| rule.changes.contains(&change) && rule.covers(path))
        };
        let events: BTreeSet<_> = events
            .iter()
            .filter_map(|event| event.trim_end_matches('/').split_once(' '))
            .filter(|&(change, _)| change != "ignored")
            .collect();
        for (change, path) in &self.required {
            // A name that is created twice in one burst looks like one replacement.
            let is_needed =
                is_asked(*change, path) && !(*change == "create" && self.is_renamed(path));
            let is_there = events.contains(&(*change, path));
            prop_assert!(is_there || !is_needed, "no {change} {path} in {events:?}");
        }
        for (change, path) in events {
            let mut made = self.required.iter().chain(&self.allowed);
            let is_real =
                self.is_renamed(path) || made.any(|real| (real.0, &*real.1) == (change, path));
            prop_assert!(
                is_real && is_asked(change, path),
                "spurious {change} {path}"
            );
        }
        Ok(())
    }
}

/// `path` and everything below it.
pub fn walk(fixture: &Fixture, path: &str) -> Vec<String> {
    let names = fs::read_dir(fixture.path(path)).into_iter().flatten();
    let below = names.flat_map(|entry| {
        let name = entry.unwrap().file_name();
        walk(fixture, &format!("{path}/{}", name.display()))
    });
    std::iter::once(path.to_owned()).chain(below).collect()
}

fn all_paths(fixture: &Fixture) -> Vec<String> {
    let mut paths = [walk(fixture, "w"), walk(fixture, "out")].concat();
    paths.sort();
    paths
}

fn run_burst(
    fixture: &mut Fixture,
    rules: &[ModelRule],
    burst: &[Operation],
) -> Result<(), TestCaseError> {
    let mut model = Model::default();
    for operation in burst {
        model.apply(fixture, operation);
    }
    model.check(rules, &fixture.events())
}

fn texts(rules: &[ModelRule]) -> Vec<String> {
    rules.iter().map(ModelRule::text).collect()
}

/// Checks that a new file in each directory is reported, and that the watches and the tree equal
/// those of a new engine.
fn check_all_is_watched(fixture: &mut Fixture, rules: &[ModelRule]) -> Result<(), TestCaseError> {
    let probes = all_paths(fixture)
        .into_iter()
        .flat_map(|path| [format!("{path}/probe"), path]);
    run_burst(
        fixture,
        rules,
        &probes.map(Operation::Write).collect::<Vec<_>>(),
    )?;
    fixture.expire_detached_nodes();
    let mut fresh = Fixture::in_folder(fixture.folder.clone());
    fresh.configure(&texts(rules));
    prop_assert_eq!(fixture.watches(), fresh.watches());
    prop_assert_eq!(known_entries(fixture), known_entries(&fresh));
    Ok(())
}

/// Each name that the engine knows below a configured path, and whether it is a directory.
fn known_entries(fixture: &Fixture) -> BTreeSet<(PathBuf, bool)> {
    let tree = &fixture.engine.tree;
    let nodes = fixture
        .engine
        .tops
        .iter()
        .flat_map(|&top| tree.subtree(top));
    nodes
        .map(|id| &tree[id])
        .filter(|node| node.kind != NodeKind::Ancestor)
        .flat_map(|node| {
            let entries = node.entries().into_iter().flatten();
            entries.map(|(name, entry)| (node.path.join(&**name), entry.is_dir))
        })
        .collect()
}

pub const INITIAL_TREE: &str = "w/a/a/ w/a/b/a/ w/b out/a/b out/b/a/";

proptest! {
    #![proptest_config(crate::seeded(400))]

    /// Each burst is over before the engine reads its first event.
    #[test]
    fn the_events_are_those_of_the_model(mut rules in rules(), bursts in bursts()) {
        let mut fixture = Fixture::with(INITIAL_TREE);
        fixture.configure(&texts(&rules));
        for (new_rules, burst) in bursts {
            if let Some(new_rules) = new_rules {
                rules = new_rules;
                fixture.configure(&texts(&rules));
            }
            run_burst(&mut fixture, &rules, &burst)?;
        }
        check_all_is_watched(&mut fixture, &rules)?;
    }

    #[test]
    fn all_is_watched_after_a_burst_with_half_done_scans_and_overflows(
        rules in rules(),
        steps in prop::collection::vec(
            (operation(), prop::option::weighted(0.3, interruption())),
            1..40,
        ),
    ) {
        let mut fixture = Fixture::with(INITIAL_TREE);
        fixture.configure(&texts(&rules));
        for (operation, interruption) in steps {
            Model::default().apply(&fixture, &operation);
            if let Some(interruption) = interruption {
                interruption.apply(&mut fixture);
            }
        }
        fixture.events();
        Interruption::Bound(1_000_000).apply(&mut fixture);
        fixture.expire_detached_nodes();
        fixture.events();
        check_all_is_watched(&mut fixture, &rules)?;
    }
}

proptest! {
    #![proptest_config(crate::seeded(20))]

    /// Only this test lets the engine read the disk between a change and its event.
    #[test]
    fn all_is_watched_after_a_race_with_another_thread(
        rules in rules(),
        operations in prop::collection::vec(operation(), 200),
    ) {
        let mut fixture = Fixture::with(INITIAL_TREE);
        fixture.configure(&texts(&rules));
        let other = Fixture::in_folder(fixture.folder.clone());
        let writer = std::thread::spawn(move || {
            for operation in &operations {
                Model::default().apply(&other, operation);
            }
        });
        while !writer.is_finished() {
            fixture.events();
        }
        writer.join().unwrap();
        fixture.events();
        fixture.expire_detached_nodes();
        fixture.events();
        check_all_is_watched(&mut fixture, &rules)?;
    }
}
