"""A watched mount hangs: it is a FUSE file system with no server, in a mount namespace."""

import ctypes
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from saltext.hotpath._beacons import registry
from saltext.hotpath._monitoring import doctor, metrics, recorder, report
from tests.support.beacons import TICK_TIMEOUT, Ticker, wait_for_idle_watchers
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def mount_that_hangs(point):
    """Every call below `point` waits until the returned descriptor is closed."""
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"hung", bytes(point), b"fuse", ctypes.c_ulong(0), options):
        raise OSError(ctypes.get_errno(), "mount", str(point))
    return device


def beacon(*paths):
    # With `open` in the mask, each beacon tracks the others' listings, including one that hangs.
    files = {str(path): {"mask": ["create", "open"], "auto_add": True} for path in paths}
    return [{"files": files}, {"beacon_module": "inotify"}]


def run_scenario(root):
    hung, waits, mended, calm = folders = [
        root / name for name in ("hung", "waits", "mended", "calm")
    ]
    for folder in folders:
        folder.mkdir()
    beacons = {"waits": beacon(waits, hung), "mended": beacon(mended, hung), "calm": beacon(calm)}
    minion = Ticker(root / "minion", beacons, hotpath=["beacons"])
    seen = []

    def tick():
        seen.extend(minion.changes())
        registry.for_minion(minion.opts).publish(minion.opts)
        return report.status(minion.opts)["beacons"]

    def stalled():
        return [name for name, status in tick().items() if status["stalled"]]

    def findings():
        found = doctor.examine(minion.opts, {})["findings"]
        return {finding["check"]: finding["severity"] for finding in found}

    def wait_for_event(*event):
        wait_for(lambda: tick() and event in seen, f"the event {event}")

    with recorder.running("minion", minion.opts):
        tick()
        wait_for_idle_watchers()
        device = mount_that_hangs(hung)
        wait_for(lambda: len(stalled()) == 2, "the stalls", interval=0.5)
        assert findings()["beacon_stalled"] == "serious"
        assert (
            'beacon="waits"} 1' in metrics.export(minion.opts, None).split("beacon_stalled{", 1)[1]
        )

        def is_quick():
            start = time.monotonic()
            minion.tick()
            return time.monotonic() - start < TICK_TIMEOUT

        wait_for(is_quick, "a tick that does not wait for the stalled threads")
        (calm / "new").mkdir()
        os.mknod(calm / "new" / "elsewhere")
        wait_for_event("IN_CREATE", "elsewhere")

        minion.opts["beacons"]["mended"] = beacon(mended)
        wait_for_event("IN_Q_OVERFLOW", "mended")
        assert stalled() == ["waits"]
        assert findings()["beacon_restarted"] == "warning"

        os.mknod(waits / "meanwhile")
        os.close(device)
        wait_for_event("IN_CREATE", "meanwhile")
        wait_for(lambda: not stalled(), "the stall to end")
        assert "beacon_stalled" not in findings()


def test_a_stalled_thread_is_logged_and_shown_and_blocks_nothing_else(scratch):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __name__, scratch]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    log = (scratch / "log").read_text()
    assert log.count("'waits' is stalled") == log.count("'waits' works again") == 1
    assert f'last at "{scratch}/hung"' in log


if __name__ == "__main__":
    logging.getLogger("saltext").addHandler(logging.FileHandler(Path(sys.argv[1], "log")))
    run_scenario(Path(sys.argv[1]))
