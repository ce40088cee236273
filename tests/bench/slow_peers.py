"""A healthy minion beside slow ones: ``python -m tests.bench.slow_peers [SCENE ...]``.

Each scene runs on a real master at default settings, in a network with small socket buffers.
"""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import salt.payload
import zmq

from tests.bench.table import OURS, SIDES, duration
from tests.support.daemons import scratch_folder
from tests.support.fleet import Fleet, Member, PillarMaster, receive
from tests.support.slow_peers import SlowPeers, in_small_buffer_network, peak_growth, return_request

WORKERS = 5
TIMEOUT_SECONDS = 40


@dataclass(frozen=True)
class Scene:
    peers: int
    #: The size of each one's return. Without one, it downloads a chunk of 1 MiB.
    upload: int = 0

    @property
    def rate(self):
        return 64_000 if self.upload else 24_000

    def __str__(self):
        what = f"upload {self.upload // 10**6} MB" if self.upload else "download 1 MiB"
        return f"{self.peers:,} {what} at {self.rate // 1000} kB/s"


SCENES = {
    "idle": Scene(0),
    "down": Scene(400),
    "down-x10": Scene(4000),
    "up": Scene(40, upload=5_000_000),
    "up-x10": Scene(400, upload=5_000_000),
}

PROBES = {
    "Ping": lambda member: member.fleet.clear({"cmd": "ping"}),
    "Return": lambda member: return_request(member, 100),
    "6 MB return": lambda member: return_request(member, 6_000_000),
    "File chunk": lambda member: member.request("_serve_file", path="big", loc=0, saltenv="base"),
    "Pillar": lambda member: member.pillar_request(),
}


def time_of(member, request):
    """Return the seconds to the reply on a new connection, or the timeout if none comes."""
    start = time.monotonic()
    socket = member.fleet.send(request, rcvtimeo=1000 * TIMEOUT_SECONDS, linger=0)
    with socket, contextlib.suppress(zmq.Again):
        assert not isinstance(receive(socket), str), "the master refused the request"
    return time.monotonic() - start


def play(scene, master, healthy, members):
    """Return the cells of a row. The probes run from the peers' start until the last has ended."""
    if scene.upload:
        requests = [return_request(member, scene.upload) for member in members[: scene.peers]]
    else:
        requests = [PROBES["File chunk"](member) for member in members[: scene.peers]]
    worst = dict.fromkeys(PROBES, 0)
    with peak_growth(master.queue_process()) as growth, SlowPeers(master, scene.rate) as peers:
        for request in requests:
            peers.add([request])
        start = time.monotonic()
        while time.monotonic() - start < (600 if peers.unfinished else 10):
            for name, probe in PROBES.items():
                worst[name] = max(worst[name], time_of(healthy, probe(healthy)))
            time.sleep(1)
    # An error is a short string in the clear.
    served = sum(len(reply) >= 64 for reply in peers.replies)
    return [*map(duration, worst.values()), served, len(peers.cut_off), f"{growth() >> 20} MiB"]


def sign_in_all(fleet, count):
    members = [Member(fleet, f"slow-{number}") for number in range(count)]
    with fleet.connect(zmq.REQ) as socket:
        for member in members:
            socket.send(member.sign_in_request())
            member.accept(salt.payload.loads(socket.recv()))
    return members


def main(names):
    sides = [side for side in SIDES if side in names] or SIDES
    scenes = [SCENES[name] for name in names if name not in SIDES] or SCENES.values()
    columns = ["Slow peers", "Master", *PROBES, "Served", "Cut off", "Queue's growth"]
    print("\nA healthy minion's longest wait (wall)\n")
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for side in sides:
        # Stock holds a request's time in the queue against it, and the requests are made early.
        config = {"worker_threads": WORKERS, "hotpath": side == OURS, "request_server_ttl": 3600}
        with (
            scratch_folder() as folder,
            PillarMaster(folder / "master", **config) as master,
            Fleet(folder / "fleet", master) as fleet,
        ):
            (master.states / "big").write_bytes(os.urandom(1 << 20))
            healthy = fleet.sign_in("healthy")
            members = sign_in_all(fleet, max(scene.peers for scene in scenes))
            # A worker's first request of each kind loads modules.
            for probe in PROBES.values():
                for socket in [fleet.send(probe(healthy)) for _ in range(4 * WORKERS)]:
                    receive(socket)
            for scene in scenes:
                cells = [scene if scene.peers else "None", side]
                cells += play(scene, master, healthy, members)
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        main(sys.argv[2:])
    elif unknown := set(sys.argv[1:]) - {*SCENES, *SIDES}:
        sys.exit(f"Unknown: {', '.join(unknown)}. There are: {', '.join([*SCENES, *SIDES])}.")
    else:
        command = [sys.executable, "-u", "-m", __spec__.name, "--inside", *sys.argv[1:]]
        sys.exit(subprocess.call(in_small_buffer_network(*command)))
