"""Caches the code that Jinja compiles from a template file, by the file's content.

Salt still reads each file, builds a new environment for it, and renders it for each minion.
"""

from __future__ import annotations

import marshal
import operator
import os
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple

import jinja2.sandbox
import jinja2.utils

from saltext.hotpath._pillar import folding, scope
from saltext.hotpath._pillar.cache import MIB, Cache

#: Every setting of an environment that Jinja's lexer, parser or compiler reads.
_settings = operator.attrgetter(
    *("block_start_string", "block_end_string", "variable_start_string", "variable_end_string"),
    *("comment_start_string", "comment_end_string", "line_statement_prefix", "line_comment_prefix"),
    *("trim_blocks", "lstrip_blocks", "newline_sequence", "keep_trailing_newline"),
    *("optimized", "undefined", "sandboxed", "intercepted_binops", "intercepted_unops"),
    "code_generator_class",
)
_SERIALIZER = "salt.utils.jinja.SerializerExtension"
#: The extensions that Salt uses, whose parsing depends on nothing but the source.
_EXTENSIONS = {"jinja2.ext.ExprStmtExtension", "jinja2.ext.LoopControlExtension", _SERIALIZER}
_UNDEFINED = (jinja2.Undefined, jinja2.StrictUndefined)
#: Code takes about this many bytes of memory for each byte that `marshal` makes of it.
_EXPANSION = 2


class _Entry(NamedTuple):
    code: CodeType
    #: What the compiler has learned of each filter and test that it looked up.
    functions: dict[folding.Lookup, object]

    def suits(self, environment: Any) -> bool:
        items = self.functions.items()
        return all(folding.describe(environment, lookup) == seen for lookup, seen in items)


_cache: Cache[_Entry] = Cache("templates", 64 * MIB)


class SandboxedEnvironment(jinja2.sandbox.SandboxedEnvironment):  # type: ignore[misc]
    """Jinja's class of that name, which Salt's errors may quote, with a cache in `compile`."""

    @jinja2.utils.internalcode  # type: ignore[untyped-decorator]
    def compile(
        self,
        source: Any,
        name: str | None = None,
        filename: str | None = None,
        raw: bool = False,
        defer_init: bool = False,
    ) -> Any:
        stock: Any = super().compile
        key = None if raw or defer_init else _key(self, source, name, filename)
        try:
            if key is None:
                return stock(source, name, filename, raw, defer_init)
            if entry := _cache.get(key, lambda entry: entry.suits(self)):
                return entry.code
            observation = folding.Observation(self)
            with observation:
                code = stock(source, name, filename)
        except Exception as error:
            # Salt copies some tracebacks into ``_errors``, where this frame would be a difference.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if observation.is_reusable and _is_from_file(
            source, filename or self.globals.get("tplpath")
        ):
            functions = {lookup: folding.describe(self, lookup) for lookup in observation.lookups}
            size = source.__sizeof__() + len(marshal.dumps(code)) * _EXPANSION
            _cache.put(key, _Entry(code, functions), size)
        return code


def adopt(environment: Any) -> None:
    """Make an environment that Salt is building use the cache."""
    if type(environment) is jinja2.sandbox.SandboxedEnvironment:
        environment.__class__ = SandboxedEnvironment


def _key(environment: Any, source: object, name: object, filename: object) -> Hashable | None:
    """Return all that the code depends on but filters and tests, or None if that is unknown."""
    extensions = environment.extensions
    is_as_salt_builds_it = (
        extensions.keys() == _EXTENSIONS
        and environment.finalize == extensions[_SERIALIZER].finalizer
        and environment.undefined in _UNDEFINED
        and environment.autoescape is False
        and not environment.is_async
    )
    if not (scope.is_active() and is_as_salt_builds_it and type(source) is str):
        return None
    key = source, name, filename, _settings(environment), *map(type, extensions.values())
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _is_from_file(source: str, path: object) -> bool:
    """Return whether `source` is the text of the file `path`, less any ``#jinja2:`` header.

    Otherwise it may be one minion's data: the output of another renderer, such as ``gpg``.
    """
    if not (isinstance(path, str) and os.path.isfile(path)):
        return False
    try:
        with open(path, encoding="utf-8") as file:
            lines = file.read().splitlines()
    except (OSError, ValueError):
        return False
    return source.splitlines() in (lines, lines[1:], lines[:1] + lines[2:])
