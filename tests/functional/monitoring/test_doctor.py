"""The findings that need no running Salt daemon."""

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
from saltext.hotpath._monitoring import doctor, report, status_checks
from tests.support.daemons import Master, Minion
from tests.support.git_locks import Cache, Child, fork, holder, lock_file
from tests.support.monitoring import findings, status
from tests.support.requests import IS_3006_6
from tests.support.waiting import wait_for


def test_a_sound_masterless_config_has_no_finding(scratch):
    minion = Minion(scratch, hotpath=True)
    assert doctor.examine(minion.opts, {}) == {"findings": [], "retcode": 0}
    assert status(minion)["daemon"]["state"] == "not running"


def test_with_the_parts_off_it_names_this_salts_faults_and_passes(scratch):
    verdict = doctor.examine(Minion(scratch).opts, {})
    assert verdict["retcode"] == 0
    assert all(salt.version.__version__ in it["message"] for it in verdict["findings"])
    fixes = " ".join(it["fix"] for it in verdict["findings"])
    for part in ("beacons", "git_locks", "git_provider", "request_broker"):
        assert part in fixes
    assert ("request_client" in fixes) is IS_3006_6


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("hotpath_git_timeout: soon", "whole number"),
        ("hotpath_git_timout: 5", "hotpath_git_timeout"),
        ("hotpath: [bacons]", "bacons"),
    ],
)
def test_a_bad_setting_in_an_included_file(scratch, line, said):
    master = Master(scratch)
    (master.conf / "master.d").mkdir()
    (master.conf / "master.d" / "ours.conf").write_text(line)
    (finding,) = findings(master.opts, "bad_setting")
    assert said in finding["message"]


def test_a_config_that_the_next_start_could_not_read(scratch):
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
    assert [it["message"].endswith("run: inotify.") for it in found] == [True] * is_hidden


def test_parts_that_leave_the_work_to_stock(scratch):
    master = Master(
        scratch, hotpath=True, transport="tcp", gitfs_provider="pygit2", gitfs_remotes=["file:///a"]
    )
    transport, provider = findings(master.opts, "part_idle")
    assert "tcp" in transport["message"]
    assert "gitfs_provider: hotpath" in provider["fix"]


def make_old(path):
    os.utime(path, (time.time() - 3 * 3600,) * 2)


@pytest.fixture
def cache(scratch):
    return Cache(scratch, "gitfs", conf_file=None, pidfile="")


def test_a_manual_lock_is_serious_once_it_is_old(cache):
    remote = cache.remote()
    remote.lock()
    assert [it["severity"] for it in findings(cache.opts, "manual_lock")] == ["info"]
    make_old(lock_file(remote))
    (finding,) = findings(cache.opts, "manual_lock")
    assert finding["severity"] == "serious"
    assert f"{cache.upstream.url} was set as a manual lock 3 hours ago" in finding["message"]
    assert "cache.clear_git_lock gitfs type=update" in finding["fix"]


def test_an_old_lock_of_a_living_holder_a_dead_one_and_with_the_parts_off(cache):
    remote = cache.remote()
    with holder(remote) as child:
        assert not findings(cache.opts, "old_lock")
        make_old(lock_file(remote))
        assert f"End process {child.pid}" in findings(cache.opts, "old_lock")[0]["fix"]
        child.kill()
    assert findings(cache.opts, "dead_lock")
    off = {**cache.opts, "hotpath": False}
    assert findings(off, "old_lock")
    assert [(it["holder"], it["pid"]) for it in report.status(off)["locks"]] == [
        ("unknown", child.pid)
    ]


def test_minions_that_share_a_sock_dir_and_a_part_that_stands_down_later(scratch):
    one, other = (
        Minion(scratch / name, hotpath=["git_locks"], sock_dir=str(scratch)) for name in ("a", "b")
    )

    def be_the_daemon():
        with daemon.running("minion", one.opts):
            parts.stand_down("git_locks", "the filesystem has no kernel locks")
            signal.pause()

    with Child(be_the_daemon):
        wait_for(lambda: status(one)["parts"]["git_locks"]["state"] == "stood down", "the record")
        assert status(other)["daemon"]["state"] == "not running"
        (finding,) = findings(one.opts, "part_stood_down")
        assert (finding["severity"], "cachedir" in finding["fix"]) == ("serious", True)


