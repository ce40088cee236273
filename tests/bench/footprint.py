"""Measures what we add to a minion's memory and start-up time.

Usage: python -m tests.bench.footprint [ROUNDS]

Each side is a real minion with one inotify beacon. Its start-up time is the CPU time of all its
processes until it has sent its start event, its beacon is watching, and its first jobs have ended.

That time varies between starts by several times what we add. So in each round all sides start at
once on one core, where they meet the same noise, and each is compared with stock in that round. The
wall time to the start event needs separate rounds, in which the sides start one by one.

Python collects its older generation once in about 22,000 allocations, which takes 10 ms. Whether
one more such collection falls inside a start-up is chance, and any change of config can alter it.
So the rounds start at points spread evenly over that cycle, the same for each side.
"""

import contextlib
import gc
import math
import os
import random
import statistics
import sys
import time
from datetime import datetime, timezone

import psutil

from tests.support.beacons import inotify_descriptors
from tests.support.daemons import Master, Minion, is_alive, scratch_folder
from tests.support.waiting import wait_for

ROUNDS = 48
STOCK, EMPTY, OFF, ON = "Not installed", "An empty extension", "Installed, but off", "Everything on"
#: Each column's unit, and the factor that converts seconds or bytes to it.
UNITS = {
    "CPU": ("ms", 1e3),
    "To its start event": ("ms", 1e3),
    "Resident in its main process": ("MB", 1e-6),
    "Proportional, of all its processes": ("MB", 1e-6),
}
CPU, WALL, RESIDENT, PROPORTIONAL = UNITS

LAUNCHER = """#!{python}
ballast = [[] for _ in range({objects})]
from salt.scripts import salt_minion
salt_minion()
"""


def install_empty_extension(folder):
    """Install an extension with no code, to show what any extension costs Salt and Python."""
    files = {
        "saltext/empty/__init__.py": "",
        "saltext_empty-1.dist-info/METADATA": "Name: saltext-empty\nVersion: 1\n",
        "saltext_empty-1.dist-info/entry_points.txt": "[salt.loader]\nempty = saltext.empty\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def make_minions(scratch, master):
    beacons = {"inotify": [{"files": {str(master.states): {"mask": ["create"]}}}]}
    sides = {
        STOCK: {"env": {"PYTHONPATH": ""}},
        EMPTY: {"env": {"PYTHONPATH": str(install_empty_extension(scratch / "extras"))}},
        OFF: {},
        ON: {"hotpath": True},
    }
    return {
        side: Minion(scratch / f"minion{number}", master, beacons=beacons, **settings)
        for number, (side, settings) in enumerate(sides.items())
    }


def set_collector_phase(minions, folder, phase):
    """Make `minions` start a fraction `phase` of the way through the garbage collector's cycle."""
    young, middle, _ = gc.get_threshold()
    launcher = folder / Minion.program
    objects = int(phase * young * (middle + 1))
    launcher.write_text(LAUNCHER.format(python=sys.executable, objects=objects))
    launcher.chmod(0o755)
    for minion in minions.values():
        minion.bin = folder


@contextlib.contextmanager
def on_one_core():
    """Pin this process to one core for the block. Children started in it stay on that core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def cpu_time(process):
    """Return the CPU seconds of a process (exact) and of its reaped children (in clock ticks)."""
    clock = ~process.pid << 3 | 2  # What clock_getcpuclockid(3) returns, which Python lacks.
    times = process.cpu_times()
    return time.clock_gettime(clock) + times.children_user + times.children_system


class StartUp:
    """Starts a minion and measures its start-up."""

    def __init__(self, minion, events):
        self._minion, self._events = minion, events
        self._began = time.time()
        minion.spawn()

    def figures(self):
        """Return the value of each column, or None until the start-up is over."""
        started = self._events.seen(f"salt/minion/{self._minion.id}/start")
        if not started:
            return None
        supervisor, main, *jobs = processes = self._minion.processes()
        stamp = datetime.fromisoformat(started[0][1]["_stamp"]).replace(tzinfo=timezone.utc)
        # The scheduler's first tick, which forks a job, comes a second after the start event.
        is_early = time.time() < stamp.timestamp() + 1.5
        if is_early or not inotify_descriptors(main.pid) or any(map(is_alive, jobs)):
            return None
        with contextlib.suppress(psutil.NoSuchProcess):  # A job has just been reaped.
            return {
                CPU: sum(map(cpu_time, processes)),
                WALL: stamp.timestamp() - self._began,
                RESIDENT: main.memory_info().rss,
                PROPORTIONAL: sum(process.memory_full_info().pss for process in (supervisor, main)),
            }
        return None


def start_together(master, minions, columns):
    """Start the minions at the same time, and return ``{side: {column: value}}``."""
    with master.events() as events, contextlib.ExitStack() as running:
        for minion in minions.values():
            running.callback(minion.stop)
        with on_one_core():
            starts = {side: StartUp(minion, events) for side, minion in minions.items()}
        figures = dict.fromkeys(minions)

        def have_settled():
            for side, start in starts.items():
                figures[side] = figures[side] or start.figures()
            return all(figures.values())

        wait_for(have_settled, "the minions to settle")
    return {
        side: {column: values[column] for column in columns} for side, values in figures.items()
    }


def start_in_turn(master, minions, columns):
    return {
        side: start_together(master, {side: minion}, columns)[side]
        for side, minion in minions.items()
    }


def describe(rounds, side, column):
    """Format stock's mean, or another side's mean difference from stock with its 95% interval."""
    unit, scale = UNITS[column]
    pairs = [
        (results[STOCK][column], results[side][column])
        for results in rounds
        if column in results[side]
    ]
    if side == STOCK:
        return f"{statistics.mean(stock for stock, _ in pairs) * scale:,.0f} {unit}"
    added = [(ours - stock) * scale for stock, ours in pairs]
    margin = 2 * statistics.stdev(added) / math.sqrt(len(added))
    return f"{statistics.mean(added):+.1f} ± {margin:.1f} {unit}"


def main(count=ROUNDS):
    rounds = []
    with scratch_folder() as scratch, Master(scratch / "master") as master:
        minions = make_minions(scratch, master)
        start_together(master, minions, [])  # The first start makes keys and bytecode.
        for number in range(count):
            set_collector_phase(minions, scratch, number / count)
            shuffled = dict(random.Random(number).sample(list(minions.items()), len(minions)))
            rounds.append(start_together(master, shuffled, [CPU]))
            if number % 8 == 0:
                rounds.append(start_in_turn(master, shuffled, [WALL, RESIDENT, PROPORTIONAL]))

    print("\nA minion's footprint\n")
    print("| |", " | ".join(UNITS), "|\n" + "|---" * (len(UNITS) + 1) + "|")
    for side in minions:
        print("|", " | ".join([side, *(describe(rounds, side, column) for column in UNITS)]), "|")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
