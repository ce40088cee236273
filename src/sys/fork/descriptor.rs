//! Descriptors that no forked child keeps open.
//!
//! A child closes the descriptors that were registered when it was forked. Opening and closing a
//! file can block, so both happen while forks go on, and each has its own way to stay correct.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FileType, Mode, OFlags};

use super::{FORK_COUNT, ProcessLocal, hold_forks};

/// The owner of a descriptor that no forked child keeps open.
///
/// Using one in a child panics, so keep it inside a [`ProcessLocal`] or a
/// [`PerProcess`](super::PerProcess).
#[derive(Debug)]
pub struct PrivateFd<T: AsFd>(ProcessLocal<T>);

impl<T: AsFd> PrivateFd<T> {
    /// Makes a socket, an inotify instance or the like. Forks wait for `create`, so it must not
    /// block.
    pub fn create(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut descriptors = hold_forks();
        let owner = create()?;
        descriptors.insert(owner.as_fd().as_raw_fd());
        Ok(Self(ProcessLocal::new(owner)))
    }

    /// Opens a file or a directory. Forks do not wait for `open`, which must do nothing else.
    ///
    /// A child that is forked meanwhile may inherit the descriptor before it is registered, and
    /// would then share each lock that is taken through it. So after such a fork the file is opened
    /// again, which gives an open file description that no child has.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let (this, mut may_be_shared) = Self::open_once(open)?;
        may_be_shared = may_be_shared && is_file_or_directory(this.as_fd())?;
        while may_be_shared {
            let reopened;
            (reopened, may_be_shared) = PrivateFd::open_once(|| reopen(this.as_fd()))?;
            replace(this.as_fd(), reopened.as_fd())?;
        }
        Ok(this)
    }

    /// Also returns whether a fork came between the start of `open` and the registration.
    fn open_once(open: impl FnOnce() -> io::Result<T>) -> io::Result<(Self, bool)> {
        let forks_before = {
            let _no_forks = hold_forks();
            FORK_COUNT.load(Relaxed)
        };
        let owner = open()?;
        let this = Self::create(|| Ok(owner))?;
        Ok((this, FORK_COUNT.load(Relaxed) != forks_before))
    }
}

fn is_file_or_directory(descriptor: BorrowedFd) -> io::Result<bool> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(descriptor)?.st_mode);
    Ok(matches!(kind, FileType::RegularFile | FileType::Directory))
}

/// Opens the very same file again, even if it has no name or was opened with `O_EXCL`.
fn reopen(file: BorrowedFd) -> io::Result<OwnedFd> {
    let kept = OFlags::ACCMODE | OFlags::APPEND | OFlags::NONBLOCK | OFlags::SYNC | OFlags::PATH;
    let flags = rustix::fs::fcntl_getfl(file)? & kept | OFlags::CLOEXEC;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    // The error has no kind, so that a caller does not take a missing /proc for a missing file.
    rustix::fs::open(&path, flags, Mode::empty())
        .map_err(|errno| io::Error::other(format!("cannot reopen {path} after a fork: {errno}")))
}

/// In one step, closes what `target` refers to and makes it a duplicate of `source`.
fn replace(target: BorrowedFd, source: BorrowedFd) -> io::Result<()> {
    // SAFETY: both are open, and `target` stays open for its owner.
    match unsafe { libc::dup3(source.as_raw_fd(), target.as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// A descriptor whose closing never blocks. Children close it, as they do any library's eventfd.
fn placeholder() -> Option<OwnedFd> {
    // SAFETY: the call takes no pointer, and nothing else owns the descriptor that it returns.
    unsafe {
        let descriptor = libc::eventfd(0, libc::EFD_CLOEXEC);
        (descriptor >= 0).then(|| OwnedFd::from_raw_fd(descriptor))
    }
}

const INHERITED: &str = "a forked child used its parent's descriptor";

impl<T: AsFd> Deref for PrivateFd<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get().expect(INHERITED)
    }
}

impl<T: AsFd> DerefMut for PrivateFd<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_mut().expect(INHERITED)
    }
}

