//! Refuses a build whose C libraries are not as the code assumes, and links in our wrappers of
//! some of their calls.

use std::path::Path;
use std::{env, fs};

/// The libgit2 whose private `git_socket_stream` was compared with `src/git/net/stream.rs`.
const MIRRORED_LIBGIT2: &str = "1.9.8";

/// The functions whose calls go to `__wrap_<name>`.
const WRAPPED: [&str; 11] = [
    // In `src/sys/fork/libraries.rs`.
    "socket",
    "eventfd",
    "epoll_create1",
    "close",
    // In `src/sys/fork/mutexes.rs`.
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "pthread_rwlock_rdlock",
    "pthread_rwlock_wrlock",
    "pthread_rwlock_unlock",
    // In `src/git/net/libgit2.rs`.
    "SSL_CTX_set_default_verify_paths",
    // In `src/git/net/libssh2.rs`.
    "libssh2_session_handshake",
];

fn main() {
    check_libzmq_macros();
    check_libgit2_version();
    for function in WRAPPED {
        println!("cargo::rustc-link-arg=-Wl,--wrap={function}");
    }
}

fn check_libzmq_macros() {
    println!("cargo::rerun-if-env-changed=HOST_CXXFLAGS");
    let flags = env::var("HOST_CXXFLAGS").unwrap_or_default();
    assert!(
        flags.contains("-DHAVE_FORK"),
        "cargo did not read .cargo/config.toml, so libzmq would be unsafe to fork with: \
         run the build from the project's folder"
    );
}

fn check_libgit2_version() {
    // libgit2-sys copies the headers of the bundled libgit2 here.
    let root = env::var_os("DEP_GIT2_ROOT").unwrap_or_default();
    let path = Path::new(&root).join("include/git2/version.h");
    let header = fs::read_to_string(&path).unwrap_or_default();
    assert!(
        header.contains(&format!("\"{MIRRORED_LIBGIT2}\"")),
        "{} is not that of the bundled libgit2 {MIRRORED_LIBGIT2}. Unset LIBGIT2_NO_VENDOR if it \
         is set. After an upgrade, compare `Stream` in src/git/net/stream.rs with libgit2's \
         `git_stream` and `git_socket_stream`, and then change MIRRORED_LIBGIT2 in build.rs",
        path.display()
    );
}
