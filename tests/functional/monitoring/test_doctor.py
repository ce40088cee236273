"""The doctor's findings that need no running Salt daemon."""

import ctypes
import os
import signal
import struct
import time
from pathlib import Path

import pytest
import salt.version

from saltext.hotpath._broker import report as broker_report
from saltext.hotpath._broker.report import Statistics
from saltext.hotpath._core import daemon, parts, store
from saltext.hotpath._monitoring import broker_checks, doctor, recorder, report, status_checks
from tests.support.daemons import Master, Minion
from tests.support.git_locks import Cache, Child, fork, holder, lock_file
from tests.support.monitoring import findings, status
from tests.support.requests import IS_3006_6
from tests.support.waiting import wait_for


def test_a_valid_masterless_config_has_no_finding(scratch):
    minion = Minion(scratch, hotpath=True)
    assert doctor.examine(minion.opts, {}) == {"findings": [], "retcode": 0}
    assert status(minion)["daemon"]["state"] == "not running"


def test_with_the_parts_off_the_doctor_lists_this_salts_bugs_and_passes(scratch):
    result = doctor.examine(Minion(scratch).opts, {})
    assert result["retcode"] == 0
    assert all(salt.version.__version__ in finding["message"] for finding in result["findings"])
    fixes = " ".join(finding["fix"] for finding in result["findings"])
    for part in ("beacons", "git_locks", "git_provider", "request_broker"):
        assert part in fixes
    assert ("request_client" in fixes) is IS_3006_6


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {}), ({"hotpath": ["codec"]}, {}), ({}, {"local": True, "file_client": "local"})],
)
def test_a_minion_with_a_master_is_not_advised_a_masters_parts(scratch, settings, options):
    minion = Minion(scratch / "minion", Master(scratch / "master"), **settings)
    fixes = str(findings({**minion.opts, **options}, "known_fault"))
    assert "beacons" in fixes
    assert [name for name in ("git_", "request_broker", "master's config") if name in fixes] == []


def test_a_masterless_minion_is_advised_to_turn_the_git_parts_on_itself(scratch):
    assert "git_locks in the minion's config" in str(findings(Minion(scratch).opts, "known_fault"))


def test_a_minion_is_not_told_of_a_masters_idle_parts(scratch):
    git = {"gitfs_provider": "pygit2", "gitfs_remotes": ["file:///a"]}
    minion = Minion(scratch / "minion", Master(scratch), hotpath=True, transport="tcp", **git)
    (finding,) = findings(minion.opts, "part_idle")
    assert finding["message"].endswith("in place of request_client.")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hotpath_git_timeout: soon", "whole number"),
        ("hotpath_git_timout: 5", "hotpath_git_timeout"),
        ("hotpath: [bacons]", "bacons"),
    ],
)
def test_a_bad_setting_in_an_included_file_is_reported(scratch, line, expected):
    master = Master(scratch)
    (master.conf / "master.d").mkdir()
    (master.conf / "master.d" / "ours.conf").write_text(line)
    (finding,) = findings(master.opts, "bad_setting")
    assert expected in finding["message"]


def test_a_config_that_no_longer_parses_is_reported(scratch):
    master = Master(scratch)
    opts = master.opts
    (master.conf / "master").write_text("hotpath: [")
    assert findings(opts, "config_unreadable")


@pytest.mark.parametrize(
    ("pillar", "is_hidden"),
    [
        ({}, False),
        ({"beacons": {"load": []}}, True),
        ({"beacons": {}}, True),
        ({"master": {"beacons": {"load": []}}}, True),
        ({"beacons": {"inotify": []}}, False),
    ],
)
def test_config_beacons_hidden_by_pillar(scratch, pillar, is_hidden):
    opts = Minion(scratch, beacons={"inotify": [], "enabled": True}).opts
    found = findings(opts, "beacons_hidden", pillar)
    assert [finding["message"].endswith("run: inotify.") for finding in found] == [True] * is_hidden


