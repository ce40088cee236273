//! The filters that a checkout applies to files: line endings and `$Id$`. See gitattributes(5).
//!
//! libgit2 applies them, as it does for stock's pygit2. They depend on the `.gitattributes` files
//! from a file's folder up to the top of the repository, and on git's config on this host.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use git2::{Binding, Blob, Buf, Config, Index, IndexEntry, IndexTime, Oid, Repository};
use libgit2_sys::{
    GIT_CONFIG_LEVEL_APP, git_blob, git_buf, git_config_add_backend, git_config_backend,
};

use crate::git::spec::digest;
use crate::git::{Error, Result};

pub const ATTRIBUTES: &str = ".gitattributes";

/// libgit2's `git_blob_filter_options`. Neither git2 nor libgit2-sys declares it.
#[repr(C)]
struct FilterOptions {
    version: c_int,
    flags: u32,
    unused: [usize; 8],
}

unsafe extern "C" {
    fn git_blob_filter(
        out: *mut git_buf,
        blob: *mut git_blob,
        path: *const c_char,
        options: *mut FilterOptions,
    ) -> c_int;

    fn git_config_backend_from_values(
        out: *mut *mut git_config_backend,
        values: *const *const c_char,
        count: usize,
        options: *mut c_void,
    ) -> c_int;
}

/// Everything that decides how the files of one commit are converted.
#[derive(Debug)]
pub struct Rules {
    /// The `.gitattributes` of each folder that has one.
    pub attributes: BTreeMap<PathBuf, Oid>,
    /// A hash of this host's settings for conversions. `None` if it has none.
    pub host: Option<String>,
    /// The user's own attributes file.
    user_file: PathBuf,
}

impl Rules {
    /// Reads the host's settings. The caller adds the attributes.
    pub fn of_host() -> Self {
        let config = Config::open_default().ok();
        let setting = |name| {
            config
                .as_ref()
                .and_then(|config| config.get_string(name).ok())
        };
        let [autocrlf, eol, attributes_file] =
            ["core.autocrlf", "core.eol", "core.attributesfile"].map(setting);
        // A key with no value means true, and cannot be read as a string.
        let is_on = config
            .as_ref()
            .and_then(|config| config.get_bool("core.autocrlf").ok());

        let home = env::home_dir().unwrap_or_default();
        let in_home = attributes_file
            .as_ref()
            .and_then(|path| path.strip_prefix("~/"));
        let xdg = env::var_os("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        let user_file = match (in_home, &attributes_file) {
            (Some(path), _) => home.join(path),
            (None, Some(path)) => path.into(),
            (None, None) => xdg.join("git/attributes"),
        };
        let [user, system] = [&user_file, Path::new("/etc/gitattributes")]
            .map(|file| fs::read(file).unwrap_or_default());

        let is_set = is_on.is_some() || autocrlf.is_some() || eol.is_some();
        let host = (is_set || !user.is_empty() || !system.is_empty()).then(|| {
            digest::short_hash(format!(
                "{is_on:?} {autocrlf:?} {eol:?} {user:?} {system:?}"
            ))
        });
        Self {
            attributes: BTreeMap::new(),
            host,
            user_file,
        }
    }

    /// Overrides, in memory, the settings of the host that libgit2 would get wrong.
    ///
    /// libgit2 is given a substitute home folder. It would resolve a path that starts with `~/`
    /// there, and if that folder is missing, it would silently convert nothing.
    pub fn configure(&self, repository: &Repository) -> std::result::Result<(), git2::Error> {
        let attributes_file = [
            b"core.attributesfile=",
            self.user_file.as_os_str().as_bytes(),
        ]
        .concat();
        let attributes_file = CString::new(attributes_file)?;
        let values = [
            &*attributes_file,
            c"core.excludesfile=/dev/null",
            c"core.safecrlf=false",
        ];
        let values = values.map(CStr::as_ptr);
        let (config, mut backend) = (repository.config()?, ptr::null_mut());
        // SAFETY: the first call copies the values, and the second takes over the backend.
        let status = unsafe {
            let (list, count) = (values.as_ptr(), values.len());
            match git_config_backend_from_values(&raw mut backend, list, count, ptr::null_mut()) {
                0 => git_config_add_backend(
                    config.raw(),
                    backend,
                    GIT_CONFIG_LEVEL_APP,
                    ptr::null(),
                    1,
                ),
                status => status,
            }
        };
        if status < 0 {
            return Err(git2::Error::last_error(status));
        }
        Ok(())
    }

    /// A key for the rules that apply to the file at `path`. It is empty if none do.
    pub fn key(&self, path: &Path) -> String {
        let files = path.ancestors().skip(1).filter_map(|folder| {
            let id = self.attributes.get(folder)?;
            Some(format!(" {}:{id}", folder.as_os_str().len()))
        });
        self.host.iter().cloned().chain(files).collect()
    }
}

/// Reads blobs as a checkout would write them.
pub struct Filters<'a> {
    rules: &'a Rules,
    repository: Repository,
}

impl<'a> Filters<'a> {
    /// Needs a `repository` of its own, because it sets an in-memory index that has the attributes.
    pub fn new(rules: &'a Rules, repository: Repository) -> Result<Self> {
        rules.configure(&repository)?;
        let mut index = Index::new()?;
        for (folder, &id) in &rules.attributes {
            // This fails only under a folder whose name libgit2 would not check out.
            let _ = index.add(&index_entry(&folder.join(ATTRIBUTES), id));
        }
        repository.set_index(&mut index)?;
        Ok(Self { rules, repository })
    }

    pub fn blob(&self, id: Oid) -> Result<Blob<'_>> {
        Ok(self.repository.find_blob(id)?)
    }

    /// Returns the converted content, or `None` if no rule applies. The result is libgit2's own
    /// buffer, because making a copy would abort the process if memory ran out.
    pub fn apply(&self, blob: &Blob, path: &Path) -> Result<Option<Buf>> {
        if blob.size() == 0 || self.rules.key(path).is_empty() {
            return Ok(None);
        }
        let name = CString::new(path.as_os_str().as_bytes()).expect("git's names have no NUL");
        // With no flags, attributes apply to binary files too, as in a checkout.
        let mut options = FilterOptions {
            version: 1,
            flags: 0,
            unused: [0; 8],
        };
        let mut out = git_buf {
            ptr: ptr::null_mut(),
            reserved: 0,
            size: 0,
        };
        // SAFETY: all four arguments outlive the call. The options are at least as large as libgit2's, and
        // zero is the default of each field after the version. `Buf` takes over the result.
        let (status, out) = unsafe {
            let status = git_blob_filter(&raw mut out, blob.raw(), name.as_ptr(), &raw mut options);
            (status, Buf::from_raw(&raw mut out))
        };
        if status < 0 {
            let cause = git2::Error::last_error(status);
            let (path, cause) = (path.display(), cause.message());
            return Err(Error::Refused(format!("cannot convert {path}: {cause}")));
        }
        Ok(Some(out))
    }
}

fn index_entry(path: &Path, id: Oid) -> IndexEntry {
    IndexEntry {
        ctime: IndexTime::new(0, 0),
        mtime: IndexTime::new(0, 0),
        dev: 0,
        ino: 0,
        mode: 0o100_644,
        uid: 0,
        gid: 0,
        file_size: 0,
        id,
        flags: 0,
        flags_extended: 0,
        path: path.as_os_str().as_bytes().to_vec(),
    }
}
