"""The load that goes on throughout a run: file changes, directory swaps, pushes and jobs.

Each workload is an endless generator. It does a step of work, and then yields the seconds to sleep
before the next. `Background` runs each in its own thread.
"""

import collections
import itertools
import os
import random
import threading
import uuid

from tests.soak import swaps
from tests.soak.site import GITFS, SMALL_BACKLOG, watched

HIGHSTATE = "state.highstate"
#: Each job, with its weight in the random choice.
_JOBS = {
    (HIGHSTATE,): 3,
    ("saltutil.refresh_pillar",): 3,
    ("saltutil.refresh_beacons",): 1,
    ("pillar.items",): 3,
    **{("cp.get_file_str", f"salt://{name}.txt"): 1 for name in GITFS},
}


class Background:
    """Runs workloads in threads until its ``with`` block ends."""

    def __init__(self):
        self._is_over = threading.Event()
        self._threads, self._errors = [], []

    def run(self, workload):
        def step_until_stopped():
            try:
                for pause in workload:
                    if self._is_over.wait(pause):
                        return
            except Exception as error:
                self._errors.append(error)

        self._threads.append(threading.Thread(target=step_until_stopped, daemon=True))
        self._threads[-1].start()

    def check(self):
        """Raise the first exception that ended a workload, if there is one."""
        if self._errors:
            raise self._errors[0]

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        if kind is None:
            self.check()


class Churn:
    """Changes files on one minion. Every change is unique, so each can be matched to its event."""

    def __init__(self, site, minion):
        self._journal, self._minion = site.journal, minion
        self._names = (watched(minion) / str(number) for number in itertools.count())
        self._files, self._folders = collections.deque(), collections.deque()

    def change_forever(self, rng, has_bursts):
        for step in itertools.count():
            rng.choices([self._write, self._replace, self._make_folder], [5, 4, 1])[0]()
            if has_bursts and step % 150 == 20:
                for _ in range(2 * SMALL_BACKLOG):
                    self._files.append(self._create(next(self._names)))
            for _ in range(min(len(self._files) - 100, 5)):
                self._delete(self._files.popleft())
            # inotify misses a file that is created and deleted before its folder is watched.
            while len(self._folders) > 10 and self._was_seen(self._folders[0]):
                self._remove_folder(self._folders.popleft())
            yield rng.uniform(0.1, 0.7)

    def touch(self, folder=None):
        """Create a file that the workload leaves alone, and return the change. Thread-safe."""
        return f"IN_CREATE {self._create((folder or watched(self._minion)) / uuid.uuid4().hex)}"

    def have_arrived(self, changes):
        return not set(changes).difference(event.change for event in self._journal["event"])

    def _record(self, change, path):
        self._journal.write("change", minion=self._minion.id, change=f"{change} {path}")

    def _create(self, path):
        self._record("IN_CREATE", path)
        os.mknod(path)
        return path

    def _delete(self, path):
        self._record("IN_DELETE", path)
        path.unlink()

    def _write(self):
        self._files.append(self._create(next(self._names)))
        self._record("IN_MODIFY", self._files[-1])
        with self._files[-1].open("a") as file:
            file.write("changed")

    def _replace(self):
        draft, final = self._create(next(self._names)), next(self._names)
        self._record("IN_MOVED_TO", final)
        self._files.append(draft.rename(final))

    def _make_folder(self):
        folder = next(self._names)
        self._record("IN_CREATE|IN_ISDIR", folder)
        folder.mkdir()
        self._create(folder / "inside")
        self._folders.append(folder)

    def _was_seen(self, folder):
        change = f"IN_CREATE {folder / 'inside'}"
        return any(event.change == change for event in reversed(self._journal["event"]))

    def _remove_folder(self, folder):
        self._delete(folder / "inside")
        self._record("IN_DELETE|IN_ISDIR", folder)
        folder.rmdir()


def push(site, name, is_forced=False):
    site.journal.write("push", repository=name, version=site.remotes[name].push(is_forced))


def _pushes(site, rng):
    while True:
        push(site, rng.choice(list(site.remotes)), is_forced=rng.random() < 0.1)
        yield rng.uniform(0.5, 2.5)


def is_busy(minion):
    return any((minion.root / "cache" / "proc").glob("*"))


def _jobs(site, minion, rng):
    while True:
        yield rng.uniform(6, 18)
        # On a slow machine, jobs must not pile up.
        if not is_busy(minion):
            site.publish(minion, *rng.choices(list(_JOBS), list(_JOBS.values()))[0])


def start(site, churns, seed, background):
    background.run(_pushes(site, random.Random(f"{seed} pushes")))
    for minion, churn in churns.items():
        background.run(_jobs(site, minion, random.Random(f"{seed} jobs {minion.id}")))
        rng = random.Random(f"{seed} churn {minion.id}")
        background.run(churn.change_forever(rng, has_bursts=minion is site.overflowing_minion))
        rng = random.Random(f"{seed} swaps {minion.id}")
        background.run(swaps.swap_forever(site, minion, churn, rng))
