"""The broker with the derived session keys and the ciphers that only the newest Salt has."""

import os

import pytest
import salt.crypt
import salt.payload

from tests.integration.broker.support import enqueue, send_and_disconnect
from tests.support.fleet import Fleet, PillarMaster, receive, stuck_workers
from tests.support.monitoring import status
from tests.support.ports import free_port
from tests.support.waiting import wait_for

WORKERS = 3
HOSTS = ("127.0.0.1", "127.0.0.2")


def cluster(folder, **config):
    """Yield two masters of a cluster that share no folder. Neither serves until both have voted."""
    ports = {name: free_port() for name in ("cluster_pool_port", "publish_port", "ret_port")}
    for host, peer in (HOSTS, HOSTS[::-1]):
        pki = folder / host / "cluster"
        (pki / "peers").mkdir(parents=True)
        yield PillarMaster(
            folder / host,
            id=host,
            interface=host,
            cluster_id="pair",
            cluster_peers=[peer],
            cluster_secret="known to both",
            cluster_pki_dir=str(pki),
            cluster_isolated_filesystem=True,
            **ports,
            **config,
        )


@pytest.mark.parametrize("algorithm", ["aes-192-cbc-hmac-sha256", "aes-256-gcm-sha384"])
def test_derived_session_keys(scratch, algorithm):
    config = {"hotpath": True, "hotpath_broker_keep_pillar_seconds": 600, "worker_threads": WORKERS}
    master, peer = cluster(scratch, symmetric_algorithm=algorithm, **config)
    # An expired session key file, as left from before the keys were derived.
    stale = master.root / "cache" / "sessions" / "web"
    stale.parent.mkdir(parents=True)
    stale.write_text(salt.crypt.Crypticle.generate_key_string())
    os.utime(stale, (0, 0))
    with master, peer, Fleet(scratch / "f", master, symmetric_algorithm=algorithm) as fleet:

        def is_ready():
            return isinstance(fleet.ask(fleet.sign_in("web").cheap_request()), bytes)

        wait_for(is_ready, "the election", interval=1)
        web, db = fleet.sign_in("web"), fleet.sign_in("db")

        # The broker verifies the two larger requests in pieces.
        for size in (0, 100_001, 600_007):
            with stuck_workers(master, db, WORKERS):
                abandoned = web.pillar_request(name="abandoned", padding="x" * size)
                send_and_disconnect(master, fleet, abandoned)
                retried = web.pillar_request(name=f"retried-{size}", padding="x" * size)
                clients = [enqueue(fleet, retried) for _ in range(2)]
            replies = [*map(receive, clients), fleet.ask(retried)]
            assert [web.read_pillar(reply) for reply in replies] == [{"for": "web"}] * 3
            assert len(master.renders(f"retried-{size}")) == 1

            # With one byte changed, the request is no longer a retry.
            forged = salt.payload.loads(retried)
            forged["load"] = bytes([forged["load"][0] ^ 1]) + forged["load"][1:]
            assert fleet.ask(salt.payload.dumps(forged)) == "bad load"
        assert master.renders("abandoned") == []
        wait_for(lambda: status(master)["broker"]["skipped_total"] == 3, "the statistics")
        assert status(master)["broker"]["unread_total"] == 0
