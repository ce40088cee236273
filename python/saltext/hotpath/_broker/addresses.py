"""The addresses on which the broker listens, derived from Salt's options as stock does."""

from __future__ import annotations

import os
import socket
import zlib
from typing import Union

from saltext.hotpath.config import Opts

#: A host and port, or the path of a Unix socket.
Address = Union[tuple[str, int], str]


def of_clients(opts: Opts) -> Address:
    """Return the request port. ``interface`` is an address, ``*`` or a network device's name."""
    host = str(opts["interface"]).strip("[]")
    has_ipv6 = opts.get("ipv6") is True
    if host == "*":
        host = "::" if has_ipv6 else "0.0.0.0"
    elif host in (name for _, name in socket.if_nameindex()):
        host = _address_of_device(host, socket.AF_INET6 if has_ipv6 else socket.AF_INET)
    return host, int(opts["ret_port"])


def _address_of_device(name: str, family: socket.AddressFamily) -> str:
    import psutil  # type: ignore[import-untyped]

    for entry in psutil.net_if_addrs().get(name, ()):
        if entry.family == family:
            return str(entry.address)
    raise OSError(f"interface is {name!r}, which has no {family.name} address")


def of_workers(opts: Opts, pool: str) -> Address:
    """Return the address that the workers of `pool` connect to. Without pools, `pool` is empty."""
    if opts.get("ipc_mode") == "tcp":
        offset = zlib.adler32(pool.encode()) % 1000 if pool else 0
        return "127.0.0.1", int(opts.get("tcp_master_workers", 4515)) + offset
    return os.path.join(opts["sock_dir"], f"workers-{pool}.ipc" if pool else "workers.ipc")
