"""``make soak``: works a real site under random faults, and judges what came of it."""

import argparse
import contextlib
import logging
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import salt.version

from tests.soak import verdicts
from tests.soak.run import Run
from tests.soak.site import Site
from tests.support.slow_peers import in_small_buffer_network

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MOST_FAILURES_SHOWN = 10


def main():
    options = _options()
    if not options.is_isolated:
        _isolate()
    logging.disable()
    for number in _STOPS:
        signal.signal(number, _stop)
    title = f"Salt {salt.version.__version__}, {options.minutes:g} minutes, seed {options.seed}"
    folder = Path(tempfile.mkdtemp(prefix="hotpath-soak-"))
    print(f"{title}, in {folder}", flush=True)
    is_kept = True
    try:
        judged = verdicts.judge(_soak(folder, options))
        _report(title, judged)
        has_failed = any(it.failures for it in judged)
        is_kept = has_failed or options.keep
        return int(has_failed)
    except SystemExit:
        is_kept = options.keep
        raise
    finally:
        if is_kept:
            print(f"\nThe journal and each daemon's log are in {folder}")
            _show_logs(folder)
        else:
            shutil.rmtree(folder)


def _options():
    def minutes(text):
        if not 0 < float(text) < math.inf:
            raise ValueError(text)
        return float(text)

    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=minutes, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--stock", action="store_true", help="turn hotpath off, to see it fail")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    parser.add_argument("--is-isolated", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def _isolate():
    """Start again in namespaces where a disk can be mounted, and a slow link fills its buffers."""
    again = [sys.executable, "-m", "tests.soak", "--is-isolated", *sys.argv[1:]]
    command = in_small_buffer_network("unshare", "--mount", *again)
    os.execvp(command[0], command)


def _stop(*_):
    """Unwinding is what ends the daemons."""
    _ignore_stops()
    sys.exit("Stopped.")


def _ignore_stops():
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)


def _soak(folder, options):
    began = time.monotonic()

    def say(text):
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        print(f"  {minutes:2}:{seconds:02}  {text}", flush=True)

    with contextlib.ExitStack() as cleanup:
        try:
            site = Site(folder, cleanup, hotpath=not options.stock)
            Run(site, options.seed, options.minutes * 60, say).play()
        finally:
            _ignore_stops()
    return site.journal


def _report(title, judged):
    print(f"\n| {title} | |\n|---|---|")
    for verdict in judged:
        for name, figure in verdict.figures.items():
            print(f"| {name} | {figure} |")
    print()
    for claim, _, failures in judged:
        print(f"{'FAILED' if failures else 'passed'}  {claim}")
        for failure in failures[:_MOST_FAILURES_SHOWN]:
            print(f"          {failure}")
        if len(failures) > _MOST_FAILURES_SHOWN:
            print(f"          and {len(failures) - _MOST_FAILURES_SHOWN:,} more")


def _show_logs(folder):
    """A CI machine's folders are soon gone."""
    for log in sorted(folder.glob("*/log")):
        lines = log.read_text(errors="replace").splitlines()[-20:]
        print(f"\nThe end of {log}:", *(line[:200] for line in lines), sep="\n  ")


if __name__ == "__main__":
    sys.exit(main())
