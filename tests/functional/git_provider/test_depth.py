"""``depth`` avoids fetching old history, but every commit can still be served."""

import contextlib
import random
import shutil
import socket

import pytest
import salt.config

from tests.support.git import Repository, git, pillar_files
from tests.support.git_provider import Files, Pillars, plumb, remote
from tests.support.git_servers import HOST, GitDaemon, HttpServer, Relay, Sshd, make_key, openssh
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

#: The size of a file that does not compress.
BIG = 200_000


@pytest.fixture
def repo(scratch):
    """A repository with three commits. Only the first has a big file."""
    repo = Repository(scratch / "repo")
    repo.first = repo.commit(
        {**pillar_files(n=1), "a": "1", "big": random.Random(1).randbytes(BIG)}
    )
    repo.second = repo.commit({"a": "2", "big": None})
    repo.last = repo.commit({**pillar_files(n=3), "a": "3"})
    return repo


@contextlib.contextmanager
def served(scratch, transport):
    """Yield the URL of ``repo``, and the options that it needs."""
    if transport == "file":
        yield f"file://{scratch}/repo", {}
    elif transport == "ssh":
        with Sshd(scratch / "sshd") as server, pytest.MonkeyPatch.context() as patch:
            options = f"-F none -o UserKnownHostsFile={scratch}/known_hosts"
            patch.setenv("GIT_SSH_COMMAND", f"{openssh('ssh')} {options}")
            yield (
                f"{server.url}{scratch}/repo",
                {"privkey": server.allow(make_key(scratch / "key"))},
            )
    else:
        with {"git": GitDaemon, "http": HttpServer}[transport](scratch) as server:
            yield f"{server.url}/repo", {}


def commits_in(cache):
    (folder,) = cache.glob("git-v1/*/*/repo-*")
    lines = git(folder, "cat-file", "--batch-all-objects", "--batch-check").split("\n")
    return {line.split()[0] for line in lines if " commit " in line}


def add_commits(repo, branch, count, start="master"):
    script = b""
    for number in range(count):
        text = f"{branch} {start} {number}".encode()
        script += b"commit refs/heads/%s\n" % branch.encode()
        script += b"committer T <t@example.org> %d +0000\ndata 0\n" % (number + 1)
        script += b"" if number else b"from %s\n" % repo.git("rev-parse", start).encode()
        script += b"M 100644 inline a\ndata %d\n%s\n" % (len(text), text)
    plumb(repo, "fast-import", "--quiet", "--force", stdin=script)
    return text


@pytest.mark.parametrize("transport", ["file", "git", "http", "ssh"])
@pytest.mark.usefixtures("git_transport")
def test_old_commits_come_only_when_one_is_asked_for(scratch, repo, transport):
    with served(scratch, transport) as (url, options):
        files = Files(scratch, [remote(url, depth=2, **options)])
        assert commits_in(files.cache) == {repo.second, repo.last}
        assert (files.read("a"), files.read("a", repo.second)) == (b"3", b"2")
        assert files.disk_use() < BIG

        assert "big" in files.files(repo.first[:8])
        assert files.read("a", repo.first) == b"1"
        newer = [repo.commit({"a": text}) for text in "456"]
        files.update()
    assert commits_in(files.cache) == {repo.first, repo.second, repo.last, *newer}


@pytest.mark.parametrize("transport", ["git", "http"])
@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.usefixtures("git_transport")
def test_many_refs_and_merges_of_old_work_bring_no_old_history(scratch, repo, transport, depth):
    add_commits(repo, "master", 40)
    add_commits(repo, "old", 40, start=repo.second)
    fork = repo.git("rev-parse", "old")
    repo.git("branch", "--delete", "--force", "old")
    expected = {f"b{n}": add_commits(repo, f"b{n}", 1) for n in range(25)}
    with served(scratch, transport) as (url, _):
        files = Files(scratch, [remote(url, depth=depth)])
        expected |= {name: add_commits(repo, name, 2, start=name) for name in expected}
        files.update()
        repo.git("reset", "--quiet", "--hard")
        repo.git("merge", "--quiet", "--strategy=ours", "--message=Merge", fork)
        expected["base"] = add_commits(repo, "master", 1, start="HEAD")
        files.update()
    assert {name: files.read("a", name) for name in expected} == expected
    assert commits_in(files.cache).isdisjoint([repo.first, repo.second])


