"""Checks that a Salt function has the shape (the parameter names) that a hook was written for."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any


class UnknownShapeError(Exception):
    """Salt's code differs from every version that we know."""


def parameters_of(function: Any) -> tuple[str, ...]:
    """Return the same names as `inspect.signature`, but faster for a plain function."""
    # Every Salt program checks some 70 functions as it starts, and most of them are plain.
    if type(function) is FunctionType:
        attributes, code = vars(function), function.__code__
        if attributes.keys() == {"__wrapped__"}:
            return parameters_of(attributes["__wrapped__"])
        if not attributes and not code.co_flags & inspect.CO_VARARGS:
            has_keywords = bool(code.co_flags & inspect.CO_VARKEYWORDS)
            return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + has_keywords]
    return tuple(inspect.signature(function).parameters)


def require(owner: object, name: str, *parameters: str) -> Any:
    """Return the function `owner.name`, whose parameters must be exactly `parameters`."""
    label = f"{getattr(owner, '__name__', owner)}.{name}"
    function = getattr(owner, name, None)
    if not callable(function):
        raise UnknownShapeError(f"{label} is missing")
    found = parameters_of(function)
    if found != parameters:
        raise UnknownShapeError(
            f"{label} takes ({', '.join(found)}), not ({', '.join(parameters)})"
        )
    return function


def require_either(owner: object, name: str, parameters: tuple[str, ...], *added: str) -> Any:
    """Like `require`, but also accept the parameters that later versions of Salt have `added`."""
    try:
        return require(owner, name, *parameters)
    except UnknownShapeError:
        return require(owner, name, *parameters, *added)
