"""An update's work is proportional to what changed. These tests count it; a benchmark times it."""

import logging
import os
import re

import pytest

from saltext.hotpath._git import scope
from tests.support.git import git
from tests.support.git_history import BIG, History, noise, packs_of, served
from tests.support.git_provider import Files, plumb, remote
from tests.support.git_servers import HOST, Inetd

pytestmark = pytest.mark.oldest_and_newest


class TracedDaemon(Inetd):
    """A git daemon that records the packets that it receives and the packs that it sends."""

    def __init__(self, root):
        self.packets, self.packs = root / "packets", root / "packs"
        # upload-pack has no trace of the pack that it sends, but it has a hook.
        hook = root / "hook"
        hook.write_text(f'#!/bin/sh\n"$@" | tee -a {self.packs}\n')
        hook.chmod(0o755)
        (root / "config").write_text(f"[uploadpack]\npackObjectsHook = {hook}\n")
        settings = [f"GIT_TRACE_PACKET={self.packets}", f"GIT_CONFIG_GLOBAL={root}/config"]
        daemon = ["git", "daemon", "--inetd", "--export-all", f"--base-path={root}"]
        super().__init__(["env", *settings, *daemon])
        self.url = f"git://{HOST}:{self.port}"

    def work_of(self, update):
        """Count the lines of each kind that `update` sends, and the objects that it receives."""
        for path in (self.packets, self.packs):
            path.write_bytes(b"")
        update()
        kinds = re.findall(rb"upload-pack< (want|have|shallow) ", self.packets.read_bytes())
        headers = re.findall(rb"PACK\0\0\0\x02(....)", self.packs.read_bytes(), re.DOTALL)
        work = {kind: kinds.count(kind.encode()) for kind in ("want", "have", "shallow")}
        return {**work, "objects": sum(int.from_bytes(count, "big") for count in headers)}


@pytest.fixture
def repo(scratch):
    return History(scratch / "repo")


@pytest.fixture
def daemon(scratch):
    with TracedDaemon(scratch) as daemon:
        yield daemon


def logged_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def make_unreadable(files, ids):
    """Zero the objects `ids` in the cache's pack, except for delta bases. Return how many."""
    (pack,) = files.cache.rglob("*.pack")
    lines = git(pack.parent, "verify-pack", "--verbose", pack).split("\n")
    entries = [fields for fields in map(str.split, lines) if len(fields[0]) == 40]
    ids = set(ids) - {fields[6] for fields in entries if len(fields) > 6}
    before = pack.stat()
    pack.chmod(0o600)
    with pack.open("r+b") as file:
        for _, _, _, length, offset, *_ in (entry for entry in entries if entry[0] in ids):
            file.seek(int(offset))
            file.write(bytes(int(length)))
    os.utime(pack, ns=(before.st_atime_ns, before.st_mtime_ns))
    return len(ids)


@pytest.mark.parametrize("transport", ["file", "git", "http"])
def test_no_kind_of_change_reads_old_history_or_packs_it_again(scratch, repo, transport, caplog):
    def changes():
        yield repo.push("master", "master")
        yield repo.push("master", "master~1")
        yield repo.push("master", "master~20")
        yield repo.git("branch", "--delete", "--force", "merged")
        yield repo.git("branch", "--delete", "--force", "stale")
        yield repo.git("tag", "--annotate", "--message=x", "--force", "v1", "master")
        yield repo.git("tag", "--delete", "v1")
        for _ in range(12):
            yield repo.push("master", "master")

    early = repo.push("master", count=5)
    repo.git("branch", "merged", early)
    repo.git("tag", "--annotate", "--message=x", "v1", early)
    repo.push("stale", early, count=2)
    middle = repo.git("rev-list", f"{early}..{repo.push('master', early, count=300)}").split()
    repo.push("master", "master", count=300)
    with served(scratch, transport) as url:
        files = Files(scratch, [url])
        history = packs_of(files)
        assert make_unreadable(files, middle) > 20
        for _ in changes():
            files.update()
            assert files.read("a") == repo.text()
    assert logged_warnings(caplog) == []
    assert history < packs_of(files)
    assert len(packs_of(files)) <= 8


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_push_among_many_newer_refs_brings_only_its_own_objects(scratch, repo, daemon, depth):
    repo.push("quiet", count=30)
    repo.push("master", count=30)
    repo.add_branches(100)
    files = Files(scratch, [remote(f"{daemon.url}/repo", depth=depth)])
    for name, start in [("quiet", "quiet"), ("quiet", "quiet~1"), ("new", "b99")]:
        repo.push(name, start)
        work = daemon.work_of(files.update)
        assert files.read("a", name) == repo.text(name)
        # A commit, two trees and a blob. With a depth, a force push may bring a folder again.
        assert work["objects"] in (4, 5, 6)
        assert work["want"] == 1
        assert max(work["have"], work["shallow"]) < 20


