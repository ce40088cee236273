"""`parameters_of` has a fast path, which must give the same names as `inspect.signature`."""

import functools
import inspect

import pytest

from saltext.hotpath._hooks._shape import parameters_of


def plain(first, /, second=1, *, third):
    local = first
    return local, local


def open_ended(first, *rest, last, **others): ...


def with_keywords(first, *, last, **others):
    local = first
    return lambda: (local, others)


@functools.wraps(plain)
def wrapper(other): ...


@functools.wraps(wrapper)
def outer_wrapper(*others): ...


@functools.wraps(plain)
def disguised(): ...


disguised.__signature__ = inspect.signature(open_ended)


class Owner:
    def method(self, first): ...


@pytest.mark.parametrize(
    "function",
    [
        plain,
        open_ended,
        with_keywords,
        wrapper,
        outer_wrapper,
        disguised,
        Owner.method,
        Owner().method,
    ],
)
def test_parameters_of_agrees_with_inspect(function):
    assert parameters_of(function) == tuple(inspect.signature(function).parameters)
