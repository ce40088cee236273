"""The inotify beacon's option ``catch_up``, across stops of the registry in one process."""

import contextlib
import hashlib
import os
import shutil
import stat
import time
from pathlib import Path

import pytest

from saltext.hotpath._beacons import registry
from tests.support.beacons import wait_for_idle_watchers
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


@pytest.fixture
def minion(ticker, watched):
    """A running beacon that has written its first inventory."""
    for name in ("same", "edited", "deleted", "edited.swp"):
        (watched / name).write_text("old")
    wait_for_the_clock(watched)
    options = {"recurse": True, "auto_add": True, "exclude": ["*.swp"]}
    minion = ticker({"inotify": [{"files": {str(watched): options}}, {"catch_up": True}]})
    wait_for(lambda: minion.tick() == [] and inventories(minion), "the inventory")
    return minion


def wait_for_the_clock(folder):
    """Wait until no file in `folder` has changed within the present tick of the kernel's clock."""
    newest, coarse_clock = max(path.lstat().st_ctime_ns for path in folder.iterdir()), 5
    wait_for(lambda: time.clock_gettime_ns(coarse_clock) > newest, "the clock", interval=0.002)


def inventory_folder(minion):
    return Path(minion.opts["cachedir"], "hotpath-inventories")


def inventories(minion):
    return [path for path in inventory_folder(minion).glob("*") if not path.suffix]


def events(minion):
    """Return the data of the events so far, which the first ticks of a catch-up do not wait for."""
    seen = []
    for _ in range(3):
        seen += [event["data"] for event in minion.tick()]
        wait_for_idle_watchers()
    return seen


def changes(minion):
    found = events(minion)
    return sorted((data["change"], Path(data["path"]).name, data.get("offline")) for data in found)


@contextlib.contextmanager
def stopped():
    registry.stop_all()
    wait_for_idle_watchers()
    yield


def test_changes_while_down_are_marked_and_later_ones_are_not(minion, watched):
    with stopped():
        before = (watched / "edited").stat()
        for name in ("edited", "edited.swp"):
            (watched / name).write_text("new")
            os.utime(watched / name, ns=(before.st_atime_ns, before.st_mtime_ns))
        (watched / "deleted").unlink()
        (watched / "dir").mkdir()
        (watched / "dir" / "created").touch()
    assert changes(minion) == [
        ("IN_CREATE", "created", True),
        ("IN_CREATE|IN_ISDIR", "dir", True),
        ("IN_DELETE", "deleted", True),
        ("IN_MODIFY", "edited", True),
    ]
    (watched / "dir" / "created").unlink()
    assert changes(minion) == [("IN_DELETE", "created", None)]


def test_a_clean_stop_repeats_nothing(minion, watched):
    (watched / "edited").write_text("new")
    (watched / "created").write_text("new")
    (watched / "deleted").rename(watched / "renamed")
    assert changes(minion)
    wait_for_the_clock(watched)
    with stopped():
        pass
    assert changes(minion) == []


def test_an_offline_event_has_its_details(minion, watched):
    with stopped():
        (watched / "edited").write_text("longer")
        minion.opts["beacons"]["inotify"] += [{"details": True}, {"checksum": "sha256"}]
    (data,) = wait_for(lambda: events(minion), "the event")
    digest = hashlib.sha256(b"longer").hexdigest()
    assert (data["offline"], data["size"], data["sha256"]) == (True, 6, digest)


def test_the_inventory_is_private_and_follows_changes_but_is_not_written_while_idle(
    minion, watched
):
    (file,) = inventories(minion)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)]
    assert modes == [0o700, 0o600]
    (watched / "a-new-name").touch()
    wait_for_the_clock(watched)
    wait_for(lambda: (minion.tick(), b"a-new-name" in file.read_bytes())[1], "a new inventory")
    written = file.stat()
    for _ in range(5):
        minion.refresh()
        minion.tick()
    with stopped():
        assert (file.stat().st_ino, file.stat().st_ctime_ns) == (
            written.st_ino,
            written.st_ctime_ns,
        )


@pytest.mark.parametrize("what", ["the option", "the beacon"])
def test_the_inventory_leaves_with_its_config(minion, watched, what):
    config = minion.opts["beacons"]
    minion.opts["beacons"] = {"inotify": config["inotify"][:1]} if what == "the option" else {}
    wait_for(lambda: minion.tick() == [] and not inventories(minion), "the inventory to go")
    with stopped():
        (watched / "deleted").unlink()
        minion.opts["beacons"] = config
    assert changes(minion) == []


def test_a_pillar_that_fails_for_a_while_costs_no_change_with_the_part_off(ticker, watched):
    files = {str(watched): {"catch_up": True}}
    pillar = {"beacons": {"audit": [{"beacon_module": "hotpath_inotify"}, {"files": files}]}}
    minion = ticker({}, hotpath=False)
    minion.opts["pillar"] = pillar
    wait_for(lambda: minion.tick() == [] and inventories(minion), "the inventory")
    minion.opts["pillar"] = {"_errors": ["Rendering SLS 'beacons' failed"]}
    assert changes(minion) == []
    os.mknod(watched / "f")
    minion.opts["pillar"] = pillar
    assert changes(minion) == [("IN_CREATE", "f", True)]


@pytest.mark.parametrize("when", ["while running", "at the stop"])
def test_an_inventory_that_clear_cache_deletes_is_written_again(minion, watched, when):
    assert changes(minion) == []
    shutil.rmtree(inventory_folder(minion))
    if when == "while running":
        wait_for(lambda: minion.tick() == [] and inventories(minion), "the inventory")
    with stopped():
        (watched / "deleted").unlink()
    assert changes(minion) == [("IN_DELETE", "deleted", True)]


def test_a_damaged_inventory_costs_one_warning_and_an_overflow(minion, watched, caplog):
    with stopped():
        os.truncate(*inventories(minion), 50)
    assert changes(minion) == [("IN_Q_OVERFLOW", "watched", None)]
    with stopped():
        (watched / "deleted").unlink()
    assert changes(minion) == [("IN_DELETE", "deleted", True)]
    assert caplog.text.count("it is damaged") == 1


def test_an_inventory_that_cannot_be_written_costs_one_warning(ticker, watched, caplog):
    minion = ticker({"inotify": [{"files": {str(watched): {"catch_up": True}}}]})
    inventory_folder(minion).touch()
    wait_for(lambda: minion.tick() == [] and "cannot write" in caplog.text, "the warning")
    os.mknod(watched / "f")
    assert changes(minion) == [("IN_CREATE", "f", None)]
    inventory_folder(minion).unlink()
    with stopped():
        assert inventories(minion)
    assert caplog.text.count("cannot write") == 1
