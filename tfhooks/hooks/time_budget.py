"""Says where a job's wall time goes."""

from __future__ import annotations

import time

import tensorflow.compat.v1 as tf

from tfhooks.core.budget import COMPUTE, INPUT, OTHER, PAUSES, STARTUP, by_part
from tfhooks.core.cadence import Cadence
from tfhooks.core.records import Row
from tfhooks.core.verdict import Spent, warning
from tfhooks.hooks.input_wait import InfeedWait, can_time_ops, time_input_wait
from tfhooks.hooks.remedies import Remedies
from tfhooks.hooks.reporting import ReportingHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.job.clock import Clock
from tfhooks.writers.base import Writers

_A_THIRD = 1 / 3
_LOOK_SECS = 0.5
_STAYS_SECS = 2.0
_FEWEST_PAUSES = 3  # Every job has one or two saves or evaluations, so those get no warning.


class TimeBudgetHook(ReportingHook):
    """Writes the seconds of each window of training by part. They add up to its wall time.

    ```
    training_hooks=[tfhooks.TimeBudgetHook(metrics=metrics, writers=writers)]
    ```

    The keys are `time/startup`, `time/input`, `time/compute`, `time/checkpoint`,
    `time/evaluation`, `time/hooks` and `time/other`. A job that predicts or loses a task also gets
    `time/prediction` or `time/recovery`. A part other than compute that stays above a third of the
    time after start-up gets one warning, which says what to change.

    Give a `HostCallBuilder` as `metrics` on a TPU, where the wait for input shows only through a
    host_call, and in a hand-written loop, whose train op the hook must know. On a TPU, windows end
    with loops. In an evaluation's own session, the hook writes nothing.
    """

    _how_to_time_input = "To tell them apart, give TimeBudgetHook metrics=, a HostCallBuilder."

    def __init__(
        self,
        *,
        metrics: HostCallBuilder | None = None,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        writers: Writers = None,
    ) -> None:
        super().__init__(metrics, every_n_steps, every_n_secs, writers)
        self._watched_until = time.perf_counter()
        self._part_before_begin = STARTUP

    def begin(self) -> None:
        super().begin()
        job = self._job
        # Only the first such hook of a job moves the wait for input, or it would move twice.
        self._is_the_first, job.events.times_hooks = not job.events.times_hooks, True
        job.shared(Clock)
        self._recorded = self._reading_before()
        self._infeed: InfeedWait | None = None
        if self._evaluating:
            return
        transport, self._remedies = self._transport, job.shared(Remedies)
        train_op = transport.train_op if job.spec is None else job.spec.train_op
        self._measures_input = False
        if job.tpu:
            self._infeed = InfeedWait(job)
            self._measures_input = self._infeed.is_measured
        elif train_op is not None and isinstance(transport, FetchTransport) and can_time_ops(job):
            self._measures_input = True
            if self._is_the_first:
                self._remedies.reads = time_input_wait(job, train_op, transport)
        if not self._measures_input:
            why = (
                self._how_to_time_input
                if can_time_ops(job)
                else "With op determinism, only an Estimator with no remote master can time it."
            )
            job.once.explain(
                f"time/input is left out, and the wait for input is part of time/compute. {why}"
            )

    def _reading_before(self) -> dict[str, float]:
        """The reading from which the first window counts: when the hook was made or last used."""
        reading, part = self._job.budget.read(), self._part_before_begin
        reading[part] = reading.get(part, 0.0) - (time.perf_counter() - self._watched_until)
        return reading

    def _count_from(self) -> Spent:
        """The time before this hook began to watch, which its warnings leave out."""
        budget = self._job.budget
        return Spent(self._recorded, budget.counts.copy(), budget.steps_until(self._first_step))

    def _start(self, session: tf.Session) -> None:
        if self._infeed is not None:
            self._infeed.start(session)
        self._first_step = self._newest_step = self._step()
        self._counted_from = self._count_from()
        self._job.budget.starts_at(self._first_step)
        self._is_due = False
        self._last: tuple[int, dict[str, float]] | None = None
        self._looks = Cadence(every_n_secs=_LOOK_SECS)
        self._high_since: dict[str, float] = {}
        self._warned_of: set[str] = set()
        super()._start(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        rows = super().before_run(run_context)
        if self._evaluating:
            return rows
        if self._infeed is not None:
            self._infeed.settle()
        # The record waits until now, because a step's checkpoint and hooks belong to its window.
        if self._is_due:
            self._record()
        looks = self._looks.due(0, time.monotonic())
        if looks:
            self._warn_of_a_large_part()
        if self._is_the_first:
            self._remedies.before_run(takes_a_sample=looks)
        if self._infeed is None or not self._is_the_first:
            return rows
        wait = self._infeed.begin_loop()
        return tf.train.SessionRunArgs(wait if rows is None else [rows.fetches, wait])

    def _on_row(self, row: Row) -> None:
        if not self._job.tpu:
            self._note_step(row.step)

    def _on_run_end(self) -> None:
        if self._job.tpu:
            self._note_step(self._step())

    def _note_step(self, step: int) -> None:
        self._newest_step = step
        self._is_due |= self._cadence.due(step, time.monotonic())

    def _on_last_row(self) -> None:
        if self._infeed is not None:
            self._infeed.finish()
        if not self._evaluating and self._newest_step != self._first_step:
            self._remedies.renew()
            self._record()
        self._watched_until, self._part_before_begin = time.perf_counter(), OTHER

    def _record(self) -> None:
        # A second record of one step replaces the first, so it has to cover that window too.
        if self._last is None or self._last[0] != self._newest_step:
            self._last = self._newest_step, by_part(self._recorded)
        before, self._recorded, self._is_due = self._last[1], self._job.budget.read(), False
        left_out = {metric.name for metric in self._transport.metrics}
        if not self._measures_input:
            left_out.add(f"time/{INPUT}")
        parts = by_part(self._recorded).items()
        secs = {f"time/{part}": max(each - before.get(part, 0.0), 0.0) for part, each in parts}
        values = {name: each for name, each in secs.items() if name not in left_out}
        self._writers.send(self._newest_step, values, time.time())

    def _warn_of_a_large_part(self) -> None:
        budget, now = self._job.budget, time.monotonic()
        spent = Spent(budget.read(), budget.counts, budget.steps_until(self._newest_step))
        spent = spent.plus(self._counted_from, times=-1)
        parts = by_part(spent.secs)
        running = sum(parts.values()) - parts.pop(STARTUP)
        self._high_since = {
            part: self._high_since.get(part, now)
            for part, each in parts.items()
            if part != COMPUTE and each > _A_THIRD * running
        }
        for part, since in self._high_since.items():
            recurs = part not in PAUSES or spent.counts.get(part, 0) >= _FEWEST_PAUSES
            if recurs and now - since >= _STAYS_SECS and part not in self._warned_of:
                self._warned_of.add(part)
                self._warn(part, spent)

    def _warn(self, part: str, spent: Spent) -> None:
        job = self._job
        if part == INPUT and any(each.kind == "slow_input" for each in job.training.run.findings):
            return  # That has said it already, with the line.
        self._remedies.renew()
        message = warning(part, spent._replace(remedies=job.budget.remedies))
        job.once.warn(message, topic=f"time/{part}", repeat=False)  # The verdict is more current.
