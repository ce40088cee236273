//! libgit2's process-wide state: its options, its home folder and its trusted certificates.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::env;
use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;

use git2::{ConfigLevel, ObjectType, opts};

use super::stream;
use crate::git::fs::modified;
use crate::sys::fork::{PerProcess, lock};

const MIB: usize = 1 << 20;

static HOME: OnceLock<PathBuf> = OnceLock::new();

/// Sets libgit2 up. Only the first call in a process has an effect.
///
/// `home` replaces the user's home folder, so that libgit2 does not read `.ssh/known_hosts`. It
/// would fail on the first line that it cannot parse.
pub fn init(home: &Path) {
    HOME.get_or_init(|| {
        let path = CString::new(home.as_os_str().as_bytes()).unwrap_or_default();
        // As in git, objects are hashed when they are received, and reads rely on zlib's checksum.
        // Like any first call into git2, this also initialises libgit2.
        opts::strict_hash_verification(false);
        // SAFETY: nothing else uses this copy of libgit2 until we return, and it copies the path.
        unsafe {
            let set_home = libgit2_sys::GIT_OPT_SET_HOMEDIR.cast_signed();
            libgit2_sys::git_libgit2_opts(set_home, path.as_ptr());
            // The user's git config still applies, as for `safe.directory`. A service may have no
            // `HOME` by which libgit2 could find it.
            if let Some(real_home) = env::home_dir() {
                let _ = opts::set_search_path(ConfigLevel::Global, real_home);
            }
            let _ = opts::set_cache_object_limit(ObjectType::Tree, 16 * MIB);
            let _ = opts::set_cache_max_size((32 * MIB).cast_signed());
            let _ = opts::set_mwindow_size(16 * MIB);
            let _ = opts::set_mwindow_mapped_limit(256 * MIB);
            let _ = opts::set_mwindow_file_limit(128);
        }
        stream::register();
        home.to_owned()
    });
}

pub fn home() -> &'static Path {
    HOME.get().expect("every Remote calls init")
}

// If the symbol were exported, another library's wrapper of the same name could replace it.
std::arch::global_asm!(".hidden __wrap_SSL_CTX_set_default_verify_paths");

/// Replaces the call with which libgit2 parses every trusted certificate as it starts (see
/// `build.rs`). Few processes need the certificates, and those call [`load_certificates`].
#[unsafe(no_mangle)]
extern "C" fn __wrap_SSL_CTX_set_default_verify_paths(_context: *mut c_void) -> c_int {
    const SUCCESS: c_int = 1;
    SUCCESS
}

/// Trusts the system's certificate authorities, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
pub fn load_certificates() {
    type Loaded = BTreeSet<(PathBuf, Option<SystemTime>)>;
    static LOADED: PerProcess<Mutex<Loaded>> = PerProcess::new();
    let mut loaded = lock(LOADED.get_or_init(Mutex::default));
    let mut is_new = |path: &PathBuf| loaded.insert((path.clone(), modified(path)));
    let found = openssl_probe::probe();
    // SAFETY: OpenSSL locks its certificate store. A path that cannot be read adds nothing to it.
    unsafe {
        if let Some(file) = found.cert_file.filter(&mut is_new) {
            let _ = opts::set_ssl_cert_file(file);
        }
        if let Some(folder) = found.cert_dir.filter(&mut is_new) {
            let _ = opts::set_ssl_cert_dir(folder);
        }
    }
}
