"""From `fire` to the courier's choice of what to send, in simulated time."""

import random

import pytest

from saltext.hotpath._core import alerts, store
from saltext.hotpath._monitoring.courier import QUIET_TIME, Spool


class Bus:
    def __init__(self, folder):
        self.opts = {"__role": "master", "sock_dir": str(folder)}
        self.folder = alerts.spool(self.opts)
        self.folder.mkdir(parents=True)
        self.spool = Spool(self.folder)
        self.is_up = True
        self.events = []

    def fire(self, tag, subject="remote", **data):
        alerts.fire(self.opts, tag, subject, {"subject": subject, **data})

    def deliver(self, now):
        """Return the tags that are sent."""

        def send(data, tag):
            if self.is_up:
                self.events.append((now, tag.removeprefix("salt/hotpath/"), data))
            return self.is_up

        before = len(self.events)
        self.spool.deliver(send, now)
        return [tag for _, tag, _ in self.events[before:]]


@pytest.fixture
def bus(tmp_path):
    return Bus(tmp_path)


def test_a_short_fault_is_told_in_order_and_a_relapse_after_the_quiet_time(bus):
    bus.fire("failing")
    bus.fire("recovered")
    assert bus.deliver(0) == ["failing", "recovered"]
    bus.fire("failing")
    bus.fire("failing", "another")
    assert bus.deliver(1) == ["failing"]
    assert bus.deliver(QUIET_TIME - 1) == []
    assert bus.deliver(QUIET_TIME) == ["failing"]
    assert list(bus.folder.iterdir()) == []


def test_however_it_flaps_the_rate_holds_and_the_last_state_is_told(bus):
    dice, latest = random.Random(1), {}
    for now in range(0, 3000, 7):
        subject = dice.choice("ab")
        for _ in range(dice.randrange(3)):
            latest[subject] = "recovered" if latest.get(subject) == "failing" else "failing"
            bus.fire(latest[subject], subject)
        bus.deliver(now)
        told = {data["subject"]: tag for moment, tag, data in bus.events if moment == now}
        assert told.items() <= latest.items()
    bus.deliver(3000 + QUIET_TIME)
    assert {data["subject"]: tag for _, tag, data in bus.events} == latest
    last = {}
    for now, tag, data in bus.events:
        assert now - last.get((tag, data["subject"]), -QUIET_TIME) >= QUIET_TIME
        last[tag, data["subject"]] = now


def test_an_alert_outlasts_a_bus_that_is_down_a_new_courier_and_a_garbled_file(bus):
    bus.fire("failing")
    (bus.folder / "garbled.json").write_text("{")
    bus.is_up = False
    assert bus.deliver(0) == []
    bus.is_up, bus.spool = True, Spool(bus.folder)
    assert bus.deliver(1) == ["failing"]


def test_no_secret_is_stored_or_sent(bus):
    bus.fire("failing", error="cannot reach https://me:p@ss@host/x?token=sesame", pid=1)
    (path,) = bus.folder.iterdir()
    assert "sesame" not in path.read_text()
    bus.deliver(0)
    assert bus.events[0][2]["error"] == "cannot reach https://<redacted>@host/x?<redacted>"


def test_an_alert_that_an_earlier_release_left_is_sent_redacted(bus):
    alert = {"tag": "failing", "subject": "any", "time": 1, "data": {"remote": "https://h/x?t=1"}}
    store.write(bus.folder / "old.json", alert)
    bus.deliver(0)
    assert bus.events[0][2]["remote"] == "https://h/x?<redacted>"


def test_off_a_master_or_with_no_folder_nothing_happens(bus, tmp_path):
    alerts.fire({**bus.opts, "__role": "minion"}, "failing", "remote", {})
    alerts.fire({**bus.opts, "sock_dir": str(tmp_path / "none")}, "failing", "remote", {})
    alerts.fire({"__role": "master"}, "failing", "remote", {})
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
