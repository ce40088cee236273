"""Decides whether our provider or one of Salt's serves a git role."""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import struct
import tempfile

from saltext.hotpath import config
from saltext.hotpath._core import parts
from saltext.hotpath._git import PART, is_named

#: ``fcntl.F_OFD_SETLK``, which a Python that was built with old kernel headers lacks.
_F_OFD_SETLK = 37


def serves(role: str, opts: config.Opts) -> bool:
    """Return whether our provider, and not one of Salt's, serves `role`."""
    return _is_chosen(role, opts) and not _reason_for_stock(role, opts)


def why_left_to_stock(role: str, opts: config.Opts) -> str | None:
    """Return why stock serves `role`, if the config gives it to us and the part can run."""
    return _reason_for_stock(role, opts) if _is_chosen(role, opts) else None


def _reason_for_stock(role: str, opts: config.Opts) -> str | None:
    # That module reads the remotes' options, so it needs the native module.
    from saltext.hotpath._git import left_to_stock

    return left_to_stock.reason(role, opts)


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
