"""Reports the refs that an update has not moved, since no trusted key has signed their commit."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from saltext.hotpath import config
from saltext.hotpath._core import alerts

if TYPE_CHECKING:
    from saltext.hotpath._native import GitReport

log = logging.getLogger(__name__)

#: The most refs that the log, an alert or the status names. Each also gives the total.
MAX_NAMED = 20

#: A `Refused`, as the native module returns it.
Fields = tuple[str, str, str, Optional[str]]


class Refused(NamedTuple):
    ref: str
    #: The commit at which the remote has the ref.
    commit: str
    #: Completes a sentence about the commit, as "is not signed" does.
    reason: str
    #: The last verified commit, or None if the ref is not served.
    served: str | None

    def __str__(self) -> str:
        effect = f"stays at {self.served}" if self.served else "is not served"
        return f"{self.ref} {effect}, since {self.commit} {self.reason}"


def parse(fields: Iterable[Fields] | None) -> list[Refused]:
    return [Refused(*items) for items in fields or ()]


def summary(refused: Sequence[Refused], total: int | None = None) -> str:
    named = refused[:MAX_NAMED]
    more = (total or len(refused)) - len(named)
    return "; ".join(map(str, named)) + (f"; and {more} more refs are refused" if more else "")


def describe(refused: Sequence[Refused]) -> dict[str, Any]:
    """Return the keys that the status and the alert have in common."""
    return {
        "refused": [one._asdict() for one in refused[:MAX_NAMED]],
        "refused_total": len(refused),
    }


def announce(
    opts: config.Opts, role: str, remote: str, folder: str, report: GitReport, *, repeat: bool
) -> None:
    """Log and alert the refusals that are new. With `repeat`, log the older ones too."""
    # An edit of the keys may change the reason of a refusal, which does not make it a new one.
    known = {one._replace(reason="") for one in parse(report.refused_before)}

    def is_known(one: Refused) -> bool:
        return one._replace(reason="") in known

    refused = sorted(parse(report.refused), key=is_known)
    new = [one for one in refused if not is_known(one)]
    if shown := refused if repeat else new:
        log.error(
            "Refusing commits of %s remote '%s' that have no trusted signature: %s",
            *(role, remote, summary(shown)),
        )
    subject, data = f"signatures of {folder}", {"role": role, "remote": remote}
    if new:
        details = {"error": summary(new), **describe(refused)}
        alerts.fire(opts, "git/signature/refused", subject, {**data, **details})
    elif known and not refused:
        alerts.fire(opts, "git/signature/recovered", subject, data)
