"""Validation of what a minion can choose, and options that only some releases of Salt have."""

import cProfile
import pstats

import pytest
import salt.minion
import salt.utils.extmods
import salt.utils.gitfs

from tests.support.git import Repository, pillar_files
from tests.support.git_provider import Files, Pillars, master_opts, remote
from tests.support.logs import warnings_of


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", pillar_files(version=1))


def test_a_minion_can_name_only_plain_urls(scratch, repo, caplog):
    pillars = Pillars(scratch, [], ext_pillar=[], on_demand_ext_pillar=["git"])
    bad = [
        f"master {repo.path}",
        f"master {repo.url} x",
        f"master {repo.url}\n[core]\n",
        f"master\t{repo.url}",
        f"{repo.path} {repo.url}",
        "master --upload-pack=x:y",
        f"master unknown::{repo.url}",
        remote(f"master {repo.path}", env="base"),
    ]
    for entries in (*([entry] for entry in bad), "abc"):
        caplog.clear()
        assert "version" not in pillars.compile(ext={"git": entries})
        warnings = warnings_of(caplog, "saltext")
        assert warnings
        assert all("bad URL" in warning and "\n" not in warning for warning in warnings)
    assert not list(pillars.cache.rglob("HEAD"))
    assert pillars.compile(ext={"git": [bad[0], f"master {repo.url}"]})["version"] == 1


def test_the_operator_may_name_a_path_but_no_command_line_option(scratch, repo):
    entries = [f"master {repo.path}", "master --upload-pack=x:y", f"master {repo.url}\n[core]"]
    pillars = Pillars(scratch, entries, on_demand_ext_pillar=["git"])
    assert [kept.url for kept in pillars.open().remotes] == [str(repo.path)]
    assert pillars.compile(ext={"git": []})["version"] == 1


def test_the_fallback_serves_no_saltenv_that_is_a_path(scratch, repo):
    files = Files(scratch, [remote(repo.url, fallback="master")])
    gitfs = salt.utils.gitfs.GitFS(files.opts, files.opts["gitfs_remotes"])
    assert gitfs.find_file("data.sls", "feature/a..b")["path"]
    for saltenv in ("..", "../x", "a/../base", "/x", "a\0b"):
        assert not gitfs.find_file("data.sls", saltenv)["path"]
        assert gitfs.file_list({"saltenv": saltenv}) == []


def test_ref_types_hide_no_configured_pillar_ref(scratch, repo):
    repo.git("tag", "v1")
    entries = [remote(f"v1 {repo.url}", env="base", ref_types=["branch"])]
    assert Pillars(scratch, entries).compile()["version"] == 1
    entries = [remote(f"__env__ {repo.url}", ref_types=["branch"])]
    assert Pillars(scratch, entries).trees("v1") == []


def test_winrepo_ignores_the_options_of_other_roles(scratch, repo):
    entry = remote(repo.url, mountpoint="salt://m", all_saltenvs="none")
    winrepo = salt.utils.gitfs.WinRepo(master_opts(scratch), [entry], cache_root=str(scratch / "w"))
    winrepo.checkout()
    assert (scratch / "w/repo/_/data.sls").exists()


def test_a_request_does_not_choose_its_provider_again(scratch, repo):
    files = Files(scratch, [repo.url])
    files.mode("data.sls")
    with cProfile.Profile() as profile:
        assert files.mode("data.sls")
    called = {name for path, _, name in pstats.Stats(profile).stats if "hotpath/_" in path}
    assert "find_file" in called
    assert "serves" not in called


def test_a_masterless_start_fetches_into_the_real_cachedir(scratch, repo):
    opts = master_opts(scratch, fileserver_backend=["gitfs"], gitfs_remotes=[repo.url])
    opts.update(file_client="local", __role="minion", extmod_whitelist={}, extmod_blacklist={})
    repo.commit({"_grains/own.py": ""})
    # Before 3008.7 the first sync comes later, and has the usual options.
    sync = getattr(
        salt.minion, "_sync_grains", lambda opts: salt.utils.extmods.sync(opts, "grains")
    )
    sync(opts)
    assert (scratch / "extmods/grains/own.py").exists()
    assert list((scratch / "cache/hotpath").rglob("*.pack"))
