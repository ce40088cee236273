"""Keeps the remotes that have signers from stock's providers, which verify no signature."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._core import log_once, parts, redact
from saltext.hotpath._git import scope, selection, signers


def why_stock_serves(role: str, opts: config.Opts) -> str:
    provider = opts.get(f"{role}_provider")
    if provider and not _git.is_named(role, opts):
        return f"{role}_provider is {provider}"
    if not provider and _git.PART not in config.choice(opts).parts:
        return f"the part {_git.PART} is off"
    if obstacle := parts.obstacle(_git.PART, opts):
        return f"the part {_git.PART} stood down: {obstacle}"
    return selection.why_left_to_stock(role, opts) or "its caller needs Salt's own classes"


def left_for_stock(stock: Any, entries: Iterable[object]) -> list[object]:
    """Return the `entries` that a ``GitBase`` of Salt's may serve, and report the others."""
    role, opts, kept = stock.role, stock.opts, []
    for entry in entries:
        if signers.of_entry(role, opts, entry) is None:
            kept.append(entry)
            continue
        # Stock would go on listing the remote's saltenvs from this file.
        with contextlib.suppress(OSError, AttributeError):
            os.remove(stock.env_cache)
        shown = redact.remote(signers.written(entry))
        message = (
            f"{role} remote '{shown}' is not served: it has signers, and "
            "Salt's own providers verify no signature. "
            f"Those run since {why_stock_serves(role, opts)}"
        )
        if role == "git_pillar" and (pillar_compile := scope.pillar_compile.get()):
            pillar_compile.fail(message)
        else:
            log_once.error(message)
    return kept
