"""`Page`, which lays text out for a terminal. All output passes through it, to be made safe."""

from __future__ import annotations

import contextlib
import logging
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from saltext.hotpath._monitoring import text

log = logging.getLogger(__name__)

# Salt's names for colours, which a ``color_theme`` can redefine.
PLAIN, HEADING, GOOD, NOTICE, BAD = "", "CYAN", "GREEN", "YELLOW", "LIGHT_RED"

#: The width at which sentences wrap in a pipe or a file. Tables are left whole there.
_DEFAULT_WIDTH = 100
_MIN_WIDTH = 30
#: The most characters of one text that are shown.
_MAX_TEXT = 2000
_GAP = "  "
#: A table drops columns before it cuts its longest one to less than this.
_MIN_CUT_WIDTH = 40


class Column(NamedTuple):
    title: str
    is_number: bool = False
    #: Whether a narrow terminal may do without the column. The last such column goes first.
    is_optional: bool = False


class Row(NamedTuple):
    #: None is shown as a dash.
    cells: Sequence[object]
    colour: str = PLAIN


class Page:
    """Collects lines. `columns` is the terminal's width, or None if there is no terminal."""

    def __init__(self, colours: Mapping[str, object], columns: int | None, encoding: str) -> None:
        self._colours = colours
        self._has_edge = columns is not None
        self._width = max(columns or _DEFAULT_WIDTH, _MIN_WIDTH)
        self._encoding = encoding
        self._lines: list[str] = []
        self._indent = ""

    def __str__(self) -> str:
        return "\n".join(self._lines).strip("\n")

    @contextlib.contextmanager
    def indented(self, spaces: int = 4) -> Iterator[None]:
        before, self._indent = self._indent, self._indent + " " * spaces
        try:
            yield
        finally:
            self._indent = before

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Keep data of an unexpected shape, as from another release, from costing the page."""
        try:
            yield
        except Exception:
            log.debug("Cannot summarize %s", name, exc_info=True)
            self.line(f"Cannot summarize {name}: see --out=json.", NOTICE)

    def gap(self) -> None:
        """Add an empty line, except within a minion's block, which they would break up."""
        if not self._indent and self._lines and self._lines[-1]:
            self._lines.append("")

    def line(
        self,
        words: object,
        colour: str = PLAIN,
        *,
        label: object = "",
        label_colour: str = HEADING,
        hang: int | None = None,
        max_lines: int | None = None,
    ) -> None:
        """Add `words`, wrapped. Lines after the first start below the end of `label`, or at `hang`.

        A word is never split, so that a URL or a path can be copied.
        """
        start = self._safe(label)
        hang = len(start) if hang is None else hang
        wrapped = textwrap.wrap(
            self._safe(words),
            max(self._width - len(self._indent), hang + 10),
            initial_indent=" " * len(start),
            subsequent_indent=" " * hang,
            break_long_words=False,
            break_on_hyphens=False,
            max_lines=max_lines,
            placeholder=" ...",
        )
        first, *rest = wrapped or [""]
        first = self._paint(start, label_colour) + self._paint(first[len(start) :], colour)
        self._lines.append((self._indent + first).rstrip())
        self._lines += [self._indent + self._paint(line, colour) for line in rest]

    def table(self, columns: Sequence[Column], rows: Sequence[Row], limit: int) -> None:
        """Add the first `limit` of `rows`. A column that has no value in them is left out."""
        if not rows:
            return
        shown = [Row([column.title for column in columns], HEADING), *rows[:limit]]
        texts = [["-" if cell is None else self._safe(cell) for cell in row.cells] for row in shown]
        widths = {
            index: max(_cells(row[index]) for row in texts)
            for index in range(len(columns))
            if any(row.cells[index] is not None for row in shown[1:])
        }
        if self._has_edge:
            self._narrow(widths, [index for index in widths if columns[index].is_optional])
        self.gap()
        for row, cells in zip(shown, texts):
            fitted = (_fit(cells[i], width, columns[i].is_number) for i, width in widths.items())
            self._lines.append(self._indent + self._paint(_GAP.join(fitted).rstrip(), row.colour))
        if len(rows) > limit:
            self.line(f"and {len(rows) - limit:,} more")

    def _narrow(self, widths: dict[int, int], optional: list[int]) -> None:
        """Make `widths` fit the terminal, by dropping `optional` columns and cutting the widest."""

        def excess() -> int:
            needed = sum(widths.values()) + len(_GAP) * (len(widths) - 1)
            return len(self._indent) + needed - self._width

        while excess() > 0:
            widest = max(widths, key=widths.__getitem__)
            if optional and widths[widest] - excess() < _MIN_CUT_WIDTH:
                del widths[optional.pop()]
            elif widths[widest] > len("a...z"):
                widths[widest] -= 1
            else:
                return

    def _safe(self, value: object) -> str:
        shown = text.printable(value)
        shown = shown if len(shown) <= _MAX_TEXT else f"{shown[:_MAX_TEXT]}..."
        return shown.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def _paint(self, words: str, colour: str) -> str:
        return (
            f"{self._colours[colour]}{words}{self._colours['ENDC']}" if colour and words else words
        )


def _cells(words: str) -> int:
    """Return how many cells of a terminal `words` take."""
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char)
        for char in words
    )


def _fit(words: str, width: int, is_number: bool) -> str:
    """Pad or cut `words` to `width`. The cut is near the start, since URLs differ at their end."""
    fitted, kept = words, width - len("...")
    while _cells(fitted) > width:
        head = kept // 3
        fitted = f"{words[:head]}...{words[max(len(words) - (kept - head), head) :]}"
        kept -= 1
    padding = " " * (width - _cells(fitted))
    return padding + fitted if is_number else fitted + padding
