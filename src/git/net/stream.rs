//! A custom `git_stream`: the TCP sockets under libgit2's git, HTTP, TLS and SSH transports.
//!
//! libgit2's own sockets time out only on total silence, stay open in forked children, and bypass
//! the proxy for plain HTTP. Ours are registered with the thread's [`FetchControl`], which measures
//! their progress and can shut them down.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use super::control::{FetchControl, Socket};
use crate::sys::panic::describe_panic;

/// How long a connection to one of a host's addresses may take, if others remain to be tried.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(5);

/// How this thread's connections are made.
#[derive(Clone)]
pub struct Route {
    pub control: Arc<FetchControl>,
    /// For plain HTTP, the proxy to connect to in place of the host.
    pub http_proxy: Option<(String, u16)>,
}

thread_local! {
    static ROUTE: RefCell<Option<Route>> = const { RefCell::new(None) };
}

pub fn use_route(route: Route) {
    ROUTE.set(Some(route));
}

fn open(host: &str, port: u16) -> io::Result<Arc<Socket>> {
    let route = ROUTE.with_borrow(Clone::clone);
    let Route {
        control,
        http_proxy,
    } = route.ok_or_else(|| io::Error::other("no update is running"))?;
    let (host, port) = http_proxy
        .as_ref()
        .map_or((host, port), |http_proxy| (&http_proxy.0, http_proxy.1));
    let failed = |error| io::Error::other(format!("cannot connect to {host} port {port}: {error}"));
    let addresses = (host, port).to_socket_addrs().map_err(failed)?;
    let mut addresses = addresses.peekable();
    let mut last_error = io::ErrorKind::NotFound.into();
    while let Some(address) = addresses.next() {
        match connect_to(address, &control, addresses.peek().map(|_| ADDRESS_TIMEOUT)) {
            Ok(socket) => return Ok(socket),
            Err(error) => last_error = error,
        }
    }
    Err(failed(last_error))
}

