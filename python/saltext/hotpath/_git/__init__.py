"""The git provider: replacements for Salt's ``GitFS``, ``GitPillar`` and ``WinRepo``.

This module decides which roles they serve. Every Salt program imports it, so it must not import the
native module.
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
ROLES = config.GIT_ROLES

#: ``fcntl.F_OFD_SETLK``, which a Python that was built with old kernel headers lacks.
_F_OFD_SETLK = 37


class NeedsStockError(Exception):
    """A constructor got an argument that only stock's own classes support."""


class Declared(NamedTuple):
    """The names of the options that a constructor's caller allows on its remotes."""

    per_remote_overrides: tuple[str, ...] = ()
    per_remote_only: tuple[str, ...] = ("name",)
    global_only: tuple[str, ...] = ()

    @classmethod
    def of(cls, *args: Iterable[str], **kwargs: Iterable[str]) -> Declared:
        """Take the arguments as Salt's ``init_remotes`` does."""
        return cls(*map(tuple, args), **{name: tuple(options) for name, options in kwargs.items()})


def is_named(role: str, opts: config.Opts) -> bool:
    """Return whether the config has ``<role>_provider: hotpath``."""
    return str(opts.get(f"{role}_provider")).strip().lower() == NAME


def may_be_commit_id(name: str) -> bool:
    return re.fullmatch("[0-9a-fA-F]{4,40}", name) is not None


def serves(role: str, opts: config.Opts) -> bool:
    """Return whether our provider, and not one of Salt's, serves `role`."""
    if not is_named(role, opts) and (
        opts.get(f"{role}_provider") or not parts.is_on(PART, opts) or _stock_would_run_git()
    ):
        return False
    _require_kernel_locks(opts["cachedir"])
    return parts.can_run(PART, opts)


@functools.lru_cache(16)
def _require_kernel_locks(cachedir: str) -> None:
    """Stand down if `cachedir` does not support locks. An update reports any other error."""
    whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    try:
        os.makedirs(cachedir, exist_ok=True)
        with tempfile.TemporaryFile(dir=cachedir) as probe:
            fcntl.fcntl(probe, _F_OFD_SETLK, whole_file)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            reason = f"the filesystem of {cachedir} has no kernel locks"
            parts.stand_down(PART, reason, kind=parts.NO_KERNEL_LOCKS)


def _stock_would_run_git() -> bool:
    """Return whether stock would pick GitPython or gitcli, which run the ``git`` command.

    The site may then rely on ``~/.ssh/config`` or credential helpers, which we do not read.
    """
    import salt.utils.gitfs as stock

    if stock.PYGIT2_VERSION:
        return False
    has_provider = stock.GITPYTHON_VERSION or "gitcli" in stock.GIT_PROVIDERS
    return bool(has_provider and shutil.which("git"))
