//! Tracks the running state jobs, for `disable_during_state_run`.
//!
//! Each Salt job keeps a file in the minion's `proc` folder while it runs. The beacon watches that
//! folder with the same inotify instance as its paths, so the start and the end of a state run
//! arrive in exact order with the file changes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use inotify::EventMask;

use super::job_file::state_run_pid;
use super::os::disk;

#[derive(Debug)]
pub struct StateRuns {
    folder: PathBuf,
    /// The pid of each state run, by the name of its job file.
    running: HashMap<Box<OsStr>, u64>,
    /// A state run has been in the folder at some time since Salt's last report.
    has_seen_run: bool,
    /// Salt reports a state run that we did not see in the folder.
    is_reported_by_salt: bool,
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
            has_seen_run: false,
            is_reported_by_salt: false,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn is_any_running(&self) -> bool {
        self.is_reported_by_salt || !self.running.is_empty()
    }

    /// Records Salt's own view of whether a state run is active. It is ignored for a run that we
    /// saw in the folder, whose exact start and end we know.
    pub fn set_reported_by_salt(&mut self, is_running: bool) {
        self.is_reported_by_salt = is_running && !self.has_seen_run;
        self.has_seen_run = !self.running.is_empty();
    }

    pub fn read_folder(&mut self) {
        self.running.clear();
        for job in disk::list(&self.folder, true).unwrap_or_default() {
            self.on_event(EventMask::CLOSE_WRITE, &job.name);
        }
    }

    /// Handles an inotify event for the job file `name`.
    pub fn on_event(&mut self, change: EventMask, name: &OsStr) {
        if change.intersects(EventMask::DELETE | EventMask::MOVED_FROM) {
            self.running.remove(name);
        } else if change.intersects(Self::CHANGES)
            && let Ok(job) = fs::read(self.folder.join(name))
            && let Some(pid) = state_run_pid(&job)
        {
            self.running.insert(name.into(), pid);
            self.has_seen_run = true;
            self.is_reported_by_salt = false;
            self.forget_dead();
        }
    }

    /// Forgets the runs that were killed, and so left their job files behind. A run that ended
    /// normally has removed its file, and stays active until that delete event is handled in order.
    pub fn forget_dead(&mut self) {
        self.running
            .retain(|name, pid| is_salt(*pid) || !self.folder.join(&**name).exists());
    }
}

/// Whether `pid` is a live Salt process and not a reused pid, by the test that Salt itself applies.
fn is_salt(pid: u64) -> bool {
    pid == u64::from(std::process::id())
        || fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|command| command.windows(4).any(|word| word == b"salt"))
}
