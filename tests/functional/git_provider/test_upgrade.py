"""A site that has GitPython or gitcli keeps working when our provider takes its roles over."""

import math
import os
import random
import select
import shutil
from pathlib import Path

import pytest
import salt.fileserver.gitfs
import salt.runners.winrepo
import salt.utils.gitfs

from saltext.hotpath._monitoring import doctor, report
from tests.support.daemons import Master
from tests.support.git import Repository, declared_options, git, pillar_files
from tests.support.git_provider import Files, Pillars, master_opts, remote
from tests.support.git_servers import HOST, GitDaemon, Relay

PARTS = ["git_locks", "git_provider"]


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {**pillar_files(colour="red"), "motd": "1"})


def before(provider):
    """Return config under which stock's `provider` serves, as it did before the upgrade."""
    roles = ("gitfs", "git_pillar", "winrepo")
    return {"hotpath": PARTS, **{f"{role}_provider": provider for role in roles}}


def status_of(folder, remotes, **config):
    master = Master(folder, fileserver_backend=["gitfs"], gitfs_remotes=remotes, **config)
    return report.status(master.opts), master.opts


def served_by(status):
    return [(entry["provider"], entry["transport"]) for entry in status["remotes"]]


def put_git_on_the_path(folder, monkeypatch, version):
    """Wrap git so that it claims `version`. Return the file that logs its arguments."""
    wrapper, calls = folder / "bin" / "git", folder / "calls"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\necho "$@" >> {calls}\n[ "$1" = --version ] && echo git version {version} '
        f'&& exit\nexec {shutil.which("git")} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    return calls


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, ("hotpath", "git")),
        ({"hotpath_git_transport": "Builtin"}, ("hotpath", "builtin")),
        ({"gitfs_provider": "hotpath"}, ("hotpath", "builtin")),
        ({"gitfs_provider": "hotpath", "hotpath_git_transport": "git"}, ("hotpath", "git")),
        ({"gitfs_provider": "gitpython"}, (None, None)),
    ],
)
def test_which_transport_fetches(scratch, stock, config, expected):
    status, _ = status_of(scratch, ["file:///a"], hotpath=True, **config)
    assert served_by(status) == [expected]


@pytest.mark.parametrize("transport", ["auto", "git"])
def test_a_role_stays_stock_if_git_is_too_old(scratch, monkeypatch, gitpython, repo, transport):
    put_git_on_the_path(scratch, monkeypatch, "1.8.3.1")
    status, opts = status_of(scratch, [repo.url], hotpath=True, hotpath_git_transport=transport)
    part = status["parts"]["git_provider"]
    assert (part["state"], part["serving"]) == ("on", False)
    assert "version 1.8.3.1" in part["left_to_stock"]["gitfs"] in part["reason"]
    assert status["parts"]["git_locks"]["serving"]
    assert "role_left_to_stock" in str(doctor.examine(opts, {}))
    assert Files(scratch, [repo.url], hotpath_git_transport=transport).read("motd") == b"1"


def test_an_old_git_leaves_nothing_to_a_stock_that_cannot_serve(scratch, monkeypatch, gitpython):
    put_git_on_the_path(scratch, monkeypatch, "1.8.3.1")
    entry = remote("https://127.0.0.1:9/a", user="me", password="secret")
    assert served_by(status_of(scratch, [entry], hotpath=True)[0]) == [("hotpath", "builtin")]


def test_a_compile_runs_no_git(scratch, monkeypatch, gitpython, repo):
    calls = put_git_on_the_path(scratch, monkeypatch, "9.0.0")
    pillars = Pillars(scratch, [f"master {repo.url}"])
    pillars.update()
    assert calls.read_text().splitlines().count("--version") == 1
    calls.unlink()
    assert pillars.compile() == {"colour": "red"}
    assert not calls.exists()


