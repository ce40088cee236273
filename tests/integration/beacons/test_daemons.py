"""Our beacons in a real minion, as its master sees them."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import yaml

from tests.faults import leaky_refresh
from tests.support.beacons import Reported, deep_directory, exchange, inotify_descriptors
from tests.support.daemons import Master, Minion, Proxy, scratch_folder
from tests.support.events import ORDERED
from tests.support.restarts import service_module
from tests.support.waiting import wait_for

#: By default Salt resends a return, and on 3006.6 a batch, that the master has not answered in 5
#: seconds.
NO_EARLY_RETRIES = {"return_retry_timer": 60, "return_retry_timer_max": 60}


def test_refreshes_make_stock_leak_handles_and_lose_events(stock_master, scratch):
    measured = leaky_refresh.play_under(stock_master, scratch, False, print)
    assert measured[leaky_refresh.HANDLES] > 1
    assert measured[leaky_refresh.LOST] > 0


@pytest.fixture(scope="module")
def running_minion(stock_master):
    config = {"hotpath": True, **NO_EARLY_RETRIES}
    with scratch_folder() as folder, Minion(folder / "watcher", stock_master, **config) as minion:
        yield minion


@pytest.fixture
def minion(running_minion):
    """A minion with no beacons. After each test, it must close their inotify descriptors."""
    yield running_minion
    running_minion.master.set_pillar(running_minion, {})
    running_minion.ask("saltutil.refresh_pillar")
    running_minion.ask("beacons.reset")
    wait_for_descriptors(running_minion, 0)


@pytest.fixture
def reported(minion, scratch):
    with Reported(minion.master, minion, scratch) as files:
        yield files


def wait_for_descriptors(minion, count):
    pid = minion.loop_pid
    wait_for(lambda: len(inotify_descriptors(pid)) == count, f"{count} descriptors")


def create_beacon(folder, *settings):
    return [{"files": {str(folder): {"mask": ["create"]}}}, *settings]


@pytest.mark.parametrize("place", ["config", "pillar"])
def test_no_kind_of_refresh_leaks_loses_or_repeats(minion, reported, scratch, place):
    if place == "pillar":
        minion.master.set_pillar(minion, {"beacons": {"inotify": create_beacon(scratch)}})
        minion.ask("saltutil.refresh_pillar")
    else:
        assert minion.ask("beacons.add", "inotify", create_beacon(scratch))["result"]
    reported.flush()
    descriptors = inotify_descriptors(minion.loop_pid)

    refreshes = ["refresh_beacons", "refresh_pillar", "refresh_grains", "sync_all"]
    refreshes = [*(f"saltutil.{name}" for name in refreshes), "state.highstate"]
    for function in refreshes:
        (scratch / function).touch()
        minion.ask(function)
    with minion.bus() as bus:
        for number in range(1000):
            bus.fire_event({}, "beacons_refresh")
            (scratch / str(number)).touch()
    assert reported.flush() == [*refreshes, *map(str, range(1000))]
    assert inotify_descriptors(minion.loop_pid) == descriptors
    assert len(descriptors) == 1


def test_status_shows_the_daemons_beacons_and_a_job_inherits_no_descriptor(
    minion, reported, scratch
):
    minion.ask("beacons.add", "inotify", create_beacon(scratch))
    reported.flush()
    beacon = {"module": "inotify", "enabled": True, "paths": [str(scratch)]}
    for status in (minion.ask("hotpath.status"), minion.call("--local", "hotpath.status")):
        assert list(status["beacons"]) == ["inotify"]
        assert status["beacons"]["inotify"].items() >= beacon.items()

    held = minion.ask("cmd.run", "echo $PPID; ls -l /proc/$PPID/fd", python_shell=True)
    assert int(held.split()[0]) != minion.loop_pid
    assert "->" in held
    assert "inotify" not in held

    minion.ask("beacons.delete", "inotify")
    wait_for_descriptors(minion, 0)
    wait_for(lambda: minion.ask("hotpath.status")["beacons"] == {}, "the status to follow")


@pytest.mark.oldest_and_newest
def test_a_state_run_drops_its_own_changes_and_no_others(minion, reported, scratch):
    settings = {"disable_during_state_run": True}, {"interval": 3}
    minion.ask("beacons.add", "inotify", create_beacon(scratch, *settings))
    reported.flush()
    (scratch / "before").touch()
    minion.ask("state.single", "file.touch", name=str(scratch / "during"))
    wait_for(lambda: not os.listdir(minion.root / "cache" / "proc"), "the job to end")
    (scratch / "after").touch()
    assert (scratch / "during").exists()
    assert reported.flush() == ["before", "after"]


@pytest.mark.oldest_and_newest
def test_a_burst_of_several_ticks_arrives_in_order_while_pings_are_answered(
    minion, reported, scratch
):
    minion.ask("beacons.add", "inotify", create_beacon(scratch))
    names = [str(number) for number in range(2200)]
    for name in names:
        os.mknod(scratch / name)
    assert minion.ask("test.ping")
    assert reported.flush() == names


@pytest.mark.oldest_and_newest
def test_releases_that_are_exchanged_back_to_back_stay_watched(minion, reported, scratch):
    for name in ("current/one", "v2/two", "v3/three"):
        (scratch / name).mkdir(parents=True)
    files = {str(scratch): {"mask": ["create"], "recurse": True, "auto_add": True}}
    minion.ask("beacons.add", "inotify", [{"files": files}])
    reported.flush()
    loop = psutil.Process(minion.loop_pid)
    (descriptor,) = inotify_descriptors(loop.pid)
    watches = Path(f"/proc/{loop.pid}/fdinfo/{descriptor}")
    watches_before, memory_before = watches.read_text(), loop.memory_info().rss

    loop.suspend()
    try:
        wait_for(lambda: loop.status() == psutil.STATUS_STOPPED, "the minion to stop")
        exchange(scratch / "v2", scratch / "current")
        (scratch / "v2").rename(scratch / "current" / "previous")
        exchange(scratch / "v3", scratch / "current")
    finally:
        loop.resume()

    assert reported.flush() == []
    probes = [Path(folder, "probe") for folder, _, _ in os.walk(scratch)]
    assert scratch / "v3/previous/one/probe" in probes
    for probe in probes:
        probe.touch()
    reported.flush()
    assert [path for path in reported.paths() if path.name == "probe"] == probes
    assert watches.read_text() == watches_before
    assert loop.memory_info().rss < memory_before + 50 * 2**20


@pytest.mark.oldest_and_newest
def test_an_event_with_a_path_of_70_kb_arrives_and_so_do_later_ones(minion, reported, scratch):
    files = {str(scratch): {"mask": ["create"], "auto_add": True, "exclude": ["*-dir"]}}
    minion.ask("beacons.add", "inotify", [{"files": files}])
    reported.flush()
    with deep_directory(scratch, 70_000) as (path, descriptor):
        os.mknod("deep", dir_fd=descriptor)
        wait_for(lambda: path / "deep" in reported.paths(), "the long path")
        assert reported.flush() == ["deep"]


@pytest.mark.oldest_and_newest
def test_a_proxy_minion_keeps_its_watch_through_refreshes(stock_master, scratch):
    watched = scratch / "watched"
    watched.mkdir()
    config = {"hotpath": True, "beacons": {"inotify": create_beacon(watched)}, **NO_EARLY_RETRIES}
    proxy = Proxy(scratch / "device", stock_master, **config)
    with proxy, Reported(stock_master, proxy, watched) as reported:
        reported.flush()
        (descriptor,) = inotify_descriptors(proxy.process.pid)
        refreshes = ["saltutil.refresh_beacons", "saltutil.refresh_pillar"]
        for function in refreshes:
            (watched / function).touch()
            proxy.ask(function)
        assert reported.flush() == refreshes
        assert inotify_descriptors(proxy.process.pid) == [descriptor]
        assert proxy.ask("hotpath.status")["beacons"]["inotify"]["paths"] == [str(watched)]


@pytest.fixture(scope="module")
def reacting_master():
    """Answers each event of a service beacon with a highstate."""
    with scratch_folder() as folder:
        reaction = {"tgt": "{{ data.id }}"}
        (folder / "react.sls").write_text(
            yaml.dump({"heal": {"local.state.highstate": [reaction]}})
        )
        reactor = [{"salt/beacon/*/service/web": [str(folder / "react.sls")]}]
        with Master(folder / "master", reactor=reactor, **ORDERED) as master:
            (master.states / "top.sls").write_text("base: {'*': [nothing]}")
            (master.states / "nothing.sls").write_text("nothing: test.nop")
            yield master


@pytest.mark.parametrize("hotpath", [False, True])
@pytest.mark.oldest_and_newest
def test_only_stock_loops_from_service_event_to_highstate(reacting_master, scratch, hotpath):
    services = {"web": {"onchangeonly": True, "emitatstartup": True}, "clock": {}}
    minion = Minion(
        scratch / f"looping-{hotpath}",
        reacting_master,
        hotpath=hotpath,
        **service_module(scratch),
        beacons={"service": [{"services": services}]},
        **NO_EARLY_RETRIES,
    )
    with reacting_master.events() as events, minion:

        def highstates():
            returns = [data for tag, data in events.seen("salt/job/") if tag.endswith(minion.id)]
            return sum(data["fun"] == "state.highstate" for data in returns)

        def ticks():
            return len(events.seen(f"salt/beacon/{minion.id}/service/clock"))

        wait_for(highstates, "the first highstate")
        if hotpath:
            later = ticks() + 4
            wait_for(lambda: ticks() >= later, "more ticks")
            assert len(events.seen(f"salt/beacon/{minion.id}/service/web")) == highstates() == 1
        else:
            wait_for(lambda: highstates() > 1, "a second highstate")


def test_changes_made_while_the_master_is_frozen_arrive_in_order(reacting_master, scratch):
    watched = scratch / "watched"
    watched.mkdir()
    minion = Minion(
        scratch / "cut-off",
        reacting_master,
        hotpath=True,
        beacons={"inotify": create_beacon(watched)},
        # These make Salt 3006.6 give up on a batch quickly. Later ones always wait a minute.
        return_retry_timer=1,
        return_retry_timer_max=1,
        return_retry_tries=1,
        log_level_logfile="trace",
    )
    with minion, Reported(reacting_master, minion, watched) as reported:
        reported.flush()
        reacting_master.signal(signal.SIGSTOP)
        try:
            for name in "abcd":
                ticks = minion.log().count("Beacon processing")
                (watched / name).touch()
                wait_for(lambda n=ticks: minion.log().count("Beacon processing") > n, "a tick")
        finally:
            reacting_master.signal(signal.SIGCONT)
        assert list(dict.fromkeys(reported.flush())) == list("abcd")
