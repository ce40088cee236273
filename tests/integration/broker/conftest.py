"""Fixtures for the broker's tests: one shared master, and the simulated minions web and db."""

import pytest

from tests.integration.broker.support import DISK_MB, MEMORY_MB, TTL, WORKERS
from tests.support.daemons import scratch_folder
from tests.support.fleet import Fleet, PillarMaster


@pytest.fixture(scope="package")
def master():
    config = {
        "hotpath": True,
        "worker_threads": WORKERS,
        "hotpath_broker_memory_mb": MEMORY_MB,
        "hotpath_broker_disk_mb": DISK_MB,
        "file_recv": True,
        "hotpath_broker_keep_pillar_seconds": TTL,
        "request_server_ttl": TTL,
        "minimum_auth_version": 2,
        "mworker_queue_niceness": 1,
    }
    with scratch_folder() as folder, PillarMaster(folder / "master", **config) as master:
        yield master


@pytest.fixture(scope="package")
def signed_in(master):
    with Fleet(master.root.parent / "fleet", master) as fleet:
        yield fleet, fleet.sign_in("web"), fleet.sign_in("db")


@pytest.fixture
def fleet(signed_in):
    yield signed_in[0]
    signed_in[0].hang_up()


@pytest.fixture
def web(signed_in, fleet):
    return signed_in[1]


@pytest.fixture
def db(signed_in, fleet):
    return signed_in[2]
