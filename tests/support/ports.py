"""Allocates ports that stay free until a daemon binds them, even beside other test processes.

Each process reserves a block of ports by binding an abstract Unix socket that is named after the
block. The kernel releases the name when the process exits.
"""

import contextlib
import functools
import itertools
import socket

#: The first port of each block. All lie below the kernel's ephemeral ports, which start at 32768.
BLOCKS = range(10_000, 31_000, 1500)
#: The ports that are handed out, as offsets into a block. The first 1,000 are left for Salt's
#: worker pools, whose ports lie up to 1,000 above a configured one.
OFFSETS = range(1000, 1500)


@functools.cache
def _own_block():
    """Reserve a block. Return the reserving descriptor, and an endless iterator over the ports."""
    claim = socket.socket(socket.AF_UNIX)
    for block in BLOCKS:
        with contextlib.suppress(OSError):
            claim.bind(f"\0hotpath-test-ports-{block}")
            return claim.detach(), itertools.cycle(block + offset for offset in OFFSETS)
    raise RuntimeError("too many test runs at once")


def free_port():
    _, ports = _own_block()
    for port in itertools.islice(ports, len(OFFSETS)):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is free")
