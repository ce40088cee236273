//! The engine on the real kernel, but with no thread: it hears nothing until a test lets it, which
//! is the worst case of each race.

mod load;
mod model;
mod paths;
mod renames;
mod trees;

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::TempDir;

use super::Engine;
use crate::sys::fork::lock;
use crate::watch::disk::Moment;
use crate::watch::outbox::Outbox;
use crate::watch::{Budget, Options, Report, Rule};

const NOTHING: [&str; 0] = [];

/// An engine and a folder. All paths are relative to the folder.
struct Rig {
    folder: Arc<TempDir>,
    outbox: Arc<Mutex<Outbox>>,
    engine: Engine,
    job_folder: Option<PathBuf>,
}

impl Rig {
    /// Starts with `paths` in place. Those that end in a slash are directories.
    fn with(paths: &str) -> Self {
        let rig = Self::in_folder(Arc::new(tempfile::tempdir().unwrap()));
        for path in paths.split_whitespace() {
            rig.mkdir(&path[..path.rfind('/').unwrap_or(0)]);
            if !path.ends_with('/') {
                rig.write(path);
            }
        }
        rig
    }

    fn in_folder(folder: Arc<TempDir>) -> Self {
        let outbox = Arc::<Mutex<Outbox>>::default();
        lock(&outbox).backlog.set_bound(1_000_000);
        Self {
            folder,
            engine: Engine::new(Arc::clone(&outbox)).unwrap(),
            outbox,
            job_folder: None,
        }
    }

    /// Each rule is a path and then words: mask names, options, and `-PREFIX` for an exclude.
    fn configure<S: AsRef<str>>(&mut self, rules: &[S]) {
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
                    (_, Some(exclude)) => options.exclude.push(exclude.into()),
                    _ => options.mask.push(word.into()),
                }
            }
            Rule::new(&options).unwrap()
        });
        let rules: Vec<_> = rules.collect();
        self.engine.configure(&rules, self.job_folder.as_deref());
        self.engine.advance(usize::MAX);
    }

    /// Configures, with all that is there now stamped as older than what follows.
    fn watching(mut self, rules: &[&str]) -> Self {
        let_the_clock_move();
        self.configure(rules);
        self
    }

    fn reports(&mut self) -> Vec<Report> {
        let mut reports = Vec::new();
        loop {
            self.engine.advance(usize::MAX);
            let mut outbox = lock(&self.outbox);
            outbox.backlog.fall_due();
            match outbox.take(Budget::ALL).0 {
                more if more.is_empty() => return reports,
                more => reports.extend(more),
            }
        }
    }

    /// Lets as many ticks pass as a node can wait for an event that does not come.
    fn let_detached_nodes_expire(&mut self) {
        self.engine.look_around();
        self.engine.look_around();
    }

    /// Such as `create w/a`, or `create w/a/` for a directory.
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

    /// The kernel's own count, less the watches above the folder.
    fn watches(&self) -> usize {
        let descriptor = self.engine.as_fd().as_raw_fd();
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).unwrap();
        let above = self.folder.path().ancestors().count();
        info.matches("inotify wd:").count().saturating_sub(above)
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
        (fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))).unwrap();
    }

    /// Points `link` at `target` in one step, as `ln -sfn` does.
    fn link(&self, link: &str, target: &str) {
        std::os::unix::fs::symlink(target, self.path("new-link")).unwrap();
        self.rename("new-link", link);
    }
}

/// A file's stamp can be ahead of the coarse clock, but by less than one of its steps.
fn let_the_clock_move() {
    for _ in 0..2 {
        let before = Moment::now();
        while Moment::now() == before {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}
