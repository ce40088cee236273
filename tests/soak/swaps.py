"""A workload that deploys by exchanging directories, under a minion's inotify beacon."""

import contextlib
import ctypes
import itertools
import os
import shutil
import time

from tests.soak.site import watched

#: How long to wait for the events of one round. They may have been lost in flight in a fault.
_EVENT_TIMEOUT = 120


def exchange(one, other):
    """Swap two paths atomically, with renameat2(2) and ``RENAME_EXCHANGE``."""
    at_fdcwd, rename_exchange = -100, 2
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(at_fdcwd, bytes(one), at_fdcwd, bytes(other), rename_exchange):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(one))


def swap_forever(site, minion, churn, rng):
    """Swap directories in rounds. After each, a new file in every directory must be reported."""
    releases = watched(minion) / "releases"
    current = _new_release(releases / "current")
    for number in itertools.count():
        yield rng.uniform(3, 12)
        first, second = (_new_release(releases / f"{prefix}{number}") for prefix in "ab")
        # Half of the rounds end before the beacon has seen the new directories.
        yield rng.choice([0, 1])
        exchange(first, current)
        first.rename(current / "previous")
        exchange(second, current)
        site.journal.write("swap", minion=minion.id)

        folders = [releases, *filter(os.path.isdir, releases.rglob("*"))]
        expected = {churn.touch(folder) for folder in folders}
        deadline = time.monotonic() + _EVENT_TIMEOUT
        # The beacon reports a change under the directory's current name, so wait for these events
        # before the next swap renames it.
        while time.monotonic() < deadline and not churn.have_arrived(expected):
            yield 1
        shutil.rmtree(second)
        for file in releases.iterdir():
            with contextlib.suppress(IsADirectoryError):
                file.unlink()


def _new_release(folder):
    (folder / "lib" / "vendor").mkdir(parents=True)
    return folder
