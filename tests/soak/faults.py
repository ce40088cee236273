"""Fault injection: the faults, and the random schedule on which they are injected.

Each fault is a function ``(site, rng, seconds)`` that returns once the fault is over. It touches
only processes that the site started.
"""

import contextlib
import functools
import math
import signal
import subprocess
import time
from typing import NamedTuple

from tests.soak.probe import Probe, fleet_of
from tests.soak.site import BROKER_MEMORY_MB, LARGE_FILE, PROCESS_COUNTS, RECOVERY_TIMEOUT
from tests.support.daemons import is_alive
from tests.support.slow_peers import SlowPeers
from tests.support.waiting import wait_for

#: The mean number of seconds between two faults.
MEAN_INTERVAL = 25
#: The seconds that systemd gives a service to stop.
_STOP_TIMEOUT = 90
#: The speed of a slow link, in bytes a second.
_SLOW_RATE = 24_000
#: The bytes that `fill_disk` frees for a moment.
_FREED_BYTES = 100_000
#: The master updates its git remotes at least once in this many seconds.
_UPDATE_INTERVAL = 3


class FaultResult(NamedTuple):
    """What an injected fault did, for the journal."""

    what: str
    #: The minions that the fault cut off from the master.
    cut_off: tuple = ()
    #: The processes that the fault ended.
    ended: tuple = ()


def kill_worker(site, rng, _seconds):
    """Kill a worker, while it renders a pillar if possible.

    The oldest worker is spared, so that it lives long enough for a leak to show.
    """
    workers = {worker.pid: worker for worker in site.master_processes("worker")[1:]}
    victim = rng.choice(list(workers.values()))
    earlier_count = len(site.journal["rendering"])

    def rendering():
        renders = site.journal["rendering"][earlier_count:]
        return [workers[render.pid] for render in renders if render.pid in workers]

    for minion in site.minions:
        site.publish(minion, "pillar.items")
    with contextlib.suppress(TimeoutError):
        victim = wait_for(rendering, "a pillar", timeout=4, interval=0.05)[0]
    return _kill(site, "worker", victim)


def kill_broker(site, rng, _seconds):
    return _kill(site, "broker", _pick(site, "broker", rng))


def kill_gitfs_updater(site, rng, _seconds):
    return _kill_while_fetching(site, rng, "gitfs updater", rng.choice(["states", "formula"]))


def kill_pillar_updater(site, rng, _seconds):
    return _kill_while_fetching(site, rng, "pillar updater", "secrets")


def _kill_while_fetching(site, rng, process_type, remote):
    """Kill an updater during a fetch, which is when it holds the remote's lock."""
    relay = site.relays[remote]
    victim, earlier_count = _pick(site, process_type, rng), relay.connections
    with _stalled(relay):
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: relay.connections > earlier_count, "a fetch", timeout=5, interval=0.1)
        victim.kill()
    return _wait_for_replacement(site, process_type, victim)


def _pick(site, process_type, rng):
    candidates = functools.partial(site.master_processes, process_type)
    return rng.choice(wait_for(candidates, f"a {process_type}", RECOVERY_TIMEOUT, interval=0.5))


def _kill(site, process_type, victim):
    victim.kill()
    return _wait_for_replacement(site, process_type, victim)._replace(cut_off=site.minions)


def _wait_for_replacement(site, process_type, victim):
    def is_replaced():
        expected = PROCESS_COUNTS[process_type]
        return not is_alive(victim) and len(site.master_processes(process_type)) == expected

    wait_for(is_replaced, f"a new {process_type}", RECOVERY_TIMEOUT, interval=0.5)
    return FaultResult(f"killed the {process_type} {victim.pid}", ended=[victim])


def restart_master(site, rng, seconds):
    master = site.master
    processes, is_graceful = master.processes(), rng.random() < 0.5
    del site.supervisors[master]
    if is_graceful:
        master.process.terminate()
        try:
            master.process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            site.journal.write("trouble", what=f"the master ignored SIGTERM for {_STOP_TIMEOUT} s")
    master.stop()
    time.sleep(seconds)
    site.start_master()
    how = "SIGTERM" if is_graceful else "SIGKILL"
    return FaultResult(f"started the master {seconds:.0f} s after {how}", site.minions, processes)


def freeze_master(site, _rng, seconds):
    _freeze(site.master.signal, seconds)
    return FaultResult(f"froze the master for {seconds:.0f} s", site.minions)


def freeze_minion(site, rng, seconds):
    minion = rng.choice(site.minions)
    _freeze(minion.signal, seconds)
    return FaultResult(f"froze the minion {minion.id} for {seconds:.0f} s", [minion])


def freeze_one_process(site, rng, seconds):
    process_type = rng.choice(list(PROCESS_COUNTS))
    victim = _pick(site, process_type, rng)
    _freeze(victim.send_signal, seconds)
    cut_off = () if "updater" in process_type else site.minions
    return FaultResult(f"froze the {process_type} {victim.pid} for {seconds:.0f} s", cut_off)


