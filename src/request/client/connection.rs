//! One attempt to connect a libzmq `REQ` socket to the master, and the resulting connection.
//!
//! libzmq's own reconnection is turned off, and a socket monitor reports failures instead. libzmq
//! would reconnect in step with the rest of a fleet, without backing off from a peer that accepts
//! and then closes, and even for an idle client.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use zmq::SocketEvent::{CONNECT_RETRIED, CONNECTED, DISCONNECTED};

use super::contexts;
use crate::sys::tcp_info;

/// A reconnect interval so long that libzmq reports a failed attempt and never makes another.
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
    /// The address to try if `address` fails, as it does while its source port is in use or
    /// blocked.
    pub fallback_address: Option<String>,
    pub keepalive: Keepalive,
}

/// The TCP keepalive options of tcp(7). In each field, -1 keeps the system's default.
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
    /// The TCP descriptor, which libzmq owns. The monitor reports it once the connection is made.
    tcp: Option<RawFd>,
    _context_lease: Arc<zmq::Context>,
}

impl Connection {
    /// Starts connecting. The attempt fails if the peer has not accepted within `timeout_ms`.
    pub fn open(address: &str, keepalive: Keepalive, timeout_ms: i32) -> zmq::Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let context = contexts::lease()?;
        let connection = Self {
            socket: context.socket(zmq::REQ)?,
            monitor: context.socket(zmq::PAIR)?,
            established: false,
            tcp: None,
            _context_lease: context,
        };
        let Self {
            socket, monitor, ..
        } = &connection;

        socket.set_linger(0)?;
        // Do not let libzmq queue a request before the handshake is done: the request could expire
        // in that queue, and still be sent.
        socket.set_immediate(true)?;
        socket.set_reconnect_ivl(NEVER_MS)?;
        socket.set_connect_timeout(timeout_ms)?;
        socket.set_ipv6(address.contains('['))?;
        socket.set_tcp_keepalive(keepalive.on)?;
        socket.set_tcp_keepalive_idle(keepalive.idle)?;
        socket.set_tcp_keepalive_cnt(keepalive.count)?;
        socket.set_tcp_keepalive_intvl(keepalive.interval)?;

        let name = format!("inproc://{}", SERIAL.fetch_add(1, Ordering::Relaxed));
        // After a protocol error libzmq does not retry, and reports only `DISCONNECTED`.
        let events = CONNECTED.to_raw() | CONNECT_RETRIED.to_raw() | DISCONNECTED.to_raw();
        retry_on_eintr(|| socket.monitor(&name, events.into()))?;
        monitor.set_linger(0)?;
        retry_on_eintr(|| monitor.connect(&name))?;
        // `ZMQ_FD` is edge-triggered: it signals a message only after the socket was found empty.
        retry_on_eintr(|| monitor.get_events())?;

        retry_on_eintr(|| socket.connect(address))?;
        Ok(connection)
    }

    /// The socket that carries requests, and its monitor.
    pub fn sockets(&self) -> [&zmq::Socket; 2] {
        [&self.socket, &self.monitor]
    }

    /// Reads the monitor's pending events, and returns whether one of them reports a failure.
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

    /// Whether part of a request is still unsent, and sending made progress `within` that time.
    pub fn is_sending(&self, within: Duration) -> bool {
        let idle = self.tcp.and_then(tcp_info::time_since_send_progress);
        idle.is_some_and(|idle| idle < within)
    }

    /// Whether the connection is up and awaits no reply.
    pub fn is_reusable(&mut self) -> bool {
        !self.has_failed() && self.is_ready()
    }

    /// Whether the handshake was ever seen to have completed.
    pub fn was_established(&self) -> bool {
        self.established
    }

    /// Processes the socket's pending events while no request is in flight, and notes a completed
    /// handshake.
    pub fn refresh(&mut self) {
        self.established |= self.is_ready();
    }

    fn is_ready(&self) -> bool {
        let events = retry_on_eintr(|| self.socket.get_events());
        events.is_ok_and(|events| events.contains(zmq::POLLOUT))
    }

    /// Hands a copy of the request to libzmq. After any error but `ENOMEM`, one of the two sockets
    /// will become readable, and the caller can try again then.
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
        retry_on_eintr(|| match send() {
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
        // Stop the monitor first. An event for a monitor whose reading socket is closed would block
        // libzmq's I/O thread forever.
        // SAFETY: the socket is open, and a null address stops the monitor.
        unsafe { zmq_socket_monitor(self.socket.as_mut_ptr(), std::ptr::null(), 0) };
    }
}

/// Reads the next message, if one has arrived, and returns its first frame.
fn receive(socket: &zmq::Socket) -> Option<zmq::Message> {
    let frame = || retry_on_eintr(|| socket.recv_msg(zmq::DONTWAIT)).ok();
    let first = frame()?;
    let mut more = first.get_more();
    while more {
        more = frame()?.get_more();
    }
    Some(first)
}

/// Repeats `call` on `EINTR`, which even libzmq's non-blocking calls can return.
fn retry_on_eintr<T>(mut call: impl FnMut() -> zmq::Result<T>) -> zmq::Result<T> {
    loop {
        match call() {
            Err(zmq::Error::EINTR) => {}
            result => return result,
        }
    }
}
