"""Decides what a part does about unreviewed code: stand down, or run with a warning."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

from saltext.hotpath import _git, _review, config
from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _imports, _seams
from saltext.hotpath._review import Changes, Declared


def decide(parts: list[str], opts: config.Opts) -> None:
    """Review each of `parts` before it serves anything."""
    try:
        for part in parts:
            changes: Changes = {}
            for names in _review.declared(_seams.of(part)):
                changes.update(_review.in_source(names))
                if module := sys.modules.get(names.module):
                    changes.update(_review.in_memory(names, module))
                else:
                    # The part cannot stand in for code before Salt has imported it.
                    on_import = functools.partial(_decide_on_import, part, opts, names)
                    _imports.after_import(names.module, on_import)
            _weigh(part, opts, changes)
    finally:
        _review.forget_files()


def look_again(part: str) -> None:
    """Note what other code has replaced since the decision. The part may have served by now."""
    for names in _review.declared(_seams.of(part)):
        if module := sys.modules.get(names.module):
            parts.note_unreviewed(part, _review.in_memory(names, module))


def _decide_on_import(part: str, opts: config.Opts, names: Declared, module: ModuleType) -> None:
    with parts.reviewing(part):
        changes = _review.in_memory(names, module)
        # An import hook can take a module from another place than Salt's folder.
        if module.__file__ != _review.source_path(sys.modules["salt"].__path__, names.module):
            changes.update(_review.in_source(names))
            _review.forget_files()
        _weigh(part, opts, changes)


def _weigh(part: str, opts: config.Opts, changes: Changes) -> None:
    # `read` would log a bad value, and the codec is reviewed before logging is set up.
    if not any(changes.values()) or config.RUN_UNREVIEWED.judge(opts)[0]:
        parts.note_unreviewed(part, changes)
        return
    from saltext.hotpath import _git_roles

    def run_only_if_needed(gitfs: ModuleType) -> None:
        with parts.reviewing(part):
            if _git_roles.without_stock_provider(gitfs, opts):
                parts.note_unreviewed(part, changes)
            else:
                _stand_down(part, changes)

    if part == _git.PART and _git_roles.in_use(opts):
        # Importing it now could make pygit2 remember the home of root, and not of Salt's user.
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
