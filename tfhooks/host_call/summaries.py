"""The summaries that a builder with a `logdir` writes, with no hook."""

from __future__ import annotations

import os
import threading
import time
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.events import restart_event
from tfhooks.compat.session import Tap
from tfhooks.core.log import Once
from tfhooks.core.records import eval_name
from tfhooks.core.window import Metric, Window
from tfhooks.files import FLUSH_SECS, absolute, is_local
from tfhooks.host_call.packing import Packed
from tfhooks.host_call.pictures import Picture
from tfhooks.writers.tensorboard import EventFiles


class Summaries:
    """Writes the steps that are multiples of `every_n_steps`, once each.

    An evaluation has None for that. It writes the pictures of its first batch. Its scalars are
    known only after the last batch, which a host_call cannot tell, so a hook writes those.

    This process writes the files, and not the graph, where a failed write would end the job.
    """

    def __init__(
        self,
        logdir: str,
        metrics: Sequence[Metric],
        pictures: Sequence[Picture],
        every_n_steps: int | None,
    ) -> None:
        # TensorBoard follows only the newest file of a folder, and training's must stay that.
        self.logdir = absolute(logdir if every_n_steps else os.path.join(logdir, "eval"))
        self._metrics, self._pictures = metrics, pictures
        self._sizes = [picture.size for picture in pictures]
        self._every_n_steps = every_n_steps
        self._files, self._once = EventFiles(self.logdir), Once()
        self._upload: threading.Timer | None = None

    def pack(self, step: tf.Tensor) -> Packed:
        """On the device. The outfeed carries its tensors at each step, but most skip the work."""
        if not self._pictures:
            return {}
        pictures = tf.cond(
            self._is_multiple(step),
            lambda: tf.concat([picture.pack() for picture in self._pictures], axis=0),
            lambda: tf.zeros([sum(self._sizes)]),
        )
        return {"pictures": tf.reshape(pictures, [sum(self._sizes)])}

    def tap(self, row: tf.Tensor, packed: Packed) -> Tap:
        """On the host: what to fetch with each row."""
        pictures = [self._encode_pictures(row[0], packed["pictures"])] if self._pictures else []
        return Tap([row, *pictures], self._on_row)

    def start(self, step: int) -> None:
        """Rows will follow `step`. With the first, TensorBoard is told to forget later steps."""
        self._step, self._window = step, Window(self._metrics)
        self._restart = [restart_event(step + 1)] * 2 if self._every_n_steps else []

    def flush(self) -> None:
        self._upload = None
        self._try(self._files.flush)

    def close(self) -> None:
        if self._upload is not None:
            self._upload.cancel()
        self._upload = None
        self._try(self._files.close)

    def _is_multiple(self, step: tf.Tensor) -> tf.Tensor:
        return tf.equal(step % (self._every_n_steps or 1), 0)

    def _encode_pictures(self, step: tf.Tensor, pictures: tf.Tensor) -> tf.Tensor:
        """A serialised `Summary` for the first row of a step that is due, and otherwise ""."""

        def encode() -> tf.Tensor:
            parts = tf.split(tf.reshape(pictures, [-1, sum(self._sizes)]), self._sizes, 1)
            tag = str if self._every_n_steps else eval_name
            # Serialised messages in a row are read as one with the values of all.
            return tf.strings.join(
                [each.summary(tag(each.name), cores) for each, cores in zip(self._pictures, parts)]
            )

        is_due = tf.logical_and(self._is_multiple(step), _has_changed(step))
        return tf.cond(is_due, encode, lambda: tf.constant(""))

    def _on_row(self, fetched: list[Any]) -> None:
        row, pictures = fetched[0], b"".join(fetched[1:])
        step = int(row[0])
        if self._every_n_steps is None:
            if pictures:
                self._write([_event(step, {}, pictures)])
            return
        if step < self._step:  # A lost worker's session was replaced.
            self.start(step - 1)
        ends_step, self._step = step != self._step, step  # Accumulating gradients repeats it.
        self._window.add(row, ends_step)
        values = self._window.take()
        if ends_step and step % self._every_n_steps == 0:
            self._write([_event(step, values, pictures)])
        elif self._restart:
            self._write([])

    def _write(self, events: list[tf.Event]) -> None:
        records = [event.SerializeToString() for event in [*self._restart, *events]]
        if self._try(self._files.write, records):
            self._restart = []
        if not is_local(self.logdir) and self._upload is None:
            # With no hook, nothing tells of the job's end. Python waits for a timer as it exits.
            self._upload = threading.Timer(FLUSH_SECS, self.flush)
            self._upload.daemon = False
            self._upload.start()

    def _try(self, method: Callable[..., None], *arguments: Any) -> bool:
        try:
            with self._files.lock:
                method(*arguments)
        except (OSError, tf.errors.OpError) as error:
            self._once.warn(
                f'Summaries cannot be written to "{self.logdir}": {error}. Training goes on, and '
                "so do the summaries once the folder can be written to again.",
                topic="write",
            )
            return False
        return True


def _event(step: int, scalars: dict[str, float], pictures: bytes) -> tf.Event:
    summary = tf.Summary.FromString(pictures)
    for name, value in scalars.items():
        summary.value.add(tag=name, simple_value=value)
    return tf.Event(wall_time=time.time(), step=step, summary=summary)


def _has_changed(number: tf.Tensor) -> tf.Tensor:
    """Whether a float64 differs from the run before. Unlike a variable, a table needs no set-up."""
    table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.float64)
    entry = {"table_handle": table, "keys": np.int64(0)}
    before = tf.raw_ops.LookupTableFindV2(**entry, default_value=np.float64(-1))
    with tf.control_dependencies([before]):
        noted = tf.raw_ops.LookupTableInsertV2(**entry, values=number)
    with tf.control_dependencies([noted]):
        return tf.reshape(tf.not_equal(number, before), [])
