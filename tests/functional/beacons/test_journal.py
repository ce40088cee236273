"""What the beacons' journal keeps across a restart, under Salt's own `Beacon.process`."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import salt.beacons

from saltext.hotpath._beacons import registry, shutdown
from tests.support.restarts import is_saved, journal_file
from tests.support.waiting import wait_for

#: A custom beacon that returns whatever the test has put in `__salt__["outbox"]`.
CUSTOM = """
def validate(config):
    return True, ""
def beacon(config):
    return __salt__["outbox"]()
"""


class Restartable:
    """A ticker whose journal is on disk, and whose master the test switches."""

    def __init__(self, ticker):
        self.ticker, self.opts = ticker, ticker.opts
        self.start()

    def start(self):
        self.registry = registry.for_minion(self.opts, is_durable=True)
        self.ticker.salt = salt.beacons.Beacon(self.opts, self.ticker.functions)
        self.registry.delivery.expect_master()
        self.registry.delivery.set_connected(False)

    def stop(self):
        registry.stop_all()

    def restart(self):
        self.stop()
        self.start()

    def tick(self):
        return self.ticker.tick()

    def deliver(self):
        """Connect, confirm batches until there are no more, and return the events' data."""
        delivery, arrived = self.registry.delivery, []
        delivery.set_connected(True)
        for events in iter(self.tick, []):
            delivery.on_ack(delivery.on_send({"events": events}), is_delivered=True)
            arrived += [event["data"] for event in events]
        delivery.set_connected(False)
        return arrived

    def changes(self):
        return [(data["change"], os.path.basename(data["path"])) for data in self.deliver()]


@pytest.fixture
def start(ticker):
    def make(beacons, **config):
        minion = Restartable(ticker(beacons, **config))
        minion.tick()
        return minion

    yield make
    registry.stop_all()


def watching(folder, *settings):
    return {"inotify": [{"files": {str(folder): {"mask": ["create"]}}}, *settings]}


def create(folder, names):
    for name in names:
        os.mknod(folder / name)
    return [("IN_CREATE", name) for name in names]


@contextlib.contextmanager
def crash(minion, last_saved):
    """Stop the minion, and leave its journal as it was on disk before the stop."""
    wait_for(lambda: is_saved(minion.opts, last_saved), "the journal")
    on_disk = journal_file(minion.opts).read_bytes()
    minion.stop()
    journal_file(minion.opts).write_bytes(on_disk)
    yield
    minion.start()


def test_events_in_flight_waiting_and_unread_arrive_in_order_after_restarts(start, watched):
    minion = start(watching(watched))
    create(watched, ["delivered"])
    assert len(minion.deliver()) == 1
    expected = create(watched, [str(number) for number in range(2000)])
    minion.registry.delivery.set_connected(True)
    assert minion.registry.delivery.on_send({"events": minion.tick()})
    for name in ("unread", "später"):
        expected += create(watched, [name])
        minion.restart()
        minion.tick()
    expected += create(watched, ["new"])
    assert minion.registry.running["inotify"].describe()["backlog"] >= 2002
    assert minion.changes() == expected
    minion.restart()
    assert minion.changes() == []
    assert journal_file(minion.opts).stat().st_size < 1000


def test_a_replayed_event_equals_a_live_one(start, watched):
    minion = start(watching(watched))
    name = os.fsdecode(b"caf\xe9")
    create(watched, [name])
    live = minion.deliver()
    (watched / name).unlink()
    create(watched, [name])
    minion.restart()
    assert minion.deliver() == live


def test_a_crash_keeps_events_that_were_not_due_and_marks_the_gap_once(start, watched):
    minion = start(watching(f"{watched}/", {"interval": 300}))
    expected = create(watched, ["first", "second"])
    with crash(minion, "second"):
        pass
    *saved, gap = minion.deliver()
    assert len(saved) == len(expected)
    assert (gap["change"], gap["path"]) == ("IN_Q_OVERFLOW", str(watched))
    minion.restart()
    assert minion.changes() == []


@pytest.mark.parametrize("is_reconfigured", [False, True])
def test_events_outlive_their_beacons_config(start, watched, scratch, is_reconfigured):
    minion = start(watching(watched))
    expected = create(watched, ["before"])
    with crash(minion, "before"):
        minion.opts["beacons"] = watching(scratch / "other") if is_reconfigured else {}
    assert minion.changes() == [*expected, ("IN_Q_OVERFLOW", "watched")]