@pytest.mark.parametrize(
    ("options", "config", "cause"),
    [
        ({"root": "sub/", "mountpoint": "salt://m/"}, {}, None),
        ({"refspecs": ["+refs/heads/master:refs/remotes/origin/master"]}, {}, None),
        ({"ssl_verify": False, "name": 7}, {"gitfs_depth": 1}, None),
        ({"ssl_verify": "/etc/ca.pem"}, {}, "ssl_verify must be"),
        ({"ssl_verify": None}, {}, "ssl_verify is empty"),
        ({"disable_saltenv_mapping": "always"}, {}, "disable_saltenv_mapping must be"),
    ],
)
def test_config_that_stock_takes_serves_the_same(scratch, stock, repo, options, config, cause):
    repo.commit({"sub/a": "a"})
    entries = [remote(repo.url, **options)]

    def observe(**opts):
        files = Files(scratch, entries, **config, **opts)
        return files.envs(), {name: files.read(name) for name in files.files()}

    served = observe(**before(stock))
    assert served[1]
    assert observe(hotpath=PARTS) == served
    part = status_of(scratch, entries, hotpath=True, **config)[0]["parts"]["git_provider"]
    assert part["serving"] == (cause is None)
    assert (cause or "") in part.get("reason", "")


@pytest.mark.parametrize(
    ("branch", "options"),
    [
        ("v1", {"env": "base"}),
        ("feature/a", {"root": "sub", "mountpoint": "m"}),
        ("missing", {"fallback": "master"}),
        ("__env__", {"name": "p", "base": "feature/a"}),
        ("pr", {"refspecs": ["+refs/pull/1/head:refs/remotes/origin/pr"]}),
    ],
)
def test_a_pillar_has_the_same_files(scratch, gitpython, repo, branch, options):
    repo.git("tag", "-am", "v1", "v1")
    repo.git("update-ref", "refs/pull/1/head", repo.commit({"sub/a": "a"}))
    repo.git("branch", "feature/a")
    repo.commit({"later": "1"})
    entries = [remote(f"{branch} {repo.url}", **options)]
    trees = Pillars(scratch, entries, **before("gitpython")).trees()
    assert trees
    assert Pillars(scratch, entries, hotpath=PARTS).trees() == trees


def test_a_url_with_a_query_keeps_its_role_on_stock(scratch, stock):
    status, _ = status_of(scratch, ["http://127.0.0.1:9/git?token=s3cret&repo=a"], hotpath=True)
    reason = status["parts"]["git_provider"]["left_to_stock"]["gitfs"]
    assert "has a query" in reason
    assert "s3cret" not in reason


def test_a_pillar_that_reads_stocks_checkout_keeps_it_current(scratch, gitpython, repo):
    entries = [remote(f"master {repo.url}", name="p")]
    reader = {"cmd_yaml": f"cat {scratch}/cache/git_pillar/p/_/data.sls"}
    pillars = Pillars(scratch, entries, ext_pillar=[{"git": entries}, reader])
    assert pillars.open().provider == "gitpython"


def test_a_minion_cannot_choose_the_provider(scratch, gitpython, repo):
    pillars = Pillars(scratch, [f"master {repo.url}"], on_demand_ext_pillar=["git"])
    pillars.compile(ext={"git": [f"master~0 {repo.url}"]})
    assert not (scratch / "cache" / "git_pillar").exists()


def test_a_manual_lock_outlasts_the_upgrade(scratch, stock, repo):
    assert Files(scratch, [repo.url], **before(stock)).server.lock()[0]
    repo.commit({"motd": "2"})
    files = Files(scratch, [repo.url], hotpath=PARTS)
    assert files.read("motd") == b"1"
    (lock,) = status_of(scratch, [repo.url], hotpath=True)[0]["locks"]
    assert lock["holder"] == "manual"
    assert files.server.clear_lock()[0]
    files.update()
    assert files.read("motd") == b"2"


def test_scripts_find_the_lock_where_stock_has_it(scratch, gitpython, repo):
    files = Files(scratch, [remote(repo.url, name="states")], hotpath=PARTS)
    path = scratch / "cache/gitfs/work/states/_/update.lk"
    for version, take_lock in (("2", path.touch), ("3", files.server.lock)):
        take_lock()
        repo.commit({"motd": version})
        files.update()
        assert not files.serves("motd", version)
        path.unlink()
        files.update()
        assert files.serves("motd", version)


def test_an_extension_finds_a_current_clone(scratch, stock, repo):
    pillars = Pillars(scratch, [f"master {repo.url}"], hotpath=PARTS)
    for version in "23":
        commit = repo.commit({"motd": version})
        pillars.update()
        (pillar_remote,) = pillars.open().remotes
        assert pillar_remote.provider == "hotpath"
        assert git(pillar_remote.gitdir, "rev-parse", "origin/master") == commit
        if stock == "gitpython":
            with pillar_remote.repo as clone:
                assert clone.head.commit.hexsha == commit
            assert Path(pillar_remote.get_cachedir(), "motd").read_text() == version
    assert not pillars.update()
    assert not hasattr(pillar_remote, "no_such_attribute")


