//! Asks the kernel how a connection's sending goes, which libzmq does not tell.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::time::Duration;

/// Whether bytes wait to go out on `socket`, and others have gone and been heard of `within`.
///
/// libzmq may have closed `socket` by now. That can give a wrong answer, and nothing worse.
pub fn is_moving(socket: RawFd, within: Duration) -> bool {
    // SAFETY: it is all integers. What the kernel does not fill in stays zero.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut size = libc::socklen_t::try_from(size_of_val(&info)).unwrap_or_default();
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_INFO);
    // SAFETY: the kernel writes at most `size` bytes to `info`.
    unsafe { libc::getsockopt(socket, level, name, (&raw mut info).cast(), &raw mut size) };
    // A stuck peer's kernel still answers probes, and a lost peer is still sent data.
    let still_ms = info.tcpi_last_data_sent.max(info.tcpi_last_ack_recv);
    info.tcpi_notsent_bytes > 0 && Duration::from_millis(still_ms.into()) < within
}