fn connect_to(
    address: SocketAddr,
    control: &FetchControl,
    timeout: Option<Duration>,
) -> io::Result<Arc<Socket>> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let create = || Ok(net::socket_with(family, SocketType::STREAM, flags, None)?.into());
    let socket = Arc::new(Socket::create(create)?);
    match net::connect(&**socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno.into()),
    }
    let start = Instant::now();
    let tick = Timespec {
        tv_sec: 0,
        tv_nsec: 50_000_000,
    };
    while poll(&mut [PollFd::new(&**socket, PollFlags::OUT)], Some(&tick))? == 0 {
        if control.check().is_err() || timeout.is_some_and(|limit| start.elapsed() > limit) {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    control.attach(&socket);
    control.check().map_err(io::Error::other)?;
    Ok(socket)
}

/// libgit2's `git_stream`, followed by the three fields of its private `git_socket_stream`, from
/// which its SSH transport reads the descriptor. `build.rs` refuses any release of libgit2 other
/// than the one with which this layout was compared.
#[repr(C)]
struct Stream {
    version: c_int,
    flags: c_uint,
    timeouts: [c_int; 2],
    connect: extern "C" fn(&mut Self) -> c_int,
    certificate_and_set_proxy: [*const c_void; 2],
    read: unsafe extern "C" fn(&mut Self, *mut u8, usize) -> isize,
    write: unsafe extern "C" fn(&mut Self, *const u8, usize, c_int) -> isize,
    close: extern "C" fn(&mut Self) -> c_int,
    free: extern "C" fn(Option<Box<Self>>),
    host_and_port: [*const c_char; 2],
    descriptor: c_int,
    // libgit2 does not know of the fields below.
    peer: (String, u16),
    socket: Option<Arc<Socket>>,
}

#[repr(C)]
struct Registration {
    version: c_int,
    init: unsafe extern "C" fn(*mut *mut Stream, *const c_char, *const c_char) -> c_int,
    wrap: *const c_void,
}

unsafe extern "C" {
    fn git_stream_register(kind: c_int, registration: *const c_void) -> c_int;
}

/// Makes libgit2, which must be initialised, use our sockets.
pub fn register() {
    const STANDARD: c_int = 1;
    let registration = Registration {
        version: 1,
        init,
        wrap: ptr::null(),
    };
    // SAFETY: this has the layout of `git_stream_registration`, and libgit2 copies it.
    let status = unsafe { git_stream_register(STANDARD, (&raw const registration).cast()) };
    assert_eq!(status, 0, "libgit2 refused to register our sockets");
}

unsafe extern "C" fn init(
    out: *mut *mut Stream,
    host: *const c_char,
    port: *const c_char,
) -> c_int {
    callback(|| {
        // SAFETY: libgit2 passes two C strings.
        let [host, port] = [host, port].map(|text| unsafe { CStr::from_ptr(text) });
        let port = port.to_string_lossy().parse().unwrap_or(0);
        let stream = Box::new(Stream::new(host.to_string_lossy().into_owned(), port));
        // SAFETY: `out` is where libgit2 wants the stream, which it hands back to `free`.
        unsafe { out.write(Box::into_raw(stream)) };
        Ok(0)
    })
}

impl Stream {
    fn new(host: String, port: u16) -> Self {
        Self {
            version: 1,
            flags: 0,
            timeouts: [0; 2],
            connect,
            certificate_and_set_proxy: [ptr::null(); 2],
            read,
            write,
            close,
            free,
            host_and_port: [ptr::null(); 2],
            descriptor: -1,
            peer: (host, port),
            socket: None,
        }
    }

    fn connected(&self) -> io::Result<&TcpStream> {
        Ok(self.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?)
    }
}

extern "C" fn connect(stream: &mut Stream) -> c_int {
    callback(|| {
        let socket = open(&stream.peer.0, stream.peer.1)?;
        stream.descriptor = socket.as_raw_fd();
        stream.socket = Some(socket);
        Ok(0)
    })
}

unsafe extern "C" fn read(stream: &mut Stream, buffer: *mut u8, length: usize) -> isize {
    callback(|| {
        // SAFETY: libgit2 lends us `length` bytes, which we only write.
        let buffer = unsafe { slice::from_raw_parts_mut(buffer, length) };
        Ok(stream.connected()?.read(buffer)?.cast_signed())
    })
}

unsafe extern "C" fn write(stream: &mut Stream, data: *const u8, length: usize, _: c_int) -> isize {
    callback(|| {
        // SAFETY: libgit2 lends us `length` bytes.
        let data = unsafe { slice::from_raw_parts(data, length) };
        Ok(net::send(stream.connected()?, data, SendFlags::NOSIGNAL)?.cast_signed())
    })
}

extern "C" fn close(stream: &mut Stream) -> c_int {
    callback(|| {
        (stream.descriptor, stream.socket) = (-1, None);
        Ok(0)
    })
}

extern "C" fn free(stream: Option<Box<Stream>>) {
    callback::<c_int>(|| {
        drop(stream);
        Ok(0)
    });
}

/// Runs the body of a function that libgit2 calls. An error or a panic becomes libgit2's last
/// error and the result -1, since a panic that reached C would abort the process.
fn callback<T: From<i8>>(body: impl FnOnce() -> io::Result<T>) -> T {
    let message = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(result)) => return result,
        Ok(Err(error)) => error.to_string(),
        Err(panic) => describe_panic(&*panic),
    };
    let message = CString::new(message).unwrap_or_default();
    let class = libgit2_sys::GIT_ERROR_NET.cast_signed();
    // SAFETY: libgit2 copies the string.
    unsafe { libgit2_sys::git_error_set_str(class, message.as_ptr()) };
    T::from(-1)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;
    use crate::sys::fork::holds_in_child;

    #[test]
    fn a_panic_in_a_callback_is_an_error_of_libgit2() {
        libgit2_sys::init();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = Stream::new("127.0.0.1".into(), listener.local_addr().unwrap().port());
        use_route(Route {
            control: Arc::default(),
            http_proxy: None,
        });
        assert_eq!(connect(&mut stream), 0);

        // A child that uses its parent's socket panics.
        assert!(holds_in_child(|| {
            let mut byte = 0;
            // SAFETY: `byte` is one byte long.
            let results = unsafe {
                [
                    read(&mut stream, &raw mut byte, 1),
                    write(&mut stream, &raw const byte, 1, 0),
                ]
            };
            results == [-1; 2] && git2::Error::last_error(-1).message().contains("a bug in")
        }));

        // A second borrow of the route panics too.
        assert_eq!(ROUTE.with_borrow_mut(|_| connect(&mut stream)), -1);
    }
}
