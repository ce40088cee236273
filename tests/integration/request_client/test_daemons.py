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

#: Turns the part on, and makes each process log the clients that it creates.
LOGGING_CLIENTS = {
    "hotpath": "request_client",
    "log_level_logfile": "debug",
    "log_granular_levels": {"salt": "warning"},
    "log_fmt_logfile": "%(process)d %(levelname)s %(message)s",
}
QUIET = {"mine_enabled": False, "acceptance_wait_time": 1}


def logged_clients(node):
    """Return ``(pid, address)`` for each of our clients that was made with the node's config."""
    result = re.findall(
        r"^(\d+) DEBUG Using the hotpath request client for (\S+)", node.log(), re.M
    )
    return [(int(pid), address) for pid, address in result]


def address_of(master):
    return f"tcp://{master.config['interface']}:{master.config['ret_port']}"


def discard_output(_):
    pass


@pytest.fixture(scope="module")
def main_master():
    with scratch_folder() as folder:
        pillar = stuck_master.slow_pillar(folder)
        with Master(folder, order_masters=True, syndic_wait=1, ext_pillar=pillar) as master:
            (master.states / "greeting").write_text("hello")
            # The daemon has already read its config, so this affects only the commands that use it.
            master.configure(**LOGGING_CLIENTS)
            yield master


@pytest.fixture(scope="module")
def second_master(main_master):
    """A second master, with the keys and ports of the first on another address."""
    with scratch_folder() as folder:
        master = Master(
            folder,
            interface="127.0.0.2",
            ret_port=main_master.config["ret_port"],
            publish_port=main_master.config["publish_port"],
            syndic_master="127.0.0.1",
            syndic_master_port=main_master.config["ret_port"],
            syndic_log_file=str(folder / "log"),
        )
        (folder / "pki").mkdir()
        for key in ("master.pem", "master.pub"):
            shutil.copy(main_master.root / "pki" / key, folder / "pki")
        with master:
            yield master


@pytest.fixture(scope="module")
def minion(main_master, second_master):
    """A minion of both masters."""
    with scratch_folder() as folder, second_master.events() as events:
        minion = Minion(
            folder / "both", main_master, **LOGGING_CLIENTS, **QUIET, source_address="127.0.0.7"
        )
        minion.configure(master=["127.0.0.1", "127.0.0.2"])
        minion.register_with(second_master)
        with minion:
            wait_for(lambda: events.seen("salt/minion/both/start"), "the second master")
            yield minion


def test_a_minion_of_two_masters(main_master, second_master, minion):
    assert (
        main_master.ask("both", "test.ping")
        == second_master.ask("both", "test.ping")
        == {"both": True}
    )
    assert {address for _, address in logged_clients(minion)} == {
        address_of(master).replace("//", "//127.0.0.7:0;")
        for master in (main_master, second_master)
    }
    sources = {
        connection.laddr.ip
        for connections in minion.from_each_process(lambda process: process.net_connections("tcp"))
        for connection in connections
        if connection.raddr[1:] == (main_master.config["ret_port"],)
    }
    assert sources == {"127.0.0.7"}
    assert our_crashes(minion.log()) == []


def test_a_forked_job(main_master, minion):
    before = {pid for pid, _ in logged_clients(minion)}
    assert minion.ask("cp.get_file_str", "salt://greeting") == "hello"
    assert {pid for pid, _ in logged_clients(minion)} - before


def test_salt_call(minion):
    before = {pid for pid, _ in logged_clients(minion)}
    assert minion.call("cp.get_file_str", "salt://greeting") == "hello"
    assert {pid for pid, _ in logged_clients(minion)} - before


@pytest.mark.parametrize(
    "command",
    [
        ("salt", "-t60", "both", "test.ping"),
        ("salt-run", "salt.execute", "both", "test.ping"),
    ],
    ids=["salt", "salt-run"],
)
def test_the_masters_commands(second_master, minion, command):
    second_master.configure(**LOGGING_CLIENTS)
    before = len(logged_clients(second_master))
    assert second_master.cli(*command) == {"both": True}
    assert logged_clients(second_master)[before:]


def test_the_python_api_with_no_import_of_ours(second_master, minion):
    second_master.configure(**LOGGING_CLIENTS)
    script = """
        import json, sys
        import salt.client

        with salt.client.LocalClient(sys.argv[1]) as client:
            returns = client.cmd("both", "test.ping", timeout=60)
        print(json.dumps([returns, sys.modules["saltext.hotpath._native"].request_counters()]))
    """
    returns, counters = run_script(script, second_master.conf / "master")
    assert returns == {"both": True}
    assert counters["replies"] >= 1


