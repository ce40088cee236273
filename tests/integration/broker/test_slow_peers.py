"""Slow peers that transfer more than the memory limit, with and without disk space.

``tests/bench/slow_peers.py`` runs this at full size, and measures the times.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import salt.payload

from tests.integration.broker.support import spool_files
from tests.support.fleet import Fleet, PillarMaster
from tests.support.slow_peers import SlowPeers, in_small_buffer_network, peak_growth, return_request
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

MEMORY_MB = 16
DOWNLOADERS, UPLOADERS = 24, 6
CHUNK = bytes(range(256)) * 4096


def is_served_in_every_way(member):
    ask = member.fleet.ask
    chunk = ask(member.request("_serve_file", path="chunk", loc=0, saltenv="base"))
    return (
        ask(member.fleet.clear({"cmd": "ping"})) == {"cmd": "ping"}
        and all(isinstance(ask(return_request(member, size)), bytes) for size in (9, 1_500_000))
        and member.read(chunk)["data"] == CHUNK
        and member.read_pillar(ask(member.pillar_request())) == {"for": member.id}
    )


def has_downloaded_quickly(member):
    start = time.monotonic()
    member.fleet.ask(member.request("_serve_file", path="chunk", loc=0, saltenv="base"))
    return time.monotonic() - start < 1


def slow_peers_cost_only_themselves(master, healthy, slow, is_under_way):
    queue = master.queue_process()
    with (
        peak_growth(queue) as growth,
        SlowPeers(master, 1000, keep_replies=True) as downloaders,
        SlowPeers(master, 2_000_000) as uploaders,
    ):
        for _ in range(DOWNLOADERS):
            downloaders.download(slow, "chunk")
        for _ in range(UPLOADERS):
            uploaders.upload(slow, 6_000_000)
        wait_for(lambda: uploaders.bytes_moved > 4 << 20, "the uploads to begin")
        uploaders.set_rate(1000)
        wait_for(lambda: is_under_way(downloaders), "the downloads to begin")

        assert is_served_in_every_way(healthy)
        assert downloaders.replies == [], "they take many minutes at this rate"

        for peers in (downloaders, uploaders):
            peers.set_rate(10**8)
        wait_for(lambda: not downloaders.unfinished + uploaders.unfinished, "all to finish")
    assert downloaders.cut_off + uploaders.cut_off == []
    chunks = [slow.read(salt.payload.loads(reply))["data"] for reply in downloaders.replies]
    assert chunks == [CHUNK] * DOWNLOADERS
    assert [type(salt.payload.loads(reply)) for reply in uploaders.replies] == [bytes] * UPLOADERS
    assert growth() < MEMORY_MB << 20
    wait_for(lambda: not spool_files(queue), "the disk space to be given back")


@contextlib.contextmanager
def nearly_full(folder):
    """Fill the file system until the broker stops using it, leaving room for Salt's job cache."""
    usage = shutil.disk_usage(folder)
    with (folder / "filler").open("wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, usage.free - usage.total // 11)
    yield
    (folder / "filler").unlink()


def main(scratch):
    cachedir, fallback = scratch / "master" / "cache", scratch / "tmp"
    for folder in (cachedir, fallback):
        folder.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "none", folder], check=True)
    config = {"hotpath": True, "hotpath_broker_memory_mb": MEMORY_MB, "job_cache": False}
    with (
        PillarMaster(scratch / "master", env={"TMPDIR": str(fallback)}, **config) as master,
        Fleet(scratch / "fleet", master) as fleet,
    ):
        (master.states / "chunk").write_bytes(CHUNK)
        healthy, slow = fleet.sign_in("healthy"), fleet.sign_in("slow")
        assert is_served_in_every_way(healthy)

        def all_are_on_disk_in(folder):
            return lambda peers: (
                peers.downloading == DOWNLOADERS and spool_files(master.queue_process()) == [folder]
            )

        allowed = shutil.disk_usage(cachedir).used + (1 << 20)
        slow_peers_cost_only_themselves(master, healthy, slow, all_are_on_disk_in(cachedir))
        # The kernel frees the spool file's space a little after its descriptor is gone.
        wait_for(lambda: shutil.disk_usage(cachedir).used < allowed, "the space to be freed")
        assert "cannot use disk space" not in master.log()
        with nearly_full(cachedir):
            slow_peers_cost_only_themselves(master, healthy, slow, all_are_on_disk_in(fallback))
            wait_for(lambda: f"{cachedir}: its file system is nearly" in master.log(), "a warning")
            # The mount is busy until the kernel has finished closing the spool file.
            remount = ["mount", "-o", "remount,ro", fallback]
            wait_for(lambda: subprocess.call(remount) == 0, "a read-only mount", interval=0.2)
            # With no disk, only a minion whose last MiB took under a second passes the slow ones.
            # On a busy machine, the healthy minion's may have taken longer.
            wait_for(lambda: has_downloaded_quickly(healthy), "a quick download")
            # The slow minion has been fast so far, and must not keep that advantage.
            wait_for(lambda: has_downloaded_quickly(slow), "a quick download")
            slow_peers_cost_only_themselves(
                master, healthy, slow, lambda peers: peers.downloading >= 3
            )


def test_slow_peers_cost_only_themselves_whatever_disk_space_there_is(scratch):
    command = in_small_buffer_network("unshare", "--mount", sys.executable, "-m", __name__, scratch)
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    main(Path(sys.argv[1]))
