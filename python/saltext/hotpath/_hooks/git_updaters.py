"""Keeps a slow remote from delaying the master's FileserverUpdate and Maintenance processes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from saltext.hotpath._git import scope, selection
from saltext.hotpath._hooks._shape import require

log = logging.getLogger(__name__)

_GITFS_NAMES = ("git", "gitfs")


def wrap(master: ModuleType) -> None:
    updater, maintenance = master.FileserverUpdate, master.Maintenance
    stock_run = require(updater, "run", "self")
    require(updater, "update", "interval", "backends", "timeout")
    require(updater, "_do_update", "backends")
    stock_pillar = require(maintenance, "handle_git_pillar", "self")

    @functools.wraps(stock_run)
    def run(self: Any) -> Any:
        names = {name for backends in self.buckets.values() for name, _ in backends}
        if names.intersection(_GITFS_NAMES) and selection.serves("gitfs", self.opts):
            schedule = _Schedule(self._do_update, self.buckets, self.opts["fileserver_interval"])
            self.update = schedule.run_loop
        return stock_run(self)

    @functools.wraps(stock_pillar)
    def handle_git_pillar(self: Any) -> Any:
        if not (self.git_pillar and selection.serves("git_pillar", self.opts)):
            return stock_pillar(self)
        pillar = importlib.import_module("saltext.hotpath._git.pillar")
        if not hasattr(self, "_hotpath_rounds"):
            self._hotpath_rounds = _PillarRounds(self)
        self._hotpath_rounds.start(lambda: pillar.update_on_schedule(self.opts, self.git_pillar))
        return None

    updater.run = run
    maintenance.handle_git_pillar = handle_git_pillar


class _Schedule:
    """Replaces stock's update loop, of which there is one for each interval.

    Each round of gitfs gets its own thread, so that it does not wait for the round before. And all
    loops end together: in stock, those with a short interval stop early, and the process restarts
    only when the longest has ended.
    """

    def __init__(
        self, update: Callable[[Any], None], intervals: Iterable[int], lifetime: int
    ) -> None:
        self._update = update
        lifetime = max(
            (math.ceil(lifetime / interval) * interval for interval in intervals if interval),
            default=lifetime,
        )
        self._end = time.monotonic() + lifetime
        #: The rounds that delay the restart. Rounds that start after `_end` do not, and die with
        #: the process.
        self._unfinished: set[threading.Thread] = set()

    def _time_left(self) -> float:
        return max(self._end - time.monotonic(), 1 if self._unfinished else 0)

    def run_loop(self, interval: float, backends: Any, _timeout: float) -> None:
        gitfs = {key: ids for key, ids in backends.items() if key[0] in _GITFS_NAMES}
        others = {key: ids for key, ids in backends.items() if key not in gitfs}
        while self._time_left():
            if gitfs:
                self._start_round(gitfs)
            self._update(others)
            due = time.monotonic() + interval
            while (pause := min(due - time.monotonic(), self._time_left())) > 0:
                time.sleep(pause)

    def _start_round(self, backends: Any) -> None:
        def run() -> None:
            scope.is_scheduled.set(True)
            try:
                self._update(backends)
            finally:
                self._unfinished.discard(thread)

        thread = threading.Thread(target=run, name="gitfs-update", daemon=True)
        if time.monotonic() < self._end:
            self._unfinished.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            self._unfinished.discard(thread)
            log.error("Skipping one update of gitfs: %s", error)


class _PillarRounds:
    """Runs Maintenance's pillar updates in child processes, and delays its restart until they end.

    Otherwise a clone that takes longer than ``maintenance_interval`` would never finish.
    """

    def __init__(self, maintenance: Any) -> None:
        self._maintenance = maintenance
        self._lifetime = int(maintenance.opts["maintenance_interval"])
        self._end = time.monotonic() + self._lifetime
        #: The rounds that delay the restart. Rounds that start after `_end` do not, and die with
        #: the process.
        self._unfinished: set[int] = set()
        self._lock = threading.Lock()

    def start(self, work: Callable[[], None]) -> None:
        is_awaited = time.monotonic() < self._end
        try:
            pid = _run_in_child(work)
        except OSError as error:
            log.error("Skipping one update of git_pillar: %s", error)
            return
        with self._lock:
            threading.Thread(target=self._reap, args=(pid,), daemon=True).start()
            if is_awaited:
                self._unfinished.add(pid)
                self._maintenance.restart_interval = math.inf

    def _reap(self, pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        with self._lock:
            self._unfinished.discard(pid)
            if not self._unfinished:
                self._maintenance.restart_interval = self._lifetime


def _run_in_child(work: Callable[[], None]) -> int:
    """Run `work` in a child that dies with this process, and return its pid.

    The memory that a fetch allocates is freed when the child exits.
    """
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork with threads.
        if pid := os.fork():
            return pid
    try:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        importlib.import_module("saltext.hotpath._native").die_with_parent(parent)
        work()
    except Exception:
        log.exception("Exception caught while updating git_pillar")
    finally:
        os._exit(0)
