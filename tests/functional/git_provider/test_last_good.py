"""Pillar's last good snapshot, forks while a snapshot is written, and root's files in a cache.

Scenarios that mount a disk or change their user run as a program, in a namespace if need be.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.functional.git_provider.test_snapshots import filled
from tests.integration.git_provider.test_root_commands import USER, give_to_user
from tests.support.daemons import scratch_folder
from tests.support.git import Repository, pillar_files
from tests.support.git_locks import Child
from tests.support.git_provider import Files, Pillars
from tests.support.git_servers import GitDaemon

pytestmark = pytest.mark.oldest_and_newest


@pytest.mark.parametrize("branch", ["dev", "2024"])
def test_a_deleted_branch_is_not_served_while_its_remote_is_down(scratch, branch):
    repo = Repository(scratch / "repo", pillar_files(n=1))
    repo.git("branch", branch)
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    assert pillars.trees(branch)
    repo.git("branch", "-D", branch)
    assert pillars.update()
    shutil.rmtree(repo.path)
    pillars.update()
    assert pillars.trees(branch) == []


def test_the_snapshot_of_a_commit_id_outlasts_an_update(scratch):
    repo = Repository(scratch / "repo", pillar_files(n=1))
    pillars = Pillars(scratch, [f"{repo.git('rev-parse', 'HEAD')[:8].upper()} {repo.url}"])
    assert pillars.trees()
    pillars.update()
    assert list(pillars.cache.rglob("inventory"))


def test_a_child_that_is_forked_while_a_snapshot_is_written_can_read(scratch):
    def write_snapshots():
        while not done.is_set():
            remote.checkout()
            shutil.rmtree(Path(remote.get_cachedir(), "snapshots"))

    def read():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        # On a very busy host a fork gives up waiting for a lock. That is an error, but no hang.
        with contextlib.suppress(OSError):
            remote.native.commit(commit, ["sha"], True)

    repo = Repository(scratch / "repo", {str(number): str(number) for number in range(500)})
    pillars, commit = Pillars(scratch, [repo.url]), repo.git("rev-parse", "HEAD")
    pillars.update()
    (remote,), done = pillars.open().remotes, threading.Event()
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write_snapshots)
        try:
            for _ in range(200):
                with Child(read) as child:
                    assert child.wait() == 0
        finally:
            done.set()
    writer.result()


def pillar_never_goes_back_to_an_older_commit(folder):
    disk = folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=200", "x", disk], check=True)
    try:
        repo = Repository(folder / "repo", pillar_files(n=0))
        pillars = Pillars(disk, [repo.url])
        # With one of these amounts, the new snapshot fits but its `served-` file does not.
        for pages in range(1, 5):
            pillars.trees()
            repo.commit(pillar_files(n=pages))
            pillars.update()
            with filled(disk, free=pages * os.statvfs(disk).f_frsize):
                served = pillars.trees()
            pillars.update()
            with filled(disk):
                assert pillars.trees() == served != []
        assert served == pillars.trees()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def an_update_replaces_what_root_published(folder):
    def update_as_user():
        os.setgroups([])
        os.setresgid(*[USER.pw_gid] * 3)
        os.setresuid(*[USER.pw_uid] * 3)
        files.update()
        assert files.serves("version", "2")

    # libgit2 fails if it may not look into the home folder.
    os.environ["HOME"] = str(folder)
    repo = Repository(folder / "repo", {"version": "1"})
    with GitDaemon(folder) as git:
        files = Files(folder, [f"{git.url}/repo"])
        # The child cannot import anything once it has given up root.
        assert files.serves("version", "1")
        give_to_user(folder / "cache")
        for path in (*files.cache.rglob("manifest"), *files.cache.rglob("repo-*")):
            os.chown(path, 0, 0)
            path.chmod(path.stat().st_mode & ~0o027)
        repo.commit({"version": "2"})
        with Child(update_as_user) as child:
            assert child.wait() == 0


def root_writes_each_remote_as_its_own_owner(folder):
    repos = [Repository(folder / name, pillar_files(n=1)) for name in "ab"]
    pillars = Pillars(folder, [repo.url for repo in repos])
    pillars.update()
    caches = [Path(remote.get_cachedir()) for remote in pillars.open().remotes]
    give_to_user(caches[1])
    for repo in repos:
        repo.commit(pillar_files(n=2))
    assert pillars.update()
    assert [{path.lstat().st_uid for path in cache.rglob("*")} for cache in caches] == [
        {0},
        {USER.pw_uid},
    ]


SCENARIOS = (
    pillar_never_goes_back_to_an_older_commit,
    an_update_replaces_what_root_published,
    root_writes_each_remote_as_its_own_owner,
)


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in SCENARIOS])
def test_as_root(scenario):
    as_own_root = [] if os.geteuid() == 0 else ["--map-auto", "--map-root-user"]
    command = ["unshare", *as_own_root, "--mount", sys.executable, "-m", __name__, scenario]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    with scratch_folder() as top:
        top.chmod(0o755)
        globals()[sys.argv[1]](top)