def test_a_disabled_beacon_keeps_its_events_and_a_removed_one_drops_them(start, watched, caplog):
    minion = start(watching(watched))
    expected = create(watched, ["kept"])
    minion.opts["beacons"] = watching(watched, {"enabled": False})
    minion.restart()
    assert minion.changes() == []
    minion.opts["beacons"] = watching(watched)
    assert minion.changes() == expected

    create(watched, ["dropped"])
    wait_for(lambda: is_saved(minion.opts, "dropped"), "the journal")
    minion.opts["beacons"] = {}
    minion.tick()
    assert "drops its 1 waiting events" in caplog.text
    minion.restart()
    assert minion.changes() == []


def test_damage_costs_one_warning_and_one_event(start, watched, caplog):
    minion = start(watching(watched))
    first, _, third = create(watched, ["first", "second", "third"])
    minion.stop()
    file = journal_file(minion.opts)
    file.write_bytes(file.read_bytes().replace(b"second", b"secant"))
    minion.start()
    assert minion.changes() == [first, third, ("IN_Q_OVERFLOW", "watched")]
    assert [str(file) in record.getMessage() for record in caplog.records] == [True]


def test_a_file_of_noise_marks_a_gap_and_is_replaced(start, watched):
    minion = start(watching(watched))
    minion.stop()
    journal_file(minion.opts).write_bytes(bytes(range(256)))
    minion.start()
    assert minion.changes() == [("IN_Q_OVERFLOW", "watched")]
    expected = create(watched, ["later"])
    minion.restart()
    assert minion.changes() == expected


FULL_DISK = """
import pathlib, sys
from tests.functional.beacons.test_journal import Restartable, create, watching
from tests.soak.disk import SmallDisk
from tests.support.beacons import SynchronousTicker
from tests.support.restarts import is_saved
from tests.support.waiting import wait_for

root = pathlib.Path(sys.argv[1])
with SmallDisk(root / "minion" / "cache", size=1 << 20) as disk:
    ticker = SynchronousTicker(root / "minion", watching(root / "watched"), hotpath=["beacons"])
    minion = Restartable(ticker)
    minion.tick()
    wait_for(lambda: is_saved(minion.opts, "watched"), "the journal")
    disk.fill()
    expected = create(root / "watched", [f"sent-{number}" for number in range(200)])
    wait_for(lambda: is_saved(minion.opts, "sent-0"), "what fits in the file's last block")
    assert minion.changes() == expected

    expected = create(root / "watched", [f"cut-{number}" for number in range(200)])
    minion.restart()
    *saved, gap = minion.changes()
    assert 0 < len(saved) < 200 and saved == expected[: len(saved)], saved
    assert gap == ("IN_Q_OVERFLOW", "watched")

    expected = create(root / "watched", [f"kept-{number}" for number in range(200)])
    disk.empty()
    minion.restart()
    assert minion.changes() == expected
    minion.stop()
"""


def run_with_own_mounts(script, scratch):
    namespace = ["unshare", "--user", "--map-root-user", "--mount"]
    command = [*namespace, sys.executable, "-c", script, scratch]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_full_disk_costs_one_warning_and_only_what_a_restart_finds_unsaved(scratch, watched):
    assert run_with_own_mounts(FULL_DISK, scratch).count("No space left on device") == 1


STALL = """
import os, pathlib, sys
from tests.functional.beacons.test_inotify_stall import mount_that_hangs
from tests.functional.beacons.test_journal import Restartable, watching
from tests.support.beacons import Ticker, wait_for_idle_watchers
from tests.support.waiting import wait_for

root = pathlib.Path(sys.argv[1])
minion = Restartable(Ticker(root / "minion", watching(root / "watched"), hotpath=["beacons"]))
minion.tick()
wait_for_idle_watchers()
device = mount_that_hangs(root / "watched")
beacon = minion.registry.running["inotify"]
wait_for(lambda: minion.tick() or beacon.describe()["stalled"], "the stall", interval=0.5)
minion.opts["beacons"] = {}
minion.restart()
os.close(device)
assert minion.changes() == [("IN_Q_OVERFLOW", "watched")]
"""


