//! The kernel's statistics for a TCP connection, from the `TCP_INFO` socket option of tcp(7).
//!
//! Each function returns `None` if the socket is not TCP, or if the kernel is too old to have the
//! field: `struct tcp_info` grows at its end, and the kernel reports how much of it was filled in.
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use libc::tcp_info;

/// Total bytes received from the peer, whether or not they have been read. Needs Linux 4.1.
pub fn bytes_received(socket: BorrowedFd<'_>) -> Option<u64> {
    let info = query(
        socket.as_raw_fd(),
        offset_of!(tcp_info, tcpi_bytes_received),
    )?;
    Some(info.tcpi_bytes_received)
}

/// Total bytes that the peer has acknowledged. The SYN may count as one. Needs Linux 4.1.
pub fn bytes_acked(socket: BorrowedFd<'_>) -> Option<u64> {
    let info = query(socket.as_raw_fd(), offset_of!(tcp_info, tcpi_bytes_acked))?;
    Some(info.tcpi_bytes_acked)
}

/// Time since sending last made progress, or `None` if no bytes wait to be sent. Needs Linux 4.6.
///
/// This takes a raw descriptor, for a socket that a library owns and may have closed by now. A
/// stale descriptor can give a wrong answer, and nothing worse.
pub fn time_since_send_progress(socket: RawFd) -> Option<Duration> {
    let info = query(socket, offset_of!(tcp_info, tcpi_notsent_bytes))?;
    // Progress needs both: the kernel of a peer that has stopped reading still acknowledges
    // window probes, and data is still retransmitted to a peer that has vanished.
    let idle_ms = info.tcpi_last_data_sent.max(info.tcpi_last_ack_recv);
    (info.tcpi_notsent_bytes > 0).then(|| Duration::from_millis(idle_ms.into()))
}

/// Returns the statistics if the kernel filled in the field at `field_offset`.
fn query(socket: RawFd, field_offset: usize) -> Option<tcp_info> {
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut info: tcp_info = unsafe { std::mem::zeroed() };
    let mut length = libc::socklen_t::try_from(size_of_val(&info)).ok()?;
    let (level, name, buffer) = (libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast());
    // SAFETY: the kernel writes at most `length` bytes to `info`.
    let status = unsafe { libc::getsockopt(socket, level, name, buffer, &raw mut length) };
    (status == 0 && usize::try_from(length).ok()? > field_offset).then_some(info)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn connected_pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (client, listener.accept().unwrap().0)
    }

    #[test]
    fn counts_the_bytes_of_each_direction() {
        let (mut client, mut server) = connected_pair();
        let acked_at_start = bytes_acked(client.as_fd()).unwrap();
        client.write_all(&[0; 1000]).unwrap();
        server.read_exact(&mut [0; 1000]).unwrap();
        // The reply carries the acknowledgement of the request.
        server.write_all(&[0; 7]).unwrap();
        client.read_exact(&mut [0; 7]).unwrap();
        assert_eq!(bytes_received(client.as_fd()), Some(7));
        assert_eq!(bytes_acked(client.as_fd()), Some(acked_at_start + 1000));
    }

    #[test]
    fn send_progress_is_reported_only_while_bytes_wait() {
        let (mut client, _server) = connected_pair();
        assert_eq!(time_since_send_progress(client.as_raw_fd()), None);
        client.set_nonblocking(true).unwrap();
        while client.write(&[0; 4096]).is_ok() {}
        assert!(time_since_send_progress(client.as_raw_fd()).is_some());
    }

    #[test]
    fn a_socket_that_is_not_tcp_has_no_statistics() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        assert_eq!(bytes_received(socket.as_fd()), None);
        assert_eq!(bytes_acked(socket.as_fd()), None);
    }
}
