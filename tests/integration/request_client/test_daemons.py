"""The request client in Salt's real programs, against masters that run stock code."""

import re
import shutil
import signal

import pytest
import salt.crypt

from tests.faults import lost_reply, stuck_master
from tests.support.daemons import BIN, Master, Minion, Proxy, scratch_folder
from tests.support.faults import with_and_without_the_fault
from tests.support.logs import our_crashes
from tests.support.monitoring import status
from tests.support.requests import Loop, run_script
from tests.support.waiting import wait_for

#: Turns the part on, and has each process log the clients that it makes.
TRACED = {
    "hotpath": "request_client",
    "log_level_logfile": "debug",
    "log_granular_levels": {"salt": "warning"},
    "log_fmt_logfile": "%(process)d %(levelname)s %(message)s",
}
QUIET = {"mine_enabled": False, "acceptance_wait_time": 1}


def users(node):
    """Return ``(pid, address)`` for each of our clients that was made with the node's config."""
    found = re.findall(r"^(\d+) DEBUG Using the hotpath request client for (\S+)", node.log(), re.M)
    return [(int(pid), address) for pid, address in found]


def address_of(master):
    return f"tcp://{master.config['interface']}:{master.config['ret_port']}"


def silently(_):
    pass


@pytest.fixture(scope="module")
def top():
    with scratch_folder() as folder:
        pillar = stuck_master.slow_pillar(folder)
        with Master(folder, order_masters=True, syndic_wait=1, ext_pillar=pillar) as master:
            (master.states / "greeting").write_text("hello")
            # The daemon has read its config, so this is for the commands that use it.
            master.configure(**TRACED)
            yield master


@pytest.fixture(scope="module")
def twin(top):
    """A second master, with the keys and ports of the first on another address."""
    with scratch_folder() as folder:
        master = Master(
            folder,
            interface="127.0.0.2",
            ret_port=top.config["ret_port"],
            publish_port=top.config["publish_port"],
            syndic_master="127.0.0.1",
            syndic_master_port=top.config["ret_port"],
            syndic_log_file=str(folder / "log"),
        )
        (folder / "pki").mkdir()
        for key in ("master.pem", "master.pub"):
            shutil.copy(top.root / "pki" / key, folder / "pki")
        with master:
            yield master


@pytest.fixture(scope="module")
def minion(top, twin):
    """A minion of both masters."""
    with scratch_folder() as folder, twin.events() as events:
        minion = Minion(folder / "both", top, **TRACED, **QUIET, source_address="127.0.0.7")
        minion.configure(master=["127.0.0.1", "127.0.0.2"])
        minion.register_with(twin)
        with minion:
            wait_for(lambda: events.seen("salt/minion/both/start"), "the second master")
            yield minion


def test_a_minion_of_two_masters(top, twin, minion):
    assert top.ask("both", "test.ping") == twin.ask("both", "test.ping") == {"both": True}
    assert {address for _, address in users(minion)} == {
        address_of(master).replace("//", "//127.0.0.7:0;") for master in (top, twin)
    }
    sources = {
        connection.laddr.ip
        for connections in minion.from_each_process(lambda it: it.net_connections("tcp"))
        for connection in connections
        if connection.raddr[1:] == (top.config["ret_port"],)
    }
    assert sources == {"127.0.0.7"}
    assert our_crashes(minion.log()) == []


def test_a_forked_job(top, minion):
    before = {pid for pid, _ in users(minion)}
    assert minion.ask("cp.get_file_str", "salt://greeting") == "hello"
    assert {pid for pid, _ in users(minion)} - before


def test_salt_call(minion):
    before = {pid for pid, _ in users(minion)}
    assert minion.call("cp.get_file_str", "salt://greeting") == "hello"
    assert {pid for pid, _ in users(minion)} - before


@pytest.mark.parametrize(
    "command",
    [
        ("salt", "-t60", "both", "test.ping"),
        ("salt-run", "salt.execute", "both", "test.ping"),
    ],
    ids=["salt", "salt-run"],
)
def test_the_masters_commands(twin, minion, command):
    twin.configure(**TRACED)
    before = len(users(twin))
    assert twin.cli(*command) == {"both": True}
    assert users(twin)[before:]


