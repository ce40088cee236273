"""The ``hotpath`` key in real programs, and what ``hotpath.status`` reports about it."""

import importlib.metadata
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import salt.engines
import salt.utils.process

import saltext.hotpath
from saltext.hotpath._monitoring import metrics, recorder
from tests.support.daemons import Master, Minion
from tests.support.edited_salt import EditedSalt
from tests.support.git import Repository
from tests.support.git_locks import Child
from tests.support.monitoring import findings, samples, status
from tests.support.waiting import wait_for


def test_an_unknown_part_logs_one_error_and_the_rest_runs(stock_master, scratch):
    with Minion(scratch / "minion", stock_master, hotpath=["beacons", "bacons"]) as minion:
        parts = minion.ask("hotpath.status")["parts"]
    assert parts["beacons"] == {"state": "on", "serving": True}
    assert (parts["git_locks"]["state"], parts["git_locks"]["serving"]) == ("off", False)
    (error,) = [line for line in minion.log().splitlines() if "bacons" in line]
    assert "ERROR" in error
    assert (
        "beacons, git_locks, git_provider, request_client, request_broker, codec, pillar" in error
    )


def test_our_fast_version_lookup_agrees_with_importlib():
    assert recorder.installed_version() == importlib.metadata.version("saltext-hotpath")


def test_the_runner_reports_the_masters_parts(scratch):
    master = Master(scratch, hotpath={"git-locks": "yes"}, winrepo_provider="hotpath")
    (scratch / "cache" / "proc").mkdir(parents=True)  # As a master that has run leaves it.
    parts = master.run("hotpath.status")["parts"]
    assert [part for part in parts if parts[part]["state"] == "on"] == ["git_locks", "git_provider"]


def test_each_part_stands_down_once_if_the_native_module_is_broken(scratch):
    broken = scratch / "extras" / "saltext" / "hotpath"
    shutil.copytree(Path(saltext.hotpath.__file__).parent, broken)
    next(broken.glob("_native*.so")).write_bytes(b"")
    env = {"PYTHONPATH": f"{scratch / 'extras'}:{os.environ['PYTHONPATH']}"}
    minion = Minion(scratch / "minion", env=env, hotpath=["beacons", "git_locks"])
    parts = minion.call("hotpath.status")["parts"]
    for part in ("beacons", "git_locks"):
        assert parts[part]["state"] == "stood down"
        assert "native module cannot be loaded" in parts[part]["reason"]
        assert minion.log().count(f"{part} stands down") == 1


def test_off_means_that_no_daemon_loads_the_native_module(stock_master, scratch):
    with Minion(scratch / "unconfigured", stock_master) as minion:
        parts = minion.ask("hotpath.status")["parts"]
        assert "known_fault" in str(minion.ask("hotpath.doctor"))
        assert "hotpath_inotify" in minion.ask("beacons.list_available")
        loaded = [psutil.Process(minion.loop_pid).memory_maps()]
        loaded += stock_master.from_each_process(psutil.Process.memory_maps)
        assert len(loaded) > 3
        assert "hotpath/_native" not in str(loaded)
        for node in (minion, stock_master):
            assert not list((node.root / "s").glob("*hotpath*"))

        minion.configure(hotpath=["codec"])
        shown = status(minion)
        assert (shown["daemon"]["state"], shown["daemon"]["pid"]) == ("running", minion.loop_pid)
        assert shown["parts"] == parts
        (finding,) = findings(minion.opts, "restart_awaited")
        assert "codec turned on" in finding["message"]
    assert {part["state"] for part in parts.values()} == {"off"}


def test_a_beacon_alone_makes_a_masterless_daemon_report_until_it_is_stopped(scratch):
    beacon = [{"beacon_module": "hotpath_inotify"}, {"files": {str(scratch): {}}}]
    minion = Minion(scratch / "minion", master_type="disable", beacons={"alone": beacon})
    minion.spawn()
    try:
        wait_for(lambda: "alone" in status(minion)["beacons"], "the beacon", interval=0.3)
        os.kill(minion.loop_pid, signal.SIGTERM)
        wait_for(lambda: status(minion)["daemon"]["state"] != "running", "the exit", interval=0.3)
    finally:
        minion.stop()
    assert (status(minion)["daemon"]["state"], status(minion)["beacons"]) == ("stopped", {})


