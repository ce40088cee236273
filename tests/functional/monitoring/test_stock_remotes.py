"""The status and the alerts of remotes that a stock provider serves."""

from pathlib import Path

import pytest

from saltext.hotpath._core import alerts, store
from saltext.hotpath._monitoring import metrics, report
from saltext.hotpath._monitoring.alert_forwarder import AlertSpool
from tests.support.git import PROVIDERS
from tests.support.git_locks import Cache
from tests.support.monitoring import findings, samples
from tests.support.ports import free_port

each_provider = pytest.mark.parametrize("provider", PROVIDERS)


def cache_of(folder, role="git_pillar", provider="pygit2", **opts):
    settings = {"conf_file": None, "pidfile": "", "fileserver_backend": ["gitfs"], **opts}
    cache = Cache(folder, role, provider, **settings)
    alerts.spool(cache.opts).mkdir(parents=True)
    return cache


def remote_status(cache):
    (remote,) = report.status(cache.opts)["remotes"]
    return remote


def sent_alerts(cache):
    sent = []
    AlertSpool(alerts.spool(cache.opts)).deliver(lambda *alert: not sent.append(alert), now=0)
    return [(tag.removeprefix("salt/hotpath/git/remote/"), data) for data, tag in sent]


@each_provider
@pytest.mark.parametrize("role", ["gitfs", "git_pillar"])
def test_a_remote_works_fails_and_recovers(scratch, role, provider):
    cache = cache_of(scratch, role, provider)
    upstream, before = cache.upstream, remote_status(cache)
    assert (before["url"], before["last_success"]) == (upstream.url, None)

    git = cache.open()
    git.fetch_remotes()
    healthy = remote_status(cache)
    assert healthy.keys() == before.keys()
    assert (healthy["provider"], healthy["ref"]) == (provider, "master")
    assert healthy["commit"] == upstream.git("rev-parse", "HEAD")
    assert healthy["last_success"]
    assert healthy["cache_bytes"] > 0
    assert (healthy["last_error"], sent_alerts(cache)) == (None, [])

    upstream.path.rename(scratch / "away")
    git.fetch_remotes()
    ((tag, data),) = sent_alerts(cache)
    assert (tag, data["role"], data["error"]) == (
        "failing",
        role,
        remote_status(cache)["last_error"],
    )
    assert str(upstream.path) in data["error"]
    git.fetch_remotes()
    assert sent_alerts(cache) == []
    (finding,) = findings(cache.opts, "remote_failing")
    assert f"It serves {healthy['commit']}" in finding["message"]
    text = metrics.render(report.status(cache.opts), "any")
    assert samples(text)["hotpath_git_remote_failing"][0].value == 1

    (scratch / "away").rename(upstream.path)
    git.fetch_remotes()
    assert [tag for tag, _ in sent_alerts(cache)] == ["recovered"]
    assert (remote_status(cache)["failing_since"], remote_status(cache)["last_error"]) == (
        None,
        data["error"],
    )


def all_output(cache):
    status = report.status(cache.opts)
    doctor = findings(cache.opts, "remote_failing") + findings(cache.opts, "manual_lock")
    return f"{status} {metrics.render(status, 'any')} {doctor} {sent_alerts(cache)}"


def health_files(cache):
    return list(Path(cache.opts["cachedir"], "hotpath", "stock-remotes").iterdir())


@each_provider
@pytest.mark.parametrize(
    "url",
    [
        "https://deploy:open-sesame@{}/pillar.git",
        "https://sesame@{}/pillar.git",
        "https://{}/pillar.git?private_token=sesame",
        "https://{}/pillar.git#sesame",
        "https://{}/sesame@127.0.0.1/pillar.git",
    ],
)
def test_no_secret_is_shown_sent_or_stored(scratch, provider, url):
    cache = cache_of(scratch, provider=provider)
    cache.remotes[0] = f"master {url.format(f'127.0.0.1:{free_port()}')}"
    cache.open().fetch_remotes()
    (health_file,) = health_files(cache)
    assert remote_status(cache)["failing_since"]
    assert "sesame" not in all_output(cache) + health_file.read_text()
    assert health_file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("role", ["gitfs", "git_pillar", "winrepo"])
