"""The faults, and the plan of when each strikes. They touch only what the site started."""

import contextlib
import functools
import math
import signal
import subprocess
import time
from typing import NamedTuple

from tests.soak.probe import Probe, fleet_of
from tests.soak.site import BROKER_MEMORY_MB, LARGE_FILE, PATIENCE, STAFF
from tests.support.daemons import is_alive
from tests.support.slow_peers import SlowPeers
from tests.support.waiting import wait_for

#: The mean time from one fault to the next.
SPACING = 25
#: As long as systemd gives a service to stop.
_TIME_TO_STOP = 90
#: In bytes a second.
_SLOW_RATE = 24_000
#: The bytes that a full disk gets back for a moment, and the seconds in which an update is due.
_LITTLE_ROOM, _UPDATE_INTERVAL = 100_000, 3


class Strike(NamedTuple):
    """What a fault did."""

    what: str
    #: The minions that it cut off from the master.
    cut_off: tuple = ()
    #: The processes that it ended.
    ended: tuple = ()


def kill_worker(site, chance, _seconds):
    """In the middle of a pillar if one comes. The oldest is spared, so that its growth shows."""
    workers = {it.pid: it for it in site.in_role("worker")[1:]}
    victim = chance.choice(list(workers.values()))
    known = len(site.journal["rendering"])

    def rendering():
        return [workers[it.pid] for it in site.journal["rendering"][known:] if it.pid in workers]

    for minion in site.minions:
        site.publish(minion, "pillar.items")
    with contextlib.suppress(TimeoutError):
        victim = wait_for(rendering, "a pillar", timeout=4, interval=0.05)[0]
    return _kill(site, "worker", victim)


def kill_broker(site, chance, _seconds):
    return _kill(site, "broker", _pick(site, "broker", chance))


def kill_gitfs_updater(site, chance, _seconds):
    return _kill_while_fetching(site, chance, "gitfs updater", chance.choice(["states", "formula"]))


def kill_pillar_updater(site, chance, _seconds):
    return _kill_while_fetching(site, chance, "pillar updater", "secrets")


def _kill_while_fetching(site, chance, role, remote):
    """It then holds the remote's lock."""
    relay = site.relays[remote]
    victim, known = _pick(site, role, chance), relay.connections
    with _stalled(relay):
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: relay.connections > known, "a fetch", timeout=5, interval=0.1)
        victim.kill()
    return _await_successor(site, role, victim)


def _pick(site, role, chance):
    return chance.choice(wait_for(lambda: site.in_role(role), f"a {role}", PATIENCE, interval=0.5))


def _kill(site, role, victim):
    victim.kill()
    return _await_successor(site, role, victim)._replace(cut_off=site.minions)


def _await_successor(site, role, victim):
    def is_replaced():
        return not is_alive(victim) and len(site.in_role(role)) == STAFF[role]

    wait_for(is_replaced, f"a new {role}", PATIENCE, interval=0.5)
    return Strike(f"killed the {role} {victim.pid}", ended=[victim])


def restart_master(site, chance, seconds):
    master = site.master
    family, is_orderly = master.processes(), chance.random() < 0.5
    del site.supervisors[master]
    if is_orderly:
        master.process.terminate()
        try:
            master.process.wait(_TIME_TO_STOP)
        except subprocess.TimeoutExpired:
            site.journal.write("trouble", what=f"the master ignored SIGTERM for {_TIME_TO_STOP} s")
    master.stop()
    time.sleep(seconds)
    site.start_master()
    how = "SIGTERM" if is_orderly else "SIGKILL"
    return Strike(f"started the master {seconds:.0f} s after {how}", site.minions, family)


def freeze_master(site, _chance, seconds):
    _freeze(site.master.signal, seconds)
    return Strike(f"froze the master for {seconds:.0f} s", site.minions)


def freeze_minion(site, chance, seconds):
    minion = chance.choice(site.minions)
    _freeze(minion.signal, seconds)
    return Strike(f"froze the minion {minion.id} for {seconds:.0f} s", [minion])


def freeze_one_process(site, chance, seconds):
    role = chance.choice(list(STAFF))
    victim = _pick(site, role, chance)
    _freeze(victim.send_signal, seconds)
    cut_off = () if "updater" in role else site.minions
    return Strike(f"froze the {role} {victim.pid} for {seconds:.0f} s", cut_off)


