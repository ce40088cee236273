"""Hashes the syntax tree of each definition in a module.

Such a fingerprint does not depend on comments, docstrings, layout or the version of Python. A
definition is a function, a variable, or a class without its members. Its name is dotted within its
module, such as ``GitFS.find_file``.
"""

from __future__ import annotations

import ast
import copy
import hashlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator

#: The fingerprint of a name that a module does not define.
ABSENT = "absent"

#: For each name, the statements that define it or change it.
Definitions = dict[str, list[ast.stmt]]

_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}
#: A class or function at the top level: its first line, and the indented or empty ones after it.
_BLOCK = re.compile(rb"^(?:class|def|async def) (\w+).*\n(?:[ )].*\n|\n)*", re.MULTILINE)


def of(source: bytes, patterns: Collection[str]) -> dict[str, str]:
    """Return ``select(definitions(source), patterns)``, but skip parsing unrelated blocks."""
    wanted = {pattern.partition(".")[0].encode() for pattern in patterns}

    def abridge(block: re.Match[bytes]) -> bytes:
        return block[0] if block[1] in wanted or b"*" in wanted else b"class _: pass\n"

    try:
        parsed = definitions(_BLOCK.sub(abridge, source))
    except SyntaxError:
        # `_BLOCK` ended a block early, at an unindented line in a multi-line string.
        parsed = definitions(source)
    return select(parsed, patterns)


def definitions(source: bytes) -> Definitions:
    """Parse a module. Raise `SyntaxError` or `ValueError` if it is not valid Python."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of Salt's strings have invalid escapes.
        module = ast.parse(source)
    parsed: Definitions = {}
    for name, statement in _bindings(module, ""):
        parsed.setdefault(name, []).append(statement)
    return parsed


def select(parsed: Definitions, patterns: Iterable[str]) -> dict[str, str]:
    """Return the fingerprint of each name that `patterns` match."""
    names = []
    for pattern in patterns:
        owner = pattern.removesuffix(".*")
        if pattern == "*":
            names += list(parsed)
        elif owner != pattern:
            names += [owner, *(name for name in parsed if name.startswith(f"{owner}."))]
        else:
            names.append(pattern)
    return {name: _digest(parsed[name]) if name in parsed else ABSENT for name in names}


def _bindings(node: ast.AST, prefix: str) -> Iterator[tuple[str, ast.stmt]]:
    """Yield each statement under `node` that defines or changes a name, with that name."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            header = copy.copy(child)
            header.body = []
            yield prefix + child.name, header
            yield from _bindings(child, f"{prefix}{child.name}.")
        elif isinstance(child, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)):
            for name in filter(None, map(_name_of, _targets(child))):
                yield prefix + name, child
        elif not isinstance(child, ast.expr):
            yield from _bindings(child, prefix)  # Such as an `if` or a `try`.


def _targets(statement: ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    if not isinstance(statement, ast.Expr):
        return [statement.target]
    # A call such as `LIMITS.update(...)` changes `LIMITS`.
    called = statement.value.func if isinstance(statement.value, ast.Call) else None
    return [called.value] if isinstance(called, ast.Attribute) else []


def _name_of(target: ast.expr) -> str | None:
    if isinstance(target, ast.Subscript):
        return _name_of(target.value)
    if isinstance(target, ast.Attribute):
        owner = _name_of(target.value)
        return owner and f"{owner}.{target.attr}"
    return target.id if isinstance(target, ast.Name) else None


def _digest(statements: list[ast.stmt]) -> str:
    return hashlib.sha256(_canonical(statements).encode()).hexdigest()[:16]


def _canonical(value: object) -> str:
    """Serialize a syntax tree. The output of `ast.dump` differs between versions of Python."""
    if isinstance(value, list):
        return f"[{','.join(_canonical(item) for item in value if not _does_nothing(item))}]"
    if not isinstance(value, ast.AST):
        return ascii(value)
    fields = dict(ast.iter_fields(value))
    if isinstance(value, ast.JoinedStr):
        # Some Pythons put empty strings between the pieces of an f-string.
        fields["values"] = [piece for piece in value.values if getattr(piece, "value", None) != ""]
    texts = {
        name: _canonical(field) for name, field in fields.items() if name not in _IGNORED_FIELDS
    }
    # A field that a newer Python adds is empty in code that an older one can run.
    shown = (f"{name}={text}" for name, text in sorted(texts.items()) if text not in ("None", "[]"))
    return f"{type(value).__name__}({','.join(shown)})"


def _does_nothing(item: object) -> bool:
    """Return whether `item` is a docstring, or the ``pass`` that takes the place of one."""
    is_bare_constant = isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)
    return is_bare_constant or isinstance(item, ast.Pass)
