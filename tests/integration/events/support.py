"""A real master with a simulated minion and a recorder of its bus."""

import contextlib
import itertools

import psutil

from saltext.hotpath._core import store
from tests.support.bus import BusRecorder
from tests.support.daemons import Master
from tests.support.fleet import Fleet
from tests.support.waiting import wait_for

_MARKS = itertools.count()


class Site:
    def __init__(self, master, fleet, bus):
        self.master, self.fleet, self.bus = master, fleet, bus
        self.web = fleet.sign_in("web")

    def ask(self, command, member=None, **fields):
        member = member or self.web
        return member.read(self.fleet.ask(member.request(command, **fields)))

    def fire(self, tag, numbers):
        """Send one batch, with an event for each of `numbers`."""
        events = [{"tag": tag, "data": {"number": number}} for number in numbers]
        return self.ask("_minion_event", events=events, pretag=None)

    def numbers(self, tag):
        return [data["number"] for _, data in self.bus.events(tag)]

    def flush(self):
        """Fire an event, and wait for it. With one worker, all earlier ones have then arrived."""
        tag = f"mark/{next(_MARKS)}/"
        self.fire(tag, [0])
        wait_for(lambda: self.bus.count(tag), "the mark")

    def publisher(self):
        """Return the process that publishes the events, or None."""
        path = f"{self.master.config['sock_dir']}/master_event_pub.ipc"
        for process in self.master.processes():
            with contextlib.suppress(psutil.Error):
                if any(one.laddr == path for one in process.net_connections("unix")):
                    return process
        return None

    def reported(self):
        """Return the status's ``events`` from its file, which is cheap enough to poll."""
        folder = store.folder(self.master.config["sock_dir"], "master")
        return store.read(folder / "events.json") or {}


@contextlib.contextmanager
def running(root, **config):
    with (
        Master(root / "master", **config) as master,
        Fleet(root / "fleet", master) as fleet,
        BusRecorder(master) as bus,
    ):
        yield Site(master, fleet, bus)
