//! Multiplexes libzmq sockets and one timer onto a single descriptor, with epoll(7) and a timerfd.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::sys::fork::PrivateFd;

const TIMER_KEY: u64 = u64::MAX;
const ZERO: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

pub struct Poller {
    epoll: PrivateFd<OwnedFd>,
    timer: PrivateFd<OwnedFd>,
    fires_at: Option<Instant>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = PrivateFd::create(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = PrivateFd::create(|| Ok(timerfd_create(TimerfdClockId::Monotonic, flags)?))?;
        let data = epoll::EventData::new_u64(TIMER_KEY);
        epoll::add(&*epoll, &*timer, data, epoll::EventFlags::IN)?;
        Ok(Self {
            epoll,
            timer,
            fires_at: None,
        })
    }

    /// The descriptor that is readable while a socket has pending events or the timer has fired.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn register(&self, socket: &zmq::Socket, key: u64) -> io::Result<()> {
        let data = epoll::EventData::new_u64(key);
        let flags = epoll::EventFlags::IN;
        Ok(epoll::add(&*self.epoll, mailbox(socket)?, data, flags)?)
    }

    /// Must be called before `socket` is closed. libzmq keeps a closed socket's descriptor open for
    /// a while, so closing would not remove it from the epoll set.
    pub fn deregister(&self, socket: &zmq::Socket) {
        if let Ok(mailbox) = mailbox(socket) {
            // This fails only for a socket that was never registered.
            let _ = epoll::delete(&*self.epoll, mailbox);
        }
    }

    /// The keys of up to 64 readable sockets, without waiting. Any others come with the next call.
    pub fn ready(&self) -> Vec<u64> {
        let mut buffer = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&*self.epoll, &mut buffer, Some(&ZERO)) else {
            return Vec::new(); // EINTR. The descriptor stays readable, so the caller returns.
        };
        let keys = events.iter().map(|event| event.data.u64());
        keys.filter(|&key| key != TIMER_KEY).collect()
    }

    /// Makes the timer fire at `wanted` or earlier. `None` disarms it.
    pub fn set_timer(&mut self, wanted: Option<Instant>, now: Instant) {
        let can_keep_setting = match (self.fires_at, wanted) {
            // Firing early costs one idle wake-up, which is cheaper than a system call to move the
            // timer for every request.
            (Some(set), Some(wanted)) => set <= wanted && (now < set || wanted <= now),
            (set, wanted) => set == wanted,
        };
        if can_keep_setting {
            return;
        }
        // A value of zero would disarm the timer.
        let wait = wanted.map(|at| at.duration_since(now).max(Duration::from_nanos(1)));
        let setting = Itimerspec {
            it_interval: ZERO,
            it_value: wait.map_or(ZERO, |wait| {
                wait.try_into().expect("a wait fits a timespec")
            }),
        };
        timerfd_settime(&*self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer and its setting are valid");
        self.fires_at = wanted;
    }
}

/// The socket's `ZMQ_FD`, which is readable while libzmq's I/O thread has commands queued for it.
fn mailbox(socket: &zmq::Socket) -> zmq::Result<BorrowedFd<'_>> {
    // SAFETY: the descriptor stays open for as long as the socket does.
    Ok(unsafe { BorrowedFd::borrow_raw(socket.get_fd()?) })
}
