"""Keeps a prediction's time apart from that of the script's own code."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from tfhooks.compat.session import IdleHook
from tfhooks.core.budget import OTHER, PREDICTION, TimeBudget
from tfhooks.job.job import current_job
from tfhooks.job.training import all_trainings


class PredictionTimeHook(IdleHook):
    """Between two batches the script has the predictions, and that time is its own.

    `began_at` is when the `model_fn` was called. An export calls it too, but begins no hook.
    """

    def __init__(self, began_at: float) -> None:
        self._began_at = began_at

    def begin(self) -> None:
        for budget in _budgets_in(OTHER):
            budget.counts[PREDICTION] += 1
            budget.move(time.perf_counter() - self._began_at, OTHER, PREDICTION)
        self.before_run(None)
        ending = contextlib.ExitStack()
        ending.callback(self.after_run, None, None)
        current_job().events.during(ending)

    def before_run(self, run_context: Any) -> None:
        for budget in _budgets_in(OTHER):
            budget.set_default(PREDICTION)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        for budget in _budgets_in(PREDICTION):
            budget.set_default(OTHER)


def _budgets_in(part: str) -> list[TimeBudget]:
    """The time goes to the model that trained last. During a training it is a hook's or input's."""
    idle = [training for training in all_trainings() if not training.run.is_training]
    return [training.budget for training in idle if training.budget.part == part]
