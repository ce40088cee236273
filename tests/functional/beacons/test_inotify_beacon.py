"""The inotify beacon under Salt's own `Beacon.process`."""

import os
import time
from pathlib import Path

import pytest
import salt.payload

from saltext.hotpath._beacons import registry
from tests.support.beacons import (
    TICK_TIMEOUT,
    Ticker,
    deep_directory,
    inotify_descriptors,
    state_run,
    wait_for_idle_watchers,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def beacon(path, *settings, **options):
    return [{"files": {str(path): {"mask": ["create"], **options}}}, *settings]


def touch(folder, *names):
    for name in names:
        os.mknod(folder / name)


def created(*names):
    return [("IN_CREATE", name) for name in names]


def names_in(ticks):
    return [Path(event["data"]["path"]).name for events in ticks for event in events]


def test_ordinary_changes_give_the_same_events_as_stock(ticker, watched):
    mask = [
        "attrib",
        "close_write",
        "create",
        "delete",
        "delete_self",
        "modify",
        "moved_from",
        "moved_to",
    ]
    (watched / "old").mkdir()
    (watched / "file").touch()
    files = {
        str(watched): {"mask": mask, "recurse": True, "auto_add": True},
        str(watched / "file"): {"mask": ["modify", "attrib"]},
    }
    stock, ours = (ticker({"inotify": [{"files": files}]}, hotpath=on) for on in (False, True))

    assert stock.tick() == ours.tick() == []
    for change in [
        lambda: (watched / "old" / "f").write_text("x"),
        lambda: (watched / "new").mkdir(),
        lambda: (watched / "old" / "f").rename(watched / "new" / "g"),
        lambda: (watched / "new").chmod(0o700),
        lambda: (watched / "file").write_text("x"),
        lambda: (watched / "new" / "g").unlink(),
        lambda: (watched / "new").rmdir(),
    ]:
        change()
        expected = _comparable(stock)
        assert _comparable(ours) == expected != []
    stock.salt.beacons["inotify.close"]([{"_beacon_name": "inotify"}])


def _comparable(minion):
    """One tick's events with the minion's id taken out."""
    return [repr(event).replace(minion.opts["id"], "ID") for event in minion.tick()]


def test_a_tick_includes_the_latest_change_unless_it_times_out(ticker, watched):
    minion = ticker({"inotify": beacon(watched)})
    minion.tick()
    for name in "abcde":
        touch(watched, name)
        start = time.monotonic()
        ticks = [Ticker.tick(minion)]
        if time.monotonic() - start >= TICK_TIMEOUT:
            ticks.append(minion.tick())
        assert names_in(ticks) == [name]


def test_one_beacon_needs_no_hotpath_setting(ticker, watched):
    config = {"mine": beacon(watched, {"beacon_module": "hotpath_inotify"})}
    minion = ticker(config, hotpath=None)
    minion.tick()
    touch(watched, "f")
    assert minion.tick() == [
        {
            "tag": f"salt/beacon/{minion.opts['id']}/mine/{watched}",
            "data": {"path": f"{watched}/f", "change": "IN_CREATE", "id": minion.opts["id"]},
            "beacon_name": "hotpath_inotify",
        }
    ]


def test_an_operators_own_module_keeps_the_stock_name(ticker, scratch):
    (scratch / "own").mkdir()
    (scratch / "own" / "inotify.py").write_text(
        "def validate(config): return True, ''\ndef beacon(config): return [{'own': True}]\n"
    )
    minion = ticker({"inotify": beacon(scratch)}, beacons_dirs=[str(scratch / "own")])
    assert [event["data"]["own"] for event in minion.tick()] == [True]


def test_the_module_can_be_called_by_itself(ticker, watched):
    module, before = ticker({}).salt.beacons, inotify_descriptors()
    assert module["hotpath_inotify.beacon"](beacon(watched)) == []
    wait_for_idle_watchers()
    touch(watched, "f")
    wait_for_idle_watchers()
    event = {"tag": str(watched), "path": f"{watched}/f", "change": "IN_CREATE"}
    assert module["hotpath_inotify.beacon"](beacon(watched)) == [event]
    module["hotpath_inotify.close"](beacon(watched))
    wait_for_idle_watchers()
    assert inotify_descriptors() == before


def test_a_thousand_refreshes_leak_and_lose_nothing(ticker, watched):
    before = set(inotify_descriptors())
    (watched / "sub").mkdir()
    minion = ticker({"inotify": beacon(watched, recurse=True)})
    minion.tick()
    (descriptor,) = set(inotify_descriptors()) - before
    watches = Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    # This directory would get a watch if a refresh walked the tree again.
    (watched / "late").mkdir()
    seen = minion.changes()
    for number in range(1000):
        touch(watched / "sub", str(number))
        minion.refresh()
        if number % 20 == 19:
            seen += minion.changes()
    assert seen == [("IN_CREATE|IN_ISDIR", "late"), *created(*map(str, range(1000)))]
    assert set(inotify_descriptors()) - before == {descriptor}
    assert Path(f"/proc/self/fdinfo/{descriptor}").read_text() == watches


def test_a_removed_beacon_closes_its_descriptor(ticker, watched):
    before = len(inotify_descriptors())
    minion = ticker({name: beacon(watched, {"beacon_module": "inotify"}) for name in "ab"})
    minion.tick()
    assert len(inotify_descriptors()) == before + 2
    del minion.opts["beacons"]["a"]
    minion.tick()
    assert len(inotify_descriptors()) == before + 1


def test_a_forked_child_holds_no_descriptor_and_takes_no_event(ticker, watched):
    before = inotify_descriptors()
    minion = ticker({"inotify": beacon(watched)})
    minion.tick()
    touch(watched, "f")
    child = os.fork()
    if child == 0:
        try:
            os._exit(0 if inotify_descriptors() == before and minion.tick() == [] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    touch(watched, "g")
    assert minion.changes() == created("f", "g")


def test_a_flood_arrives_in_order_and_starves_no_other_beacon(ticker, watched, scratch):
    (scratch / "calm").mkdir()
    module = {"beacon_module": "inotify"}
    minion = ticker({"flood": beacon(watched, module), "calm": beacon(scratch / "calm", module)})
    minion.tick()
    names = [str(number) for number in range(100_000)]
    for start in range(0, len(names), 10_000):
        touch(watched, *names[start : start + 10_000])
        wait_for_idle_watchers()  # Or the kernel's queue overflows on a busy machine.
    touch(scratch / "calm", "calm")
    ticks = minion.drain()
    assert "calm" in names_in(ticks[:1])
    assert [name for name in names_in(ticks) if name != "calm"] == names
    sizes = [len(salt.payload.dumps({"beacons": events})) for events in ticks]
    assert 120 * 1024 < min(sizes[:-1]) <= max(sizes) <= 128 * 1024


def test_a_full_backlog_gives_one_overflow_and_then_the_missed_changes(ticker, watched, caplog):
    minion = ticker({"inotify": beacon(watched)}, hotpath_inotify_backlog=100)
    minion.tick()
    names = [str(number) for number in range(500)]
    touch(watched, *names)
    events = [event["data"] for events in minion.drain() for event in events]
    assert [data["path"] for data in events if data["change"] == "IN_Q_OVERFLOW"] == [str(watched)]
    assert sorted(Path(data["path"]).name for data in events) == sorted([*names, "watched"])
    assert caplog.text.count("hotpath_inotify_backlog") == 1


@pytest.mark.parametrize("folder", [".", "new"])
def test_the_bound_holds_while_a_large_flat_directory_is_reported(ticker, watched, folder):
    minion = ticker({"inotify": beacon(watched, auto_add=True)}, hotpath_inotify_backlog=100)
    minion.tick()
    (watched / folder).mkdir(exist_ok=True)
    names = [str(number) for number in range(5000)]
    touch(watched / folder, *names)
    seen = []

    def has_seen_all():
        seen.extend(filter(str.isdigit, names_in([minion.tick()])))
        assert registry.for_minion(minion.opts).running["inotify"].describe()["backlog"] <= 100
        return len(seen) >= len(names)

    wait_for(has_seen_all, "every file", interval=0)
    assert sorted(seen) == sorted(names)


@pytest.mark.parametrize(
    ("length", "is_tag_whole", "warning"), [(10_000, True, ""), (70_000, False, "cuts their tags")]
)
def test_a_very_long_path_is_reported_whole(ticker, watched, caplog, length, is_tag_whole, warning):
    minion = ticker({"inotify": beacon(watched, auto_add=True, exclude=["*-dir"])})
    minion.tick()
    with deep_directory(watched, length) as (path, descriptor):
        for name in ("found by a scan", "told by the kernel"):
            os.mknod(name, dir_fd=descriptor)
            ((event,),) = minion.drain()
            assert event["data"]["path"] == str(path / name)
            tagged = Path(event["tag"].partition("/inotify/")[2])
            assert path.is_relative_to(tagged)
            assert (tagged == path) == is_tag_whole
        touch(watched, "later")
        assert minion.changes() == created("later")
    assert caplog.text.count("too long") == bool(warning)
    assert warning in caplog.text


def test_a_path_that_is_too_long_for_a_batch_is_an_overflow(ticker, watched, caplog):
    for name in ("outer", "inner"):
        (watched / name).mkdir()
    minion = ticker({"inotify": beacon(watched, recurse=True, auto_add=True, exclude=["*-dir"])})
    minion.tick()
    outer, inner = (deep_directory(watched / name, 70_000) for name in ("outer", "inner"))
    with outer as (_, outer_end), inner as (_, inner_end):
        minion.drain()
        os.rename(watched / "inner", "inner", dst_dir_fd=outer_end)
        os.mknod("deep", dir_fd=inner_end)
        os.mkdir("new-dir", dir_fd=inner_end)
        touch(watched, "later")
        ticks = minion.drain()
    overflow, later = (event["data"] for events in ticks for event in events)
    assert (overflow["change"], later["path"]) == ("IN_Q_OVERFLOW", str(watched / "later"))
    assert Path(overflow["path"]).is_relative_to(watched / "outer")
    assert registry.for_minion(minion.opts).running["inotify"].describe()["overflows"] == 1
    assert "sends IN_Q_OVERFLOW in their place" in caplog.text
    assert "bytes) and keeps trying: File name too long" in caplog.text
    assert len(caplog.text) < 10_000


def test_a_flood_does_not_starve_another_beacons_large_event(ticker, watched, scratch):
    (scratch / "flood").mkdir()
    module = {"beacon_module": "inotify"}
    large = beacon(watched, module, auto_add=True, exclude=["*-dir"])
    minion = ticker({"flood": beacon(scratch / "flood", module), "large": large})
    minion.tick()
    with deep_directory(watched, 100_000) as (_, descriptor):
        touch(scratch / "flood", *map(str, range(4000)))
        os.mknod("deep", dir_fd=descriptor)
        ticks = minion.drain()
    assert "deep" in names_in(ticks[:2])
    assert max(len(salt.payload.dumps({"beacons": events})) for events in ticks) <= 128 * 1024


def test_with_an_interval_it_watches_at_once_and_drains_on_every_tick(ticker, watched):
    minion = ticker({"inotify": beacon(watched, {"interval": 20})})
    minion.tick()
    names = [str(number) for number in range(3000)]
    touch(watched, *names)
    for _ in range(19):
        # Older Salts start the interval again.
        minion.refresh()
        assert minion.tick() == []
    first = minion.tick()
    touch(watched, "not yet due")
    assert names_in([first, *minion.drain()]) == names


def test_a_disabled_beacon_keeps_its_changes_as_stock_does(ticker, watched):
    minion = ticker({"inotify": beacon(watched)})
    minion.tick()
    minion.opts["beacons"]["inotify"].append({"enabled": False})
    touch(watched, "f")
    assert minion.tick() == []
    minion.opts["beacons"]["inotify"][-1]["enabled"] = True
    assert minion.changes() == created("f")


@pytest.mark.parametrize("ticks_in_the_run", [0, 2])
def test_a_state_run_drops_its_own_changes_and_no_others(ticker, watched, ticks_in_the_run):
    minion = ticker({"inotify": beacon(watched, {"disable_during_state_run": True})})
    minion.tick()
    touch(watched, "before")
    with state_run(minion):
        touch(watched, "during")
        for _ in range(ticks_in_the_run):
            assert minion.tick() == []
    touch(watched, "after")
    assert minion.changes() == created("before", "after")


def test_a_long_list_of_files_is_watched_when_the_first_tick_returns(ticker, watched):
    names = [str(number) for number in range(500)]
    touch(watched, *names)
    minion = ticker({"inotify": [{"files": {str(watched / name): {} for name in names}}]})
    minion.tick()
    for name in names:
        (watched / name).write_text("x")
    assert names_in(minion.drain()) == names
