"""A flood of file events from a real minion to a real master with a reactor.

Usage: python -m tests.bench.event_flood [FILES [EVERY]]

The minion has our beacon on both sides. The reactor renders an SLS for one file in EVERY. Salt's
limit on a listener's backlog is a tenth of the flood, as its default is of the default flood.
"""

import os
import re
import statistics
import sys
import time

from tests.bench import cpu
from tests.bench.table import OURS, SIDES, duration
from tests.support.beacons import Reported
from tests.support.bus import BusRecorder
from tests.support.daemons import Master, Minion, scratch_folder
from tests.support.waiting import wait_for

REACTION = "{% do salt.file.touch(opts.root_dir ~ '/reacted/' ~ data.path[-10:]) %}{}"
COLUMNS = ("Events a second", "CPU for each", "Reactions", "Median ping", "Slowest ping")


def flood(master, minion, paths, expected_reactions):
    """Return the cells of one row."""
    pings, began = [], time.monotonic()

    def has_arrived():
        asked = time.monotonic()
        assert minion.ask("test.ping")
        pings.append(time.monotonic() - asked)
        return bus.count(".new") >= len(paths)

    def deliver():
        for path in paths:
            os.mknod(path)
        wait_for(has_arrived, "the flood", timeout=60 + len(paths) / 20, interval=2)

    def is_dropped():
        # Salt logs the same, with another reason, for a client that leaves with events unread.
        return re.search(r"discarding slow subscriber .*\(drain", master.log())

    with BusRecorder(master) as bus:
        used = cpu.seconds(master, deliver)
        seconds = time.monotonic() - began
    reacted = master.root / "reacted"
    wait_for(lambda: len(os.listdir(reacted)) == expected_reactions or is_dropped(), "the reactor")
    reactions = f"{len(os.listdir(reacted)):,} of {expected_reactions:,}"
    return [
        f"{len(paths) / seconds:,.0f}",
        duration(used / len(paths)),
        f"{reactions}; a listener was dropped" if is_dropped() else reactions,
        duration(statistics.median(pings)),
        duration(max(pings)),
    ]


def measure(root, side, files, every):
    plain, matched = root / "plain", root / "matched"
    for folder in (plain, matched, root / "master/reacted"):
        folder.mkdir(parents=True)
    (root / "react.sls").write_text(REACTION)
    master = Master(
        root / "master",
        hotpath=side == OURS,
        reactor=[{"salt/beacon/*/matched": [str(root / "react.sls")]}],
        pub_server_write_queue_size=files // 10,
    )
    watches = {str(folder): {"mask": ["create"]} for folder in (plain, matched)}
    beacons = {"inotify": [{"files": watches}]}
    paths = [(plain if number % every else matched) / f"{number:06}.new" for number in range(files)]
    with master, Minion(root / "minion", master, hotpath=True, beacons=beacons) as minion:
        with Reported(master, minion, plain) as reported:
            reported.flush()
        return flood(master, minion, paths, len(paths[::every]))


def main(files=100_000, every=10):
    print(f"\n{files:,} file events, with a reaction to one in {every}\n")
    print("| Master |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 1) + "|")
    for side in SIDES:
        with scratch_folder() as root:
            print("|", " | ".join([side, *measure(root, side, files, every)]), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
