"""Lists which of the project's modules each source file imports, in Python and in Rust."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

#: A module's path below the package or the crate, such as ``("git", "cache", "store")``.
Module = tuple[str, ...]

_PACKAGE = ("saltext", "hotpath")
_RUST_COMMENT_OR_STRING = re.compile(r"//.*|'\\?\"'|r(#+)\"[\s\S]*?\"\1|\"(?:\\[\s\S]|[^\\\"])*\"")
_RUST_TEST_MODULE = re.compile(
    r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod (\w+)(?:;| \{$[\s\S]*?^\})", re.MULTILINE
)
_RUST_USE = re.compile(r"\buse ([^;]+);")
_RUST_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


class Import(NamedTuple):
    file: Path
    importer: Module
    imported: Module


def of_python(root: Path) -> Iterator[Import]:
    """Yield the imports within the Python package at `root`.

    That includes those in functions, those for typing only, and ``import_module("name")``.
    """
    files = _modules(root, ("*.py", "*.pyi"), index="__init__")
    for module, file in files.items():
        # The native module's stub never runs. It only names the types that callers pass in.
        if file.suffix == ".pyi":
            continue
        package = _PACKAGE + (module if file.stem == "__init__" else module[:-1])
        for path in _python_paths(ast.parse(file.read_bytes()), package):
            if path[:2] == _PACKAGE:
                yield Import(file, module, _enclosing(path[2:], files))


def _python_paths(tree: ast.AST, package: Module) -> Iterator[Module]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, alias.name) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = (name.value for name in node.args[:1] if isinstance(name, ast.Constant))
            yield from (tuple(str(name).split(".")) for name in names)


def of_rust(root: Path) -> Iterator[Import]:
    """Yield the imports within the Rust crate at `root`, leaving out those of its tests.

    A re-exported name counts as an import of the module that defines it.
    """
    files = _modules(root, ("*.rs",), index="mod|lib")
    code = {name: _RUST_COMMENT_OR_STRING.sub("", file.read_text()) for name, file in files.items()}
    tests = [(*name, test) for name in code for test in _RUST_TEST_MODULE.findall(code[name])]
    code = {
        name: _RUST_TEST_MODULE.sub("", text)
        for name, text in code.items()
        if not any(name[: len(test)] == test for test in tests)
    }
    #: For each module, the paths that its ``use`` items bind, by name.
    bound: dict[Module, dict[str, Module]] = {name: {} for name in files}
    paths = []
    for module, text in code.items():
        written = [(path, "") for path in _RUST_PATH.findall(_RUST_USE.sub("", text))]
        written += [leaf for tree in _RUST_USE.findall(text) for leaf in _use_leaves(tree)]
        for path, name in written:
            if (absolute := _absolute(tuple(path.split("::")), module, files)) is not None:
                bound[module][name] = absolute
                paths.append((module, absolute))
    for module, path in paths:
        yield Import(files[module], module, _definer(path, files, bound))


def _use_leaves(tree: str) -> Iterator[tuple[str, str]]:
    """Expand ``a::{b, c as d}`` to the paths and their names: ``(a::b, b)`` and ``(a::c, d)``."""
    prefixes = [""]
    for path, alias, end in re.findall(r"([\w:*]*)(?: as (\w+))?\s*([{},]|$)", tree):
        if end == "{":
            prefixes.append(prefixes[-1] + path)
            continue
        if path:
            whole = (prefixes[-1] + path).removesuffix("::self")
            yield whole, alias or whole.rpartition("::")[2]
        if end == "}":
            prefixes.pop()


def _absolute(path: Module, module: Module, files: dict[Module, Path]) -> Module | None:
    """Resolve a `path` that is written in `module`. Return None if it leads to another crate."""
    if path[0] == "crate":
        return path[1:]
    if path[0] == "self":
        return module + path[1:]
    if ups := path.count("super"):
        return module[:-ups] + path[ups:]
    return module + path if (*module, path[0]) in files else None


def _definer(
    path: Module, files: dict[Module, Path], bound: dict[Module, dict[str, Module]]
) -> Module:
    """Return the module that defines the item at `path`, following re-exports."""
    module = _enclosing(path, files)
    name, *rest = path[len(module) :] or ("*",)
    source = bound[module].get(name) if name != "*" else None
    if source is None or _enclosing(source, files) == module:
        return module
    return _definer((*source, *rest), files, bound)


def _modules(root: Path, patterns: tuple[str, ...], index: str) -> dict[Module, Path]:
    """Return each module's file. `index` is a regex for the file that stands for its folder."""
    found = {}
    for file in sorted(file for pattern in patterns for file in root.rglob(pattern)):
        *folders, name = file.relative_to(root).with_suffix("").parts
        found[tuple(folders) if re.fullmatch(index, name) else (*folders, name)] = file
    return found


def _enclosing(path: Module, files: dict[Module, Path]) -> Module:
    """Return the innermost module on `path`, which may go on to an item."""
    while path and path not in files:
        path = path[:-1]
    return path
