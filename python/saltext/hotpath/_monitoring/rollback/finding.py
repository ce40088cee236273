"""The two kinds of finding about a roll-back."""

from __future__ import annotations

from saltext.hotpath._monitoring.finding import SERIOUS, WARNING, Finding


def refuses(message: str, fix: str) -> Finding:
    """Under stock Salt, a daemon would not start, or a beacon or a remote would not work."""
    return Finding(SERIOUS, "stock_refuses", message, fix)


def differs(message: str, fix: str) -> Finding:
    """Stock Salt would accept the config, but behave differently."""
    return Finding(WARNING, "stock_differs", message, fix)
