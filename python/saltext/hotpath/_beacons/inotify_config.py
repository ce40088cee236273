"""Reads the ``files`` of an inotify beacon. The messages that stock has are kept word for word."""

from __future__ import annotations

import copy
import functools
import re
import unicodedata
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._beacons.base import InvalidConfigError, Settings
from saltext.hotpath._core import log_once

if TYPE_CHECKING:
    from saltext.hotpath._native import WatchRule

#: Stock wants these in the mask, but they read like options.
_FLAGS = ("dont_follow", "excl_unlink", "oneshot", "onlydir")
_OPTIONS = frozenset({"mask", "recurse", "auto_add", "exclude", "coalesce", *_FLAGS})


class Files(NamedTuple):
    """The paths of one beacon."""

    rules: dict[str, WatchRule]
    #: What is wrong with each path that has no rule.
    skipped: dict[str, str]


class _UnusableError(ValueError):
    """A fault that stock's ``validate`` lets pass, so it must cost no other path its watch."""


def _invalid(fault: str) -> InvalidConfigError:
    return InvalidConfigError(f"Configuration for inotify beacon {fault}.")


#: Salt validates each beacon on every tick, and comparing a config is far cheaper than reading it.
_recent: deque[tuple[Any, bool, Files]] = deque(maxlen=256)


def files(settings: Settings) -> Files:
    """Compile the paths of `settings`, or refuse them."""
    if "files" not in settings:
        raise _invalid("must include files")
    if not isinstance(settings["files"], Mapping):
        raise _invalid("invalid, files must be a dict")
    coalesce = bool(config.as_bool(settings.get("coalesce")))
    for typed, coalescing, known in _recent:
        if typed == settings["files"] and coalescing == coalesce:
            return known
    new = Files({}, {})
    for path, options in settings["files"].items():
        try:
            new.rules[str(path)] = _rule(path, options, coalesce)
        except _UnusableError as error:
            new.skipped[str(path)] = str(error)
    if new.skipped and not new.rules:
        raise _invalid(next(iter(new.skipped.values())))
    _recent.appendleft((copy.deepcopy(settings["files"]), coalesce, new))
    return new


def _rule(path: object, options: object, coalesce: bool) -> WatchRule:
    from saltext.hotpath._native import WatchRule

    if not isinstance(options, Mapping):
        raise _invalid("must be a list of dictionaries")
    if options and _OPTIONS.isdisjoint(options):
        raise _invalid("must contain mask, recurse or auto_add items")
    for name in ("auto_add", "recurse"):
        if not isinstance(options.get(name, False), bool):
            raise _invalid(f"{name} must be boolean")
    for name in options:
        if name not in _OPTIONS:
            log_once.warning(f"The inotify beacon ignores the unknown option {name!r} of {path!r}")
    if "coalesce" in options:
        coalesce = bool(config.as_bool(options["coalesce"]))
    flags = [flag for flag in _FLAGS if flag in options and config.as_bool(options[flag])]
    rule = functools.partial(
        WatchRule,
        mask=[*_mask(options.get("mask", [])), *flags],
        recurse=options.get("recurse", False),
        auto_add=options.get("auto_add", False),
        coalesce=coalesce,
    )
    try:
        # Only the mask can be wrong here, and for that stock refuses the whole beacon.
        rule("/", exclude=(), exclude_regex=())
    except ValueError as error:
        raise _invalid(str(error)) from None
    plain, regexes = _excludes(options.get("exclude"))
    try:
        return rule(str(path), exclude=plain, exclude_regex=regexes)
    except UnicodeError as error:
        raise _UnusableError(f"has text that is not Unicode: {error}") from None
    except ValueError as error:
        raise _UnusableError(str(error)) from None


def _mask(mask: object) -> list[str]:
    if isinstance(mask, str):
        return re.findall(r"[^\s,|]+", mask)
    if not isinstance(mask, list):
        raise _invalid("mask must be list")
    return [str(name) for name in mask]


def _excludes(excludes: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the plain excludes and the regexes."""
    plain, regexes = [], []
    for exclude in excludes if isinstance(excludes, list) else [excludes]:
        if isinstance(exclude, list):
            raise _UnusableError(f"has the exclude {exclude!r}, which is a list inside the list")
        if not isinstance(exclude, Mapping):
            plain += [] if exclude is None else [str(exclude)]
            continue
        for pattern, options in exclude.items():
            if pattern == "regex" and isinstance(options, bool):
                continue
            # With too little indent, `regex: True` lands beside its pattern.
            if config.as_bool((options if isinstance(options, Mapping) else exclude).get("regex")):
                regexes.append(_checked_regex(str(pattern)))
            else:
                plain.append(str(pattern))
    return tuple(plain), tuple(regexes)


def _checked_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
        # Only Python knows the names of letters.
        return re.sub(
            r"\\N\{(.*?)\}|\\.",
            lambda it: re.escape(unicodedata.lookup(it[1])) if it[1] else it[0],
            pattern,
        )
    except (re.error, KeyError, OverflowError, RecursionError, ValueError) as error:
        raise _UnusableError(
            f"has the exclude '{pattern}', which is not a valid regex: {error}"
        ) from None
