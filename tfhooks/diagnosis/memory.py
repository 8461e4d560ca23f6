"""A process whose memory keeps rising."""

from __future__ import annotations

import statistics
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.diagnosis.rows import RowRule
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.datasets import fills_memory

_RISES = 4
_LEAST_BYTES = 200e6
_FIRST_STRIDE = 10
_MOST_READINGS = 12


class MemoryGrows(RowRule):
    """Compares the starts of rounds, and readings within a round that grow further apart.

    It takes four rises in a row. Those within a round are passed over if the input has a `cache`,
    a queue or a long `prefetch`.
    """

    kind, needs_columns = "memory_grows", False

    def look(self, model: Model) -> None:
        self._training = model.job.training
        self._readings: list[int] = []
        self._rows, self._stride = 0, _FIRST_STRIDE

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._graph = session.graph

    def on_row(self, step: int, values: list[float]) -> None:
        self._rows += 1
        if self._rows == 1:
            starts = self._training.memory_by_round
            starts[:] = [*starts[-_MOST_READINGS:], _memory()]
            self._report(steady_rise(starts), "rounds of training", step)
        if self._rows % self._stride:
            return
        self._readings.append(_memory())
        rise = steady_rise(self._readings)
        if rise and not fills_memory(self._graph):
            self._report(rise, f"spans of {self._stride:,} steps", step)
        if len(self._readings) == _MOST_READINGS:
            self._readings, self._stride = self._readings[1::2], 2 * self._stride

    def _report(self, rise: float | None, spans: str, step: int) -> None:
        if rise:
            self.report(
                f"The process's memory grew by about {rise / 1e6:,.0f} MB in each of the last "
                f"{_RISES} {spans}, to {_memory() / 1e6:,.0f} MB. If that goes on, it will "
                "run out.",
                fix="Look for a list or dict that the input, a hook or the script adds to.",
                step=step,
            )


def steady_rise(readings: Sequence[float]) -> float | None:
    """The usual rise between the last readings, if it is large and each rise is about as large.

    The rise after the first reading is part of the start-up, and does not count.
    """
    last = readings[1:][-_RISES - 1 :]
    rises = [after - before for before, after in zip(last, last[1:])]
    if len(rises) < _RISES:
        return None
    usual = statistics.median(rises)
    return usual if usual * _RISES >= _LEAST_BYTES and min(rises) >= usual / 2 else None


def _memory() -> int:
    """The pages of a mapped file are left out, since the system takes them back as it needs."""
    import psutil  # An install without it then loses this rule alone.

    memory: Any = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
