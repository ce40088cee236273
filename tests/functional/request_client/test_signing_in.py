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

#: So long that a test which took such a pause would fail.
FOREVER = {"recon_default": 3_600_000}
#: The least that each of the first pauses takes, with the `recon_default` of these tests.
PAUSES = [0.05, 0.1, 0.2]
_IDS = itertools.count()


@pytest.fixture(scope="module")
def root():
    """One folder, so that Salt makes one key."""
    with daemons.scratch_folder() as folder:
        for name in ("pki", "s"):
            (folder / name).mkdir()
        yield folder


@pytest.fixture
def master():
    with Peer(answer="bad load") as peer:
        yield peer


@pytest.fixture
def make(root, loop, master, caplog):
    """Makes one of Salt's kinds of minion, without the grains and modules that take seconds."""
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

    def make(kind=salt.minion.Minion, **config):
        class Bare(kind):
            def __init__(self):
                self.opts = daemons.Minion(root, **{**defaults, **config}).opts
                self.io_loop = loop.io_loop
                self.timeout, self.safe = 60, False

            def destroy(self):
                pass

        caplog.set_level(logging.INFO, "saltext.hotpath")
        return Bare()

    return make


def fail(loop, function, *arguments, **keywords):
    assert isinstance(loop.finish(loop.start(function, *arguments, **keywords)), SaltClientError)


def backs_off(times):
    gaps = [later - sooner for sooner, later in zip(times, times[1:])]
    return len(gaps) == len(PAUSES) and all(gap >= least for gap, least in zip(gaps, PAUSES))


@pytest.mark.parametrize(
    ("kind", "connect"),
    [
        (salt.minion.Minion, lambda it: it.connect_master()),
        (salt.minion.Minion, lambda it: it.eval_master(opts=it.opts, failed=True, failback=False)),
        (salt.minion.Syndic, lambda it: it.reconnect()),
    ],
    ids=["start", "lost master", "syndic"],
)
def test_salts_own_tries_back_off(loop, make, master, kind, connect):
    """With ``master_tries: -1`` it is the same loop, which then has no end."""
    fail(loop, connect, make(kind, master_tries=4, recon_max=400))
    assert backs_off(master.times)


def test_attempts_from_the_top_back_off_with_one_pause_each(loop, make, master, caplog):
    for failed in (False, True, True, True):
        # A syndic, too, makes a new object each time.
        fail(loop, make(recon_max=400).connect_master, failed)
    assert backs_off(master.times)
    assert caplog.text.count("Waiting") == 4


def test_so_do_attempts_that_fail_elsewhere_than_at_the_sign_in(loop, make):
    times = []
    for failed in (False, True, True, True):
        times.append(time.monotonic())
        minion = make(master_type="failover", recon_max=400)
        minion.opts["master"] = []
        fail(loop, minion.connect_master, failed)
    assert backs_off(times)


def test_a_failover_pauses_only_once_every_master_has_failed(loop, make, master, caplog):
    with Peer("127.0.0.2", master.port, answer="bad load") as second:
        minion = make(master_type="failover", master_tries=2)
        minion.opts["master"] = ["127.0.0.1", "127.0.0.2"]
        fail(loop, minion.connect_master)
    story = re.findall(r"Sign-in attempt failed|Waiting", caplog.text)
    assert story == ["Sign-in attempt failed", "Sign-in attempt failed", "Waiting"] * 2
    assert master.times[1] - second.times[0] >= PAUSES[0]


@pytest.mark.parametrize(
    ("kind", "hotpath"),
    [(salt.minion.SMinion, True), (salt.minion.Minion, False)],
    ids=["salt-call", "off"],
)
def test_no_pause(loop, make, master, kind, hotpath):
    minion = make(kind, hotpath=hotpath, master_tries=2, **FOREVER)
    fail(loop, minion.eval_master, minion.opts, failed=True)


def test_detection_gives_zeromq_one_second_and_goes_on(make):
    """In a process of its own, since Salt leaves the next transport's sockets open."""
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
        minion = make(transport="detect", **config, **FOREVER)
        assert run_script(script, minion.opts["conf_file"])["timeouts"] >= 1


def test_source_interface_name(loop, make, master):
    opts = make(source_interface_name="lo", source_address="127.0.0.7").opts
    opts.update(salt.minion.resolve_dns(opts))
    client = salt.transport.request_client(opts, loop.io_loop)
    assert loop.run(client.send, "load") == "bad load"
    # The kernel would choose that address too, so look at what was asked for.
    assert client.master_uri == f"tcp://127.0.0.1:0;127.0.0.1:{master.port}"
    assert [it.laddr.ip for it in connections_to(master.port)] == ["127.0.0.1"]


def test_pauses_are_random():
    pauses = {_native.reconnect_pause(3, 1, 10) for _ in range(50)}
    assert len(pauses) > 40
    assert all(2 <= pause <= 4 for pause in pauses)
