"""Ways to bring the broker to a known state, and to see what it did."""

import contextlib
import os
import re
import socket
from pathlib import Path

import psutil
import salt.payload
import salt.transport.zeromq

from tests.support.fleet import PROBE_HASH, receive, stuck_workers
from tests.support.waiting import wait_for

WORKERS = 3
MEMORY_MB = 16
DISK_MB = 32
TTL = 600
HAS_POOLS = hasattr(salt.transport.zeromq.RequestServer, "zmq_device_pooled")


def queue_up(fleet, *requests, **options):
    """Return a socket whose requests the broker has read: it answers garbage itself, in order."""
    asker = fleet.send(*requests, b"\xc1", **options)
    assert receive(asker) == {"msg": "bad load"}
    return asker


def peers(master):
    connections = master.queue_process().net_connections("tcp")
    return {each.raddr for each in connections if each.raddr}


def ask_and_leave(master, fleet, *requests, **options):
    before = peers(master)
    asker = queue_up(fleet, *requests, **options)
    (address,) = peers(master) - before
    asker.close(linger=0)
    wait_for(lambda: address not in peers(master), "the broker to see the asker go")


@contextlib.contextmanager
def frozen_worker(master, member):
    """Stop the worker that answered last, which gets the next request."""
    name = f"frozen-{len(master.renders())}"
    member.fleet.ask(member.pillar_request(name=name))
    worker = psutil.Process(master.renders(name)[0][2])
    worker.suspend()
    try:
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
        yield worker
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()


def settle(master, member):
    """Wait until no worker has an answer on its way, so that none gets ahead of a frozen one."""
    with stuck_workers(master, member, WORKERS) as (askers, _):
        pass
    for asker in askers:
        receive(asker)


def spool_files(process):
    """Return the folder of each file without a name that `process` has open."""
    folders = []
    for descriptor in os.scandir(f"/proc/{process.pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = Path(os.readlink(descriptor))
            # A file made with O_TMPFILE, or else unlinked. pytest's output goes to such files too.
            if (
                re.fullmatch(r"(#\d+|\.tmp\w{6}) \(deleted\)", path.name)
                and int(descriptor.name) > 2
            ):
                folders.append(path.parent)
    return folders


def log_entries(master):
    return len(re.findall(r"^\d{4}-", master.log(), re.MULTILINE))


def dial(master):
    return socket.create_connection((master.config["interface"], master.config["ret_port"]), 90)


def read_to_the_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def is_served(member):
    return member.read(member.fleet.ask(member.cheap_request())) == PROBE_HASH


def events_of(events, tag, count):
    """Return their data in the order in which workers fired them, which the bus may not keep."""
    wait_for(lambda: len(events.seen(tag)) >= count, f"{count} events")
    fired = sorted((data for _, data in events.seen(tag)), key=lambda data: data["_stamp"])
    return [data["data"] for data in fired]
