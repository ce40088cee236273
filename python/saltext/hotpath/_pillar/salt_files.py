"""Tells from its ``stat`` alone that a file or folder of Salt's own install has not changed.

Those are many and change only in an upgrade. Everything that a site writes is compared by content.
"""

from __future__ import annotations

import os
import time

import salt

_INSTALL = os.path.join(os.path.dirname(os.path.realpath(salt.__file__)), "")
#: A second change within one tick of a filesystem's clock leaves the times as they are. The
#: coarsest tick is two seconds, so a stamp is trusted only once it is older than this.
_SETTLED_NS = 3 * 10**9

Stamp = tuple[int, int, int, int, int]


def is_salts(path: str) -> bool:
    return path.startswith(_INSTALL)


def stamp(path: str) -> Stamp | None:
    """Return what any later change to `path` will alter. Take it before reading `path`.

    Return None if `path` is not Salt's, is missing, or has changed too recently.
    """
    if not is_salts(path):
        return None
    now = time.time_ns()
    try:
        found = os.stat(path)
    except OSError:
        return None
    if now - found.st_ctime_ns < _SETTLED_NS:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
