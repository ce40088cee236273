"""Floods on a real master: their order, and what they do to a listener that falls behind."""

import contextlib
import itertools
import os
import select
import signal
import socket
import time

import pytest

from saltext.hotpath._core import compat
from saltext.hotpath._events import writer
from tests.integration.events.support import running
from tests.support import bus
from tests.support.daemons import scratch_folder
from tests.support.ports import free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

#: A reaction that logs the number of its event.
REACTION = "{% do salt.file.append(opts.root_dir ~ '/reacted', data.number | string) %}{}"
#: Salt's limit on a listener's backlog, and a lag of over half of it. Salt 3006 counts only bytes.
LIMIT, RISKY_LAG = (
    ({"pub_server_write_queue_size": 2_000}, {"events": 1_200})
    if compat.runs_on_asyncio()
    else ({"ipc_write_buffer": 8_000_000}, {"megabytes": 6})
)


@pytest.fixture(scope="module")
def site():
    with scratch_folder() as root:
        (root / "react.sls").write_text(REACTION)
        reactor = [{"test/react": [str(root / "react.sls")]}]
        with running(root, hotpath=True, worker_threads=2, reactor=reactor, **LIMIT) as site:
            yield site


def wait_for_direct_writes(site):
    before = site.reported().get("written_directly", 0)

    def has_grown():
        site.fire("test/probe", range(100))
        return site.reported().get("written_directly", 0) >= before + 100

    wait_for(has_grown, "direct writes", interval=0.2)


def test_a_batch_waits_for_the_publisher_but_not_for_ever(site):
    """Without that wait, the next batch could overtake it through another worker."""
    publisher, tags = site.publisher(), (f"test/held/{number}/" for number in itertools.count())

    def has_waited():
        """A batch does not wait if a listener happens to be behind, since Salt then writes it."""
        tag, began = next(tags), time.monotonic()
        publisher.send_signal(signal.SIGSTOP)
        try:
            site.fire(tag, range(70))
        finally:
            publisher.send_signal(signal.SIGCONT)
        seconds = time.monotonic() - began
        wait_for(lambda: site.numbers(tag) == list(range(70)), "the events")
        return seconds >= writer.MAX_WAIT

    wait_for(has_waited, "a batch that waits")


def test_the_reactor_misses_nothing(site):
    reacted = site.master.root / "reacted"
    reacted.touch()
    wait_for(
        lambda: site.reported() and (site.master.root / "s/hotpath-master/reactor.json").exists(),
        "the reactor",
    )
    events = [
        {"tag": "test/other" if number % 100 else "test/react", "data": {"number": number}}
        for number in range(1500)
    ]
    site.ask("_minion_event", events=events)
    expected = [str(number) for number in range(0, 1500, 100)]
    wait_for(lambda: reacted.read_text().split() == expected, "the reactions")


def next_report(site):
    """Return a report that is newer than this call."""
    for _ in range(2):  # The first may have been under way.
        old = site.reported()
        site.flush()
        wait_for(lambda old=old: site.reported() != old, "a report")
    return site.reported()


@contextlib.contextmanager
def lagging_listener(site, *, megabytes=1, events=0):
    """Yield the socket of a listener that is about that far behind."""
    with bus.connect(site.master) as listener:
        wait_for(lambda: site.flush() or select.select([listener], [], [], 0)[0], "its first event")
        for _ in range(megabytes):
            site.ask("_minion_event", tag="test/large", data={"text": "x" * 1_000_000})
        site.fire("test/small", range(events))
        yield listener


def test_salt_sets_the_pace_while_a_listener_is_behind(site):
    wait_for_direct_writes(site)
    with lagging_listener(site):
        before = next_report(site)
        assert os.getpid() in [listener["pid"] for listener in before["slow_listeners"]]
        site.fire("test/paced", range(200))
        wait_for(lambda: site.numbers("test/paced") == list(range(200)), "the events")
        assert next_report(site)["written_directly"] == before["written_directly"]
    wait_for_direct_writes(site)


def test_a_batch_waits_for_a_listener_that_is_halfway_to_being_dropped(site):
    """Salt's write alone may outrun the listener, since the other parts leave it more CPU."""

    def has_waited():
        """A listener does not count if a busy machine keeps it from reading for ten seconds."""
        with lagging_listener(site, **RISKY_LAG) as listener:
            before = next_report(site)["wait_seconds"]
            listener.recv(300_000, socket.MSG_WAITALL)
            site.fire("test/held", range(100))
            return next_report(site)["wait_seconds"] - before >= 99 * writer.WAIT_AT_RISK

    wait_for(has_waited, "a batch that waits")


def test_a_bus_over_tcp(scratch):
    names = ("pub_port", "pull_port", "publish_pull", "workers")
    ports = {f"tcp_master_{name}": free_port() for name in names}
    with running(scratch, hotpath=["events"], worker_threads=1, ipc_mode="tcp", **ports) as site:
        wait_for_direct_writes(site)
        site.fire("test/tcp", range(200))
        wait_for(lambda: site.numbers("test/tcp") == list(range(200)), "the events")