def test_two_sign_ins_that_overlap_both_end(main_master, scratch):
    minion = Minion(scratch / "twice", main_master, hotpath="request_client")
    minion.register_with(main_master)
    opts = {**minion.opts, "master_uri": address_of(main_master), "auth_events": False}
    auths = []

    def begin(loop):
        auths.append(salt.crypt.AsyncAuth(opts, io_loop=loop.io_loop))
        auths[-1].authenticate()

    with Loop() as first, Loop() as second:
        # Each loop has its own `AsyncAuth`, whose sign-in progresses only while that loop runs.
        first.run(begin, first)
        second.run(begin, second)
        first.until(lambda: auths[0].authenticated, "the first sign-in")
        assert not auths[1].authenticated
        second.until(lambda: auths[1].authenticated, "the second sign-in")
    assert auths[0].creds["aes"] == auths[1].creds["aes"] is not None


def test_salt_proxy_that_detects_its_transport(main_master, scratch):
    # Detection gives each try one second, which a busy master can miss.
    config = {"transport": "detect", "auth_tries": 60}
    with Proxy(scratch / "proxy", main_master, **LOGGING_CLIENTS, **QUIET, **config) as proxy:
        assert proxy.ask("cp.get_file_str", "salt://greeting") == "hello"
        assert proxy.ask("hotpath.status")["client"]["replies"] > 0
    assert len({pid for pid, _ in logged_clients(proxy)}) >= 2


class Syndic(Minion):
    """Shares the config folder of the master that it relays for."""

    def command(self):
        return [BIN / "salt-syndic", "-c", self.conf]

    def is_ready(self):
        return self._startup.seen(f"salt/syndic/{self.id}/start")


def test_salt_syndic(main_master, second_master, minion):
    second_master.configure(**LOGGING_CLIENTS)
    syndic = Syndic(second_master.root, main_master, id="relay", **LOGGING_CLIENTS, **QUIET)
    with syndic, main_master.events() as events:

        def is_forwarded():
            # A syndic fires its start event before it listens to its own master's events.
            assert second_master.ask("both", "test.echo", "from below") == {"both": "from below"}
            return "from below" in str(events.seen(""))

        wait_for(is_forwarded, "the syndic to forward a job's return", interval=0.5)
        assert (syndic.process.pid, address_of(main_master)) in logged_clients(syndic)
        shown = status(second_master)["syndic"]
        assert (shown["daemon"]["state"], shown["daemon"]["pid"]) == ("running", syndic.process.pid)
        assert shown["client"]["replies"] > 0


def test_failover(main_master, second_master, scratch):
    """The first master is frozen when the minion starts. Then the second dies, for good."""
    minion = Minion(
        scratch / "failover",
        second_master,
        **LOGGING_CLIENTS,
        **QUIET,
        master_type="failover",
        master_tries=-1,
        retry_dns=0,
        auth_timeout=3,
    )
    minion.configure(master=["127.0.0.1", "127.0.0.2"], master_alive_interval=1)
    minion.register_with(main_master)
    main_master.signal(signal.SIGSTOP)
    try:
        minion.start()
    finally:
        main_master.signal(signal.SIGCONT)
    try:
        assert second_master.ask(minion.id, "test.ping") == {minion.id: True}
        with main_master.events() as events:
            second_master.stop()
            wait_for(lambda: events.seen(f"salt/minion/{minion.id}/start"), "the failover")
        # The minion fires its start event before its subscription to jobs has reached the master.
        wait_for(
            lambda: main_master.ask(minion.id, "test.ping", timeout=15).get(minion.id) is True,
            "a job",
        )
    finally:
        minion.stop()
    assert {address for _, address in logged_clients(minion)} == {
        address_of(main_master),
        address_of(second_master),
    }


@with_and_without_the_fault
def test_a_lost_reply(main_master, scratch, hotpath):
    result = lost_reply.lose_a_reply(main_master, scratch, hotpath, discard_output)
    assert result[lost_reply.ANSWERED] == (lost_reply.JOBS if hotpath else 0)


@with_and_without_the_fault
def test_a_stuck_master(main_master, scratch, hotpath):
    result = stuck_master.stall(main_master, scratch, hotpath, discard_output)
    if not hotpath:
        assert result[stuck_master.LINES] > stuck_master.STORM_LINES
    else:
        assert result[stuck_master.LINES] < 50
        assert result[stuck_master.CPU] < 25
    assert result[stuck_master.RECOVERED] is hotpath
