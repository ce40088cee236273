"""One beacon of a minion's config, run by itself, with a record of what is wrong with it."""

from __future__ import annotations

import copy
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import salt.payload

from saltext.hotpath._beacons import common_settings, sources
from saltext.hotpath._beacons.base import Event, merged

log = logging.getLogger(__name__)

#: Salt's pass over a config of beacons, with a table of functions in place of its loader.
Process = Callable[[Any, dict[Any, Any]], "list[Event] | None"]

_MAX_MESSAGE_LENGTH = 500


class ConfiguredBeacon:
    """A beacon whose functions are those of Salt's own loader, as when the part is off."""

    #: Whether ``hotpath.status`` lists the beacon.
    is_listed = False

    def __init__(self, name: Any, written: Any, loader: Any) -> None:
        self.name = name
        self.loader = loader
        #: Why the config is refused.
        self.invalid: str | None = None
        #: What the beacon has raised or lost, until it has run without a fault.
        self.error: str | None = None
        self.errors = 0
        self._has_run = False
        #: What a function of the beacon has raised in this tick, and which function that was.
        self._raised: tuple[BaseException, str] | None = None
        self.read(written)

    def read(self, written: Any) -> None:
        """Take the beacon's entry in the config."""
        self.written = copy.deepcopy(written)
        items = common_settings.normalized(self.written if isinstance(written, list) else [written])
        self.settings = merged(items)
        #: The config for Salt and for the module. Salt would delete ``enabled`` from it anyway.
        self.items = sources.without_enabled(items)
        self.is_enabled = bool(self.settings.get("enabled", True))
        self.module = str(self.settings.get("beacon_module") or self.name)
        self._malformation = self._find_malformation()

    def _find_malformation(self) -> str | None:
        """Return what would make Salt itself raise, outside the beacon's functions, or None."""
        if not isinstance(self.written, list):
            return "Configuration for the beacon must be a list."
        if not all(isinstance(item, Mapping) for item in self.written):
            return "Configuration for the beacon must be a list of items like `- key: value`."
        problem = common_settings.find_problem({"interval": self.settings.get("interval")})
        return problem and f"Configuration for {self.module} beacon {problem}"

    def refresh(self, loader: Any) -> None:
        """Take the loader that a refresh has made."""
        self.loader = loader

    def functions(self) -> Any:
        """Return what Salt is to look the beacon's functions up in."""
        return self.loader

    def poll(self, process: Process) -> list[Event]:
        """Have Salt run the beacon if it is due. Return those events that can be sent."""
        if self._malformation:
            if self.invalid != self._malformation:
                log.error("The beacon %r does not run: %s", self.name, self._malformation)
            self.invalid = self._malformation
            return []
        self._has_run, events, errors_before = False, None, self.errors
        try:
            events = process(self.functions(), {self.name: self.items})
        except (Exception, SystemExit) as error:
            if not self._raised:
                self._raised = error, "handling its result" if self._has_run else "running it"
        if self._raised:
            (error_raised, step), self._raised = self._raised, None
            self.note_exception(error_raised, step)
        sendable = self._sendable(events or [])
        if self._has_run and self.errors == errors_before:
            self.error = None
        return sendable

    def note_exception(self, error: BaseException, step: str) -> None:
        """Record that `step` raised `error`. If that is how a signal stops the minion, raise it."""
        frames = traceback.walk_tb(error.__traceback__)
        if isinstance(error, SystemExit) and any(
            frame.f_code.co_name == "_handle_signals" for frame, _ in frames
        ):
            raise error
        self.fail(f"{step} raised {_describe(error)}", error)

    def _sendable(self, events: list[Event]) -> list[Event]:
        """Drop each event that would make Salt lose its whole batch."""
        if not events or not _serialization_error(events):
            return events
        checked = [(event, _serialization_error(event)) for event in events]
        cause = next((error for _, error in checked if error), None)
        self.fail(f"it returned an event that cannot be sent: {cause}")
        return [event for event, error in checked if not error]

    def fail(self, message: str, cause: BaseException | None = None) -> None:
        """Record a fault, and log it unless the beacon is failing already."""
        message = message[:_MAX_MESSAGE_LENGTH]
        if self.error is None:
            log.error("The beacon %r fails: %s%s", self.name, message, _where(cause))
        self.error = message
        self.errors += 1

    def observed(self, name: str, function: Callable[[Any], Any], scope: Any) -> _Function:
        """Wrap the beacon's function `name` for Salt, to note how it ends."""

        def call(config: Any) -> Any:
            try:
                result = function(config)
                if name == "validate":
                    is_valid, reason = result
                    self.invalid = None if is_valid else str(reason)[:_MAX_MESSAGE_LENGTH]
            except BaseException as error:
                self._raised = error, f"{name}()"
                raise
            self._has_run |= name == "beacon"
            return result

        return _Function(call, scope)

    def describe(self) -> dict[str, Any]:
        """Return the beacon's entry in ``hotpath.status``."""
        return {
            "module": self.module,
            "enabled": self.is_enabled,
            "invalid": self.invalid,
            "error": self.error,
            "errors": self.errors,
        }

    def close(self) -> None:
        """Release what the beacon holds."""


class OurBeacon(ConfiguredBeacon):
    """An inotify or service beacon of ours. Its state is in the registry."""

    is_listed = True

    def read(self, written: Any) -> None:
        super().read(written)
        self._table: dict[str, _Function] = {}

    def refresh(self, loader: Any) -> None:
        super().refresh(loader)
        self._table = {}

    def functions(self) -> Any:
        if not self._table:
            found = {name: self.loader[f"{self.module}.{name}"] for name in ("validate", "beacon")}
            scope = found["beacon"].__globals__
            if "close" in scope:
                found["close"] = self.loader[f"{self.module}.close"]
            # Salt validates in every tick, but the verdict depends on the config alone.
            verdict = scope["HotpathBeacon"].validate(self.written)
            found["validate"] = lambda _: verdict
            self._table = {
                f"{self.module}.{name}": self.observed(name, function, scope)
                for name, function in found.items()
            }
        return self._table


class _Function:
    """A function as Salt expects one from its loader. Salt puts the grains into its globals."""

    def __init__(self, call: Callable[[Any], Any], scope: dict[str, Any]) -> None:
        self._call = call
        self.__globals__ = scope

    def __call__(self, config: Any) -> Any:
        return self._call(config)


def _describe(error: BaseException) -> str:
    return traceback.format_exception_only(type(error), error)[-1].strip()


def _where(error: BaseException | None) -> str:
    frames = traceback.extract_tb(error.__traceback__) if error else None
    return f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""


def _serialization_error(value: object) -> str | None:
    # Some values, such as a tuple as a key, can be written but not read back.
    try:
        salt.payload.loads(salt.payload.dumps(value, use_bin_type=True), encoding="utf-8")
    except Exception as error:
        return _describe(error)
    return None
