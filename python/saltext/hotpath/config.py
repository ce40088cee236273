"""Reads the ``hotpath`` key and the ``hotpath_*`` settings from Salt's options."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from saltext.hotpath import _log_once

Opts = Mapping[str, Any]
T = TypeVar("T")

PARTS = (
    "beacons",
    "git_locks",
    "git_provider",
    "request_client",
    "request_broker",
    "codec",
    "pillar",
    "events",
)
#: What Salt uses git for. Each role has its own remotes and its own ``<role>_provider`` key.
GIT_ROLES = ("gitfs", "git_pillar", "winrepo")

_TRUE = {"true", "yes", "y", "on", "1", "enabled"}
_FALSE = {"false", "no", "n", "off", "0", "disabled", "none", "null", ""}
#: A UTF-8 byte order mark, decoded as UTF-8 and as Latin-1.
_BYTE_ORDER_MARKS = ("\ufeff", "\xef\xbb\xbf")


class Choice:
    """The parts that the ``hotpath`` key turns on."""

    def __init__(self, parts: frozenset[str], faults: tuple[str, ...] = ()) -> None:
        self.parts = parts
        #: An error message for each entry that was ignored. The other entries still apply.
        self.faults = faults


def as_bool(value: object) -> bool | None:
    """Parse a boolean in any common spelling, quoted or not. Return None if `value` is neither."""
    word = str(value).strip().lower()
    if word in _TRUE:
        return True
    return False if word in _FALSE else None


def parse(value: object) -> Choice:
    """Parse a value of the ``hotpath`` key: a boolean, or a list, mapping or string of parts."""
    everything = True if str(value).strip().lower() == "all" else as_bool(value)
    if everything is not None:
        return Choice(frozenset(PARTS if everything else ()))

    parts, errors = set(), []
    for name, setting in _entries(value):
        part = str(name).strip().lower().replace("-", "_")
        wanted = as_bool(setting)
        if (key := f"hotpath_{part.removeprefix('hotpath_')}") in SETTINGS:
            errors.append(f"{name!r} is a setting, so write {key} on a line of its own, unindented")
        elif part not in PARTS:
            errors.append(f"{name!r} is not a part")
        elif wanted is None:
            errors.append(f"{part} is set to {setting!r}, which is neither true nor false")
        elif wanted:
            parts.add(part)
    return Choice(frozenset(parts), faults=tuple(errors))


def _entries(value: object) -> Iterator[tuple[object, object]]:
    """Yield each part's name as it is written, and the value that it is set to."""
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
    """Parse the ``hotpath`` key of `opts`, and log any error in it once."""
    chosen = parse(opts.get("hotpath"))
    if chosen.faults:
        _log_once.error(_explain(chosen))
    return chosen


def _explain(chosen: Choice) -> str:
    return (
        f"Ignoring part of the hotpath setting: {'; '.join(chosen.faults)}. "
        f"Use true, false, or a list or mapping of these parts: {', '.join(PARTS)}."
    )


class Setting(Generic[T]):
    """One ``hotpath_*`` key: its default, and how to parse its value."""

    def __init__(self, key: str, default: T) -> None:
        self.key = key
        self.default = default

    def read(self, opts: Opts) -> T:
        """Return the value that applies. If the value in `opts` is invalid, log an error once."""
        value, error = self.judge(opts)
        if error:
            _log_once.error(error)
        return value

    def judge(self, opts: Opts) -> tuple[T, str | None]:
        """Return the value that applies, and an error message if the value in `opts` is invalid."""
        written = opts.get(self.key)
        if written is None:
            return self.default, None
        value = self._parse(written)
        if value is not None:
            return value, None
        value = self._fallback()
        shown = "none" if value in ("", ()) else value
        return value, f"{self.key} is {written!r}, but must be {self.form()}. Using {shown}."

    def form(self) -> str:
        """Describe the valid values, for an error message."""
        raise NotImplementedError

    def _parse(self, written: object) -> T | None:
        """Return None if `written` is invalid."""
        raise NotImplementedError

    def _fallback(self) -> T:
        """Return the value that applies in place of an invalid one."""
        return self.default


class Number(Setting[int]):
    """A whole number, which may have thousands separators."""

    def __init__(self, key: str, default: int, minimum: int) -> None:
        super().__init__(key, default)
        self.minimum = minimum

    def form(self) -> str:
        return f"a whole number from {self.minimum} to 10^15"

    def _parse(self, written: object) -> int | None:
        text = str(written).strip()
        if not re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}", text):
            return None
        number = int(text.replace(",", ""))
        return number if number >= self.minimum else None


class Seconds(Setting[float]):
    """A number of seconds, which may have a fraction and the unit."""

    minimum = 0

    def form(self) -> str:
        return "a number of seconds, such as 10 or 0.5"

    def _parse(self, written: object) -> float | None:
        match = re.fullmatch(
            r"([0-9]{0,15}\.?[0-9]{1,15}) ?(s|sec|seconds?)?", str(written).strip()
        )
        return float(match[1]) if match else None


