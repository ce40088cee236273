"""The monkey patches that connect the parts to Salt: one file for each seam in `_seams`.

Each file has a ``wrap(module)``, which runs once Salt has imported that module. It checks the
signatures that it depends on before it changes anything. Its wrappers call the stock code unless
the options of the call turn the part on, and must not import the native module until then. See
``docs/internals/hooks.md``.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

from saltext.hotpath import config
from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _imports, _seams
from saltext.hotpath._hooks._seams import Seam

#: The options that ``log_handlers/hotpath.py`` has checked. Salt loads that module anew each time.
checked_options: config.Opts | None = None


def install() -> None:
    """Wrap each seam now, or as soon as Salt imports it."""
    parts.seam_checker = _SeamChecker()
    # A program that is setting up its logging already has its options.
    salts_logging = sys.modules.get("salt._logging")
    if salts_logging and (opts := salts_logging.get_logging_options_dict()) is not None:
        skip_unused_seams(opts)
    for seam in _seams.SEAMS:
        _imports.after_import(seam.salt_module, functools.partial(_apply_hook, seam))


def skip_unused_seams(opts: config.Opts) -> None:
    """Skip the master's seams in ``salt-minion``, which imports that code but never runs it."""
    if opts.get("__cli") == "salt-minion":
        _seams.skip_master_seams()


class _SeamChecker(parts.SeamChecker):
    """Imports the review only on demand, since a program with every part off needs none."""

    def review(self, names: list[str], opts: config.Opts) -> None:
        from saltext.hotpath._hooks import _review_policy

        _review_policy.review(names, opts)

    def review_again(self, part: str) -> None:
        from saltext.hotpath._hooks import _review_policy

        _review_policy.review_again(part)

    def import_seams(self, part: str) -> None:
        for seam in _seams.of(part):
            with _standing_down_on_error(seam):
                importlib.import_module(seam.salt_module)


def _apply_hook(seam: Seam, module: ModuleType) -> None:
    if seam.hook is None or not _seams.is_used(seam):
        return
    with _standing_down_on_error(seam):
        importlib.import_module(f"{__name__}.{seam.hook}").wrap(module)


@contextlib.contextmanager
def _standing_down_on_error(seam: Seam) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        parts.stand_down(seam.part, f"{seam.salt_module} is not as expected ({error})")
