"""Salt's less common options, all on one master."""

import contextlib
import signal
import socket
import zlib

import psutil

from tests.integration.broker.support import (
    HAS_POOLS,
    TTL,
    connect_tcp,
    enqueue,
    is_served,
    read_to_the_end,
    send_and_disconnect,
)
from tests.support.fleet import Fleet, PillarMaster, receive, stuck_workers
from tests.support.ports import free_port
from tests.support.slow_peers import HANDSHAKE
from tests.support.waiting import wait_for


def send_signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def free_worker_port(pools):
    """Return a ``tcp_master_workers`` with which each pool's port is free."""
    while True:
        base = free_port() - 1000
        with contextlib.suppress(OSError):
            for offset in [0, *(zlib.adler32(pool.encode()) % 1000 for pool in pools)]:
                socket.create_server(("127.0.0.1", base + offset)).close()
            return base


def test_ipv6_tcp_workers_pools_heartbeats_rotation_and_sigterm(scratch):
    pools = {
        "pillars": {"worker_count": 1, "commands": ["_pillar"]},
        "rest": {"worker_count": 1, "commands": ["*"]},
    }
    ports = ("tcp_master_pub_port", "tcp_master_pull_port", "tcp_master_publish_pull")
    config = {
        "hotpath": ["request_broker"],
        "interface": "::1",
        "ipv6": True,
        "ipc_mode": "tcp",
        "tcp_master_workers": free_worker_port(pools),
        **{name: free_port() for name in ports},
        "zmq_heartbeat_ivl": 100,
        "zmq_heartbeat_timeout": 10_000,
        "hotpath_broker_keep_pillar_seconds": TTL,
        "loop_interval": 1,
        "minimum_auth_version": 2,
        **({"worker_pools": pools} if HAS_POOLS else {}),
    }
    with PillarMaster(scratch / "m", **config) as master, Fleet(scratch / "f", master) as fleet:
        web = fleet.sign_in("web")
        with stuck_workers(master, web, 1) as ([client], [pid]):
            assert is_served(web)
            with connect_tcp(master) as silent:
                silent.sendall(HANDSHAKE)
                assert b"\x04PING" in read_to_the_end(silent)
        assert web.read_pillar(receive(client)) == {"for": "web"}
        if HAS_POOLS:
            with stuck_workers(master, web, 1):
                client = enqueue(fleet, web.pillar_request(name="pooled"))
                assert is_served(web)
            receive(client)
            assert master.renders("pooled") == [("web", "pooled", pid)]

        request = web.pillar_request()
        kept = fleet.ask(request)
        assert fleet.ask(request) == kept
        dropfile = master.root / "dropfile"
        dropfile.write_text(master.opts["id"])
        dropfile.chmod(0o400)
        dropfile.rename(master.root / "cache" / ".dfn")
        wait_for(lambda: fleet.ask(request) != kept, "the rotation", interval=0.2)
        # No request has come under the new key, yet a worker that was idle refuses the old one.
        web.version = 2
        stale = web.cheap_request()
        wait_for(lambda: fleet.ask(stale) == "bad load", "the old key to go", interval=1.5)

        # So a write under the old key is lost if its sender has left, and the loss is logged.
        queue = master.queue_process()
        others = [process for process in master.processes() if process != queue]
        send_signal(others, signal.SIGSTOP)
        send_and_disconnect(master, fleet, web.event_request("stale", 1))
        send_signal(others, signal.SIGCONT)
        wait_for(lambda: "A key may have rotated" in master.log(), "the loss to be reported")

        # Check before sending the signal, because Salt's handler can re-enter itself and log a
        # traceback.
        assert "saltext/hotpath/_broker" not in master.log()
        master.process.terminate()
        wait_for(lambda: has_ended(queue), "the broker to end")
