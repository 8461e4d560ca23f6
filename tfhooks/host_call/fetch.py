"""The transport on CPUs and GPUs: one packed fetch beside the train op."""

from __future__ import annotations

import time
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.session import Tap
from tfhooks.core.cluster import is_chief
from tfhooks.core.records import NO_VALUES, Row
from tfhooks.graph.updates import TrainingRuns
from tfhooks.host_call.merge import HostCall
from tfhooks.host_call.packing import Layout, Packed
from tfhooks.host_call.summaries import Summaries
from tfhooks.host_call.transport import Transport
from tfhooks.job.job import Job


class FetchTransport(Transport):
    """A row for each run. With nothing packed, a row only says which step has ended, and when."""

    def __init__(
        self, layout: Layout, train_op: Any, summaries: Summaries | None, packed: Packed
    ) -> None:
        super().__init__(layout, train_op, summaries, packed)
        self._fetches = [layout.combine(packed)] if packed else []
        self._row, self._parts = self._fetches[0] if packed else None, self._fetches.copy()
        self._extras: list[tuple[int, Callable[[int, np.ndarray], None]]] = []  # The last first.
        self._unclaimed_summaries = summaries if is_chief() else None
        self._summary_taps: list[Tap] = []
        self._training_runs: TrainingRuns | None = None

    def host_call(self) -> HostCall | None:
        if self._unclaimed_summaries is None:
            return None

        return lambda **_: self._claim_summaries(), self._packed

    def begin(self, job: Job) -> None:
        if self._unclaimed_summaries is not None:  # A plain EstimatorSpec has no host_call.
            self._summary_taps = self._claim_summaries()
        if self.train_op is not None and job.estimator is None:
            self._training_runs = TrainingRuns(self.train_op)
        self._make_request()

    def carry(self, extra: tf.Tensor, receive: Callable[[int, np.ndarray], None]) -> None:
        """`extra` is float64, and costs far less than a fetch. Call it in `begin`."""
        self._parts.append(extra)
        self._fetches = [tf.concat(self._parts, axis=0)]
        self._extras.insert(0, (extra.shape.num_elements(), receive))
        self._make_request()

    def request(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        # The row waits for the train op, so fetching it in any other run would train a step.
        runs = self._training_runs
        trains = runs is None or runs.includes(run_context.original_args.fetches)
        return self._request if trains else None

    def catch_up(self, *, however_late: bool = False) -> None:
        pass

    def _open(self) -> None:
        pass

    def _close(self) -> None:
        pass

    def _make_request(self) -> None:
        rows = Tap(self._fetches, self._deliver)
        taps = [*self._summary_taps, rows] if self._summary_taps else rows
        self._request = tf.train.SessionRunArgs(taps)

    def _deliver(self, fetched: list[Any]) -> None:
        now = time.time()
        values = fetched[0] if self._fetches else NO_VALUES
        # With no train op to wait for, the step in the row raced with the update.
        step = self._read_step() if self.train_op is None else int(values.item(0))
        for size, receive in self._extras:
            receive(step, values[-size:])
            values = values[:-size]
        row = Row(step, now, values)
        for receiver in self._receivers:
            receiver.on_row(row)
        for receiver in self._receivers:
            receiver.on_run_end()

    def _claim_summaries(self) -> list[Tap]:
        assert self.summaries is not None
        self._unclaimed_summaries = None
        with tf.name_scope("tfhooks"), tf.device("/device:CPU:0"):
            return [self.summaries.tap(self._row, self._packed)]
