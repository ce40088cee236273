"""The inotify beacon at the kernel's limits, and on paths that it may not read.

Each scenario runs in a user namespace, which has its own inotify limits.
"""

import json
import logging
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from saltext.hotpath._beacons import registry
from saltext.hotpath._monitoring import doctor, recorder, report
from tests.support.beacons import SynchronousTicker
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def set_limit(name, value):
    Path("/proc/sys/user", name).write_text(str(value))


def start(root, path):
    files = {str(path): {"mask": ["create"], "recurse": True}}
    minion = SynchronousTicker(root / "minion", {"inotify": [{"files": files}]}, hotpath=True)
    minion.tick()
    return minion


def reported_names(minion):
    return sorted(name for _ in range(3) for _, name in minion.changes())


def out_of_watches(root):
    folders = [root / "w" / str(number) for number in range(30)]
    for folder in folders:
        folder.mkdir(parents=True)
    set_limit("max_inotify_watches", len(folders[0].parents) + 10)
    minion = start(root, root / "w")
    for folder in folders:
        (folder / "f").touch()
    at_the_limit = reported_names(minion)
    set_limit("max_inotify_watches", 1000)
    return [len(at_the_limit), len(reported_names(minion))]


def seen_by_the_doctor(root):
    for number in range(30):
        (root / "w" / str(number)).mkdir(parents=True)
    set_limit("max_inotify_watches", 20)
    minion = start(root, root / "w")
    with recorder.running("minion", minion.opts):
        registry.for_minion(minion.opts).publish(minion.opts)
        beacon = report.status(minion.opts)["beacons"]["inotify"]
        found = doctor.examine(minion.opts, {})["findings"]
    serious = [finding["check"] for finding in found if finding["severity"] == "serious"]
    return [beacon["watches"], beacon["watch_limit"], serious]


def out_of_instances(root):
    set_limit("max_inotify_instances", 0)
    minion = start(root, root / "f")
    at_the_limit = reported_names(minion)
    set_limit("max_inotify_instances", 1)
    minion.tick()
    (root / "f").touch()
    return [at_the_limit, reported_names(minion)]


def unreadable(root):
    for name in ("open", "shut\n"):
        (root / "w" / name).mkdir(parents=True)
    (root / "w" / "shut\n").chmod(0o300)
    minion = start(root, root / "w")
    (root / "w" / "open" / "seen").touch()
    (root / "w" / "shut\n" / "hidden").touch()
    while_unreadable = reported_names(minion)
    (root / "w" / "shut\n").chmod(0o700)
    return [while_unreadable, reported_names(minion)]


def unreadable_and_seen_by_the_doctor(root):
    for name in ("w/below", "shut", "above/inside", "passable"):
        (root / name).mkdir(parents=True)
    (root / "passable" / "f").touch(0o200)
    modes = {"w/below": 0o300, "shut": 0o300, "above": 0o600, "passable": 0o300}
    for name, mode in modes.items():
        (root / name).chmod(mode)
    paths = ("w", "shut", "above/inside", "passable/f")
    files = {str(root / path): {"recurse": True} for path in paths}
    minion = SynchronousTicker(root / "minion", {"inotify": [{"files": files}]}, hotpath=True)

    def named():
        reported_names(minion)
        registry.for_minion(minion.opts).publish(minion.opts)
        found = doctor.examine(minion.opts, {})["findings"]
        serious = " ".join(one["message"] for one in found if one["severity"] == "serious")
        return sorted(re.findall(rf"skips the path {root}/(\S+), [^.]* Permission denied", serious))

    with recorder.running("minion", minion.opts):
        while_unreadable = named()
        for name in modes:
            (root / name).chmod(0o700)
        return [while_unreadable, named()]


def write_with_a_later_ctime(path):
    now = time.time()
    wait_for(lambda: path.write_text("x") and path.stat().st_ctime > now, "the clock to move")


def unreadable_parent_and_file(root):
    (root / "p").mkdir(0o300)
    file, backup = root / "p" / "f", root / "p" / "f~"
    file.touch()
    minion = SynchronousTicker(
        root / "minion", {"inotify": [{"files": {str(file): {}}}]}, hotpath=True
    )
    minion.tick()
    file.rename(backup)
    file.touch(0o200)
    seen = [reported_names(minion)]
    for path in (backup, file):
        write_with_a_later_ctime(path)
        seen.append(reported_names(minion))
    return seen


@pytest.mark.parametrize(
    ("scenario", "outcome", "warning"),
    [
        (out_of_watches, [10, 20], "fs.inotify.max_user_watches"),
        (seen_by_the_doctor, [20, 20, ["beacon_unwatched", "inotify_limit"]], "max_user_watches"),
        (out_of_instances, [[], ["f"]], "fs.inotify.max_user_instances"),
        (unreadable, [["seen"], ["hidden"]], r'w/shut\n" and keeps trying: Permission denied'),
        (
            unreadable_and_seen_by_the_doctor,
            [["above/inside", "shut", "w/below"], []],
            'shut" and keeps trying',
        ),
        (unreadable_parent_and_file, [["f", "f"], [], ["f"]], 'p/f" and keeps trying'),
    ],
)
def test_the_beacon_keeps_its_other_watches_warns_once_and_retries(
    scratch, scenario, outcome, warning
):
    # Root in the namespace could read any file, whatever its mode.
    user = "--map-user=1" if "unreadable" in scenario.__name__ else "--map-root-user"
    command = ["unshare", user, sys.executable, "-m", __name__, scenario.__name__, scratch]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == outcome
    assert (scratch / "log").read_text().count(warning) == 1


if __name__ == "__main__":
    scenario, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    logging.getLogger("saltext").addHandler(logging.FileHandler(folder / "log"))
    print(json.dumps(scenario(folder)))
