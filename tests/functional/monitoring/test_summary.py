"""What the outputter makes of a status or a doctor's result, called as Salt's commands call it."""

import copy
import io
import random
import re
import sys
import time
from datetime import datetime, timezone

import pytest
import salt.output

from saltext.hotpath._monitoring import doctor, report, summary, text
from saltext.hotpath._monitoring.summary import findings
from tests.support.daemons import Master, Minion, scratch_folder
from tests.support.git import Repository
from tests.support.git_provider import Files

HOSTILE = "a\x1b[2J\x1b]0;title\x07\x9b31m\r\x08\x00\x7f\u202e\u2028\udcffz"
SILENT = "Minion did not return. [No response]\nThe minions may not have all finished"
COLOUR = re.compile(r"\x1b\[[\d;]+m")


def ago(seconds):
    return datetime.fromtimestamp(int(time.time() - seconds), timezone.utc).isoformat()


@pytest.fixture(autouse=True)
def _no_terminal(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr(findings, "_first_shown_for", {})


@pytest.fixture(scope="module")
def fetched():
    """The options and the status of a master with five remotes, of which the last is missing."""
    with scratch_folder() as folder:
        urls = [Repository(folder / name, {"a": name}).url for name in ("a", "b", "c", "d")]
        files = Files(folder, [*urls, f"file://{folder}/gone"], sock_dir=str(folder), pidfile="")
        yield files.opts, report.status(files.opts)


@pytest.fixture
def status(fetched):
    """That status, as it would be on a running master that one minion's pillar holds up."""
    step = {"kind": "ext_pillar", "name": "cmd_json", "file": None, "within": None}
    steps = [{**step, "seconds": 24.0, "running": True}]
    request = {"pid": 71, "minion": "db7", "address": "127.0.0.1", "command": "_pillar"}
    request.update(seconds=2.5, wait_seconds=0.0, steps=steps)
    times = {"p50": 0.004, "p90": 1.0, "p99": 25.0, "max": 25.0}
    stats = {"count": 1200, "errors": 2, "wait_seconds": times, "run_seconds": times}
    status = copy.deepcopy(fetched[1])
    status["daemon"].update(state="running", pid=70, started=ago(3 * 3600 + 1800))
    status["broker"] = {
        "state": "running",
        "pid": 72,
        "workers": 5,
        "busy_workers": 1,
        "queued": 6,
        "running": [request],
        "slowest": [{**request, "failed": False, "ended": ago(121)}],
        "queue": {"_return": {"count": 6, "oldest_wait_seconds": 7.0}},
        "commands": {"_pillar": {**stats, "recent_worker_seconds": 50.0}},
        "top_minions": [{**request, "worker_seconds": 50.0, "requests": 2}],
    }
    status["locks"] = [
        {"role": "gitfs", "remote": "r", "type": "update", "holder": "dead", "age_seconds": 90}
    ]
    status["beacons"] = {"etc": {"enabled": True, "backlog": 0, "paths": ["/etc"]}}
    return status


@pytest.fixture
def show(fetched):
    def show(data, function="hotpath.status", out=None, **opts):
        opts = {**fetched[0], "fun": function, "color": False, **opts}
        return salt.output.try_printout(data, out, opts)

    return show


def diagnosis(*severities, message="It is wrong."):
    found = [
        {"severity": severity, "check": f"{severity}_check", "message": message, "fix": "Mend it."}
        for severity in severities
    ]
    return {"findings": found, "retcode": int("serious" in severities)}


def test_five_remotes_fit_a_screen_and_the_failing_one_comes_first(fetched, show, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status = copy.deepcopy(fetched[1])
    status["remotes"][0]["last_success"] = status["remotes"][4]["failing_since"] = ago(181)
    lines = show(status).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert lines[1].startswith("serious ")
    assert "/gone has been failing for 3 min:" in " ".join(" ".join(lines[1:4]).split())
    heading, failing, first, *_ = lines[-6:]
    assert re.match(r"REMOTE +ROLE", heading)
    assert re.search(r"/gone +gitfs .* failing +never", failing)
    assert re.search(rf"/a +gitfs +{status['remotes'][0]['commit'][:8]} .* ok +3 min ago", first)


def test_a_busy_master_names_the_minion_the_command_and_the_step(status, show):
    shown = show(status)
    assert shown.startswith("master: running, started 3 h ago, pid 70,")
    assert re.search(r"_pillar +db7 +2.5 s +running +71 +ext_pillar cmd_json \(24 s\)", shown)
    assert re.search(r"_pillar +db7 +2.5 s +ended 2 min ago", shown)
    assert re.search(r"_pillar +1,200 +2 +4 ms +25 s +4 ms +25 s", shown)
    assert re.search(r"Queue +6 _return \(oldest 7 s\)", shown)
    assert "Cannot summarize" not in shown


@pytest.mark.parametrize("columns", [80, 200])
def test_a_slow_sls_is_named_by_its_file(status, show, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    (step,) = status["broker"]["running"][0]["steps"]
    step.update(kind="sls", name="users", file=f"/var/cache/{'x' * 64}/users/init.sls")
    assert re.search(r"db7 .* running .* sls /.*/users/init.sls \(24 s\)", show(status))


def test_only_a_running_daemon_has_parts_that_serve(status, show):
    status["parts"]["codec"] = {"state": "on", "serving": True}
    assert re.search(r"(?m)^Serving .*codec", show(status))
    status["daemon"]["state"] = "dead"
    assert re.search(r"(?m)^On .*codec", show(status))
    assert "Serving" not in show(status)


def test_an_idle_master_lists_its_costliest_commands_and_those_that_fail(status, show):
    def totals(seconds, errors=0):
        times = {"p99": 1.0, "sum": seconds}
        return {"count": 9, "errors": errors, "recent_worker_seconds": 0.0, "run_seconds": times}

    commands = {"_auth": totals(3), "_file_list": totals(0, errors=9), "_mine": totals(1)}
    status["broker"]["commands"] = {**commands, "_pillar": totals(50), "_return": totals(4)}
    (table,) = [block for block in show(status).split("\n\n") if "RUN P99" in block]
    _, *rows, rest = table.splitlines()
    assert [row.split()[0] for row in rows] == ["_pillar", "_return", "_auth", "_file_list"]
    assert rest == "and 1 more"


def test_a_slow_pillar_is_named_without_the_broker(status, show):
    status.update(broker={}, slow_pillars=status["broker"]["running"])
    assert re.search(r"db7 .* running .* cmd_json", show(status))


def test_long_tables_are_cut_and_keep_their_troubles(status, show):
    status["beacons"] = {f"file{n}": {"enabled": True} for n in range(500)}
    status["beacons"]["file499"]["stalled"] = True
    lines = show(status).splitlines()
    assert "The beacon file499 is stalled" in " ".join(lines[:8])
    assert lines[-11].split() == ["file499", "stalled"]
    assert lines[-1] == "and 490 more"


@pytest.mark.parametrize("columns", [40, 60, 80, 200])
def test_tables_fit_the_terminal(status, show, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status["remotes"][4].update(url="https://git.example.org/" + "x" * 99 + "/states.git")
    status["remotes"][4]["failing_since"] = None
    shown = show(status)
    assert max(map(len, shown.splitlines())) <= columns
    assert "ates.git " in shown


def test_a_pipe_gets_whole_urls(status, show):
    url = status["remotes"][0]["url"] = "https://git.example.org/" + "x" * 200
    assert f"\n{url}  gitfs" in show(status)


def test_wide_characters_keep_a_table_aligned(status, show):
    status["beacons"] = {"設定ファイル": {}, "twelve-cells": {}}
    assert show(status).splitlines()[-2:] == ["設定ファイル  ok", "twelve-cells  ok"]


def test_a_terminal_without_utf_8_gets_escapes(status, show, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    status["beacons"] = {"é設": {}}
    assert "é\\u8a2d" in show(status)


def test_colours_follow_salts_options_and_theme(show, tmp_path):
    result = diagnosis("serious")
    coloured = show(result, force_color=True)
    assert "\x1b[0;1;31m1 serious problem." in coloured
    assert COLOUR.sub("", coloured) == show(result, color=True, no_color=True)
    (tmp_path / "theme").write_text("LIGHT_RED: '1;35'")
    assert "\x1b[1;35m" in show(result, force_color=True, color_theme=str(tmp_path / "theme"))


def test_another_outputter_or_another_function_is_left_to_salt(show):
    for shown in (show(diagnosis(), output="nested"), show(diagnosis(), "test.arg")):
        assert shown.split() == ["findings:", "retcode:", "0"]
    assert show({"web": diagnosis()}, "jobs.lookup_jid", output="hotpath") == "web: Healthy."


def places(value):
    """Yield each container within `value`, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


def test_no_data_breaks_the_summary_or_reaches_the_terminal_as_a_control_code(fetched, status):
    chooser = random.Random(17)
    junk = [HOSTILE, HOSTILE.encode(errors="replace"), {HOSTILE: HOSTILE}, [HOSTILE], "x" * 10_000]
    junk += [None, True, -1, 10**400, float("nan"), [], {}, "since 2026-99-99T99:99:99+00:00"]
    opts = {**fetched[0], "color": False}
    for _ in range(500):
        data = {HOSTILE: copy.deepcopy(status), "web": diagnosis("serious", "info")}
        for container, key in chooser.sample(list(places(data)), 12):
            if isinstance(container, dict) and chooser.random() < 0.3:
                container[HOSTILE] = container.pop(key, None)
            else:
                container[key] = chooser.choice(junk)
        shown = summary.render(data, opts)
        assert shown.replace("\n", "").isprintable()
        assert shown


def test_a_status_that_lacks_later_keys_loses_no_section(fetched, show):
    status = copy.deepcopy(fetched[1])
    for remote in status["remotes"]:
        del remote["transport"], remote["signatures"]
    status["parts"] = {"git_provider": {"state": "on"}, "later": {"state": "paused"}}
    status["of_a_later_release"] = {"a": 1}
    shown = show({"old": status})
    assert "has been failing" in shown
    assert re.search(r"On +git_provider\s+Paused +later", shown)
    assert "Cannot summarize" not in shown


def test_a_healthy_doctor_says_so_and_what_it_checked(scratch, show):
    result = doctor.examine(Minion(scratch, hotpath=True).opts, {}, with_summary=True)
    assert re.fullmatch(r"Healthy\. Checked install, config, daemon, \d+ parts\.", show(result))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["rollback=True"], "Stock Salt can take over."),
        (["yes"], "Stock Salt can take over."),
        ([{"__kwarg__": True, "rollback": True}], "Stock Salt can take over."),
        (["rollback=False"], "Healthy."),
        ([], "Healthy."),
    ],
)
def test_only_a_rollback_check_says_that_stock_can_take_over(show, arguments, expected):
    assert show(diagnosis(), "hotpath.doctor", arg=arguments).startswith(expected)


def test_the_doctor_lists_the_worst_first_with_fixes_and_ages(show):
    shown = show(diagnosis("info", "serious", "serious", message=f"It broke at {ago(181)}."))
    assert shown.splitlines()[:7] == [
        "2 serious problems, 1 note.",
        "",
        "serious: serious_check",
        *["  It broke 3 min ago."] * 2,
        "  Fix: Mend it.",
        "",
    ]


def test_a_finding_that_many_minions_share_is_spelt_out_once(show):
    shown = [show({name: diagnosis("warning")}, __cli="salt") for name in ("web1", "web2")]
    assert "Mend it." in shown[0]
    assert shown[1] == "web2: 1 warning.\n    As on web1: warning_check"


@pytest.mark.parametrize("out", ["no_return", "txt"])
def test_an_outputter_that_a_return_names_does_not_get_past_the_summary(show, out):
    assert show({"z": SILENT}, out=out) == "z: Minion did not return. [No response]"


def test_all_minions_at_once_are_sorted_and_counted(show):
    results = {"a": diagnosis(), "b": diagnosis("warning"), "findings": diagnosis("serious")}
    lines = show({**results, "z": SILENT}).splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "z: Minion did not return. [No response]",
        "findings: 1 serious problem.",
        "b: 1 warning.",
        "a: Healthy.",
        "",
        "Healthy: 1 of the 4 minions above.",
    ]


def test_the_doctors_own_data_has_no_control_codes_for_a_master_without_the_outputter(scratch):
    master = Master(scratch, hotpath=True, **{"hotpath_\x1b[2J\x07": 1})
    result = doctor.examine(master.opts, {})
    messages = "".join(finding["message"] for finding in result["findings"])
    assert "[2J" in messages
    assert messages.isprintable()


@pytest.mark.parametrize(
    ("format_", "value", "expected"),
    [
        *((text.age, *case) for case in [(-5, "0 s"), (59.9, "59 s"), (7199, "119 min")]),
        (text.printable, "a\xa0b\u3000c\x9b", "a\xa0b\u3000c\\x9b"),
        (text.age, 3 * 86400, "3 days"),
        *((text.duration, *case) for case in [(0, "<1 ms"), (0.9999, "1 s"), (2.54, "2.5 s")]),
        *((text.size, *case) for case in [(0, "0 B"), (1023, "1 KiB"), (5 << 30, "5 GiB")]),
    ],
)
def test_units(format_, value, expected):
    assert format_(value) == expected
