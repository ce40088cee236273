//! Gathers many sockets and one alarm behind a single descriptor.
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

const ALARM: u64 = u64::MAX;
const ZERO: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

pub struct Poller {
    epoll: PrivateFd<OwnedFd>,
    timer: PrivateFd<OwnedFd>,
    alarm: Option<Instant>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = PrivateFd::create(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = PrivateFd::create(|| Ok(timerfd_create(TimerfdClockId::Monotonic, flags)?))?;
        let data = epoll::EventData::new_u64(ALARM);
        epoll::add(&*epoll, &*timer, data, epoll::EventFlags::IN)?;
        Ok(Self {
            epoll,
            timer,
            alarm: None,
        })
    }

    /// Readable while a socket has news or the alarm is ringing.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn watch(&self, socket: &zmq::Socket, key: u64) -> io::Result<()> {
        let data = epoll::EventData::new_u64(key);
        let flags = epoll::EventFlags::IN;
        Ok(epoll::add(&*self.epoll, mailbox(socket)?, data, flags)?)
    }

    /// libzmq goes on using a closed socket's descriptor for a while, so closing is not enough.
    pub fn unwatch(&self, socket: &zmq::Socket) {
        if let Ok(mailbox) = mailbox(socket) {
            // It fails only for a socket that was never watched.
            let _ = epoll::delete(&*self.epoll, mailbox);
        }
    }

    /// The keys of some sockets that have news. The rest come with the next call.
    pub fn ready(&self) -> Vec<u64> {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&*self.epoll, &mut room, Some(&ZERO)) else {
            return Vec::new(); // A signal came. The descriptor is still readable.
        };
        let keys = events.iter().map(|event| event.data.u64());
        keys.filter(|&key| key != ALARM).collect()
    }

    /// Has the alarm ring at `wanted` or sooner, or never if that is `None`.
    pub fn set_alarm(&mut self, wanted: Option<Instant>, now: Instant) {
        let will_do = match (self.alarm, wanted) {
            // Ringing early costs one turn. Moving the alarm for every request costs more.
            (Some(set), Some(wanted)) => set <= wanted && (now < set || wanted <= now),
            (set, wanted) => set == wanted,
        };
        if will_do {
            return;
        }
        // A wait of zero would turn the timer off.
        let wait = wanted.map(|at| at.duration_since(now).max(Duration::from_nanos(1)));
        let setting = Itimerspec {
            it_interval: ZERO,
            it_value: wait.map_or(ZERO, |wait| wait.try_into().expect("it fits an Instant")),
        };
        timerfd_settime(&*self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer and its setting are valid");
        self.alarm = wanted;
    }
}

/// The descriptor that is readable while libzmq has something to tell `socket`.
fn mailbox(socket: &zmq::Socket) -> zmq::Result<BorrowedFd<'_>> {
    // SAFETY: it stays open for as long as the socket.
    Ok(unsafe { BorrowedFd::borrow_raw(socket.get_fd()?) })
}
