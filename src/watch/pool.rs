//! The threads that all inotify beacons of a process share, and the [`Task`]s that run on them.
//!
//! A task runs in short steps, on one thread at a time. A step can block for ever, as on a hung
//! mount. So when tasks wait and none has started for [`MAX_WAIT`], the pool gets one more thread.

use std::collections::VecDeque;
use std::fmt;
use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::shared::Shared;
use crate::sys;
use crate::sys::fork::{PrivateFd, lock};
use crate::sys::panic::describe_panic;

/// Up to this many threads start as soon as a task needs one, and stay when they are idle.
const CORE_THREADS: usize = 4;
const MAX_WAIT: Duration = Duration::from_millis(20);

/// When a task's next step is to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep {
    /// After the other tasks that are waiting.
    Soon,
    WhenWoken,
    Never,
}

type Step = Box<dyn FnMut(&Waker) -> NextStep + Send>;

pub struct Task {
    pool: Arc<PoolHandle>,
    state: Mutex<TaskState>,
}

#[derive(Default)]
struct TaskState {
    /// `None` while it runs, and once the task has ended.
    step: Option<Step>,
    /// The task is queued, or will be when its current step ends.
    is_woken: bool,
    panic: Option<String>,
}

impl Task {
    /// Makes a task whose first step runs when it is woken. `step` is dropped when the task ends.
    pub fn new(step: impl FnMut(&Waker) -> NextStep + Send + 'static) -> io::Result<Arc<Self>> {
        static POOL: Shared<PoolHandle> = Shared::new();
        Ok(Arc::new(Self {
            pool: POOL.get_or_create(PoolHandle::start)?,
            state: Mutex::new(TaskState {
                step: Some(Box::new(step)),
                ..TaskState::default()
            }),
        }))
    }

    /// Describes the panic that has ended the task. Only the first call gets it.
    pub fn take_panic(&self) -> Option<String> {
        lock(&self.state).panic.take()
    }

    /// Runs one step, and returns whether the task must be queued again.
    fn run(self: &Arc<Self>) -> bool {
        let mut state = lock(&self.state);
        let mut step = state.step.take().expect("a queued task has its step");
        state.is_woken = false;
        drop(state);
        let waker = Waker::from(Arc::clone(self));
        match catch_unwind(AssertUnwindSafe(|| step(&waker))) {
            Ok(NextStep::Never) => false,
            Ok(next) => {
                let mut state = lock(&self.state);
                state.step = Some(step);
                state.is_woken |= next == NextStep::Soon;
                state.is_woken
            }
            Err(panic) => {
                lock(&self.state).panic = Some(describe_panic(&*panic));
                false
            }
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.state);
        if !std::mem::replace(&mut state.is_woken, true) && state.step.is_some() {
            drop(state);
            self.pool.0.submit(Arc::clone(&self));
        }
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Task")
    }
}

struct Pool {
    state: Mutex<PoolState>,
    /// A semaphore with one unit for each idle thread that is to wake up.
    wake_ups: PrivateFd<OwnedFd>,
}

#[derive(Default)]
struct PoolState {
    queue: VecDeque<Arc<Task>>,
    threads: usize,
    idle_threads: usize,
    /// A further thread is watching the queue, and joins the pool if that stops moving.
    has_standby: bool,
    steps_started: u64,
    is_closed: bool,
}

/// Each task holds this. When the last one is gone, the threads end.
struct PoolHandle(Arc<Pool>);

impl PoolHandle {
    fn start() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        let pool = Arc::new(Pool {
            state: Mutex::default(),
            wake_ups: PrivateFd::create(|| Ok(eventfd(0, flags)?))?,
        });
        lock(&pool.state).threads = 1;
        pool.spawn(Pool::work)?;
        Ok(Self(pool))
    }
}

impl Drop for PoolHandle {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.is_closed = true;
        while state.idle_threads > 0 {
            self.0.find_thread(&mut state);
        }
    }
}

impl Pool {
    fn spawn(self: &Arc<Self>, body: fn(&Arc<Self>)) -> io::Result<()> {
        let pool = Arc::clone(self);
        sys::thread::spawn("hotpath-watch", move || body(&pool)).map(drop)
    }

    fn submit(self: &Arc<Self>, task: Arc<Task>) {
        let mut state = lock(&self.state);
        state.queue.push_back(task);
        self.find_thread(&mut state);
    }

    /// Arranges for a thread to take a task from the queue. If none can be started, the task waits
    /// for a busy thread or for the next call.
    fn find_thread(self: &Arc<Self>, state: &mut PoolState) {
        if state.idle_threads > 0 {
            state.idle_threads -= 1;
            // The write fails only if the counter is full, and it counts just a few threads.
            let _ = rustix::io::write(&*self.wake_ups, &1_u64.to_ne_bytes());
        } else if state.threads < CORE_THREADS {
            state.threads += usize::from(self.spawn(Self::work).is_ok());
        } else if !state.has_standby {
            state.has_standby = self.spawn(Self::stand_by).is_ok();
        }
    }

    fn work(self: &Arc<Self>) {
        let mut unfinished = None;
        loop {
            let mut state = lock(&self.state);
            state.queue.extend(unfinished.take());
            if let Some(task) = state.queue.pop_front() {
                state.steps_started += 1;
                if !state.queue.is_empty() {
                    // This step may block, and the other tasks must not depend on it.
                    self.find_thread(&mut state);
                }
                drop(state);
                unfinished = task.run().then_some(task);
            } else if state.idle_threads < CORE_THREADS && !state.is_closed {
                state.idle_threads += 1;
                drop(state);
                self.sleep();
            } else {
                state.threads -= 1;
                return;
            }
        }
    }

    fn sleep(&self) {
        while rustix::io::read(&*self.wake_ups, &mut [0; 8]).is_err() {
            // A failed poll is a spurious wake-up.
            let _ = poll(&mut [PollFd::new(&*self.wake_ups, PollFlags::IN)], None);
        }
    }

    fn stand_by(self: &Arc<Self>) {
        let mut steps_before = None;
        loop {
            let mut state = lock(&self.state);
            if state.queue.is_empty() {
                state.has_standby = false;
                return;
            }
            if steps_before.replace(state.steps_started) == Some(state.steps_started) {
                state.has_standby = false;
                state.threads += 1;
                drop(state);
                return self.work();
            }
            drop(state);
            std::thread::sleep(MAX_WAIT);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::mpsc;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn tasks_that_block_hold_up_no_other() {
        let count = 3 * CORE_THREADS;
        let all_running = Arc::new(Barrier::new(count));
        let (done, is_done) = mpsc::channel();
        for _ in 0..count {
            let (all_running, done) = (Arc::clone(&all_running), done.clone());
            let task = Task::new(move |_| {
                all_running.wait();
                done.send(()).unwrap();
                NextStep::Never
            });
            task.unwrap().wake();
        }
        for _ in 0..count {
            is_done.recv_timeout(TIMEOUT).unwrap();
        }
    }

    #[test]
    fn a_task_that_is_woken_during_a_step_runs_again() {
        let (step, steps) = mpsc::channel();
        let mut is_first = true;
        let task = Task::new(move |waker| {
            step.send(is_first).unwrap();
            if std::mem::take(&mut is_first) {
                waker.wake_by_ref();
            }
            NextStep::WhenWoken
        });
        task.unwrap().wake();
        assert_eq!(steps.recv_timeout(TIMEOUT), Ok(true));
        assert_eq!(steps.recv_timeout(TIMEOUT), Ok(false));
    }
}
