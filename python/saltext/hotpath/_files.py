"""Reads the package's source files once, checks them, and serves every later import from memory.

Salt imports this package as root, and may need more of it much later: as another user, or after
pip has replaced it. With the sources in memory, no such import can fail. This module imports
nothing else of the package, since any other file may be the damaged one.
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
#: Code and data.
_SUFFIXES = (".py", ".json")
#: Where a 64-bit ELF file's section headers begin, their size and their number. They end the file.
_ELF_HEADER = struct.Struct("=40xQ10xHH2x")

_UNREADABLE = "cannot be read"


class Fault:
    """What is wrong with the installed files, told by the first of them."""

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
    """The package's code and data, as this user can read them now."""

    def __init__(self) -> None:
        self.user = os.geteuid()
        self.texts: dict[str, bytes] = {}
        #: What is wrong with each file that has no text.
        self.causes: dict[str, str] = {}
        self._read_folder(FOLDER)
        # An upgrade with ``pip --target`` leaves the old version's RECORD beside the new one.
        comparisons = sorted(map(self._compare, _records()), key=len)
        self.causes.update(comparisons[0] if comparisons else {})
        for path in self.causes:
            self.texts.pop(path, None)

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
                self.texts[path] = file.read()
        except OSError as error:
            self.causes[path] = _cause(error)

    def _compare(self, record: dict[str, str]) -> dict[str, str]:
        causes = {}
        for path, recorded in record.items():
            if path not in self.texts:
                causes[path] = _cause_of_failure_to_open(path) or _UNREADABLE
            elif _digest(self.texts[path]) != recorded:
                causes[path] = "is truncated or changed"
        return causes


def _digest(text: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(text).digest())
    return f"sha256={digest.rstrip(b'=').decode()}"


def _dist_infos() -> list[str]:
    with contextlib.suppress(OSError):
        names = (it for it in os.listdir(_SITE) if it.startswith("saltext_hotpath-"))
        return [os.path.join(_SITE, it) for it in names if it.endswith(".dist-info")]
    return []


def _records() -> Iterator[dict[str, str]]:
    """Yield the digest of each file, as pip has recorded it. Other installers may not."""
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


def _cause_of_failure_to_open(path: str) -> str | None:
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        return _cause(error)
    return None


def _native_causes() -> dict[str, str]:
    """The dynamic linker does not refuse a truncated library: it kills the process with SIGBUS."""
    try:
        with open(_NATIVE, "rb") as file:
            header, size = file.read(_ELF_HEADER.size), os.fstat(file.fileno()).st_size
    except OSError as error:
        return {_NATIVE: _cause(error)}
    if len(header) == _ELF_HEADER.size:
        start, each, count = _ELF_HEADER.unpack(header)
        if not header.startswith(b"\x7fELF\x02") or start + each * count <= size:
            return {}
    return {_NATIVE: "is truncated"}


def present_fault() -> Fault | None:
    """Look at the files again, as the user that this process is now."""
    causes = {**Sources().causes, **_native_causes()}
    for folder in _dist_infos():
        for path in (f"{folder}/METADATA", f"{folder}/entry_points.txt"):
            if cause := _cause_of_failure_to_open(path):
                causes[path] = cause
    return Fault(causes) if causes else None


def has_private_dist_info() -> bool:
    """Return whether some users may be unable to list our dist-info folder."""
    with contextlib.suppress(OSError):
        return any(not os.stat(it).st_mode & stat.S_IROTH for it in _dist_infos())
    return False


def read(path: str) -> bytes:
    """Return one of our files as it was when the program started."""
    if path not in AT_START.texts:
        # Not an OSError, which Salt's loader would let through.
        raise ImportError(str(DAMAGE or Fault({path: "is missing"})))
    return AT_START.texts[path]


class Loader(SourceFileLoader):
    """Loads one of our files as it was when the program started."""

    def get_code(self, fullname: str) -> CodeType | None:
        text = read(self.path)
        # The usual way has the cached bytecode, which can be damaged too.
        with contextlib.suppress(Exception):
            if self.get_data(self.path) == text:
                return super().get_code(fullname)
        return self.source_to_code(text, self.path)


def is_ours(path: str) -> bool:
    return path in AT_START.texts or path in AT_START.causes


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{_PACKAGE}."):
            return None
        if name == f"{_PACKAGE}._native":
            # No part runs without this module, so refusing it makes every part stand down.
            causes = AT_START.causes or _native_causes()
            if causes:
                raise ImportError(str(Fault(causes)), name=name)
            return None
        stem = FOLDER + name.removeprefix(_PACKAGE).replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if is_ours(file):
                return importlib.util.spec_from_file_location(name, file, loader=Loader(name, file))
        return None


AT_START = Sources()
sys.meta_path.insert(0, _Finder())
#: Why some of the code is not in memory. It comes last, so a truncated copy of this file lacks it.
DAMAGE = Fault(AT_START.causes) if AT_START.causes else None
