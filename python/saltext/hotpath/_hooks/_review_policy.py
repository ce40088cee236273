"""Decides what a part does about unreviewed code: stand down, or run with a warning."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

from saltext.hotpath import _git, _review, config
from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _imports, _seams
from saltext.hotpath._review import Changes, Declared


def review(part_names: list[str], opts: config.Opts) -> None:
    """Review each of the parts before it serves anything."""
    try:
        for part in part_names:
            changes: Changes = {}
            for names in _review.declared(_seams.of(part)):
                changes.update(_review.in_source(names))
                if module := sys.modules.get(names.module):
                    changes.update(_review.in_memory(names, module))
                else:
                    # Checking the module on import is soon enough: until then, the part has nothing
                    # to replace.
                    on_import = functools.partial(_review_on_import, part, opts, names)
                    _imports.after_import(names.module, on_import)
            _decide(part, opts, changes)
    finally:
        _review.clear_caches()


def review_again(part: str) -> None:
    """Note what other code has replaced since the review. It is too late to stand down."""
    for names in _review.declared(_seams.of(part)):
        if module := sys.modules.get(names.module):
            parts.note_unreviewed(part, _review.in_memory(names, module))


def _review_on_import(part: str, opts: config.Opts, names: Declared, module: ModuleType) -> None:
    with parts.reviewing(part):
        changes = _review.in_memory(names, module)
        # Another import hook may have loaded the module from outside Salt's folder.
        if module.__file__ != _review.source_path(sys.modules["salt"].__path__, names.module):
            changes.update(_review.in_source(names))
            _review.clear_caches()
        _decide(part, opts, changes)


def _decide(part: str, opts: config.Opts, changes: Changes) -> None:
    """Stand down if one of `changes` validates input. Otherwise only note them.

    There are two exceptions: ``hotpath_run_unreviewed``, and a git role that no stock provider
    could serve.
    """
    # Not `read`, which logs an invalid value: the codec is reviewed before logging is set up.
    if not any(changes.values()) or config.RUN_UNREVIEWED.judge(opts)[0]:
        parts.note_unreviewed(part, changes)
        return
    from saltext.hotpath._git import configured

    def run_only_if_needed(_gitfs: ModuleType) -> None:
        with parts.reviewing(part):
            if configured.without_stock_provider(opts):
                parts.note_unreviewed(part, changes)
            else:
                _stand_down(part, changes)

    if part == _git.PART and configured.in_use(opts):
        # Importing gitfs now could make pygit2 cache root's home folder, and not that of Salt's
        # user.
        _imports.after_import("salt.utils.gitfs", run_only_if_needed)
    else:
        _stand_down(part, changes)


def _stand_down(part: str, changes: Changes) -> None:
    checks = ", ".join(sorted(name for name, is_check in changes.items() if is_check))
    parts.stand_down(
        part,
        f"it would bypass unreviewed code that checks input from the network ({checks}); "
        "hotpath_run_unreviewed: true runs it all the same",
    )
    parts.note_unreviewed(part, changes)
