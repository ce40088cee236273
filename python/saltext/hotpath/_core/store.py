"""The private files through which a daemon's processes tell others what they do.

Each daemon has a folder in Salt's ``sock_dir``, which is in memory on most systems, and which no
command that clears a cache touches.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT = 1

Record = dict[str, Any]


def folder(sock_dir: str, role: str, minion_id: object = None) -> Path:
    """Return a daemon's folder. Minions may share a ``sock_dir``, so theirs go by id."""
    return Path(sock_dir, f"hotpath-{role}" + (f"-{digest(minion_id)}" if role == "minion" else ""))


def is_guest(opts: Mapping[str, Any]) -> bool:
    """Return whether this process is root while the daemon that has `opts` is not, as in salt-ssh.

    A guest has another home, keys and environment, so its fetches say nothing of the daemon's.
    """
    return os.geteuid() == 0 and opts.get("user", "root") != "root"


def digest(value: object) -> str:
    """Return a short name for any text."""
    return hashlib.sha256(str(value).encode(errors="backslashreplace")).hexdigest()[:16]


def write(path: Path, record: Mapping[str, Any]) -> None:
    replace(path, json.dumps({"format": FORMAT, **record}, default=str), mode=0o600)


def read(path: Path) -> Record | None:
    """Return the record at `path`, unless it is missing, garbled or of another format."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    is_ours = isinstance(record, dict) and record.pop("format", None) == FORMAT
    return record if is_ours else None


def replace(path: Path, text: str, *, mode: int) -> None:
    """Give `path` new content in one step."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".hotpath-", suffix=".tmp")
    try:
        with open(descriptor, "w", encoding="utf-8", newline="") as file:
            os.fchmod(descriptor, mode)
            if os.geteuid() == 0 and not mode & 0o044:
                # Root must not leave a daemon that has another user a file that it cannot read.
                os.fchown(descriptor, path.parent.stat().st_uid, -1)
            file.write(text)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