def test_parts_that_leave_the_work_to_stock(scratch):
    master = Master(
        scratch, hotpath=True, transport="tcp", gitfs_provider="pygit2", gitfs_remotes=["file:///a"]
    )
    transport, provider = findings(master.opts, "part_idle")
    assert "tcp" in transport["message"]
    assert "gitfs_provider: hotpath" in provider["fix"]


def backdate(path):
    os.utime(path, (time.time() - 3 * 3600,) * 2)


@pytest.fixture
def cache(scratch):
    return Cache(scratch, "gitfs", conf_file=None, pidfile="")


def test_a_manual_lock_is_serious_once_it_is_old(cache):
    remote = cache.remote()
    remote.lock()
    assert [finding["severity"] for finding in findings(cache.opts, "manual_lock")] == ["info"]
    backdate(lock_file(remote))
    (finding,) = findings(cache.opts, "manual_lock")
    assert finding["severity"] == "serious"
    assert f"{cache.upstream.url} was set as a manual lock 3 hours ago" in finding["message"]
    assert "cache.clear_git_lock gitfs type=update" in finding["fix"]


def test_an_old_lock_is_reported_with_a_live_a_dead_or_an_unknown_holder(cache):
    remote = cache.remote()
    with holder(remote) as child:
        assert not findings(cache.opts, "old_lock")
        backdate(lock_file(remote))
        assert f"End process {child.pid}" in findings(cache.opts, "old_lock")[0]["fix"]
        child.kill()
    assert findings(cache.opts, "dead_lock")
    off = {**cache.opts, "hotpath": False}
    assert findings(off, "old_lock")
    assert [(finding["holder"], finding["pid"]) for finding in report.status(off)["locks"]] == [
        ("unknown", child.pid)
    ]


def test_a_late_stand_down_shows_only_on_its_own_minion_in_a_shared_sock_dir(scratch):
    one, other = (
        Minion(scratch / name, hotpath=["git_locks"], sock_dir=str(scratch)) for name in ("a", "b")
    )

    def run_daemon():
        with recorder.running("minion", one.opts):
            reason = "the filesystem has no kernel locks"
            parts.stand_down("git_locks", reason, kind=parts.NO_KERNEL_LOCKS)
            signal.pause()

    with Child(run_daemon):
        wait_for(
            lambda: status(one)["parts"]["git_locks"]["state"] == "stood down", "the status file"
        )
        assert status(other)["daemon"]["state"] == "not running"
        (finding,) = findings(one.opts, "part_stood_down")
        assert (finding["severity"], "cachedir" in finding["fix"]) == ("serious", True)
        assert status(one)["parts"]["git_locks"].keys() == {"state", "serving", "reason"}


def test_a_stand_down_that_an_earlier_release_recorded_without_a_kind_gets_general_advice(scratch):
    minion = Minion(scratch, hotpath=["git_locks"])

    def run_daemon():
        with recorder.running("minion", minion.opts):
            daemon.current.publish("stood-down-git_locks", {"reason": "there are no kernel locks"})
            signal.pause()

    with Child(run_daemon):
        (finding,) = wait_for(lambda: findings(minion.opts, "part_stood_down"), "the finding")
    assert "there are no kernel locks" in finding["message"]
    assert "Remove the cause" in finding["fix"]


def test_an_orphaned_child_reports_its_killed_daemon_as_dead(scratch):
    """A master's schedule, which may be writing the metrics, runs in such a process."""
    master, result = Master(scratch, hotpath=["git_locks"]), scratch / "result"

    def run_daemon():
        with recorder.running("master", master.opts):
            pid = os.getpid()
            if fork():
                os.kill(pid, signal.SIGKILL)
            wait_for(lambda: os.getppid() != pid, "the daemon's death")
            result.write_text(status(master)["daemon"]["state"])

    with Child(run_daemon):
        assert wait_for(lambda: result.exists() and result.read_text(), "the orphan") == "dead"


