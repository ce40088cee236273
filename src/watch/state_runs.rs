//! Which state runs are going on, for `disable_during_state_run`.
//!
//! Each of Salt's jobs keeps a file in the minion's `proc` folder while it runs. The beacon watches
//! that folder with the inotify instance that watches its paths, so the start and the end of a run
//! have their exact places among the changes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use inotify::EventMask;

use super::disk;
use super::job_file::state_run_pid;

#[derive(Debug)]
pub struct StateRuns {
    folder: PathBuf,
    /// The process of each run, by the name of its file.
    running: HashMap<Box<OsStr>, u64>,
    has_seen_one: bool,
    /// Salt knows of a run that the folder did not show us.
    is_told: bool,
}

impl StateRuns {
    pub const CHANGES: EventMask = EventMask::CLOSE_WRITE
        .union(EventMask::DELETE)
        .union(EventMask::MOVED_FROM)
        .union(EventMask::MOVED_TO);

    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            running: HashMap::new(),
            has_seen_one: false,
            is_told: false,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn any(&self) -> bool {
        self.is_told || !self.running.is_empty()
    }

    /// Takes Salt's word, unless it speaks of a run whose true bounds we know.
    pub fn tell(&mut self, is_running: bool) {
        self.is_told = is_running && !self.has_seen_one;
        self.has_seen_one = !self.running.is_empty();
    }

    pub fn read_folder(&mut self) {
        self.running.clear();
        for job in disk::list(&self.folder, true).unwrap_or_default() {
            self.notice(EventMask::CLOSE_WRITE, &job.name);
        }
    }

    pub fn notice(&mut self, change: EventMask, name: &OsStr) {
        if change.intersects(EventMask::DELETE | EventMask::MOVED_FROM) {
            self.running.remove(name);
        } else if change.intersects(Self::CHANGES)
            && let Ok(job) = fs::read(self.folder.join(name))
            && let Some(pid) = state_run_pid(&job)
        {
            self.running.insert(name.into(), pid);
            self.has_seen_one = true;
            self.is_told = false;
            self.forget_dead();
        }
    }

    /// Forgets the runs that were killed. One that ended well took its file along, and keeps
    /// its place until the event that says so has its turn.
    pub fn forget_dead(&mut self) {
        (self.running).retain(|name, pid| is_salt(*pid) || !self.folder.join(&**name).exists());
    }
}

/// Whether `pid` is alive and not reused, by the test that Salt applies.
fn is_salt(pid: u64) -> bool {
    pid == u64::from(std::process::id())
        || fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|command| command.windows(4).any(|word| word == b"salt"))
}
