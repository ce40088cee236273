"""A stock or custom beacon, which keeps its state while its config and its code are unchanged."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Mapping
from typing import Any

from saltext.hotpath._beacons.base import Event
from saltext.hotpath._beacons.common_settings import normalized
from saltext.hotpath._beacons.configured import ConfiguredBeacon
from saltext.hotpath._beacons.log_readers import LogReader
from saltext.hotpath._beacons.private_module import PrivateModule
from saltext.hotpath._beacons.sources import without_enabled

#: The option in which each of Salt's other beacons has the paths that it watches.
_PATH_OPTIONS = {"cert_info": "files", "watchdog": "directories"}


class HostedBeacon(ConfiguredBeacon):
    """A beacon that runs in a `PrivateModule`."""

    is_listed = True

    def __init__(self, name: Any, written: Any, loader: Any, stored_position: Any) -> None:
        """`stored_position` is what `LogReader.stored` last returned under this name."""
        super().__init__(name, written, loader)
        self.code = PrivateModule(self.module, loader)
        #: Set if the beacon reads a log, once that log's end or stored position is known.
        self.reader: LogReader | None = None
        #: Whether the beacon's undelivered events leave room for more of its log.
        self.has_room = True
        self._stored_position = stored_position
        self._log_path: str | None = None
        self._paths: list[str] = []
        self._table: dict[str, Any] = {}

    def is_only_switched(self, written: Any) -> bool:
        """Return whether `written` differs from the beacon's config in ``enabled`` alone."""
        is_list = isinstance(written, list) and isinstance(self.written, list)
        return is_list and without_enabled(normalized(written)) == self.items

    def refresh(self, loader: Any) -> None:
        super().refresh(loader)
        self.code.rebind(loader)

    def functions(self) -> Any:
        if self._table:
            return self._table
        if not self.code.load():
            self.invalid = f"Its module cannot be loaded: {self.code.why_unavailable()}"
            return {}
        self.invalid = None
        calls = {name: functools.partial(self.code.call, name) for name in self.code.functions}
        self._log_path = LogReader.path_of(self.code, self.items)
        if self._log_path:
            calls["beacon"] = functools.partial(self._read_log, self._log_path)
            # Find the log's end now, so that the entries of the first interval are not skipped.
            with contextlib.suppress(OSError):
                self._open_log(self._log_path)
        self._paths = [self._log_path] if self._log_path else self._other_paths()
        self._table = {
            f"{self.module}.{name}": self.observed(name, call, self.code.globals)
            for name, call in calls.items()
        }
        return self._table

    def _open_log(self, path: str) -> LogReader:
        self.reader = self.reader or LogReader(self.code, path, self._stored_position)
        return self.reader

    def _read_log(self, path: str, config: list[Any]) -> list[Event]:
        events = self._open_log(path).poll(config) if self.has_room else []
        if bad := next((event for event in events if event.get("error")), None):
            self.fail(f"its tag {bad['tag']!r} has a {bad['error']}")
        return events

    def _other_paths(self) -> list[str]:
        items = self.settings.get(_PATH_OPTIONS.get(self.code.stock_name or "", ""))
        if not isinstance(items, (list, Mapping)):
            return []
        # An item is a path, or a mapping from a path to its options.
        return [str(p) for item in items for p in (item if isinstance(item, Mapping) else [item])]

    def note_exception(self, error: BaseException, step: str) -> None:
        # The status reports a missing log as a missing path.
        if not (self._log_path and isinstance(error, FileNotFoundError)):
            super().note_exception(error, step)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **({"paths": self._paths} if self._paths else {})}

    def close(self) -> None:
        try:
            if "close" in self.code.functions:
                self.code.call("close", [*copy.deepcopy(self.items), {"_beacon_name": self.name}])
            self.code.release()
        except (Exception, SystemExit) as error:
            self.note_exception(error, "close()")
