"""Measures how long a healthy minion waits while slow or heavy peers use the same master.

Usage: python -m tests.bench.slow_peers [SCENARIO | SIDE ...]

Each scenario runs on a real master at default settings, in a network namespace with small socket
buffers.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import salt.payload
import zmq

from tests.bench.table import OURS, SIDES, duration
from tests.support.daemons import scratch_folder
from tests.support.fleet import Fleet, Member, PillarMaster, receive
from tests.support.slow_peers import SlowPeers, in_small_buffer_network, peak_growth, return_request

WORKERS = 5
TIMEOUT_SECONDS = 40
MAX_SCENARIO_SECONDS = 600


#: A job cache that stores nothing, and sleeps for the ``seconds`` that a return names.
JOB_CACHE = """
import time

def prep_jid(nocache=False, passed_jid=None):
    return passed_jid

def save_load(jid, load, minions=None):
    pass

def get_load(jid):
    return {}

def returner(load):
    time.sleep(load.get("seconds", 0))
"""


@dataclass(frozen=True)
class SlowLinks:
    """A scenario in which many minions upload or download over slow links."""

    minions: int
    #: The size of each minion's return. With 0, each downloads a chunk of 1 MiB instead.
    upload: int = 0

    @property
    def rate(self):
        return 64_000 if self.upload else 24_000

    def __str__(self):
        what = f"upload {self.upload // 10**6} MB" if self.upload else "download 1 MiB"
        return f"{self.minions:,} {what} at {self.rate // 1000} kB/s" if self.minions else "None"

    @contextlib.contextmanager
    def play(self, master, fleet, members):
        """Start the scenario. Yield two functions: whether it still runs, and its outcome."""
        requests = [
            return_request(member, self.upload) if self.upload else PROBES["File chunk"](member)
            for member in members[: self.minions]
        ]
        with SlowPeers(master, self.rate) as peers:
            for request in requests:
                peers.add([request])

            def outcome():
                # An error reply is a short unencrypted string.
                served = sum(len(reply) >= 64 for reply in peers.replies)
                return f"{served:,} served, {len(peers.cut_off):,} cut off"

            yield (lambda: peers.unfinished), outcome


@dataclass(frozen=True)
class Clients:
    """A scenario of clients on a fast link, each of which repeats its request once answered."""

    title: str
    count: int
    make_request: Callable
    #: How long the clients keep repeating. With 0, each sends one request.
    seconds: int = 0
    minions: int = 1

    def __str__(self):
        return self.title

    @contextlib.contextmanager
    def play(self, master, fleet, members):
        request, answered_at = self.make_request(members[0]), []
        # Use another context, so that they do not share the healthy minion's I/O thread.
        context = zmq.Context()
        sockets = [context.socket(zmq.DEALER) for _ in range(self.count)]
        start = time.monotonic()

        def run():
            poller = zmq.Poller()
            for socket in sockets:
                socket.connect(fleet.uri)
                socket.send_multipart([b"", request], copy=False)
                poller.register(socket, zmq.POLLIN)
            while poller.sockets and (ready := poller.poll(1000 * MAX_SCENARIO_SECONDS)):
                for socket, _ in ready:
                    socket.recv_multipart()
                    answered_at.append(time.monotonic() - start)
                    if answered_at[-1] < self.seconds:
                        socket.send_multipart([b"", request], copy=False)
                    else:
                        poller.unregister(socket)

        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield thread.is_alive, lambda: f"{len(answered_at):,} in {duration(answered_at[-1])}"
        finally:
            thread.join()
            context.destroy(linger=0)


def undecryptable_request(size):
    """Return a builder of protocol 2 requests that no key of the master's can decrypt."""
    return lambda _: salt.payload.dumps({"enc": "aes", "load": bytes(size), "version": 2})


def slow_return(member):
    return member.request("_return", jid="1" * 20, fun="test.ping", seconds=0.5, **{"return": 1})


