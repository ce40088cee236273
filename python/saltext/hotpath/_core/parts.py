"""Decides whether a part runs: the config must turn it on, and it must not have stood down.

A part stands down, which leaves its work to stock Salt, if the native module cannot be loaded, if
Salt's code is not what the part was written for, or if the system lacks something that it needs.
The state is per process, and forked children inherit it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator

from saltext.hotpath import config
from saltext.hotpath._core import log_once

#: The hooks that feed the status and the alerts are reported like a part, but have no switch.
MONITORING = "monitoring"

# The kinds of stand-down, by which the doctor chooses its advice. Status files store these values.
#: This package does not suit this Salt or this system, or is damaged.
INCOMPATIBLE = "incompatible"
#: The filesystem of the git cache does not support ``fcntl`` locks.
NO_KERNEL_LOCKS = "no_kernel_locks"


class SeamChecker:
    """Checks Salt's code on behalf of the parts. `_hooks`, which knows the seams, implements it.

    This base class checks nothing. It stays in use only in a damaged install, where the native
    module is blocked, so that every part stands down anyway.
    """

    def review(self, names: list[str], opts: config.Opts) -> None:
        """Compare the code that the parts `names` depend on with the reviewed releases."""

    def review_again(self, part: str) -> None:
        """Note the functions that other code has replaced since the review."""

    def import_seams(self, part: str) -> None:
        """Import the Salt modules that `part` hooks, so that any mismatch is known now."""


seam_checker = SeamChecker()

#: Called with a part's name when that part stands down, or meets unreviewed code.
listeners: list[Callable[[str], None]] = []

#: The reason and the kind of each part's stand-down.
_stood_down: dict[str, tuple[str, str]] = {}
#: The parts whose review has finished.
_reviewed: set[str] = set()
#: For each part, the names of Salt's definitions that match no reviewed release.
_unreviewed: dict[str, set[str]] = {}
#: The unreviewed definitions that a warning has already named.
_logged_unreviewed: set[str] = set()
#: The parts whose problems are logged as soon as they are found, and not at their next use.
_logged_eagerly: set[str] = set()


def is_on(part: str, opts: config.Opts) -> bool:
    """Return whether `part` serves a call made with `opts`."""
    return part in config.choice(opts).parts and can_run(part, opts)


def can_run(part: str, opts: config.Opts | None = None) -> bool:
    """Return whether `part`, which the config asks for, can run. Log each problem once."""
    reason = obstacle(part, opts)
    if reason:
        log_once.warning(f"The hotpath part {part} stands down and stock Salt runs: {reason}")
    elif part in _unreviewed:
        _warn_of_unreviewed([part])
    return not reason


def obstacle(part: str, opts: config.Opts | None = None) -> str | None:
    """Return why `part` cannot run, or None if it can. This loads the native module.

    The first call for a part reviews Salt's code. The `opts` of that call decide the outcome for
    this process and its children.
    """
    if part != MONITORING and part not in _reviewed:
        _review([part], {} if opts is None else opts)  # A truth test would count the options.
    if part in _stood_down:
        return _stood_down[part][0]
    return None if part == MONITORING else native_error()


def obstacle_kind(part: str) -> str:
    """Return the kind of the reason that `obstacle` has given."""
    return _stood_down[part][1] if part in _stood_down else INCOMPATIBLE


def review_again(part: str, opts: config.Opts) -> None:
    """Note the functions that other code has replaced since the review. No part stands down."""
    if not obstacle(part, opts):
        seam_checker.review_again(part)


def unreviewed(part: str) -> list[str]:
    """Return the unreviewed definitions of Salt's that `part` replaces or relies on."""
    return sorted(_unreviewed.get(part, ()))


def stand_down(part: str, reason: str, *, kind: str = INCOMPATIBLE) -> None:
    """Record that `part` cannot run. Only the first reason is kept."""
    if part not in _stood_down:
        _stood_down[part] = reason, kind
        _notify(part)


def note_unreviewed(part: str, names: Iterable[str]) -> None:
    """Record that `part` depends on the unreviewed definitions `names`."""
    if new := set(names) - _unreviewed.get(part, set()):
        _unreviewed.setdefault(part, set()).update(new)
        _notify(part)


@contextlib.contextmanager
def reviewing(*parts: str) -> Iterator[None]:
    """Make `parts` stand down if their review raises, as when our own files are unreadable."""
    try:
        yield
    except Exception as error:
        for part in parts:
            stand_down(part, f"Salt's code cannot be compared with the reviewed code ({error})")


def check_at_startup(opts: config.Opts) -> None:
    """Review the parts and log their problems before the daemon forks, so no child repeats it."""
    if parts := sorted(config.choice(opts).parts):
        _review([part for part in parts if part not in _reviewed], opts)
        _warn_of_unreviewed([part for part in parts if not obstacle(part)])
        for part in (*parts, MONITORING):
            log_eagerly(part)


def log_eagerly(part: str) -> None:
    """Log the known problems of `part` now, and each later one as soon as it is found."""
    _logged_eagerly.add(part)
    can_run(part)


@functools.cache
def native_error() -> str | None:
    """Load the native module, or return why it cannot be loaded."""
    try:
        importlib.import_module("saltext.hotpath._native")
    except Exception as error:
        return f"the native module cannot be loaded ({error})"
    return None


def _review(parts: list[str], opts: config.Opts) -> None:
    if not parts:
        return
    with reviewing(*parts):
        seam_checker.review(parts, opts)
    # This comes last, so that another thread does not mistake an unfinished review for a pass.
    _reviewed.update(parts)


def _notify(part: str) -> None:
    for listener in listeners:
        listener(part)
    if part in _logged_eagerly:
        can_run(part)  # Called for its warning.


def _warn_of_unreviewed(parts: list[str]) -> None:
    """Log one warning for all of `parts`, since several can depend on the same code."""
    parts = [part for part in parts if not _unreviewed.get(part, set()) <= _logged_unreviewed]
    if parts:
        names = sorted(set().union(*(_unreviewed[part] for part in parts)) - _logged_unreviewed)
        _logged_unreviewed.update(names)
        log_once.warning(
            f"saltext-hotpath runs {', '.join(parts)} on unreviewed code of Salt's, so a fix "
            f"in that code may not apply: {', '.join(names)}. Install a saltext-hotpath that "
            "knows this Salt."
        )
