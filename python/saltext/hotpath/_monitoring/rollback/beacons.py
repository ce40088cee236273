"""Checks whether stock's inotify and service beacons would accept a ``beacons`` config."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._beacons import sources
from saltext.hotpath._beacons.base import merged
from saltext.hotpath._beacons.common_settings import normalized
from saltext.hotpath._beacons.inotify_config import AUDIT_OPTIONS
from saltext.hotpath._monitoring.finding import Finding
from saltext.hotpath._monitoring.rollback.finding import differs, refuses

#: When Salt reads one of these keys, it deletes the whole list item that contains it.
_READ_BY_SALT = ("interval", "enabled", "disable_during_state_run")
#: Stock either applies these under a path, or is meant to ignore them.
_PORTABLE_OPTIONS = ("mask", "recurse", "auto_add", "exclude", *AUDIT_OPTIONS)
_SERVICE_SWITCHES = ("onchangeonly", "emitatstartup", "is_running_state")


def findings(beacons: object, place: str) -> Iterator[Finding]:
    """`place` says where the config is, such as "the pillar", for the messages."""
    for name, items in beacons.items() if isinstance(beacons, Mapping) else ():
        if not isinstance(items, list):
            continue
        settings, beacon = merged(items), f"The beacon {name} in {place}"
        module = str(settings.get("beacon_module") or name)
        kind = module.removeprefix("hotpath_")
        if kind not in ("inotify", "service"):
            continue
        if module != kind:
            yield refuses(
                f"{beacon} runs the module {module}, which stock Salt lacks.",
                f"Write beacon_module: {kind}.",
            )
        yield from _list_items(beacon, items)
        stock = importlib.import_module(f"salt.beacons.{kind}")
        yield from (_inotify if kind == "inotify" else _service)(beacon, settings, stock)


def merging(opts: config.Opts, pillar: config.Opts) -> Iterator[Finding]:
    """Find the beacons that run only because of ``hotpath_merge_beacons``."""
    hidden = sources.hidden_by_pillar(opts, pillar)
    if hidden and config.MERGE_BEACONS.judge(opts)[0]:
        yield differs(
            f"Under stock Salt the pillar hides these beacons of the config: {', '.join(hidden)}.",
            "Move them to the pillar.",
        )


def _list_items(beacon: str, items: list[Any]) -> Iterator[Finding]:
    """Check the settings that Salt itself reads from a beacon's list, such as ``interval``."""
    for item in items:
        if isinstance(item, Mapping) and len(item) > 1:
            for key in (key for key in _READ_BY_SALT if key in item):
                yield refuses(
                    f"{beacon} has other settings in the list item of {key}, which stock drops.",
                    f"Give {key} a list item of its own.",
                )
    written, meant = merged(items), merged(normalized(items))
    for key in (key for key in written if written[key] != meant[key]):
        # An interval that is not a number makes Salt stop all of its beacons.
        if key == "interval" or not meant[key]:
            yield _quoted(beacon, key, written[key], is_fatal=key == "interval")


def _quoted(subject: str, key: str, value: object, *, is_fatal: bool = False) -> Finding:
    """Report a number or a boolean that is written as a string."""
    return (refuses if is_fatal else differs)(
        f"{subject} has {key}: {value!r}, which stock Salt does not read as it is meant.",
        "Write a plain number, True or False, without quotes.",
    )


def _validated(subject: str, stock: Any, key: str, name: object, options: object) -> list[Finding]:
    """Have stock validate one path or service. Given several, it reports only the first error."""
    is_valid, reason = stock.validate([{key: {name: options}}])
    message = f"{subject} makes stock Salt refuse the whole beacon: {reason}"
    return [] if is_valid else [refuses(message, "Write it as stock's beacon documents it.")]


def _inotify(beacon: str, settings: Mapping[str, Any], stock: Any) -> Iterator[Finding]:
    if not stock.HAS_PYINOTIFY:
        needed = "pyinotify pyasyncore" if sys.version_info >= (3, 12) else "pyinotify"
        yield refuses(
            f"{beacon} needs pyinotify under stock Salt, and that cannot be imported.",
            f"Run salt-pip install {needed}, or name them in hotpath_rollout:stock_needs.",
        )
    if not isinstance(coalesce := settings.get("coalesce"), bool) and config.as_bool(coalesce):
        yield _quoted(beacon, "coalesce", coalesce)
    files = settings.get("files")
    for path, options in files.items() if isinstance(files, Mapping) else ():
        subject = f"{beacon}, for {path},"
        yield from _validated(subject, stock, "files", path, options)
        if re.search(r"[*?[]", str(path)):
            yield differs(
                f"{subject} has a wildcard. Stock Salt watches only a file of that very name.",
                "Name each file, or watch their folder.",
            )
        if isinstance(options, Mapping):
            if ignored := [str(option) for option in options if option not in _PORTABLE_OPTIONS]:
                yield differs(
                    f"{subject} has {' and '.join(ignored)}, which stock Salt ignores there.",
                    "Put coalesce beside files, and excl_unlink, oneshot or onlydir in the mask.",
                )
            yield from _excludes(subject, options.get("exclude"))


def _excludes(subject: str, excludes: object) -> Iterator[Finding]:
    if excludes and not isinstance(excludes, list):
        message = f"{subject} has an exclude that is not in a list, which stock Salt ignores."
        yield differs(message, "Put it in a list.")
    for exclude in excludes if isinstance(excludes, list) else ():
        preamble = f"{subject} has the exclude {exclude!r}"
        pattern, options = exclude, None
        try:
            if isinstance(exclude, Mapping):
                pattern, options = next(iter(exclude.items()))
                options = {**options}
            # Stock's beacon passes each exclude to pyinotify as a regex, even a wildcard pattern.
            re.compile(pattern)
        except (re.error, StopIteration, TypeError):
            yield refuses(
                f"{preamble}, on which stock's beacon fails.",
                "Start a wildcard with the whole path, or write {<pattern>: {regex: True}}.",
            )
            continue
        is_regex = options is not None and config.as_bool(options.get("regex"))
        is_plain = options is None and pattern.startswith("/")
        if not (is_plain or (is_regex and len(exclude) == 1)):
            yield differs(
                f"{preamble}, which stock Salt does not apply as it is meant.",
                "Write each exclude as a list item of its own, starting with the whole path.",
            )


def _service(beacon: str, settings: Mapping[str, Any], stock: Any) -> Iterator[Finding]:
    services = settings.get("services")
    for name, options in services.items() if isinstance(services, Mapping) else ():
        subject = f"{beacon}, for {name},"
        yield from _validated(subject, stock, "services", name, options)
        for key, value in options.items() if isinstance(options, Mapping) else ():
            # Each option that stock's beacon reads is a string constant in its code.
            if key not in stock.beacon.__code__.co_consts:
                message = f"{subject} has {key}, which this Salt's own beacon ignores."
                yield differs(message, "Do without it, or filter the events in the reactor.")
            elif key == "delay" and not isinstance(value, (int, float)):
                yield _quoted(subject, key, value, is_fatal=True)
            elif key in _SERVICE_SWITCHES and not isinstance(value, bool):
                yield _quoted(subject, key, value)
