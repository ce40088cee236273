"""Measures ``catch_up``, ``details``, ``checksum`` and 500 beacons, which stock has no match for.

Run it with ``python -m tests.bench.beacon_audit [FILES]``. The files are in the page cache.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from saltext.hotpath._beacons import registry
from tests.bench.beacons import cpu_seconds, create, in_new_process, threads_are_idle
from tests.bench.table import duration
from tests.support.beacons import Ticker, inotify_descriptors
from tests.support.daemons import scratch_folder
from tests.support.waiting import wait_for

ROUNDS = 3
CHANGED_FILES = 1000
WRITTEN_FILES = 5000
LARGE_FILES, LARGE_BYTES = 8, 64 * 1024 * 1024
BEACONS = 500
WRITE_SCRIPT = """
import sys
for number in range(int(sys.argv[1])):
    with open(str(number), "w") as file:
        file.truncate(int(sys.argv[2]))
"""


def start(root, beacons):
    minion = Ticker(root, beacons, hotpath=True)
    minion.salt.beacons["inotify.validate"]([])
    return minion


def watching(tree, **options):
    return {"inotify": [{"files": {str(tree): {"recurse": True, **options}}}]}


def run_until(minion, is_done):
    """Tick until ``is_done(events)``. Return the wall time, the CPU time and the longest tick."""
    events, ticks = [], []
    began, before = time.perf_counter(), time.process_time()

    def tick():
        tick_began = time.perf_counter()
        events.extend(minion.tick())
        ticks.append(time.perf_counter() - tick_began)
        return is_done(events)

    wait_for(tick, "the beacon", interval=0.01)
    return time.perf_counter() - began, time.process_time() - before, max(ticks)


def measure_catch_up(root, tree, names):
    minion = start(root, watching(tree, catch_up=True))
    folder = Path(minion.opts["cachedir"], "hotpath-inventories")

    def inventories():
        return [path for path in folder.glob("*") if not path.suffix]

    rows = {
        "First start, until the inventory is written": run_until(minion, lambda _: inventories())
    }
    (tree / names[0]).write_text("x")
    run_until(minion, bool)
    began = time.perf_counter()
    cpu = cpu_seconds(registry.stop_all)
    rows["Stop"] = (wall := time.perf_counter() - began, cpu, wall)

    changed = names[:: len(names) // CHANGED_FILES]
    for name in changed:
        (tree / name).write_text("y")

    def has_all(events):
        assert len(events) <= len(changed)
        return len(events) == len(changed)

    rows[f"Start, until {len(changed):,} offline changes are reported"] = run_until(minion, has_all)
    return rows, inventories()[0].stat().st_size


def measure_writes(root, count, size, options):
    folder = root / "written"
    folder.mkdir(parents=True)
    minion = start(root, watching(folder, mask=["close_write"], **options))
    minion.tick()
    command = [sys.executable, "-c", WRITE_SCRIPT, str(count), str(size)]
    with subprocess.Popen(command, cwd=folder):
        return run_until(minion, lambda events: len(events) == count)


def measure_many(root, tree, names):
    def beacon(name):
        return [{"files": {str(tree / name): {}}}, {"beacon_module": "inotify"}]

    minion = start(root, {f"b{number}": beacon(names[number]) for number in range(BEACONS)})
    minion.tick()
    wait_for(threads_are_idle, "the first scans")
    idle = statistics.median(cpu_seconds(minion.tick) for _ in range(10))
    threads, descriptors = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return (
        f"{BEACONS} beacons of one file each: {len(inotify_descriptors())} inotify instances, "
        f"{threads} threads and {descriptors} descriptors in the process. "
        f"An idle tick takes {duration(idle)} of CPU, Salt's own work included."
    )


def main(files=100_000):
    names = [f"d{number // 100}/file-{number:06}.conf" for number in range(files)]
    writes = {
        f"{WRITTEN_FILES:,} files of 1 kB written": (WRITTEN_FILES, 1000, {}),
        "The same with `details`": (WRITTEN_FILES, 1000, {"details": True}),
        "The same with `checksum`": (WRITTEN_FILES, 1000, {"checksum": "sha256"}),
        f"{LARGE_FILES} files of 64 MiB with `checksum`": (
            LARGE_FILES,
            LARGE_BYTES,
            {"checksum": "sha256"},
        ),
    }
    rounds = []
    with scratch_folder() as scratch:
        tree = scratch / "tree"
        tree.mkdir()
        create(tree, [*{name.partition("/")[0] + "/" for name in names}, *names])
        for number in range(ROUNDS):
            rows, size = in_new_process(measure_catch_up, scratch / f"minion{number}", tree, names)
            for index, (work, arguments) in enumerate(writes.items()):
                rows[work] = in_new_process(
                    measure_writes, scratch / f"{number}-{index}", *arguments
                )
            rounds.append(rows)
        many = in_new_process(measure_many, scratch / "many", tree, names)
    print(f"\nThe inotify beacon's audit options. `catch_up` covers {files:,} files.\n")
    print("| Work | Wall | CPU | Longest block of the loop |\n|---|---|---|---|")
    for work in rounds[0]:
        columns = zip(*(rows[work] for rows in rounds))
        print("|", " | ".join([work, *(duration(statistics.median(one)) for one in columns)]), "|")
    print(f"\nThe inventory takes {size / 1e6:.1f} MB on disk.\n{many}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
