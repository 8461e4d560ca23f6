"""Combines rows into a record's values, in constant memory."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

WINDOWS = ("mean", "sum", "max", "min", "last")
_ROWS_PER_FOLD = 256


class Metric(NamedTuple):
    """A name, and the column of each row that holds its value. A ratio has two."""

    name: str
    column: int
    window: str = "sum"
    denominator: int | None = None


class Fold(NamedTuple):
    """A summary of many rows. `lines` holds each column's sum, maximum, minimum and last value."""

    rows: int
    lines: np.ndarray


class Window:
    """The rows since the last record.

    >>> window = Window([Metric("loss", 0, "mean"), Metric("accuracy", 1, denominator=2)])
    >>> window.add(np.array([1.0, 3.0, 4.0]))
    >>> window.add(np.array([2.0, 1.0, 1.0]))
    >>> window.add(np.array([9.0, 0.0, 1.0]), ends_step=False)
    >>> window.take()
    {'loss': 1.5, 'accuracy': 0.8}

    Attributes:
        unfinished: The rows of a step that is still accumulating gradients. They join the window
            when the step ends.
    """

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._names = [metric.name for metric in metrics]
        self._columns = [metric.column for metric in metrics]
        self._windows = [WINDOWS.index(metric.window) for metric in metrics]
        self._ratios = [(m.name, m.denominator) for m in metrics if m.denominator is not None]
        self._rows: list[np.ndarray] = []
        self._folded: Fold | None = None
        self.unfinished: Fold | None = None

    def add(self, row: np.ndarray, ends_step: bool = True) -> None:
        if not ends_step:
            self.unfinished = _joined(self.unfinished, _fold([row]))
            return
        if self.unfinished is not None:
            self.finish_step()
        # Appending is all that most steps pay; NumPy is called once for many rows.
        self._rows.append(row)
        if len(self._rows) == _ROWS_PER_FOLD:
            self._folded, self._rows = self._all(), []

    def finish_step(self) -> None:
        if self.unfinished is not None:
            self._folded = _joined(self._all(), self.unfinished)
            self._rows, self.unfinished = [], None

    def values(self) -> dict[str, float]:
        """The window's values, less any ratio whose denominator is 0."""
        if self._folded is None and len(self._rows) == 1:
            sums = self._rows[0].tolist()
            results = map(sums.__getitem__, self._columns)
        else:
            fold = self._all()
            if fold is None:
                return {}
            lines = np.vstack([fold.lines[0] / fold.rows, fold.lines])  # One for each of WINDOWS.
            sums, results = fold.lines[0].tolist(), lines[self._windows, self._columns].tolist()
        values = dict(zip(self._names, results))
        for name, column in self._ratios:
            if sums[column] == 0:
                del values[name]
            else:
                values[name] /= sums[column]
        return values

    def take(self) -> dict[str, float]:
        """Returns `values`, and starts the next window."""
        values = self.values()
        self._folded, self._rows = None, []
        return values

    def _all(self) -> Fold | None:
        return _joined(self._folded, _fold(self._rows)) if self._rows else self._folded


def _fold(rows: list[np.ndarray]) -> Fold:
    table = np.array(rows)
    with np.errstate(all="ignore"):  # NaN and infinity are values like any other.
        return Fold(len(table), np.array([table.sum(0), table.max(0), table.min(0), table[-1]]))


def _joined(earlier: Fold | None, later: Fold) -> Fold:
    if earlier is None:
        return later
    total, high, low, _ = _fold([earlier.lines, later.lines]).lines
    lines = np.array([total[0], high[1], low[2], later.lines[3]])
    return Fold(earlier.rows + later.rows, lines)
