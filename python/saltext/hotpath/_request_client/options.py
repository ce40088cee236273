"""Reads the master's address and the socket options from Salt's configuration."""

from __future__ import annotations

import socket

import salt.transport.zeromq

from saltext.hotpath import config
from saltext.hotpath._core import log_once
from saltext.hotpath._native import ClientHandle, EventLoopDriver

_MAX_PORT = 65535
_SYSTEM_DEFAULT = -1
#: The largest value that Linux accepts for each option.
_MAX_KEEPALIVE = {
    "tcp_keepalive_idle": 32767,
    "tcp_keepalive_cnt": 127,
    "tcp_keepalive_intvl": 32767,
}


class Options:
    def __init__(self, opts: config.Opts) -> None:
        self.address, self.fallback_address = _addresses(opts)
        self.keepalive = _keepalive(opts)
        self.max_backlog = min(config.REQUEST_BACKLOG_MB.read(opts), 1 << 40) << 20

    def open(self, driver: EventLoopDriver) -> ClientHandle:
        return driver.open(self.address, self.fallback_address, self.keepalive, self.max_backlog)


def _addresses(opts: config.Opts) -> tuple[str, str | None]:
    """Return the ZeroMQ address to connect to, and the one to fall back to, if any."""
    uri: str = salt.transport.zeromq.RequestClient.get_master_uri(opts)
    source_ip, source_port = opts.get("source_ip"), _source_port(opts)
    if not (source_ip or source_port) or ";" in uri or not uri.startswith("tcp://"):
        return uri, None

    # A minion always has a master_uri, and Salt leaves the source address out of it. Add the source
    # in ZeroMQ's form: tcp://source:port;host:port.
    master = uri.removeprefix("tcp://")
    is_ipv6 = master.startswith("[")
    host = str(source_ip or ("::" if is_ipv6 else "0.0.0.0")).strip("[]")
    try:
        with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
            probe.bind(socket.getaddrinfo(host, 0, probe.family)[0][4])
    except (OSError, ValueError) as error:
        log_once.error(f"Ignoring the source address {host!r} for requests to {master}: {error}")
        return uri, None
    source = f"[{host}]" if is_ipv6 else host
    any_port = f"tcp://{source}:0;{master}"
    if not source_port:
        return any_port, None
    # Only one connection to the master can use the source port, and a minion needs several at once.
    return f"tcp://{source}:{source_port};{master}", any_port


def _source_port(opts: config.Opts) -> int:
    value = opts.get("source_ret_port") or 0
    if str(value).strip().isdecimal() and int(value) <= _MAX_PORT:
        return int(value)
    log_once.error(f"source_ret_port is {value!r}, which is not a port number. Using any port.")
    return 0


def _keepalive(opts: config.Opts) -> tuple[int, int, int, int]:
    on = config.as_bool(opts.get("tcp_keepalive", _SYSTEM_DEFAULT))
    idle, count, interval = (_keepalive_option(opts, *entry) for entry in _MAX_KEEPALIVE.items())
    return _SYSTEM_DEFAULT if on is None else int(on), idle, count, interval


def _keepalive_option(opts: config.Opts, key: str, limit: int) -> int:
    value = opts.get(key, _SYSTEM_DEFAULT)
    try:
        number = int(float(value))
    except (TypeError, ValueError, OverflowError):
        number = 0
    if number == _SYSTEM_DEFAULT or 1 <= number <= limit:
        return number
    log_once.error(
        f"{key} is {value!r}, but must be -1 or from 1 to {limit}. Using the system's default."
    )
    return _SYSTEM_DEFAULT
