"""Who waits for a remote that hangs, and for how long, with real processes and servers.

The hung fetches here would last for an hour, so a call that returns at all has not waited for one.
``src/git/fetch/policy/tests.rs`` checks the exact times.
"""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import salt.utils.gitfs

from saltext.hotpath._git import health
from tests.support.git import Repository, pillar_files
from tests.support.git_locks import Child
from tests.support.git_provider import Files, Pillars, remote
from tests.support.git_servers import HOST, GitDaemon, Relay
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

HOUR = {"hotpath_git_timeout": 3600}


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", pillar_files(who="master"))


@pytest.fixture
def relay(scratch, repo):
    with GitDaemon(scratch) as daemon, Relay(daemon.port) as relay:
        relay.url = f"git://{HOST}:{relay.port}/repo"
        yield relay


@contextlib.contextmanager
def hanging(relay, update):
    relay.rate, before = 0, relay.connections
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(update)
            wait_for(lambda: relay.connections > before, "the update to hang")
            yield
        finally:
            relay.rate = None


def last_change(folder):
    return max(path.stat().st_mtime for path in folder.rglob("*"))


def test_a_branch_that_does_not_exist_needs_neither_the_lock_nor_a_fetch(scratch, repo):
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    pillars.update()
    repo.commit(pillar_files(who="newer"))
    pillars.open().lock()
    assert pillars.compile("unknown") == {}
    pillars.open().clear_lock()
    assert pillars.trees("another") == []
    assert pillars.compile() == {"who": "master"}


def test_the_remote_is_asked_ever_less_often_for_an_unknown_branch(scratch, relay):
    pillars = Pillars(scratch, [f"__env__ {relay.url}"])
    pillars.update()
    relay.delay, before = 0.2, relay.connections
    for _ in range(30):
        assert pillars.trees("unknown") == []
    assert 1 <= relay.connections - before <= 4


@pytest.mark.usefixtures("git_transport")
def test_a_hung_remote_is_probed_once_for_unknown_branches_and_is_not_yet_failing(scratch, relay):
    pillars = Pillars(scratch, [remote(f"__env__ {relay.url}", fallback="master")], **HOUR)
    pillars.update()
    relay.rate, before = 0, relay.connections
    for name in "vwxyz":
        assert pillars.trees(name) == [(name, pillar_files(who="master"))]
    # On a busy machine the probe may end before git has connected.
    assert relay.connections <= before + 1
    assert health.remotes(pillars.opts)[0].failing_since is None


def test_a_compile_does_not_join_an_update_that_hangs(scratch, relay):
    pillars = Pillars(scratch, [f"__env__ {relay.url}"], **HOUR)
    pillars.update()
    with hanging(relay, pillars.update):
        wait_for(lambda: time.time() - last_change(pillars.cache) > 4, "the hang to show")
        before = relay.connections
        (error,) = pillars.compile("unknown")["_errors"]
        assert pillars.compile() == {"who": "master"}
        assert relay.connections == before
    assert "no fetch has brought 'unknown' yet" in error
    pillars.update()
    assert pillars.compile("unknown") == {}


@pytest.mark.usefixtures("git_transport")
def test_a_slow_download_of_a_new_branch_does_not_hold_back_its_fallback(scratch, repo, relay):
    pillars = Pillars(scratch, [remote(f"__env__ {relay.url}", fallback="master")], **HOUR)
    pillars.update()
    repo.git("checkout", "--quiet", "-b", "big")
    repo.commit({"big": random.Random(0).randbytes(500_000).hex()})
    relay.rate = 5000
    assert pillars.trees("big") == [("big", pillar_files(who="master"))]
    relay.rate = None
    pillars.update()
    assert "big" in pillars.trees("big")[0][1]


def test_a_download_that_one_worker_gave_up_is_left_to_the_schedule(scratch, repo, relay):
    """Workers that tried in turn would hold the lock for ever, and scheduled updates would skip."""

    def connections_of_a_worker():
        before = relay.connections
        assert Child(lambda: pillars.trees("big")).wait() == 0
        return relay.connections - before

    pillars = Pillars(scratch, [remote(f"__env__ {relay.url}", fallback="master")], **HOUR)
    pillars.update()
    repo.git("checkout", "--quiet", "-b", "big")
    repo.commit({"big": random.Random(0).randbytes(500_000).hex()})
    relay.rate = 5000
    wait_for(lambda: connections_of_a_worker() > 1, "a worker to go on from asking to fetching")
    assert connections_of_a_worker() <= 1

    relay.rate = None
    pillars.update()
    repo.git("branch", "small")
    without_fallback = Pillars(scratch, [f"__env__ {relay.url}"], **HOUR)
    wait_for(lambda: without_fallback.trees("small"), "a worker to fetch again")


def test_a_template_that_opens_a_file_client_fetches_nothing(scratch, relay):
    files = Files(scratch, [relay.url], **HOUR)
    roots = Repository(scratch / "roots", pillar_files(seen="{{ salt.probe.files() }}"))
    (scratch / "extmods/modules").mkdir(parents=True)
    (scratch / "extmods/modules/probe.py").write_text(
        "import salt.fileclient\n"
        "def files():\n"
        "    opts = {key: value for key, value in __opts__.items() if key != '__fs_update'}\n"
        "    return salt.fileclient.FSClient(opts).file_list()\n"
    )
    pillars = Pillars(scratch, [])
    pillars.opts = {**files.opts, "pillar_roots": {"base": [str(roots.path)]}, "__fs_update": True}
    before = relay.connections
    assert pillars.compile() == {"seen": ["data.sls", "top.sls"]}
    assert relay.connections == before


def test_on_demand_pillar_does_not_wait_for_an_update(scratch, relay):
    entries = [f"master {relay.url}"]
    pillars = Pillars(scratch, entries, ext_pillar=[], on_demand_ext_pillar=["git"], **HOUR)
    pillars.update()
    with hanging(relay, pillars.update):
        assert pillars.compile(ext={"git": entries}) == {"who": "master"}


def test_a_runner_behind_a_stalled_fetch_gets_what_is_left_of_the_limit(scratch, relay, caplog):
    files = Files(scratch, [relay.url], hotpath_git_timeout=7)
    with hanging(relay, files.update):
        files.update()
    assert caplog.text.count("for 7 seconds") == 1


@pytest.mark.usefixtures("git_transport")
def test_a_child_that_is_forked_during_an_update_can_use_git(scratch, repo):
    def refetch():
        while not done.is_set():
            writer.update()
            writer.clear_cache()

    big = Repository(
        scratch / "big", {f"{number % 20}/{number}": str(number) for number in range(500)}
    )
    big.git("gc", "--quiet")
    reader = Files(scratch / "reader", [repo.url])
    opts = {**reader.opts, "cachedir": str(scratch / "writer")}
    writer, done = salt.utils.gitfs.GitFS(opts, [big.url]), threading.Event()
    (thread := threading.Thread(target=refetch)).start()
    try:
        for _ in range(30):
            if not (pid := os.fork()):
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    os._exit(0 if reader.read("top.sls") else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0
    finally:
        done.set()
        thread.join()