@pytest.mark.usefixtures("git_transport")
def test_a_force_push_that_the_server_has_pruned_brings_little(scratch, repo, daemon):
    repo.push("master", count=200)
    files = Files(scratch, [f"{daemon.url}/repo"])
    repo.push("master", "master~10")
    repo.git("reflog", "expire", "--expire=now", "--all")
    repo.git("gc", "--quiet", "--prune=now")
    assert daemon.work_of(files.update)["objects"] < 40
    assert files.read("a") == repo.text()


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.usefixtures("git_transport")
def test_many_new_refs_are_asked_for_and_no_others(scratch, repo, daemon, depth):
    repo.push("master", count=50)
    repo.add_tags(50)
    repo.push("excluded", files={"big": noise(0)})
    refspecs = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]
    entry = remote(f"{daemon.url}/repo", depth=depth, refspecs=[*refspecs, "^refs/heads/excluded"])
    files = Files(scratch, [entry])
    repo.add_branches(60)
    repo.add_branches(60, start="b0", is_distinct=False, prefix="same")
    work = daemon.work_of(files.update)
    assert (work["want"], work["objects"]) == (60, 60 * 4)
    assert files.read("a", "same59") == repo.text("b0")
    assert files.disk_use() < BIG


@pytest.mark.usefixtures("git_transport")
def test_refs_to_commits_that_the_cache_has_need_no_download(scratch, repo, daemon):
    repo.push("master", count=50)
    files = Files(scratch, [f"{daemon.url}/repo"])
    repo.add_tags(50)
    repo.git("branch", "old", "master~9")
    assert set(daemon.work_of(files.update).values()) == {0}
    assert files.read("a", "v9") == files.read("a", "old") == repo.text("old")


def test_a_scheduled_update_does_not_list_many_unused_refs(scratch, repo, daemon):
    def lists_them(files, is_scheduled=True):
        with scope.setting(scope.is_scheduled, is_scheduled):
            daemon.work_of(files.update)
        return b"refs/pull/" in daemon.packets.read_bytes()

    def follow(name):
        repo.push(name, "master")
        repo.git("symbolic-ref", "HEAD", f"refs/heads/{name}")

    tip = repo.push("master")
    script = "".join(f"create refs/pull/{number}/head {tip}\n" for number in range(1000))
    plumb(repo, "update-ref", "--stdin", stdin=script.encode())
    url, opts = f"{daemon.url}/repo", {"hotpath_git_transport": "git"}
    files = Files(scratch, [remote(url, base="HEAD")], **opts)
    assert lists_them(files)
    published = files.cached("repo-")
    assert not lists_them(files)
    assert files.cached("repo-") == published
    repo.push("master", "master")
    repo.git("tag", "--annotate", "--message=x", "v1", "master")
    assert not lists_them(files)
    assert files.read("a") == files.read("a", "v1") == repo.text()

    # Each of these finds a new default branch: a runner, the old one's removal, and an hour.
    follow("second")
    assert lists_them(files, is_scheduled=False)
    assert files.read("a") == repo.text("second")
    follow("third")
    repo.git("update-ref", "-d", "refs/heads/second")
    assert lists_them(files)
    assert files.read("a") == repo.text("third")
    follow("fourth")
    os.utime(*files.cache.rglob("default-branch"), (0, 0))
    assert lists_them(files)
    assert files.read("a") == repo.text("fourth")

    pulls = remote(url, refspecs=["+refs/pull/*/head:refs/remotes/origin/pr*"])
    files = Files(scratch, [pulls], update=False, **opts)
    assert lists_them(files)
    assert "pr999" in files.envs()


