"""The bugs of the installed Salt that each part fixes, for the doctor's ``known_fault``."""

from __future__ import annotations

from collections.abc import Iterator

import salt.version

from saltext.hotpath._core import compat

#: The parts that fix a bug, by the daemon in which they must be on.
PARTS = {
    "master": ("git_locks", "git_provider", "request_broker"),
    "minion": ("beacons", "request_client"),
}


def fixed_by(part: str) -> Iterator[str]:
    """Yield each bug that `part` fixes, as a phrase that follows "Salt <version>"."""
    if part == "beacons":
        which = " that is set in pillar" if compat.closes_beacons_on_refresh() else ""
        yield f"leaks an inotify handle at each refresh or highstate, for each beacon{which}"
        yield "fires a service beacon with onchangeonly and emitatstartup after each highstate"
        yield "makes every beacon forget its state at each refresh, so that log lines are lost"
        yield "drops the events of all beacons while one beacon's validate function raises"
        yield "deadlocks the minion when one tick has more than about 1,800 beacon events"
    elif part == "git_locks":
        when = "in some ways" if compat.reclaims_some_git_locks() else "in any way"
        yield f"keeps a stale git lock when its holder dies {when}, so that updates stop"
    elif part == "git_provider":
        yield "leaks a descriptor and memory for each commit that pygit2 fetches"
        yield "stops the updates of all of a role's git remotes while one fetch stalls"
    elif part == "request_client":
        # Salt fixed these two inside a function, so only the version number can detect them.
        release = tuple(salt.version.__version_info__[:2])
        if (3006, 3) <= release <= (3006, 14):
            yield "wedges a minion for good when one reply is lost"
        if release == (3006, 6):
            yield "floods a minion's log with tracebacks when it starts behind a stuck master"
    elif part == "request_broker":
        yield "lets a herd of pillar requests collapse the master, which renders abandoned ones too"
