"""Status, doctor, alerts and metrics of one master and one minion. The last tests kill them."""

import contextlib
import json
import os
import re
import resource
import signal
import stat
from pathlib import Path

import pytest
import salt.loader
import salt.pillar.git_pillar
import salt.utils.gitfs
import salt.version
import yaml

from saltext.hotpath._monitoring import daemon_info, metrics
from tests.support.daemons import Minion, scratch_folder
from tests.support.fleet import Fleet, PillarMaster, stuck_workers
from tests.support.git import Repository, declared_options, pillar_files
from tests.support.git_locks import holder
from tests.support.monitoring import findings, samples, status
from tests.support.ports import free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

DOCS = Path(__file__).parents[3] / "docs"
MANUAL = (DOCS / "monitoring.md").read_text()
PASSWORD = "open-sesame"


def example(first_line):
    """Return the block of the manual that starts with the comment `first_line`."""
    return re.search(rf"```\w+\n(# {re.escape(first_line)}\n.*?)```", MANUAL, re.DOTALL)[1]


def until(condition, what):
    # The rate limit alone can hold an alert back for a minute.
    return wait_for(condition, what, timeout=180, interval=0.3)


@pytest.fixture(scope="module")
def root():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture(scope="module")
def upstream(root):
    return Repository(root / "upstream", pillar_files(version=1))


@pytest.fixture(scope="module")
def master(root, upstream):
    reaction = example("/srv/reactor/remote_failing.sls").replace("/var/log", str(root))
    (root / "remote_failing.sls").write_text(reaction)
    reactor = example("/etc/salt/master.d/reactor.conf").replace("/srv/reactor", str(root))
    with PillarMaster(
        root / "master",
        hotpath=True,
        fileserver_backend=["roots", "gitfs"],
        gitfs_remotes=[upstream.url],
        gitfs_update_interval=1,
        git_pillar_provider="pygit2",
        request_channel_timeout=5,
        **yaml.safe_load(reactor),
    ) as master:
        yield master


@pytest.fixture(scope="module")
def minion(root, master):
    (root / "watched" / "below").mkdir(parents=True)
    files = {str(root / "watched"): {"mask": ["create"], "recurse": True}}
    schedule = example("/etc/salt/minion.d/metrics.conf").replace(
        "/var/lib/node_exporter", str(root)
    )
    schedule = yaml.safe_load(schedule)
    schedule["schedule"]["hotpath_metrics"].update(run_on_start=True, seconds=3600)
    with Minion(
        root / "monitor",
        master,
        hotpath=True,
        hotpath_inotify_backlog=10,
        mine_enabled=False,
        beacons={"inotify": [{"files": files}]},
        **schedule,
    ) as minion:
        yield minion


@pytest.fixture
def alerts(master):
    """A function that waits for the alert with a given tag, and returns its data."""
    with master.events() as events:
        yield lambda tag: until(lambda: events.seen(f"salt/hotpath/{tag}"), tag)[0][1]


@contextlib.contextmanager
def edited(node, **changes):
    """Change a running daemon's config on disk, and restore it afterwards."""
    before = dict(node.config)
    node.configure(**changes)
    try:
        yield
    finally:
        node.config = before
        node.configure()


def test_the_masters_status(master, minion, upstream):
    until(lambda: status(master)["remotes"][0]["last_success"], "the first fetch")
    shown = master.run("hotpath.status")
    assert (shown["daemon"]["state"], shown["daemon"]["pid"]) == ("running", master.process.pid)
    assert {part["state"] for part in shown["parts"].values()} == {"on"}
    assert shown["versions"]["salt"] == salt.version.__version__
    assert re.match(r"\d+\.\d+", shown["versions"]["hotpath"])
    assert "libgit2" in shown["versions"]["libraries"]
    (remote,) = shown["remotes"]
    assert (remote["url"], remote["commit"]) == (upstream.url, upstream.git("rev-parse", "HEAD"))
    assert remote["cache_bytes"] > 0
    until(lambda: status(master)["broker"].get("requests_total"), "the broker's statistics")
    assert status(master)["broker"]["pid"] == master.queue_process().pid


def test_the_status_files_are_private(master, minion):
    for node in (master, minion):
        (folder,) = (node.root / "s").glob("hotpath-*")
        for path in (folder, folder / "daemon.json", folder / "client"):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_a_jobs_requests_are_counted_for_its_daemon(minion):
    before = status(minion)["client"]
    assert all(minion.ask("cp.cache_files", ["salt://probe"] * 20))
    after = status(minion)["client"]
    assert min(after[key] - before[key] for key in ("requests", "replies")) >= 20


