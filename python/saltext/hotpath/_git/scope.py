"""Context variables by which the hooks tell the provider which of Salt's calls it is running in.

Salt's loader passes context variables on to the functions that it calls. Every minion imports this
module, so it must not load the native module.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from saltext.hotpath._native import GitSnapshot

log = logging.getLogger(__name__)

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` for the length of a ``with`` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class PillarCompile:
    """The state of one compile of a minion's pillar."""

    def __init__(self, on_demand: object = None) -> None:
        #: The ``ext_pillar`` source that the minion has sent, if any.
        self.on_demand = on_demand
        self.errors: list[str] = []
        #: By cache folder, ref and fallback: the ref and the commit that were first resolved. Later
        #: remotes with the same key get the same commit, even if an update comes in between.
        self.commits: dict[tuple[str, str, str | None], tuple[str, str]] = {}
        #: Each snapshot that the compile has been given, and the id of its remote.
        self.snapshots: list[tuple[str, GitSnapshot]] = []

    def release_snapshots(self) -> None:
        """Unpin the snapshots, and report any that was damaged during the compile.

        Salt would not notice the damage, because it takes a missing top file for an empty pillar.
        """
        # Empty the list, since Salt's loaders keep this object alive until a garbage collection.
        snapshots, self.snapshots = self.snapshots, []
        for remote, snapshot in snapshots:
            if path := snapshot.damage():
                self.fail(
                    f"git_pillar remote '{remote}' may be incomplete: "
                    f"{path} was removed or changed during the compile"
                )

    def fail(self, message: str) -> None:
        log.error("%s", message)
        self.errors.append(message)


pillar_compile: ContextVar[PillarCompile | None] = ContextVar("pillar_compile", default=None)

#: Whether a pillar is being compiled, be it from git or not.
is_compiling: ContextVar[bool] = ContextVar("is_compiling", default=False)

#: Whether gitfs is being updated by the master's schedule.
is_scheduled: ContextVar[bool] = ContextVar("is_scheduled", default=False)

#: Whether gitfs is being updated only because a master is opening a file client.
is_opening_file_client: ContextVar[bool] = ContextVar("is_opening_file_client", default=False)

#: The results, by cache folder, of the fetches that ``git_pillar.update`` has just made.
prefetched: ContextVar[dict[str, bool | None] | None] = ContextVar("prefetched", default=None)

#: The ``cachedir`` that holds gitfs's cache, while Salt has put a temporary one in the options.
real_cachedir: ContextVar[str | None] = ContextVar("real_cachedir", default=None)
