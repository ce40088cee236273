//! One attempt to reach the master, and the connection that it leads to.
//!
//! libzmq would reconnect by itself, but in step with the rest of a fleet, with no back-off from a
//! peer that accepts and hangs up, and even for an idle client. Here it only reports the failure.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use zmq::SocketEvent::{CONNECT_RETRIED, CONNECTED, DISCONNECTED};

use super::contexts;
use crate::sys::tcp_info;

const NEVER_MS: i32 = i32::MAX / 2;

unsafe extern "C" {
    fn zmq_socket_monitor(socket: *mut c_void, address: *const c_char, events: c_int) -> c_int;
    fn zmq_send(socket: *mut c_void, data: *const u8, length: usize, flags: c_int) -> c_int;
    safe fn zmq_errno() -> c_int;
}

/// Where and how to connect.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// In libzmq's form: `tcp://[source:port;]host:port`.
    pub address: String,
    /// What to try when `address` fails, as it does while its source port is taken or blocked.
    pub spare_address: Option<String>,
    pub keepalive: Keepalive,
}

/// TCP keepalive. In each field, -1 keeps the system's default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keepalive {
    pub on: i32,
    pub idle: i32,
    pub count: i32,
    pub interval: i32,
}

pub struct Connection {
    socket: zmq::Socket,
    monitor: zmq::Socket,
    established: bool,
    /// libzmq's own descriptor, once the monitor has named it.
    tcp: Option<RawFd>,
    _lease: Arc<zmq::Context>,
}

impl Connection {
    /// Starts to connect, and fails if the peer has not accepted within `patience_ms`.
    pub fn open(address: &str, keepalive: Keepalive, patience_ms: i32) -> zmq::Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let context = contexts::lease()?;
        let connection = Self {
            socket: context.socket(zmq::REQ)?,
            monitor: context.socket(zmq::PAIR)?,
            established: false,
            tcp: None,
            _lease: context,
        };
        let Self {
            socket, monitor, ..
        } = &connection;

        socket.set_linger(0)?;
        // Take no request before the handshake is done: by then it may have expired.
        socket.set_immediate(true)?;
        socket.set_reconnect_ivl(NEVER_MS)?;
        socket.set_connect_timeout(patience_ms)?;
        socket.set_ipv6(address.contains('['))?;
        socket.set_tcp_keepalive(keepalive.on)?;
        socket.set_tcp_keepalive_idle(keepalive.idle)?;
        socket.set_tcp_keepalive_cnt(keepalive.count)?;
        socket.set_tcp_keepalive_intvl(keepalive.interval)?;

        let name = format!("inproc://{}", SERIAL.fetch_add(1, Ordering::Relaxed));
        // After a protocol error libzmq gives up for good, and tells only of the disconnection.
        let events = CONNECTED.to_raw() | CONNECT_RETRIED.to_raw() | DISCONNECTED.to_raw();
        uninterrupted(|| socket.monitor(&name, events.into()))?;
        monitor.set_linger(0)?;
        uninterrupted(|| monitor.connect(&name))?;
        // A socket signals a message only after it has been found empty.
        uninterrupted(|| monitor.get_events())?;

        uninterrupted(|| socket.connect(address))?;
        Ok(connection)
    }

    /// The socket that carries requests, and the one that reports a failure.
    pub fn sockets(&self) -> [&zmq::Socket; 2] {
        [&self.socket, &self.monitor]
    }

    /// Takes in the monitor's news.
    pub fn has_failed(&mut self) -> bool {
        while let Some(event) = receive(&self.monitor) {
            match event.split_first_chunk() {
                Some((&kind, value)) if u16::from_ne_bytes(kind) == CONNECTED.to_raw() => {
                    self.tcp = value.try_into().ok().map(RawFd::from_ne_bytes);
                }
                _ => return true,
            }
        }
        false
    }

    /// Whether a request is still on its way out, and has made headway `within` that time.
    pub fn is_sending(&self, within: Duration) -> bool {
        let idle = self.tcp.and_then(tcp_info::time_since_send_progress);
        idle.is_some_and(|idle| idle < within)
    }

    /// Whether it is up, and awaits no reply.
    pub fn is_sound(&mut self) -> bool {
        !self.has_failed() && self.is_ready()
    }

    /// Whether it was ever seen ready for a request.
    pub fn was_established(&self) -> bool {
        self.established
    }

    /// Takes in the socket's news while no reply is awaited.
    pub fn refresh(&mut self) {
        self.established |= self.is_ready();
    }

    fn is_ready(&self) -> bool {
        let events = uninterrupted(|| self.socket.get_events());
        events.is_ok_and(|events| events.contains(zmq::POLLOUT))
    }

    /// Hands a copy of the request to libzmq. After any error but `ENOMEM`, news will come on one
    /// of the sockets.
    pub fn send(&mut self, payload: &[u8]) -> zmq::Result<()> {
        if !self.established {
            self.refresh();
        }
        if !self.established {
            return Err(zmq::Error::EAGAIN);
        }
        // The zmq crate's own `send` panics if there is no memory for the copy.
        let socket = self.socket.as_mut_ptr();
        // SAFETY: the socket is open, and libzmq copies the bytes.
        let send = || unsafe { zmq_send(socket, payload.as_ptr(), payload.len(), zmq::DONTWAIT) };
        uninterrupted(|| match send() {
            -1 => Err(zmq::Error::from_raw(zmq_errno())),
            _ => Ok(()),
        })
    }

    pub fn reply(&self) -> Option<zmq::Message> {
        receive(&self.socket)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // An event for a monitor whose reader is gone would block libzmq's I/O thread for good.
        // SAFETY: the socket is open, and a null address is how the monitor is stopped.
        unsafe { zmq_socket_monitor(self.socket.as_mut_ptr(), std::ptr::null(), 0) };
    }
}

/// The first frame of the next message, if one is there.
fn receive(socket: &zmq::Socket) -> Option<zmq::Message> {
    let frame = || uninterrupted(|| socket.recv_msg(zmq::DONTWAIT)).ok();
    let first = frame()?;
    let mut more = first.get_more();
    while more {
        more = frame()?.get_more();
    }
    Some(first)
}

/// A signal can interrupt even those calls of libzmq that do not block.
fn uninterrupted<T>(mut call: impl FnMut() -> zmq::Result<T>) -> zmq::Result<T> {
    loop {
        match call() {
            Err(zmq::Error::EINTR) => {}
            result => return result,
        }
    }
}
