"""The transport on a TPU: outfeed, host_call, a queue, and a thread that drains it."""

from __future__ import annotations

import collections
import threading
import time
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.compat.session import Tap
from tfhooks.core.cluster import is_chief
from tfhooks.core.locks import Lock
from tfhooks.core.log import logger
from tfhooks.core.records import Row
from tfhooks.host_call.merge import HostCall
from tfhooks.host_call.packing import Layout, Packed
from tfhooks.host_call.summaries import Summaries
from tfhooks.host_call.transport import Transport
from tfhooks.job.job import Job

MAX_QUEUED_ROWS = 16_384
MAX_QUEUED_BYTES = 64 * 1024 * 1024
_POLL_SECS = 0.1
_LATE_ROW_POLL_SECS = 0.002
_LATE_ROW_SECS = 60.0
_UNFINISHED_LOOP_SECS = 2.0


class OutfeedTransport(Transport):
    """Delivers rows while the loop is still running, also from a worker on another machine."""

    def __init__(
        self, layout: Layout, train_op: Any, summaries: Summaries | None, packed: Packed
    ) -> None:
        super().__init__(layout, train_op, summaries, packed)
        self._is_in_the_spec = False
        self._queue: collections.deque[Row] = collections.deque()
        self._capacity = min(MAX_QUEUED_ROWS, MAX_QUEUED_BYTES // (8 * layout.width))
        self._thread: threading.Thread | None = None
        self._lock = Lock()
        self._running = self._expected = self._delivered = self._dropped = 0

    def host_call(self) -> HostCall:
        return self._on_host, self._packed

    def carry(self, extra: tf.Tensor, receive: Callable[[int, np.ndarray], None]) -> None:
        """`extra` is float32, and arrives with a row for each core, on the outfeed's thread.

        Call it once, inside the loop. It is too late once the host_call has been merged.
        """
        self._packed["extra"], self._receive_extra = extra, receive

    def _on_host(self, **packed: tf.Tensor) -> list[Tap]:
        """TPUEstimator calls this once. Its outfeed thread fetches the results at each step."""
        self._is_in_the_spec = True
        with tf.name_scope("tfhooks"):
            extra, row = packed.pop("extra", None), self._layout.combine(packed)
            taps = [self.summaries.tap(row, packed)] if self.summaries and is_chief() else []
            if extra is not None:
                cores = tf.reshape(extra, [-1, self._packed["extra"].shape.num_elements()])
                taps.append(Tap([row, cores], lambda f: self._receive_extra(int(f[0][0]), f[1])))
            return [*taps, Tap([row], self._queue_up)]

    def _queue_up(self, fetched: list[Any]) -> None:
        """Waiting for room, or for a hook, would stop the outfeed, and soon the TPU."""
        if len(self._queue) < self._capacity:
            self._queue.append(Row(int(fetched[0][0]), time.time(), fetched[0]))
        else:
            self._dropped += 1

    def begin(self, job: Job) -> None:
        if not self._is_in_the_spec:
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
        self._queue.clear()
        self._thread = None
        self._closing = threading.Event()

    def _close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            self._thread.join()
        self.catch_up()
        # A loop that failed or was interrupted sends only some of its rows.
        deadline = time.monotonic() + _UNFINISHED_LOOP_SECS
        while self._lacks(self._expected + self._running) and time.monotonic() < deadline:
            time.sleep(_LATE_ROW_POLL_SECS)
        # This would keep the closed session alive.
        del self._read_loop_length
        if self._dropped:
            logger.warning(
                "%d rows were dropped, and are missing from their windows, because the hooks did "
                "not keep up with the TPU.",
                self._dropped,
            )

    def _end_run(self, _: object) -> None:
        self._expected, self._running = self._expected + self._running, 0
        for receiver in self._receivers:
            receiver.on_run_end()

    def _poll(self) -> None:
        while not self._closing.wait(_POLL_SECS):
            self._drain()

    def _drain(self) -> None:
        with self._lock:
            for _ in range(len(self._queue)):
                row = self._queue.popleft()
                for receiver in self._receivers:
                    receiver.on_row(row)
                self._delivered += 1
