"""Reports the refs that an update has not moved, since no trusted key has signed their commit."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._core import alerts

log = logging.getLogger(__name__)

#: The most refs that the log, an alert or the status names. Each also gives the total.
MAX_NAMED = 20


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


def parse(fields: Iterable[tuple[str, str, str, str | None]]) -> list[Refused]:
    return [Refused(*items) for items in fields]


def summary(refused: Sequence[Refused], total: int | None = None) -> str:
    named = refused[:MAX_NAMED]
    more = (total or len(refused)) - len(named)
    return "; ".join(map(str, named)) + (f"; and {more} more refs are refused" if more else "")


def as_data(refused: Sequence[Refused]) -> list[dict[str, Any]]:
    return [one._asdict() for one in refused[:MAX_NAMED]]


def report(
    opts: config.Opts,
    remote: dict[str, str],
    folder: str,
    change: tuple[list[Refused], list[Refused]],
    *,
    is_explicit: bool,
) -> None:
    """Log and alert each refusal once. Whoever asks for an update is told of the old ones too.

    `remote` has the ``role`` and the ``remote``, and `change` the refusals before and after.
    """
    before, after = change
    known = set(before)
    new = [one for one in after if one not in known]
    if shown := (new + [one for one in after if one in known] if is_explicit else new):
        log.error(
            "Refusing commits of %s remote '%s' that have no trusted signature: %s",
            *(remote["role"], remote["remote"], summary(shown)),
        )
    subject = f"signatures of {folder}"
    if new:
        data = {"error": summary(new), "refs": as_data(new), "total": len(after)}
        alerts.fire(opts, "git/signature/refused", subject, {**remote, **data})
    elif before and not after:
        alerts.fire(opts, "git/signature/recovered", subject, remote)
