"""The base of the rules that watch numbers of the running job."""

from __future__ import annotations

from typing import Any, Sequence

from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.host_call.packing import Column


class RowRule(Rule):
    """Its numbers travel in the row that a step sends anyway, from a TPU's cores too."""

    needs_columns = True  # Without any, such a rule is handed no rows.

    def columns(self, model: Model, rates: Sequence[Any]) -> list[Column]:
        """The scalars to watch, given the learning rates. It is called where `look` is.

        They may need only what the step computes anyway. Another read would move the input.
        """
        return []

    def on_row(self, step: int, values: list[float]) -> None:
        """Gets the columns' values for each pass of the train op. On a TPU, on another thread."""

    def on_last_row(self) -> None:
        """The session is about to close."""
