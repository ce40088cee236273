//! libgit2's process-wide state, and the one call of it that git2 does not make safely.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::SystemTime;
use std::{env, ptr};

use git2::{Binding, ConfigLevel, ObjectType, Oid, opts};

use super::refspec::{Advertisement, HEAD};
use super::{Result, socket, store};
use crate::sys::fork::{PerProcess, lock};

const MIB: usize = 1 << 20;

static HOME: OnceLock<PathBuf> = OnceLock::new();

/// Sets libgit2 up, the first time. `home` takes the place of the user's home folder, where it
/// looks for `.ssh/known_hosts` to choose which of a host's keys to ask for.
pub fn init(home: &Path) {
    HOME.get_or_init(|| {
        let path = CString::new(home.as_os_str().as_bytes()).unwrap_or_default();
        // As in git, what comes in is verified and what is read back relies on zlib's checksum.
        // Like any first call of git2, this also initialises libgit2.
        opts::strict_hash_verification(false);
        // SAFETY: nothing else uses this copy of libgit2 until we return, and it copies the path.
        unsafe {
            let set_home = libgit2_sys::GIT_OPT_SET_HOMEDIR.cast_signed();
            libgit2_sys::git_libgit2_opts(set_home, path.as_ptr());
            // For `safe.directory` and the like. A service may have no `HOME` for libgit2 to go by.
            if let Some(real_home) = env::home_dir() {
                let _ = opts::set_search_path(ConfigLevel::Global, real_home);
            }
            let _ = opts::set_cache_object_limit(ObjectType::Tree, 16 * MIB);
            let _ = opts::set_cache_max_size((32 * MIB).cast_signed());
            let _ = opts::set_mwindow_size(16 * MIB);
            let _ = opts::set_mwindow_mapped_limit(256 * MIB);
            let _ = opts::set_mwindow_file_limit(128);
        }
        socket::register();
        home.to_owned()
    });
}

pub fn home() -> &'static Path {
    HOME.get().expect("every Remote calls init")
}

// If it were exported, another library's wrapper could take its place.
std::arch::global_asm!(".hidden __wrap_SSL_CTX_set_default_verify_paths");

/// Takes the place of the call by which libgit2 parses every trusted certificate as it starts
/// (see `build.rs`). Few processes need them, and those call [`load_certificates`].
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
    let mut is_new = |path: &PathBuf| loaded.insert((path.clone(), store::modified(path)));
    let found = openssl_probe::probe();
    // SAFETY: OpenSSL locks its store. A place that cannot be read adds nothing to it.
    unsafe {
        if let Some(file) = found.cert_file.filter(&mut is_new) {
            let _ = opts::set_ssl_cert_file(file);
        }
        if let Some(folder) = found.cert_dir.filter(&mut is_new) {
            let _ = opts::set_ssl_cert_dir(folder);
        }
    }
}

/// Lists a connected remote's refs. git2's own way panics on a name that is not UTF-8.
pub fn advertisement(remote: &git2::Remote) -> Result<Advertisement> {
    let (mut heads, mut count) = (ptr::null_mut(), 0);
    // SAFETY: both are written before they are read.
    let status =
        unsafe { libgit2_sys::git_remote_ls(&raw mut heads, &raw mut count, remote.raw()) };
    if status < 0 {
        return Err(git2::Error::last_error(status).into());
    }
    let mut offer = Advertisement::default();
    for index in 0..count {
        // SAFETY: the remote owns `count` heads, whose strings are null or C strings.
        let (target, [name, follows]) = unsafe {
            let head = &**heads.add(index);
            let names = [head.name, head.symref_target].map(|name| {
                name.as_ref()
                    .and_then(|_| CStr::from_ptr(name).to_str().ok())
            });
            (Oid::from_raw(&raw const head.oid), names)
        };
        // A tag is followed by its peeled self, which takes its place.
        let name = name.map(|name| name.strip_suffix("^{}").unwrap_or(name));
        if let Some(name) = name.filter(|name| git2::Reference::is_valid_name(name)) {
            offer.refs.insert(name.to_owned(), target);
            if name == HEAD {
                offer.default_branch = follows.map(str::to_owned);
            }
        }
    }
    Ok(offer)
}
