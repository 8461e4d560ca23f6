"""Records as TensorBoard's event files."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import math
import os
import re
import socket
import struct
import time
from typing import Callable, Iterable, Iterator, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.events import events_from, restart_event
from tfhooks.core.log import Once
from tfhooks.core.records import EVAL_PREFIX
from tfhooks.files import (
    FLUSH_SECS,
    Path,
    free_name,
    is_local,
    move,
    names_in,
    numbered,
    replacing,
    require_writable,
    sync,
)
from tfhooks.writers.file import PART_BYTES, FileWriter, Sink

_FRAME_BYTES = 16  # A record's length and two checksums.
_BUFFER_BYTES = 4096
_OUR_FILE = re.compile(r"events\.out\.tfevents\.\d+\..*\.\d{19}\.\d+")


class TensorBoardWriter(FileWriter):
    """Writes event files in `logdir`, with a scalar tag for each name.

    Give it a folder of its own, such as `model_dir/tfhooks`: Estimator keeps an event file open
    in `model_dir` itself, and TensorBoard follows one file in a folder. If a second process
    evaluates there, the training goes on in a new file, which a running TensorBoard follows.
    """

    def __init__(self, logdir: Path) -> None:
        super().__init__("logdir", logdir)
        self._once = Once()

    def _check(self) -> None:
        require_writable(self._path)

    def _new_sink(self) -> Sink:
        return EventFiles(self._path)

    @property
    def _owner_file(self) -> str:
        return os.path.join(self._path, ".tfhooks")

    @property
    def _evaluators_path(self) -> str:
        return os.path.join(self._path, "evaluator")

    def _alternatives(self, name: str) -> Iterator[str]:
        return numbered(os.path.join(self._path, name))  # TensorBoard shows a subfolder as a run.

    def _our_files(self) -> list[str]:
        """The newest first."""
        names = sorted(filter(_OUR_FILE.fullmatch, names_in(self._path)), reverse=True)
        return [os.path.join(self._path, name) for name in names]

    def _move_all(self) -> str | None:
        paths = self._our_files()
        if not any(event.step > 0 for path in paths for event in _events_in(path)):
            return None
        aside = free_name(os.path.join(self._path, "earlier"))
        for path in paths:
            move(path, os.path.join(aside, os.path.basename(path)))
        self._restart_at(0)
        return aside

    def _remove_after(self, step: float) -> None:
        """TensorBoard's readers differ on a step that goes back, so the events themselves go."""
        late = []
        for path in self._our_files():
            events = [event for event in _events_in(path) if event.summary.value]
            if any(event.step > step for event in events):
                late.append(path)
            elif any(not event.summary.value[0].tag.startswith(EVAL_PREFIX) for event in events):
                break  # Training was in older files only before this. An evaluation may lag it.
        for path in late:
            with replacing(path) as temporary, tf.io.TFRecordWriter(temporary) as kept:
                for event in _events_in(path):
                    if event.step <= step and not event.HasField("session_log"):
                        kept.write(event.SerializeToString())
        if late:
            self._restart_at(int(step) + 1)

    def _restart_at(self, step: int) -> None:
        """Tells a running TensorBoard to forget what it has read from this step on."""
        sink = self._new_sink()
        sink.write([restart_event(step).SerializeToString()] * 2)
        sink.close()

    def _encode(self, step: int, values: Mapping[str, float], at: float) -> bytes:
        # Two serialised messages in a row are read as one with the fields of both.
        head = tf.Event(wall_time=at, step=step).SerializeToString()
        encode = _summary_encoder(tuple(values))
        try:
            return head + encode(values.values())
        except OverflowError:
            floats = array.array("f", values.values())  # Unlike struct, it lets a value overflow.
            for name in (n for n, f in zip(values, floats) if math.isinf(f) and f != values[n]):
                self._once.warn(f'"{name}" is beyond float32, so TensorBoard shows it as infinite.')
            return head + encode(floats)


def _new_name() -> str:
    now = time.time_ns()
    return f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}.{os.getpid()}"


