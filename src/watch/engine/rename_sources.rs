//! Remembers where the latest renames began, for the field `moved_from`.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use inotify::EventMask;

use crate::watch::os::inbox::KernelEvent;

/// Only the renames that run at the same time on other CPUs can come between the two events of one.
const MAX_SOURCES: usize = 256;

/// The cookie and the old path of each rename, newest first. `None` if no rule needs them.
#[derive(Debug, Default)]
pub struct RenameSources(Option<VecDeque<(u32, Arc<Path>)>>);

impl RenameSources {
    pub fn keep(&mut self, is_needed: bool) {
        self.0 = is_needed.then(|| self.0.take().unwrap_or_default());
    }

    /// Notes an event in the directory `dir`.
    pub fn note(&mut self, dir: &Path, event: &KernelEvent) {
        if let Some(sources) = &mut self.0
            && event.change.contains(EventMask::MOVED_FROM)
            && sources
                .front()
                .is_none_or(|&(cookie, _)| cookie != event.cookie)
        {
            sources.truncate(MAX_SOURCES - 1);
            sources.push_front((event.cookie, dir.join(&*event.name).into()));
        }
    }

    /// The old path, if `event` ends a rename that began in a watched directory.
    pub fn find(&self, event: &KernelEvent) -> Option<Arc<Path>> {
        let sources = self
            .0
            .as_ref()
            .filter(|_| event.change.contains(EventMask::MOVED_TO))?;
        let (_, path) = sources
            .iter()
            .find(|&&(cookie, _)| cookie == event.cookie)?;
        Some(Arc::clone(path))
    }
}
