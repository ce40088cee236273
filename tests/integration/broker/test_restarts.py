"""What happens to requests when a worker or the broker dies."""

import concurrent.futures
import contextlib
import os
import signal

import psutil
import pytest

from tests.integration.broker.support import (
    WORKERS,
    connect_tcp,
    enqueue,
    frozen_worker,
    is_served,
)
from tests.support.daemons import Minion
from tests.support.fleet import PROBE_HASH, receive, stuck_workers
from tests.support.slow_peers import HANDSHAKE, SlowPeers, header
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def test_a_dead_worker_costs_only_its_own_request(master, fleet, web, db):
    with stuck_workers(master, db, WORKERS) as (clients, pids):
        waiting = enqueue(fleet, *(web.cheap_request() for _ in range(10)))
        os.kill(pids[0], signal.SIGKILL)
        # Only the dead worker's successor can serve these.
        assert [web.read(receive(waiting)) for _ in range(10)] == [PROBE_HASH] * 10
    assert sorted(type(receive(client)).__name__ for client in clients) == ["dict", "dict", "str"]


def test_a_stock_minion_asks_again_for_a_pillar_whose_worker_died(master, scratch):
    gate = scratch / "gate"
    gate.touch()
    minion = Minion(scratch / "again", master, grains={"name": "again", "gate": str(gate)})
    minion.register_with(master)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        try:
            call = threads.submit(minion.call, "pillar.ls")
            os.kill(wait_for(lambda: master.renders("again"), "a render")[0][2], signal.SIGKILL)
        finally:
            gate.unlink()
        assert call.result() == ["for"]


def test_a_request_that_a_dead_worker_never_read_goes_to_another(master, fleet, web, db):
    with stuck_workers(master, db, WORKERS - 1), frozen_worker(master, web) as idle:
        client = enqueue(fleet, web.cheap_request())
        enqueue(fleet)
        idle.kill()
    assert web.read(receive(client)) == PROBE_HASH


def test_workers_and_minions_survive_the_brokers_restart(master, fleet, web, db):
    client = enqueue(fleet, immediate=True)
    with stuck_workers(master, db, WORKERS - 1):
        first = master.queue_process()
        first.parent().rlimit(psutil.RLIMIT_NOFILE, (300, 300))
        first.kill()
        wait_for(lambda: master.queue_process() not in (None, first), "a new broker", interval=0.2)
        for _ in range(10):
            client.send_multipart([b"", web.cheap_request()])
            assert web.read(receive(client)) == PROBE_HASH
    with stuck_workers(master, db, WORKERS):
        pass

    # The new broker has few descriptors. It closes idle connections that have not signed in, but
    # not an older one that is still uploading.
    with contextlib.ExitStack() as stack:
        uploader = stack.enter_context(SlowPeers(master, 1000))
        uploader.upload(web, 1_000_000)
        for number in range(300):
            unverified = stack.enter_context(connect_tcp(master))
            if number >= 10:
                unverified.sendall(HANDSHAKE + header(1) + b"\xc1")
        assert is_served(web)
        uploader.set_rate(10**8)
        wait_for(lambda: not uploader.unfinished, "the upload to end")
        assert uploader.cut_off == []
    wait_for(lambda: "raise max_open_files" in master.log(), "the warning")