def test_a_beacons_statistics_and_its_overflow_are_reported(root, minion):
    def beacon():
        return status(minion)["beacons"].get("inotify", {})

    until(lambda: beacon().get("watches"), "the watches")
    before = beacon()
    assert (before["overflows"], before["backlog_limit"]) == (0, 10)
    assert before["watches"] < before["watch_limit"]
    (root / "watched" / "one").touch()
    until(lambda: beacon()["events_sent"] == before["events_sent"] + 1, "the event")

    os.kill(minion.loop_pid, signal.SIGSTOP)
    try:
        for number in range(50):
            (root / "watched" / str(number)).touch()
    finally:
        os.kill(minion.loop_pid, signal.SIGCONT)
    until(lambda: beacon()["overflows"], "the overflow")
    (finding,) = findings(minion.opts, "beacon_overflow")
    assert "hotpath_inotify_backlog" in finding["fix"]


def test_a_failing_remote_reaches_the_reactor_and_fails_the_doctor(
    root, master, minion, upstream, alerts
):
    until(lambda: daemon_info.find("master", master.opts).read("reactor"), "the reactor")
    upstream.path.rename(root / "away")
    try:
        failing = alerts("git/remote/failing")
        assert (failing["role"], failing["remote"]) == ("gitfs", upstream.url)
        noted = root / "hotpath-alerts"
        until(lambda: noted.exists() and upstream.url in noted.read_text(), "the reaction")
        done = master.shell("salt-run", "--out=json", "hotpath.doctor")
    finally:
        (root / "away").rename(upstream.path)
    assert done.returncode == 1
    assert "remote_failing" in [finding["check"] for finding in json.loads(done.stdout)["findings"]]
    assert alerts("git/remote/recovered")["remote"] == upstream.url
    assert not findings(master.opts, "remote_failing")


def test_a_lock_is_shown_and_its_recovery_announced_without_the_password(master, alerts):
    url = f"https://deploy:{PASSWORD}@127.0.0.1:{free_port()}/pillar.git"
    keys = declared_options(salt.pillar.git_pillar)
    (remote,) = salt.utils.gitfs.GitPillar(master.opts, [f"master {url}"], **keys).remotes

    def lock():
        (found,) = (entry for entry in status(master)["locks"] if entry["role"] == "git_pillar")
        assert PASSWORD not in str(found)
        return found["holder"], found["pid"]

    with holder(remote) as child:
        assert lock() == ("running", child.pid)
        child.kill()
    assert lock() == ("dead", child.pid)
    with remote.gen_lock():
        pass
    recovered = alerts("git/lock/recovered")
    assert (recovered["role"], recovered["pid"]) == ("git_pillar", child.pid)
    assert "pillar.git" in recovered["remote"]
    assert PASSWORD not in str(recovered)


def test_overload_is_announced_and_so_is_its_end(root, master, alerts):
    with Fleet(root / "fleet", master) as fleet:
        member = fleet.sign_in("member")
        until(lambda: status(master)["broker"].get("workers", 0) >= 3, "the workers")
        until(
            lambda: status(master)["broker"].get("overloaded") is False,
            "the broker not to be overloaded",
        )
        with stuck_workers(master, member, 3):
            fleet.send(member.cheap_request())
            assert alerts("broker/overloaded")["oldest_wait_seconds"] >= 1
            until(lambda: status(master)["broker"].get("busy_workers", 0) >= 3, "busy workers")
            until(lambda: "serious" in str(findings(master.opts, "queue_wait")), "the finding")
    alerts("broker/recovered")


def test_metrics_as_text_and_as_a_scheduled_file(root, master, minion):
    of_master = samples(master.shell("salt-run", "hotpath.metrics").stdout)
    assert of_master["hotpath_broker_requests_total"][0].value > 0
    assert of_master["hotpath_git_remote_cache_bytes"][0].value > 0
    of_minion = samples(minion.shell("salt-call", "--local", "hotpath.metrics").stdout)
    assert of_minion["hotpath_beacon_watches"][0].labels["beacon"] == "inotify"
    assert of_minion["hotpath_client_replies_total"][0].value > 0

    textfile = root / "hotpath_minion.prom"
    until(textfile.exists, "the scheduled job")
    assert samples(textfile.read_text())["hotpath_daemon_up"][0].value == 1


