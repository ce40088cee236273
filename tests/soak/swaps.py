"""Deploys by exchanging directories, under a minion's inotify beacon."""

import contextlib
import ctypes
import itertools
import os
import shutil
import time

from tests.soak.site import watched

#: The longest wait for the files of one round. A fault may have lost them in flight.
_TIMEOUT = 120


def exchange(one, other):
    current_folder, rename_exchange = -100, 2
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(current_folder, bytes(one), current_folder, bytes(other), rename_exchange):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(one))


def pauses(site, minion, churn, chance):
    """After each round of swaps, a new file in every directory must be reported."""
    releases = watched(minion) / "releases"
    current = _new_release(releases / "current")
    for number in itertools.count():
        yield chance.uniform(3, 12)
        first, second = (_new_release(releases / f"{it}{number}") for it in "ab")
        # Half of the rounds are over before the beacon knows the new directories.
        yield chance.choice([0, 1])
        exchange(first, current)
        first.rename(current / "previous")
        exchange(second, current)
        site.journal.write("swap", minion=minion.id)

        folders = [releases, *filter(os.path.isdir, releases.rglob("*"))]
        expected = {churn.touch(folder) for folder in folders}
        deadline = time.monotonic() + _TIMEOUT
        # A change is reported under its present name, so the next swap must not overtake it.
        while time.monotonic() < deadline and not churn.have_arrived(expected):
            yield 1
        shutil.rmtree(second)
        for file in releases.iterdir():
            with contextlib.suppress(IsADirectoryError):
                file.unlink()


def _new_release(folder):
    (folder / "lib" / "vendor").mkdir(parents=True)
    return folder