impl<T: AsFd> Drop for PrivateFd<T> {
    fn drop(&mut self) {
        let Some(owner) = self.0.get() else {
            return;
        };
        // This does the part of closing that can block, while the number stays taken and
        // registered. Only a process that is out of descriptors leaves that to the step below.
        if let Some(placeholder) = placeholder() {
            let _ = replace(owner.as_fd(), placeholder.as_fd());
        }
        // No fork may come between these two, or the child would close a number that was reused.
        let mut descriptors = hold_forks();
        descriptors.remove(&owner.as_fd().as_raw_fd());
        self.0.value = None;
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::fs::OpenOptionsExt;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::sys::fork::holds_in_child;

    /// Whether a fork ends within a time that is ample on a busy host.
    fn can_fork() -> bool {
        let (done, is_done) = mpsc::channel();
        thread::spawn(move || done.send(holds_in_child(|| true)));
        is_done.recv_timeout(Duration::from_secs(20)) == Ok(true)
    }

    #[test]
    fn a_private_descriptor_is_closed_in_the_child_alone() {
        for private in [
            PrivateFd::open(|| File::open("/dev/null")).unwrap(),
            PrivateFd::create(|| File::open("/dev/null")).unwrap(),
        ] {
            let link = format!("/proc/self/fd/{}", private.as_raw_fd());
            assert!(holds_in_child(|| fs::read_link(&link).is_err()));
            assert!(fs::read_link(&link).is_ok());
        }
    }

    #[test]
    fn a_reused_descriptor_number_stays_open_in_the_child() {
        drop(PrivateFd::open(|| File::open("/dev/null")).unwrap());
        let plain = File::open("/dev/null").unwrap();
        assert!(holds_in_child(|| plain.metadata().is_ok()));
    }

    #[test]
    fn an_open_that_hangs_blocks_no_fork() {
        let folder = tempfile::tempdir().unwrap();
        let fifo = folder.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, Mode::RWXU).unwrap();
        let (started, has_started) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                let open = || {
                    started.send(()).unwrap();
                    File::open(&fifo)
                };
                PrivateFd::open(open).unwrap();
            });
            has_started.recv().unwrap();
            let could_fork = can_fork();
            File::options().write(true).open(&fifo).unwrap();
            assert!(could_fork);
        });
    }

    /// Closing a socket that lingers blocks until its peer has taken what was sent.
    #[test]
    fn a_close_that_hangs_blocks_no_fork() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = || TcpStream::connect(listener.local_addr()?);
        let mut socket = PrivateFd::create(connect).unwrap();
        let (mut peer, _) = listener.accept().unwrap();
        socket.set_nonblocking(true).unwrap();
        while socket.write(&[0; 4096]).is_ok() {}
        rustix::net::sockopt::set_socket_linger(&*socket, Some(Duration::from_secs(60))).unwrap();

        let link = format!("/proc/self/fd/{}", socket.as_raw_fd());
        let before = fs::read_link(&link).ok();
        let closer = thread::spawn(move || drop(socket));
        while fs::read_link(&link).ok() == before {
            thread::yield_now();
        }
        let could_fork = can_fork();
        peer.read_to_end(&mut Vec::new()).unwrap();
        closer.join().unwrap();
        assert!(could_fork);
    }

    #[test]
    fn a_child_that_is_forked_during_the_open_shares_no_lock() {
        let folder = tempfile::tempdir().unwrap();
        let mut options = File::options();
        options.read(true).write(true);
        let mut unnamed = options.clone();
        unnamed.custom_flags(libc::O_TMPFILE);
        options.create_new(true).custom_flags(libc::O_NOFOLLOW);
        for (options, path) in [
            (&options, &*folder.path().join("lock")),
            (&unnamed, folder.path()),
            (File::options().read(true), folder.path()),
        ] {
            // A duplicate shares the open file description, as the descriptor in the child does.
            let mut inherited = None;
            let private = PrivateFd::open(|| {
                let file = options.open(path)?;
                inherited = Some(file.try_clone()?);
                assert!(can_fork());
                Ok(file)
            });
            let (private, inherited) = (private.unwrap(), inherited.unwrap());
            private.lock().unwrap();
            assert!(inherited.try_lock().is_err(), "{}", path.display());
            let access = |file: &File| rustix::fs::fcntl_getfl(file).unwrap() & OFlags::ACCMODE;
            assert_eq!(access(&private), access(&inherited));
            drop(private);
            inherited.lock().unwrap();
        }
    }
}
