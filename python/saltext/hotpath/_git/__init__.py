"""The git provider: replacements for Salt's ``GitFS``, ``GitPillar`` and ``WinRepo``.

This module decides which roles they serve. Every Salt program imports it, so it must not import the
native module.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import importlib
import os
import re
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


def may_have_signers(opts: config.Opts) -> bool:
    """Return whether to ask `signers` about a remote. This spares most programs its import."""
    return any(opts.get(it.key) is not None for it in (config.GIT_SIGNERS, config.GIT_REMOTES))


def may_be_commit_id(name: str) -> bool:
    return re.fullmatch("[0-9a-fA-F]{4,40}", name) is not None


def serves(role: str, opts: config.Opts) -> bool:
    """Return whether our provider, and not one of Salt's, serves `role`."""
    return _is_chosen(role, opts) and not _reason_for_stock(role, opts)


def why_left_to_stock(role: str, opts: config.Opts) -> str | None:
    """Return why stock serves `role`, if the config gives it to us and the part can run."""
    return _reason_for_stock(role, opts) if _is_chosen(role, opts) else None


def _reason_for_stock(role: str, opts: config.Opts) -> str | None:
    # That module reads the remotes' options, so it needs the native module.
    reason: str | None = importlib.import_module(f"{__name__}.left_to_stock").reason(role, opts)
    return reason


def _is_chosen(role: str, opts: config.Opts) -> bool:
    if not is_named(role, opts) and (opts.get(f"{role}_provider") or not parts.is_on(PART, opts)):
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
