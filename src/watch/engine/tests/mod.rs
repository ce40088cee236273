//! Tests of the engine on the real kernel, but without the worker. The engine reads no event
//! until a test advances it, which is the worst case of each race.

mod catch_up;
mod load;
mod model;
mod paths;
mod renames;
mod sharing;
mod trees;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::TempDir;

use super::Engine;
use crate::sys::fork::lock;
use crate::watch::os::disk::FileTime;
use crate::watch::os::instances::{Group, Instances};
use crate::watch::queue::outbox::Outbox;
use crate::watch::{ByteBudget, Options, Report, Rule};

const NOTHING: [&str; 0] = [];

/// An engine and a temporary folder. All paths are relative to the folder.
struct Fixture {
    folder: Arc<TempDir>,
    outbox: Arc<Mutex<Outbox>>,
    engine: Engine,
    job_folder: Option<PathBuf>,
}

impl Fixture {
    /// Starts with `paths` in place. Those that end in a slash are directories.
    fn with(paths: &str) -> Self {
        let fixture = Self::in_folder(Arc::new(tempfile::tempdir().unwrap()));
        for path in paths.split_whitespace() {
            fixture.mkdir(&path[..path.rfind('/').unwrap_or(0)]);
            if !path.ends_with('/') {
                fixture.write(path);
            }
        }
        fixture
    }

    fn in_folder(folder: Arc<TempDir>) -> Self {
        Self::sharing(folder, &Instances::new(1, 1).unwrap())
    }

    fn sharing(folder: Arc<TempDir>, instances: &Arc<Instances>) -> Self {
        let waker = Waker::noop();
        let lease = instances.lease(Group::Directories, waker.clone()).unwrap();
        let outbox = Arc::<Mutex<Outbox>>::default();
        lock(&outbox).backlog.set_bound(1_000_000);
        Self {
            folder,
            engine: Engine::new(Arc::clone(&outbox), lease, waker.clone()),
            outbox,
            job_folder: None,
        }
    }

    /// Each rule is a path and then words: mask names, options, and `-PREFIX` for an exclude.
    fn configure<S: AsRef<str>>(&mut self, rules: &[S]) {
        self.set_rules(rules);
        self.engine.advance(usize::MAX);
    }

    /// Like [`Self::configure`], but runs no scan.
    fn set_rules<S: AsRef<str>>(&mut self, rules: &[S]) {
        let rules = rules.iter().map(|rule| {
            let mut words = rule.as_ref().split_whitespace();
            let mut options = Options {
                path: self.path(words.next().unwrap()),
                ..Options::default()
            };
            for word in words {
                match (word, word.strip_prefix('-')) {
                    ("recurse", _) => options.recurse = true,
                    ("auto_add", _) => options.auto_add = true,
                    ("catch_up", _) => options.audit.catch_up = true,
                    (_, Some(exclude)) => options.exclude.push(exclude.into()),
                    _ => options.mask.push(word.into()),
                }
            }
            Rule::new(&options).unwrap()
        });
        let rules: Vec<_> = rules.collect();
        self.engine.configure(&rules, self.job_folder.as_deref());
    }

    /// Configures the engine, after making sure that existing files have older timestamps than
    /// later changes.
    fn watching(mut self, rules: &[&str]) -> Self {
        wait_for_clock_to_advance();
        self.configure(rules);
        self
    }

    fn reports(&mut self) -> Vec<Report> {
        let mut reports = Vec::new();
        loop {
            self.engine.advance(usize::MAX);
            let mut outbox = lock(&self.outbox);
            outbox.backlog.mark_due();
            match outbox.take(ByteBudget::ALL).0 {
                more if more.is_empty() => return reports,
                more => reports.extend(more),
            }
        }
    }

    /// Runs the two ticks after which a detached node is dropped.
    fn expire_detached_nodes(&mut self) {
        self.engine.poll_for_changes();
        self.engine.poll_for_changes();
    }

    /// The events so far, such as `create w/a`, or `create w/a/` for a directory.
    fn events(&mut self) -> Vec<String> {
        let skip = self.folder.path().as_os_str().len() + 1;
        let line = |report: Report| {
            let (change, is_dir) = match report.change.strip_suffix("|IN_ISDIR") {
                Some(change) => (change, "/"),
                None => (&*report.change, ""),
            };
            let change = change["IN_".len()..].to_lowercase();
            format!("{change} {}{is_dir}", &report.path[skip..])
        };
        self.reports().into_iter().map(line).collect()
    }

    /// The number of watches by the kernel's count, without those on the folder and its ancestors.
    fn watches(&self) -> usize {
        let above = self.folder.path().ancestors().count();
        self.engine.inotify.count_in_kernel().saturating_sub(above)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path)
    }

    fn mkdir(&self, path: &str) {
        fs::create_dir_all(self.path(path)).unwrap();
    }

    fn write(&self, path: &str) {
        let mut options = OpenOptions::new();
        let file = options.append(true).create(true).open(self.path(path));
        file.unwrap().write_all(b"x").unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn exchange(&self, one: &str, other: &str) {
        let (one, other) = (self.path(one), self.path(other));
        renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE).unwrap();
    }

    fn remove(&self, path: &str) {
        let path = self.path(path);
        fs::remove_file(&path)
            .or_else(|_| fs::remove_dir_all(&path))
            .unwrap();
    }

    /// Points `link` at `target` in one step, as `ln -sfn` does.
    fn link(&self, link: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path("new-link")).unwrap();
        self.rename("new-link", link);
    }
}

/// Waits until the coarse clock is past every existing timestamp. A timestamp can be ahead of that
/// clock, but by less than one clock tick.
fn wait_for_clock_to_advance() {
    for _ in 0..2 {
        let before = FileTime::now();
        while FileTime::now() == before {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
