"""Git locks in Salt's own programs."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults import dead_lock_holder
from tests.support.daemons import Master, Minion
from tests.support.faults import with_and_without_the_fault
from tests.support.git import Repository
from tests.support.git_locks import Cache, holder, lock_file
from tests.support.waiting import wait_for


@with_and_without_the_fault
def test_the_first_update_after_a_killed_updater(scratch, hotpath):
    measured = dead_lock_holder.play(scratch, hotpath, print)
    assert measured[dead_lock_holder.PILLAR] == ("current" if hotpath else "stale")
    assert (measured[dead_lock_holder.FAILED] == 0) is hotpath


def test_a_manual_lock_outlives_the_runner_that_set_it_and_a_masters_start(scratch):
    cache = Cache(scratch, "gitfs")
    master = Master(
        scratch,
        hotpath=True,
        fileserver_backend=["git"],
        gitfs_remotes=cache.remotes,
        gitfs_provider="pygit2",
    )
    (scratch / "cache" / "proc").mkdir(parents=True)  # A master's first start creates this.
    (message,) = master.run("fileserver.lock")["locked"]
    assert message.startswith(f"Set update lock for gitfs remote '{cache.upstream.url}'")
    with master:
        wait_for(lambda: "set it as a manual lock" in master.log(), "the master to skip an update")
    assert not cache.next_update_works(cache.remote())
    assert not cache.next_update_works(cache.stock_remote())

    (message,) = master.run("fileserver.clear_lock")["cleared"]
    assert message.startswith(f"Removed update lock for gitfs remote '{cache.upstream.url}'")
    assert cache.next_update_works(cache.remote())


def test_a_masterless_call_recovers_from_a_dead_holder(scratch):
    cache = Cache(scratch)
    remote = cache.remote()
    with holder(remote) as child:
        child.kill()
    (Path(remote.gitdir) / "index.lock").touch()
    minion = Minion(
        scratch, hotpath=True, ext_pillar=cache.opts["ext_pillar"], git_pillar_provider="pygit2"
    )
    assert list(minion.call("pillar.ls")) == ["version"]
    assert f"process {child.pid}" in minion.log()
    assert not lock_file(remote).exists()


#: Fetches through Salt's Python API. Prints whether a held lock file has our format, and whether
#: the native module is loaded.
PROGRAM = """
import sys
import salt.utils.gitfs
{before}
import salt.config, salt.loader
from salt.pillar import git_pillar
parts = {hotpath} and ["git_locks"]
opts = dict(salt.config.master_config(None), cachedir=sys.argv[1], hotpath=parts)
salt.loader.render(opts, {{}})
names = "PER_REMOTE_OVERRIDES", "PER_REMOTE_ONLY", "GLOBAL_ONLY"
declared = [getattr(git_pillar, name) for name in names if hasattr(git_pillar, name)]
(remote,) = salt.utils.gitfs.GitPillar(opts, [sys.argv[2]], *declared).remotes
assert remote.fetch() and remote.checkout()
with remote.gen_lock(), open(remote._get_lock_file()) as lock:
    print("hotpath-lock" in lock.read(), bool(sys.modules.get("saltext.hotpath._native")))
assert "saltext.hotpath" in sys.modules
"""

NEW_SHAPE = """
stock = salt.utils.gitfs.GitProvider.lock
salt.utils.gitfs.GitProvider.lock = lambda self, why=None: stock(self)
"""
NO_NATIVE = "sys.modules['saltext.hotpath._native'] = None"


@pytest.mark.parametrize(
    ("hotpath", "before", "marked_and_loaded", "reason"),
    [
        pytest.param(True, "", "True True", None, id="on"),
        pytest.param(None, "", "False False", None, id="off"),
        pytest.param(True, NEW_SHAPE, "False False", "lock takes (self, why)", id="new shape"),
        pytest.param(True, NO_NATIVE, "False False", "native module", id="no native module"),
    ],
)
def test_stock_runs_unless_the_part_is_on_and_can_run(
    scratch, hotpath, before, marked_and_loaded, reason
):
    upstream = Repository(scratch / "upstream", {"a": "a"})
    program = PROGRAM.format(before=before, hotpath=hotpath)
    done = subprocess.run(
        [sys.executable, "-c", program, scratch / "cache", f"master {upstream.url}"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout.strip()) == (0, marked_and_loaded), done.stderr
    warnings = [line for line in done.stderr.splitlines() if "git_locks stands down" in line]
    assert [reason in line for line in warnings] == ([True] if reason else [])
