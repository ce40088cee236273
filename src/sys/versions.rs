//! The versions of the C libraries that are linked in.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

// Named here so that the linker takes the symbol below from the bundled copy.
use libssh2_sys as _;

unsafe extern "C" {
    fn libssh2_version(required: c_int) -> *const c_char;
}

/// Each library's name and the version that it reports. This initialises none of the libraries.
pub fn versions() -> [(&'static str, String); 4] {
    let (major, minor, patch) = git2::Version::get().libgit2_version();
    let libgit2 = format!("{major}.{minor}.{patch}");
    let (major, minor, patch) = zmq::version();
    let libzmq = format!("{major}.{minor}.{patch}");
    // SAFETY: with these arguments both functions return a static C string.
    let (libssh2, banner) = unsafe {
        (
            CStr::from_ptr(libssh2_version(0)).to_string_lossy(),
            CStr::from_ptr(openssl_sys::OpenSSL_version(openssl_sys::OPENSSL_VERSION))
                .to_string_lossy(),
        )
    };
    let openssl = banner.split(' ').nth(1).unwrap_or(&banner);
    [
        ("libgit2", libgit2),
        ("libssh2", libssh2.into_owned()),
        ("libzmq", libzmq),
        ("openssl", openssl.to_owned()),
    ]
}
