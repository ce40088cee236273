"""Fails on an import cycle or an upward import, in the Rust crate and in the Python package.

The entries of a folder are its files and subfolders. Two rules hold for them:

- In a folder that is listed below, an entry imports only from layers under its own.
- In any other folder, the entries form no cycle.

Usage: python -m ci.check_layers
"""

from __future__ import annotations

import graphlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ci import imports
from ci.imports import Import, Module

#: The entry for a folder's own ``mod.rs`` or ``__init__.py``.
INDEX = "."

#: For each folder, its layers from the top down. Spaces separate the entries of one layer.
Layers = Mapping[str, Sequence[str]]

RUST_LAYERS: Layers = {
    "": (". python", "git", "lock request service watch", "journal", "msgpack sys"),
    "git": (".", "remote", "fetch", "net read", "cache", "config fs", "signing", "spec", "error"),
    "request": (".", "broker client"),
    "request/broker": (
        ".",
        "server",
        "activity net sched",
        "classify",
        "storage",
        "limits peer_id",
    ),
    "watch": (
        ".",
        "watcher",
        "worker",
        "engine",
        "inventory_file",
        "tree state_runs",
        "inventory checksums",
        "rule queue os job_file",
        "pool",
        "details mask text",
        "shared",
    ),
}
PYTHON_LAYERS: Layers = {
    "": (
        "beacons log_handlers modules output runners",
        ".",
        "_hooks",
        "_monitoring _review",
        "_beacons _broker _codec _events _git _git_locks _pillar _request_client",
        "_core",
        "config",
        "_files _log_once _native",
    ),
}


def violations(found: Iterable[Import], layers: Layers, *, index_may_cycle: bool) -> Iterator[str]:
    """Yield a message for each import in `found` that breaks `layers`, and for each cycle.

    With `index_may_cycle`, a folder's files may import the index file that imports them.
    """
    graphs: dict[str, dict[str, set[str]]] = {}
    for file, importer, imported in sorted(set(found)):
        if importer == imported:
            continue
        folder, source, target = _divergence(importer, imported)
        if folder in layers:
            if problem := _layer_problem(layers[folder], source, target):
                yield f"{file} imports {'/'.join(imported) or INDEX}, but {problem}"
        elif not (index_may_cycle and target == INDEX):
            graphs.setdefault(folder, {}).setdefault(target, set()).add(source)
    for folder, graph in graphs.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"{folder}/ has an import cycle: {' -> '.join(error.args[1])}"


def _divergence(first: Module, second: Module) -> tuple[str, str, str]:
    """Return the innermost folder that holds both modules, and the entry that each is in."""
    first, second = (*first, INDEX), (*second, INDEX)
    depth = next(n for n, (one, other) in enumerate(zip(first, second)) if one != other)
    return "/".join(first[:depth]), first[depth], second[depth]


def _layer_problem(layers: Sequence[str], source: str, target: str) -> str | None:
    depths = {entry: depth for depth, layer in enumerate(layers) for entry in layer.split()}
    for entry in (source, target):
        if entry not in depths:
            return f"{entry} has no layer in ci/check_layers.py"
    return None if depths[target] > depths[source] else f"{target} is not below {source}"


def main() -> int:
    # In Rust it is usual for the files of a folder to implement the type that mod.rs defines.
    rust = violations(imports.of_rust(Path("src")), RUST_LAYERS, index_may_cycle=True)
    package = Path("python/saltext/hotpath")
    python = violations(imports.of_python(package), PYTHON_LAYERS, index_may_cycle=False)
    problems = [*rust, *python]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
