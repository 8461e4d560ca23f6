"""Tables that fit a terminal."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections import defaultdict
from typing import Any, Container, Iterable, Mapping, Sequence

from tabulate import tabulate

_MOST_ROWS = 30
_USUAL_WIDTH = 100  # For output that goes to a file or a pipe.
_NARROWEST_NAME = 24


def in_table_order(names: Iterable[str]) -> list[str]:
    """The rows in brackets, which are not layers, come last."""
    return sorted(names, key=lambda name: name.startswith("("))


def few_rows(rows: Mapping[str, Sequence[int]]) -> Mapping[str, Sequence[int]]:
    """A screenful of rows with the same sums.

    Layers whose names differ only in their numbers share a row. If that is not enough, so do all
    but those with the largest share of some column.
    """
    if len(rows) <= _MOST_ROWS:
        return rows
    alike: dict[str, list[str]] = defaultdict(list)
    for name in rows:
        alike[re.sub(r"\d+", "*", name)].append(name)
    groups = {_name_of_all(names): names for names in alike.values()}

    def sums(names: Iterable[str]) -> list[int]:
        return [sum(column) for column in zip(*(rows[name] for name in names))]

    if len(groups) > _MOST_ROWS:
        totals = sums(rows)
        shares = {
            group: max(part / (total or 1) for part, total in zip(sums(names), totals))
            for group, names in groups.items()
        }
        smallest = sorted(groups, key=lambda group: -shares[group])[_MOST_ROWS - 1 :]
        others = [name for group in smallest for name in groups.pop(group)]
        groups[f"({len(others):,} other layers)"] = others
    return {group: sums(groups[group]) for group in in_table_order(groups)}


def _name_of_all(names: list[str]) -> str:
    """One name for those that differ only in their numbers.

    >>> _name_of_all(["resnet50/block_9", "resnet50/block_10"])
    'resnet50/block_* (2 layers)'
    """
    parts = zip(*(re.split(r"(\d+)", name) for name in names))
    pattern = "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)
    return f"{pattern} ({len(names):,} layers)" if names[1:] else pattern


def as_table(
    headers: list[str], rows: list[Any], left: Container[int] = (0,), *, shorten: int | None = None
) -> str:
    """The columns at the positions in `left` hold text. The others hold formatted numbers.

    The cells of the column `shorten` lose their middle if the table is wider than the terminal.
    """
    if not rows:
        return ""
    alignment = ["left" if column in left else "right" for column in range(len(headers))]
    table = tabulate(rows, headers, colalign=alignment, disable_numparse=True)
    if shorten is None:
        return table
    rule = table.splitlines()[1]
    room = max(len(rule.split()[shorten]) + terminal_width() - len(rule), _NARROWEST_NAME)
    rows = [[*row[:shorten], shortened(row[shorten], room), *row[shorten + 1 :]] for row in rows]
    return as_table(headers, rows, left)


def wrapped(lines: Iterable[str]) -> str:
    """Sentences, broken between words at the terminal's width. A line keeps its indent."""
    options: Any = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(
        textwrap.fill(
            line, terminal_width(), subsequent_indent="    " * line.startswith(" "), **options
        )
        for line in lines
    )


def shortened(text: str, room: int) -> str:
    """Leaves out the middle of each line that is longer than `room`."""
    head = room // 3
    return "\n".join(
        line if len(line) <= room else f"{line[:head]}...{line[head + 3 - room :]}"
        for line in text.splitlines()
    )


def terminal_width() -> int:
    return shutil.get_terminal_size((_USUAL_WIDTH, 0)).columns
