"""Decides whether a part runs: it must be asked for, and nothing may stand in its way."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator

from saltext.hotpath import config
from saltext.hotpath._core import log_once

#: The seams of the status and the alerts. They are reported like a part, but have no switch.
MONITORING = "monitoring"

_obstacles: dict[str, str] = {}
#: For each part that has been reviewed, the code of Salt's that is that of no reviewed release.
_unreviewed: dict[str, set[str]] = {}
_reviewed: set[str] = set()
_announced: set[str] = set()
#: The unreviewed code that a warning has named.
_warned_of: set[str] = set()

#: Each is told of a part that has stood down, or that has met unreviewed code.
listeners: list[Callable[[str], None]] = []


def is_on(part: str, opts: config.Opts) -> bool:
    """Return whether `part` serves a call made with `opts`."""
    return part in config.choice(opts).parts and can_run(part, opts)


def can_run(part: str, opts: config.Opts | None = None) -> bool:
    """Return whether `part`, which someone asked for, can run. Warn once of what is wrong."""
    reason = obstacle(part, opts)
    if reason:
        log_once.warning(f"The hotpath part {part} stands down and stock Salt runs: {reason}")
    elif part in _unreviewed:
        _warn_of_unreviewed([part])
    return not reason


def obstacle(part: str, opts: config.Opts | None = None) -> str | None:
    """Return why `part` cannot run, if there is a reason. This loads the native module.

    The first call reviews Salt's code, and its `opts` decide for this process and its children.
    """
    if part == MONITORING:
        return _obstacles.get(part)
    if part not in _reviewed:
        _review([part], opts or {})
    return _obstacles.get(part) or native_fault()


def review_again(part: str, opts: config.Opts) -> None:
    """Look for functions that other code has replaced since the review. No part stands down."""
    if not obstacle(part, opts):
        from saltext.hotpath._review import verdict

        verdict.look_again(part)


def unreviewed(part: str) -> list[str]:
    """Return the code that `part` replaces or relies on, and that nobody has reviewed."""
    return sorted(_unreviewed.get(part, ()))


def stand_down(part: str, reason: str) -> None:
    """Record that `part` cannot run. The first reason stays."""
    if part not in _obstacles:
        _obstacles[part] = reason
        _tell(part)


def note_unreviewed(part: str, names: Iterable[str]) -> None:
    if new := set(names) - _unreviewed.get(part, set()):
        _unreviewed.setdefault(part, set()).update(new)
        _tell(part)


@contextlib.contextmanager
def reviewing(*parts: str) -> Iterator[None]:
    """Have `parts` stand down if their review fails, as it does if our files cannot be read."""
    try:
        yield
    except Exception as error:
        for part in parts:
            stand_down(part, f"Salt's code cannot be compared with the reviewed code ({error})")


def announce(opts: config.Opts) -> None:
    """Log what is wrong now, before the daemon forks and each child would say it again."""
    if parts := sorted(config.choice(opts).parts):
        _review([part for part in parts if part not in _reviewed], opts)
        _warn_of_unreviewed([part for part in parts if not obstacle(part)])
        for part in (*parts, MONITORING):
            announce_part(part)


def announce_part(part: str) -> None:
    """Log what is wrong with `part` now, and whatever is found later as soon as it is."""
    _announced.add(part)
    can_run(part)


@functools.cache
def native_fault() -> str | None:
    """Load the native module, or return why it cannot be."""
    try:
        importlib.import_module("saltext.hotpath._native")
    except Exception as error:
        return f"the native module cannot be loaded ({error})"
    return None


def _review(parts: list[str], opts: config.Opts) -> None:
    if not parts:
        return
    with reviewing(*parts):
        from saltext.hotpath._review import verdict

        verdict.decide(parts, opts)
    # Last, so that another thread does not take an unfinished review for a passed one.
    _reviewed.update(parts)


def _tell(part: str) -> None:
    for listener in listeners:
        listener(part)
    if part in _announced:
        can_run(part)


def _warn_of_unreviewed(parts: list[str]) -> None:
    """One warning covers all of `parts`, since several can depend on the same code."""
    parts = [part for part in parts if not _unreviewed.get(part, set()) <= _warned_of]
    if parts:
        names = sorted(set().union(*(_unreviewed[part] for part in parts)) - _warned_of)
        _warned_of.update(names)
        log_once.warning(
            f"saltext-hotpath runs {', '.join(parts)} on unreviewed code of Salt's, so a fix "
            f"in that code may not apply: {', '.join(names)}. Install a saltext-hotpath that "
            "knows this Salt."
        )
