"""Ends a job at the first value that is not finite, and says which it was."""

from __future__ import annotations

import math
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import sound_checkpoint_before
from tfhooks.compat.graphs import in_tpu_loop
from tfhooks.core.records import Row
from tfhooks.diagnosis.not_finite.replay import largest
from tfhooks.diagnosis.not_finite.watch import watch_of_graph
from tfhooks.graph.places import shortened
from tfhooks.graph.variables import definitions, squared_sums, value_between_runs
from tfhooks.hooks.rows import RowHook
from tfhooks.host_call.builder import HostCallBuilder, when_built
from tfhooks.job.events import Event
from tfhooks.report.findings import Finding


class NonFiniteError(tf.train.NanLossDuringTrainingError):
    """The metric `name` first had the NaN or infinite `value` at `step`.

    `name` is a variable's if no metric showed it before a checkpoint was due. `checkpoint` is the
    newest one from before that step whose variables are finite, or None. `finding` says where it
    began. It is None if only a metric was hit, and neither the loss nor a weight.
    """

    def __init__(
        self,
        name: str,
        step: int,
        value: float = math.nan,
        checkpoint: str | None = None,
        finding: Finding | None = None,
    ) -> None:
        super().__init__(name, step, value, checkpoint, finding)
        self.name, self.step, self.value, self.checkpoint = name, step, value, checkpoint
        self.finding = finding

    def __str__(self) -> str:
        way_back = "There is no checkpoint from before it."
        if self.checkpoint:
            way_back = f"The newest checkpoint from before it is {shortened(self.checkpoint)}."
        cause = f"\n{self.finding}" if self.finding else ""
        return f'"{self.name}" is {self.value} at step {self.step}. {way_back}{cause}'


class NanGuardHook(RowHook):
    """Raises `NonFiniteError` for the first NaN or infinity among `metrics`.

    ```
    training_hooks=[tfhooks.NanGuardHook(metrics)]
    ```

    `metrics` is a `HostCallBuilder` or a dict of tensors. The error comes before the next
    checkpoint is saved, and in place of TensorFlow's own, which names no step. On a TPU it names
    the exact step, and is raised when that step's loop ends.
    """

    def __init__(self, metrics: HostCallBuilder | Mapping[str, Any]) -> None:
        if metrics is None:
            raise TypeError(
                "NanGuardHook got None. Give it the HostCallBuilder itself, and host_call= the "
                "result of its build()."
            )
        super().__init__(metrics)
        if isinstance(metrics, HostCallBuilder) and in_tpu_loop():
            when_built(metrics, lambda: watch_of_graph().probe(metrics))

    def begin(self) -> None:
        super().begin()
        self._variables = _Variables([] if self._evaluating else tf.global_variables())
        self._watch = None if self._evaluating else watch_of_graph()
        if self._watch:
            self._watch.begin(self._job, self._transport, self._metrics)
        self._job.events.subscribe(Event.BEFORE_SAVE, self._before_save)

    def _start(self, session: tf.Session) -> None:
        self._bad_row: Row | None = None
        self._raised, self._session = False, session
        # Such as a mask, or a best loss so far that starts out infinite.
        self._meant_to_be = self._variables.not_finite(self._session)
        super()._start(session)

    def _on_row(self, row: Row) -> None:
        if self._bad_row is None and not all(map(math.isfinite, row.values.tolist())):
            self._bad_row = row

    def _on_run_end(self) -> None:
        self._transport.catch_up(however_late=True)
        self._raise_if_bad()

    def _before_save(self) -> None:
        """A step's loss comes from the weights before its update, and says nothing of the new."""
        if not self._in_session:
            return
        for name in sorted(self._variables.not_finite(self._session) - self._meant_to_be):
            raise self._error(name, self._step())

    def _on_last_row(self) -> None:
        """A TPU loop that leaves NaN in the weights raises, so its run has no end."""
        del self._session
        self._raise_if_bad()

    def _raise_if_bad(self) -> None:
        row = self._bad_row
        if self._raised:
            return
        if row is None:
            # The last step of a TPU's loop may spoil a weight, which no later loss then shows.
            finding = self._watch.conclude() if self._watch and self._job.tpu else None
            if finding and finding.step is not None:
                raise self._error(next(iter(finding.names), "loss"), finding.step)
            return
        name, value = next(
            (metric.name, float(row.values[column]))
            for metric in self._transport.metrics
            for column in (metric.column, metric.denominator)
            if column is not None and not math.isfinite(row.values[column])
        )
        raise self._error(name, row.step, value)

    def _error(self, name: str, step: int, value: float = math.nan) -> NonFiniteError:
        self._raised, finding = True, self._watch.conclude() if self._watch else None
        began = min(step, finding.step or step) if finding else step
        checkpoint = sound_checkpoint_before(self._job.training.model_dir, began, self._meant_to_be)
        return NonFiniteError(name, step, value, checkpoint, finding)


class _Variables:
    """Tests variables where they are. Only those that may not be finite are fetched."""

    def __init__(self, variables: list[tf.Variable]) -> None:
        floats = (each for each in variables if each.dtype.base_dtype.is_floating)
        copies = [(each.op.name, op) for each in floats for op in definitions(each)]
        self._names = [name for name, _ in copies]
        with tf.name_scope("tfhooks"):
            self._values = [value_between_runs(op) for _, op in copies]
            self._sums = squared_sums(self._values)

    def not_finite(self, session: tf.Session) -> set[str]:
        sums = session.run([squares for squares, _ in self._sums])
        groups = (members for (_, members), s in zip(self._sums, sums) if not math.isfinite(s))
        values = session.run({n: self._values[n] for members in groups for n in members})
        return {self._names[n] for n, v in values.items() if not math.isfinite(largest(v))}
