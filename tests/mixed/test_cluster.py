"""The broker in a cluster of two masters. They run Salt 3007, which has no election to wait for."""

import contextlib
import sys
from pathlib import Path

from tests.support.fleet import PROBE_HASH, Fleet, PillarMaster
from tests.support.ports import free_port

HOSTS = {"127.0.0.1", "127.0.0.2"}


def test_a_minion_of_one_master_is_served_by_both(scratch):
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
        web = fleets[master].sign_in("web")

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

        (pki / "minions" / "web").unlink()
        assert fleet.ask(request) != first_reply
