"""The one process that takes a master's alerts to its event bus, and limits their rate."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import salt.utils.event
import salt.utils.process

from saltext.hotpath import config
from saltext.hotpath._core import alerts, log_once, store
from saltext.hotpath._monitoring import sighting

#: Seconds between two alerts with one tag and subject.
QUIET_TIME = 60
#: The master starts its listeners just after us, and an event that nobody hears is gone.
_HEAD_START = 5
_LONGEST_WAIT_FOR_REACTOR = 60
_POLL = 0.5

#: Fires an event with a tag, and returns whether the bus took it.
Send = Callable[[dict[str, Any], str], bool]


class Spool:
    """The waiting alerts: at most two files for each tag and subject."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._quiet_until: dict[str, float] = {}

    def deliver(self, send: Send, now: float) -> None:
        """Send what may go `now`. The last alert sent of a subject is always its latest."""
        self._quiet_until = {name: end for name, end in self._quiet_until.items() if end > now}
        for claimed in self._claim():
            latest, _ = claimed[-1]
            if latest.name in self._quiet_until:
                continue
            for path, alert in claimed:
                if path.name not in self._quiet_until:
                    data = {**alerts.redacted(alert["data"]), "time": alert["time"]}
                    if not send(data, alerts.TAG_PREFIX + alert["tag"]):
                        return
                    self._quiet_until[path.name] = now + QUIET_TIME
                path.unlink()

    def _claim(self) -> list[list[tuple[Path, store.Record]]]:
        """Return each subject's alerts, oldest first, under names that no newer one replaces."""
        for path in list(self._folder.glob("*.json")):
            path.replace(path.with_suffix(".taken"))
        alerts = []
        for path in list(self._folder.glob("*.taken")):
            if alert := store.read(path):
                alerts.append((path, alert))
            else:
                path.unlink()
        subjects: dict[str, list[tuple[Path, store.Record]]] = {}
        for path, alert in sorted(alerts, key=lambda it: it[1]["time"]):
            subjects.setdefault(alert["subject"], []).append((path, alert))
        return list(subjects.values())


class HotpathAlerts(salt.utils.process.SignalHandlingProcess):  # type: ignore[misc]
    """Salt names a process that it restarts after its class."""

    def __init__(self, opts: config.Opts, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.opts = opts
        self._master = os.getpid()

    def run(self) -> None:
        spool = Spool(alerts.spool(self.opts))
        started = time.monotonic()
        while os.getppid() == self._master:
            try:
                if self._has_audience(time.monotonic() - started):
                    spool.deliver(self._send, time.monotonic())
            except Exception as error:
                log_once.warning(f"Cannot send hotpath's alerts, and will keep trying: {error!r}")
            time.sleep(_POLL)

    def _has_audience(self, waited: float) -> bool:
        if waited < _HEAD_START:
            return False
        if waited > _LONGEST_WAIT_FOR_REACTOR or not self.opts.get("reactor"):
            return True
        return bool(sighting.find("master", self.opts).read("reactor"))

    def _send(self, data: dict[str, Any], tag: str) -> bool:
        with salt.utils.event.get_master_event(self.opts, self.opts["sock_dir"], False) as bus:
            return bool(bus.fire_event(data, tag))
