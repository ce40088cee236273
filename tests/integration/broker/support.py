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


def enqueue(fleet, *requests, **options):
    """Send `requests` on a new socket, and return it once the broker has queued them.

    They are followed by a byte of garbage, which the broker answers itself after it has read them.
    """
    client = fleet.send(*requests, b"\xc1", **options)
    assert receive(client) == {"msg": "bad load"}
    return client


def peers(master):
    connections = master.queue_process().net_connections("tcp")
    return {each.raddr for each in connections if each.raddr}


def send_and_disconnect(master, fleet, *requests, **options):
    """Queue `requests`, and return once the broker has closed their connection."""
    before = peers(master)
    client = enqueue(fleet, *requests, **options)
    (address,) = peers(master) - before
    client.close(linger=0)
    wait_for(lambda: address not in peers(master), "the broker to see the client go")


@contextlib.contextmanager
def frozen_worker(master, member):
    """Suspend the worker that replied last, which is the one that gets the next request."""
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


def wait_for_idle_workers(master, member):
    """Wait until every worker has replied, so that none is picked ahead of a frozen worker."""
    with stuck_workers(master, member, WORKERS) as (clients, _):
        pass
    for client in clients:
        receive(client)


def spool_files(process):
    """Return the folder of each unlinked file that `process` has open."""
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


def connect_tcp(master):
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
    """Return the data of `count` events in the order of firing, which the bus may not keep."""
    wait_for(lambda: len(events.seen(tag)) >= count, f"{count} events")
    fired = sorted((data for _, data in events.seen(tag)), key=lambda data: data["_stamp"])
    return [data["data"] for data in fired]
