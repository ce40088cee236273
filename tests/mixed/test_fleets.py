"""Fleets in the middle of a roll-out: patched and stock daemons, on old and new Salt versions.

These tests run in the newest Salt's environment, and need the other environments beside it. Even
stock 3008 minions cannot sign in to a 3006.6 master, so that pair is left out.
"""

import contextlib
import shutil

import pytest

from tests.mixed.site import Site, is_patched
from tests.support.daemons import Minion
from tests.support.salts import bin_of

pytestmark = pytest.mark.timeout(900)

KINDS = {"patched": True, "stock": False}
FAILOVER = {
    "master_type": "failover",
    "master_alive_interval": 5,
    "master_tries": -1,
    "retry_dns": 0,
    "auth_timeout": 20,
    "auth_tries": 1,
}


@pytest.fixture
def start():
    """Yield a function that spawns a daemon on a given Salt version, for the rest of the test."""
    with contextlib.ExitStack() as running:

        def start(node, salt):
            node.bin = bin_of(salt)
            running.callback(node.stop)
            node.spawn()
            return node

        yield start


def test_a_new_master_with_old_minions(scratch, start):
    site = Site(scratch)
    master = site.master("master", hotpath=True)
    start(master, "3008").wait_until_ready()
    minions = [
        start(site.minion(name, master, hotpath=is_on), "3006.6") for name, is_on in KINDS.items()
    ]
    site.assert_deploys(master, minions)
    assert list(map(is_patched, [master, *minions])) == [True, True, False]


def test_failover_from_a_patched_master_to_a_stock_one_and_back(scratch, start):
    """The stock minion runs 3008, because a stock 3006.6 minion can hang as it fails over."""
    site = Site(scratch)
    first = site.master("first", hotpath=True)
    ports = {key: first.config[key] for key in ("ret_port", "publish_port")}
    second = site.master("second", interface="127.0.0.2", **ports)
    start(first, "3008").wait_until_ready()
    minions = [site.minion(name, first, hotpath=is_on, **FAILOVER) for name, is_on in KINDS.items()]
    for minion, salt in zip(minions, ("3006.6", "3008")):
        minion.configure(master=["127.0.0.1", "127.0.0.2"])
        start(minion, salt)
    site.assert_deploys(first, minions)
    assert list(map(is_patched, [first, *minions])) == [True, True, False]

    for minion in minions:
        minion.register_with(second)
    for key in ("master.pem", "master.pub"):
        shutil.copy(first.root / "pki" / key, second.root / "pki")
    for old, new in [(first, second), (second, first)]:
        site.publish(f"from-{new.root.name}")
        start(new, "3008").wait_until_ready()
        old.stop()
        site.assert_deploys(new, minions)


class Syndic(Minion):
    """A ``salt-syndic``. It shares the config folder of the master that it relays for."""

    program = "salt-syndic"


@pytest.mark.parametrize(
    ("top_is_patched", "relay_salt", "relay_is_patched"),
    [(True, "3006.6", False), (False, "3006.6", True), (True, "3008", True)],
)
def test_a_syndic(scratch, start, top_is_patched, relay_salt, relay_is_patched):
    site = Site(scratch)
    top = site.master("top", hotpath=top_is_patched, order_masters=True, syndic_wait=1)
    relay = site.master(
        "relay",
        hotpath=relay_is_patched,
        syndic_master="127.0.0.1",
        syndic_master_port=top.config["ret_port"],
        syndic_log_file=str(scratch / "relay" / "log"),
    )
    syndic = Syndic(relay.root, top, hotpath=relay_is_patched, acceptance_wait_time=1)
    minion = site.minion("minion", relay, hotpath=not relay_is_patched)
    for master in [start(top, "3008"), start(relay, relay_salt)]:
        master.wait_until_ready()
    start(syndic, relay_salt)
    start(minion, "3006.6")

    site.assert_deploys(top, [minion])
    assert is_patched(top) is top_is_patched
    assert is_patched(relay) is relay_is_patched is not is_patched(minion)
