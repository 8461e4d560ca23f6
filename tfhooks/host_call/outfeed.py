"""The transport on a TPU: outfeed, host_call, a queue on the TPU's host, and a draining thread."""

from __future__ import annotations

import threading
import time
from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.compat.events import SummaryFile
from tfhooks.compat.session import Tap
from tfhooks.core.cluster import is_chief
from tfhooks.core.log import logger
from tfhooks.core.records import Row
from tfhooks.host_call.merge import HostCall
from tfhooks.host_call.packing import Layout, Packed
from tfhooks.host_call.summaries import HostNumber, Summaries
from tfhooks.host_call.transport import Transport
from tfhooks.job.job import Job

MAX_QUEUED_ROWS = 16_384
MAX_QUEUED_BYTES = 64 * 1024 * 1024
_POLL_SECS = 0.1
_LATE_ROW_POLL_SECS = 0.002
_LATE_ROW_SECS = 60.0
_UNFINISHED_LOOP_SECS = 2.0
_WORKER_TIMEOUT = tf.RunOptions(timeout_in_ms=30_000)


class OutfeedTransport(Transport):
    """Delivers rows while the loop is still running, also from a worker on another machine."""

    def __init__(
        self, layout: Layout, train_op: Any, summaries: Summaries | None, packed: Packed
    ) -> None:
        super().__init__(layout, train_op, summaries, packed)
        self._take_all: tuple[tf.Tensor, tf.Tensor] | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._running = self._expected = self._delivered = self._dropped = 0

    def host_call(self) -> HostCall:
        return self._on_host, self._packed

    def _on_host(self, **packed: tf.Tensor) -> list[Any]:
        """TPUEstimator calls this once, under the device of the TPU's host."""
        with tf.name_scope("tfhooks"):
            row = self._layout.combine(packed)
            ops = [self._queue_up(row)]
            if self.summaries is not None and is_chief():
                file = SummaryFile(self.summaries.logdir)
                ops.append(self.summaries.write(file, self.metrics, row, packed))
                file.leave_to_tpu_estimator()
                self._flush_op = file.flush()
        return ops

    def _queue_up(self, row: tf.Tensor) -> tf.Operation:
        width = self._layout.width + 1
        capacity = min(MAX_QUEUED_ROWS, MAX_QUEUED_BYTES // (8 * width))
        queue, dropped = tf.FIFOQueue(capacity, [tf.float64], shapes=[[width]]), HostNumber(0)
        self._take_all = queue.dequeue_many(queue.size()), dropped.read()
        with tf.control_dependencies([row]):
            timed_row = tf.concat([row, [tf.timestamp()]], axis=0)
            room = tf.minimum(capacity - queue.size(), 1)
        # Waiting for room would stop the outfeed, and soon the TPU.
        enqueue = queue.enqueue_many([timed_row[None][:room]])
        return tf.group(enqueue, dropped.assign(dropped.read() + tf.cast(1 - room, tf.float64)))

    def begin(self, job: Job) -> None:
        if self._take_all is None:
            names = ", ".join(f'"{metric.name}"' for metric in self.metrics[:3]) or "The step"
            raise ValueError(
                f"{names} cannot leave the TPU, because the builder's host_call is not in the "
                "spec. Return a TPUEstimatorSpec with host_call=metrics.build(train_op), and use "
                "tfhooks.merge_host_calls if it has one already."
            )
        self._job = job
        self._request = tf.train.SessionRunArgs(Tap([], self._end_run))

    def request(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        # Not in `_open`: if another hook then failed to start, nothing would stop the thread.
        if self._thread is None:
            self._thread = threading.Thread(target=self._poll, name="tfhooks-rows", daemon=True)
            self._thread.start()
        self._running = self._read_loop_length()
        return self._request

    def catch_up(self, *, however_late: bool = False) -> None:
        """A slow host_call delays rows until after their loop has ended."""
        if self._session is None:
            return
        delivered, progress_at = self._delivered, time.monotonic()
        while self._lacks(self._expected):
            if self._delivered > delivered or (however_late and self._job.mode == TRAIN):
                delivered, progress_at = self._delivered, time.monotonic()
            if time.monotonic() - progress_at > _LATE_ROW_SECS:
                self._expected = self._delivered + self._dropped  # Not to wait for them again.
            time.sleep(_LATE_ROW_POLL_SECS)

    def _lacks(self, rows: int) -> bool:
        self._drain()
        return self._delivered + self._dropped < rows

    def _open(self) -> None:
        self._read_loop_length = self._job.run_length_reader(self._session)
        self._running = self._expected = self._delivered = self._dropped = 0
        self._thread = None
        self._closing = threading.Event()

    def _close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()
        try:
            self.catch_up()
            # A loop that failed or was interrupted sends only some of its rows.
            deadline = time.monotonic() + _UNFINISHED_LOOP_SECS
            while self._lacks(self._expected + self._running) and time.monotonic() < deadline:
                time.sleep(_LATE_ROW_POLL_SECS)
        except (tf.errors.OpError, RuntimeError) as error:
            logger.debug("The last rows went with the TPU's session: %s", error)
        del self._read_loop_length  # It holds the session.
        if self._dropped:
            logger.warning(
                "%d rows were dropped, and are missing from their windows, because this process "
                "did not read them from the TPU's host in time.",
                self._dropped,
            )

    def _end_run(self, _: object) -> None:
        self._expected, self._running = self._expected + self._running, 0
        for receiver in self._receivers:
            receiver.on_run_end()

    def _poll(self) -> None:
        while not self._closing.wait(_POLL_SECS):
            try:
                self._drain()
            except (tf.errors.OpError, RuntimeError) as error:
                # If the worker or the session is gone, the training thread will say so.
                logger.debug("No rows from the TPU's host: %s", error)

    def _drain(self) -> None:
        with self._lock:
            timed_rows, dropped = self._session.run(self._take_all, options=_WORKER_TIMEOUT)
            self._dropped = int(dropped)
            for timed_row in timed_rows:
                row = Row(int(timed_row[0]), float(timed_row[-1]), timed_row[:-1])
                for receiver in self._receivers:
                    receiver.on_row(row)
            self._delivered += len(timed_rows)
