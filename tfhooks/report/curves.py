"""A run's records as arrays, at about eight bytes a value."""

from __future__ import annotations

import array
from typing import Iterable, Iterator, Mapping, NamedTuple

import numpy as np

from tfhooks.core.records import Record

_STEP, _POSITION, _TIME, _FIRST_VALUE = range(4)


class Curve(NamedTuple):
    """One value for each step, in the order of steps."""

    steps: np.ndarray
    numbers: np.ndarray


class Curves(Mapping[str, Curve]):
    """Each name's curve. Where a name has a step twice, the later value wins.

    Records with the same names share a table, and a curve is put together when it is asked for.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        rows: dict[tuple[str, ...], array.array[float]] = {}
        for position, (step, values) in enumerate(records):
            names = tuple(values)
            if names not in rows:
                rows[names] = array.array("d")
            rows[names].extend((step, position, values.time, *values.values()))
        self._tables = [
            np.frombuffer(each).reshape(-1, _FIRST_VALUE + len(names))
            for names, each in rows.items()
        ]
        self._columns: dict[str, list[tuple[np.ndarray, int]]] = {}
        for names, table in zip(rows, self._tables):
            for column, name in enumerate(names, start=_FIRST_VALUE):
                self._columns.setdefault(name, []).append((table, column))

    @property
    def last_step(self) -> int:
        return int(max((table[:, _STEP].max() for table in self._tables), default=0))

    @property
    def times(self) -> Curve:
        return _joined([(table, _TIME) for table in self._tables])

    def time_of(self, name: str) -> float:
        """When the last value of this name's curve was recorded."""
        return float(_joined([(table, _TIME) for table, _ in self._columns[name]]).numbers[-1])

    def __getitem__(self, name: str) -> Curve:
        return _joined(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def _joined(columns: list[tuple[np.ndarray, int]]) -> Curve:
    table, column = columns[0]
    if len(columns) == 1 and (table[1:, _STEP] > table[:-1, _STEP]).all():
        return Curve(table[:, _STEP], table[:, column])
    steps = np.concatenate([table[:, _STEP] for table, _ in columns])
    order = np.lexsort([np.concatenate([table[:, _POSITION] for table, _ in columns]), steps])
    steps = steps[order]
    is_latest = np.append(steps[1:] != steps[:-1], True)
    order, steps = order[is_latest], steps[is_latest]
    return Curve(steps, np.concatenate([table[:, column] for table, column in columns])[order])
