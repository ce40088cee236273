"""Many inotify beacons in one minion. Each scenario has its own namespaces and limits."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from saltext.hotpath._beacons import registry
from tests.functional.beacons.test_inotify_limits import set_limit
from tests.functional.beacons.test_inotify_stall import mount_that_hangs
from tests.support.beacons import Ticker, inotify_descriptors, wait_for_idle_watchers
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def beacon(path, *mask):
    return [{"files": {str(path): {"mask": list(mask)}}}, {"beacon_module": "inotify"}]


class Beacons:
    """Starts the beacons in `config`, and collects each event as (beacon, change, file name)."""

    def __init__(self, root, config):
        self.minion, self.seen = Ticker(root / "minion", config, hotpath=["beacons"]), []
        self.tick()
        wait_for_idle_watchers()

    def tick(self):
        for event in self.minion.tick():
            data = event["data"]
            self.seen.append((event["tag"].split("/")[3], data["change"], Path(data["path"]).name))

    def expect(self, events):
        """Wait for `events`, and check that there is no other."""
        wait_for(lambda: self.tick() or len(self.seen) >= len(events), "the events", interval=0)
        assert sorted(self.seen) == sorted(events)
        self.seen.clear()


def thread_count():
    return subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm").count("hotpath-watch")


def five_hundred_files_and_a_flood_in_their_folder(root):
    set_limit("max_inotify_instances", 128)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    folder, names = root / "etc", [f"f{number}" for number in range(500)]
    folder.mkdir()
    for name in names:
        (folder / name).touch()
    config = {name: beacon(folder / name, "modify") for name in names}
    beacons = Beacons(root, {**config, "flood": beacon(folder, "create")})
    flood = [str(number) for number in range(10_000)]
    for number, name in enumerate(names):
        for new in flood[number * 20 : number * 20 + 20]:
            os.mknod(folder / new)
        os.truncate(folder / name, 1)
    modified = [(name, "IN_MODIFY", name) for name in names]
    beacons.expect(modified + [("flood", "IN_CREATE", name) for name in flood])
    assert len(inotify_descriptors()) == 8 + 1
    assert len(os.listdir("/proc/self/fd")) < 50
    wait_for(lambda: thread_count() <= 5, "any extra threads to end")

    beacons.minion.opts["beacons"] = {}
    wait_for(lambda: beacons.tick() or not inotify_descriptors(), "the instances to be closed")
    wait_for(lambda: not thread_count(), "all threads to end")


def fewer_instances_than_beacons(root):
    set_limit("max_inotify_instances", 1)
    file = root / "w" / "f"
    file.parent.mkdir()
    file.touch()
    masks = ("modify", "attrib", "delete")
    config = {mask: beacon(file.parent, mask) for mask in masks}
    beacons = Beacons(root, {**config, "file": beacon(file, "modify")})
    os.truncate(file, 1)
    file.chmod(0o600)
    expected = [("modify", "IN_MODIFY", "f"), ("attrib", "IN_ATTRIB", "f")]
    beacons.expect([*expected, ("file", "IN_MODIFY", "f")])
    running = registry.for_minion(beacons.minion.opts).running.values()
    assert not any(entry.describe()["limit_hits"] for entry in running)


def more_hung_beacons_than_threads_on_the_same_instance(root):
    set_limit("max_inotify_instances", 1)
    hung, calm = root / "hung", root / "calm"
    for folder in (hung, calm):
        folder.mkdir()
    config = {f"hung{number}": beacon(hung, "create") for number in range(12)}
    beacons = Beacons(root, {**config, "calm": beacon(calm, "create")})
    device = mount_that_hangs(hung)
    wait_for(lambda: beacons.tick() or thread_count() > 12, "the beacons to hang")
    os.mknod(calm / "f")
    beacons.expect([("calm", "IN_CREATE", "f")])
    os.close(device)
    wait_for(lambda: thread_count() <= 5, "the extra threads to end")


@pytest.mark.parametrize(
    "scenario",
    [
        five_hundred_files_and_a_flood_in_their_folder,
        fewer_instances_than_beacons,
        more_hung_beacons_than_threads_on_the_same_instance,
    ],
)
def test_beacons_share_instances_and_threads(scratch, scenario):
    command = [sys.executable, "-m", __name__, scenario.__name__, scratch]
    namespaces = ["unshare", "--map-root-user", "--mount"]
    done = subprocess.run([*namespaces, *command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
