"""What a beacon event and a job return cost a real master, and a highstate a real minion.

Usage: python -m tests.bench.events [ROUNDS [ROW ...]], where a row is event, return or highstate.

Each side has ``hotpath: true`` or no such key. Both run at once, and take turns at the work.
"""

import contextlib
import os
import shutil
import sys
import time

import salt.client
import salt.version

from tests.bench import cpu
from tests.bench.table import OURS, SIDES, Table
from tests.support.beacons import Reported
from tests.support.bus import BusRecorder
from tests.support.daemons import Master, Minion, is_alive, scratch_folder
from tests.support.fleet import Fleet
from tests.support.waiting import wait_for

EVENTS, MINIONS, RETURNS, FILES = 3_000, 1_000, 200, 300

EVENT = "A beacon event: master"
RETURN = f"A job return among {MINIONS:,} minions: master"
HIGHSTATE = f"A {FILES}-file highstate that changes nothing: minion"
#: Earlier Salts parse a minion's key only once by themselves.
TARGETS = {
    EVENT: 5,
    RETURN: 1.8,
    HIGHSTATE: 1.4 if salt.version.__version_info__[0] > 3007 else None,
}


def settle(master):
    """Wait until the master is nearly idle: its listeners may still be reading."""
    wait_for(lambda: cpu.seconds(master, lambda: time.sleep(0.2)) < 0.01, "an idle master", 120)


@contextlib.contextmanager
def beacon_events(root, master):
    """Yield a measure of file events, which come from a minion with our beacon on both sides."""
    watched = root / "watched"
    watched.mkdir()
    beacons = {"inotify": [{"files": {str(watched): {"mask": ["create"]}}}]}

    def measure(number):
        def flood():
            for file in range(EVENTS):
                os.mknod(watched / f"{number}-{file}.new")
            wait_for(lambda: bus.count(".new") == EVENTS, "the events", 120, interval=0.2)
            settle(master)

        with BusRecorder(master) as bus:
            return cpu.seconds(master, flood) / EVENTS

    with Minion(root / "watcher", master, hotpath=True, beacons=beacons) as minion:
        with Reported(master, minion, watched) as reported:
            reported.flush()
        yield measure


@contextlib.contextmanager
def job_returns(root, master):
    """Yield a measure of the returns of some of a job's simulated minions."""
    names = [f"web{number:04}.example.org" for number in range(MINIONS)]

    def measure(number):
        with salt.client.LocalClient(mopts=master.opts) as client:
            job = client.run_job("web*", "test.ping")
        assert len(job["minions"]) == MINIONS
        result = {"jid": job["jid"], "fun": "test.ping", "fun_args": [], "return": True}
        requests = [one.request("_return", retcode=0, success=True, **result) for one in members]

        def send():
            for socket, request in zip(sockets, requests):
                socket.send_multipart([b"", request])
            for socket in sockets:
                socket.recv_multipart()
            settle(master)

        settle(master)
        seconds = cpu.seconds(master, send)
        stored = list(master.root.glob("cache/jobs/*/*/web*/return.p"))
        assert len(stored) == (number + 1) * RETURNS
        return seconds / RETURNS

    with Fleet(root / "fleet", master) as fleet:
        for name in names:
            shutil.copy(root / "fleet/pki/minion.pub", master.root / "pki/minions" / name)
        members = [fleet.sign_in(name) for name in names[:RETURNS]]
        sockets = [fleet.connect() for _ in members]
        yield measure


@contextlib.contextmanager
def highstates(root, master):
    """Yield a measure of a highstate, on a minion that has the master's ``hotpath`` key."""
    states = ""
    for number in range(FILES):
        (master.states / f"{number}.conf").write_text(f"number = {number}\n" * 50)
        states += f"{root}/out/{number}:\n"
        states += f"  file.managed: [source: 'salt://{number}.conf', makedirs: true]\n"
    (master.states / "files.sls").write_text(states)
    (master.states / "top.sls").write_text("base: {'*': [files]}")

    def used():
        """Return the CPU seconds of the minion, with the jobs that have ended or still run."""
        wait_for(lambda: not any(map(is_alive, minion.processes()[2:])), "the jobs to end")
        return cpu.with_ended_children(minion)

    def measure(number):
        before = used()
        outcomes = minion.ask("state.highstate", timeout=600).values()
        changes = [(state["result"], bool(state["changes"])) for state in outcomes]
        assert changes == [(True, number == 0)] * FILES
        return used() - before

    with Minion(root / "minion", master, hotpath=master.config["hotpath"]) as minion:
        yield measure


ROWS = {
    "event": (EVENT, beacon_events),
    "return": (RETURN, job_returns),
    "highstate": (HIGHSTATE, highstates),
}


def main(rounds=3, *names):
    rows = [ROWS[name] for name in names or ROWS]
    title = f"Events, returns and highstates on Salt {salt.version.__version__}"
    table = Table(title, {work: TARGETS[work] for work, _ in rows})
    with scratch_folder() as scratch, contextlib.ExitStack() as running:
        masters = {
            side: running.enter_context(
                Master(scratch / side / "master", hotpath=side == OURS, worker_threads=5)
            )
            for side in SIDES
        }
        for work, set_up in rows:
            print(work, file=sys.stderr, flush=True)
            with contextlib.ExitStack() as stack:
                measures = {
                    side: stack.enter_context(set_up(scratch / side, master))
                    for side, master in masters.items()
                }
                for number in range(int(rounds) + 1):
                    for side, measure in measures.items():
                        settle(masters[side])
                        seconds = measure(number)
                        if number:  # The first round warms up.
                            table.record(work, side, seconds)
    table.print()


if __name__ == "__main__":
    main(*sys.argv[1:])
