//! Close-on-fork descriptors, which Linux does not offer itself.
//!
//! A child closes the descriptors that were registered at the time of the fork. Opening or closing
//! a file can block, so neither may block forks. [`PrivateFd::open`] and the `Drop` implementation
//! explain how each stays correct if a fork happens in the middle.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FileType, Mode, OFlags};

use super::{FORK_COUNT, ProcessLocal, block_forks};

/// The owner of a descriptor that no forked child keeps open.
///
/// Using one in a child panics, so keep it inside a [`ProcessLocal`] or a
/// [`PerProcess`](super::PerProcess).
#[derive(Debug)]
pub struct PrivateFd<T: AsFd>(ProcessLocal<T>);

impl<T: AsFd> PrivateFd<T> {
    /// Creates a socket, an inotify instance or the like. Forks are blocked during `create`, so it
    /// must not block.
    pub fn create(create: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut descriptors = block_forks();
        let owner = create()?;
        descriptors.insert(owner.as_fd().as_raw_fd());
        Ok(Self(ProcessLocal::new(owner)))
    }

    /// Like [`PrivateFd::create`], for both ends of a pipe or of a socket pair.
    pub fn create_pair(create: impl FnOnce() -> io::Result<(T, T)>) -> io::Result<(Self, Self)> {
        let mut descriptors = block_forks();
        let (one, other) = create()?;
        descriptors.extend([&one, &other].map(|owner| owner.as_fd().as_raw_fd()));
        Ok((Self(ProcessLocal::new(one)), Self(ProcessLocal::new(other))))
    }

    /// Opens a file or a directory. Forks are not blocked during `open`, which must do nothing but
    /// open the file.
    ///
    /// A child that is forked meanwhile may inherit the descriptor before it is registered. That
    /// child would share every lock that is later taken through the descriptor. So after such a
    /// fork the file is reopened, which gives an open file description that no child has.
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

    /// Opens and registers the descriptor. Also returns whether a fork happened between the two
    /// steps.
    fn open_once(open: impl FnOnce() -> io::Result<T>) -> io::Result<(Self, bool)> {
        let forks_before = {
            let _no_forks = block_forks();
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

/// Opens the same inode again through `/proc`, which works even if the file has no name or was
/// created with `O_EXCL`.
fn reopen(file: BorrowedFd) -> io::Result<OwnedFd> {
    let preserved_flags =
        OFlags::ACCMODE | OFlags::APPEND | OFlags::NONBLOCK | OFlags::SYNC | OFlags::PATH;
    let flags = rustix::fs::fcntl_getfl(file)? & preserved_flags | OFlags::CLOEXEC;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    // Hide the error's kind, so that a caller does not mistake a missing /proc for a missing file.
    rustix::fs::open(&path, flags, Mode::empty())
        .map_err(|errno| io::Error::other(format!("cannot reopen {path} after a fork: {errno}")))
}

/// Atomically closes the file behind `target`, and makes `target` a duplicate of `source`.
fn replace(target: BorrowedFd, source: BorrowedFd) -> io::Result<()> {
    // SAFETY: both are open, and `target` stays open for its owner.
    match unsafe { libc::dup3(source.as_raw_fd(), target.as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// A descriptor that can be closed without blocking. The `eventfd` wrapper registers it, so
/// children close it too.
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
        // Closing the file can block, so do it before blocking forks: replace the file with a
        // placeholder, which keeps the descriptor's number in use and registered. If no descriptor
        // is free for a placeholder, the step below closes the file itself.
        if let Some(placeholder) = placeholder() {
            let _ = replace(owner.as_fd(), placeholder.as_fd());
        }
        // Deregister and close with forks blocked. Otherwise a child could keep the descriptor
        // open, or close a number that has been reused.
        let mut descriptors = block_forks();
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

    /// Whether a fork completes, within a timeout that is ample on a busy host.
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

    /// Closing a socket with `SO_LINGER` blocks until its peer has read the data that was sent.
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
