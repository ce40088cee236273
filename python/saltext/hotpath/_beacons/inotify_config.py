"""Parses the ``files`` of an inotify beacon. Where stock has an error message, ours is the same."""

from __future__ import annotations

import copy
import functools
import re
import unicodedata
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._beacons.base import InvalidConfigError, Settings
from saltext.hotpath._core import log_once

if TYPE_CHECKING:
    from saltext.hotpath._native import WatchRule

#: Stock accepts these only in the mask. We also accept them as options.
_FLAGS = ("dont_follow", "excl_unlink", "oneshot", "onlydir")
#: Stock ignores these, both beside ``files`` and under a path.
AUDIT_OPTIONS = ("details", "checksum", "catch_up")
#: Beside ``files`` these apply to every path, unless the path has its own value.
_SWITCHES = ("coalesce", *AUDIT_OPTIONS)
_OPTIONS = frozenset({"mask", "recurse", "auto_add", "exclude", *_SWITCHES, *_FLAGS})


class Files(NamedTuple):
    """The parsed paths of one beacon."""

    rules: dict[str, WatchRule]
    #: The reason for each path that was skipped.
    skipped: dict[str, str]


class _UnusablePathError(ValueError):
    """An error that stock's ``validate`` accepts, so only this path may be skipped for it."""


def _invalid(problem: str) -> InvalidConfigError:
    return InvalidConfigError(f"Configuration for inotify beacon {problem}.")


#: The most recent results of `parse_files`, with their input, by the text of that input. Salt
#: validates each beacon in every tick, and looking up a config is far cheaper than parsing it.
_cache: dict[str, tuple[object, Files]] = {}
_MAX_CACHED = 4096


def parse_files(settings: Settings) -> Files:
    """Compile a rule for each path in `settings`, or raise `InvalidConfigError`."""
    if "files" not in settings:
        raise _invalid("must include files")
    if not isinstance(settings["files"], Mapping):
        raise _invalid("invalid, files must be a dict")
    _warn_of_misspellings(settings)
    switches = _parse_switches(settings, dict.fromkeys(_SWITCHES, False))
    given = (settings["files"], switches)
    cached = _cache.get(key := repr(given))
    if cached and cached[0] == given:
        return cached[1]
    parsed = Files({}, {})
    for path, options in settings["files"].items():
        try:
            parsed.rules[str(path)] = _parse_rule(path, options, switches)
        except _UnusablePathError as error:
            parsed.skipped[str(path)] = str(error)
    if parsed.skipped and not parsed.rules:
        raise _invalid(next(iter(parsed.skipped.values())))
    if len(_cache) >= _MAX_CACHED:
        del _cache[next(iter(_cache))]
    _cache[key] = (copy.deepcopy(given), parsed)
    return parsed


def _warn_of_misspellings(settings: Settings) -> None:
    """Salt and its states put keys of their own beside ``files``, so only near misses count."""
    for name in settings.keys() - AUDIT_OPTIONS:
        if re.fullmatch(r"(?i)(detail|check.?sum|catch.?up)s?", str(name)):
            log_once.warning(
                f"The inotify beacon ignores the unknown option {name!r}. "
                f"The options for auditing are {', '.join(AUDIT_OPTIONS)}."
            )


def _parse_switches(options: Mapping[str, Any], defaults: dict[str, bool]) -> dict[str, bool]:
    given = (name for name in _SWITCHES if name in options)
    return {**defaults, **{name: _parse_switch(name, options[name]) for name in given}}


def _parse_switch(name: str, value: object) -> bool:
    is_on = config.as_bool(value)
    # Stock accepts any value of `coalesce`.
    if is_on is not None or value in (None, "") or name == "coalesce":
        return bool(is_on)
    if name != "checksum":
        raise _invalid(f"has {name} set to {value!r}, which is neither true nor false")
    if str(value).strip().lower() not in ("sha256", "sha-256"):
        raise _invalid(f"has checksum set to {value!r}, but the only checksum is sha256")
    return True


def _parse_rule(path: object, options: object, switches: dict[str, bool]) -> WatchRule:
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
    switches = _parse_switches(options, switches)
    flags = [flag for flag in _FLAGS if flag in options and config.as_bool(options[flag])]
    rule = functools.partial(
        WatchRule,
        mask=[*_parse_mask(options.get("mask", [])), *flags],
        recurse=options.get("recurse", False),
        auto_add=options.get("auto_add", False),
        coalesce=switches["coalesce"],
        details=switches["details"],
        checksum=switches["checksum"],
        catch_up=switches["catch_up"],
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
