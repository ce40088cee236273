"""The master's process that forwards alerts from the spool directory to the event bus.

Being the only sender, it can limit the rate of alerts whichever processes raise them.
"""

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
from saltext.hotpath._monitoring import daemon_info, git_changes

#: The least number of seconds between two alerts with the same tag and subject.
MIN_INTERVAL = 60
#: Seconds before the first alert is sent. The master starts its event listeners just after this
#: process, and an event without a listener is lost.
_STARTUP_DELAY = 5
#: If a reactor is configured, the most seconds to wait until it listens.
_REACTOR_TIMEOUT = 60
_POLL_INTERVAL = 0.5

#: Fires an event with the given data and tag, and returns whether the bus accepted it.
Send = Callable[[dict[str, Any], str], bool]


class AlertSpool:
    """The alerts that wait. A tag and subject has at most two files: one new, and one claimed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._throttled_until: dict[str, float] = {}

    def deliver(self, send: Send, now: float) -> None:
        """Send what the rate limit allows. A subject's latest alert is always the last one sent."""
        self._throttled_until = {
            name: end for name, end in self._throttled_until.items() if end > now
        }
        for claimed in self._claim():
            latest, _ = claimed[-1]
            if latest.name in self._throttled_until:
                continue
            for path, alert in claimed:
                if path.name not in self._throttled_until:
                    data = {**alerts.redacted(alert["data"]), "time": alert["time"]}
                    if not send(data, alerts.TAG_PREFIX + alert["tag"]):
                        return
                    self._throttled_until[path.name] = now + MIN_INTERVAL
                path.unlink()

    def _claim(self) -> list[list[tuple[Path, store.JsonObject]]]:
        """Return each subject's alerts, oldest first.

        Each file is renamed first, so that a newer alert cannot replace it between our reading and
        deleting it.
        """
        for path in list(self._folder.glob("*.json")):
            path.replace(path.with_suffix(".taken"))
        claimed = []
        for path in list(self._folder.glob("*.taken")):
            if alert := store.read(path):
                claimed.append((path, alert))
            else:
                path.unlink()
        by_subject: dict[str, list[tuple[Path, store.JsonObject]]] = {}
        for path, alert in sorted(claimed, key=lambda pair: pair[1]["time"]):
            by_subject.setdefault(alert["subject"], []).append((path, alert))
        return list(by_subject.values())


class HotpathAlerts(salt.utils.process.SignalHandlingProcess):  # type: ignore[misc]
    """The forwarder's process. Operators see this class's name: Salt names a process after it."""

    def __init__(self, opts: config.Opts, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.opts = opts
        self._master_pid = os.getpid()

    def run(self) -> None:
        spool = AlertSpool(alerts.spool(self.opts))
        started = time.monotonic()
        while os.getppid() == self._master_pid:
            try:
                if self._are_listeners_ready(time.monotonic() - started):
                    spool.deliver(self._send, time.monotonic())
                    git_changes.deliver(self.opts, self._send)
            except Exception as error:
                log_once.warning(f"Cannot send hotpath's alerts, and will keep trying: {error!r}")
            time.sleep(_POLL_INTERVAL)

    def _are_listeners_ready(self, waited: float) -> bool:
        if waited < _STARTUP_DELAY:
            return False
        if waited > _REACTOR_TIMEOUT or not self.opts.get("reactor"):
            return True
        return bool(daemon_info.find("master", self.opts).read("reactor"))

    def _send(self, data: dict[str, Any], tag: str) -> bool:
        with salt.utils.event.get_master_event(self.opts, self.opts["sock_dir"], False) as bus:
            return bool(bus.fire_event(data, tag))
