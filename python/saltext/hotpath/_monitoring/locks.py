"""Finds the git locks that exist now, of Salt's providers and of ours, and disturbs none."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from saltext.hotpath import _git, config

_TYPES = ("update", "checkout", "mountpoint")

Lock = dict[str, Any]


def find(opts: config.Opts, remotes: Sequence[Any], *, can_judge: bool) -> list[Lock]:
    """`remotes` are our provider's. Only the native module `can_judge` a holder."""
    places = {Path(it.folder, "update.lk"): (it.role, it.url) for it in remotes}
    # While our provider has a role, what is left in stock's cache holds nothing up.
    for role in set(_git.ROLES) - {it.role for it in remotes}:
        places.update((path, (role, remote)) for path, remote in _of_stock(role, opts))
    locks = []
    for path, (role, remote) in sorted(places.items()):
        is_global = bool(opts.get(f"{role}_global_lock", True))
        with contextlib.suppress(OSError):
            if holder := _judge(path, is_global) if can_judge else _glance(path):
                lock = {"role": role, "remote": remote, "type": path.stem, "path": str(path)}
                locks.append({**lock, **holder})
    return locks


def _of_stock(role: str, opts: config.Opts) -> Iterator[tuple[Path, str]]:
    caches = [Path(opts["cachedir"], role)]
    if role == "winrepo":
        caches = [Path(opts[key]) for key in ("winrepo_dir", "winrepo_dir_ng") if opts.get(key)]
    for cache in caches:
        names = _remote_names(cache)
        for folder, _, files in os.walk(cache / "work"):
            for path in (Path(folder, f"{it}.lk") for it in _TYPES if f"{it}.lk" in files):
                key = path.relative_to(cache / "work").parts[0]
                yield path, names.get(key, key)


def _remote_names(cache: Path) -> dict[str, str]:
    """Read Salt's own list of which folder is which remote's."""
    try:
        lines = (cache / "remote_map.txt").read_text("utf-8", "replace").splitlines()
    except OSError:
        return {}
    pairs = (line.partition(" = ") for line in lines)
    return {folder: remote for folder, _, remote in pairs}


def _judge(path: Path, is_global: bool) -> Lock | None:
    from saltext.hotpath._native import GitLock

    holder = GitLock(str(path), global_lock=is_global).holder()
    return (
        None if holder is None else _holder(holder.state, holder.pid, holder.machine_id, holder.age)
    )


def _glance(path: Path) -> Lock:
    pid, machine_id, *_ = [*path.read_text("ascii", "replace")[:256].splitlines(), "", ""]
    age = max(time.time() - path.stat().st_mtime, 0)
    return _holder("unknown", int(pid) if pid.isdigit() else None, machine_id or None, age)


def _holder(state: str, pid: int | None, machine_id: str | None, age: float) -> Lock:
    return {"holder": state, "pid": pid, "machine_id": machine_id, "age_seconds": int(age)}