def test_a_killed_alert_forwarder_is_restarted_under_the_same_name(scratch):
    def run_master():
        manager = salt.utils.process.ProcessManager()
        salt.engines.start_engines(Master(scratch, hotpath=["git_locks"]).opts, manager)
        (first,) = multiprocessing.active_children()
        first.kill()
        first.join()
        manager.check_children()
        (second,) = multiprocessing.active_children()
        assert (first.name, second.name) == ("HotpathAlerts", "HotpathAlerts")

    with Child(run_master) as child:
        assert child.wait() == 0


GITFS = {"fileserver_backend": ["gitfs"], "gitfs_remotes": ["file:///nowhere"]}
PILLAR = {"ext_pillar": [{"git": ["master file:///nowhere"]}], "git_pillar_provider": "pygit2"}
NO_GIT = {"git_locks": "no git remote", "git_provider": "no git remote"}
NO_MINION = {"beacons": "this is a master"}
NO_MASTER = dict.fromkeys(("request_broker", "pillar", "events"), "this is a minion")


@pytest.mark.parametrize(
    ("kind", "settings", "idle"),
    [
        (Master, {**GITFS, **PILLAR}, NO_MINION),
        (Master, {}, {**NO_MINION, **NO_GIT}),
        (Master, GITFS, {**NO_MINION, "git_locks": "git_provider serves gitfs"}),
        (Master, PILLAR, {**NO_MINION, "git_provider": "Salt's providers serves git_pillar"}),
        (
            Master,
            {**GITFS, **PILLAR, "transport": "tcp"},
            {**NO_MINION, "request_broker": "is tcp", "request_client": "is tcp"},
        ),
        (Minion, {**GITFS, **PILLAR}, {**NO_MASTER, "request_client": "has no master"}),
        (
            Minion,
            {**GITFS, "file_client": "remote"},
            {**NO_MASTER, "git_locks": "this is a minion", "git_provider": "this is a minion"},
        ),
    ],
)
def test_a_part_without_work_is_on_and_not_serving(scratch, kind, settings, idle):
    parts = status(kind(scratch, hotpath=True, **settings))["parts"]
    assert {entry["state"] for entry in parts.values()} == {"on"}
    assert {part for part, entry in parts.items() if not entry["serving"]} == set(idle)
    assert {part for part, entry in parts.items() if "reason" in entry} == set(idle)
    for part, reason in idle.items():
        assert reason in parts[part]["reason"]


def test_a_master_on_unreviewed_salt_decides_once_for_all_its_processes(scratch):
    edited = EditedSalt(scratch / "salt")
    edited.insert("salt.utils.gitfs", "GitFS.find_file", "log.warning('The new check ran')")
    edited.insert("salt.crypt", "Crypticle.decrypt")
    edited.at_start("from salt.minion import Minion; Minion.manage_beacons = lambda self: None")
    repository = Repository(scratch / "repo", {"motd": "hello"})
    settings = {**GITFS, "gitfs_remotes": [repository.url], "hotpath": True}
    with Master(scratch / "master", env=edited.env, **settings) as master:
        # Changing Salt's files under a running daemon must not change the review's outcome.
        edited.file("salt.utils.gitfs").unlink()
        with Minion(scratch / "minion", master) as minion:
            wait_for(lambda: minion.ask("cp.get_file_str", "salt://motd") == "hello", "the file")
        parts = status(master)["parts"]
        (finding,) = findings(master.opts, "unreviewed_salt")
        gauges = samples(metrics.render(status(master), ""))["hotpath_part_serving"]
    log = master.log()
    assert "The new check ran" in log
    assert [log.count(name) for name in ("find_file", "Crypticle.decrypt", "manage_beacons")] == [
        1
    ] * 3
    assert [parts[part]["state"] for part in ("git_provider", "monitoring")] == ["stood down"] * 2
    assert parts["request_broker"]["unreviewed"] == ["salt.crypt.Crypticle.decrypt"]
    assert "GitFS.find_file" in finding["message"]
    serving = {gauge.labels["part"] for gauge in gauges if gauge.value}
    assert serving == {"git_locks", "request_client", "request_broker", "codec", "pillar", "events"}
