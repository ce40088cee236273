"""From `alerts.fire` to what the alert forwarder sends, in simulated time."""

import random

import pytest

from saltext.hotpath._core import alerts, store
from saltext.hotpath._monitoring.alert_forwarder import MIN_INTERVAL, AlertSpool


class Bus:
    def __init__(self, folder):
        self.opts = {"__role": "master", "sock_dir": str(folder)}
        self.folder = alerts.spool(self.opts)
        self.folder.mkdir(parents=True)
        self.spool = AlertSpool(self.folder)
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


def test_alerts_are_sent_in_order_and_a_repeat_waits_for_the_rate_limit(bus):
    bus.fire("failing")
    bus.fire("recovered")
    assert bus.deliver(0) == ["failing", "recovered"]
    bus.fire("failing")
    bus.fire("failing", "another")
    assert bus.deliver(1) == ["failing"]
    assert bus.deliver(MIN_INTERVAL - 1) == []
    assert bus.deliver(MIN_INTERVAL) == ["failing"]
    assert list(bus.folder.iterdir()) == []


def test_a_flapping_subject_is_rate_limited_and_its_last_state_is_sent(bus):
    rng, latest = random.Random(1), {}
    for now in range(0, 3000, 7):
        subject = rng.choice("ab")
        for _ in range(rng.randrange(3)):
            latest[subject] = "recovered" if latest.get(subject) == "failing" else "failing"
            bus.fire(latest[subject], subject)
        bus.deliver(now)
        sent = {data["subject"]: tag for sent_at, tag, data in bus.events if sent_at == now}
        assert sent.items() <= latest.items()
    bus.deliver(3000 + MIN_INTERVAL)
    assert {data["subject"]: tag for _, tag, data in bus.events} == latest
    last = {}
    for now, tag, data in bus.events:
        assert now - last.get((tag, data["subject"]), -MIN_INTERVAL) >= MIN_INTERVAL
        last[tag, data["subject"]] = now


def test_an_alert_survives_a_bus_outage_a_forwarder_restart_and_a_corrupt_file(bus):
    bus.fire("failing")
    (bus.folder / "garbled.json").write_text("{")
    bus.is_up = False
    assert bus.deliver(0) == []
    bus.is_up, bus.spool = True, AlertSpool(bus.folder)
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


def test_nothing_is_written_on_a_minion_or_without_a_spool_directory(bus, tmp_path):
    alerts.fire({**bus.opts, "__role": "minion"}, "failing", "remote", {})
    alerts.fire({**bus.opts, "sock_dir": str(tmp_path / "none")}, "failing", "remote", {})
    alerts.fire({"__role": "master"}, "failing", "remote", {})
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
