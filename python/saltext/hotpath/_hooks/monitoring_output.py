"""Makes Salt's commands print the status and the doctor's result through our outputter.

The command that prints must choose. If a minion named the outputter in its return, as is usual, a
master without this package would log an error for each minion. If the runner named it, that would
change the runner's data.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require

_FUNCTIONS = ("hotpath.status", "hotpath.doctor")


def wrap(output: ModuleType) -> None:
    stock = require(output, "try_printout", "data", "out", "opts", "kwargs")

    @functools.wraps(stock)
    def try_printout(data: Any, out: Any, opts: Any, **kwargs: Any) -> Any:
        # Salt prefers an ``--out`` in the options to the outputter that is passed to it.
        is_ours = (
            opts is not None and opts.get("fun") in _FUNCTIONS and not opts.get("print_metadata")
        )
        return stock(
            data, "hotpath" if is_ours and isinstance(data, Mapping) else out, opts, **kwargs
        )

    output.try_printout = try_printout  # type: ignore[attr-defined]
