"""The limits on memory and disk, and how far a client that has not signed in can push them."""

import contextlib
import os

import pytest
import salt.payload

from tests.integration.broker.support import (
    DISK_MB,
    MEMORY_MB,
    WORKERS,
    connect_tcp,
    enqueue,
    events_of,
    is_served,
    read_to_the_end,
    spool_files,
)
from tests.support.fleet import PROBE_HASH, receive, stuck_workers
from tests.support.slow_peers import HANDSHAKE, header, peak_growth, return_request
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def private_memory(process):
    """Return the resident bytes without the libraries' pages, which are mapped on first use."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def test_a_backlog_goes_to_disk_then_meets_back_pressure_and_none_is_lost(master, fleet, web, db):
    queue, padding = master.queue_process(), "x" * 500_000
    before, count = private_memory(queue), 2 * (DISK_MB + MEMORY_MB)
    writes = [
        web.request("_minion_event", tag="bulk", data=number, padding=padding)
        for number in range(count)
    ]
    with master.events() as events:
        with stuck_workers(master, db, WORKERS):
            client = fleet.send(*writes)
            for warning in ("is out of memory", f"the {DISK_MB} MiB of hotpath_broker_disk_mb"):
                wait_for(lambda warning=warning: warning in master.log(), "the bounds' warnings")
            small = fleet.send(db.cheap_request())
            enqueue(fleet)
            assert private_memory(queue) - before < MEMORY_MB << 20
            assert spool_files(queue) == [master.root / "cache"]
        assert db.read(receive(small)) == PROBE_HASH
        assert all(isinstance(receive(client), bytes) for _ in writes)
        assert events_of(events, "bulk", count) == list(range(count))
    wait_for(lambda: not spool_files(queue), "the disk space to return")
    wait_for(lambda: private_memory(queue) - before < 5 << 20, "the memory to return")


def test_announcing_a_request_takes_nothing_from_others(master, fleet, web):
    with contextlib.ExitStack() as stack:
        announcers = [stack.enter_context(connect_tcp(master)) for _ in range(50)]
        for announcer in announcers:
            announcer.sendall(HANDSHAKE + header(MEMORY_MB << 19) + bytes(20_000))
        enqueue(fleet)
        assert isinstance(fleet.ask(return_request(web, 6_000_000)), bytes)
        # No connection has been closed to free memory.
        for announcer in announcers:
            announcer.setblocking(False)
            with pytest.raises(BlockingIOError):
                read_to_the_end(announcer)


def test_stalled_uploads_that_fill_the_disk_and_the_memory_are_evicted(master, fleet, web):
    size = MEMORY_MB << 19
    with contextlib.ExitStack() as stack:
        for _ in range(DISK_MB // 4 + 2):
            stalled = stack.enter_context(connect_tcp(master))
            stalled.sendall(HANDSHAKE + header(size) + bytes(size // 2))
            assert is_served(web)
        assert isinstance(fleet.ask(return_request(web, size - 10_000)), bytes)
    wait_for(lambda: "its request stalled" in master.log(), "the warning")


def test_a_client_gets_all_its_replies_however_late_it_reads_them(master, fleet, web):
    (master.states / "chunk").write_bytes(os.urandom(1 << 20))
    request = web.request("_serve_file", path="chunk", loc=0, saltenv="base")
    count = MEMORY_MB + 8
    late = fleet.send(*[request] * count, rcvhwm=1, rcvbuf=65536)
    wait_for(lambda: spool_files(master.queue_process()), "the replies to go to disk")
    assert is_served(web)
    chunks = {web.read(receive(late))["data"] for _ in range(count)}
    assert chunks == {(master.states / "chunk").read_bytes()}


@pytest.mark.parametrize("version", [2, 3])
def test_a_large_forged_request_is_never_held_whole(master, fleet, version):
    """Decrypting it in one step would take three copies of it, and make all other peers wait."""
    queue, size = master.queue_process(), (MEMORY_MB << 19) - 1024
    request = {"enc": "aes", "load": bytes(size), "version": version, "id": "web"}
    with peak_growth(queue) as growth:
        assert fleet.ask(salt.payload.dumps(request)) == "bad load"
    assert growth() < 1.5 * size


def test_large_forged_requests_cannot_fill_the_queue(master, fleet, web, db):
    forged = salt.payload.dumps({"enc": "aes", "load": bytes(1 << 20), "version": 2})
    with stuck_workers(master, db, WORKERS):
        unverified = fleet.send(*[forged] * 10)
        # No worker is free, so the broker itself has answered.
        assert [receive(unverified) for _ in range(7)] == ["bad load"] * 7
    assert is_served(web)
    wait_for(lambda: "have not signed in wait already" in master.log(), "the warning")
