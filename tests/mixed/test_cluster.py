"""A cluster of two masters. They run Salt 3007, which has no election to wait for."""

import contextlib
import sys
from pathlib import Path

import pytest

from tests.support.bus import BusRecorder
from tests.support.fleet import PROBE_HASH, Fleet, PillarMaster
from tests.support.ports import free_port
from tests.support.waiting import wait_for

HOSTS = {"127.0.0.1", "127.0.0.2"}


@pytest.fixture
def fleets(scratch):
    """Each of the masters, with its simulated minions."""
    pki = scratch / "pki"
    (pki / "peers").mkdir(parents=True)
    shared = {
        "hotpath": True,
        "hotpath_broker_keep_pillar_seconds": 600,
        "minimum_auth_version": 2,
        "root_dir": str(scratch),
        "cachedir": str(scratch / "cache"),
        "cluster_id": "pair",
        "cluster_pki_dir": str(pki),
        **{name: free_port() for name in ("cluster_pool_port", "publish_port", "ret_port")},
    }
    with contextlib.ExitStack() as stack:
        fleets = {}
        for host in sorted(HOSTS):
            own = {"id": host, "interface": host, "pidfile": str(scratch / host / "pid")}
            master = PillarMaster(scratch / host, cluster_peers=[*HOSTS - {host}], **own, **shared)
            master.bin = Path(sys.prefix).with_name("3007") / "bin"
            stack.enter_context(master)
            fleets[master] = stack.enter_context(Fleet(scratch / f"fleet-{host}", master))
        yield fleets


def test_a_minion_of_one_master_is_served_by_both(scratch, fleets):
    web = [*fleets.values()][-1].sign_in("web")

    for master, fleet in fleets.items():
        assert web.read(fleet.ask(web.cheap_request())) == PROBE_HASH
        # A retry gets the cached reply only if the broker has found the cluster's keys.
        for version in (2, 3):
            web.version = version
            request = web.pillar_request()
            first_reply = fleet.ask(request)
            assert web.read_pillar(first_reply) == {"for": "web"}
            assert fleet.ask(request) == first_reply
        assert len(master.renders()) == 2

    (scratch / "pki/minions/web").unlink()
    assert fleet.ask(request) != first_reply


def test_the_events_of_one_master_reach_both_in_order(fleets):
    master, fleet = [*fleets.items()][-1]
    web = fleet.sign_in("web")

    def fire(tag, count):
        events = [{"tag": tag, "data": {"number": number}} for number in range(count)]
        fleet.ask(web.request("_minion_event", events=events))

    with BusRecorder(master) as own, BusRecorder(*fleets.keys() - {master}) as peers:
        wait_for(lambda: fire("test/first", 1) or peers.count("test/first"), "the peer")
        fire("test/batch", 200)
        for bus in (own, peers):
            wait_for(lambda bus=bus: len(bus.events("test/batch")) == 200, "the events")
            assert [data["number"] for _, data in bus.events("test/batch")] == list(range(200))
