"""Spares a job's return the work on Salt's ``local_cache`` that an earlier return has done.

For each return, Salt reads the job's load and its whole list of minions, only to learn whether the
job is in the cache. It also writes the job's ``jid`` file again, whose time decides the expiry.
A process runs Salt's own function for its first return of a job, and whenever the file has changed.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import salt.utils.jid

from saltext.hotpath import config

MAX_JOBS = 1024
#: How the loader's name for Salt's own module ends. A site may have another of the same name.
_SALTS_OWN = ".int.returner.local_cache"


class MasterMinionView:
    """What ``store_job`` sees of Salt's ``MasterMinion``: all of it, but for two functions."""

    def __init__(self, master_minion: Any, opts: config.Opts) -> None:
        self._master_minion = master_minion
        loader = master_minion.returners
        if "_hotpath_returners" not in vars(loader):
            loader._hotpath_returners = _Returners(loader, opts)
        self.returners = loader._hotpath_returners

    def __getattr__(self, name: str) -> Any:
        return getattr(self._master_minion, name)


class _Returners:
    """A loader of returners. It keeps the functions, since Salt wraps one anew at each look-up."""

    def __init__(self, loader: Any, opts: config.Opts) -> None:
        self._loader = loader
        self._functions: dict[str, Any] = {}
        jobs, hash_type = os.path.join(opts["cachedir"], "jobs"), opts["hash_type"]
        self._job = functools.lru_cache(MAX_JOBS)(
            lambda jid: _Job(salt.utils.jid.jid_dir(jid, jobs, hash_type))
        )

    def __contains__(self, name: str) -> bool:
        return name in self._loader

    def __getitem__(self, name: str) -> Any:
        # A kept function no longer works once the loader has been cleared.
        if name not in self._functions or name not in self._loader._dict:
            function = self._loader[name]
            if str(getattr(function, "__module__", None)).endswith(_SALTS_OWN):
                if name.endswith(".get_load"):
                    function = functools.partial(self._get_load, function)
                elif name.endswith(".prep_jid"):
                    function = functools.partial(self._prep_jid, function)
            self._functions[name] = function
        return self._functions[name]

    def _get_load(self, stock: Callable[..., object], jid: object) -> object:
        """Return something that is true if the job's load is."""
        return self._job(jid).is_stored(lambda: stock(jid)) if isinstance(jid, str) else stock(jid)

    def _prep_jid(
        self, stock: Callable[..., object], nocache: object = False, passed_jid: object = None
    ) -> object:
        if nocache or not isinstance(passed_jid, str):
            return stock(nocache=nocache, passed_jid=passed_jid)
        self._job(passed_jid).renew(lambda: stock(nocache, passed_jid=passed_jid))
        return passed_jid


class _Job:
    """What this process has seen of one job's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._has_jid_file = False
        #: The inode, size and change time of the load's file when Salt last found the job.
        self._load: tuple[int, ...] | None = None

    def is_stored(self, get_load: Callable[[], object]) -> bool:
        try:
            file = os.stat(f"{self._folder}/.load.p")
        except OSError:
            return bool(get_load())
        load = file.st_ino, file.st_size, file.st_ctime_ns
        if load != self._load:
            self._load = load if get_load() else None
        return self._load is not None

    def renew(self, prep_jid: Callable[[], object]) -> None:
        """Put off the job's expiry."""
        if self._has_jid_file:
            with contextlib.suppress(OSError):
                os.utime(f"{self._folder}/jid")
                return
        prep_jid()
        self._has_jid_file = True