def _freeze(send_signal, seconds):
    send_signal(signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        send_signal(signal.SIGCONT)


def stall_remote(site, rng, seconds):
    name = rng.choice(list(site.relays))
    with _stalled(site.relays[name]):
        time.sleep(seconds)
    return FaultResult(f"stalled the remote {name} for {seconds:.0f} s")


def slow_links(site, rng, seconds):
    """Slow down one minion, one remote, and simulated peers that exceed the broker's memory."""
    name = rng.choice(list(site.relays))
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(fleet_of(site))
        probe = Probe(site, fleet, "slow links")
        for relay in (site.request_relay, site.relays[name]):
            stack.enter_context(_rate_limited(relay, _SLOW_RATE))
        peers = stack.enter_context(SlowPeers(site.master, _SLOW_RATE))
        slow_minion = fleet.sign_in("slow")
        for _ in range(BROKER_MEMORY_MB):
            peers.download(slow_minion, LARGE_FILE)
            peers.upload(slow_minion, 1 << 20)
        _repeat(probe.check, seconds)
        peers.set_rate(1 << 20)
        wait_for(
            lambda: not peers.unfinished, "the slow peers to finish", RECOVERY_TIMEOUT, interval=0.5
        )
        probe.record("a slow peer", is_served=not peers.cut_off)
    return FaultResult(f"slowed a minion, the remote {name} and other peers for {seconds:.0f} s")


def fill_disk(site, _rng, seconds):
    """Fill the master's cachedir, and check that files and pillars are still served.

    Halfway, there is briefly room for a small update, which must not displace what is served.
    """
    with fleet_of(site) as fleet:
        probe = Probe(site, fleet, "a full disk")
        probe.check()

        def fill_and_check():
            site.disk.fill()
            probe.check()

        try:
            _repeat(fill_and_check, seconds / 2)
            site.disk.free(_FREED_BYTES)
            time.sleep(_UPDATE_INTERVAL)
            _repeat(fill_and_check, seconds / 2)
        finally:
            site.disk.empty()
    return FaultResult(f"filled the master's cachedir for {seconds:.0f} s")


def _repeat(action, seconds):
    end = time.monotonic() + seconds
    action()
    while time.monotonic() < end:
        time.sleep(1)
        action()


def _stalled(relay):
    return _rate_limited(relay, 0)


@contextlib.contextmanager
def _rate_limited(relay, rate):
    relay.rate = rate
    try:
        yield
    finally:
        relay.rate = None


#: Faults that replace a long-lived process, and so would hide its leaks. They are injected only in
#: the first half of a run.
_RESTARTING = (restart_master, kill_broker, kill_gitfs_updater, kill_pillar_updater)
_OTHERS = (
    kill_worker,
    freeze_master,
    freeze_minion,
    freeze_one_process,
    stall_remote,
    slow_links,
    fill_disk,
)
KINDS = _RESTARTING + _OTHERS


class PlannedFault(NamedTuple):
    #: When to inject the fault, in seconds from the start of the run.
    due: float
    kind: object
    #: How long the fault lasts. Kills ignore this.
    seconds: float
    #: Whether this fault guarantees that its kind occurs in the run, and so may not be skipped.
    is_required: bool


def plan(rng, seconds):
    """Return the schedule of faults for a run of `seconds`.

    Kinds are drawn without replacement, so that even the shortest run has each kind.
    """
    half = seconds / 2
    # Durations are log-uniform from 2 s. In a long run they exceed Salt's 60 s request timeout.
    max_duration = min(max(seconds / 15, 3), 70)
    random_log_duration = functools.partial(rng.uniform, math.log(2), math.log(max_duration))
    planned = []
    for start, required, allowed in ((0, _RESTARTING, KINDS), (half, _OTHERS, _OTHERS)):
        kinds = rng.sample(required, len(required))
        while len(kinds) < half // MEAN_INTERVAL:
            kinds += rng.sample(allowed, min(len(allowed), int(half // MEAN_INTERVAL) - len(kinds)))
        for slot, kind in enumerate(kinds):
            due = start + half * (slot + rng.uniform(0.1, 0.5)) / len(kinds)
            duration = math.exp(random_log_duration())
            planned.append(PlannedFault(due, kind, duration, slot < len(required)))
    return planned


def inject(site, planned, rng):
    """Inject one fault, record it in the journal, and return its description."""
    began = time.monotonic()
    result = planned.kind(site, rng, planned.seconds)
    site.journal.write(
        "fault",
        kind=planned.kind.__name__,
        what=result.what,
        began=began,
        cut_off=[minion.id for minion in result.cut_off],
        ended=[process.pid for process in result.ended],
    )
    return result.what
