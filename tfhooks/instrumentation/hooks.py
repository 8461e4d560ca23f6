"""The hooks that `instrument` adds. They learn from the job what a user would have to tell them."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Any, Collection, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.core.cluster import is_evaluator
from tfhooks.core.records import Row, eval_name
from tfhooks.core.verdict import Spent
from tfhooks.files import is_inside
from tfhooks.hooks.evaluation import BatchCounter, has_one_cores_loss, true_scalars
from tfhooks.hooks.progress_bar import ProgressBarHook
from tfhooks.hooks.throughput import ThroughputHook
from tfhooks.hooks.time_budget import TimeBudgetHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.instrumentation.batches import Batch
from tfhooks.instrumentation.options import Options
from tfhooks.job.job import Job, current_job, keep_status
from tfhooks.job.run_file import RunFile
from tfhooks.writers.base import Writer, without_console
from tfhooks.writers.delivery import WriterGroup

_NEW_KEYS = ("tokens_per_sec", "wall_steps_per_sec", "round_eta_secs")


class CountingThroughputHook(ThroughputHook):
    """Counts examples and tokens. `taken` are the names that the script reports itself."""

    _budget_name = "ThroughputHook"

    def __init__(
        self,
        metrics: HostCallBuilder | None,
        batch: Batch,
        options: Options,
        taken: Collection[str] = (),
    ) -> None:
        super().__init__(
            options.batch_size,
            metrics=metrics,
            steps_per_epoch=options.steps_per_epoch,
            flops_per_step="auto" if options.device else None,
            peak_flops=options.device,
            writers=options.writers,
            **options.cadence,
        )
        self._batch, self._options, self._taken = batch, options, taken
        self._counts_work = True

    def _start(self, session: tf.Session) -> None:
        total, self._record = self._options.total_steps, self._job.training.run
        self._total_steps, self._may_be_a_round = total or self._job.last_step, total is None
        self._training = self._record.stopwatch
        super()._start(session)
        self._record.stopwatch = self._training

    def _read_in(self, row: Row) -> tuple[float, float]:
        counts, ranks = self._transport.counts, self._job.rank.size
        examples = row.values.item(counts["examples"]) if "examples" in counts else self._batch.size
        tokens = row.values.item(counts["tokens"]) if "tokens" in counts else 0.0
        self._record.passes += self._passes
        if examples is not None and examples < 0:
            self._job.once.warn(
                "examples_per_sec is left out where the inputs do not show one batch size on their "
                "first axis. Give batch_size, or --batch-size."
            )
        elif self._record.examples is None and examples:
            self._record.examples = examples * ranks / self._job.peers
        return (examples or 0) * ranks, tokens * ranks

    def _take_rates(self, step: int) -> dict[str, float]:
        values = super()._take_rates(step)
        if self._may_be_a_round and "eta_secs" in values:
            eta = values.pop("eta_secs")
            if step < (self._total_steps or 0):  # After this call, the script may train on.
                values["round_eta_secs" if self._record.rounds > 1 else "eta_secs"] = eta
        return {n: v for n, v in values.items() if n not in _NEW_KEYS or n not in self._taken}


class CountingProgressBarHook(ProgressBarHook):
    """Shows no total if only the input knows the last step, or if the script trains in rounds."""

    _budget_name = "ProgressBarHook"

    def __init__(self, metrics: HostCallBuilder | None, options: Options) -> None:
        super().__init__(1, metrics)
        self._options = options

    def _start(self, session: tf.Session) -> None:
        job = self._job
        last_step = job.last_step if job.training.run.rounds == 1 else None
        self._total = self._options.total_steps or last_step or 0
        super()._start(session)


class RunBudgetHook(TimeBudgetHook):
    """Keeps `run.json` current, and leaves the console to the verdict."""

    _budget_name = "TimeBudgetHook"
    _how_to_time_input = "To tell them apart takes one train op whose values can be reported."

    def __init__(self, metrics: HostCallBuilder | None, options: Options) -> None:
        super().__init__(
            metrics=metrics, writers=without_console(options.writers), **options.cadence
        )
        self._options = options

    def begin(self) -> None:
        current_job().shared(keep_status)
        super().begin()

    @property
    def _run(self) -> RunFile:
        return self._job.training.run

    def _extra_writers(self) -> list[Writer]:
        return [self._run]

    def _reading_before(self) -> dict[str, float]:
        return self._run.recorded

    def _count_from(self) -> Spent:
        return Spent({})

    def _start(self, session: tf.Session) -> None:
        super()._start(session)
        self._run.step, self._run.total_steps = self._first_step, self._options.total_steps or 0
        if self._run.rounds == 1:  # So that `tfhooks report` finds a job that has only begun.
            self._run.take_reading()
            self._run.flush()

    def _record(self) -> None:
        self._run.step = self._newest_step
        self._run.take_reading()
        super()._record()
        self._run.recorded = self._recorded


class EvaluationRecordHook(BatchCounter):
    """Writes the scalars that `evaluate` returns. To fetch them again might repeat side effects."""

    def __init__(self, options: Options, batch: Batch) -> None:
        self._given_writers, self._batch = options.writers, batch

    def begin(self) -> None:
        self._job = job = current_job()
        self._examples = 0.0  # It is NaN once the size of a batch has been in doubt.
        # With no checkpoint, these weights are a new model's, before its first step.
        if job.checkpoint is None or is_evaluator():
            job.training.start()
        writers = job.training.writers_for(self._given_writers)
        if has_one_cores_loss(job.estimator):
            job.once.explain(
                "eval/loss is the whole batch's. The loss that evaluate() returns is core 0's."
            )
        job.shared(keep_status)
        job.events.during(self._recording(job, writers))

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._run_length = self._job.run_length_reader(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        self._passes = self._run_length()
        return None if self._batch.tensor is None else tf.train.SessionRunArgs(self._batch.tensor)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        super().after_run(run_context, run_values)
        size = (self._batch.size or -1) if self._batch.tensor is None else int(run_values.results)
        self._examples = self._examples + size * self._passes if size >= 0 else math.nan

    @contextlib.contextmanager
    def _recording(self, job: Job, writers: list[Writer]) -> Iterator[None]:
        try:
            yield
        finally:
            self._run_length = lambda: 1  # The reader holds the session.
        results = job.final_results
        if results is not None and self.has_read:
            step = int(results["global_step"])
            prefix = _prefix_of(job)
            numbers = true_scalars(job.estimator, results, job.evaluation_name)
            if self._examples > 0:
                numbers.setdefault("examples", self._examples)
            values = {eval_name(prefix + name): value for name, value in numbers.items()}
            if is_evaluator() and job.training.evaluator_has_recorded(step, values):
                return
            job.training.bring_in_step(writers)
            job.training.reached(step)
            group = WriterGroup(writers)
            group.send(step, values, time.time())
            group.close()


def _prefix_of(job: Job) -> str:
    """A later evaluation of the best copy, often on a test set, must not replace its step's."""
    is_best = is_inside(
        job.checkpoint or "", os.path.join(job.estimator.model_dir, "export", "best")
    )
    return "".join(f"{part}/" for part in ("best" * is_best, job.evaluation_name) if part)