def test_no_secret_is_shown_with_a_lock(scratch, role, caplog):
    """A winrepo remote's folder is named after the end of its URL."""
    caplog.set_level(1, "saltext")
    cache = cache_of(scratch, role, winrepo_dir=str(scratch / "cache" / "winrepo"))
    url = f"https://127.0.0.1:{free_port()}/r.git?private_token=sesame"
    cache.remotes[0] = f"master {url}" if role == "git_pillar" else url
    cache.opts.update(winrepo_remotes=[], winrepo_remotes_ng=cache.remotes)
    git = cache.open()
    git.fetch_remotes()
    git.lock()
    git.fetch_remotes()
    assert report.status(cache.opts)["locks"]
    ours = [record.getMessage() for record in caplog.records if record.name.startswith("saltext")]
    assert any("is taken" in message for message in ours)
    assert "sesame" not in f"{all_output(cache)} {ours}"
    cache.opts["hotpath"] = False
    assert report.status(cache.opts)["locks"]
    assert "sesame" not in all_output(cache)


def test_a_health_file_of_an_earlier_release_is_shown_redacted(scratch):
    cache = cache_of(scratch)
    url = f"https://127.0.0.1:{free_port()}/r.git"
    cache.remotes[0] = f"master {url}?private_token=sesame"
    cache.open().fetch_remotes()
    (health_file,) = health_files(cache)
    error = f"no '{url}?private_token=sesame/', as sesame has expired"
    store.write(health_file, {**store.read(health_file), "last_error": error})
    assert remote_status(cache)["last_error"] == f"no '{url}?<redacted>', as <redacted> has expired"


def test_remotes_that_differ_only_in_a_secret_stay_distinct(scratch):
    cache = cache_of(scratch, "gitfs")
    url = f"https://127.0.0.1:{free_port()}/r.git"
    cache.remotes[:] = [f"{url}?token=one", f"{url}?token=two"]
    cache.open().fetch_remotes()
    status = report.status(cache.opts)
    assert len(status["remotes"]) == len(sent_alerts(cache)) == 2
    series = samples(metrics.render(status, "any"))["hotpath_git_remote_failing"]
    assert [sample.labels["remote"] for sample in series] == [
        f"{url}?<redacted>",
        f"{url}?<redacted> (2)",
    ]


@each_provider
def test_a_named_remote_that_is_pinned_to_an_annotated_tag(scratch, provider):
    cache = cache_of(scratch, provider=provider)
    cache.upstream.git("tag", "--annotate", "--message=One", "v1")
    cache.remotes[0] = {f"v1 {cache.upstream.url}": [{"name": 7}]}
    cache.open().fetch_remotes()
    remote = remote_status(cache)
    assert (remote["name"], remote["commit"]) == ("7", cache.upstream.git("rev-parse", "HEAD"))


def test_a_fetch_that_cannot_be_recorded_still_works(scratch):
    cache = cache_of(scratch)
    remote = cache.remote()
    Path(cache.opts["cachedir"], "hotpath").touch()
    assert cache.next_update_works(remote)
    assert remote_status(cache)["last_success"] is None


def test_with_the_locks_off_nothing_is_recorded(scratch):
    cache = cache_of(scratch, hotpath=False)
    assert cache.next_update_works(cache.remote())
    assert not Path(cache.opts["cachedir"], "hotpath").exists()
    assert report.status(cache.opts)["remotes"] == []


def test_a_winrepo_remote_shows_once_it_has_been_fetched(scratch):
    cache = cache_of(scratch, "winrepo")
    cache.opts["winrepo_remotes_ng"] = cache.remotes
    assert report.status(cache.opts)["remotes"] == []
    cache.open().fetch_remotes()
    assert remote_status(cache)["commit"] == cache.upstream.git("rev-parse", "HEAD")
