"""Reads the ``hotpath`` key and the ``hotpath_*`` settings from Salt's options."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from saltext.hotpath._core import log_once

Opts = Mapping[str, Any]
T = TypeVar("T")

PARTS = ("beacons", "git_locks", "git_provider", "request_client", "request_broker", "codec")

_TRUE = {"true", "yes", "y", "on", "1", "enabled"}
_FALSE = {"false", "no", "n", "off", "0", "disabled", "none", "null", ""}
#: As UTF-8 reads it, and as Latin-1 does.
_BYTE_ORDER_MARKS = ("\ufeff", "\xef\xbb\xbf")


class Choice:
    """What the ``hotpath`` key asks for."""

    def __init__(self, parts: frozenset[str], faults: tuple[str, ...] = ()) -> None:
        self.parts = parts
        #: What could not be understood. The rest applies all the same.
        self.faults = faults


def as_bool(value: object) -> bool | None:
    """Return the truth that a person meant by `value`, or None if it is no yes or no."""
    word = str(value).strip().lower()
    if word in _TRUE:
        return True
    return False if word in _FALSE else None


def parse(value: object) -> Choice:
    """Understand a value of the ``hotpath`` key."""
    everything = True if str(value).strip().lower() == "all" else as_bool(value)
    if everything is not None:
        return Choice(frozenset(PARTS if everything else ()))

    parts, faults = set(), []
    for name, setting in _entries(value):
        part = str(name).strip().lower().replace("-", "_")
        wanted = as_bool(setting)
        if (key := f"hotpath_{part.removeprefix('hotpath_')}") in SETTINGS:
            faults.append(f"{name!r} is a setting, so write {key} on a line of its own, unindented")
        elif part not in PARTS:
            faults.append(f"{name!r} is not a part")
        elif wanted is None:
            faults.append(f"{part} is set to {setting!r}, which is neither true nor false")
        elif wanted:
            parts.add(part)
    return Choice(frozenset(parts), faults=tuple(faults))


def _entries(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, str):
        yield from ((name, True) for name in re.split(r"[\s,]+", value) if name)
    elif isinstance(value, Collection):  # Salt freezes some options into types of its own.
        for item in value:
            yield from _entries(item)
    else:
        yield value, True


def choice(opts: Opts) -> Choice:
    """Return what `opts` asks for, and log what is wrong with it the first time."""
    chosen = parse(opts.get("hotpath"))
    if chosen.faults:
        log_once.error(_explain(chosen))
    return chosen


def _explain(chosen: Choice) -> str:
    return (
        f"Ignoring part of the hotpath setting: {'; '.join(chosen.faults)}. "
        f"Use true, false, or a list or mapping of these parts: {', '.join(PARTS)}."
    )


class Setting(Generic[T]):
    """A key of Salt's options, and how to understand its value."""

    def __init__(self, key: str, default: T) -> None:
        self.key = key
        self.default = default

    def read(self, opts: Opts) -> T:
        """Return the value in force. If the one in `opts` is unusable, log why the first time."""
        value, fault = self.judge(opts)
        if fault:
            log_once.error(fault)
        return value

    def judge(self, opts: Opts) -> tuple[T, str | None]:
        """Return the value in force, and what is wrong with the one in `opts`."""
        typed = opts.get(self.key)
        if typed is None:
            return self.default, None
        value = self._understand(typed)
        if value is not None:
            return value, None
        value = self._fallback()
        shown = "none" if value in ("", ()) else value
        return value, f"{self.key} is {typed!r}, but must be {self.form()}. Using {shown}."

    def form(self) -> str:
        """Say which values are usable."""
        raise NotImplementedError

    def _understand(self, typed: object) -> T | None:
        raise NotImplementedError

    def _fallback(self) -> T:
        return self.default


class Number(Setting[int]):
    def __init__(self, key: str, default: int, minimum: int) -> None:
        super().__init__(key, default)
        self.minimum = minimum

    def form(self) -> str:
        return f"a whole number from {self.minimum} to 10^15"

    def _understand(self, typed: object) -> int | None:
        text = str(typed).strip()
        if not re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}", text):
            return None
        number = int(text.replace(",", ""))
        return number if number >= self.minimum else None


