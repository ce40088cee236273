"""A highstate of 300 files from 10 gitfs remotes with 100 branches each, on real daemons.

Usage: python -m tests.bench.git_highstate [SCALE], which multiplies the files.

The master is stock with pygit2, or has ``hotpath: true``. The minion is always stock.
"""

import sys
import time

from tests.bench.cpu import with_ended_children
from tests.bench.git_common import (
    Sample,
    compare_sides,
    compare_sizes,
    packed_repository,
    peak_memory,
    progress,
)
from tests.bench.table import OURS
from tests.support.daemons import Master, Minion, scratch_folder

TITLE = "Highstate of 300 files from 10 gitfs remotes with 100 branches each"
RUNS = ("first", "second")
TARGETS = {
    **{f"Master CPU, {run} run": 2 for run in RUNS},
    **{f"Wall time, {run} run": None for run in RUNS},
}
REMOTES, BRANCHES, FILES = 10, 100, 300


def formulas(root, scale):
    """Return the URLs of the remotes, and the text of each file that their states manage."""
    urls, managed = [], {}
    names = [f"formula{number}" for number in range(REMOTES)]
    for name in names:
        count = FILES * scale // REMOTES
        files = {f"{name}/{number}.conf": f"{name} = {number}\n" * 50 for number in range(count)}
        managed.update(files)
        files[f"{name}/init.sls"] = "".join(
            f"{{{{ grains.out }}}}/{path}:\n"
            f"  file.managed: [source: 'salt://{path}', makedirs: true]\n"
            for path in files
        )
        if not urls:
            files["top.sls"] = f"base: {{'*': {names}}}"
        urls.append(
            packed_repository(
                root / name, files, [f"b{number}" for number in range(1, BRANCHES)]
            ).url
        )
    return urls, managed


def wait_until_idle(master):
    """Wait for the master's CPU use to drop, so that its start-up is not measured."""
    for _ in range(120):
        before = with_ended_children(master)
        time.sleep(1)
        if with_ended_children(master) - before < 0.1:
            return


def measure(side, scale):
    with scratch_folder() as root:
        urls, managed = formulas(root, scale)
        master = Master(
            root / "master",
            **({"hotpath": True} if side == OURS else {"gitfs_provider": "pygit2"}),
            fileserver_backend=["gitfs"],
            gitfs_remotes=urls,
            gitfs_update_interval=3600,
        )
        minion = Minion(root / "minion", master, grains={"out": str(root / "out")})
        master.run("fileserver.update")
        with master, minion:
            for run in RUNS:
                wait_until_idle(master)
                progress(f"  the {run} run")
                cpu, start = with_ended_children(master), time.monotonic()
                states = minion.ask("state.highstate", timeout=1800).values()
                cpu, wall = with_ended_children(master) - cpu, time.monotonic() - start
                outcomes = [(state["result"], bool(state["changes"])) for state in states]
                assert outcomes == [(True, run == "first")] * len(managed)
                assert all(
                    (root / "out" / path).read_text() == text for path, text in managed.items()
                )
                peak = max(peak_memory(process.pid) for process in master.processes())
                yield Sample(f"Master CPU, {run} run", cpu, peak)
                yield Sample(f"Wall time, {run} run", wall, peak)


def main(scale=1):
    if scale == 1:
        compare_sides(TITLE, TARGETS, lambda side: measure(side, 1), rounds=2)
    else:
        compare_sizes(TITLE, scale, lambda size: measure(OURS, size))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
