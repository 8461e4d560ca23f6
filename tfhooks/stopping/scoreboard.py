"""Patience and the best checkpoint, both computed from a training's history of evaluations."""

from __future__ import annotations

import math
import os
import time

from tfhooks.core.records import EVAL_PREFIX, Record, Values, eval_name
from tfhooks.job.training import training_in
from tfhooks.stopping.best import Best, BestFolder
from tfhooks.stopping.patience import Goal, Patience


class Scoreboard:
    """Make one after each `Training.start`. With no `goal`, it judges nothing."""

    def __init__(self, model_dir: str, goal: Goal | None, patience: int | None) -> None:
        self.training, self.goal = training_in(model_dir), goal or Goal("loss", "min")
        self.has_goal = goal is not None
        self._rule = Patience(self.goal, patience)
        self._folder = BestFolder(_best_folder(model_dir), goal, self.training) if goal else None
        self._count_misses()
        if self.has_goal:
            self.goal.explain(self.training.once)

    @property
    def best(self) -> Best | None:
        return self._folder.best if self._folder else None

    @property
    def last_step(self) -> int:
        return max(self.values(), default=0)

    def reason(self) -> str | None:
        """Why training should stop, if patience has run out."""
        return self._rule.reason()

    def values(self) -> dict[int, float]:
        """The goal's metric at each step that was scored."""
        name = eval_name(self.goal.metric)
        history = self.training.history if self.has_goal else []
        return {step: values[name] for step, values in history if name in values}

    @property
    def evaluation_name(self) -> str | None:
        """That of the first evaluation that was scored, whose values it also has as NAME/KEY."""
        key = eval_name(self.goal.metric)
        first = next((list(values) for _, values in self.training.history if key in values), [])
        named = [each for each in first if each != key and each.endswith(f"/{self.goal.metric}")]
        for name in (each[len(EVAL_PREFIX) : -len(self.goal.metric) - 1] for each in named):
            if 2 * sum(each.startswith(f"{EVAL_PREFIX}{name}/") for each in first) == len(first):
                return name
        return None

    def add(self, checkpoint: str, step: int, numbers: dict[str, float]) -> bool:
        """Takes an evaluation's scalars, and returns whether its checkpoint is the new best."""
        value = numbers[self.goal.metric]
        # The copy comes before the record, so a kill in between only repeats the evaluation.
        is_best = self._folder is not None and self._folder.offer(checkpoint, step, value)
        values = Values({eval_name(name): each for name, each in numbers.items()}, time.time())
        self.training.add_evaluation(Record(step, values))
        self._count_misses()
        return is_best

    def warn_if_out_of_reach(self, every: int, last_step: int, advice: str) -> None:
        """Before a training that is evaluated every so many steps."""
        to_come = math.ceil(last_step / every) - self.last_step // every
        message = self.out_of_reach(advice, to_come)
        if message and self.last_step < last_step:
            self.training.once.warn(message)

    def out_of_reach(self, advice: str, to_come: int = 0) -> str | None:
        return self._rule.out_of_reach(len(self.values()) + to_come, "evaluations", advice)

    def _count_misses(self) -> None:
        endless = Patience(self.goal, None)  # A late improvement makes up for earlier misses.
        for step, value in self.values().items():
            endless.observe(step, value)
        self._rule.progress = endless.progress


def evaluators_best(model_dir: str, goal: Goal) -> Best | None:
    """The best checkpoint so far, for a task of a cluster in which another task keeps it."""
    return BestFolder(_best_folder(model_dir), goal, training_in(model_dir), looks=True).best


def _best_folder(model_dir: str) -> str:
    return os.path.join(model_dir, "export", "best")
