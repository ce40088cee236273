"""The git provider: stand-ins for Salt's ``GitFS``, ``GitPillar`` and ``WinRepo``.

This module says which roles they serve. Only the others load the native module.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

from saltext.hotpath import config
from saltext.hotpath._core import parts

PART = "git_provider"
NAME = "hotpath"
ROLES = ("gitfs", "git_pillar", "winrepo")

#: A Python that was built with old headers lacks the name.
_F_OFD_SETLK = 37


class NeedsStockError(Exception):
    """A constructor was given something that only stock's own classes can honour."""


class Declared(NamedTuple):
    """The options that the caller of a constructor says its remotes have."""

    per_remote_overrides: tuple[str, ...] = ()
    per_remote_only: tuple[str, ...] = ("name",)
    global_only: tuple[str, ...] = ()

    @classmethod
    def of(cls, *args: Iterable[str], **kwargs: Iterable[str]) -> Declared:
        """Take the arguments as Salt's ``init_remotes`` does."""
        return cls(*map(tuple, args), **{name: tuple(it) for name, it in kwargs.items()})


def is_named(role: str, opts: config.Opts) -> bool:
    """Return whether the operator has asked for this provider by name."""
    return str(opts.get(f"{role}_provider")).strip().lower() == NAME


def may_be_commit_id(name: str) -> bool:
    return re.fullmatch("[0-9a-fA-F]{4,40}", name) is not None


def serves(role: str, opts: config.Opts) -> bool:
    """Return whether this provider does the work of `role`."""
    if not is_named(role, opts) and (
        opts.get(f"{role}_provider") or not parts.is_on(PART, opts) or _stock_would_run_git()
    ):
        return False
    _require_kernel_locks(opts["cachedir"])
    return parts.can_run(PART, opts)


@functools.lru_cache(16)
def _require_kernel_locks(cachedir: str) -> None:
    """Stand down if there are none. Any other fault is left for an update to report."""
    whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    try:
        os.makedirs(cachedir, exist_ok=True)
        with tempfile.TemporaryFile(dir=cachedir) as probe:
            fcntl.fcntl(probe, _F_OFD_SETLK, whole_file)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            parts.stand_down(PART, f"the filesystem of {cachedir} has no kernel locks")


def _stock_would_run_git() -> bool:
    """The git command may rely on ``~/.ssh/config`` or credential helpers, which we do not read."""
    import salt.utils.gitfs as stock

    if stock.PYGIT2_VERSION:
        return False
    has_provider = stock.GITPYTHON_VERSION or "gitcli" in stock.GIT_PROVIDERS
    return bool(has_provider and shutil.which("git"))
