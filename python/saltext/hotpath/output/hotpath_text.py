"""An outputter that prints a result as plain text, with no heading or indent, for the metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def output(data: Any, **_: Any) -> str:
    """Return the text of `data`. Salt ends it with a newline."""
    texts = data.values() if isinstance(data, Mapping) else [data]
    return "\n".join(str(text).rstrip("\n") for text in texts)
