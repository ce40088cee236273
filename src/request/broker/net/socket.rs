//! Reads and writes on a non-blocking socket.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

/// Returns the bytes that were available, which may be none. The end of the stream is an error.
pub fn receive<'a>(socket: &OwnedFd, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    match net::recv(socket, &mut *buffer, RecvFlags::empty()) {
        Ok((0, _)) => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok((count, _)) => Ok(&buffer[..count]),
        Err(Errno::AGAIN) => Ok(&[]),
        Err(error) => Err(error.into()),
    }
}

/// Sends what the kernel accepts of `first` and then `second`, and returns the number of bytes.
pub fn send(socket: &OwnedFd, first: &[u8], second: &[u8]) -> io::Result<usize> {
    let slices = [IoSlice::new(first), IoSlice::new(second)];
    let control = &mut SendAncillaryBuffer::default();
    match net::sendmsg(socket, &slices, control, SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        result => Ok(result?),
    }
}

/// The bytes in the socket's send buffer that have not been transmitted yet (`SIOCOUTQNSD`).
#[allow(unsafe_code)]
pub fn unsent_bytes(socket: &OwnedFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one int, or fails and leaves it zero.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut count) };
    count.try_into().unwrap_or(0)
}
