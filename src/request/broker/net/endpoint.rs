//! TCP and Unix socket addresses, and how to listen on them or connect to them.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, fs, io};

use rustix::fs::{Mode, chmod};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Debug)]
pub enum Endpoint {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(formatter, "{host} port {port}"),
            Self::Unix(path) => path.display().fmt(formatter),
        }
    }
}

impl Endpoint {
    pub fn listen(&self, backlog: i32) -> io::Result<OwnedFd> {
        let listening = self.bind().and_then(|socket| {
            net::listen(&socket, backlog)?;
            Ok(socket)
        });
        listening.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on {self}: {error}"))
        })
    }

    fn bind(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Tcp(host, port) => bind_tcp(resolve(host, *port)?),
            Self::Unix(path) => {
                let socket = stream_socket(AddressFamily::UNIX)?;
                // Remove an earlier broker's socket file. If that fails, `bind` reports the error.
                let _ = fs::remove_file(path);
                net::bind(&socket, &SocketAddrUnix::new(path)?)?;
                chmod(path, Mode::RUSR | Mode::WUSR)?;
                Ok(socket)
            }
        }
    }

    /// Connects to a listener on this host.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Tcp(host, port) => {
                let stream =
                    TcpStream::connect_timeout(&resolve(host, *port)?, Duration::from_secs(1))?;
                // If nothing listens, the kernel may pick the same port for our end, and the socket
                // connects to itself.
                if stream.local_addr()? == stream.peer_addr()? {
                    sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
                    return Err(io::ErrorKind::ConnectionRefused.into());
                }
                stream.set_nodelay(true)?;
                stream.set_nonblocking(true)?;
                Ok(stream.into())
            }
            Self::Unix(path) => {
                let socket = stream_socket(AddressFamily::UNIX)?;
                net::connect(&socket, &SocketAddrUnix::new(path)?)?;
                Ok(socket)
            }
        }
    }
}

/// Accepts a connection. A TCP connection comes with the peer's address.
pub fn accept(listener: &OwnedFd) -> rustix::io::Result<(OwnedFd, Option<SocketAddr>)> {
    let (socket, address) = net::acceptfrom_with(listener, FLAGS)?;
    Ok((socket, address.and_then(|address| address.try_into().ok())))
}

fn resolve(host: &str, port: u16) -> io::Result<SocketAddr> {
    let mut addresses = (host, port).to_socket_addrs()?;
    addresses
        .next()
        .ok_or(io::ErrorKind::AddrNotAvailable.into())
}

fn stream_socket(family: AddressFamily) -> io::Result<OwnedFd> {
    Ok(net::socket_with(family, SocketType::STREAM, FLAGS, None)?)
}

/// Accepted sockets inherit the options that are set here.
fn bind_tcp(address: SocketAddr) -> io::Result<OwnedFd> {
    let is_ipv6 = address.is_ipv6();
    let socket = stream_socket(if is_ipv6 {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    })?;
    if is_ipv6 {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    // The same keepalive as in current Salt, which detects a dead peer in under two minutes.
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(15))?;
    sockopt::set_tcp_keepcnt(&socket, 3)?;
    net::bind(&socket, &address)?;
    Ok(socket)
}
