"""Which writes wait for an earlier one, and for how long."""

import pytest

from tests.integration.broker.support import (
    enqueue,
    events_of,
    frozen_worker,
    is_served,
    wait_for_idle_workers,
)
from tests.support.fleet import receive
from tests.support.slow_peers import return_request
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def upload(member, name, data, at):
    return member.request("_file_recv", path=[name], loc=at, data=data)


def test_writes_on_one_connection_keep_their_order(master, fleet, web, db):
    senders = [web, db] * 50
    with master.events() as events:
        requests = (member.event_request("ordered", index) for index, member in enumerate(senders))
        fleet.send(*requests)
        assert events_of(events, "ordered", 100) == list(range(100))


@pytest.mark.parametrize("oldest_protocol", [False, True])
def test_a_minions_events_keep_their_order_whatever_their_size(
    master, fleet, web, db, oldest_protocol, monkeypatch
):
    monkeypatch.setattr(web, "version", 2 if oldest_protocol else web.version)
    tag = f"large-{oldest_protocol}"
    large = web.request("_minion_event", padding="x" * (5 << 20), tag=tag, data=1)
    wait_for_idle_workers(master, db)
    with master.events() as events:
        with frozen_worker(master, web):
            for event in (large, web.event_request(tag, 2)):
                enqueue(fleet, event)
            assert is_served(web)
        assert events_of(events, tag, 2) == [1, 2]


def test_one_files_chunks_keep_their_order_and_other_files_pass(master, fleet, web, db):
    chunks = ["a" * 300_000, "b"]
    wait_for_idle_workers(master, db)
    with frozen_worker(master, web):
        clients = [enqueue(fleet, upload(web, "one", chunks[0], 0))]
        clients += [enqueue(fleet, upload(web, "one", chunks[1], len(chunks[0])))]
        assert web.read(fleet.ask(upload(web, "other", "c", 0))) is True
    assert [web.read(receive(client)) for client in clients] == [True, True]
    assert (master.root / "cache/minions/web/files/one").read_text() == "".join(chunks)


@pytest.mark.parametrize("size", [10, 5 << 20])
def test_a_minions_returns_run_side_by_side(master, fleet, web, db, size):
    passed = master.log().count("pass one that has been running")
    wait_for_idle_workers(master, db)
    with frozen_worker(master, web):
        hanging = enqueue(fleet, return_request(web, 10))
        syndic = web.request("_syndic_return", load=[])
        for request in (return_request(web, size), syndic, web.event_request("beside", 1)):
            assert isinstance(fleet.ask(request), bytes)
    assert isinstance(receive(hanging), bytes)
    assert master.log().count("pass one that has been running") == passed


def test_nothing_waits_for_ever_behind_a_write_that_hangs(master, fleet, web, db):
    wait_for_idle_workers(master, db)
    with master.events() as events:
        with frozen_worker(master, web):
            fleet.send(*(web.event_request("passed", number) for number in range(3)))
            assert events_of(events, "passed", 2) == [1, 2]
        assert events_of(events, "passed", 3) == [1, 2, 0]
    wait_for(lambda: "later requests of the minion 'web' pass" in master.log(), "the warning")