def test_an_orphan_of_a_killed_daemon_knows_that_it_is_dead(scratch):
    """A master's schedule, which may be writing the metrics, runs in such a process."""
    master, verdict = Master(scratch, hotpath=["git_locks"]), scratch / "verdict"

    def be_the_daemon():
        with daemon.running("master", master.opts):
            pid = os.getpid()
            if fork():
                os.kill(pid, signal.SIGKILL)
            wait_for(lambda: os.getppid() != pid, "the daemon's death")
            verdict.write_text(status(master)["daemon"]["state"])

    with Child(be_the_daemon):
        assert wait_for(lambda: verdict.exists() and verdict.read_text(), "the orphan") == "dead"


def test_a_user_who_may_not_read_the_records_is_told_so(scratch):
    master = Master(scratch, hotpath=["git_locks"])
    opts = master.opts
    folder = store.folder(opts["sock_dir"], "master")
    folder.mkdir(parents=True)
    assert findings(opts, "daemon_not_running")

    def ask():
        # With no capabilities, root too is held to a folder's mode.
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

    def be_the_daemon():
        with daemon.running("master", master.opts):
            broker_report.report(master.opts, dict.fromkeys(Statistics.__annotations__, 0))
            signal.pause()

    with Child(be_the_daemon) as child:
        wait_for(lambda: status(master)["broker"], "its report")
        path = store.folder(master.opts["sock_dir"], "master") / "broker.json"
        record = store.read(path)
        store.write(path, {**record, "uptime": record["uptime"] - 16})
        assert status(master)["broker"] == {"state": "stalled", "pid": child.pid}
        (finding,) = findings(master.opts, "broker_down")
    assert "is stalled" in finding["message"]


def test_a_stale_pidfile_and_a_record_of_another_format_are_no_daemon(scratch):
    master = Master(scratch, pidfile=str(scratch / "pid"))
    (scratch / "pid").write_text(str(os.getpid()))
    make_old(scratch / "pid")
    folder = Path(master.opts["sock_dir"], "hotpath-master")
    folder.mkdir(parents=True)
    (folder / "daemon.json").write_text('{"format": 2}')
    assert status(master)["daemon"]["state"] == "not running"


@pytest.mark.parametrize(("backlog", "expected"), [(49, []), (50, ["warning"]), (90, ["serious"])])
def test_a_beacons_backlog(backlog, expected):
    beacon = {"backlog": backlog, "backlog_limit": 100, "last_overflow": None}
    assert [it.severity for it in status_checks.beacons({"beacons": {"b": beacon}})] == expected


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({}, []),
        ({"recent_wait_seconds": 5}, [("warning", "queue_wait")]),
        ({"memory_bytes": 80}, [("warning", "broker_memory")]),
        ({"records_refused_total": 1}, [("warning", "records_lost")]),
        ({"state": "stalled"}, [("serious", "broker_down")]),
    ],
)
def test_the_brokers_figures(figures, expected):
    idle = dict.fromkeys(Statistics.__annotations__, 0)
    broker = {**idle, "state": "running", "pid": 7, "memory_limit_bytes": 100, **figures}
    found = status_checks.broker({"request_channel_timeout": "10"}, {"broker": broker})
    assert [it[:2] for it in found] == expected


def test_a_pillar_remote_that_lacks_its_branch(scratch):
    settings = {"hotpath": True, "conf_file": None, "pidfile": ""}
    cache = Cache(scratch, provider="hotpath", **settings)
    cache.remotes[0] = f"absent {cache.upstream.url}"
    cache.open().fetch_remotes()
    (finding,) = findings(cache.opts, "ref_missing")
    assert "no branch or tag absent" in finding["message"]


def test_hotpath_in_pillar_does_nothing(scratch):
    assert findings(Minion(scratch).opts, "set_in_pillar", {"hotpath": True})
