//! Tracks the descriptors that the statically linked libraries open, so that a child can close
//! them.
//!
//! libzmq opens its connections on its own thread and never hands them over, so they cannot be
//! [`PrivateFd`](super::PrivateFd)s. Instead, `build.rs` uses the linker's `--wrap` option to route
//! the calls below through this file. That affects only the code that is linked into this library,
//! and nothing else in the process.
//!
//! Forks are blocked only around calls that cannot block. C calls these functions, so nothing here
//! may panic.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};
use std::os::fd::RawFd;
use std::sync::Mutex;

use super::{Descriptors, lock, register_handlers};

/// The libraries' descriptors, which a child must close. Lock order: `super::DESCRIPTORS` first.
pub(super) static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

unsafe extern "C" {
    safe fn __real_socket(domain: c_int, kind: c_int, protocol: c_int) -> RawFd;
    safe fn __real_eventfd(count: c_uint, flags: c_int) -> RawFd;
    safe fn __real_epoll_create1(flags: c_int) -> RawFd;
    fn __real_close(descriptor: RawFd) -> c_int;
}

// If the wrappers were exported, another library's wrappers of the same names could replace them.
std::arch::global_asm!(".hidden __wrap_socket, __wrap_eventfd, __wrap_epoll_create1, __wrap_close");

fn block_forks() -> Descriptors {
    register_handlers();
    lock(&DESCRIPTORS)
}

fn open_and_register(open: impl FnOnce() -> RawFd) -> RawFd {
    let mut descriptors = block_forks();
    let descriptor = open();
    if descriptor >= 0 {
        descriptors.insert(descriptor);
    }
    descriptor
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_socket(domain: c_int, kind: c_int, protocol: c_int) -> RawFd {
    open_and_register(|| __real_socket(domain, kind, protocol))
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_eventfd(count: c_uint, flags: c_int) -> RawFd {
    open_and_register(|| __real_eventfd(count, flags))
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_epoll_create1(flags: c_int) -> RawFd {
    open_and_register(|| __real_epoll_create1(flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_close(descriptor: RawFd) -> c_int {
    let mut descriptors = block_forks();
    // Closing a file can block, so forks stay blocked only if the descriptor is a registered one.
    let _no_forks = descriptors.remove(&descriptor).then_some(descriptors);
    // SAFETY: this forwards the caller's own call to `close`.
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
    fn a_librarys_descriptor_is_closed_only_in_the_child() {
        let socket = zmq::Context::new().socket(zmq::REQ).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        for descriptor in [socket.get_fd().unwrap(), listener.as_raw_fd()] {
            assert!(holds_in_child(|| !is_open(descriptor)));
            assert!(is_open(descriptor));
        }
    }

    #[test]
    fn a_descriptor_number_that_a_library_closed_is_not_closed_again() {
        drop(TcpListener::bind("127.0.0.1:0").unwrap());
        let plain = File::open("/dev/null").unwrap();
        assert!(holds_in_child(|| is_open(plain.as_raw_fd())));
    }
}
