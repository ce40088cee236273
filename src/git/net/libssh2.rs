//! Tells libssh2 which of a host's keys to ask for.
//!
//! libgit2 would choose from a `known_hosts` file by itself. But it takes an entry for port 22 to be
//! about every port, and then accepts no other type of key.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_int};

use libssh2_sys::{LIBSSH2_METHOD_HOSTKEY, LIBSSH2_SESSION, libssh2_session_method_pref};

thread_local! {
    static ALGORITHMS: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Sets the host key algorithms of this thread's next connections, the preferred one first.
pub fn use_host_key_algorithms(algorithms: &[&str]) {
    ALGORITHMS.set(CString::new(algorithms.join(",")).ok());
}

unsafe extern "C" {
    fn __real_libssh2_session_handshake(session: *mut LIBSSH2_SESSION, socket: c_int) -> c_int;
}

// If the symbol were exported, another library's wrapper of the same name could replace it.
std::arch::global_asm!(".hidden __wrap_libssh2_session_handshake");

/// Replaces libgit2's call (see `build.rs`), since libgit2 does not hand out its session.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_libssh2_session_handshake(
    session: *mut LIBSSH2_SESSION,
    socket: c_int,
) -> c_int {
    if let Some(algorithms) = ALGORITHMS.with_borrow(Clone::clone) {
        // SAFETY: the session is the caller's, and libssh2 copies the list.
        unsafe {
            libssh2_session_method_pref(session, LIBSSH2_METHOD_HOSTKEY, algorithms.as_ptr())
        };
    }
    // SAFETY: this forwards the caller's own call.
    unsafe { __real_libssh2_session_handshake(session, socket) }
}
