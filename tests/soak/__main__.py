"""``make soak``: runs a real master and minions under load and random faults, and checks them."""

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

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_FAILURES_SHOWN = 10


def main():
    options = _options()
    if not options.is_isolated:
        _isolate()
    logging.disable()
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    title = f"Salt {salt.version.__version__}, {options.minutes:g} minutes, seed {options.seed}"
    folder = Path(tempfile.mkdtemp(prefix="hotpath-soak-"))
    print(f"{title}, in {folder}", flush=True)
    keep_folder = True
    try:
        results = verdicts.judge(_soak(folder, options))
        _report(title, results)
        has_failed = any(verdict.failures for verdict in results)
        keep_folder = has_failed or options.keep
        return int(has_failed)
    except SystemExit:
        keep_folder = options.keep
        raise
    finally:
        if keep_folder:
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
    """Re-execute in new namespaces, to mount a small disk and to have small socket buffers."""
    soak_command = [sys.executable, "-m", "tests.soak", "--is-isolated", *sys.argv[1:]]
    command = in_small_buffer_network("unshare", "--mount", *soak_command)
    os.execvp(command[0], command)


def _stop(*_):
    """Handle a stop signal by raising SystemExit. The cleanup on the way out stops the daemons."""
    _ignore_stop_signals()
    sys.exit("Stopped.")


def _ignore_stop_signals():
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _soak(folder, options):
    began = time.monotonic()

    def progress(text):
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        print(f"  {minutes:2}:{seconds:02}  {text}", flush=True)

    with contextlib.ExitStack() as cleanup:
        try:
            site = Site(folder, cleanup, hotpath=not options.stock)
            Run(site, options.seed, options.minutes * 60, progress).play()
        finally:
            _ignore_stop_signals()
    return site.journal


def _report(title, results):
    print(f"\n| {title} | |\n|---|---|")
    for verdict in results:
        for name, figure in verdict.figures.items():
            print(f"| {name} | {figure} |")
    print()
    for claim, _, failures in results:
        print(f"{'FAILED' if failures else 'passed'}  {claim}")
        for failure in failures[:_MAX_FAILURES_SHOWN]:
            print(f"          {failure}")
        if len(failures) > _MAX_FAILURES_SHOWN:
            print(f"          and {len(failures) - _MAX_FAILURES_SHOWN:,} more")


def _show_logs(folder):
    """Print the end of each daemon's log, because a CI machine does not keep the folder."""
    for log in sorted(folder.glob("*/log")):
        lines = log.read_text(errors="replace").splitlines()[-20:]
        print(f"\nThe end of {log}:", *(line[:200] for line in lines), sep="\n  ")


if __name__ == "__main__":
    sys.exit(main())
