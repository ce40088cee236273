"""Salt's own code for finding a master, run against peers that refuse every sign-in."""

import itertools
import logging
import re
import socket
import time

import pytest
import salt.minion
import salt.transport
from salt.exceptions import SaltClientError

from saltext.hotpath import _native
from tests.support import daemons
from tests.support.requests import Peer, connections_to, run_script

#: A test that waited for this delay would time out.
HOUR_LONG_DELAY = {"recon_default": 3_600_000}
#: The shortest that the first three delays can be, with the `recon_default` of these tests.
MIN_DELAYS = [0.05, 0.1, 0.2]
_IDS = itertools.count()


@pytest.fixture(scope="module")
def root():
    """One folder for all tests, so that Salt generates only one key."""
    with daemons.scratch_folder() as folder:
        for name in ("pki", "s"):
            (folder / name).mkdir()
        yield folder


@pytest.fixture
def master():
    with Peer(answer="bad load") as peer:
        yield peer


@pytest.fixture
def make_minion(root, loop, master, caplog):
    """Build one of Salt's minion classes, without the slow loading of grains and modules."""
    defaults = {
        "id": f"refused-{next(_IDS)}",
        "hotpath": "request_client",
        "file_client": "remote",
        "master_port": master.port,
        "master_tries": 1,
        "acceptance_wait_time": 0,
        "auth_timeout": 60,
        "recon_default": 100,
        "retry_dns": 0,
    }

    def make_minion(kind=salt.minion.Minion, **config):
        class Bare(kind):
            def __init__(self):
                self.opts = daemons.Minion(root, **{**defaults, **config}).opts
                self.io_loop = loop.io_loop
                self.timeout, self.safe = 60, False

            def destroy(self):
                pass

        caplog.set_level(logging.INFO, "saltext.hotpath")
        return Bare()

    return make_minion


def assert_fails(loop, function, *arguments, **keywords):
    assert isinstance(loop.finish(loop.start(function, *arguments, **keywords)), SaltClientError)


def backs_off(times):
    gaps = [later - sooner for sooner, later in zip(times, times[1:])]
    return len(gaps) == len(MIN_DELAYS) and all(
        gap >= minimum for gap, minimum in zip(gaps, MIN_DELAYS)
    )


@pytest.mark.parametrize(
    ("kind", "connect"),
    [
        (salt.minion.Minion, lambda minion: minion.connect_master()),
        (
            salt.minion.Minion,
            lambda minion: minion.eval_master(opts=minion.opts, failed=True, failback=False),
        ),
        (salt.minion.Syndic, lambda syndic: syndic.reconnect()),
    ],
    ids=["start", "lost master", "syndic"],
)
def test_master_tries_back_off(loop, make_minion, master, kind, connect):
    """``master_tries: -1`` runs the same loop, without an end."""
    assert_fails(loop, connect, make_minion(kind, master_tries=4, recon_max=400))
    assert backs_off(master.times)


def test_repeated_calls_of_connect_master_back_off_with_one_delay_each(
    loop, make_minion, master, caplog
):
    for failed in (False, True, True, True):
        # Use a new object for each attempt, as a syndic does.
        assert_fails(loop, make_minion(recon_max=400).connect_master, failed)
    assert backs_off(master.times)
    assert caplog.text.count("Waiting") == 4


def test_failures_outside_the_sign_in_back_off_too(loop, make_minion):
    times = []
    for failed in (False, True, True, True):
        times.append(time.monotonic())
        minion = make_minion(master_type="failover", recon_max=400)
        minion.opts["master"] = []
        assert_fails(loop, minion.connect_master, failed)
    assert backs_off(times)


def test_a_failover_waits_only_once_every_master_has_failed(loop, make_minion, master, caplog):
    with Peer("127.0.0.2", master.port, answer="bad load") as second:
        minion = make_minion(master_type="failover", master_tries=2)
        minion.opts["master"] = ["127.0.0.1", "127.0.0.2"]
        assert_fails(loop, minion.connect_master)
    events = re.findall(r"Sign-in attempt failed|Waiting", caplog.text)
    assert events == ["Sign-in attempt failed", "Sign-in attempt failed", "Waiting"] * 2
    assert master.times[1] - second.times[0] >= MIN_DELAYS[0]


@pytest.mark.parametrize(
    ("kind", "hotpath"),
    [(salt.minion.SMinion, True), (salt.minion.Minion, False)],
    ids=["salt-call", "off"],
)
def test_no_delay_in_salt_call_or_with_the_part_off(loop, make_minion, master, kind, hotpath):
    minion = make_minion(kind, hotpath=hotpath, master_tries=2, **HOUR_LONG_DELAY)
    assert_fails(loop, minion.eval_master, minion.opts, failed=True)


def test_detection_gives_zeromq_one_second_and_goes_on(make_minion):
    """This runs in a separate process, since Salt leaves the next transport's sockets open."""
    script = """
        import json, os, sys
        import salt.config, salt.minion
        from saltext.hotpath import _native
        from tests.support.requests import Loop

        minion, loop = object.__new__(salt.minion.Minion), Loop()
        minion.opts, minion.io_loop = salt.config.minion_config(sys.argv[1]), loop.io_loop
        loop.start(minion.eval_master, minion.opts)
        loop.until(lambda: minion.opts["transport"] not in ("detect", "zeromq"), "the next one")
        print(json.dumps(_native.request_counters()), flush=True)
        os._exit(0)
    """
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = {"master_port": silent.getsockname()[1], "auth_timeout": 3600, "auth_tries": 1}
        minion = make_minion(transport="detect", **config, **HOUR_LONG_DELAY)
        assert run_script(script, minion.opts["conf_file"])["timeouts"] >= 1


def test_source_interface_name(loop, make_minion, master):
    opts = make_minion(source_interface_name="lo", source_address="127.0.0.7").opts
    opts.update(salt.minion.resolve_dns(opts))
    client = salt.transport.request_client(opts, loop.io_loop)
    assert loop.run(client.send, "load") == "bad load"
    # The kernel would choose that source anyway, so also check the address given to ZeroMQ.
    assert client.master_uri == f"tcp://127.0.0.1:0;127.0.0.1:{master.port}"
    assert [connection.laddr.ip for connection in connections_to(master.port)] == ["127.0.0.1"]


def test_delays_have_jitter():
    delays = {_native.reconnect_delay(3, 1, 10) for _ in range(50)}
    assert len(delays) > 40
    assert all(2 <= delay <= 4 for delay in delays)