def test_a_user_who_may_not_read_the_status_files_is_told_so(scratch):
    master = Master(scratch, hotpath=["git_locks"])
    opts = master.opts
    folder = store.folder(opts["sock_dir"], "master")
    folder.mkdir(parents=True)
    assert findings(opts, "daemon_not_running")

    def ask():
        # Drop all capabilities, so that the folder's mode applies to root too.
        header, none = struct.pack("Ii", 0x2008_0522, 0), bytes(24)
        assert ctypes.CDLL(None).capset(header, none) == 0
        assert report.status(opts)["daemon"]["state"] == "unknown"
        assert findings(opts, "status_unreadable")

    folder.chmod(0)
    with Child(ask) as child:
        code = child.wait()
    folder.chmod(0o700)
    assert code == 0


def test_a_broker_that_lives_but_has_stopped_reporting_is_stalled(scratch):
    master = Master(scratch, hotpath=["request_broker"])

    def run_daemon():
        with recorder.running("master", master.opts):
            broker_report.report(master.opts, dict.fromkeys(Statistics.__annotations__, 0))
            signal.pause()

    with Child(run_daemon) as child:
        wait_for(lambda: status(master)["broker"], "the broker's report")
        path = store.folder(master.opts["sock_dir"], "master") / "broker.json"
        record = store.read(path)
        store.write(path, {**record, "uptime": record["uptime"] - 16})
        assert status(master)["broker"] == {"state": "stalled", "pid": child.pid}
        (finding,) = findings(master.opts, "broker_down")
    assert "is stalled" in finding["message"]


def test_a_stale_pidfile_and_a_status_file_of_another_format_are_ignored(scratch):
    master = Master(scratch, pidfile=str(scratch / "pid"))
    (scratch / "pid").write_text(str(os.getpid()))
    backdate(scratch / "pid")
    folder = Path(master.opts["sock_dir"], "hotpath-master")
    folder.mkdir(parents=True)
    (folder / "daemon.json").write_text('{"format": 2}')
    assert status(master)["daemon"]["state"] == "not running"


@pytest.mark.parametrize(("backlog", "expected"), [(49, []), (50, ["warning"]), (90, ["serious"])])
def test_the_severity_rises_with_a_beacons_backlog(backlog, expected):
    beacon = {"backlog": backlog, "backlog_limit": 100, "last_overflow": None}
    assert [
        finding.severity for finding in status_checks.beacons({"beacons": {"b": beacon}})
    ] == expected


@pytest.mark.parametrize(
    ("statistics", "expected"),
    [
        ({}, []),
        ({"recent_wait_seconds": 5}, [("warning", "queue_wait")]),
        ({"memory_bytes": 80}, [("warning", "broker_memory")]),
        ({"records_refused_total": 1}, [("warning", "records_lost")]),
        ({"state": "stalled"}, [("serious", "broker_down")]),
    ],
)
def test_the_brokers_statistics_lead_to_findings(statistics, expected):
    idle = dict.fromkeys(Statistics.__annotations__, 0)
    broker = {**idle, "state": "running", "pid": 7, "memory_limit_bytes": 100, **statistics}
    found = broker_checks.broker({"request_channel_timeout": "10"}, {"broker": broker})
    assert [finding[:2] for finding in found] == expected


def test_a_pillar_remote_that_lacks_its_branch(scratch):
    settings = {"hotpath": True, "conf_file": None, "pidfile": ""}
    cache = Cache(scratch, provider="hotpath", **settings)
    cache.remotes[0] = f"absent {cache.upstream.url}"
    cache.open().fetch_remotes()
    (finding,) = findings(cache.opts, "ref_missing")
    assert "no branch or tag absent" in finding["message"]


def test_hotpath_in_pillar_does_nothing(scratch):
    assert findings(Minion(scratch).opts, "set_in_pillar", {"hotpath": True})