SCENARIOS = {
    "idle": SlowLinks(0),
    "down": SlowLinks(400),
    "down-x10": SlowLinks(4000),
    "up": SlowLinks(40, upload=5_000_000),
    "up-x10": SlowLinks(400, upload=5_000_000),
    "returns": Clients("One minion's 30 returns of 0.5 s", 30, slow_return),
    "large": Clients("4 strangers send 100 MB", 4, undecryptable_request(100_000_000), seconds=10),
    "medium": Clients("200 strangers send 1 MB", 200, undecryptable_request(1_000_000), seconds=10),
    "nested": Clients(
        "200 strangers send deep nesting", 200, lambda _: b"\x91" * 10**6, seconds=10
    ),
}

PROBES = {
    "Ping": lambda member: member.fleet.clear({"cmd": "ping"}),
    "Return": lambda member: return_request(member, 100),
    "6 MB return": lambda member: return_request(member, 6_000_000),
    "File chunk": lambda member: member.request("_serve_file", path="big", loc=0, saltenv="base"),
    "Pillar": lambda member: member.pillar_request(),
}


def seconds_to_reply(member, request):
    """Return the seconds to the reply on a new connection, or the timeout if none comes."""
    start = time.monotonic()
    socket = member.fleet.send(request, rcvtimeo=1000 * TIMEOUT_SECONDS, linger=0)
    with socket, contextlib.suppress(zmq.Again):
        assert not isinstance(receive(socket), str), "the master refused the request"
    return time.monotonic() - start


def measure(scenario, master, healthy, members):
    """Return the cells of a row. The probes run from the scenario's start to its end."""
    worst = dict.fromkeys(PROBES, 0)
    with (
        peak_growth(master.queue_process()) as growth,
        scenario.play(master, healthy.fleet, members) as (is_running, outcome),
    ):
        start = time.monotonic()
        while time.monotonic() - start < (MAX_SCENARIO_SECONDS if is_running() else 5):
            for name, probe in PROBES.items():
                worst[name] = max(worst[name], seconds_to_reply(healthy, probe(healthy)))
            time.sleep(1)
    return [*map(duration, worst.values()), outcome(), f"{growth() >> 20:,} MiB"]


def sign_in_all(fleet, count):
    members = [Member(fleet, f"slow-{number}") for number in range(count)]
    with fleet.connect(zmq.REQ) as socket:
        for member in members:
            socket.send(member.sign_in_request())
            member.accept(salt.payload.loads(socket.recv()))
    return members


def main(names):
    sides = [side for side in SIDES if side in names] or SIDES
    scenarios = [SCENARIOS[name] for name in names if name not in SIDES] or SCENARIOS.values()
    columns = ["Other peers", "Master", *PROBES, "Their requests", "Queue's growth"]
    print("\nA healthy minion's longest wait (wall)\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for side in sides:
        # The requests are built early, and stock counts time in the queue towards their TTL.
        config = {"hotpath": side == OURS, "request_server_ttl": 3600, "minimum_auth_version": 2}
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch_folder())
            master = PillarMaster(
                folder / "master", worker_threads=WORKERS, master_job_cache="sleepy", **config
            )
            (master.root / "modules" / "returners").mkdir()
            (master.root / "modules" / "returners" / "sleepy.py").write_text(JOB_CACHE)
            stack.enter_context(master)
            fleet = stack.enter_context(Fleet(folder / "fleet", master))
            (master.states / "big").write_bytes(os.urandom(1 << 20))
            healthy = fleet.sign_in("healthy")
            members = sign_in_all(fleet, max(scenario.minions for scenario in scenarios))
            # A worker's first request of each kind loads modules.
            for probe in PROBES.values():
                for socket in [fleet.send(probe(healthy)) for _ in range(4 * WORKERS)]:
                    receive(socket)
            for scenario in scenarios:
                cells = [scenario, side, *measure(scenario, master, healthy, members)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        main(sys.argv[2:])
    elif unknown := set(sys.argv[1:]) - {*SCENARIOS, *SIDES}:
        sys.exit(f"Unknown: {', '.join(unknown)}. There are: {', '.join([*SCENARIOS, *SIDES])}.")
    else:
        command = [sys.executable, "-u", "-m", __spec__.name, "--inside", *sys.argv[1:]]
        sys.exit(subprocess.call(in_small_buffer_network(*command)))
