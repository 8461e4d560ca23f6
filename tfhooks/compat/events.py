"""Event files: reading one from the middle, and what a graph's summary ops would write."""

from __future__ import annotations

import itertools
import time
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import errors, smart_cond
from tensorflow.python.lib.io import tf_record
from tensorflow.python.ops import gen_summary_ops, summary_ops_v2

from tfhooks.core.patching import patched


def events_from(path: str, offset: int, size: int) -> Iterator[tuple[tf.Event, int]]:
    """Each whole event between `offset` and `size`, with the offset of the next.

    Raises `DataLossError` at bytes that fail their checksum. Half an event just ends the file.
    """
    read = _read if hasattr(tf_record, "tf_record_random_reader") else _read_in_tensorflow_1
    try:
        for record, end in read(path, offset, size):
            yield tf.Event.FromString(record), end
    except (IndexError, tf.errors.OutOfRangeError):
        return
    except tf.errors.DataLossError as error:
        if not error.message.startswith("truncated record"):
            raise


def _read(path: str, offset: int, size: int) -> Iterator[tuple[bytes, int]]:
    reader = tf_record.tf_record_random_reader(path)
    while offset < size:
        record, offset = reader.read(offset)
        yield record, offset


def _read_in_tensorflow_1(path: str, offset: int, size: int) -> Iterator[tuple[bytes, int]]:
    from tensorflow.python.pywrap_tensorflow import PyRecordReader_New

    with errors.raise_exception_on_not_ok_status() as status:
        reader = PyRecordReader_New(tf.compat.as_bytes(path), offset, b"", status)
    try:
        while reader.offset() < size:
            reader.GetNext()
            yield reader.record(), reader.offset()
    finally:
        reader.Close()


def restart_event(step: int) -> tf.Event:
    """Has TensorBoard forget this step and later ones. Write it twice: it skips a run's first."""
    return tf.Event(wall_time=time.time(), step=step, session_log={"status": tf.SessionLog.START})


def scalars_written_by(write: Callable[[], Any]) -> dict[str, tf.Tensor]:
    """The tags and values that `write` gives TensorFlow 2's and `tf.contrib`'s scalar summaries."""
    found = {}

    def note(writer: Any, step: Any, *args: Any, **kwargs: Any) -> tf.Operation:
        for tag, value in itertools.permutations(map(tf.convert_to_tensor, args[:2])):
            text = tf.get_static_value(tag) if tag.dtype == tf.string else None
            if text is not None and value.dtype != tf.string and value.shape.ndims == 0:
                found[np.ravel(text)[0].decode()] = value
        return tf.no_op()

    with patched(
        (gen_summary_ops, "write_summary", note),
        (gen_summary_ops, "write_scalar_summary", note),
        (summary_ops_v2, "_should_record_summaries_internal", lambda *_, **__: tf.constant(True)),
        (smart_cond, "smart_cond", lambda condition, if_true, *_, **__: if_true()),
    ):
        write()
    return found
