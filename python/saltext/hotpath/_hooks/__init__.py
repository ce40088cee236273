"""The only code that changes Salt: one file for each seam that `_seams` lists.

Each file has a ``wrap(module)``, which runs once Salt has imported that module. It checks the
module's shape before it changes anything, and its wrappers call the stock code unless the options
of the call turn the part on. It must not import the native module until then.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType

from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _imports, _seams
from saltext.hotpath._hooks._seams import Seam


def install() -> None:
    """Wrap each seam now, or as soon as Salt imports it."""
    for seam in _seams.SEAMS:
        _imports.after_import(seam.salt_module, functools.partial(_take_over, seam))


def leave_out_masters_seams() -> None:
    """This program is a minion, which imports much of the master's code and never runs it."""
    _seams.leave_out_masters()


def check(part: str) -> None:
    """Import the seams of `part`, so that an obstacle is known before Salt first uses them."""
    for seam in _seams.of(part):
        with _standing_down_on_error(seam):
            importlib.import_module(seam.salt_module)


def _take_over(seam: Seam, module: ModuleType) -> None:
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
