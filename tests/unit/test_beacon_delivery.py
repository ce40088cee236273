"""When a batch of beacon events may be sent to the master, and how large it is."""

import itertools

import pytest

from saltext.hotpath._beacons.delivery import (
    MAX_BATCH_BYTES,
    MIN_BATCH_BYTES,
    DeliveryTracker,
    EventBatch,
)

EVENT_BYTES = 128


class Simulation:
    """A `DeliveryTracker` with an endless supply of events, and a simulated clock."""

    def __init__(self):
        self.now = 0
        self.done = 0
        self.delivery = DeliveryTracker(self._count_done, clock=lambda: self.now)
        self._numbers = itertools.count()

    def _count_done(self, count):
        self.done += count

    def tick(self):
        return self.delivery.next_batch(self._take)

    def _take(self, batch_limit):
        events = [{"n": next(self._numbers)} for _ in range(batch_limit // EVENT_BYTES)]
        return EventBatch(events, len(events) * EVENT_BYTES)

    def send(self):
        return self.delivery.on_send({"events": [{"of": "another beacon"}, *self.tick()]})

    def send_to(self, *masters):
        load = {"events": self.tick()}
        (batch,) = {self.delivery.on_send(load, master) for master in masters}
        return batch

    def round_trip(self, rate=10_000, is_delivered=True):
        """Send one batch to a master that takes `rate` events a second. Return their numbers."""
        batch = self.send()
        self.now += len(batch.events) / rate
        self.delivery.on_ack(batch, is_delivered=is_delivered)
        return [event["n"] for event in batch.events]


def test_the_next_batch_waits_for_the_last():
    simulation = Simulation()
    batch = simulation.send()
    assert simulation.delivery.on_send({"cmd": "_return"}) is None
    assert simulation.tick() == []
    simulation.delivery.on_ack(batch, is_delivered=True)
    assert simulation.tick()[0] == {"n": len(batch.events)}


def test_a_batch_is_still_tracked_if_a_tick_comes_before_it_is_sent():
    simulation = Simulation()
    simulation.round_trip()
    unsent = simulation.tick()
    assert simulation.tick() == []
    simulation.delivery.on_ack(simulation.delivery.on_send({"events": unsent}), is_delivered=False)
    assert simulation.tick()[0] == unsent[0]


def test_a_batch_that_salt_never_sends_is_repeated_once():
    simulation = Simulation()
    simulation.round_trip()
    dropped = simulation.tick()
    later = [event for _ in range(100) for event in simulation.tick()]
    assert later[: len(dropped)] == dropped
    assert len(later) == len({event["n"] for event in later}) > len(dropped)


def test_a_batch_that_fails_is_sent_again_in_smaller_ones_and_in_order():
    simulation = Simulation()
    first = simulation.round_trip(is_delivered=False)
    assert simulation.round_trip(is_delivered=False) == first[: MIN_BATCH_BYTES // EVENT_BYTES]
    arrived = [number for _ in range(4) for number in simulation.round_trip()]
    assert arrived == list(range(len(arrived)))
    assert len(arrived) > len(first)


def test_a_batch_whose_ack_times_out_is_sent_again_once():
    simulation = Simulation()
    batch = simulation.send()
    simulation.now += 3600
    arrived = simulation.round_trip()
    simulation.delivery.on_ack(batch, is_delivered=False)
    arrived += simulation.round_trip()
    assert arrived == list(range(len(batch.events)))


@pytest.mark.parametrize(
    ("rate", "size"), [(10, MIN_BATCH_BYTES), (500, 450 * EVENT_BYTES), (10_000, MAX_BATCH_BYTES)]
)
def test_the_batch_limit_follows_what_the_master_takes_in_a_tick(rate, size):
    simulation = Simulation()
    for speed in (200, rate, rate):
        simulation.round_trip(speed)
    assert simulation.delivery.batch_limit == pytest.approx(size, abs=EVENT_BYTES)


def test_only_a_minion_that_has_lost_its_master_waits_for_it():
    simulation = Simulation()
    for is_connected, sends in [(False, True), (True, True), (False, False), (True, True)]:
        simulation.delivery.set_connected(is_connected)
        assert bool(simulation.tick()) == sends


def test_a_minion_that_expects_a_master_waits_for_the_first_connection():
    simulation = Simulation()
    simulation.delivery.expect_master()
    simulation.delivery.set_connected(False)
    assert simulation.tick() == []
    simulation.delivery.set_connected(True)
    assert simulation.tick()
    assert (simulation.tick(), simulation.done) == ([], 0)


@pytest.mark.parametrize(("seconds", "has_all_masters"), [(1, True), (5, False)])
def test_the_first_batch_waits_briefly_for_the_other_masters(seconds, has_all_masters):
    simulation = Simulation()
    simulation.delivery.set_connected(True, has_all_masters=False)
    assert simulation.tick() == []
    simulation.now += seconds
    simulation.delivery.set_connected(True, has_all_masters=has_all_masters)
    assert simulation.tick()


def test_events_are_done_only_as_the_master_confirms_them():
    simulation = Simulation()
    simulation.round_trip(is_delivered=False)
    assert simulation.done == 0
    assert len(simulation.round_trip()) == simulation.done


def test_untracked_events_are_done_at_once():
    simulation = Simulation()
    simulation.delivery.stop_tracking()
    assert len(simulation.tick()) + len(simulation.tick()) == simulation.done > 0


def test_an_event_with_a_nan_is_recognized():
    delivery = DeliveryTracker()
    delivery.next_batch(lambda _: EventBatch([{"load": float("nan")}], 1))
    assert delivery.on_send({"events": [{"load": float("nan")}]})


@pytest.mark.parametrize(
    ("replies", "is_resent"),
    [
        ({"one": True}, False),
        ({"one": False, "two": True}, False),
        ({"one": True, "two": False}, False),
        ({"one": False, "two": False}, True),
    ],
)
def test_a_batch_is_kept_until_any_master_has_confirmed_it(replies, is_resent):
    simulation = Simulation()
    batch = simulation.send_to("one", "two")
    for master, is_delivered in replies.items():
        simulation.delivery.on_ack(batch, master, is_delivered=is_delivered)
    assert simulation.tick()[0] == {"n": 0 if is_resent else len(batch.events)}


def test_a_master_that_connects_need_not_wait_for_a_silent_one_to_time_out():
    simulation = Simulation()
    simulation.send_to("silent")
    simulation.delivery.on_new_channel("new")
    assert simulation.tick() == []
    simulation.now += 11
    assert simulation.tick()[0] == {"n": 0}


def test_a_stop_waits_only_for_a_recent_batch_and_starts_no_other():
    simulation = Simulation()
    batch = simulation.send()
    simulation.delivery.stop_sending(after=0)
    assert simulation.delivery.expects_reply_soon()
    simulation.now += 5
    assert not simulation.delivery.expects_reply_soon()
    simulation.delivery.on_ack(batch, is_delivered=True)
    assert simulation.tick() == []
