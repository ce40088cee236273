"""What the hooks tell the provider about the call that it is in. Salt's loader passes these on."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from saltext.hotpath._git.checkout import Resolved
    from saltext.hotpath._native import GitSnapshot

log = logging.getLogger(__name__)

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Compile:
    """One compile of a minion's pillar."""

    def __init__(self, on_demand: object = None) -> None:
        #: The ``ext_pillar`` source that the minion has sent, if any.
        self.on_demand = on_demand
        self.errors: list[str] = []
        #: The commit that each cache's ref stood for when the compile first asked.
        self.commits: dict[tuple[str, str, str | None], Resolved] = {}
        #: Each snapshot that the compile has been given, and the id of its remote.
        self.snapshots: list[tuple[str, GitSnapshot]] = []

    def release_snapshots(self) -> None:
        """Report any that is damaged, since Salt takes a missing top file for an empty pillar."""
        # Salt's loaders keep this object alive until a garbage collection.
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


pillar_compile: ContextVar[Compile | None] = ContextVar("pillar_compile", default=None)

#: Whether a pillar is being compiled, be it from git or not.
is_compiling: ContextVar[bool] = ContextVar("is_compiling", default=False)

#: Why gitfs is updated: it is "requested", "due" on the master's schedule, or "incidental".
occasion: ContextVar[str] = ContextVar("occasion", default="requested")

#: What came of the fetches that a runner has just made side by side, by cache folder.
fetched: ContextVar[dict[str, bool | None] | None] = ContextVar("fetched", default=None)

#: The ``cachedir`` that holds gitfs's cache, while Salt has put a temporary one in the options.
lasting_cachedir: ContextVar[str | None] = ContextVar("lasting_cachedir", default=None)