def test_an_extension_reads_a_gitfs_remotes_repo(scratch, gitpython, repo):
    files = Files(scratch, [repo.url])
    declared = declared_options(salt.fileserver.gitfs)
    (gitfs_remote,) = salt.utils.gitfs.GitFS(files.opts, [repo.url], **declared).remotes
    for version in "23":
        commit = repo.commit({"motd": version})
        files.update()
        with gitfs_remote.repo as clone:
            assert clone.commit("origin/master").hexsha == commit


@pytest.fixture
def filtered(scratch, monkeypatch, repo):
    """A repository whose ``data.sls`` is readable only through a filter, as with git-crypt."""
    config = scratch / "gitconfig"
    config.write_text('[filter "up"]\nsmudge = tr XY xy\nclean = tr xy XY\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    repo.commit({".gitattributes": "data.sls filter=up\n"})
    return repo


def test_gits_filters_still_apply_to_pillar(scratch, stock, filtered, caplog):
    filtered.commit({"large": "version https://git-lfs.github.com/spec/v1\n"})
    for side, config in (("stock", before(stock)), ("ours", {"hotpath": PARTS})):
        pillars = Pillars(scratch / side, [f"master {filtered.url}"], **config)
        for value in "XY":
            filtered.commit(pillar_files(colour=f"{side}{value}"))
            pillars.update()
            assert pillars.compile() == {"colour": f"{side}{value.lower()}"}
    assert "LFS pointer" not in caplog.text


class CutOff(Relay):
    """Sends only `limit` bytes of each connection, so that a listing works and a pack stalls."""

    limit = math.inf

    def pump(self, client, upstream):
        sent = 0
        while not self.closed.is_set():
            ends = [client] if sent > self.limit else [client, upstream]
            for ready in select.select(ends, [], [], 0.05)[0]:
                if not (data := ready.recv(4096)):
                    return
                (client if ready is upstream else upstream).sendall(data)
                sent += len(data) if ready is upstream else 0


def test_a_stalled_fetch_into_stocks_clone_ends_at_the_timeout(scratch, stock, filtered, caplog):
    filtered.commit({**pillar_files(colour="X"), "big": random.Random(0).randbytes(300_000)})
    with GitDaemon(scratch) as daemon, CutOff(daemon.port) as relay:
        # Newer Salts skip a git:// URL.
        (scratch / "gitconfig").write_text(
            (scratch / "gitconfig").read_text()
            + f'[url "git://{HOST}:{relay.port}/"]\ninsteadOf = file:///far/\n'
        )
        pillars = Pillars(scratch, ["master file:///far/repo"], hotpath=PARTS)
        pillars.update()
        relay.limit = 100_000
        impatient = Pillars(scratch, pillars.remotes, hotpath=PARTS, hotpath_git_timeout=2)
        assert "could not be fetched" in impatient.compile()["_errors"][0]
        assert "hotpath_git_timeout" in caplog.text
        assert not list(scratch.glob("cache/git_pillar/**/tmp_pack_*"))

        relay.limit = math.inf
        assert "_errors" in pillars.compile(), "readers leave it alone until the next update"
        pillars.update()
        assert pillars.compile() == {"colour": "x"}


def test_gits_encodings_still_apply_to_winrepo(scratch, gitpython, repo):
    def check_out(**config):
        winrepo = salt.utils.gitfs.WinRepo(
            master_opts(scratch, **config),
            [f"master {repo.url}"],
            cache_root=str(scratch / "win"),
            **declared_options(salt.runners.winrepo),
        )
        winrepo.fetch_remotes()
        winrepo.checkout()
        return (scratch / "win/repo/_/a.ps1").read_bytes()

    repo.commit({".gitattributes": "*.ps1 working-tree-encoding=UTF-16LE\n"})
    for text, config in (("1", before("gitpython")), ("2", {"hotpath": PARTS})):
        repo.commit({"a.ps1": text.encode("utf-16-le")})
        assert check_out(**config) == text.encode("utf-16-le")
