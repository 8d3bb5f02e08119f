//! libgit2's process-wide settings. Their setters are `unsafe`, since they race.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_int},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::Error;

/// Left unset, libgit2 waits on a socket for ever.
const CONNECT_TIMEOUT_MS: c_int = 10_000;
const READ_TIMEOUT_MS: c_int = 30_000;

/// The servers to trust, in addition to the system's CAs and the user's `known_hosts`.
#[derive(Debug, Default)]
pub struct Trust {
    pub ca_file: Option<PathBuf>,
    /// The text of a `known_hosts` file, used in place of the user's.
    pub known_hosts: Option<String>,
}

/// Keep this until the last Git call has been made.
#[derive(Debug)]
pub struct Libgit2 {
    _home: Option<TempDir>,
}

impl Libgit2 {
    /// Call this before starting any thread: git2 also sets environment variables when first used.
    pub fn set_up(trust: &Trust) -> Result<Self, Error> {
        // As in Git itself, an object is hashed when it is fetched, and not again whenever it is read.
        git2::opts::strict_hash_verification(false);
        // SAFETY: no other thread is using libgit2 yet.
        unsafe {
            git2::opts::set_server_connect_timeout_in_milliseconds(CONNECT_TIMEOUT_MS)?;
            git2::opts::set_server_timeout_in_milliseconds(READ_TIMEOUT_MS)?;
        }
        if let Some(file) = &trust.ca_file {
            fs::metadata(file).map_err(Error::io(file))?;
            // SAFETY: as above.
            unsafe { git2::opts::set_ssl_cert_file(file) }.map_err(|error| {
                Error::Access(format!(
                    "{}: not a bundle of PEM certificates ({})",
                    file.display(),
                    error.message()
                ))
            })?;
        }
        Ok(Self { _home: trust.known_hosts.as_deref().map(use_known_hosts).transpose()? })
    }
}

/// libgit2 reads `known_hosts` only under its home folder, so it is given a home that holds nothing else.
fn use_known_hosts(known_hosts: &str) -> Result<TempDir, Error> {
    let home = TempDir::with_prefix("keelwatch-").map_err(Error::io(std::env::temp_dir()))?;
    let ssh = home.path().join(".ssh");
    fs::create_dir(&ssh)
        .and_then(|()| fs::write(ssh.join("known_hosts"), known_hosts))
        .map_err(Error::io(&ssh))?;
    set_home(home.path())?;
    Ok(home)
}

fn set_home(path: &Path) -> Result<(), Error> {
    let text = CString::new(path.as_os_str().as_bytes()).map_err(|error| Error::io(path)(error.into()))?;
    // SAFETY: libgit2 is initialised, no other thread is using it, and it copies the string.
    match unsafe { libgit2_sys::git_libgit2_opts(libgit2_sys::GIT_OPT_SET_HOMEDIR as c_int, text.as_ptr()) } {
        0 => Ok(()),
        code => Err(git2::Error::last_error(code).into()),
    }
}