def test_what_pruning_leaves_out_is_not_fetched_again(scratch, repo, daemon):
    repo.push("master", count=50)
    repo.add_tags(50)
    (scratch / "key").write_bytes(noise(1))
    repo.git("tag", "key", repo.git("hash-object", "-w", scratch / "key"))
    repo.push("big", "master", files={"big": noise(0, 4 * BIG)})
    files = Files(scratch, [f"{daemon.url}/repo"])
    repo.git("branch", "--delete", "--force", "big")
    files.update()
    assert files.disk_use() < 2 * BIG
    repo.push("master", "master")
    assert daemon.work_of(files.update)["objects"] == 4


@pytest.mark.parametrize("depth", [0, 1])
def test_a_squash_does_not_pack_the_tree_again(scratch, repo, depth):
    content = {"big": noise(0, 4 * BIG)}
    repo.push("master", files=content)
    files = Files(scratch, [remote(repo.url, depth=depth)])
    first = packs_of(files)
    for _ in range(3):
        repo.push("master", files=content)
        files.update()
    assert files.read("a") == repo.text()
    assert first < packs_of(files)


def test_dropped_commits_count_for_their_size_in_the_pack(scratch, repo, daemon):
    """Each commit has a tree of 30 kB, which takes only a few bytes as a delta."""
    repo.push("master", files={f"file{number}": noise(number, 400) for number in range(1000)})
    repo.push("master", "master", count=40)
    files = Files(scratch, [f"{daemon.url}/repo"])
    first = packs_of(files)
    repo.push("master", "master~30")
    files.update()
    assert first < packs_of(files)


@pytest.mark.parametrize("damage", [None, os.remove, lambda path: os.truncate(path, 30)])
def test_history_leaves_the_disk_when_its_last_ref_goes(scratch, repo, damage):
    """This also holds if the ``refcounts`` file is damaged, or missing as in an earlier release."""
    repo.push("master", count=3)
    repo.push("one", "master", files={"big": noise(0, 4 * BIG)})
    repo.push("one", "one", count=300)
    repo.push("two", "one~100")
    repo.git("tag", "three", "one~200")
    files = Files(scratch, [repo.url])
    first = packs_of(files)
    for name in ("heads/one", "tags/three", "heads/two"):
        assert packs_of(files) == first
        if damage:
            damage(*files.cache.rglob("refcounts"))
        repo.git("update-ref", "-d", f"refs/{name}")
        files.update()
    assert files.disk_use() < BIG


def test_force_pushes_do_not_pile_up(scratch, repo, daemon):
    base = repo.push("master", files={"big": noise(0)})
    files = Files(scratch, [f"{daemon.url}/repo"])
    for seed in range(1, 13):
        repo.push("master", base, files={"build": noise(seed, BIG // 2)})
        files.update()
        assert files.disk_use() < 3 * BIG


def test_a_merge_of_packs_keeps_versions_of_a_file_as_deltas(scratch, repo):
    """The files have the same name and size, so only their paths tell which belong together."""
    states = {f"state{number}/init.sls": noise(number, 5000) for number in range(20)}
    repo.push("master", files={"big": noise(0, 20 * BIG)})
    files = Files(scratch, [repo.url])
    before = files.disk_use()
    for version in range(8):
        repo.push(
            "master",
            "master",
            files={path: data + b"%d" % version for path, data in states.items()},
        )
        files.update()
    assert len(packs_of(files)) == 2
    assert files.disk_use() - before < 2 * 20 * 5000


@pytest.mark.usefixtures("git_transport")
def test_a_bump_of_a_nested_submodule_brings_only_new_objects(scratch, repo, daemon):
    outer, inner = History(scratch / "outer"), History(scratch / "inner")
    repo.pin("outer", outer.pin("inner", inner.push("master", count=100)))
    files = Files(scratch, [f"{daemon.url}/repo"], hotpath_git_submodules=True)
    repo.pin("outer", outer.pin("inner", inner.push("master", "master")))
    assert daemon.work_of(files.update)["objects"] == 2 + 2 + 4
    assert files.read("outer/inner/a") == inner.text()
