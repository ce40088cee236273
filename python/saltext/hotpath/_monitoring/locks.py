"""Lists the git locks that exist now, under any provider, without taking or changing one."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._git import configured
from saltext.hotpath._git.health import RemoteHealth

_LOCK_TYPES = ("update", "checkout", "mountpoint")

Lock = dict[str, Any]


def find(opts: config.Opts, remotes: Sequence[RemoteHealth], *, has_native: bool) -> list[Lock]:
    """Describe each lock. `remotes` are the ones that our provider serves.

    Only the native module can tell whether a holder is alive. Without it, each is ``unknown``.
    """
    lock_files = {
        Path(remote.folder or "", "update.lk"): (remote.role, remote.url) for remote in remotes
    }
    for remote in remotes:
        paths = configured.stock_lock_files(remote.stock_locks) if remote.stock_locks else ()
        lock_files.update((Path(path), (remote.role, remote.url)) for path in paths)
    # While our provider serves a role, any other lock in stock's cache blocks nothing.
    for role in set(_git.ROLES) - {remote.role for remote in remotes}:
        lock_files.update((path, (role, url)) for path, url in _stock_lock_files(role, opts))
    locks = []
    for path, (role, url) in sorted(lock_files.items()):
        is_global = bool(opts.get(f"{role}_global_lock", True))
        with contextlib.suppress(OSError):
            if holder := _query_holder(path, is_global) if has_native else _read_holder(path):
                lock = {"role": role, "remote": url, "type": path.stem, "path": str(path)}
                locks.append({**lock, **holder})
    return locks


def _stock_lock_files(role: str, opts: config.Opts) -> Iterator[tuple[Path, str]]:
    """Yield each lock file in stock's cache for `role`, and the remote that it belongs to."""
    caches = [Path(opts["cachedir"], role)]
    if role == "winrepo":
        caches = [Path(opts[key]) for key in ("winrepo_dir", "winrepo_dir_ng") if opts.get(key)]
    for cache in caches:
        names = _remote_names(cache)
        for folder, _, files in os.walk(cache / "work"):
            for path in (
                Path(folder, f"{kind}.lk") for kind in _LOCK_TYPES if f"{kind}.lk" in files
            ):
                key = path.relative_to(cache / "work").parts[0]
                yield path, names.get(key, key)


def _remote_names(cache: Path) -> dict[str, str]:
    """Read Salt's ``remote_map.txt``, which maps each cache folder to its remote."""
    try:
        lines = (cache / "remote_map.txt").read_text("utf-8", "replace").splitlines()
    except OSError:
        return {}
    pairs = (line.partition(" = ") for line in lines)
    return {folder: remote for folder, _, remote in pairs}


def _query_holder(path: Path, is_global: bool) -> Lock | None:
    """Ask the native module who holds the lock, and whether that process is alive."""
    from saltext.hotpath._native import GitLock

    holder = GitLock(str(path), global_lock=is_global).holder()
    return (
        None if holder is None else _holder(holder.state, holder.pid, holder.machine_id, holder.age)
    )


def _read_holder(path: Path) -> Lock:
    """Read the holder's pid and machine id from the lock file."""
    pid, machine_id, *_ = [*path.read_text("ascii", "replace")[:256].splitlines(), "", ""]
    age = max(time.time() - path.stat().st_mtime, 0)
    return _holder("unknown", int(pid) if pid.isdigit() else None, machine_id or None, age)


def _holder(state: str, pid: int | None, machine_id: str | None, age: float) -> Lock:
    return {"holder": state, "pid": pid, "machine_id": machine_id, "age_seconds": int(age)}
