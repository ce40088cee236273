"""``make demo``: reproduces each fault of Salt, first on stock and then with ``hotpath: true``.

Each scenario is a module with a function ``play(folder, hotpath, progress)``, which returns
``{label: measurement}``. The first line of its docstring is its title. The integration tests run
the same scenarios.
"""

import functools
import logging
import signal
import sys
import time

import salt.version

from tests.faults import dead_lock_holder, leaky_refresh, lost_reply, stuck_master
from tests.support.daemons import scratch_folder

SCENARIOS = (leaky_refresh, dead_lock_holder, lost_reply, stuck_master)
SIDES = {"stock": False, "hotpath: true": True}


def main():
    logging.disable()
    # SystemExit runs the cleanup that stops the daemons and removes their folders.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit("Stopped."))
    began = time.monotonic()

    def progress(side, text):
        print(f"  {time.monotonic() - began:4.0f} s  {side:13}  {text}", flush=True)

    rows = [(f"Salt {salt.version.__version__}", *SIDES)]
    for number, scenario in enumerate(SCENARIOS, 1):
        print(f"\n[{number}/{len(SCENARIOS)}] {scenario.__doc__.splitlines()[0]}", flush=True)
        results = []
        for side, hotpath in SIDES.items():
            with scratch_folder() as folder:
                results.append(scenario.play(folder, hotpath, functools.partial(progress, side)))
        rows += [(label, *(str(result[label]) for result in results)) for label in results[0]]
    print(f"\n{table(rows)}")


def table(rows):
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, values, widths[1:])])
        for label, *values in rows
    )


if __name__ == "__main__":
    main()
