"""A call of the script's that is examined in place of being run."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple


class Call(NamedTuple):
    """What a script passed to `train`, `evaluate` or `predict`, by `mode`."""

    estimator: Any
    input_fn: Callable[..., Any]
    hooks: list[Any]
    cores: int
    mode: str
    steps: int | None = None
