"""The health of each remote, as the status and the alerts report it."""

import json
import os
import time

import pytest
import salt.utils.gitfs

from saltext.hotpath._core import alerts
from saltext.hotpath._git import health
from tests.support.git import Repository
from tests.support.git_locks import Child
from tests.support.git_provider import Files, Pillars, master_opts, remote
from tests.support.git_servers import HOST, closed_port


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"a": "1" * 1000})


def test_a_remote_is_followed_through_failure_and_recovery(scratch, repo):
    def updated():
        assert Child(files.update).wait() == 0
        (found,) = health.remotes(files.opts)
        return found

    start, files = time.time(), Files(scratch, [repo.url], update=False)
    good = updated()
    assert good[:5] == ("gitfs", repo.url, None, "master", repo.git("rev-parse", "HEAD"))
    assert start < good.last_success < good.last_success + good.duration < time.time()
    assert (good.last_error, good.failing_since) == (None, None)
    assert good.cache_bytes == files.disk_use()

    repo.path.rename(scratch / "away")
    first, second = updated(), updated()
    assert (second.commit, second.last_success) == (good.commit, good.last_success)
    assert first.last_error_time == second.failing_since < second.last_error_time
    assert str(repo.path) in second.last_error

    (scratch / "away").rename(repo.path)
    recovered = updated()
    assert (recovered.failing_since, recovered.last_error) == (None, second.last_error)
    assert recovered.last_success > second.last_error_time


def test_reading_the_health_creates_nothing_and_shows_no_secret(scratch, repo):
    with closed_port() as port:
        entries = [
            remote(f"__env__ {repo.url}", base="gone", fallback="master"),
            f"dev https://me:s3cret@{HOST}:{port}/repo",
        ]
        pillars = Pillars(scratch, entries, winrepo_remotes_ng=[repo.url])
        before = health.remotes(pillars.opts)
        assert [found.last_success or found.commit or found.cache_bytes for found in before] == [
            0,
            0,
        ]
        assert not pillars.cache.exists()
        pillars.update()
    good, bad = health.remotes(pillars.opts)
    assert (good.ref, good.commit) == ("gone", repo.git("rev-parse", "HEAD"))
    assert (bad.role, bad.ref, bad.commit) == ("git_pillar", "dev", None)
    assert "cannot connect" in bad.last_error
    assert "s3cret" not in repr(bad)


def test_remotes_that_stock_serves_are_left_out(scratch, repo):
    gitfs = {"fileserver_backend": ["git"], "gitfs_remotes": [repo.url]}
    opts = master_opts(scratch, ext_pillar=[{"git": [repo.url]}], **gitfs)
    assert [found.role for found in health.remotes(opts)] == ["gitfs", "git_pillar"]
    assert [found.role for found in health.remotes({**opts, "gitfs_provider": "pygit2"})] == [
        "git_pillar"
    ]
    assert health.remotes({**opts, "hotpath": False}) == []


def test_a_saved_list_of_remotes_is_enough_to_read_their_health(scratch, repo):
    files = Files(scratch, [remote(repo.url, name="states", user="me", password="s3cret")])
    saved = json.dumps(health.configured(files.opts))
    (found,) = health.describe({"cachedir": files.opts["cachedir"]}, json.loads(saved))
    assert (found.name, found.commit) == ("states", repo.git("rev-parse", "HEAD"))
    assert "s3cret" not in saved


def test_each_change_raises_one_alert_whichever_process_sees_it(scratch, repo):
    def alerts_of_an_update():
        assert Child(files.update).wait() == 0
        found = [json.loads(path.read_text()) for path in spool.glob("*.json")]
        for path in spool.iterdir():
            path.unlink()
        assert all(
            (alert["data"]["role"], alert["data"]["remote"]) == ("gitfs", repo.url)
            for alert in found
        )
        return {alert["tag"]: alert["data"] for alert in found}

    def die_with_the_lock():
        with salt.utils.gitfs.GitFS(files.opts, [repo.url]).remotes[0].gen_lock():
            os._exit(0)

    files = Files(scratch, [repo.url], update=False, sock_dir=str(scratch / "s"))
    (spool := alerts.spool(files.opts)).mkdir(parents=True)
    assert alerts_of_an_update() == {}
    repo.path.rename(scratch / "away")
    assert str(repo.path) in alerts_of_an_update()["git/remote/failing"]["error"]
    assert alerts_of_an_update() == {}
    (scratch / "away").rename(repo.path)
    assert alerts_of_an_update()["git/remote/recovered"]["failed_for"] > 0
    assert alerts_of_an_update() == {}
    Child(die_with_the_lock).wait()
    assert list(alerts_of_an_update()) == ["git/lock/recovered"]
