"""Parses the ``files`` of an inotify beacon. Where stock has an error message, ours is the same."""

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

#: Stock accepts these only in the mask. We also accept them as options.
_FLAGS = ("dont_follow", "excl_unlink", "oneshot", "onlydir")
_OPTIONS = frozenset({"mask", "recurse", "auto_add", "exclude", "coalesce", *_FLAGS})


class Files(NamedTuple):
    """The parsed paths of one beacon."""

    rules: dict[str, WatchRule]
    #: The reason for each path that was skipped.
    skipped: dict[str, str]


class _UnusablePathError(ValueError):
    """An error that stock's ``validate`` accepts, so only this path may be skipped for it."""


def _invalid(problem: str) -> InvalidConfigError:
    return InvalidConfigError(f"Configuration for inotify beacon {problem}.")


#: The most recent results of `parse_files`. Salt validates each beacon in every tick, and comparing
#: a config is far cheaper than parsing it.
_cache: deque[tuple[Any, bool, Files]] = deque(maxlen=256)


def parse_files(settings: Settings) -> Files:
    """Compile a rule for each path in `settings`, or raise `InvalidConfigError`."""
    if "files" not in settings:
        raise _invalid("must include files")
    if not isinstance(settings["files"], Mapping):
        raise _invalid("invalid, files must be a dict")
    coalesce = bool(config.as_bool(settings.get("coalesce")))
    for cached_config, cached_coalesce, cached in _cache:
        if cached_config == settings["files"] and cached_coalesce == coalesce:
            return cached
    parsed = Files({}, {})
    for path, options in settings["files"].items():
        try:
            parsed.rules[str(path)] = _parse_rule(path, options, coalesce)
        except _UnusablePathError as error:
            parsed.skipped[str(path)] = str(error)
    if parsed.skipped and not parsed.rules:
        raise _invalid(next(iter(parsed.skipped.values())))
    _cache.appendleft((copy.deepcopy(settings["files"]), coalesce, parsed))
    return parsed


def _parse_rule(path: object, options: object, coalesce: bool) -> WatchRule:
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
        mask=[*_parse_mask(options.get("mask", [])), *flags],
        recurse=options.get("recurse", False),
        auto_add=options.get("auto_add", False),
        coalesce=coalesce,
    )
    try:
        # Check the mask alone first, because for a bad mask stock refuses the whole beacon.
        rule("/", exclude=(), exclude_regex=())
    except ValueError as error:
        raise _invalid(str(error)) from None
    plain, regexes = _parse_excludes(options.get("exclude"))
    try:
        return rule(str(path), exclude=plain, exclude_regex=regexes)
    except UnicodeError as error:
        raise _UnusablePathError(f"has text that is not Unicode: {error}") from None
    except ValueError as error:
        raise _UnusablePathError(str(error)) from None


def _parse_mask(mask: object) -> list[str]:
    if isinstance(mask, str):
        return re.findall(r"[^\s,|]+", mask)
    if not isinstance(mask, list):
        raise _invalid("mask must be list")
    return [str(name) for name in mask]


def _parse_excludes(excludes: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the plain excludes and the regexes."""
    plain, regexes = [], []
    for exclude in excludes if isinstance(excludes, list) else [excludes]:
        if isinstance(exclude, list):
            raise _UnusablePathError(
                f"has the exclude {exclude!r}, which is a list inside the list"
            )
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
    """Return `pattern` for the native module, after checking that Python can compile it."""
    try:
        re.compile(pattern)
        # Expand the named Unicode characters, which the native regex engine does not know.
        return re.sub(
            r"\\N\{(.*?)\}|\\.",
            lambda match: re.escape(unicodedata.lookup(match[1])) if match[1] else match[0],
            pattern,
        )
    except (re.error, KeyError, OverflowError, RecursionError, ValueError) as error:
        raise _UnusablePathError(
            f"has the exclude '{pattern}', which is not a valid regex: {error}"
        ) from None
