"""What the log, the status and the doctor make of the broker's reports, in simulated time."""

import pytest

from saltext.hotpath import config
from saltext.hotpath._broker import cause
from saltext.hotpath._broker.slow_requests import SlowRequests
from saltext.hotpath._core import pillar_times

OPTS = {"hotpath": True, "worker_threads": 4}
POOLS = {
    "worker_pools_enabled": True,
    "worker_pools": {"all": {"worker_count": 9, "commands": ["*"]}},
}


def request(minion, seconds, command="_pillar", pid=1):
    times = {"seconds": seconds, "wait_seconds": 0, "ended": 0, "failed": False, "steps": []}
    return {"minion": minion, "address": "10.0.0.5", "command": command, "pid": pid, **times}


ODD = {**request("odd", 25), "steps": [{"kind": "decrypt", "seconds": 25, "within": None}]}


def update(slow, now, running=(), ended=()):
    report = {"running": list(running), "slowest": list(ended)}
    slow.update(report, now)
    return report["slowest"]


def test_a_slow_request_is_logged_when_it_passes_the_threshold_and_when_it_ends(caplog):
    slow = SlowRequests(10)
    for second in range(25):
        update(slow, second, running=[request("web\n\x1b", second)])
    update(slow, 25, ended=[request("web\n\x1b", 25), request("db", 10.5, pid=2), request("ok", 9)])
    assert [message.partition(" in worker")[0] for message in caplog.messages] == [
        r"Slow request: _pillar of the minion 'web\n\x1b' has been running for 10.0 s",
        r"Slow request: _pillar of the minion 'web\n\x1b' took 25.0 s",
        "Slow request: _pillar of the minion 'db' took 10.5 s",
    ]


@pytest.mark.parametrize(("minions", "logged"), [(1, 2), (1000, 5)])
def test_a_flood_of_slow_requests_is_a_few_lines_and_a_count(caplog, minions, logged):
    slow = SlowRequests(1)
    for second in range(60):
        ended = [request(f"web{(10 * second + pid) % minions}", 2, pid=pid) for pid in range(10)]
        update(slow, second, ended=ended)
    update(slow, 60)
    *lines, summary = caplog.messages
    assert len(lines) == logged
    assert summary.startswith(f"{600 - logged} more slow requests")


def test_a_threshold_of_zero_logs_nothing(caplog):
    assert update(SlowRequests(0), 0, [request("web", 99)], [request("db", 99)])
    assert caplog.messages == []


def test_the_slowest_requests_give_way_after_a_quarter_of_an_hour():
    slow = SlowRequests(0)
    update(slow, 0, ended=[request("old", 25)])
    for second in range(1, 961):
        slowest = update(slow, second, ended=[request("new", second / 1000)])
        assert (slowest[0]["minion"] == "old") == (second < 960)
    assert [each["seconds"] for each in slowest] == [n / 1000 for n in range(960, 950, -1)]


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(None, 10), (3, 3), (0.5, 0.5), ("2.5", 2.5), ("30s", 30), (0, 0), (-1, None), (True, None)],
)
def test_the_threshold_as_people_write_it(written, seconds):
    value, error = config.SLOW_REQUEST_SECONDS.judge({"hotpath_slow_request_seconds": written})
    assert (None if error else value) == seconds


def statistics(commands, minions=(), **others):
    top = [
        {**request(name, 0, next(iter(commands))), "worker_seconds": seconds, "requests": 900}
        for name, seconds in dict(minions).items()
    ]
    return {
        "workers": 4,
        "memory_wait_seconds": 0,
        "running": [],
        "slowest": [],
        "queue": {},
        "commands": {
            name: {"recent_worker_seconds": each, "run_seconds": {"p90": 0.2}}
            for name, each in commands.items()
        },
        "top_minions": top,
        **others,
    }


@pytest.mark.parametrize(
    ("opts", "given", "commands", "minions", "words"),
    [
        pytest.param(
            OPTS,
            statistics({"_pillar": 95, "_auth": 5}, {"a": 1, "b": 1}, slowest=[ODD]),
            *(["_pillar"], [], ["none stands out", "--batch-size", "Raising worker_threads"]),
            id="a herd",
        ),
        pytest.param(
            {"hotpath": ["request_broker"], **POOLS},
            statistics({"_pillar": 95}),
            *(["_pillar"], [], ["Turn on the hotpath part pillar", "worker_count in worker_pools"]),
            id="a herd, with pools and without the pillar part",
        ),
        pytest.param(
            OPTS,
            statistics({"_minion_event": 80, "_return": 20}, {"noisy": 75, "quiet": 2}),
            *(["_minion_event", "_return"], ["noisy"], ["75%, in 900 requests", "beacon"]),
            id="one minion's quick requests",
        ),
        pytest.param(
            OPTS,
            statistics({"_auth": 99}, {None: 99}),
            *(["_auth"], [], ["a client at 10.0.0.5", "random_reauth_delay"]),
            id="a client without a key",
        ),
        pytest.param(
            {**OPTS, **POOLS},
            statistics(
                {"_pillar": 200, "_return": 24},
                {"earlier": 200},
                running=[*[request("now", 6, "_return")] * 3, request("quick", 0.1)],
            ),
            *(["_return"], ["now"], ["master_job_cache", "give _return a pool of its own"]),
            id="what holds the workers now, and not what did before",
        ),
        pytest.param(
            OPTS,
            statistics({"_return": 1}, {"a": 1}, memory_wait_seconds=7, queue={"_serve_file": {}}),
            *(["_serve_file"], [], ["hotpath_broker_memory_mb"]),
            id="memory",
        ),
        pytest.param(OPTS, statistics({}, workers=0), [], [], ["No worker"], id="no worker"),
        pytest.param(OPTS, {"workers": 4}, [], [], ["worker_threads"], id="an earlier release"),
    ],
)
def test_the_cause_of_an_overload(opts, given, commands, minions, words):
    found = cause.find(opts, given)
    assert (found.commands, found.minions) == (commands, minions)
    assert [each for each in words if each not in f"{found.text} {found.advice}"] == []


@pytest.mark.parametrize(
    ("queue", "expected"),
    [
        ({"_return": 5, "_auth": 1}, "6 requests wait (5 _return, 1 _auth)."),
        ({"_auth": 1}, "1 request waits (1 _auth)."),
        ({}, "requests have just waited up to 24 s."),
    ],
)
def test_the_message_of_an_overload_says_what_waits(queue, expected):
    counts = {command: {"count": count} for command, count in queue.items()}
    given = statistics({}, queued=sum(queue.values()), queue=counts, recent_wait_seconds=24.2)
    message = cause.of_overload(given, cause.find(OPTS, given))
    assert message == f"The request broker is overloaded: {expected}"


@pytest.mark.parametrize(
    ("name", "within", "file", "expected"),
    [
        ("users", None, "/srv/pillar/users/init.sls", "/srv/pillar/users/init.sls"),
        ("users", "git", "/cache/1f/users/init.sls", "users/init.sls"),
        ("users.init", "git", "/cache/1f/users/init.sls", "users/init.sls"),
        ("app.db", "git #2", "/cache/1f/app/db.sls", "app/db.sls"),
        ("app/db", "git", "/cache/1f/app/db.sls", "app/db.sls"),
        (None, "git", "/cache/1f/top.sls", "top.sls"),
    ],
)
def test_a_file_from_git_is_named_without_the_path_of_its_cache(name, within, file, expected):
    step = pillar_times.Step("sls" if name else "top", name, file, within)
    assert repr(expected) in pillar_times.describe(step._asdict())
