"""The summary of the doctor's result: the verdict, and then each finding with its fix."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import salt.utils.args

from saltext.hotpath import config
from saltext.hotpath._monitoring import doctor, text
from saltext.hotpath._monitoring.finding import INFO, SERIOUS, SEVERITIES, WARNING, Finding, verdict
from saltext.hotpath._monitoring.summary import times
from saltext.hotpath._monitoring.summary.page import BAD, GOOD, HEADING, NOTICE, Page

#: The lowest `rank` of a result that has nothing wrong.
HEALTHY = SEVERITIES.index(INFO)
COLOURS = {SERIOUS: BAD, WARNING: NOTICE, INFO: HEADING}

_ROLLBACK_PASSED = "Stock Salt can take over. Checked beacons, git, schedule, reactors, requests."
#: The most findings that are remembered in `_first_shown_for`.
_MAX_REMEMBERED = 10_000
#: The minion under which each finding was shown in full. ``salt`` prints each minion's result as
#: it arrives, in a call of its own, so only the process can know what is on the screen already.
_first_shown_for: dict[Finding, str] = {}


def rank(result: Mapping[str, Any]) -> int:
    """Return the index of the worst severity in a result. It is highest if there is no finding."""
    return min(map(_rank, _parse(result)), default=len(SEVERITIES))


def add(page: Page, minion: str | None, result: Mapping[str, Any], opts: config.Opts) -> None:
    findings = sorted(_parse(result), key=_rank)
    colour = GOOD if rank(result) >= HEALTHY else COLOURS[SEVERITIES[rank(result)]]
    headline = verdict(findings)
    if "summary" not in result:
        if not findings and _asks_about_rollback(opts):
            headline = _ROLLBACK_PASSED
    elif minion is None or not findings:
        headline = result["summary"]

    if minion is None:
        page.line(headline, colour)
        _add_in_full(page, findings, is_spaced=True)
        return
    page.line(headline, colour, label=f"{minion}: ", label_colour=colour, hang=4)
    # A long-lived process, such as salt-api, has no one screen.
    shown = _first_shown_for if opts.get("__cli") == "salt" else {}
    repeated: dict[str, Counter[str]] = {}
    for finding in filter(shown.__contains__, findings):
        repeated.setdefault(shown[finding], Counter())[finding.check] += 1
    new = [finding for finding in findings if finding not in shown]
    with page.indented():
        _add_in_full(page, new, is_spaced=False)
        for other, checks in repeated.items():
            names = (f"{check} ({n})" if n > 1 else check for check, n in checks.items())
            page.line(f"As on {other}: {', '.join(names)}", hang=4)
    if len(shown) < _MAX_REMEMBERED:
        shown.update(dict.fromkeys(new, minion))


def _asks_about_rollback(opts: config.Opts) -> bool:
    """Tell from the command line, since that result looks like an older minion's diagnosis."""
    if opts.get("fun") != "hotpath.doctor":
        return False
    arguments, keywords = salt.utils.args.parse_input(opts.get("arg") or [], condition=False)
    return doctor.is_rollback(arguments[0] if arguments else keywords.get("rollback"))


def _add_in_full(page: Page, findings: Sequence[Finding], *, is_spaced: bool) -> None:
    """Add the findings. Neighbours that differ only in their message share a heading and a fix."""
    for (severity, check, fix), group in itertools.groupby(
        findings, key=lambda finding: (finding.severity, finding.check, finding.fix)
    ):
        if is_spaced:
            page.gap()
        page.line(f"{severity}: {check}", COLOURS.get(severity, NOTICE))
        with page.indented(2):
            for finding in group:
                page.line(times.as_ages(finding.message))
            page.line(fix, label="Fix: ", label_colour=GOOD)


def _parse(result: Mapping[str, Any]) -> list[Finding]:
    entries = (one if isinstance(one, Mapping) else {"message": one} for one in result["findings"])
    return [
        Finding(*(text.printable(entry.get(key, "unknown")) for key in Finding._fields))
        for entry in entries
    ]


def _rank(finding: Finding) -> int:
    """A severity that this release does not know counts as a warning."""
    return SEVERITIES.index(finding.severity if finding.severity in SEVERITIES else WARNING)
