"""Compares the inotify beacon's cost with stock's: ``python -m tests.bench.beacons [SCALE]``.

Both run under `Beacon.process`, each round in a new process. Times are the CPU time of that whole
process, native threads included. Another process creates the files.
"""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from saltext.hotpath._beacons import registry
from tests.bench.other_watchers import WATCHERS
from tests.bench.table import OURS, SIDES, STOCK, Table
from tests.support.beacons import Ticker, inotify_descriptors
from tests.support.daemons import scratch_folder
from tests.support.waiting import wait_for

DIRECTORIES = 20_000
#: More files at once would overflow the kernel's queue under stock, which reads it once a tick.
FILES_IN_A_TICK = 10_000
NEW_DIRECTORIES, FILES_IN_EACH = 20, 50
EMPTY_DIRECTORIES = 200
IDLE_TICKS = 4
#: A minion's pause between ticks, in which the processor's caches go cold.
TICK_SECONDS = 1
#: Watches left free for the new directories, and for this user's other programs.
SPARE_WATCHES = 6_000

FILE_EVENT = "One file event"
IN_NEW_DIRECTORY = "An event in a new directory"
EMPTY_DIRECTORY = "The event of a new, empty directory"
IDLE_TICK = "Idle tick"
REFRESH = "Refresh"
BLOCKED = "First watch: loop blocked (wall)"
FIRST_WATCH = "First watch: CPU"
MEMORY = "memory"
TARGETS = {
    FILE_EVENT: 4,
    IN_NEW_DIRECTORY: 20,
    EMPTY_DIRECTORY: None,
    IDLE_TICK: 10,
    REFRESH: 20,
    BLOCKED: 10,
    FIRST_WATCH: 2,
}
CREATE_SCRIPT = """
import os, sys
for name in sys.stdin.read().split():
    os.makedirs(name) if name.endswith("/") else os.mknod(name)
"""


def create(folder, names):
    """Make files, and a directory for each name that ends in a slash."""
    subprocess.run(
        [sys.executable, "-c", CREATE_SCRIPT],
        cwd=folder,
        input=" ".join(names),
        text=True,
        check=True,
    )


def cpu_seconds(work, *arguments):
    before = time.process_time()
    work(*arguments)
    return time.process_time() - before


def threads_are_idle():
    stats = map(Path.read_text, Path("/proc/self/task").glob("*/stat"))
    ours = (stat for stat in stats if "(hotpath" in stat)
    # The state S is sleeping. The kernel cuts a thread's name to 15 bytes.
    return all("(hotpath-watch) S" in stat for stat in ours)


def watch_count():
    infos = (Path(f"/proc/self/fdinfo/{fd}").read_text() for fd in inotify_descriptors())
    return max(info.count("wd:") for info in infos)


def file_batches(scale):
    return [[f"{batch}-{n}" for n in range(FILES_IN_A_TICK)] for batch in range(scale)]


def measure_beacon(root, tree, directories, scale, side):
    """Return the cost of each row's work in seconds, and the first watch's memory in bytes."""
    options = {"mask": ["create"], "recurse": True, "auto_add": True}
    minion = Ticker(root, {"inotify": [{"files": {str(tree): options}}]}, hotpath=side == OURS)
    minion.salt.beacons["inotify.validate"](minion.opts["beacons"]["inotify"])
    if side == OURS:
        registry.for_minion(minion.opts, is_durable=True)  # With the journal, as in a daemon

    def cost_of_each(names):
        reported = []

        def create_and_collect():
            create(tree / "work", names)
            while len(reported) < len(names):
                reported.extend([event["data"]["path"] for event in minion.tick()])

        spent = cpu_seconds(create_and_collect)
        assert sorted(reported) == sorted(str(tree / "work" / name) for name in names)
        return spent / len(names)

    def stay_idle():
        for _ in range(IDLE_TICKS):
            time.sleep(TICK_SECONDS)
            assert not minion.tick()

    def refresh():
        minion.refresh()
        assert not minion.tick()
        wait_for(threads_are_idle, "the work that the refresh started", interval=0.05)

    costs, resident = {}, psutil.Process().memory_info().rss
    began, before = time.perf_counter(), time.process_time()
    minion.tick()
    costs[BLOCKED] = time.perf_counter() - began
    wait_for(threads_are_idle, "the walk to end", interval=0.05)
    costs[FIRST_WATCH] = time.process_time() - before
    costs[MEMORY] = psutil.Process().memory_info().rss - resident
    assert len(inotify_descriptors()) == 1
    assert watch_count() > directories

    costs[IDLE_TICK] = cpu_seconds(stay_idle) / IDLE_TICKS
    costs[FILE_EVENT] = sum(map(cost_of_each, file_batches(scale))) / scale
    unpacked = ["", *range(FILES_IN_EACH)]
    costs[IN_NEW_DIRECTORY] = cost_of_each(
        [f"new{number}/{name}" for number in range(NEW_DIRECTORIES) for name in unpacked]
    )
    costs[EMPTY_DIRECTORY] = cost_of_each([f"empty{n}/" for n in range(EMPTY_DIRECTORIES)])
    costs[REFRESH] = cpu_seconds(refresh)
    assert watch_count() > directories
    cost_of_each(["after-the-refresh"])
    return costs


def measure_other(watcher, tree, scale):
    with watcher(tree) as running:
        costs = {FIRST_WATCH: running.cpu_to_watch}
        before = running.cpu_seconds()
        for names in file_batches(scale):
            create(tree / "work", names)
            running.expect(len(names))
        costs[FILE_EVENT] = (running.cpu_seconds() - before) / (scale * FILES_IN_A_TICK)
    return costs


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main(scale=1):
    limit = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())
    directories = min(DIRECTORIES * scale, limit - SPARE_WATCHES)
    table = Table(f"The inotify beacon, with {directories:,} directories watched", TARGETS)
    memory = {}
    with scratch_folder() as scratch:
        tree = scratch / "tree"
        tree.mkdir()
        create(tree, [f"{number // 100}/{number}/" for number in range(directories)])
        for number in range(7 if scale == 1 else 3):
            for side in (*SIDES, *(WATCHERS if scale == 1 else ())):
                (tree / "work").mkdir()
                if side in SIDES:
                    root = scratch / f"{side}{number}"
                    costs = in_new_process(measure_beacon, root, tree, directories, scale, side)
                    memory[side] = costs.pop(MEMORY) / directories
                else:
                    costs = measure_other(WATCHERS[side], tree, scale)
                for work, seconds in costs.items():
                    table.record(work, side, seconds)
                subprocess.run(["rm", "-r", tree / "work"], check=True)
    table.print()
    print(f"\nBytes for each directory: stock {memory[STOCK]:.0f}, hotpath {memory[OURS]:.0f}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
