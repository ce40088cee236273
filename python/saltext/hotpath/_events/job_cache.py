"""Spares a job's return the read of the job's load and of its whole list of minions.

Salt calls ``local_cache.get_load`` for each return, only to learn whether the job is in the cache.
A process that has had that answer once need not ask again while the load's file is the same.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import salt.utils.jid

from saltext.hotpath import config

MAX_JOBS = 1024

#: The identity of the load's file of each job that is known to be in the cache, by path.
_stored: dict[str, tuple[int, ...]] = {}


class MasterMinionView:
    """What ``store_job`` sees of Salt's ``MasterMinion``: all of it, but for one function."""

    def __init__(self, master_minion: Any, opts: config.Opts) -> None:
        self._master_minion = master_minion
        self.returners = _Returners(master_minion.returners, opts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._master_minion, name)


class _Returners:
    def __init__(self, loader: Any, opts: config.Opts) -> None:
        self._loader = loader
        self._opts = opts

    def __contains__(self, name: str) -> bool:
        return name in self._loader

    def __getitem__(self, name: str) -> Any:
        function = self._loader[name]
        if name == "local_cache.get_load":
            return functools.partial(_is_stored, function, self._opts)
        return function


def _is_stored(get_load: Callable[[Any], object], opts: config.Opts, jid: Any) -> bool:
    jobs = os.path.join(opts["cachedir"], "jobs")
    path = os.path.join(salt.utils.jid.jid_dir(jid, jobs, opts["hash_type"]), ".load.p")
    try:
        file = os.stat(path)
    except OSError:
        return bool(get_load(jid))
    identity = file.st_ino, file.st_size, file.st_ctime_ns
    if _stored.get(path) != identity:
        if not get_load(jid):
            return False
        if len(_stored) >= MAX_JOBS:
            _stored.clear()
        _stored[path] = identity
    return True
