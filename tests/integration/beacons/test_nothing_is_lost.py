"""Files, a log and a service change all the time, whatever happens to the minion and its master."""

import itertools
import json
import os
import re
import threading

import pytest

from tests.support.daemons import Master, Minion
from tests.support.events import ORDERED
from tests.support.restarts import is_saved, terminate
from tests.support.waiting import wait_for

#: This service stays as it is until the beacon has seen that status, since no beacon that polls
#: could report a shorter one. Each change is a letter in the file `changes`.
FLAPPING_SERVICE = """
import pathlib
def status(name):
    root = pathlib.Path(__opts__["root_dir"])
    count = len((root / "changes").read_text())
    (root / f"seen-{count}").touch()
    return count % 2 == 0
"""


class Changes:
    """Creates a file and logs a line five times a second, and keeps switching a service."""

    def __init__(self, root):
        self.root, self.count, self.switches = root, 0, 0
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run)
        (root / "watched").mkdir(parents=True)
        for name in ("app.log", "changes"):
            (root / name).touch()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._thread.join()

    def _run(self):
        while not self._is_over.wait(0.2):
            os.mknod(self.root / "watched" / str(self.count))
            self._append("app.log", f"line {self.count}\n")
            self.count += 1
            if (self.root / f"seen-{self.switches}").exists():
                self._append("changes", "x")
                self.switches += 1

    def _append(self, name, text):
        with (self.root / name).open("a") as file:
            file.write(text)

    def wait_for_more(self):
        later = self.count + 3
        wait_for(lambda: self.count >= later, "more changes")

    def wait_for_switch(self):
        before = self.switches
        wait_for(lambda: self.switches > before, "the service to change")


#: Writes each beacon event to a file in the worker that receives it, before the worker replies. A
#: listener on the master's bus would miss the first events after the master's start.
TAP = """
import json
import salt.daemons.masterapi

def setup_handlers():
    stock = salt.daemons.masterapi.RemoteFuncs._minion_event
    if stock.__module__ == __name__:
        return False

    def _minion_event(self, load):
        with open(__opts__["root_dir"] + "/arrived", "a") as file:
            file.write("\\n" + json.dumps(load.get("events", [])) + ";")
        return stock(self, load)

    salt.daemons.masterapi.RemoteFuncs._minion_event = _minion_event
    return False
"""


def arrived(master, beacon):
    """Return the data of each event of `beacon` so far."""
    # A line is unfinished if a worker is writing it, or was killed before it could reply.
    lines = (master.root / "arrived").read_text().splitlines()
    batches = (line[:-1] for line in lines if line.endswith(";"))
    events = (event for batch in batches for event in json.loads(batch))
    return [event["data"] for event in events if event["tag"].split("/")[3] == beacon]


@pytest.mark.oldest_and_newest
def test_every_change_reaches_the_master(scratch):
    for path, code in {"log_handlers/tap.py": TAP, "modules/service.py": FLAPPING_SERVICE}.items():
        (scratch / path).parent.mkdir()
        (scratch / path).write_text(code)
    master = Master(scratch / "master", module_dirs=[str(scratch)], **ORDERED)
    (master.states / "top.sls").write_text("base: {'*': [nothing]}")
    (master.states / "nothing.sls").write_text("nothing: test.nop")
    root = scratch / "audited"
    changes = Changes(root)
    files = {str(root / "watched"): {"mask": ["create"]}}
    beacons = {
        "inotify": [{"files": files}, {"catch_up": True}],
        "log": [{"file": str(root / "app.log")}, {"tags": {"line": {"regex": "line .*"}}}],
        "service": [{"services": {"web": {"onchangeonly": True}}}],
    }
    minion = Minion(root, master, hotpath=True, module_dirs=[str(scratch)], beacons=beacons)

    def numbers(beacon, key):
        texts = (data[key] for data in arrived(master, beacon) if data.get("match") != "no")
        return list(dict.fromkeys(int(re.search(r"\d+$", text)[0]) for text in texts))

    def switches():
        statuses = (data["web"]["running"] for data in arrived(master, "service"))
        return len(list(itertools.groupby(statuses))) - 1

    with master, minion:
        wait_for(lambda: arrived(master, "service"), "the first tick")
        # On a stalled machine, the first tick can end before the folder is watched.
        wait_for(lambda: minion.ask("hotpath.status")["beacons"]["inotify"]["watches"], "a watch")
        with changes:
            for job in ("saltutil.refresh_pillar", "state.highstate", "saltutil.sync_all"):
                changes.wait_for_switch()
                minion.ask(job)
            terminate(minion)
            changes.wait_for_more()
            minion.start()
            minion.ask("state.highstate")

            master.stop()
            changes.wait_for_switch()
            in_outage = f"line {changes.count + 1}"
            wait_for(lambda: is_saved(minion.opts, in_outage), "events to wait on disk")
            terminate(minion)
            master.start()
            minion.start()
            changes.wait_for_switch()

        expected = list(range(changes.count))
        wait_for(lambda: sorted(numbers("inotify", "path")) == expected, "every file")
        wait_for(lambda: numbers("log", "raw") == expected, "every line, in order")
        wait_for(lambda: switches() >= changes.switches, "every switch of the service")
        assert "IN_Q_OVERFLOW" not in {data["change"] for data in arrived(master, "inotify")}
