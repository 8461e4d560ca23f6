"""Ends a job at the first value that is not finite, and says which it was."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoints_in, non_finite_variable
from tfhooks.core.records import Row
from tfhooks.hooks.rows import RowHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.host_call.tensors import read
from tfhooks.job.events import Event


class NonFiniteError(tf.train.NanLossDuringTrainingError):
    """The metric `name` first had the NaN or infinite `value` at `step`.

    `name` is a variable's if no metric showed it before a checkpoint was due. `checkpoint` is the
    newest one from before that step whose variables are finite, or None.
    """

    def __init__(
        self, name: str, step: int, value: float = math.nan, checkpoint: str | None = None
    ) -> None:
        super().__init__(name, step, value, checkpoint)
        self.name, self.step, self.value, self.checkpoint = name, step, value, checkpoint

    def __str__(self) -> str:
        way_back = "There is no checkpoint from before it."
        if self.checkpoint:
            way_back = f"The newest checkpoint from before it is {self.checkpoint}."
        return f'"{self.name}" is {self.value} at step {self.step}. {way_back}'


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

    def begin(self) -> None:
        super().begin()
        floats = [each for each in tf.global_variables() if each.dtype.base_dtype.is_floating]
        with tf.name_scope("tfhooks"):
            self._are_finite = (
                {} if self._evaluating else {v.op.name: _is_finite(v) for v in floats}
            )
        self._job.events.subscribe(Event.BEFORE_SAVE, self._before_save)

    def _start(self, session: tf.Session) -> None:
        self._bad_row: Row | None = None
        self._raised, self._session = False, session
        # Such as a mask, or a best loss so far that starts out infinite.
        self._meant_to_be = self._non_finite_variables()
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
        for name in sorted(self._non_finite_variables() - self._meant_to_be):
            step = self._step()
            raise NonFiniteError(name, step, checkpoint=self._checkpoint_before(step))

    def _non_finite_variables(self) -> set[str]:
        return {name for name, ok in self._session.run(self._are_finite).items() if not ok}

    def _on_last_row(self) -> None:
        """A TPU loop that leaves NaN in the weights raises, so its run has no end."""
        del self._session
        self._raise_if_bad()

    def _raise_if_bad(self) -> None:
        row = self._bad_row
        if row is None or self._raised:
            return
        self._raised = True
        name, value = next(
            (metric.name, float(row.values[column]))
            for metric in self._transport.metrics
            for column in (metric.column, metric.denominator)
            if column is not None and not math.isfinite(row.values[column])
        )
        raise NonFiniteError(name, row.step, value, self._checkpoint_before(row.step))

    def _checkpoint_before(self, step: int) -> str | None:
        for saved, path in sorted(
            checkpoints_in(self._job.training.model_dir).items(), reverse=True
        ):
            with contextlib.suppress(tf.errors.OpError, IndexError):  # It is damaged or gone.
                if saved < step and non_finite_variable(path, self._meant_to_be) is None:
                    return path
        return None


def _is_finite(variable: tf.Variable) -> tf.Tensor:
    with tf.device(variable.device):  # So that only the answer leaves a parameter server.
        dtype = tf.float64 if variable.dtype.base_dtype == tf.float64 else tf.float32
        return tf.reduce_all(tf.is_finite(read(variable, dtype)))
