"""Reads and atomically writes the small JSON files of monitoring: status files and alerts.

Each daemon has a private folder for them in Salt's ``sock_dir``, which is a tmpfs on most systems,
and which no command that clears a cache touches.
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

#: The ``format`` key of each JSON file. The request counters' binary file has its own version.
FORMAT = 1

JsonObject = dict[str, Any]


def folder(sock_dir: str, role: str, minion_id: object = None) -> Path:
    """Return a daemon's status folder. Minions may share a ``sock_dir``, so theirs go by id."""
    return Path(sock_dir, f"hotpath-{role}" + (f"-{digest(minion_id)}" if role == "minion" else ""))


def is_guest(opts: Mapping[str, Any]) -> bool:
    """Return whether this process is root though the daemon of `opts` is not, as in salt-ssh.

    Such a guest has another home, other keys and another environment, so the outcome of its fetches
    says nothing about the daemon's.
    """
    return os.geteuid() == 0 and opts.get("user", "root") != "root"


def digest(value: object) -> str:
    """Return a short hash of `value`, which is safe as a file name."""
    return hashlib.sha256(str(value).encode(errors="backslashreplace")).hexdigest()[:16]


def write(path: Path, content: Mapping[str, Any]) -> None:
    """Replace the JSON file at `path`. Only its owner can read it."""
    replace(path, json.dumps({"format": FORMAT, **content}, default=str), mode=0o600)


def read(path: Path) -> JsonObject | None:
    """Return the content of a JSON file, or None if it is missing, corrupt or of another format."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    is_valid = isinstance(content, dict) and content.pop("format", None) == FORMAT
    return content if is_valid else None


def replace(path: Path, text: str, *, mode: int) -> None:
    """Replace the file at `path` atomically, by renaming a temporary file over it."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".hotpath-", suffix=".tmp")
    try:
        with open(descriptor, "w", encoding="utf-8", newline="") as file:
            os.fchmod(descriptor, mode)
            if os.geteuid() == 0 and not mode & 0o044:
                # The daemon may run as another user, who must be able to read this private file.
                os.fchown(descriptor, path.parent.stat().st_uid, -1)
            file.write(text)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