def test_the_manual_names_each_key_and_metric(master, minion):
    def keys(value):
        if isinstance(value, dict):
            return {*value, *(key for item in value.values() for key in keys(item))} - {"libraries"}
        return {key for item in value for key in keys(item)} if isinstance(value, list) else set()

    others = ("slow-master.md", "pillar.md", "events.md")
    pages = MANUAL + "".join((DOCS / page).read_text() for page in others)
    for node in (master, minion):
        shown = status(node)
        commands = [
            name for key in ("commands", "queue") for name in shown.get("broker", {}).get(key, ())
        ]
        names = keys(shown) - {
            *shown["versions"]["libraries"],
            *shown["parts"],
            *commands,
            "inotify",
        }
        names |= set(re.findall(r"(?m)^# TYPE (\w+)", metrics.render(shown, "any")))
        assert [name for name in names if f"`{name}`" not in pages] == []


def test_each_function_has_an_example(minion):
    runners = salt.loader.runner(minion.master.opts)
    docs = minion.ask("sys.doc", "hotpath")
    assert sorted(docs) == ["hotpath.doctor", "hotpath.metrics", "hotpath.status"]
    for name, doc in docs.items():
        assert f"salt '*' {name}" in doc
        assert f"salt-run {name}" in runners[name].__doc__


def test_an_edited_config_awaits_a_restart_and_changes_no_status(master, minion):
    for node in (master, minion):
        assert not findings(node.opts, "restart_awaited")
        with edited(node, hotpath="yes", hotpath_git_timeout="60"):
            assert not findings(node.opts, "restart_awaited")

    with edited(master, hotpath=False, gitfs_remotes=["file:///another"]):
        shown = status(master)
        (finding,) = findings(master.opts, "restart_awaited")
    assert shown["parts"]["git_provider"] == {"state": "on", "serving": True}
    assert [remote["url"] for remote in shown["remotes"]] == master.config["gitfs_remotes"]
    assert "gitfs_remotes, hotpath." in finding["message"]

    with edited(minion, hotpath_inotify_backlog=99):
        assert "changes: hotpath_inotify_backlog" in str(minion.ask("hotpath.doctor"))


def test_edited_beacons_await_a_restart_and_saved_ones_do_not(root, minion):
    with edited(minion, beacons={}):
        (finding,) = findings(minion.opts, "restart_awaited")
    assert "changes: beacons." in finding["message"]

    files = {str(root / "watched" / "below"): {"recurse": False, "mask": ["delete"]}}
    added = [{"files": files}, {"beacon_module": "inotify"}]
    assert minion.ask("beacons.add", "added", added)["result"]
    assert not findings(minion.opts, "restart_awaited")
    assert minion.ask("beacons.save")["result"]
    assert "added" in minion.opts["beacons"]
    assert not findings(minion.opts, "restart_awaited")


def test_a_process_that_is_near_its_limit_of_descriptors(master):
    broker = master.queue_process()
    limits = broker.rlimit(resource.RLIMIT_NOFILE)
    broker.rlimit(resource.RLIMIT_NOFILE, (broker.num_fds() // 2, limits[1]))
    try:
        (finding,) = findings(master.opts, "descriptor_limit")
    finally:
        broker.rlimit(resource.RLIMIT_NOFILE, limits)
    assert finding["severity"] == "serious"
    assert f"Process {broker.pid} " in finding["message"]


def test_a_killed_minion_is_dead_and_fails_the_doctor(minion):
    minion.stop()
    shown = status(minion)
    assert (shown["daemon"]["state"], shown["beacons"], shown["client"]) == ("dead", {}, {})
    for flags in ([], ["--retcode-passthrough"]):
        done = minion.shell("salt-call", "--local", *flags, "hotpath.doctor")
        assert (done.returncode, "daemon_dead" in done.stdout) == (1, True)


def test_a_killed_broker_and_then_its_killed_master_are_reported_dead(master):
    broker = master.queue_process()
    # Stop the master, so that it cannot restart the broker.
    master.signal(signal.SIGSTOP)
    broker.kill()
    until(
        lambda: status(master)["broker"] == {"state": "dead", "pid": broker.pid},
        "the broker's death",
    )
    assert findings(master.opts, "broker_down")
    master.stop()
    shown = status(master)
    assert (shown["daemon"]["state"], shown["broker"]) == ("dead", {})
    assert samples(metrics.render(shown, "any"))["hotpath_daemon_up"][0].value == 0
