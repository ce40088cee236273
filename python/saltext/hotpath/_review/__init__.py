"""Compares the Salt code that the parts replace or rely on with the reviewed Salt releases.

``reviewed.json`` holds, for each module, the hash of its whole file in each reviewed release, and
the fingerprints of its definitions. A file is parsed only if its hash is unknown.
`_hooks._review_policy` decides what a part does about a difference.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath import _files

if TYPE_CHECKING:
    from typing import Protocol

    class Seam(Protocol):
        """What the comparison needs from a row of the seam table."""

        replaces_checks: Mapping[str, str]

        def fingerprinted(self) -> tuple[Mapping[str, str], ...]: ...


RECORD = os.path.join(os.path.dirname(__file__), "reviewed.json")
FORMAT = 1

#: The full name of each unreviewed definition, and whether it validates input from the network.
Changes = dict[str, bool]

#: The packages whose decorators and wrappers are expected around Salt's functions.
_TRUSTED_WRAPPERS = ("saltext.hotpath.", "salt.ext.tornado.", "tornado.", "contextlib")


class Declared:
    """The definitions in one Salt module that a set of seams depends on."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.patterns: set[str] = set()
        #: The subset of `patterns` that validates input from the network.
        self.checks: set[str] = set()

    def changes(self, names: Iterable[str]) -> Changes:
        return {f"{self.module}.{name}": self.is_check(name) for name in sorted(names)}

    def is_check(self, name: str) -> bool:
        """Return whether the definition `name` validates input from the network."""
        return name in self.checks or f"{name.partition('.')[0]}.*" in self.checks


def declared(seams: Iterable[Seam]) -> list[Declared]:
    """Group the fingerprinted names of `seams` by the module that defines them."""
    by_module: dict[str, Declared] = {}
    for seam in seams:
        for group in seam.fingerprinted():
            for module, names in group.items():
                entry = by_module.setdefault(module, Declared(module))
                entry.patterns.update(names.split())
                if group is seam.replaces_checks:
                    entry.checks.update(names.split())
    return list(by_module.values())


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
    """Find the unreviewed definitions in a module's file. This does not import the module."""
    import salt

    path = getattr(sys.modules.get(names.module), "__file__", None)
    path = path or source_path(salt.__path__, names.module)
    reviewed = _reviewed_modules()[names.module]
    try:
        # The record has an empty file for a module that some reviewed release lacks.
        may_be_absent = path is None and file_hash(b"") in reviewed["files"]
        if may_be_absent and importlib.util.find_spec(names.module) is None:
            return {}
        if path is None or not path.endswith(".py"):
            return {f"{names.module} (it has no .py file)": bool(names.checks)}
        if _hash_of(path) in reviewed["files"]:
            return {}
        from saltext.hotpath._review import fingerprint

        with open(path, "rb") as file:
            fingerprints = fingerprint.of(file.read(), names.patterns)
    except (OSError, SyntaxError, ValueError) as error:
        return {f"{names.module} (its source cannot be read: {error})": bool(names.checks)}
    known = reviewed["definitions"]
    return names.changes(
        name for name, digest in fingerprints.items() if digest not in known.get(name, ())
    )


def in_memory(names: Declared, module: ModuleType) -> Changes:
    """Find the functions that other code has replaced or added since `module` was imported."""
    members = (member for pattern in names.patterns for member in _members(module, pattern))
    return names.changes(name for name, value in members if _is_foreign(value, module))


def clear_caches() -> None:
    """Free the data that was cached so that the reviews of several parts could share it."""
    _reviewed_modules.cache_clear()
    _hash_of.cache_clear()


@functools.cache
def _reviewed_modules() -> dict[str, Any]:
    content = json.loads(_files.read(RECORD))
    if content["format"] != FORMAT:
        raise ValueError(f"{RECORD} has the format {content['format']}, not {FORMAT}")
    modules: dict[str, Any] = content["modules"]
    return modules


@functools.cache
def _hash_of(path: str) -> str:
    with open(path, "rb") as file:
        return file_hash(file.read())


def _members(module: ModuleType, pattern: str) -> Iterator[tuple[str, object]]:
    """Yield the name and the current value of each definition that `pattern` matches."""
    # `*` matches nothing here. It is used for modules of which Salt's loader runs its own copy.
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
    """Return whether `value` is a callable from outside `module`, apart from trusted wrappers."""
    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    while isinstance(value, FunctionType):
        if value.__globals__ is vars(module):
            # A function that was exec'd into the module has another file name. That test needs a
            # .py file: with only bytecode, every function names the path where it was compiled.
            file = module.__file__ or ""
            return file.endswith(".py") and value.__code__.co_filename != file
        if not str(value.__globals__.get("__name__")).startswith(_TRUSTED_WRAPPERS):
            return True
        value = vars(value).get("__wrapped__")
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and kind.__module__ != module.__name__
