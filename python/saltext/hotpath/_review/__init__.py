"""Finds the code in this Salt that a part replaces or relies on, and that nobody has reviewed.

``reviewed.json`` has, for each module, the hashes of its whole file in the reviewed releases, and
the fingerprints of its definitions. Only a file whose hash is not there gets parsed.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath import _files

if TYPE_CHECKING:
    from saltext.hotpath._hooks._seams import Seam

RECORD = os.path.join(os.path.dirname(__file__), "reviewed.json")
FORMAT = 1

#: The full name of each unreviewed definition, and whether it checks input from the network.
Changes = dict[str, bool]

#: The packages whose decorators and wrappers belong around Salt's functions.
_WRAPPING = ("saltext.hotpath.", "salt.ext.tornado.", "tornado.", "contextlib")


class Declared:
    """The names that some seams declare in one of Salt's modules."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.patterns: set[str] = set()
        #: Those of `patterns` that check input.
        self.checks: set[str] = set()

    def changes(self, names: Iterable[str]) -> Changes:
        return {f"{self.module}.{name}": self.is_check(name) for name in sorted(names)}

    def is_check(self, name: str) -> bool:
        return name in self.checks or f"{name.partition('.')[0]}.*" in self.checks


def declared(seams: Iterable[Seam]) -> list[Declared]:
    found: dict[str, Declared] = {}
    for seam in seams:
        for group in seam.fingerprinted():
            for module, names in group.items():
                entry = found.setdefault(module, Declared(module))
                entry.patterns.update(names.split())
                if group is seam.replaces_checks:
                    entry.checks.update(names.split())
    return list(found.values())


def source_path(packages: Iterable[str], module: str) -> str | None:
    """Return the file of `module` in the first of the folders `packages` that has it."""
    for package in packages:
        stem = os.path.join(package, *module.split(".")[1:])
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(path):
                return path
    return None


def file_hash(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def in_source(names: Declared) -> Changes:
    """Compare a module's file with the reviewed ones. This does not import the module."""
    import salt

    path = getattr(sys.modules.get(names.module), "__file__", None)
    path = path or source_path(salt.__path__, names.module)
    record = _record()[names.module]
    try:
        if path is None or not path.endswith(".py"):
            return {f"{names.module} (it has no .py file)": bool(names.checks)}
        if _hash_of(path) in record["files"]:
            return {}
        from saltext.hotpath._review import fingerprint

        with open(path, "rb") as file:
            found = fingerprint.of(file.read(), names.patterns)
    except (OSError, SyntaxError, ValueError) as error:
        return {f"{names.module} (its source cannot be read: {error})": bool(names.checks)}
    known = record["definitions"]
    return names.changes(name for name, it in found.items() if it not in known.get(name, ()))


def in_memory(names: Declared, module: ModuleType) -> Changes:
    """Find the functions that other code has replaced or added since `module` was imported."""
    members = (member for pattern in names.patterns for member in _members(module, pattern))
    return names.changes(name for name, value in members if _is_foreign(value, module))


def forget_files() -> None:
    """Free what the review of several parts has shared."""
    _record.cache_clear()
    _hash_of.cache_clear()


@functools.cache
def _record() -> dict[str, Any]:
    record = json.loads(_files.read(RECORD))
    if record["format"] != FORMAT:
        raise ValueError(f"{RECORD} has the format {record['format']}, not {FORMAT}")
    modules: dict[str, Any] = record["modules"]
    return modules


@functools.cache
def _hash_of(path: str) -> str:
    with open(path, "rb") as file:
        return file_hash(file.read())


def _members(module: ModuleType, pattern: str) -> Iterator[tuple[str, object]]:
    # `*` is for the modules of which Salt's loader runs a copy of its own.
    first, _, member = pattern.partition(".")
    if first not in vars(module):
        return
    value = vars(module)[first]
    yield first, value
    if member and isinstance(value, type):
        members = vars(value)
        for name in members if member == "*" else [member]:
            yield f"{first}.{name}", members.get(name)


def _is_foreign(value: Any, module: ModuleType) -> bool:
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    while isinstance(value, FunctionType):
        if value.__globals__ is vars(module):
            # Code that was executed inside the module has another file. Without a .py file, the
            # code of every function names the place where it was compiled.
            file = module.__file__ or ""
            return file.endswith(".py") and value.__code__.co_filename != file
        if not str(value.__globals__.get("__name__")).startswith(_WRAPPING):
            return True
        value = vars(value).get("__wrapped__")
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and kind.__module__ != module.__name__
