"""Stock and custom beacons, ``beacons.*`` jobs and the doctor, on a real minion."""

import pytest

from tests.support.beacons import append
from tests.support.daemons import Minion, scratch_folder
from tests.support.logs import our_crashes
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

CLOCK = """
CALLS = 0
def validate(config): return True, ""
def beacon(config):
    global CALLS
    CALLS += 1
    seen = [__pillar__.get("word"), __salt__["pillar.get"]("word", None)]
    return [{{"calls": CALLS, "version": {version}, "seen": seen, "from": config[0].get("from")}}]
def close(config):
    with open(__opts__["root_dir"] + "/closed", "a") as closed:
        closed.write(config[-1]["_beacon_name"] + " v{version}\\n")
"""


@pytest.fixture(scope="module")
def running_minion(stock_master):
    config = {"hotpath": True, "hotpath_merge_beacons": True, "loop_interval": 0.2}
    # By default Salt 3006.6 resends a batch that the master has not answered in 5 seconds.
    config.update(return_retry_timer=60, return_retry_timer_max=60)
    source = stock_master.states / "_beacons" / "clock.py"
    source.parent.mkdir(exist_ok=True)
    source.write_text(CLOCK.format(version=1))
    with scratch_folder() as folder, Minion(folder / "every", stock_master, **config) as minion:
        minion.ask("saltutil.sync_beacons")
        yield minion
        assert our_crashes(minion.log()) == []
    source.unlink()


@pytest.fixture
def minion(running_minion):
    yield running_minion
    running_minion.ask("beacons.reset")
    set_pillar(running_minion)
    wait_for(lambda: status(running_minion) == {}, "the beacons to end")
    (running_minion.root / "closed").unlink(missing_ok=True)


@pytest.fixture
def fired(minion):
    """Returns the data of a beacon's events so far."""
    with minion.master.events() as events:
        yield lambda name: [data for _, data in events.seen(f"salt/beacon/{minion.id}/{name}/")]


def set_pillar(minion, **pillar):
    minion.master.set_pillar(minion, pillar)
    minion.ask("saltutil.refresh_pillar", wait=True)


def status(minion):
    return minion.ask("hotpath.status")["beacons"]


def clock(source=None, *settings):
    return [{"beacon_module": "clock", "from": source}, *settings]


def wait_for_more(fired, name):
    later = len(fired(name)) + 3
    wait_for(lambda: len(fired(name)) >= later, f"more events of {name}")


def test_state_lasts_through_refreshes_until_the_module_is_replaced(minion, fired, scratch):
    log = scratch / "app.log"
    log.touch()
    beacons = {"a": clock(), "log": [{"file": str(log)}, {"tags": {"all": {"regex": "."}}}]}
    set_pillar(minion, beacons=beacons, word="old")
    wait_for_more(fired, "a")
    refreshes = ["saltutil.refresh_beacons", "saltutil.sync_all", "state.highstate"]
    for function in refreshes:
        append(log, f"{function}\n")
        minion.ask(function)
    set_pillar(minion, beacons=beacons, word="new")
    wait_for(lambda: fired("a")[-1]["seen"] == ["new", "new"], "the new pillar")
    wait_for(lambda: len(fired("log")) >= len(refreshes), "the lines")
    assert [data["raw"] for data in fired("log")] == refreshes
    calls = [data["calls"] for data in fired("a")]
    assert calls == list(range(1, len(calls) + 1))
    assert not (minion.root / "closed").exists()

    (minion.master.states / "_beacons" / "clock.py").write_text(CLOCK.format(version=22))
    minion.ask("saltutil.sync_beacons")
    new = wait_for(lambda: [data for data in fired("a") if data["version"] == 22], "the new code")
    assert new[0]["calls"] == 1
    assert (minion.root / "closed").read_text() == "a v1\n"


