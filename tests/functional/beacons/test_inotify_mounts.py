"""Mounts and unmounts around watched paths. The scenarios share one process and mount namespace."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.beacons import (
    SynchronousTicker,
    Ticker,
    exchange,
    state_run,
    wait_for_idle_watchers,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

CLOCK_REALTIME_COARSE = 5


def mount(point, source=None):
    how = ["--bind", source] if source else ["-t", "tmpfs", "volume"]
    subprocess.run(["mount", "-n", *how, point], check=True)


def unmount(point):
    # Lazily, since the watcher may be listing a directory there.
    subprocess.run(["umount", "-nl", point], check=True)


def make(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).touch()


def changes(minion):
    """Tick, once the coarse clock has passed the timestamp of every file so far."""
    now = time.time()
    wait_for(lambda: time.clock_gettime(CLOCK_REALTIME_COARSE) > now, "the clock", interval=0.001)
    return [
        change
        for change in minion.changes()
        if not change[0].startswith(("IN_IGNORED", "IN_UNMOUNT"))
    ]


def expect(minion, *expected):
    seen = changes(minion)
    assert seen == list(expected), seen


def start(root, path, *settings, kind=SynchronousTicker):
    files = {str(root / path): {"mask": ["create", "delete"], "recurse": True}}
    minion = kind(root / "minion", {"inotify": [{"files": files}, *settings]}, hotpath=["beacons"])
    changes(minion)
    return minion


def assert_watched(minion, folder):
    for change, act in (("IN_CREATE", Path.touch), ("IN_DELETE", Path.unlink)):
        act(folder / "probe")
        expect(minion, (change, "probe"))


def mounted_late_and_again(root):
    make(root, "data/")
    with start(root, "data/app") as minion:
        for _ in range(2):
            mount(root / "data")
            make(root, "data/app/f")
            expect(minion, ("IN_CREATE|IN_ISDIR", "app"), ("IN_CREATE", "f"))
            assert_watched(minion, root / "data/app")
            unmount(root / "data")
            expect(minion, ("IN_DELETE|IN_ISDIR", "app"))


def mounted_on_the_path(root):
    """inotify sends no event when a bind mount is unmounted."""
    make(root, "data/ volume/sub/old")
    with start(root, "data") as minion:
        mount(root / "data", root / "volume")
        expect(minion, ("IN_CREATE|IN_ISDIR", "data"))
        assert_watched(minion, root / "data/sub")
        unmount(root / "data")
        expect(minion, ("IN_CREATE|IN_ISDIR", "data"))
        make(root, "volume/elsewhere")
        assert_watched(minion, root / "data")


def mounted_inside_a_linked_tree(root):
    point = root / "tree/a b\\c"
    make(point, "covered")
    make(root, "volume/sub/old")
    (root / "link").symlink_to("tree")
    with start(root, "link") as minion:
        for source in (root / "volume", None):
            mount(point, source)
            make(point, "new")
            expect(minion, ("IN_CREATE", "new"))
            assert_watched(minion, point / "sub" if source else point)
            unmount(point)
            expect(minion)
            assert_watched(minion, point)


def mounted_where_a_link_leads(root):
    make(root, "data/")
    (root / "link").symlink_to("data/app")
    with start(root, "link") as minion:
        mount(root / "data")
        expect(minion)
        make(root, "data/app/")
        expect(minion, ("IN_CREATE|IN_ISDIR", "link"))
        assert_watched(minion, root / "link")


def mounted_inside_itself(root):
    """Each directory has two paths, of which only one leads to the mount."""
    top = root / "data"
    make(top, "a/loop/ b/sub/")
    mount(top / "a/loop", top)
    with start(root, "data") as minion:
        exchange(top / "a", top / "b")
        (top / "a").rename(top / "b/inside")
        (top / "b/loop/b").rename(top / "b/loop/c")
        expect(minion)
        folders = [Path(folder) for folder, _, _ in os.walk(top)]
        assert top / "c/loop/c/inside/sub" in folders
        for number, folder in enumerate(folders):
            (folder / str(number)).touch()
        probes = [path for path in top.rglob("*") if path.is_file()]
        assert sorted(Path(event["data"]["path"]) for event in minion.tick()) == sorted(probes)


def mounted_elsewhere(root):
    make(root, "data/sub/ other/")
    files = {str(root / "data"): {"mask": ["create", "modify"], "recurse": True}}
    with start(root, "data", {"files": files}) as minion:
        # Our beacons hide each other's listings, so stock's beacon must be the observer.
        files = {str(root / "data"): {"mask": ["open"], "recurse": True}}
        observer = Ticker(root / "stock", {"inotify": [{"files": files}]}, hotpath=False)
        observer.tick()
        observer.drain()
        (root / "data/sub/f").write_text("x")
        wait_for_idle_watchers()
        mount(root / "other")
        expect(minion, ("IN_CREATE", "f"), ("IN_MODIFY", "f"))
        assert observer.changes() == [("IN_OPEN", "f")]


def mounted_by_a_state_run(root):
    make(root, "data/")
    with start(root, "data/app", {"disable_during_state_run": True}) as minion:
        with state_run(minion):
            wait_for_idle_watchers()
            mount(root / "data")
            make(root, "data/app/f")
        expect(minion)
        assert_watched(minion, root / "data/app")


def forked(root):
    def has_mountinfo_open():
        return any(link.resolve().name == "mountinfo" for link in Path("/proc/self/fd").iterdir())

    with start(root, "data"):
        assert has_mountinfo_open()
        if (child := os.fork()) == 0:
            os._exit(has_mountinfo_open())
        assert os.waitpid(child, 0)[1] == 0
    assert not has_mountinfo_open()


def without_proc(root):
    make(root, "data/")
    mount("/proc")
    minion = start(root, "data", kind=Ticker)
    mount(root / "data")
    wait_for(lambda: ("IN_CREATE|IN_ISDIR", "data") in minion.changes(), "the volume")
    make(root, "data/f")
    wait_for(lambda: ("IN_CREATE", "f") in minion.changes(), "the file")


SCENARIOS = [
    mounted_late_and_again,
    mounted_on_the_path,
    mounted_inside_a_linked_tree,
    mounted_where_a_link_leads,
    mounted_inside_itself,
    mounted_elsewhere,
    mounted_by_a_state_run,
    forked,
    without_proc,
]


def test_a_path_is_watched_on_whatever_volume_it_is_now(scratch):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __name__, scratch]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    for scenario in SCENARIOS:
        scenario(Path(sys.argv[1], scenario.__name__))
