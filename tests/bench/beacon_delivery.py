"""Measures how fast a burst of file events gets from a real minion to a real master.

Usage: python -m tests.bench.beacon_delivery [FILES]
"""

import os
import re
import socket
import sys
import threading
import time

import psutil

from tests.support.beacons import Reported
from tests.support.daemons import Master, Minion, scratch_folder
from tests.support.waiting import wait_for


class BusRecorder:
    """Stores the raw bytes of a master's event bus. Salt's own listener is too slow for a flood."""

    def __init__(self, master):
        self._chunks = []
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"{master.config['sock_dir']}/master_event_pub.ipc")
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        while chunk := self._socket.recv(1 << 20):
            self._chunks.append(chunk)

    def names(self):
        return [name.decode() for name in re.findall(rb"/(\d+\.new)", b"".join(self._chunks))]


def cpu_seconds(node):
    return sum(sum(process.cpu_times()[:2]) for process in node.processes())


def flood(master, minion, watched, names):
    recorder, process, pings = BusRecorder(master), psutil.Process(minion.loop_pid), []
    memory, master_cpu, began = process.memory_info().rss, cpu_seconds(master), time.monotonic()
    for name in names:
        os.mknod(watched / name)
    memory = process.memory_info().rss - memory

    def has_arrived():
        asked = time.monotonic()
        assert minion.ask("test.ping")
        pings.append(time.monotonic() - asked)
        count = len(recorder.names())
        print(f"{time.monotonic() - began:5.0f} s: {count:,}", flush=True)
        return count >= len(names)

    wait_for(has_arrived, "the flood to arrive", timeout=60 + len(names) / 20, interval=5)
    seconds, master_cpu = time.monotonic() - began, cpu_seconds(master) - master_cpu
    assert recorder.names() == names
    print(f"{len(names):,} events arrived in order, {len(names) / seconds:,.0f} a second")
    print(f"Each event cost the master {master_cpu / len(names) * 1000:.1f} ms of CPU")
    print(f"Each queued event cost the minion {memory / len(names):.0f} bytes")
    print(f"The slowest of {len(pings)} pings took {max(pings):.1f} s")


def main(files=100_000):
    with scratch_folder() as scratch, Master(scratch / "master") as master:
        watched = scratch / "watched"
        watched.mkdir()
        beacons = {"inotify": [{"files": {str(watched): {"mask": ["create"]}}}]}
        with Minion(scratch / "minion", master, hotpath=True, beacons=beacons) as minion:
            with Reported(master, minion, watched) as reported:
                reported.flush()
            flood(master, minion, watched, [f"{number}.new" for number in range(files)])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