def test_jobs_switch_the_pillars_beacons_and_a_refresh_does_not_undo_that(minion, fired):
    beacons = {"a": clock(), "b": clock(), "once": clock(None, {"run_once": True})}
    set_pillar(minion, beacons=beacons)
    wait_for_more(fired, "a")

    def enabled():
        return [name for name, beacon in status(minion).items() if beacon["enabled"]]

    assert minion.ask("beacons.disable_beacon", "a")["result"]
    minion.ask("saltutil.refresh_pillar", wait=True)
    wait_for(lambda: enabled() == ["b"], "the others to be disabled")
    wait_for_more(fired, "b")
    assert {"enabled": False} in minion.ask("beacons.list", return_yaml=False)["a"]
    assert minion.ask("beacons.enable_beacon", "a")["result"]
    wait_for_more(fired, "a")
    assert len(fired("once")) == 1
    assert fired("a")[-1]["calls"] < fired("b")[-1]["calls"]

    assert minion.ask("beacons.disable")["result"]
    minion.ask("saltutil.refresh_pillar", wait=True)
    wait_for(lambda: enabled() == [], "all to be disabled")
    set_pillar(minion, beacons={**beacons, "enabled": False})
    assert minion.ask("beacons.enable")["result"]
    wait_for(lambda: enabled() == ["a", "b"], "all to be enabled")
    wait_for_more(fired, "b")
    assert not (minion.root / "closed").exists()


def test_merging_runs_both_sources_and_the_pillar_wins_a_name(minion, fired):
    set_pillar(minion, beacons={})
    for name in ("added", "both"):
        assert minion.ask("beacons.add", name, clock("config"))["result"]
    wait_for_more(fired, "both")
    set_pillar(minion, beacons={"both": clock("pillar")})
    wait_for(lambda: fired("both")[-1]["from"] == "pillar", "the pillar's beacon")
    wait_for_more(fired, "added")
    assert minion.ask("beacons.list", return_yaml=False)["both"] == clock("pillar")
    assert "beacons_hidden" not in [f["check"] for f in minion.ask("hotpath.doctor")["findings"]]
    assert minion.ask("beacons.delete", "added")["result"]
    closed = minion.root / "closed"
    wait_for(lambda: "added" in closed.read_text(), "the deleted beacon to be closed")
    assert [line.split()[0] for line in closed.read_text().splitlines()] == ["both", "added"]


def test_the_doctor_names_each_beacon_that_watches_nothing(minion, scratch):
    def inotify(files):
        return [{"beacon_module": "inotify"}, {"files": files}]

    (scratch / "here").touch()
    fine = {str(scratch / "here"): {}, str(scratch / "her*"): {}}
    beacons = {
        "fine": inotify(fine),
        "typo": inotify({str(scratch): {"mask": ["modfy"]}}),
        "partly": inotify({**fine, "relative": {}, str(scratch / "gone"): {}}),
        "empty": inotify({}),
        "load": [{"averages": {"1m": [0.0, 2.0]}}],
        "memusage": [],
        "log": [{"file": str(scratch / "her*")}],
        "unknown": [],
        "off": [{"beacon_module": "unknown"}, {"enabled": False}],
    }
    expected = [
        ("serious", "beacon_failing", "load", "KeyError: '5m'"),
        ("serious", "beacon_invalid", "memusage", "requires percent"),
        ("serious", "beacon_invalid", "typo", "modfy"),
        ("serious", "beacon_invalid", "unknown", "is not available"),
        ("serious", "beacon_path_skipped", "partly", "relative"),
        ("warning", "beacon_path_missing", "empty", "no path"),
        ("warning", "beacon_path_missing", "log", "her*"),
        ("warning", "beacon_path_missing", "partly", "gone"),
    ]

    def findings():
        found = minion.ask("hotpath.doctor")["findings"]
        return sorted(
            (f["severity"], f["check"], f["message"].split()[2], f["message"])
            for f in found
            if f["check"].startswith("beacon_")
        )

    set_pillar(minion, beacons=beacons)
    wait_for(lambda: "paths" in status(minion).get("partly", {}), "a tick")
    found = wait_for(lambda: len(seen := findings()) >= len(expected) and seen, "the findings")
    assert [finding[:3] for finding in found] == [finding[:3] for finding in expected]
    assert all(want[3] in got[3] for want, got in zip(expected, found))
    shown = status(minion)
    assert set(shown) == set(beacons)
    assert shown["partly"]["missing_paths"] == [str(scratch / "gone")]
    assert 'beacon="load"' in minion.ask("hotpath.metrics")

    set_pillar(minion, beacons={"typo": inotify(fine)})
    wait_for(lambda: findings() == [], "the findings to end")
