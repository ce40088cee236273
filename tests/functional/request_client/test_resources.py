"""A client leaks nothing, and sleeps while it is idle."""

import gc

import psutil
import pytest

from tests.support.requests import (
    DROP,
    run_script,
    send_unanswered,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def test_ten_thousand_clients_leave_nothing_behind(peer):
    script = """
        import gc, json, sys, psutil
        from operator import le
        import salt.channel.client
        from tests.support.requests import Loop, allocated
        from tests.support.waiting import wait_for

        async def churn(loop, count):
            for n in range(count):
                client = loop.client(sys.argv[1])
                await (client.connect() if n % 25 else client.send(n))
                if n % 2:
                    client.close()

        def through_sync_wrappers(count):
            opts = {"master_uri": sys.argv[1], "hotpath": True}
            for n in range(count):
                with salt.channel.client.ReqChannel.factory(opts, crypt="clear") as channel:
                    channel.send({})

        def in_use():
            return process.num_fds(), process.num_threads()

        process = psutil.Process()
        with Loop() as loop:
            loop.run(loop.client(sys.argv[1]).send, "starts libzmq")
            # The first of these leaves Salt's own event loop open.
            through_sync_wrappers(3)
            before = in_use()
            loop.run(churn, loop, 300)
            await_close = lambda: wait_for(lambda: all(map(le, in_use(), before)), "closing", 30)
            await_close()
            memory = allocated()
            loop.run(churn, loop, 10_000)
            await_close()
            grown = allocated() - memory
            gc.disable()
            through_sync_wrappers(30)
            await_close()
        print(json.dumps(grown))
    """
    assert run_script(script, peer.uri) < 200_000


@pytest.mark.parametrize("ending", ["reply", "timeout", "close"])
def test_a_payload_is_freed_when_its_request_ends(loop, peer, client, ending):
    """The payloads are so large that malloc maps each separately, and free() unmaps it."""
    size, process = 40_000_000, psutil.Process()
    load = "x" * size
    if ending != "reply":
        ahead = send_unanswered(loop, peer, client, DROP)
    gc.collect()
    gc.disable()
    try:
        before = process.memory_info().rss
        future = loop.start(
            client.send, {"frames": ["01"], "x": load}, timeout=0.1 if ending == "timeout" else 60
        )
        if ending == "close":
            assert process.memory_info().rss > before + size / 2
            client.close()
        loop.finish(future)
        if ending == "reply":
            loop.run(client.send, "displaces the peer's copy")
            peer.loads.clear()
        wait_for(lambda: process.memory_info().rss < before + size / 2, "memory", timeout=20)
    finally:
        gc.enable()
    if ending != "reply":
        client.close()
        loop.finish(ahead)


def test_an_idle_client_never_wakes_and_a_stock_one_does(peer):
    script = """
        import json, resource, sys
        from tests.support.requests import Loop, Peer, send_until_answered

        def wake_ups(loop):
            count = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            before = count()
            loop.idle(1)
            return count() - before

        def with_one_master_up_and_one_gone(loop, hotpath):
            with Peer() as gone:
                clients = [loop.client(uri, hotpath=hotpath) for uri in (sys.argv[1], gone.uri)]
                for client in clients:
                    send_until_answered(loop, client, "load")
            loop.idle(0.2)
            # Measure several times. On a busy machine, the end of the disconnect can fall into an
            # interval, and an interval can pass without any of stock's wake-ups.
            for _ in range(10):
                woken = wake_ups(loop)
                if (woken <= counts[0]) == hotpath:
                    break
            for client in clients:
                client.close()
            return woken

        with Loop() as loop:
            counts = [wake_ups(loop)]
            counts += [with_one_master_up_and_one_gone(loop, on) for on in (True, False)]
        print(json.dumps(counts))
    """
    with_no_client, ours, stock = run_script(script, peer.uri)
    assert ours <= with_no_client < stock