def test_the_python_api_with_no_import_of_ours(twin, minion):
    twin.configure(**TRACED)
    script = """
        import json, sys
        import salt.client

        with salt.client.LocalClient(sys.argv[1]) as client:
            returns = client.cmd("both", "test.ping", timeout=60)
        print(json.dumps([returns, sys.modules["saltext.hotpath._native"].request_counters()]))
    """
    returns, counters = run_script(script, twin.conf / "master")
    assert returns == {"both": True}
    assert counters["replies"] >= 1


def test_two_sign_ins_that_overlap_both_end(top, scratch):
    minion = Minion(scratch / "twice", top, hotpath="request_client")
    minion.register_with(top)
    opts = {**minion.opts, "master_uri": address_of(top), "auth_events": False}
    auths = []

    def begin(loop):
        auths.append(salt.crypt.AsyncAuth(opts, io_loop=loop.io_loop))
        auths[-1].authenticate()

    with Loop() as first, Loop() as second:
        # Each loop has an object of its own, whose sign-in moves only while that loop runs.
        first.run(begin, first)
        second.run(begin, second)
        first.until(lambda: auths[0].authenticated, "the first sign-in")
        assert not auths[1].authenticated
        second.until(lambda: auths[1].authenticated, "the second sign-in")
    assert auths[0].creds["aes"] == auths[1].creds["aes"] is not None


def test_salt_proxy_that_detects_its_transport(top, scratch):
    # Detection gives each try one second, which a busy master can miss.
    config = {"transport": "detect", "auth_tries": 60}
    with Proxy(scratch / "proxy", top, **TRACED, **QUIET, **config) as proxy:
        assert proxy.ask("cp.get_file_str", "salt://greeting") == "hello"
        assert proxy.ask("hotpath.status")["client"]["replies"] > 0
    assert len({pid for pid, _ in users(proxy)}) >= 2


class Syndic(Minion):
    """Shares the config folder of the master that it relays for."""

    def command(self):
        return [BIN / "salt-syndic", "-c", self.conf]

    def is_ready(self):
        return self._startup.seen(f"salt/syndic/{self.id}/start")


def test_salt_syndic(top, twin, minion):
    twin.configure(**TRACED)
    syndic = Syndic(twin.root, top, id="relay", **TRACED, **QUIET)
    with syndic, top.events() as events:

        def is_passed_up():
            # A syndic says that it has started before it listens to its own master.
            assert twin.ask("both", "test.echo", "from below") == {"both": "from below"}
            return "from below" in str(events.seen(""))

        wait_for(is_passed_up, "the syndic to pass a job up", interval=0.5)
        assert (syndic.process.pid, address_of(top)) in users(syndic)
        shown = status(twin)["syndic"]
        assert (shown["daemon"]["state"], shown["daemon"]["pid"]) == ("running", syndic.process.pid)
        assert shown["client"]["replies"] > 0


def test_failover(top, twin, scratch):
    """The first master is frozen when the minion starts. Then the second dies, for good."""
    minion = Minion(
        scratch / "failover",
        twin,
        **TRACED,
        **QUIET,
        master_type="failover",
        master_tries=-1,
        retry_dns=0,
        auth_timeout=3,
    )
    minion.configure(master=["127.0.0.1", "127.0.0.2"], master_alive_interval=1)
    minion.register_with(top)
    top.signal(signal.SIGSTOP)
    try:
        minion.start()
    finally:
        top.signal(signal.SIGCONT)
    try:
        assert twin.ask(minion.id, "test.ping") == {minion.id: True}
        with top.events() as events:
            twin.stop()
            wait_for(lambda: events.seen(f"salt/minion/{minion.id}/start"), "the failover")
        # It says that it has started before its subscription to jobs has reached the master.
        wait_for(
            lambda: top.ask(minion.id, "test.ping", timeout=15).get(minion.id) is True, "a job"
        )
    finally:
        minion.stop()
    assert {address for _, address in users(minion)} == {address_of(top), address_of(twin)}


@with_and_without_the_fault
def test_a_lost_reply(top, scratch, hotpath):
    found = lost_reply.lose_a_reply(top, scratch, hotpath, silently)
    assert found[lost_reply.ANSWERED] == (lost_reply.JOBS if hotpath else 0)


@with_and_without_the_fault
def test_a_stuck_master(top, scratch, hotpath):
    found = stuck_master.stall(top, scratch, hotpath, silently)
    if not hotpath:
        assert found[stuck_master.LINES] > stuck_master.STORM_LINES
    else:
        assert found[stuck_master.LINES] < 50
        assert found[stuck_master.CPU] < 25
    assert found[stuck_master.RECOVERED] is hotpath
