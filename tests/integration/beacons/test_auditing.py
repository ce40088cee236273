"""The inotify beacon on a real minion: beacons that states add, and changes while it is down."""

import hashlib
import re
import signal
from pathlib import Path

import pytest

from tests.support.beacons import Reported, inotify_descriptors
from tests.support.daemons import Minion
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def test_each_managed_file_with_a_beacon_is_watched(stock_master, scratch):
    files = [scratch / f"file{number}" for number in range(10)]
    options = [{"contents": "x"}, {"beacon": True}, {"beacon_data": {"interval": 1}}]
    states = {str(file): {"file": ["managed", *options]} for file in files}
    with Minion(scratch / "managed", stock_master, hotpath=True) as minion:
        results = minion.ask("state.high", states)
        assert all(result["result"] for result in results.values()), results
        prefix = f"salt/beacon/{minion.id}/"
        with stock_master.events() as events:

            def are_all_reported():
                for file in files:
                    file.write_text("changed")
                tags = {tag for tag, _ in events.seen(prefix)}
                return tags == {f"{prefix}beacon_inotify_{file}/{file}" for file in files}

            wait_for(are_all_reported, "an event from each beacon", interval=0.5)
        assert len(inotify_descriptors(minion.loop_pid)) < len(files)


def test_a_beacon_on_the_minions_own_folders_does_not_feed_itself(stock_master, scratch):
    root = scratch / "own"
    options = {"recurse": True, "auto_add": True, "catch_up": True}
    beacons = {"inotify": [{"files": {str(root): options}}]}
    minion = Minion(root, stock_master, hotpath=True, beacons=beacons)
    with minion, Reported(stock_master, minion, root) as reported:
        cachedir = Path(minion.config["cachedir"])
        assert root in cachedir.parents
        assert root in Path(minion.config["sock_dir"]).parents
        reported.flush()

        def is_stored():
            files = cachedir.glob("hotpath-inventories/*")
            return any(b"marker-" in file.read_bytes() for file in files if not file.suffix)

        wait_for(is_stored, "an inventory with the marker")
        reported.flush()
        folders = {path.parent.relative_to(root) for path in reported.paths()}
    assert not [one for one in folders if re.search("hotpath-(inv|minion)|journals", str(one))]


def test_catch_up_after_a_clean_stop_and_after_a_kill(stock_master, scratch):
    watched = scratch / "watched"
    watched.mkdir()
    options = {"mask": ["close_write"], "catch_up": True, "details": True, "checksum": "sha256"}
    beacons = {"inotify": [{"files": {str(watched): options}}]}
    minion = Minion(scratch / "audited", stock_master, hotpath=True, beacons=beacons)

    def written():
        found = (data for _, data in events.seen(f"salt/beacon/{minion.id}/"))
        return [data for data in found if data["change"] == "IN_CLOSE_WRITE"]

    def wait_for_event(name):
        def find():
            return [data for data in written() if Path(data["path"]).name == name]

        return wait_for(find, f"the event for {name}")[0]

    with stock_master.events() as events, minion:
        inventories = Path(minion.config["cachedir"], "hotpath-inventories")
        wait_for(lambda: list(inventories.glob("*")), "the first inventory")
        (watched / "while-up").write_text("up")
        assert "offline" not in wait_for_event("while-up")

        minion.process.send_signal(signal.SIGTERM)
        minion.process.wait(90)
        minion.stop()
        (watched / "while-stopped").write_text("stopped")
        minion.start()
        data = wait_for_event("while-stopped")
        assert (data["size"], data["sha256"]) == (7, hashlib.sha256(b"stopped").hexdigest())
        assert [data["path"] for data in written() if data.get("offline")] == [data["path"]]

        minion.stop()
        (watched / "while-killed").write_text("killed")
        minion.start()
        assert wait_for_event("while-killed")["offline"] is True