def _events_in(path: str) -> Iterator[tf.Event]:
    """Up to the first damage, past which TensorBoard cannot read either."""
    with contextlib.suppress(tf.errors.DataLossError):
        yield from (event for event, _ in events_from(path, 0, tf.io.gfile.stat(path).length))


@functools.lru_cache(maxsize=64)
def _summary_encoder(tags: tuple[str, ...]) -> Callable[[Iterable[float]], bytes]:
    """A function from the values of these tags to a serialised `Event` with their summary.

    It fills in a template, where each value is the last four bytes of its entry. For 20 values
    that is several times as fast as setting the fields, and 60 times with pure-Python protobuf.
    """
    entries = [tf.Summary.Value(tag=tag, simple_value=0.0) for tag in tags]
    event = tf.Event(summary=tf.Summary(value=entries)).SerializeToString()
    sizes = [tf.Summary(value=[entry]).ByteSize() for entry in entries]
    ends = list(itertools.accumulate([len(event) - sum(sizes), *sizes]))[1:]
    fixed = [event[start : end - 4] for start, end in zip([0, *ends], ends)]
    pack = struct.Struct("<" + "".join(f"{len(part)}sf" for part in fixed)).pack
    template: list[object] = [each for part in fixed for each in (part, None)]

    def encode(values: Iterable[float]) -> bytes:
        fields = template.copy()
        fields[1::2] = values
        return pack(*fields)

    return encode


class EventFiles(Sink):
    """One event file at a time. TensorBoard reads a folder's files in the order of their names."""

    def __init__(self, logdir: str) -> None:
        super().__init__()
        self._logdir = logdir
        self._is_local = is_local(logdir)
        self._file: tf.io.TFRecordWriter | None = None
        self._size = self._flushed = 0
        self._opened_at = 0.0

    def write(self, records: list[bytes]) -> None:
        if self._is_overtaken():
            self.close()
        if not self._is_local:
            for record in records:
                self._append(record)
            return
        # The C library would write a full buffer out in mid-record, and a kill could follow.
        try:
            for record in records:
                if self._size - self._flushed + len(record) + _FRAME_BYTES > _BUFFER_BYTES:
                    self._empty_buffer()
                self._append(record)
            self._empty_buffer()
        except tf.errors.OpError:
            self._abandon()
            raise

    def _is_overtaken(self) -> bool:
        """Whether another process, such as an evaluator, has begun a file since this one.

        A running TensorBoard then moves on to that file, and never comes back.
        """
        is_new = time.monotonic() - self._opened_at < FLUSH_SECS
        if self._file is None or is_new or self._size > self._flushed:
            return False
        ours, following = os.path.basename(self._name), _new_name()
        return any(
            ours < n < following for n in filter(_OUR_FILE.fullmatch, names_in(self._logdir))
        )

    def _append(self, record: bytes) -> None:
        if not self._is_local and self._size + len(record) > PART_BYTES:
            self.close()
        if self._file is None:
            self._file = self._open()
        self._file.write(record)
        self._size += len(record) + _FRAME_BYTES

    def flush(self) -> None:
        if self._file is not None:
            self._empty_buffer()
            sync(self._name)

    def _empty_buffer(self) -> None:
        if self._file is not None:
            self._file.flush()
            self._flushed = self._size

    def close(self) -> None:
        self.flush()  # If the upload fails, the file stays open for another try.
        file, self._file, self._size, self._flushed = self._file, None, 0, 0
        if file is not None:
            file.close()

    def _open(self) -> tf.io.TFRecordWriter:
        tf.io.gfile.makedirs(self._logdir)
        self._name, self._opened_at = os.path.join(self._logdir, _new_name()), time.monotonic()
        file = tf.io.TFRecordWriter(self._name)
        file.write(
            tf.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )
        return file

    def _abandon(self) -> None:
        """Leaves a file that may end in half a record, after which nothing could be read."""
        file, flushed = self._file, self._flushed
        self._file, self._size, self._flushed = None, 0, 0
        if file is not None:
            with contextlib.suppress(tf.errors.OpError):
                file.close()
            if not flushed:  # A full disk must not get an empty file for each record.
                tf.io.gfile.remove(self._name)
