"""Tells an update what to announce in the event ``salt/hotpath/git/updated``.

The update compares what each `View` serves before and after, and leaves a record in the master's
spool (``src/git/fetch/announce.rs``). `_monitoring.git_changes` turns that into the event.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._core import alerts, log_once

#: The saltenv that stands for all those that have no ref of their own. No ref has this name.
ANY_SALTENV = "*"
#: The extension of a record that is ready to be sent.
READY = "change"
#: The extension of a record that waits for winrepo's checkout.
_HELD = "held"

#: Where a link may lead, and still be followed.
LinkReach = Literal["root", "any_file", "repository"]


class View(NamedTuple):
    """How an environment is served from a remote."""

    #: None takes the name of the branch or tag, if there is no `reference`.
    saltenv: str | None
    #: None stands for one environment for each branch and tag.
    reference: str | None
    fallback: str | None
    ref_types: Sequence[str]
    root: str
    mountpoint: str
    link_reach: LinkReach = "repository"
    #: These three limit the branches and tags of a view that has no `reference`.
    excluded: Sequence[str] = ()
    whitelist: Sequence[str] = ()
    blacklist: Sequence[str] = ()


class Entry(NamedTuple):
    """One entry of the config that is served from a cache."""

    #: The JSON that the update copies into its record.
    label: str
    views: list[View]

    @classmethod
    def of(cls, role: str, remote: str, name: str | None, views: list[View]) -> Entry:
        subject = {"role": role, "remote": remote, "name": name}
        return cls(json.dumps([subject, [view._asdict() for view in views]]), views)


class Announcer(NamedTuple):
    spool: str
    #: What a record is renamed to, once its change is published.
    extension: str
    entries: list[Entry]

    @classmethod
    def of(cls, opts: config.Opts, role: str, entries: Iterable[Entry]) -> Announcer:
        distinct = list({entry.label: entry for entry in entries}.values())
        return cls(str(alerts.spool(opts)), _HELD if role == "winrepo" else READY, distinct)


def are_announced(opts: config.Opts) -> bool:
    """Return whether a master runs here, or has run, that can send the events."""
    return opts.get("__role") == "master" and os.path.isdir(alerts.spool(opts))


def release(opts: config.Opts, cache_folder: str) -> None:
    """Let the records of a winrepo remote be sent, now that its checkout is up to date."""
    if not are_announced(opts):
        return
    try:
        for path in sorted(
            alerts.spool(opts).glob(f"*-{os.path.basename(cache_folder)}-*.{_HELD}")
        ):
            path.replace(path.with_suffix(f".{READY}"))
    except FileNotFoundError:
        pass  # Another process is releasing them.
    except OSError as error:
        log_once.warning(f"Cannot announce a change of winrepo: {error.strerror}")
