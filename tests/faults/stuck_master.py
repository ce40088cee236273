"""A master hangs while it renders a new minion's pillar.

Salt 3006.6's minion then logs tracebacks as fast as it can, and never connects.
"""

import contextlib
import shlex
import signal
import time

from tests.support.daemons import Master, Minion
from tests.support.waiting import wait_for

LINES = "Log lines a second behind a stuck master"
CPU = "Minion's CPU behind a stuck master (%)"
RECOVERED = "Minion comes up when the master recovers"
#: More log lines a second than this count as a log storm.
STORM_LINES = 1000

_FAILED_ATTEMPT = b"Error while bringing up minion"
_WATCH_SECONDS = 3


def play(folder, hotpath, progress):
    progress("starting a master")
    with Master(folder / "master", ext_pillar=slow_pillar(folder / "master")) as master:
        return stall(master, folder, hotpath, progress)


def slow_pillar(root):
    """Return an ``ext_pillar`` that hangs while the file ``hold`` is in the master's `root`."""
    script = f"cd {shlex.quote(str(root))}; while test -e hold; do touch held; sleep 0.1; done"
    return [{"cmd_json": shlex.join(["sh", "-c", f"{script}; echo {{}}"])}]


def stall(master, folder, hotpath, progress):
    """Run the scenario with a `master` that is already up and has `slow_pillar`."""
    minion = Minion(
        folder / "minion",
        master,
        id=f"early-{hotpath}".lower(),
        hotpath=hotpath,
        log_level="quiet",
        mine_enabled=False,
        acceptance_wait_time=1,
        # By default, 3007 and later retry a sign-in for ever and log no failed attempt.
        master_tries=1,
        auth_timeout=5,
        auth_tries=1,
        request_channel_timeout=10,
        request_channel_tries=1,
    )
    with contextlib.ExitStack() as stack:
        events = stack.enter_context(master.events())
        stack.callback(minion.stop)
        with _frozen_at_the_first_pillar(master, minion, progress):
            # The first attempt fails at the pillar. The second may not get that far.
            before = _log_start(minion).count(_FAILED_ATTEMPT)
            wait_for(
                lambda: _log_start(minion).count(_FAILED_ATTEMPT) >= before + 2,
                "two attempts to fail",
                interval=0.1,
            )
            progress("watching the minion")
            lines, cpu = _watch(minion)

        progress("letting the master go on")

        def has_started():
            return events.seen(f"salt/minion/{minion.id}/start")

        # In a log storm the minion no longer tries to connect, and a long wait fills the disk.
        timeout = 3 if lines > STORM_LINES else 90
        with contextlib.suppress(TimeoutError):
            wait_for(has_started, "the minion", timeout=timeout)
        return {LINES: round(lines), CPU: round(cpu), RECOVERED: bool(has_started())}


@contextlib.contextmanager
def _frozen_at_the_first_pillar(master, minion, progress):
    hold, held = master.root / "hold", master.root / "held"
    held.unlink(missing_ok=True)
    hold.touch()
    try:
        progress("starting a minion, and freezing the master at its pillar")
        minion.spawn()
        wait_for(held.exists, "the minion to ask for its pillar")
        master.signal(signal.SIGSTOP)
        yield
    finally:
        hold.unlink()
        master.signal(signal.SIGCONT)


def _log_start(minion):
    """Return the first part of a log that may be growing by megabytes a second."""
    with minion.log_file.open("rb") as log:
        return log.read(200_000)


def _watch(minion):
    """Return the minion's log lines a second, and its share of one CPU in percent."""

    def cpu_seconds():
        return sum(minion.from_each_process(lambda process: sum(process.cpu_times()[:2])))

    with minion.log_file.open("rb") as log:
        log.seek(0, 2)
        start, cpu = time.monotonic(), cpu_seconds()
        time.sleep(_WATCH_SECONDS)
        written = log.read(minion.log_file.stat().st_size - log.tell())
        seconds, cpu = time.monotonic() - start, cpu_seconds() - cpu
    return written.count(b"\n") / seconds, 100 * cpu / seconds
