"""The rule that says when a metric has stopped improving."""

from __future__ import annotations

import math
from typing import Collection, Mapping, NamedTuple

from tfhooks.core.arguments import one_of, positive_number, whole_number
from tfhooks.core.direction import direction_of
from tfhooks.core.log import Once


class Goal:
    """A metric's name, and what counts as an improvement of it."""

    def __init__(self, metric: str, mode: str | None, min_delta: float = 0.0) -> None:
        if not isinstance(metric, str) or not metric:
            raise ValueError(f'metric must be a name such as "loss", not {metric!r}.')
        self.metric = metric
        self._is_inferred, mode = mode is None, mode or direction_of(metric)
        if mode is None:
            raise ValueError(
                f'The name "{metric}" does not tell whether lower or higher is better. Give '
                'mode="min" or mode="max".'
            )
        self.mode = one_of("mode", mode, ("min", "max"))
        self.min_delta = positive_number("min_delta", min_delta, or_zero=True)

    def explain(self, once: Once) -> None:
        if self._is_inferred:
            way = "lower" if self.mode == "min" else "higher"
            once.explain(f'Going by its name, a {way} "{self.metric}" is better.')

    def beats(self, value: float, best: float | None) -> bool:
        """NaN is never better. Nor is an infinity, which nothing could beat afterwards."""
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        return (best - value if self.mode == "min" else value - best) > self.min_delta

    def value_in(self, numbers: Mapping[str, float]) -> float:
        if self.metric not in numbers:
            raise self.not_among(numbers, "the evaluation's scalars")
        return numbers[self.metric]

    def not_among(self, names: Collection[str], where: str) -> ValueError:
        """The error for a misspelt metric."""
        listed = ", ".join(f'"{name}"' for name in sorted(names)) or "none"
        return ValueError(f'There is no "{self.metric}" in {where}. The names there: {listed}.')


class Progress(NamedTuple):
    """All that the rule remembers. `misses` counts the latest observations that were no better."""

    best_step: int | None = None
    best_value: float | None = None
    last_step: int | None = None
    misses: int = 0


class Patience:
    """Runs out, for good, once `limit` observations in a row fail to beat the best.

    A gain of less than `min_delta` does not move the best, so small gains can add up.

    >>> patience = Patience(Goal("loss", "min", min_delta=0.1), limit=2)
    >>> for step, loss in [(10, 3.0), (20, 2.0), (30, 1.95), (40, 2.5), (50, 0.0)]:
    ...     patience.observe(step, loss)
    >>> patience.ran_out, patience.progress
    (True, Progress(best_step=20, best_value=2.0, last_step=40, misses=2))
    """

    def __init__(self, goal: Goal, limit: int | None, min_steps: int = 0) -> None:
        self.goal = goal
        self.limit = math.inf if limit is None else whole_number("patience", limit)
        self.progress = Progress()
        self.min_steps = whole_number("min_steps", min_steps, minimum=0)

    @property
    def terms(self) -> str:
        """A text that is the same for two rules that decide alike."""
        goal = self.goal
        return f"{goal.mode} {goal.metric}, {self.limit}, {goal.min_delta:g}, {self.min_steps}"

    @property
    def ran_out(self) -> bool:
        return self.progress.misses >= self.limit

    def observe(self, step: int, value: float) -> None:
        """Counts a step's value, unless that step is no later than the last one counted."""
        best_step, best_value, last_step, misses = self.progress
        if self.ran_out or step < self.min_steps or (last_step is not None and step <= last_step):
            return
        if self.goal.beats(value, best_value):
            self.progress = Progress(step, value, step, 0)
        else:
            self.progress = Progress(best_step, best_value, step, misses + 1)

    def reset_misses(self) -> None:
        """Call it where observations were lost, since any of them may have been an improvement."""
        if not self.ran_out:
            self.progress = self.progress._replace(misses=0)

    def out_of_reach(self, observations: float, kind: str, advice: str) -> str | None:
        """The warning for a job with too few observations to stop, however flat its metric."""
        if observations > self.limit or self.limit == math.inf:
            return None
        return (
            f"Early stopping could not have fired: a patience of {self.limit} needs "
            f"{self.limit + 1} {kind}, and this job has {observations}. Lower patience, or "
            f"{advice}."
        )

    def reason(self) -> str | None:
        """Why the job should stop, if it should."""
        if not self.ran_out:
            return None
        best_step, best_value, last_step, misses = self.progress
        times = f"{misses} observation{'s in a row' if misses > 1 else ''}, up to step {last_step}"
        if best_value is None:
            return f'"{self.goal.metric}" was not finite in {times}.'
        margin = f" by more than {self.goal.min_delta:g}" if self.goal.min_delta else ""
        return (
            f'"{self.goal.metric}" did not improve{margin} in {times}. '
            f"Its best was {best_value:.6g}, at step {best_step}."
        )


class Curve:
    """Shows `patience` a value for each step, in the order of steps, however they arrive."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._values: dict[int, float] = {}
        self._gaps: set[int] = set()
        self._last_step = math.inf

    def add(self, values: Mapping[int, float], gaps: Collection[int] = ()) -> None:
        """A value replaces any earlier one of its step. After a step in `gaps`, some are lost."""
        if self._patience.ran_out or not (values or gaps):
            return
        self._values.update(values)
        self._gaps.update(gaps)
        if gaps or min(values) <= self._last_step:
            self._patience.progress, values = Progress(), self._values
        for step in sorted(values):
            self._patience.observe(step, values[step])
            if step in self._gaps:
                self._patience.reset_misses()
            self._last_step = step
