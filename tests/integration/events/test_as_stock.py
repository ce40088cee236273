"""The same requests to a stock master and to ours give the same frames and the same job cache."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest
import salt.payload
import salt.utils.event
import salt.utils.jid

from tests.integration.events.support import running
from tests.support.bus import BusRecorder
from tests.support.daemons import scratch_folder
from tests.support.waiting import wait_for

STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}")
#: The stamp, and the time of a request, which Salt leaves in what it makes from the request.
TIMES = re.compile(STAMP.pattern + rb"|\xa2ts\xce.{4}", re.DOTALL)
MAX_EVENT_SIZE = 600_000


@pytest.fixture(scope="module")
def sites():
    # Salt would take a job that a test is still making, or has made old, for an expired one.
    config = {"worker_threads": 1, "max_event_size": MAX_EVENT_SIZE, "keep_jobs_seconds": 0}
    with (
        scratch_folder() as root,
        running(root / "stock", **config) as stock,
        running(root / "ours", hotpath=["events"], **config) as ours,
    ):
        yield stock, ours


def comparable(site, data):
    """Remove the times from `data`, and the minion's token, which older Salts leave in a load."""
    return TIMES.sub(b"", data.replace(site.fleet.token, b""))


def frames_of(site, work, prefix):
    """Return the reply to `work` and the frames that it causes, with their stamps blanked."""
    # One stamp in a million falls on a whole second, and has no fraction. Its frame is shorter.
    for _ in range(2):
        with BusRecorder(site.master) as site.bus:
            reply = work(site)
            site.flush()
            frames = [frame for frame in site.bus.frames() if prefix.encode() in frame]
        if all(map(STAMP.search, frames)):
            return reply, [comparable(site, frame) for frame in frames]
    raise AssertionError("An event has no stamp.")


def assert_alike(sites, work, count, prefix="test/"):
    stock, ours = (frames_of(site, work, prefix) for site in sites)
    assert len(stock[1]) == count
    assert ours == stock


@pytest.mark.parametrize("count", [1, 2, 64, 65, 200])
def test_a_batch_gives_the_same_frames(sites, count):
    chance = random.Random(count)
    values = [None, 1.5, -(2**40), "é\n\n", b"\xff\x00", [], {"a": [{}]}, "x" * 5000]
    events = [
        {"tag": f"test/{chance.choice('aaaé')}/{number}", "data": {"value": chance.choice(values)}}
        for number in range(count)
    ]
    assert_alike(sites, lambda site: site.ask("_minion_event", events=events), count)


def test_the_publisher_keeps_the_same_events_to_itself(sites):
    def work(site):
        with salt.utils.event.get_event("master", opts=site.master.opts, listen=False) as bus:
            for tag in ("test/first", "cluster/peer/test/", "test/last"):
                bus.fire_event({}, tag)
        wait_for(lambda: site.bus.count("test/last"), "the last event")

    stock, ours = (frames_of(site, work, "test/") for site in sites)
    assert ours == stock


def test_a_syndics_events_are_fired_under_both_tags(sites):
    events = [{"tag": f"test/{number}", "data": {}} for number in range(40)]
    assert_alike(sites, lambda site: site.ask("_minion_event", events=events, pretag="up"), 80)


@pytest.mark.parametrize("size", [MAX_EVENT_SIZE - 1000, MAX_EVENT_SIZE + 1000])
def test_large_events_are_whole_or_trimmed_alike(sites, size):
    events = [{"tag": "test/large", "data": {"text": "x" * length}} for length in (1, size, 1)]

    def work(site):
        site.ask("_minion_event", tag="test/single", data={"text": "x" * size})
        return site.ask("_minion_event", events=events)

    assert_alike(sites, work, 4)


@pytest.mark.parametrize("bad", [{"tag": "", "data": {}}, {"tag": "test/", "data": 1}, {}])
def test_the_events_before_a_bad_one_are_fired(sites, bad):
    good = [{"tag": "test/good", "data": {}}] * 70
    assert_alike(sites, lambda site: site.ask("_minion_event", events=[*good, bad, *good]), 70)


def test_the_status_counts_the_direct_writes(sites):
    _, ours = sites

    def has_grown():
        ours.fire("test/", range(10))
        return ours.reported().get("written_directly", 0) >= 10

    wait_for(has_grown, "direct writes", interval=0.2)
    status = ours.master.run("hotpath.status")
    assert status["parts"]["events"] == {"state": "on", "serving": True}
    assert status["events"]["published"] >= 10
    assert status["events"]["written_directly"] >= 10


class Job:
    """A job in the cache of one master, as if it had been published."""

    def __init__(self, site, jid):
        self.site, self.jid = site, jid
        jobs = f"{site.master.config['cachedir']}/jobs"
        self.folder = Path(salt.utils.jid.jid_dir(jid, jobs, "sha256"))
        self.folder.mkdir(parents=True)
        self.write(".load.p", {"fun": "test.ping", "jid": jid, "tgt": "*"})
        self.write(".minions.p", ["web"])

    def write(self, name, value):
        (self.folder / name).write_bytes(salt.payload.dumps(value))

    def answer(self):
        """Send a return, and list the cache. The return is then removed, so that it can repeat."""
        self.site.ask("_return", jid=self.jid, fun="test.ping", retcode=0, **{"return": True})
        files = {
            str(path.relative_to(self.folder)): comparable(self.site, path.read_bytes())
            for path in self.folder.rglob("*")
            if path.is_file()
        }
        shutil.rmtree(self.folder / "web", ignore_errors=True)
        return files


CHANGES = {
    "nothing": lambda job: None,
    "expired": lambda job: shutil.rmtree(job.folder),
    "load removed": lambda job: (job.folder / ".load.p").unlink(),
    "load emptied": lambda job: [job.write(".load.p", {}), job.write(".minions.p", [])],
    "load corrupt": lambda job: (job.folder / ".load.p").write_bytes(b"\xc1"),
    "nocache": lambda job: (job.folder / "nocache").touch(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_returns_leave_the_same_job_cache(sites, change):
    def history(site):
        job = Job(site, f"202601010000000000{list(CHANGES).index(change):02}")
        before = [job.answer(), job.answer()]
        assert "web/return.p" in before[1]
        CHANGES[change](job)
        return [*before, job.answer()]

    stock, ours = map(history, sites)
    assert ours == stock


def test_each_return_puts_off_the_expiry_of_its_job(sites):
    for site in sites:
        job = Job(site, "20260102000000000000")
        job.answer()
        os.utime(job.folder / "jid", (1, 1))
        job.answer()
        assert (job.folder / "jid").stat().st_mtime > 1


def test_only_the_first_return_reads_the_list_of_minions(sites):
    def reads_it_again(site):
        job = Job(site, "20260103000000000000")
        job.answer()
        # Salt's read of this list fails, and the return is then not stored.
        (job.folder / ".minions.p").unlink()
        (job.folder / ".minions.p").mkdir()
        return "web/return.p" not in job.answer()

    assert list(map(reads_it_again, sites)) == [True, False]


def test_a_restart_of_the_bus_costs_the_same_events(sites):
    def after_restart(site):
        site.fire("test/before", range(3))
        first = site.publisher()
        first.kill()
        wait_for(lambda: site.publisher() not in (None, first), "a new publisher", interval=0.2)
        with BusRecorder(site.master) as site.bus:
            replies = [site.fire("test/after", range(start, start + 3)) for start in (0, 3, 6)]
            site.flush()
            return replies, site.numbers("test/after")

    stock, ours = map(after_restart, sites)
    assert ours == stock
    assert stock[1][-3:] == [6, 7, 8]
