"""Downloads the source of Salt's releases into a cache folder."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


class FetchError(Exception):
    """A release cannot be fetched. The message is written for the person who ran the command."""


def order(release: str) -> tuple[int, ...]:
    """Return the sort key of a release: ``(3006, 9)`` for ``"3006.9"``."""
    return tuple(map(int, release.split(".")))


def fetch(wanted: str, folder: Path) -> str:
    """Put a release's package in ``folder/<release>/salt``, and return the release.

    `wanted` is a release such as ``3008.7``, or a series such as ``3008`` for its newest.
    """
    if not re.fullmatch(r"\d{4}(\.\d+)?", wanted):
        raise FetchError(f"{wanted!r} is neither a release, such as 3008.7, nor a series")
    if (folder / wanted / "salt").is_dir():
        return wanted
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        package = _download(wanted if "." in wanted else f"{wanted}.*", Path(scratch))
        release = (package / "_version.txt").read_text().strip()
        if not (folder / release / "salt").is_dir():
            (folder / release).mkdir(exist_ok=True)
            shutil.move(package, folder / release / "salt")
    return release


def _download(version: str, scratch: Path) -> Path:
    """Download and unpack Salt's sdist, and return the folder of its ``salt`` package.

    uv has no download command. Without setuptools, an install unpacks the sdist and then fails.
    """
    bare, cache = scratch / "env", scratch / "cache"
    uv = ["uv", "--quiet", "--cache-dir", str(cache)]
    subprocess.run([*uv, "venv", "--python", sys.executable, str(bare)], check=True)
    options = ["--python", str(bare), "--no-deps", "--no-build-isolation", "--no-binary", "salt"]
    done = subprocess.run(
        [*uv, "pip", "install", *options, f"salt=={version}"],
        capture_output=True,
        text=True,
        check=False,
    )
    for marker in cache.glob("sdists-*/**/src/salt/_version.txt"):
        return marker.parent
    raise FetchError(f"Cannot fetch Salt {version}:\n{done.stderr}")
