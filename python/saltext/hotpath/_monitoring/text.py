"""Puts values into words for people: foreign text, counts, durations, ages and sizes."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable


def printable(value: object) -> str:
    """Return `value` as one line, with each character that a terminal would act on spelt out."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    if text.isprintable():
        return text
    text = text.replace("\n", " ").replace("\t", " ")
    return "".join(char if _is_harmless(char) else ascii(char)[1:-1] for char in text)


def _is_harmless(char: str) -> bool:
    # Python takes every space but ASCII's for unprintable.
    return char.isprintable() or unicodedata.category(char) == "Zs"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Iterable[object], limit: int) -> str:
    """Join the first `limit` of `names`, and say how many more there are."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def duration(seconds: float) -> str:
    """Return a measured time, such as ``4 ms``, ``25 s`` or ``3 min``."""
    if seconds < 0.001:
        return "<1 ms"
    if seconds >= 120:
        return age(seconds)
    number, unit = (seconds, "s") if seconds >= 0.9995 else (seconds * 1000, "ms")
    return f"{round(number, 1 if number < 10 else 0):g} {unit}"


def age(seconds: float) -> str:
    """Return a time in whole units. One below zero, from a clock that is ahead, is ``0 s``."""
    for unit, size, start in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 1)):
        if seconds >= start * size:
            return f"{int(seconds // size):,} {unit}"
    return f"{max(int(seconds), 0)} s"


def size(number: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if number < 1000:
            return f"{round(number, 1 if number < 10 else 0):g} {unit}"
        number /= 1024
    return f"{round(number, 1):g} GiB"