class Switch(Setting[bool]):
    """A boolean."""

    def __init__(self, key: str, default: bool, if_unclear: bool) -> None:
        super().__init__(key, default)
        #: The safer of the two values, which applies if the written one is neither true nor false.
        self.if_unclear = if_unclear

    def form(self) -> str:
        return "true or false"

    def _parse(self, written: object) -> bool | None:
        return as_bool(written)

    def _fallback(self) -> bool:
        return self.if_unclear


class Paths(Setting[tuple[str, ...]]):
    """One path, or a list of paths."""

    def form(self) -> str:
        return "a path or a list of paths"

    def _parse(self, written: object) -> tuple[str, ...] | None:
        is_list = isinstance(written, Sequence) and not isinstance(written, str)
        paths: Any = written if is_list else [written] if written else []
        return tuple(paths) if all(isinstance(path, str) for path in paths) else None


class OneOf(Setting[str]):
    """One of a few words, in any case. The first is the default."""

    def __init__(self, key: str, *words: str) -> None:
        super().__init__(key, words[0])
        self.words = words

    def form(self) -> str:
        return f"one of {', '.join(self.words)}"

    def _parse(self, written: object) -> str | None:
        word = str(written).strip().lower()
        return word if word in self.words else None


class Nested(Setting[object]):
    """A structure that its reader validates, since an error must not quote the secrets in it."""

    def _parse(self, written: object) -> object:
        return written


RUN_UNREVIEWED = Switch("hotpath_run_unreviewed", False, if_unclear=False)

INOTIFY_BACKLOG = Number("hotpath_inotify_backlog", 500_000, minimum=10)
BEACON_BACKLOG = Number("hotpath_beacon_backlog", 100_000, minimum=10)
MERGE_BEACONS = Switch("hotpath_merge_beacons", False, if_unclear=False)

GIT_TIMEOUT = Number("hotpath_git_timeout", 60, minimum=1)
GIT_TRANSPORT = OneOf("hotpath_git_transport", "auto", "builtin", "git")
GIT_REMOTES = Nested("hotpath_git_remotes", ())
GIT_PARALLEL = Number("hotpath_git_parallel", 16, minimum=1)
GIT_KNOWN_HOSTS = Paths("hotpath_git_known_hosts", ())
GIT_STRICT_HOST_KEYS = Switch("hotpath_git_strict_host_keys", False, if_unclear=True)
GIT_SIGNERS = Nested("hotpath_git_signers", ())
GIT_SUBMODULES = Switch("hotpath_git_submodules", False, if_unclear=False)
GIT_LIST_LINKED_DIRS = Switch("hotpath_git_list_linked_dirs", False, if_unclear=False)

REQUEST_BACKLOG_MB = Number("hotpath_request_backlog_mb", 512, minimum=1)

BROKER_MEMORY_MB = Number("hotpath_broker_memory_mb", 256, minimum=8)
BROKER_DISK_MB = Number("hotpath_broker_disk_mb", 8192, minimum=0)
BROKER_KEEP_PILLAR_SECONDS = Number("hotpath_broker_keep_pillar_seconds", 5, minimum=0)
SLOW_REQUEST_SECONDS = Seconds("hotpath_slow_request_seconds", 10)

#: Every setting that is declared above, by key.
SETTINGS: Mapping[str, Setting[Any]] = {
    setting.key: setting for setting in list(globals().values()) if isinstance(setting, Setting)
}


def whole_number(opts: Opts, key: str, default: int, *, minimum: int) -> int:
    """Read one of Salt's own options as a `Number`."""
    return Number(key, default, minimum).read(opts)


def faults(opts: Opts) -> list[str]:
    """Return an error message, with the cause and the fix, for each bad key of ours in `opts`."""
    chosen = parse(opts.get("hotpath"))
    errors = [
        _explain(chosen) if chosen.faults else None,
        *(setting.judge(opts)[1] for setting in SETTINGS.values()),
        *(_misspelling(str(key), opts[key]) for key in opts if _may_be_ours(str(key))),
    ]
    return [error for error in errors if error]


def _may_be_ours(key: str) -> bool:
    """Filter by key alone: a program has hundreds of options, and Salt is slow to fetch a value."""
    return "hot" in key.lower() or key.startswith(_BYTE_ORDER_MARKS)


def _misspelling(key: str, value: object) -> str | None:
    """Return an error if `key` looks like a typo of ours. Salt ignores unknown keys silently."""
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
    normalized = key.lower().replace("-", "_")
    if (part := normalized.removeprefix("hotpath_")) in PARTS:
        return f"Ignoring the key {key!a}. To turn that part on, write hotpath: [{part}]."
    (closest,) = difflib.get_close_matches(normalized, known, n=1, cutoff=0)
    return f"Ignoring the key {key!a}, which is not a setting. The closest is {closest}."
