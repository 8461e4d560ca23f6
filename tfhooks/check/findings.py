"""The problems that a check finds, each with the user's file and line."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from tfhooks.graph.places import Place


class Finding(NamedTuple):
    place: Place | None
    problem: str
    fix: str

    def __str__(self) -> str:
        if self.place is None:
            return f"{self.problem}\n    Fix: {self.fix}"
        return f"{self.place}: {self.problem}\n    > {self.place.source}\n    Fix: {self.fix}"


class Call(NamedTuple):
    """What a script passed to `train`, `evaluate` or `predict`, by `mode`."""

    estimator: Any
    input_fn: Callable[..., Any]
    hooks: list[Any]
    cores: int
    mode: str
    steps: int | None = None
