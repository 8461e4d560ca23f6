"""Numbers and a user's names, as the cells of a table."""

from __future__ import annotations

from typing import Any, Container

from tfhooks.core.tables import as_table, shortened, terminal_width
from tfhooks.writers.console import short_number

_NARROWEST_CELL = 16


def number(value: float | None) -> str:
    return "" if value is None else short_number(value)


def printable(cell: Any) -> str:
    """A control character in a user's name would act on the terminal."""
    return str(cell) if str(cell).isprintable() else repr(cell)


def table(headers: list[str], rows: list[Any], left: Container[int] = (0,)) -> str:
    """The longest cells lose their middle until it fits the terminal, or none is long."""
    cells = [list(map(printable, row)) for row in [headers, *rows]]
    text = as_table(cells[0], cells[1:], left)
    widths = [max(map(len, column)) for column in zip(*cells)]
    room, excess = max(widths), too_wide_by(text)
    while room > _NARROWEST_CELL and sum(max(each - room, 0) for each in widths) < excess:
        room -= 1
    if room == max(widths):
        return text
    cells = [[shortened(cell, room) for cell in row] for row in cells]
    return as_table(cells[0], cells[1:], left)


def too_wide_by(text: str) -> int:
    return max(max(map(len, text.split("\n"))) - terminal_width(), 0)
