"""Beacon events through restarts of a real minion, and outages of its masters."""

import os
import shutil

import pytest

from tests.support.beacons import Reported
from tests.support.daemons import Master, Minion
from tests.support.events import ORDERED
from tests.support.restarts import is_saved, journal_file, terminate
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

#: By default Salt 3006.6 resends a batch that the master has not answered in 5 seconds.
NO_EARLY_RETRIES = {"return_retry_timer": 60, "return_retry_timer_max": 60}


@pytest.fixture
def watched(scratch):
    (scratch / "watched").mkdir()
    return scratch / "watched"


def create(folder, names):
    for name in names:
        os.mknod(folder / name)
    return names


def watching(folder, module="inotify"):
    return {"files": [{"beacon_module": module}, {"files": {str(folder): {"mask": ["create"]}}}]}


def test_a_stop_in_a_burst_loses_nothing_and_a_kill_marks_the_gap(stock_master, scratch, watched):
    beacons = watching(watched, "hotpath_inotify")
    minion = Minion(scratch / "restarted", stock_master, beacons=beacons, **NO_EARLY_RETRIES)
    with minion, Reported(stock_master, minion, watched) as reported:
        # A minion that answers jobs has started its beacons.
        assert minion.ask("test.ping")
        names = create(watched, [str(number) for number in range(1500)])
        wait_for(reported.names, "the first batch")
        names += create(watched, ["last"])
        terminate(minion)
        minion.start()
        # On a stalled machine, the stop does not wait for the last reply.
        assert list(dict.fromkeys(reported.flush())) == names

        minion.stop()
        minion.start()
        assert reported.flush()[-1] == watched.name
        assert not journal_file(minion.opts).stat().st_mode & 0o077


def test_any_master_that_is_up_gets_the_events(scratch, watched):
    second = Master(scratch / "second", interface="127.0.0.2", **ORDERED)
    ports = {key: second.config[key] for key in ("ret_port", "publish_port")}
    first = Master(scratch / "first", **ports, **ORDERED)
    minion = Minion(
        scratch / "torn",
        second,
        hotpath=["beacons"],
        beacons=watching(watched),
        acceptance_wait_time=1,
        auth_timeout=5,
    )
    minion.configure(master=["127.0.0.1", "127.0.0.2"])
    try:
        second.start()
        minion.start()
        with Reported(second, minion, watched) as at_second:
            at_second.flush()
            assert minion.ask("beacons.add", "added", watching(scratch / "added")["files"])[
                "result"
            ]

            shutil.copytree(second.root / "pki", first.root / "pki")
            first.start()
            with Reported(first, minion, watched) as at_first:
                at_first.flush()
                create(watched, ["both"])
                assert "both" in at_first.flush()
                assert "both" in at_second.flush()
                assert "added" in first.ask(minion.id, "beacons.list")[minion.id]

            first.stop()
            names = create(watched, ["one"])
            assert set(names) <= set(at_second.flush())

        second.stop()
        create(watched, ["unheard"])
        wait_for(lambda: is_saved(minion.opts, "unheard"), "the journal")
        terminate(minion)
        second.start()
        with Reported(second, minion, watched) as at_second:
            minion.start()
            assert "unheard" in at_second.flush()
    finally:
        for daemon in (minion, first, second):
            daemon.stop()
