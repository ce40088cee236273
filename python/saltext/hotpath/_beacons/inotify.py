"""The inotify beacon: adapts Salt's calls to a native `Watcher`."""

from __future__ import annotations

import hashlib
import logging
import os
import time
from collections.abc import Mapping
from typing import Any, Literal

from saltext.hotpath import config
from saltext.hotpath._beacons import inotify_config, journal, sources
from saltext.hotpath._beacons.base import Beacon, ByteBudget, Event, Settings
from saltext.hotpath._core import store

log = logging.getLogger(__name__)

#: For each counter in the status, the key of the time when it last increased.
_TIMESTAMP_KEYS = {
    "overflows": "last_overflow",
    "limit_hits": "last_limit_hit",
    "restarts": "last_restart",
}


class InotifyBeacon(Beacon):
    kind = "inotify"

    def __init__(self, name: str) -> None:
        from saltext.hotpath._native import Watcher

        super().__init__(name)
        self._watcher = Watcher()
        self._files = inotify_config.Files({}, {})
        self._settings: Settings | None = None
        self._opts: config.Opts = {}
        self._applied: object = None
        self._tick_kind: Literal["waiting", "due", "state_run"] = "waiting"
        self._backlog_limit = 0
        self._stats = self._watcher.stats()
        self._timestamps: dict[str, float | None] = dict.fromkeys(_TIMESTAMP_KEYS.values())

    @staticmethod
    def parse(settings: Settings) -> inotify_config.Files:
        return inotify_config.parse_files(settings)

    def configure(self, settings: Settings, opts: config.Opts) -> None:
        files = self._files if settings is self._settings else self.parse(settings)
        backlog = config.INOTIFY_BACKLOG.read(opts)
        job_folder = None
        if settings.get("disable_during_state_run"):
            job_folder = os.path.join(opts["cachedir"], "proc")
        if self._applied != (files, backlog, job_folder):
            rules = list(files.rules.values())
            self.queue.mirror(self._watcher, list(files.rules), backlog)
            self._watcher.configure(
                rules,
                own_files=_own_files(opts),
                job_folder=job_folder,
                backlog=backlog,
                inventory=self._inventory_file(opts),
            )
            for path, problem in files.skipped.items():
                if self._files.skipped.get(path) != problem:
                    message = "The beacon %r skips the path %.500r, because its config %s."
                    log.error(message, self.name, path, problem)
            self._files, self._applied = files, (files, backlog, job_folder)
            self._backlog_limit = backlog
        self._settings, self._opts = settings, opts

    def _inventory_file(self, opts: config.Opts) -> str:
        # A beacon's name can hold slashes, and proxies can share a cachedir.
        owner = ascii((str(opts.get("id")), str(self.name))).encode()
        name = hashlib.sha256(owner).hexdigest()[:32]
        return os.path.join(_inventory_folder(opts), name)

    def on_due(self, functions: Mapping[str, Any]) -> None:
        self._tick_kind = "due"

    def on_skipped_for_state_run(self) -> None:
        self._tick_kind = "state_run"

    def begin_end_tick(self) -> None:
        self._watcher.begin_tick(self._tick_kind)

    def end_tick(self) -> None:
        kind, self._tick_kind = self._tick_kind, "waiting"
        self._log(self._watcher.tick(kind))

    def take(self, budget: ByteBudget) -> tuple[list[Event], int]:
        return self._watcher.take(budget.share, budget.limit, budget.max_event, budget.overhead)

    def describe(self) -> dict[str, Any]:
        before, self._stats = self._stats, self._watcher.stats()
        for counter, timestamp_key in _TIMESTAMP_KEYS.items():
            if self._stats[counter] > before[counter]:
                self._timestamps[timestamp_key] = time.time()
        skipped = {path: f"its config {problem}" for path, problem in self._files.skipped.items()}
        for path, error in self._watcher.obstacles().items():
            skipped[path] = f"it cannot be read: {error}"
        return {
            "paths": list(self._files.rules),
            "skipped_paths": skipped,
            "backlog_limit": self._backlog_limit,
            **self._stats,
            "stalled": bool(self._stats["stalled"]),
            **self._timestamps,
        }

    def begin_stop(self) -> None:
        self._watcher.begin_stop()

    def finish_stop(self, seconds: float) -> None:
        self._log(self._watcher.finish_stop(seconds))

    def _log(self, warnings: list[str]) -> None:
        for warning in warnings:
            log.warning("The beacon %r %s", self.name, warning)

    def close(self) -> None:
        # The beacons of a pillar that did not render come back, and must then catch up.
        self._watcher.close(keeps_inventory=sources.has_failed(self._opts.get("pillar")))


def _inventory_folder(opts: config.Opts) -> str:
    return os.path.join(opts["cachedir"], "hotpath-inventories")


def _own_files(opts: config.Opts) -> list[str]:
    """Return the folders that are written after each event. Reporting them would never end."""
    folders = (
        os.path.dirname(journal.folder(opts)),
        _inventory_folder(opts),
        str(store.folder(opts["sock_dir"], "minion", opts.get("id"))),
    )
    return sorted({*map(os.path.abspath, folders), *map(os.path.realpath, folders)})
