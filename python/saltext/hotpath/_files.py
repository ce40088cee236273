"""Reads the package's source files once, verifies them, and serves later imports from memory.

Salt imports this package as root, and may import more of its modules much later: after it has
switched to another user, or after pip has replaced the files. With the sources in memory, such an
import cannot fail. This module imports nothing else from the package, since any other file may be
the damaged one.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import importlib.util
import os
import shlex
import stat
import struct
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

_PACKAGE = "saltext.hotpath"
FOLDER = os.path.dirname(__file__)
#: The folder that pip has installed into, such as onedir's ``extras-3.10``.
_SITE = os.path.dirname(os.path.dirname(FOLDER))
_NATIVE = os.path.join(FOLDER, "_native.abi3.so")
#: The kinds of file that are kept in memory: code and data.
_SUFFIXES = (".py", ".json")
#: ``e_shoff``, ``e_shentsize`` and ``e_shnum`` of a 64-bit ELF header, see elf(5). They locate the
#: section header table, which is the last thing in the file.
_ELF_HEADER = struct.Struct("=40xQ10xHH2x")

_UNREADABLE = "cannot be read"


class Damage:
    """What is wrong with the installed files. The message names the first, and counts the rest."""

    def __init__(self, causes: dict[str, str]) -> None:
        path, cause = min(causes.items())
        if cause == _UNREADABLE:
            cause += f" by user {os.geteuid()} (permission denied)"
            self.fix = (
                f"Run chmod -R a+rX {shlex.quote(_SITE)} and restart. "
                "In future, install under umask 022."
            )
        else:
            self.fix = "Install saltext-hotpath again, with --force-reinstall, and restart."
        others = f", and {len(causes) - 1} more of its files are faulty" if len(causes) > 1 else ""
        self.message = f"saltext-hotpath's {path} {cause}{others}."

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


class Sources:
    """A copy of each code and data file that this user can read, and that matches pip's hash."""

    def __init__(self) -> None:
        self.user = os.geteuid()
        self.contents: dict[str, bytes] = {}
        #: What is wrong with each file that is not in `contents`, by path.
        self.causes: dict[str, str] = {}
        self._read_folder(FOLDER)
        # An upgrade with ``pip --target`` leaves the old version's RECORD beside the new one, so
        # use the RECORD that fits best.
        comparisons = sorted(map(self._compare, _pip_records()), key=len)
        self.causes.update(comparisons[0] if comparisons else {})
        for path in self.causes:
            self.contents.pop(path, None)

    def _read_folder(self, folder: str) -> None:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.endswith(_SUFFIXES) and not entry.name.startswith("."):
                        self._read(entry.path)
                    elif entry.name != "__pycache__" and entry.is_dir():
                        self._read_folder(entry.path)
        except OSError as error:
            self.causes[folder] = _cause(error)

    def _read(self, path: str) -> None:
        try:
            with open(path, "rb", buffering=0) as file:
                self.contents[path] = file.read()
        except OSError as error:
            self.causes[path] = _cause(error)

    def _compare(self, hashes: dict[str, str]) -> dict[str, str]:
        """Return what is wrong with each file that does not match one of pip's ``RECORD`` files."""
        causes = {}
        for path, recorded in hashes.items():
            if path not in self.contents:
                causes[path] = _open_error(path) or _UNREADABLE
            elif _digest(self.contents[path]) != recorded:
                causes[path] = "is truncated or changed"
        return causes


def _digest(content: bytes) -> str:
    """Return a hash in the form that ``RECORD`` uses."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={digest.rstrip(b'=').decode()}"


def _dist_infos() -> list[str]:
    with contextlib.suppress(OSError):
        names = (name for name in os.listdir(_SITE) if name.startswith("saltext_hotpath-"))
        return [os.path.join(_SITE, name) for name in names if name.endswith(".dist-info")]
    return []


def _pip_records() -> Iterator[dict[str, str]]:
    """Yield the hashes in each ``RECORD`` file, by path. Other installers may not write one."""
    for folder in _dist_infos():
        with contextlib.suppress(OSError, ValueError), open(f"{folder}/RECORD", "rb") as file:
            rows = [line.split(",") for line in file.read().decode().splitlines()]
            digests = {f"{_SITE}/{row[0]}": row[1] for row in rows if len(row) == 3}
            yield {
                path: digest
                for path, digest in digests.items()
                if path.startswith(f"{FOLDER}/") and path.endswith(_SUFFIXES)
                if digest.startswith("sha256=")
            }


def _cause(error: OSError) -> str:
    if isinstance(error, PermissionError):
        return _UNREADABLE
    return "is missing" if isinstance(error, FileNotFoundError) else f"fails ({error.strerror})"


def _open_error(path: str) -> str | None:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        return _cause(error)
    return None


def _native_causes() -> dict[str, str]:
    """Check that the native module is readable and complete.

    The dynamic linker does not reject a truncated library: the process dies of SIGBUS.
    """
    try:
        with open(_NATIVE, "rb") as file:
            header, size = file.read(_ELF_HEADER.size), os.fstat(file.fileno()).st_size
    except OSError as error:
        return {_NATIVE: _cause(error)}
    if len(header) == _ELF_HEADER.size:
        offset, entry_size, count = _ELF_HEADER.unpack(header)
        if not header.startswith(b"\x7fELF\x02") or offset + entry_size * count <= size:
            return {}
    return {_NATIVE: "is truncated"}


def current_damage() -> Damage | None:
    """Check the files on disk again, as the current user of this process."""
    causes = {**Sources().causes, **_native_causes()}
    for folder in _dist_infos():
        for path in (f"{folder}/METADATA", f"{folder}/entry_points.txt"):
            if cause := _open_error(path):
                causes[path] = cause
    return Damage(causes) if causes else None


def has_private_dist_info() -> bool:
    """Return whether some users may be unable to list our dist-info folder."""
    with contextlib.suppress(OSError):
        return any(not os.stat(folder).st_mode & stat.S_IROTH for folder in _dist_infos())
    return False


def read(path: str) -> bytes:
    """Return one of our files as it was when the program started."""
    if path not in AT_START.contents:
        # Not an OSError, which Salt's loader does not catch.
        raise ImportError(str(DAMAGE or Damage({path: "is missing"})))
    return AT_START.contents[path]


class Loader(SourceFileLoader):
    """Loads one of our modules from the copy that was read when the program started."""

    def get_code(self, fullname: str) -> CodeType | None:
        source = read(self.path)
        # If the file on disk is unchanged, use its cached bytecode, unless that is damaged.
        with contextlib.suppress(Exception):
            if self.get_data(self.path) == source:
                return super().get_code(fullname)
        return self.source_to_code(source, self.path)


def is_ours(path: str) -> bool:
    return path in AT_START.contents or path in AT_START.causes


class _Finder:
    """A ``sys.meta_path`` finder that gives each of our modules to `Loader`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{_PACKAGE}."):
            return None
        if name == f"{_PACKAGE}._native":
            # No part runs without this module, so refusing it makes every part stand down.
            causes = AT_START.causes or _native_causes()
            if causes:
                raise ImportError(str(Damage(causes)), name=name)
            return None
        stem = FOLDER + name.removeprefix(_PACKAGE).replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if is_ours(file):
                return importlib.util.spec_from_file_location(name, file, loader=Loader(name, file))
        return None


AT_START = Sources()
sys.meta_path.insert(0, _Finder())
#: Why some files are not in memory. Keep this last: its absence reveals that this file is
#: truncated.
DAMAGE = Damage(AT_START.causes) if AT_START.causes else None
