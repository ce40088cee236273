"""The outputter's summaries of the status and of the doctor's result, made for a terminal.

The data may come from a minion of any release, or be anything that a minion chose to return. So
no key is taken for granted, and all text goes through `Page`, which makes it safe.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping
from typing import Any

import salt.utils.color

from saltext.hotpath import config
from saltext.hotpath._monitoring import text
from saltext.hotpath._monitoring.summary import findings, status
from saltext.hotpath._monitoring.summary.page import BAD, GOOD, NOTICE, Page

#: In batch mode, Salt puts these keys of a job beside the minion's id.
_JOB_KEYS = ("retcode", "jid", "failed")


def render(data: object, opts: config.Opts) -> str:
    """Summarize a runner's result, or a mapping from minions to their results."""
    colours = salt.utils.color.get_colors(opts.get("color"), opts.get("color_theme"))
    page = Page(colours, _terminal_width(opts), getattr(sys.stdout, "encoding", None) or "utf-8")
    if opts.get("__cli") == "salt-call" and isinstance(data, Mapping) and list(data) == ["local"]:
        data = data["local"]
    if not isinstance(data, Mapping) or _is_status(data) or _is_diagnosis(data):
        _add_result(page, None, data, opts)
    else:
        _add_minions(page, data, opts)
    return str(page)


def _terminal_width(opts: config.Opts) -> int | None:
    is_terminal = sys.stdout.isatty() and not opts.get("output_file")
    return shutil.get_terminal_size().columns if is_terminal or os.getenv("COLUMNS") else None


def _is_status(result: object) -> bool:
    # Minions that are called "parts" and "daemon" have results that name no role.
    daemon = result.get("daemon") if isinstance(result, Mapping) and "parts" in result else None
    return isinstance(daemon, Mapping) and "role" in daemon


def _is_diagnosis(result: object) -> bool:
    return isinstance(result, Mapping) and isinstance(result.get("findings"), list)


def _add_minions(page: Page, results: Mapping[Any, Any], opts: config.Opts) -> None:
    """Add each minion's result. Salt passes one at a time, or all at once with ``--static``."""
    if opts.get("batch") and len(results) > 1:
        results = {
            key: result
            for key, result in results.items()
            if key not in _JOB_KEYS or isinstance(result, Mapping)
        }
    for minion in sorted(results, key=lambda minion: (_rank(results[minion]), str(minion))):
        _add_result(page, text.printable(minion), results[minion], opts)
    if len(results) > 1 and any(map(_is_diagnosis, results.values())):
        healthy = sum(_rank(result) >= findings.HEALTHY for result in results.values())
        page.gap()
        # With ``--static``, Salt leaves out the minions that do not answer its first ping.
        total = f"Healthy: {healthy:,} of the {len(results):,} minions above."
        page.line(total, GOOD if healthy == len(results) else NOTICE)


def _rank(result: Any) -> int:
    """Order the results, worst first."""
    if _is_diagnosis(result):
        return findings.rank(result)
    return findings.HEALTHY if _is_status(result) else -1


def _add_result(page: Page, minion: str | None, result: Any, opts: config.Opts) -> None:
    with page.section("the result" if minion is None else f"the result of {minion}"):
        if _is_diagnosis(result):
            findings.add(page, minion, result, opts)
        elif _is_status(result):
            status.add(page, minion, result, opts)
        else:
            label = "" if minion is None else f"{minion}: "
            page.line(_explain(result), BAD, label=label, label_colour=BAD, hang=4)


def _explain(result: object) -> str:
    """Say why there is neither a status nor a diagnosis. Salt's own messages run to many lines."""
    if not isinstance(result, str):
        return text.printable(result) if result else "No result."
    first, *rest = result.strip().splitlines() or [""]
    if first.startswith("Minion did not return"):
        return first
    if first.endswith("' is not available."):
        return f"{first} saltext-hotpath is not installed there, or awaits a restart."
    # A traceback ends with its cause.
    return f"{first} ... {rest[-1]}" if "Traceback" in first and rest else result
