"""The one loop that trains and evaluates in turns."""

from __future__ import annotations

import contextlib
import logging
import math
import random
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoint_step
from tfhooks.compat.hooks import folder_of
from tfhooks.compat.pausing import ExtraCheckpoint, PausableSession
from tfhooks.compat.tpu import loop_length_variable
from tfhooks.core.budget import EVALUATION
from tfhooks.hooks.base import Hook
from tfhooks.job.events import Event
from tfhooks.job.job import keep_track
from tfhooks.job.training import training_in
from tfhooks.stopping.input_position import InputPosition
from tfhooks.stopping.scoreboard import Scoreboard


class Stop(NamedTuple):
    reason: str
    detail: str


class Rounds(Hook):
    """One call of `train`, paused at each multiple of `every` steps for an evaluation.

    The graph is built once. On a CPU or GPU the session stays open, so the training is the same as
    without the pauses. On a TPU the session must close, and the input goes on in the next.

    The hooks begin and end once. A checkpoint that is saved only for an evaluation does not count
    for `keep_checkpoint_max`, and is deleted once there is a later one.
    """

    def __init__(self, estimator: Any, every: int, board: Scoreboard) -> None:
        self.estimator, self._every, self.board = estimator, every, board
        self._pausable: PausableSession | None = None
        self._pause = contextlib.ExitStack()
        self._evaluated = board.last_step if board.has_goal else checkpoint_step(estimator)
        self._passes = 0  # Of the train op.
        self._is_in_a_run = False
        self._may_pause = True

    @property
    def is_paused(self) -> bool:
        return self._pausable is not None and self._pausable.is_paused

    def has_any_of(self, hooks: Sequence[Any]) -> bool:
        """Whether one of these hooks is in the paused training, and so cannot begin another job."""
        return self.is_paused and not set(map(id, hooks)).isdisjoint(map(id, self._job.hooks))

    def start(self, train: Callable[[Rounds], object]) -> None:
        """Trains up to the first evaluation. `train` calls the Estimator's, with this as a hook."""
        tf.get_logger().addFilter(self._is_true)
        try:
            train(self)
        finally:
            tf.get_logger().removeFilter(self._is_true)
        self._hold()

    def evaluate_and_go_on(self, evaluate: Callable[[str], object]) -> Stop:
        """Calls `evaluate(checkpoint)` after each round, which must tell the board its result.

        If that raises, the training stays paused.
        """
        while True:
            step = checkpoint_step(self.estimator)
            if step > self._evaluated:
                with _random_state_kept() if self.is_paused else contextlib.nullcontext():
                    evaluate(tf.train.latest_checkpoint(self.estimator.model_dir))
                self._evaluated = step
            if not self.is_paused:
                return self._why_it_ended(step)
            reason = self.board.reason()
            if reason:
                self.stop()
                return Stop("patience", reason)
            self._resume()

    def finish(self) -> None:
        """Trains to the end, with no further evaluation."""
        self._may_pause = False
        if self.is_paused:
            self._resume()

    def stop(self) -> None:
        self._pause.close()
        if self._pausable is not None and self.is_paused:
            self._pausable.stop()

    def abort(self) -> None:
        """Closes a paused training, as after an error in it."""
        self._pause.close()
        if self._pausable is not None and self.is_paused:
            self._pausable.abort()

    def begin(self) -> None:
        super().begin()
        job = self._job
        savers = [each for each in job.savers if training_in(folder_of(each)) is job.training]
        if not savers:
            raise NoCheckpointsError(
                f'Training would leave no checkpoint in "{self.estimator.model_dir}" to evaluate. '
                "Set save_checkpoints_steps or save_checkpoints_secs in the RunConfig."
            )
        job.shared(keep_track)
        self._extra = ExtraCheckpoint(savers[0], job.hooks)
        job.events.subscribe(Event.AFTER_SAVE, self._extra.tidy)
        self.graph, self._pausable = (
            tf.get_default_graph(),
            PausableSession(self._is_due, self._extra),
        )
        if self._job.tpu:
            self._loop_length: Any = loop_length_variable()
            self._input = InputPosition(self._job.once)

    def _start(self, session: tf.Session) -> None:
        self._session = session

    def _finish(self) -> None:
        del self._session

    def _is_due(self) -> bool:
        """It is asked before each run, and shortens a TPU loop that would pass the next pause."""
        step = self._step()
        target = (self._evaluated // self._every + 1) * self._every if self._may_pause else math.inf
        if step >= target:
            return True
        if self._job.tpu:
            length = min(self._run_length(), target - step)
            self._loop_length.load(length, self._session)
            self._passes += int(length)
        return False

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._is_in_a_run = True

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        self._is_in_a_run = False

    def _hold(self) -> None:
        """If the training has paused, saves its step and leaves the device to an evaluation."""
        if self._pausable is None or not self.is_paused:
            return
        with self._aborted_by_an_error(), self.graph.as_default():
            if not self._job.tpu:
                self._job.events.emit(Event.ROUND_ENDED)
            self._extra.save(self._session, self._step())
            if checkpoint_step(self.estimator) != self._step():
                raise NoCheckpointsError(
                    f"TensorFlow does not find the checkpoint that it has just saved in "
                    f'"{self.estimator.model_dir}". Use a path without any of the characters *?[].'
                )
            if self._job.tpu:
                self._input.save(self._session)
                self._pausable.release_tpu()
        self._pause.enter_context(self._job.events.pausing(EVALUATION))

    def _resume(self) -> None:
        assert self._pausable is not None
        self._pause.close()
        self._pausable.resume(lambda: self._input.restore(self._session, self._passes))
        self._hold()

    @contextlib.contextmanager
    def _aborted_by_an_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _is_true(self, entry: logging.LogRecord) -> bool:
        return self._pausable is None or self._pausable.is_not_about_an_ending(entry)

    def _why_it_ended(self, step: int) -> Stop:
        if self._pausable is None or step >= (self._job.last_step or math.inf):
            return Stop("max_steps", f"Training reached step {step}.")
        if self._is_in_a_run:  # The input's end is an error that Estimator swallows.
            return Stop(
                "end_of_input",
                f"The training input ran out, and the last checkpoint is of step {step}. To go on, "
                "end the input with repeat().",
            )
        return Stop("requested", f"A hook asked to stop at step {step}.")


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """An evaluation's input may draw from the same global generators as the training's does."""
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


class NoCheckpointsError(ValueError):
    pass
