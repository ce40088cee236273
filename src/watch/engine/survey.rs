//! The half of a visit that asks the kernel: it places the watches first, and then looks.

use std::fs::{self, Metadata};
use std::io;

use inotify::{EventMask, WatchMask};

use super::{Engine, User};
use crate::watch::disk::{self, Name};
use crate::watch::kernel::WatchId;
use crate::watch::mask::NAMING;
use crate::watch::tree::{Hop, Node, NodeId, Role};

/// What was at a node's path. Its watches are held in the node's name, beside the node's old ones.
#[derive(Debug, Default)]
pub struct Survey {
    pub watch: Option<WatchId>,
    pub hops: Vec<Hop>,
    /// Of a step or a root.
    pub meta: Option<Metadata>,
    /// Of a directory.
    pub names: Option<Vec<Name>>,
    /// Why something is missing above, other than that it does not exist.
    pub fault: Option<io::Error>,
}

impl Survey {
    fn keep<T>(&mut self, result: io::Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(error) if disk::is_absence(&error) => {}
            Err(error) => self.fault = Some(error),
        }
        None
    }
}

impl Engine {
    pub(super) fn survey(&mut self, id: NodeId) -> Survey {
        let node = &self.tree[id];
        self.note_access(&node.path);
        let mut survey = Survey::default();
        if node.follows_links() {
            disk::trace_link(&node.path, |dir, name| {
                let watch = (self.kernel).watch(dir, NAMING, WatchMask::ONLYDIR, User::Hop(id));
                if let Some(watch) = survey.keep(watch) {
                    let path = dir.join(name);
                    survey.hops.push(Hop { watch, path });
                }
            });
        }
        survey.watch = survey.keep(self.place_watch(id));

        let node = &self.tree[id];
        if node.role == Role::Step {
            // Even with no watch here, what lies below can have one.
            survey.names = survey.keep(matching_names(node));
            survey.meta = node.metadata().ok();
            return survey;
        }
        if node.role == Role::Root {
            let meta = node.metadata();
            survey.meta = (survey.keep(meta)).filter(|it| it.is_dir() || !node.rule.mask.onlydir);
        }
        let is_dir = node.role == Role::Inner || survey.meta.as_ref().is_some_and(Metadata::is_dir);
        if is_dir && survey.watch.is_some() {
            survey.names = survey.keep(disk::list(&node.path, node.follows_links()));
        }
        survey
    }

    /// Watches what is at the path of `id` now. The caller keeps or releases that watch.
    pub(super) fn place_watch(&mut self, id: NodeId) -> io::Result<WatchId> {
        let node = &self.tree[id];
        let (changes, flags) = subscription(node);
        (self.kernel).watch(&node.path, changes, flags, User::Node(id))
    }

    pub(super) fn discard(&mut self, id: NodeId, survey: Survey) {
        self.release(id, survey.watch, survey.hops);
    }
}

fn subscription(node: &Node) -> (EventMask, WatchMask) {
    let mask = node.rule.mask;
    let asked = mask.changes & EventMask::from_bits_truncate(libc::IN_ALL_EVENTS);
    let changes = match node.role {
        // Only its directory can tell that a new file was closed before it had a watch.
        Role::Step if node.is_last_step() => NAMING | (asked & EventMask::CLOSE_WRITE),
        Role::Step => NAMING,
        Role::Root | Role::Inner => NAMING | EventMask::MOVE_SELF | asked,
    };
    let mut flags = WatchMask::empty();
    flags.set(WatchMask::DONT_FOLLOW, !node.follows_links());
    flags.set(WatchMask::ONLYDIR, node.role != Role::Root || mask.onlydir);
    (changes, flags)
}

/// The names in a step that lead on. A name that exists as it is spelled is no wildcard.
fn matching_names(step: &Node) -> io::Result<Vec<Name>> {
    let segment = step.segment();
    match fs::symlink_metadata(step.path.join(&segment.name)) {
        Ok(meta) => Ok(vec![Name {
            name: segment.name.as_os_str().into(),
            is_dir: meta.is_dir(),
        }]),
        Err(_) if segment.is_wildcard() && !step.is_literal => {
            let mut names = disk::list(&step.path, true)?;
            names.retain(|listed| segment.matches(&listed.name));
            Ok(names)
        }
        Err(error) if disk::is_absence(&error) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}
