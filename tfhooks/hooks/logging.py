"""Reports a model's values on a cadence."""

from __future__ import annotations

import time
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.core.log import logger
from tfhooks.core.records import NO_VALUES, Row, eval_name
from tfhooks.core.window import Window
from tfhooks.hooks.reporting import ReportingHook
from tfhooks.host_call.builder import NO_TRAIN_OP, HostCallBuilder
from tfhooks.host_call.transport import Transport
from tfhooks.job.events import Event
from tfhooks.writers.base import Writer, Writers
from tfhooks.writers.tensorboard import TensorBoardWriter

_EXACT_INTEGERS = 2**53 - 1


class LoggingHook(ReportingHook):
    """Writes a record for each window of steps, and one for each evaluation.

    ```
    tfhooks.LoggingHook(metrics, every_n_steps=50, writers=[tfhooks.JsonlWriter("log.jsonl")])
    ```

    `metrics` is a `HostCallBuilder`, or a dict of tensors or tensor names, whose means are
    reported. With none, the hook reports the Estimator's own loss: on a TPU that is one core's
    last step of each loop. The cadence is 100 steps and the writer is the console, unless given.

    `every_n_steps` fires at its multiples, also in a job that has resumed. Runs at the end that
    finish no step, as under gradient accumulation, are left out. In a bare
    `MonitoredTrainingSession`, a builder is fetched only with its `train_op`. A dict is fetched in
    every run, which can use up a batch.
    """

    def __init__(
        self,
        metrics: HostCallBuilder | Mapping[str, Any] | None = None,
        *,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        writers: Writers = None,
    ) -> None:
        super().__init__(metrics, every_n_steps, every_n_secs, writers)

    def begin(self) -> None:
        super().begin()
        # A window ends with each round on a TPU, so the records are the same only if it does here.
        self._job.events.subscribe(Event.ROUND_ENDED, self._on_last_row)

    def _find_transport(self) -> Transport:
        job, wants_the_loss = self._job, self._metrics is None and self._tensors is None
        self._mean_loss = job.results.get("loss") if wants_the_loss else None
        if wants_the_loss and job.tpu and job.tpu.cores > 1:
            job.once.explain(
                "On a TPU, LoggingHook() sees only core 0's loss. In training it reports that of "
                "each loop's last step, and in an evaluation none. For the whole batch's, give it "
                "a HostCallBuilder."
            )
            if self._mean_loss is not None:
                self._mean_loss = None
                return super()._find_transport()
        if wants_the_loss and self._mean_loss is None:
            return self._transport_for(
                {"loss": _only_loss() if job.spec is None else job.spec.loss}
            )
        return super()._find_transport()

    def _start(self, session: tf.Session) -> None:
        self._window = Window(self._transport.metrics)
        self._first_step = self._step()
        # The newest row that finished a step.
        self._newest = Row(self._first_step, time.time(), NO_VALUES)
        self._came_to_its_end = False
        super()._start(session)
        if self._journal is not None:
            # The window that was open at the checkpoint ends there, as if the job had ended there.
            values = self._job.training.resume.open_window(
                self._key, self._first_step, self._window
            )
            if values is not None:
                self._end_window(self._first_step, values, values.time)

    def _extra_writers(self) -> list[Writer]:
        summaries = self._transport.summaries
        return [TensorBoardWriter(summaries.logdir)] if self._evaluating and summaries else []

    def _on_row(self, row: Row) -> None:
        ends_step = self._evaluating or row.step != self._newest.step
        self._window.add(row.values, ends_step)
        if ends_step:
            self._newest = row
            if self._cadence.due(row.step, row.time) and not self._evaluating:
                self._send(row.step, self._window.take(), row.time)

    def _before_save(self) -> None:
        step, at, _ = self._newest
        self._job.training.resume.note_window(self._key, step, self._window, at)

    def end(self, session: tf.Session) -> None:
        self._came_to_its_end = True
        if self._in_session and self._mean_loss is not None:
            loss = float(session.run(self._mean_loss))
            self._send(self._step(), {eval_name("loss"): loss}, time.time())
        super().end(session)

    def _on_last_row(self) -> None:
        row, window = self._newest, self._window
        if self._evaluating:
            values = {eval_name(name): value for name, value in window.take().items()}
            # An evaluation that was cut short would give wrong numbers, so it gets no record.
            if self._came_to_its_end:
                if row.step != self._first_step and self._metrics is not None:
                    logger.warning("%s", NO_TRAIN_OP)
                self._send(row.step, values, row.time)
            return
        # If a loop never moves the global step, all its runs count as one step.
        if row.step == 0 and window.unfinished is not None:
            window.finish_step()
        self._end_window(row.step, window.take(), row.time)

    def _end_window(self, step: int, values: Mapping[str, float], at: float) -> None:
        """Writes a window that ends early. The next start from `step` must not write it again."""
        self._send(step, values, at)
        resume = self._job.training.resume
        if self._journal is not None and values and resume.window_was_written(self._key, step):
            self._journal.commit([self])

    def _send(self, step: int, values: Mapping[str, float], at: float) -> None:
        self._writers.send(step, values, at)
        for name in self._transport.integers:
            if abs(values.get(name, 0)) > _EXACT_INTEGERS:
                self._job.once.warn(
                    f'"{name}" is beyond 2**53, so a record rounds it to a float64.'
                )


def _only_loss() -> tf.Tensor:
    losses = tf.get_collection(tf.GraphKeys.LOSSES)
    if len(losses) != 1:
        raise ValueError(
            "LoggingHook() reports an Estimator's loss, and this session has none. Say what to "
            'report, as in LoggingHook({"loss": loss}).'
        )
    return losses[0]