@pytest.mark.oldest_and_newest
def test_a_stop_during_a_stall_marks_the_gap(scratch, watched):
    run_with_own_mounts(STALL, scratch)


def test_minions_that_share_a_cachedir_keep_their_own_events(start, watched):
    one = start(watching(watched))
    os.rmdir(os.path.join(one.opts["cachedir"], "proc"))
    other = start(watching(watched / "none"), cachedir=one.opts["cachedir"])
    expected = create(watched, ["file"])
    one.restart()
    other.start()
    assert (other.changes(), one.changes()) == ([], expected)


def service_minion(start, services, **options):
    beacons = {"service": [{"services": {"web": {"onchangeonly": True, **options}}}]}
    return start(beacons, functions={"service.status": services.get})


def statuses(minion):
    return [data["web"]["running"] for data in minion.deliver()]


@pytest.mark.parametrize(
    ("emitatstartup", "later", "expected"),
    [(False, True, []), (False, False, [False]), (True, True, [True]), (True, False, [False])],
)
def test_a_service_that_changed_while_the_minion_was_down(start, emitatstartup, later, expected):
    services = {"web": True}
    minion = service_minion(start, services, emitatstartup=emitatstartup)
    minion.deliver()
    services["web"] = later
    minion.restart()
    assert statuses(minion) == expected


def test_a_services_waiting_events_and_its_delayed_change_outlive_a_restart(start):
    services = {"web": True}
    minion = service_minion(start, services, emitatstartup=False)
    for services["web"] in (False, True):
        minion.tick()
    options = minion.opts["beacons"]["service"][0]["services"]["web"]
    options["delay"], services["web"] = 3600, False
    minion.tick()
    del options["delay"]
    minion.restart()
    assert statuses(minion) == [False, True, False]


def test_a_service_beacon_that_is_disabled_still_sends_what_it_has_fired(start):
    minion = service_minion(start, {"web": True})
    minion.opts["beacons"]["service"].append({"enabled": False})
    assert statuses(minion) == [True]


@pytest.fixture
def custom(start, scratch):
    """Makes a minion with a custom beacon, and returns a function that has it fire events."""
    (scratch / "beacons").mkdir()
    (scratch / "beacons" / "custom.py").write_text(CUSTOM)
    outbox = []

    def make(**config):
        functions = {"outbox": lambda: outbox.pop() if outbox else []}
        config["module_dirs"] = [str(scratch)]
        minion = start({"custom": [{"any": 1}]}, functions=functions, **config)
        return minion, lambda *events: (outbox.append(list(events)), minion.tick())

    return make


def test_a_custom_beacons_events_keep_their_types_across_a_restart(custom):
    minion, fire = custom()
    event = {"text": "é", "bytes": b"raw", "nested": [{1: None}, 0.5], "id": "own"}
    fire(dict(event))
    minion.restart()
    assert minion.deliver() == [event]


def test_a_custom_beacons_backlog_is_bounded_and_its_losses_are_counted(custom, caplog):
    minion, fire = custom(hotpath_beacon_backlog=10)
    fire(*({"n": number} for number in range(15)), {"n": "x" * 300_000})
    assert not minion.registry.has_room("custom")
    assert [data["n"] for data in minion.deliver()] == list(range(5, 15))
    assert minion.registry.journal.queue("foreign", "custom").describe()["overflows"] == 6
    assert "drops its oldest events" in caplog.text
    assert "too large" in caplog.text


def test_a_second_stop_signal_waits_until_the_journal_is_closed(start, watched):
    minion, seen = start(watching(watched)), []
    stock = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    signal.signal(signal.SIGTERM, lambda *_: seen.append(registry.existing()))
    try:
        shutdown.wrap_signal_handlers(salt_lingers=False)
        minion.registry.on_stop.append(lambda: signal.raise_signal(signal.SIGTERM))
        minion.stop()
        assert wait_for(lambda: seen, "the signal") == [[]]
    finally:
        for number, handler in stock.items():
            signal.signal(number, handler)


def test_a_custom_event_that_exceeds_a_batch_goes_alone(custom):
    minion, fire = custom()
    sizes = [1, 150_000, 1]
    fire(*({"text": "x" * size} for size in sizes))
    assert [len(data["text"]) for data in minion.deliver()] == sizes
