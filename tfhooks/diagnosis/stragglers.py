"""A task that is much slower than its peers."""

from __future__ import annotations

import threading
import time
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_outermost, ops_are_deterministic
from tfhooks.compat.hooks import replicas_to_aggregate
from tfhooks.core.cluster import is_one_of_several, this_task
from tfhooks.diagnosis.rows import RowRule
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.ancestors import needed_by
from tfhooks.host_call.builder import is_built, transport_of
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.job.job import current_job
from tfhooks.report.stragglers import KIND, stragglers_among
from tfhooks.report.tasks import read_others

_FIRST_LOOK_SECS, _RAREST_LOOK_SECS = 10.0, 600.0
_LONGEST_LOOK_SECS = 10.0
_MOST_LOGGED = 3


class Straggler(RowRule):
    """Each task keeps its pace in its file. The chief compares them, and so does `tfhooks report`.

    Under synchronous training all tasks have the same rate, so a task's own work is timed up to
    its gradients. That is left out where the gradients are made inside a loop or a function, and
    with op determinism, which leaves only the time of input, hooks and the script to compare.
    """

    kind, needs_columns = KIND, False

    def look(self, model: Model) -> None:
        self._model = model
        self._own_secs: float | None = None
        self._looking: threading.Thread | None = None

    def begin(self) -> None:
        self._job = job = current_job()
        self._is_on = is_one_of_several() and not job.tpu
        if self._is_on and (job.peers > 1 or replicas_to_aggregate(job.hooks) > 1):
            self._own_secs = 0.0
            self._time_the_gradients()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._job.training.run.pace.start()
        self._look_at, self._gap = time.time() + _FIRST_LOOK_SECS, _FIRST_LOOK_SECS

    def on_row(self, step: int, values: list[float]) -> None:
        if not self._is_on:
            return
        now = time.time()
        self._job.training.run.pace.note_run(now, self._own_secs)
        if now >= self._look_at:
            self._gap = min(2 * self._gap, _RAREST_LOOK_SECS)
            self._look_at = now + self._gap
            self._start_looking()

    def on_last_row(self) -> None:
        if self._is_on:
            self._start_looking()
        if self._looking is not None:
            self._looking.join(_LONGEST_LOOK_SECS)

    def _time_the_gradients(self) -> None:
        """The seconds travel with the row, so that they cost no call into the session."""
        metrics = self._model.metrics
        if metrics is None or not is_built(metrics) or ops_are_deterministic():
            return
        transport = transport_of(metrics)
        step_ops = needed_by(tf.nest.flatten(transport.train_op))
        found: list[Any] = [each for *_, made in self._model.updates.gradients for each in made]
        ops = [each.op for each in found if each is not None]
        ops = [op for op in ops if op in step_ops and is_outermost(op)]
        if ops and isinstance(transport, FetchTransport):
            with tf.name_scope("tfhooks"), tf.device("/device:CPU:0"):
                began_at = tf.timestamp()
                with tf.control_dependencies(ops):
                    ready_at = tf.timestamp()
                transport.carry(tf.stack([ready_at - began_at]), self._on_gradients)

    def _on_gradients(self, step: int, secs: np.ndarray) -> None:
        self._own_secs = max(secs.item(), 0.0)

    def _start_looking(self) -> None:
        """Reading a thousand files must not hold up the chief's steps."""
        if self._job.rank.is_chief and not (self._looking and self._looking.is_alive()):
            self._looking = threading.Thread(target=self._compare, name="tfhooks-pace", daemon=True)
            self._looking.start()

    def _compare(self) -> None:
        training = self._job.training
        own = {"task": this_task(), "step": training.run.step, "pace": training.run.pace.spans}
        try:
            others = (
                read_others(training.model_dir, training.model.id) if training.model_dir else []
            )
            for finding in stragglers_among([own, *others])[:_MOST_LOGGED]:
                self._receive(finding)
        except Exception as error:  # On this thread, nothing else would catch it.
            training.once.warn(f"The tasks' paces could not be compared: {error}", topic=KIND)
