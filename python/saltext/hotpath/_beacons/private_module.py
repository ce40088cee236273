"""A copy of a stock or custom beacon's module that belongs to one beacon, and outlives a refresh.

Salt has one module object for each file, and runs the file in it again at each refresh, which
resets its globals. Each refresh also brings an empty ``__context__``, which all beacons share. A
private copy is loaded once, by a copy of Salt's loader that has its own ``__context__``.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_FUNCTIONS = ("validate", "beacon", "close")


class PrivateModule:
    """The beacon module `name`, as Salt's loader `shared` would find it."""

    def __init__(self, name: str, shared: Any) -> None:
        self.name = name
        self.context: dict[Any, Any] = {}
        #: Those of ``validate``, ``beacon`` and ``close`` that the module has, once it is loaded.
        self.functions: dict[str, Callable[..., Any]] = {}
        self.globals: dict[str, Any] = {}
        self._loader = copy.copy(shared)
        self._loader.clear()
        self._loader.initial_load = True
        self._loader.pack = {**shared.pack, "__context__": self.context}
        self._prefixes = tuple(
            f"{shared.loaded_base_name}.{origin}.{shared.tag}." for origin in ("int", "ext")
        )
        #: What would be in ``sys.modules``: the module and, if it is a package, its submodules.
        self._modules: dict[str, ModuleType] = {}
        self._path = ""
        self._digest: bytes | None = None
        self._files = _files_of(self._loader)

    def load(self) -> bool:
        """Load the module, unless that is done. Return whether it is available."""
        if self.functions:
            return True
        # Salt loads into the module that it finds in ``sys.modules``, so it must find none.
        shared = self._remove_beacon_modules()
        try:
            if f"{self.name}.beacon" not in self._loader:
                return False
        finally:
            loaded = self._remove_beacon_modules()
            sys.modules.update(shared)
        # From now on, looking up a function that the module lacks does not load every other module.
        self._loader.loaded = True
        found = {name: self._loader.get(f"{self.name}.{name}") for name in _FUNCTIONS}
        functions = {name: function.func for name, function in found.items() if function}
        # A package may define the function in a submodule.
        home = functions["beacon"].__module__
        root = min((name for name in loaded if _is_within(home, name)), key=len)
        self._modules = {name: module for name, module in loaded.items() if _is_within(name, root)}
        self.globals = vars(loaded[root])
        self._path = self._loader.file_mapping[root.rpartition(".")[2]][0]
        self._digest, self._files = _digest_of(self._path), _files_of(self._loader)
        self.functions = functions
        return True

    def _remove_beacon_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.startswith(self._prefixes)]
        return {name: sys.modules.pop(name) for name in names}

    def why_unavailable(self) -> str:
        return str(self._loader.missing_fun_string(f"{self.name}.beacon"))

    @property
    def stock_name(self) -> str | None:
        """The name of the module's file if Salt ships it, such as ``log_beacon``."""
        stock_folder = Path(sys.modules["salt.beacons"].__path__[0]).resolve()
        path = Path(self._path)
        return path.stem if self._path and path.parent.resolve() == stock_folder else None

    def call(self, function: str, config: list[Any]) -> Any:
        """Call one of `functions`, with ``__salt__`` and the like in force."""
        with self._in_sys_modules():
            return self._loader.run(self.functions[function], config)

    @contextlib.contextmanager
    def _in_sys_modules(self) -> Iterator[None]:
        """Let the module find itself, as a relative import and `pickle` do."""
        shared = {name: sys.modules[name] for name in self._modules if name in sys.modules}
        sys.modules.update(self._modules)
        count = len(sys.modules)
        try:
            yield
        finally:
            if len(sys.modules) != count:
                inner = tuple(f"{name}." for name in self._modules)
                imported = [name for name in list(sys.modules) if name.startswith(inner)]
                self._modules.update({name: sys.modules[name] for name in imported})
            for name in self._modules:
                sys.modules.pop(name, None)
            sys.modules.update(shared)

    def is_outdated(self, shared: Any) -> bool:
        """Return whether `shared`, the loader after a refresh, would run other code."""
        files = _files_of(shared)
        if not self.functions or self._path not in files or _digest_of(self._path) != self._digest:
            return True
        # Unless the module's file has its name, a new file may claim that name in ``__virtual__``.
        if files <= self._files or Path(self._path).stem == self.name:
            return False
        self._files = files
        probe = PrivateModule(self.name, shared)
        try:
            return not probe.load() or probe._path != self._path
        finally:
            probe.release()

    def rebind(self, shared: Any) -> None:
        """Take ``__salt__``, ``__pillar__`` and the like from the loader after a refresh."""
        self._loader.pack = {**shared.pack, "__context__": self.context}
        self._loader.opts = shared.opts
        # Salt gives a module a copy of the options, unless the module asks for the loader's own.
        if isinstance(self.globals.get("__opts__"), dict):
            self.globals["__opts__"] = {**self.globals.get("__orig_opts__", {}), **shared.opts}

    def release(self) -> None:
        """Close what Salt's own modules leave open, where the garbage collector would not."""
        if self.stock_name == "sh":
            for shell in self.context.get("sh.vt", {}).values():
                shell["vt"].close()
        elif self.stock_name == "network_settings" and hasattr(self.globals["IP"], "close"):
            self.globals["IP"].close()


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def _files_of(loader: Any) -> set[str]:
    return {entry[0] for entry in loader.file_mapping.values()}


def _digest_of(path: str) -> bytes | None:
    """Hash a module's file, or the sources of a package. Return None if they cannot be read."""
    top, digest = Path(path), hashlib.sha256()
    try:
        for file in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    except OSError:
        return None
    return digest.digest()
