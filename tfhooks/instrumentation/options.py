"""What an instrumented `model_fn` reports, and where."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Mapping, Sequence

from tfhooks.compat.calls import EVAL, TRAIN
from tfhooks.core.arguments import positive_number, whole_number
from tfhooks.core.budget import ANOTHER_JOB, EVALUATION, STARTUP
from tfhooks.core.cadence import Cadence
from tfhooks.core.hardware import peak_flops_of
from tfhooks.core.log import Once
from tfhooks.core.records import check_name
from tfhooks.diagnosis.kinds import check_rule
from tfhooks.diagnosis.rule import Rule
from tfhooks.job.training import Training, all_trainings
from tfhooks.writers.base import Writer, distinct


class Process:
    """What the models that one instrumented `model_fn` or one script trains have in common."""

    def __init__(self) -> None:
        self._began_at: float | None = time.perf_counter()
        self.has_trained = False
        self.once = Once()  # For what is true of the `model_fn`, whichever folder it trains in.

    def note_model_fn(self, current: Training, mode: str) -> None:
        """A graph is being built, so the time from now on is this model's and no other's."""
        budget, part = current.budget, STARTUP if mode == TRAIN else EVALUATION
        for other in all_trainings():
            if other is not current and not other.run.is_training:
                other.budget.set_default(ANOTHER_JOB)
        if self._began_at is not None and not current.run.rounds:
            # The first model's start-up includes all that the script has done so far.
            budget.clear()
            budget.add(time.perf_counter() - self._began_at, STARTUP)
        self._began_at = None
        # An evaluation in the middle of a training session is timed by that session's events.
        if not current.run.is_training and budget.part != part:
            budget.set_default(part)
            budget.counts[EVALUATION] += mode == EVAL


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `instrument`."""

    writers: list[Writer]
    every_n_steps: int | None = None
    every_n_secs: float | None = None
    scalars: Mapping[str, str] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None
    nan_guard: bool = False
    progress_bar: bool = False
    grad_norm: bool = False
    tokens: str | None = None
    device: str | float | None = None
    steps_per_epoch: float | None = None
    total_steps: int | None = None
    save_on_sigterm: bool = False
    rules: Sequence[type[Rule]] = ()
    ignore: Sequence[str] = ()
    process: Process = dataclasses.field(default_factory=Process)

    def __post_init__(self) -> None:
        Cadence(**self.cadence)
        for name in ("batch_size", "total_steps"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.steps_per_epoch is not None:
            positive_number("steps_per_epoch", self.steps_per_epoch)
        if self.device is not None:
            peak_flops_of(self.device, "device")
        if not isinstance(self.scalars, Mapping) or not all(
            isinstance(tensor, str) for tensor in self.scalars.values()
        ):
            raise TypeError(
                'scalars takes the names of tensors, as in {"lr": "learning_rate"}, not '
                f"{self.scalars!r}."
            )
        for name in self.scalars:
            check_name(name)
        for rule in self.rules:
            check_rule(rule)

    @property
    def cadence(self) -> dict[str, Any]:
        return {"every_n_steps": self.every_n_steps, "every_n_secs": self.every_n_secs}

    def around(self, inner: Options) -> Options:
        """Merges the options of a `model_fn` that is instrumented twice, which reports once."""
        merged = {"writers", "scalars", "rules", "ignore", "process", *self.cadence}
        others = [field.name for field in dataclasses.fields(self) if field.name not in merged]
        has_cadence = self.every_n_steps or self.every_n_secs
        return dataclasses.replace(
            self,
            writers=distinct([*self.writers, *inner.writers]),
            scalars={**inner.scalars, **self.scalars},
            rules=[*self.rules, *inner.rules],
            ignore=[*self.ignore, *inner.ignore],
            **{name: getattr(self, name) or getattr(inner, name) for name in others},
            **(self if has_cadence else inner).cadence,
        )
