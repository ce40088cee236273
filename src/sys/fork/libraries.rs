//! The descriptors that linked-in libraries open for themselves.
//!
//! libzmq opens its connections on a thread of its own and never hands them out, so they cannot be
//! [`PrivateFd`](super::PrivateFd)s. Instead `build.rs` has the linker route the calls below
//! through this file. That covers what is linked into this library and nothing else in the process.
//!
//! None of the calls that keep a fork waiting here can block, and nothing here can panic.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::os::fd::RawFd;
use std::sync::Mutex;

use super::{Descriptors, lock, register_handlers};

/// What a child must close. Where both are locked, `super::DESCRIPTORS` comes first.
pub(super) static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

unsafe extern "C" {
    safe fn __real_socket(domain: c_int, kind: c_int, protocol: c_int) -> RawFd;
    safe fn __real_eventfd(count: c_uint, flags: c_int) -> RawFd;
    safe fn __real_epoll_create1(flags: c_int) -> RawFd;
    fn __real_close(descriptor: RawFd) -> c_int;
}

// If they were exported, another library's wrappers could take their place.
std::arch::global_asm!(".hidden __wrap_socket, __wrap_eventfd, __wrap_epoll_create1, __wrap_close");

fn hold_forks() -> Descriptors {
    register_handlers();
    lock(&DESCRIPTORS)
}

fn record(open: impl FnOnce() -> RawFd) -> RawFd {
    let mut descriptors = hold_forks();
    let descriptor = open();
    if descriptor >= 0 {
        descriptors.insert(descriptor);
    }
    descriptor
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_socket(domain: c_int, kind: c_int, protocol: c_int) -> RawFd {
    record(|| __real_socket(domain, kind, protocol))
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_eventfd(count: c_uint, flags: c_int) -> RawFd {
    record(|| __real_eventfd(count, flags))
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_epoll_create1(flags: c_int) -> RawFd {
    record(|| __real_epoll_create1(flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_close(descriptor: RawFd) -> c_int {
    let mut descriptors = hold_forks();
    // Closing a file can take long, so only a recorded descriptor keeps forks waiting.
    let _no_forks = descriptors.remove(&descriptor).then_some(descriptors);
    // SAFETY: the caller meant to close it.
    unsafe { __real_close(descriptor) }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::net::TcpListener;
    use std::os::fd::{AsRawFd, RawFd};

    use crate::sys::fork::holds_in_child;

    fn is_open(descriptor: RawFd) -> bool {
        fs::read_link(format!("/proc/self/fd/{descriptor}")).is_ok()
    }

    #[test]
    fn what_a_library_opened_is_closed_in_the_child_alone() {
        let socket = zmq::Context::new().socket(zmq::REQ).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        for descriptor in [socket.get_fd().unwrap(), listener.as_raw_fd()] {
            assert!(holds_in_child(|| !is_open(descriptor)));
            assert!(is_open(descriptor));
        }
    }

    #[test]
    fn a_number_that_a_library_gave_back_is_left_open() {
        drop(TcpListener::bind("127.0.0.1:0").unwrap());
        let plain = File::open("/dev/null").unwrap();
        assert!(holds_in_child(|| is_open(plain.as_raw_fd())));
    }
}
