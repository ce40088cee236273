"""The inotify beacon: adapts Salt's calls to a native `Watcher`."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from typing import Any, Literal

from saltext.hotpath import config
from saltext.hotpath._beacons import inotify_config
from saltext.hotpath._beacons.base import Beacon, Budget, Event, Settings

log = logging.getLogger(__name__)

#: Counts in the status, each with the key for the time when it last rose.
_TIMES = {"overflows": "last_overflow", "limit_hits": "last_limit_hit", "restarts": "last_restart"}


class InotifyBeacon(Beacon):
    kind = "inotify"

    def __init__(self, name: str) -> None:
        from saltext.hotpath._native import Watcher

        super().__init__(name)
        self._watcher = Watcher()
        self._files = inotify_config.Files({}, {})
        self._applied: object = None
        self._turn: Literal["waiting", "due", "state_run"] = "waiting"
        self._backlog_limit = 0
        self._figures = self._watcher.figures()
        self._times: dict[str, float | None] = dict.fromkeys(_TIMES.values())

    @staticmethod
    def parse(settings: Settings) -> inotify_config.Files:
        return inotify_config.files(settings)

    def configure(self, settings: Settings, opts: config.Opts) -> None:
        files = self.parse(settings)
        backlog = config.INOTIFY_BACKLOG.read(opts)
        job_folder = None
        if settings.get("disable_during_state_run"):
            job_folder = os.path.join(opts["cachedir"], "proc")
        if self._applied != (files, backlog, job_folder):
            rules = list(files.rules.values())
            self._watcher.configure(rules, job_folder=job_folder, backlog=backlog)
            for path, fault in files.skipped.items():
                if self._files.skipped.get(path) != fault:
                    message = "The beacon %r skips the path %.500r, because its config %s."
                    log.error(message, self.name, path, fault)
            self._files, self._applied = files, (files, backlog, job_folder)
            self._backlog_limit = backlog

    def fall_due(self, functions: Mapping[str, Any]) -> None:
        self._turn = "due"

    def skip_for_state_run(self) -> None:
        self._turn = "state_run"

    def catch_up(self) -> None:
        turn, self._turn = self._turn, "waiting"
        for warning in self._watcher.tick(turn):
            log.warning("The beacon %r %s", self.name, warning)

    def take(self, budget: Budget) -> tuple[list[Event], int]:
        return self._watcher.take(budget.share, budget.limit, budget.max_event, budget.overhead)

    def describe(self) -> dict[str, Any]:
        before, self._figures = self._figures, self._watcher.figures()
        for count, last in _TIMES.items():
            if self._figures[count] > before[count]:
                self._times[last] = time.time()
        return {
            "paths": list(self._files.rules),
            "backlog_limit": self._backlog_limit,
            **self._figures,
            "stalled": bool(self._figures["stalled"]),
            **self._times,
        }

    def close(self) -> None:
        self._watcher.close()
