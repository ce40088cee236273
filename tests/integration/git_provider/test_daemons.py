"""The git provider in real masters and minions."""

import os
import signal

import pytest
import salt.master

from saltext.hotpath._git import health
from tests.support.daemons import Master, Minion, scratch_folder
from tests.support.git import Repository, pillar_files
from tests.support.git_locks import FORK
from tests.support.git_provider import Files, Pillars, remote
from tests.support.git_servers import HOST, GitDaemon, Relay
from tests.support.waiting import wait_for

STATES = {"main.sls": "include: [other]", "other.sls": "old: test.succeed_without_changes"}


class Site:
    """A master whose first gitfs remote and first pillar remote hang."""

    def __init__(self, folder, hung):
        self.states = Repository(folder / "states", {"a": "1"})
        self.slow = Repository(folder / "slow", {"slow": "1"})
        self.pillar = Repository(folder / "pillar", pillar_files(version=1))
        self.hung = hung
        self.master = Master(
            folder / "master",
            hotpath=True,
            hotpath_git_timeout=3600,
            file_buffer_size=32,
            loop_interval=1,
            fileserver_backend=["git", "roots"],
            file_roots={"__env__": []},
            fileserver_events=True,
            gitfs_update_interval=1,
            gitfs_remotes=[
                f"git://{HOST}:{hung.port}/states",
                remote(str(self.states.path), depth=1),
                remote(self.slow.url, name="slow", update_interval=86400),
            ],
            git_pillar_update_interval=1,
            ext_pillar=[
                {"git": [f"other git://{HOST}:{hung.port}/pillar"]},
                {"git": [f"__env__ {self.pillar.url}"]},
            ],
        )
        self.minion = Minion(folder / "minion", self.master, pillarenv="base")

    def served(self, path):
        return self.minion.ask("cp.get_file_str", f"salt://{path}")


@pytest.fixture(scope="module")
def site():
    with scratch_folder() as folder, GitDaemon(folder) as git, Relay(git.port, 0) as hung:
        site = Site(folder, hung)
        with site.master, site.minion:
            yield site


def test_a_push_is_announced_and_served_while_another_remote_hangs(site):
    wait_for(lambda: site.served("a") == "1", "the first update", interval=0.5)
    with site.master.events() as events:
        site.states.commit({"a": "aé" * 50})
        wait_for(
            lambda: any(data["changed"] for _, data in events.seen("salt/fileserver/gitfs/update")),
            "the event",
        )
    # That event may have been the first update's, which the hung remote holds back.
    wait_for(lambda: site.served("a") == "aé" * 50, "the push", interval=0.5)


def test_pillar_follows_pushes_while_another_remote_hangs(site):
    site.pillar.commit(pillar_files(pushed=2))
    wait_for(lambda: list(site.minion.ask("pillar.items")) == ["pushed"], "pillar", interval=1)


def test_the_runner_updates_a_remote_that_is_not_due(site):
    wait_for(lambda: site.served("slow") == "1", "the first update", interval=0.5)
    site.slow.commit({"slow": "2"})
    assert site.master.run("fileserver.update", "backend=git", "remotes=slow") is True
    assert site.served("slow") == "2"


def test_a_stock_minion_includes_states_from_a_commit_id_if_env_is_in_file_roots(site):
    # These commits are made on no branch, so that the first one ends up beyond the remote's depth.
    site.states.git("switch", "--quiet", "--detach")
    old = site.states.commit(STATES)
    site.states.commit({"other.sls": "new: test.fail_without_changes", "marker": "here"})
    site.states.git("switch", "--quiet", "--force-create", "master")
    wait_for(lambda: site.served("marker") == "here", "the update", interval=0.5)
    (state,) = site.minion.ask("state.apply", "main", saltenv=old).values()
    assert (state["__id__"], state["result"]) == ("old", True)


def test_a_hung_fetch_dies_with_maintenance_and_the_next_one_runs(site):
    def holders():
        locks = (site.master.root / "cache/hotpath").glob("*/git_pillar/*/update.lk")
        try:
            texts = [lock.read_text() for lock in locks if not lock.with_name("manifest").exists()]
        except FileNotFoundError:  # The healthy remote's lock comes and goes.
            return set()
        return {int(text.split()[0]) for text in texts if text}

    wait_for(lambda: list(site.master.root.glob("cache/hotpath/*/git_pillar/*/manifest")), "pillar")
    (first,) = wait_for(holders, "the hung fetch")
    (fetcher,) = [process for process in site.master.processes() if process.pid == first]
    os.kill(fetcher.ppid(), signal.SIGKILL)
    wait_for(lambda: holders() - {first}, "the next fetch")
    assert "Exception caught while updating git_pillar" not in site.master.log()


def test_a_long_interval_does_not_stop_a_short_one(scratch):
    """In stock, the short loop stops at ``fileserver_interval``, until the long one has ended."""
    repo = Repository(scratch / "repo", {"a": "1"})
    remotes = [
        remote(repo.url, name=str(seconds), update_interval=seconds) for seconds in (1, 86400)
    ]
    files = Files(scratch, remotes, fileserver_interval=1, fileserver_update_niceness=None)
    updater = FORK.Process(target=lambda: salt.master.FileserverUpdate(files.opts).run())
    updater.start()
    try:
        for version in "2345":
            repo.commit({"a": version})
            wait_for(lambda text=version: files.serves("a", text), "the next update")
    finally:
        updater.kill()
        updater.join()


def test_maintenance_goes_on_until_a_slow_pillar_clone_has_ended_and_then_restarts(scratch):
    repo = Repository(scratch / "repo", pillar_files(a=1))
    (scratch / "minions").mkdir()
    loop_count = FORK.Value("i", 0)

    class Maintenance(salt.master.Maintenance):
        def handle_schedule(self):
            loop_count.value += 1

    with GitDaemon(scratch) as daemon, Relay(daemon.port, 0) as relay:
        timing = {"maintenance_interval": 1, "loop_interval": 1, "hotpath_git_timeout": 3600}
        folders = {"sock_dir": str(scratch), "pki_dir": str(scratch)}
        pillars = Pillars(scratch, [f"git://{HOST}:{relay.port}/repo"], **timing, **folders)
        process = FORK.Process(target=lambda: Maintenance(pillars.opts).run())
        process.start()
        try:
            wait_for(lambda: loop_count.value > 2 or not process.is_alive(), "its time to run out")
            assert process.is_alive()
            relay.rate = None
            wait_for(lambda: not process.is_alive(), "Maintenance to end")
        finally:
            process.kill()
            process.join()
    assert process.exitcode == 0
    assert health.remotes(pillars.opts)[0].commit == repo.git("rev-parse", "HEAD")


def test_a_masterless_minion_applies_states_with_pillar(scratch):
    states = Repository(scratch / "repo")
    commit = states.commit({**STATES, "other.sls": "{{ pillar.name }}: test.nop"})
    pillar = Repository(scratch / "data", pillar_files(name="from-git"))
    minion = Minion(
        scratch / "minion",
        fileserver_backend=["gitfs"],
        hotpath=["git_provider"],
        gitfs_remotes=[states.url],
        git_pillar_provider="hotpath",
        ext_pillar=[{"git": [f"master {pillar.url}"]}],
    )
    (state,) = minion.call("state.apply", "main", f"saltenv={commit}").values()
    assert state["__id__"] == "from-git"
