"""Follows one metric through the event files of a folder, reading only what is new."""

from __future__ import annotations

import math
import os
import time
from typing import Callable, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.compat.events import events_from
from tfhooks.core.log import Once, logger
from tfhooks.files import names_in
from tfhooks.hooks.evaluation import looks_empty
from tfhooks.stopping.patience import Curve, Patience
from tfhooks.stopping.state import IsAbandoned

FIRST_SILENCE_SECS = 30 * 60.0
TAKEN_FOR_EMPTY = (
    "All numbers in the evaluation of step %d are 0, as when its input is empty, so it does not "
    "count."
)
_LAST_TAG_OF_AN_EVALUATION = "checkpoint_path"  # Estimator writes it after the metrics.


class EventFile:
    """An event file that may still be growing."""

    def __init__(self, path: str) -> None:
        self.is_damaged = False
        self._path = path
        self._size = self._offset = 0
        self._said_torn = False

    def new_events(self) -> Iterator[tf.Event]:
        size = tf.io.gfile.stat(self._path).length
        if size == self._size:
            self._warn_if_torn()
            return
        if size < self._offset:  # It was replaced.
            self._offset = 0
        try:
            for event, end in events_from(self._path, self._offset, size):
                self._offset = end
                yield event
        except tf.errors.DataLossError:
            if not self.is_damaged:
                logger.warning(
                    '"%s" is damaged at byte %d, and cannot be read past it. Early stopping '
                    "counts its misses afresh from there.",
                    *(self._path, self._offset),
                )
            self.is_damaged = True
        self._size = size

    def _warn_if_torn(self) -> None:
        if self._offset < self._size and not (self.is_damaged or self._said_torn):
            self._said_torn = True
            logger.warning(
                '"%s" ends in half an event, as after a kill. Early stopping counts the whole '
                "ones, up to byte %d.",
                *(self._path, self._offset),
            )


class Evaluations:
    """Shows `patience` the evaluations in `folder`, whether summaries of TensorFlow 1 or 2.

    `whole_loss` gives a step's value where the event files have only one TPU core's loss.
    """

    def __init__(
        self,
        folder: str,
        patience: Patience,
        is_abandoned: IsAbandoned,
        whole_loss: Callable[[int], float | None] | None = None,
    ) -> None:
        self._whole_loss = whole_loss
        self._folder, self._goal, self._is_abandoned = folder, patience.goal, is_abandoned
        self._curve = Curve(patience)
        self._files: dict[str, EventFile] = {}
        # For each file, the last step that has the metric.
        self._last_steps: dict[str, int] = {}
        self._written_at: dict[int, float] = {}
        self._others = _OtherNames()
        self._active_at, self._silence_secs = time.monotonic(), FIRST_SILENCE_SECS
        self._once = Once()

    def poll(self) -> None:
        """Raises ValueError once it is clear that evaluations do not have the metric."""
        values: dict[int, float] = {}
        gaps: list[int] = []
        try:
            for name in sorted(tf.io.gfile.listdir(self._folder)):
                if "tfevents" in name:
                    self._read(name, values, gaps)
        except tf.errors.OpError as error:
            self._could_not_read(self._folder, error)
        self._curve.add(values, gaps)
        if values:
            self._active_at = time.monotonic()
        elif not self._last_steps and self._others.names:
            misspelt = self._goal.not_among(self._others.names, f'"{self._folder}"')
            if self._others.are_complete:
                raise misspelt
            self._once.warn(str(misspelt))
        self._warn_of_silence()

    @property
    def count(self) -> int:
        return len(self._written_at)

    def warn_if_none(self) -> None:
        if not self._last_steps:
            self._once.warn(self._no_evaluation("so far"))

    def _read(self, name: str, values: dict[int, float], gaps: list[int]) -> None:
        path = os.path.join(self._folder, name)
        file = self._files.setdefault(name, EventFile(path))
        was_damaged = file.is_damaged
        try:
            for event in file.new_events():
                is_current = not self._is_abandoned(event.step, event.wall_time)
                value = self._value_in(event) if is_current else None
                if value is None:
                    continue
                self._last_steps[name] = event.step
                if event.wall_time >= self._written_at.get(event.step, -math.inf):
                    values[event.step], self._written_at[event.step] = value, event.wall_time
        except tf.errors.OpError as error:
            self._could_not_read(path, error)
        if file.is_damaged and not was_damaged:
            # Names start with the time, so a file with nothing readable follows the one before.
            before = [other for other in self._last_steps if other <= name]
            gaps += [self._last_steps[max(before)]] if before else []

    def _value_in(self, event: tf.Event) -> float | None:
        numbers = {each.tag: _number(each) for each in event.summary.value if _is_number(each)}
        if self._goal.metric not in numbers:
            if not self._last_steps:
                self._others.note(event)
            return None
        if event.step == 0:  # If Estimator finds no checkpoint, it evaluates untrained weights.
            return None
        if looks_empty(numbers):
            self._once.warn(TAKEN_FOR_EMPTY % event.step, topic="empty")
            return None
        if self._whole_loss is None:
            return numbers[self._goal.metric]
        loss = self._whole_loss(event.step)
        if loss is None:
            self._once.warn(
                f'The loss in "{self._folder}" is one TPU core\'s, so it does not count. '
                "Start the process that evaluates with `tfhooks run`, which measures all cores'."
            )
        return loss

    def _could_not_read(self, path: str, error: tf.errors.OpError) -> None:
        if not isinstance(error, tf.errors.NotFoundError):
            message = f'Early stopping cannot read "{path}", and will try again: {error}'
            self._once.warn(message, topic=path)

    def _warn_of_silence(self) -> None:
        secs = time.monotonic() - self._active_at
        if secs > self._silence_secs:
            # The next warning waits twice as long, since some jobs do evaluate that rarely.
            self._silence_secs = 2 * secs
            logger.warning(self._no_evaluation(f"in the last {secs / 60:.0f} minutes"))

    def _no_evaluation(self, when: str) -> str:
        return (
            f'No evaluation of "{self._goal.metric}" has arrived in "{self._folder}" {when}, and '
            "early stopping needs them. Check eval_dir and that something evaluates, or use "
            "tfhooks.train_and_evaluate."
        )


class _OtherNames:
    """Collects the names that evaluations do have, for the error about a misspelt metric."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.are_complete = False
        self._step: int | None = None

    def note(self, event: tf.Event) -> None:
        for value in event.summary.value:
            if _is_number(value):
                self.names.add(value.tag)
                self.are_complete |= self._step not in (None, event.step)
                self._step = event.step
            self.are_complete |= value.tag == _LAST_TAG_OF_AN_EVALUATION


def _number(value: tf.Summary.Value) -> float:
    is_tensor = value.HasField("tensor")
    return float(tf.make_ndarray(value.tensor).item() if is_tensor else value.simple_value)


def _is_number(value: tf.Summary.Value) -> bool:
    if not value.HasField("tensor"):
        return value.HasField("simple_value")
    dtype, sizes = tf.as_dtype(value.tensor.dtype), value.tensor.tensor_shape.dim
    return (dtype.is_floating or dtype.is_integer) and all(dim.size == 1 for dim in sizes)


def evaluated_steps(model_dir: str) -> set[int]:
    """The steps that an Estimator has evaluated, under any name."""
    folders = [os.path.join(model_dir, n) for n in names_in(model_dir) if n.startswith("eval")]
    paths = [os.path.join(f, name) for f in folders for name in names_in(f) if "tfevents" in name]
    return {event.step for path in paths for event in EventFile(path).new_events()}