@pytest.mark.usefixtures("git_transport")
def test_over_a_thousand_new_refs_at_once_bring_no_old_history(scratch, repo):
    with served(scratch, "git") as (url, _):
        files = Files(scratch, [remote(url, depth=1)])
        skipped, tip = repo.commit({"a": "4"}), repo.commit({"a": "5"})
        branches = {f"b{number}" for number in range(1001)}
        script = "".join(f"create refs/heads/{name} {tip}\n" for name in branches)
        plumb(repo, "update-ref", "--stdin", stdin=script.encode())
        files.update()
    assert set(files.envs()) == {"base", *branches}
    assert files.read("a", "b1000") == b"5"
    assert commits_in(files.cache).isdisjoint([repo.first, repo.second, skipped])


def test_an_update_fetches_nothing_that_the_cache_has(scratch, repo):
    rng = random.Random(2)
    for number in range(25):
        repo.commit({"big": rng.randbytes(BIG // 4)})
        repo.git("tag", "--annotate", "--message=x", f"v{number}")
    with served(scratch, "http") as (url, _):
        files = Files(scratch, [remote(url, depth=1)])
        before = files.disk_use()
        repo.commit({"a": "4"})
        files.update()
    assert files.read("a") == b"4"
    assert len(files.cached("pack-")) == 4, "a repack would hide how much was fetched"
    assert files.disk_use() - before < BIG // 8


def test_history_does_not_pile_up(scratch, repo):
    rng = random.Random(3)
    with served(scratch, "git") as (url, _):
        files = Files(scratch, [remote(url, depth=1)])
        for _ in range(12):
            repo.commit({"big": (content := rng.randbytes(BIG))})
            files.update()
    assert files.read("big") == content
    assert files.disk_use() < 4 * BIG


@pytest.mark.usefixtures("git_transport")
def test_adding_a_depth_shrinks_the_cache_and_removing_it_fetches_the_history(scratch, repo):
    assert Files(scratch, [repo.url]).disk_use() > BIG
    newest = repo.commit({"a": "4"})
    assert commits_in(Files(scratch, [remote(repo.url, depth=1)]).cache) == {newest}
    assert repo.first in commits_in(Files(scratch, [repo.url]).cache)


@pytest.mark.parametrize("option", ["base", "fallback", "all_saltenvs", "saltenv"])
def test_a_commit_in_the_config_comes_with_the_update(scratch, repo, option):
    value = [{"x": [{"ref": repo.first}]}] if option == "saltenv" else repo.first
    files = Files(scratch, [remote(repo.url, depth=1, **{option: value})])
    shutil.rmtree(repo.path)
    assert files.read("a", "x" if option in ("saltenv", "fallback") else "base") == b"1"


def test_a_commit_is_preferred_to_the_fallback(scratch, repo):
    files = Files(scratch, [remote(repo.url, depth=1, fallback="master")])
    assert files.read("a", repo.first) == b"1"
    assert files.read("a", "0" * 40) == b"3"


@pytest.mark.usefixtures("git_transport")
def test_a_tag_that_no_refspec_names_is_not_hidden(scratch, repo):
    branches = ["+refs/heads/*:refs/remotes/origin/*"]
    entry = remote(repo.url, depth=1, refspecs=branches)
    assert commits_in(Files(scratch, [entry]).cache) == {repo.last}
    repo.git("tag", "v1", repo.first)
    assert Files(scratch, [entry]).read("a", "v1") == b"1"

    entry = remote(repo.url, depth=1, refspecs=[*branches, "^refs/tags/*"])
    assert commits_in(Files(scratch, [entry]).cache) == {repo.last}


@pytest.mark.usefixtures("git_transport")
def test_a_detached_head_is_not_hidden(scratch, repo):
    repo.git("switch", "--quiet", "--detach", repo.first)
    assert Files(scratch, [remote(repo.url, depth=1, base="HEAD")]).read("a") == b"1"


def test_a_name_that_cannot_be_a_commit_id_fetches_no_history(scratch, repo):
    other = Repository(scratch / "other", {"b": "other"}, branch="2024")
    files = Files(scratch, [remote(repo.url, depth=1, fallback="master"), other.url])
    assert [files.read("a", name) for name in ("2024", "none", "abc")] == [b"3"] * 3
    assert files.disk_use() < BIG

    files = Files(scratch / "named", [remote(repo.url, depth=1, ref_types=["branch"])])
    assert files.files(repo.first) == []
    assert commits_in(files.cache) == {repo.last}


@pytest.mark.parametrize("is_fetched", [False, True])
def test_a_pillarenv_may_be_an_old_commit(scratch, repo, is_fetched):
    pillars = Pillars(scratch, [remote(f"__env__ {repo.url}", depth=1)])
    if is_fetched:
        pillars.update()
        assert commits_in(pillars.cache) == {repo.last}
    ((env, files),) = pillars.trees(repo.second)
    assert (env, files["a"]) == (repo.second, "2")


def test_a_failed_fetch_of_the_history_is_reported_and_the_next_update_retries(
    scratch, repo, caplog
):
    files = Files(scratch, [remote(repo.url, depth=1, fallback="master")])
    away = repo.path.rename(scratch / "away")
    assert [files.read("a", repo.first) for _ in range(3)] == [None] * 3
    assert caplog.text.count("Error occurred fetching gitfs") == 1
    assert caplog.text.count("beyond the depth of gitfs") == 1
    assert files.read("a") == b"3"

    away.rename(repo.path)
    files.update()
    shutil.rmtree(repo.path)
    assert files.read("a", repo.first) == b"1"


@pytest.mark.parametrize("fallback", ["", "master"])
def test_pillar_reports_an_error_if_the_history_cannot_be_fetched(scratch, repo, fallback):
    pillars = Pillars(scratch, [remote(f"__env__ {repo.url}", depth=1, fallback=fallback)])
    pillars.update()
    shutil.rmtree(repo.path)
    assert "has no commit to serve" in str(pillars.compile(repo.first)["_errors"])
    assert pillars.compile() == {"n": 3}


def test_an_old_stall_does_not_prevent_a_fetch_of_the_history(scratch, repo, caplog):
    with GitDaemon(scratch) as daemon, Relay(daemon.port) as relay:
        remotes = [remote(f"git://{HOST}:{relay.port}/repo", depth=1)]
        Files(scratch, remotes)
        relay.rate = 0
        Files(scratch, remotes, hotpath_git_timeout=1)
        assert "hotpath_git_timeout" in caplog.text
        relay.rate = None
        files = Files(scratch, remotes, update=False, hotpath_git_timeout=10)
        wait_for(lambda: files.read("a", repo.first) == b"1", "the old commit", interval=0.5)


def read_pkt_line(connection):
    """Read one whole packet, since git writes its length and its payload separately."""
    length = connection.recv(4, socket.MSG_WAITALL)
    return length + connection.recv(int(length, 16) - 4, socket.MSG_WAITALL)


class WithoutShallow(Relay):
    """Removes the ``shallow`` capability from a git daemon's advertisement."""

    def pump(self, client, upstream):
        # Protocol version 2 has another advertisement.
        upstream.sendall(read_pkt_line(client).replace(b"version=2", b"version=0"))
        client.sendall(read_pkt_line(upstream).replace(b" shallow ", b" nothing "))
        super().pump(client, upstream)


@pytest.mark.usefixtures("git_transport")
def test_a_server_without_shallow_support_sends_everything(scratch, repo, caplog):
    with GitDaemon(scratch) as daemon, WithoutShallow(daemon.port) as relay:
        files = Files(scratch, [remote(f"git://{HOST}:{relay.port}/repo", depth=1)])
    assert files.read("a", repo.first) == b"1"
    assert "knows no depth" in caplog.text


@pytest.mark.parametrize(
    ("config_text", "commits"),
    [
        ("", 3),
        ("gitfs_depth: 1", 1),
        ("gitfs_depth: '2'", 2),
        ("gitfs_depth: 0", 3),
        ("gitfs_depth: -1", 3),
        ("gitfs_depth: 2147483647", 3),
        ("gitfs_depth: all", 3),
        ("git_pillar_depth: 1", 3),
        ("gitfs_depth: 1\nhotpath_git_submodules: true", 3),
    ],
)
def test_only_a_depth_that_is_written_counts(scratch, repo, config_text, commits, caplog):
    (scratch / "master.d").mkdir()
    (scratch / "master.d/git.conf").write_text(config_text)
    (scratch / "master").write_text(f"root_dir: {scratch}")
    loaded = salt.config.master_config(str(scratch / "master"))
    opts = {key: value for key, value in loaded.items() if key.endswith(("_depth", "_submodules"))}
    files = Files(scratch, [repo.url], conf_file=loaded["conf_file"], **opts)
    assert len(commits_in(files.cache)) == commits
    assert ("is not a number of commits" in caplog.text) == ("all" in config_text)