class Switch(Setting[bool]):
    def __init__(self, key: str, default: bool, if_unclear: bool) -> None:
        super().__init__(key, default)
        #: The safer choice, for a value that is neither true nor false.
        self.if_unclear = if_unclear

    def form(self) -> str:
        return "true or false"

    def _understand(self, typed: object) -> bool | None:
        return as_bool(typed)

    def _fallback(self) -> bool:
        return self.if_unclear


class Paths(Setting[tuple[str, ...]]):
    def form(self) -> str:
        return "a path or a list of paths"

    def _understand(self, typed: object) -> tuple[str, ...] | None:
        is_list = isinstance(typed, Sequence) and not isinstance(typed, str)
        paths: Any = typed if is_list else [typed] if typed else []
        return tuple(paths) if all(isinstance(path, str) for path in paths) else None


RUN_UNREVIEWED = Switch("hotpath_run_unreviewed", False, if_unclear=False)

INOTIFY_BACKLOG = Number("hotpath_inotify_backlog", 500_000, minimum=10)

GIT_TIMEOUT = Number("hotpath_git_timeout", 60, minimum=1)
GIT_PARALLEL = Number("hotpath_git_parallel", 16, minimum=1)
GIT_KNOWN_HOSTS = Paths("hotpath_git_known_hosts", ())
GIT_STRICT_HOST_KEYS = Switch("hotpath_git_strict_host_keys", False, if_unclear=True)
GIT_SUBMODULES = Switch("hotpath_git_submodules", False, if_unclear=False)

REQUEST_BACKLOG_MB = Number("hotpath_request_backlog_mb", 512, minimum=1)

BROKER_MEMORY_MB = Number("hotpath_broker_memory_mb", 256, minimum=8)
BROKER_DISK_MB = Number("hotpath_broker_disk_mb", 8192, minimum=0)
BROKER_KEEP_PILLAR_SECONDS = Number("hotpath_broker_keep_pillar_seconds", 5, minimum=0)

#: Each of the above, by its key.
SETTINGS: Mapping[str, Setting[Any]] = {
    setting.key: setting for setting in list(globals().values()) if isinstance(setting, Setting)
}


def whole_number(opts: Opts, key: str, default: int, *, minimum: int) -> int:
    """Read one of Salt's own options as a `Number`."""
    return Number(key, default, minimum).read(opts)


def faults(opts: Opts) -> list[str]:
    """Return what is wrong with our keys in `opts`: each message names its cause and its fix."""
    chosen = parse(opts.get("hotpath"))
    found = [
        _explain(chosen) if chosen.faults else None,
        *(setting.judge(opts)[1] for setting in SETTINGS.values()),
        *(_misspelling(str(key), opts[key]) for key in opts if _may_be_ours(str(key))),
    ]
    return [fault for fault in found if fault]


def _may_be_ours(key: str) -> bool:
    """A quick sieve: every program has hundreds of options, and Salt is slow to give a value."""
    return "hot" in key.lower() or key.startswith(_BYTE_ORDER_MARKS)


def _misspelling(key: str, value: object) -> str | None:
    """Salt accepts any key, so without this a slip would do nothing and say nothing."""
    known = ["hotpath", *SETTINGS]
    if key in known:
        return None
    is_ours = re.match(r"[^a-z_]*hot[-_]?path", key, re.IGNORECASE) is not None
    if key.startswith(_BYTE_ORDER_MARKS) and (is_ours or value == "hotpath"):
        return (
            f"Ignoring the key {key!a}, which starts with a byte order mark. "
            "Save the config file as UTF-8 without one."
        )
    if not is_ours:
        return None
    tidy = key.lower().replace("-", "_")
    if (part := tidy.removeprefix("hotpath_")) in PARTS:
        return f"Ignoring the key {key!a}. To turn that part on, write hotpath: [{part}]."
    (closest,) = difflib.get_close_matches(tidy, known, n=1, cutoff=0)
    return f"Ignoring the key {key!a}, which is not a setting. The closest is {closest}."