def _freeze(send_signal, seconds):
    send_signal(signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        send_signal(signal.SIGCONT)


def stall_remote(site, chance, seconds):
    name = chance.choice(list(site.relays))
    with _stalled(site.relays[name]):
        time.sleep(seconds)
    return Strike(f"stalled the remote {name} for {seconds:.0f} s")


def slow_links(site, chance, seconds):
    """A minion and a remote are slow, and so are peers that move more than the broker's memory."""
    name = chance.choice(list(site.relays))
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(fleet_of(site))
        probe = Probe(site, fleet, "slow links")
        for relay in (site.link, site.relays[name]):
            stack.enter_context(_limited(relay, _SLOW_RATE))
        peers = stack.enter_context(SlowPeers(site.master, _SLOW_RATE))
        slow_minion = fleet.sign_in("slow")
        for _ in range(BROKER_MEMORY_MB):
            peers.download(slow_minion, LARGE_FILE)
            peers.upload(slow_minion, 1 << 20)
        _repeat(probe.check, seconds)
        peers.set_rate(1 << 20)
        wait_for(lambda: not peers.unfinished, "the slow peers to finish", PATIENCE, interval=0.5)
        probe.note("a slow peer", is_served=not peers.cut_off)
    return Strike(f"slowed a minion, the remote {name} and other peers for {seconds:.0f} s")


def fill_disk(site, _chance, seconds):
    """In the middle there is room for a small update, which must not cost what is served."""
    with fleet_of(site) as fleet:
        probe = Probe(site, fleet, "a full disk")
        probe.check()

        def fill_and_check():
            site.disk.fill()
            probe.check()

        try:
            _repeat(fill_and_check, seconds / 2)
            site.disk.free(_LITTLE_ROOM)
            time.sleep(_UPDATE_INTERVAL)
            _repeat(fill_and_check, seconds / 2)
        finally:
            site.disk.empty()
    return Strike(f"filled the master's cachedir for {seconds:.0f} s")


def _repeat(action, seconds):
    end = time.monotonic() + seconds
    action()
    while time.monotonic() < end:
        time.sleep(1)
        action()


def _stalled(relay):
    return _limited(relay, 0)


@contextlib.contextmanager
def _limited(relay, rate):
    relay.rate = rate
    try:
        yield
    finally:
        relay.rate = None


#: These would hide a leak, by ending the process that has it. They keep to a run's first half.
_RENEWING = (restart_master, kill_broker, kill_gitfs_updater, kill_pillar_updater)
_OTHERS = (
    kill_worker,
    freeze_master,
    freeze_minion,
    freeze_one_process,
    stall_remote,
    slow_links,
    fill_disk,
)
KINDS = _RENEWING + _OTHERS


class Planned(NamedTuple):
    #: The seconds into the run at which it is due.
    due: float
    kind: object
    #: How long it lasts, if it is of a kind that lasts.
    seconds: float
    #: Whether it is the one that makes sure of its kind.
    is_needed: bool


def plan(chance, seconds):
    """Deal the faults from shuffled decks, so that the shortest run has each kind."""
    half = seconds / 2
    # From a hiccup to, in a long run, more than Salt's minute for a request.
    longest = min(max(seconds / 15, 3), 70)
    draw = functools.partial(chance.uniform, math.log(2), math.log(longest))
    planned = []
    for start, needed, deck in ((0, _RENEWING, KINDS), (half, _OTHERS, _OTHERS)):
        kinds = chance.sample(needed, len(needed))
        while len(kinds) < half // SPACING:
            kinds += chance.sample(deck, min(len(deck), int(half // SPACING) - len(kinds)))
        for slot, kind in enumerate(kinds):
            due = start + half * (slot + chance.uniform(0.1, 0.5)) / len(kinds)
            planned.append(Planned(due, kind, math.exp(draw()), slot < len(needed)))
    return planned


def inject(site, planned, chance):
    began = time.monotonic()
    strike = planned.kind(site, chance, planned.seconds)
    site.journal.write(
        "fault",
        kind=planned.kind.__name__,
        what=strike.what,
        began=began,
        cut_off=[minion.id for minion in strike.cut_off],
        ended=[process.pid for process in strike.ended],
    )
    return strike.what
