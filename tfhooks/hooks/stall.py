"""Says that a job hangs, and where."""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from typing import Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.session import Tap
from tfhooks.core.arguments import positive_number
from tfhooks.core.budget import CHECKPOINT, EVALUATION, WRITERS
from tfhooks.core.log import logger
from tfhooks.core.stall import StallClock
from tfhooks.hooks.base import Hook
from tfhooks.hooks.watchdog import EXIT_STALLED, Response, Watchdog, log_long_loop
from tfhooks.job.events import Event

_LONG_LOOP_SECS = 60.0


class StallHook(Hook):
    """Logs the last step and every thread's stack when no step finishes in time.

    A run may take `timeout_secs`, or twice as long as the recent ones if that is more, so long
    TPU loops raise no alarm. Nor does an evaluation in the middle of training. A stall is
    reported once, and the hook says so if the job moves again.

    The stacks are Python's, so a blocked op shows as the `session.run` that waits for it. An
    extension that hangs while it holds Python's global lock stops this hook too.

    Args:
        timeout_secs: How long the job may go without finishing a step.
        on_stall: `"log"` only reports. `"exit"` then flushes every writer and ends the process
            with code 90. A function is called on a background thread, with the last step that
            finished (None if the session never started).
        grace_secs: How long these may take, if that is more than `timeout_secs`: creating the
            session, the first run with its compilation, a save and an export.

    Example:
        estimator.train(input_fn, hooks=[StallHook(600, on_stall="exit")])
    """

    def __init__(
        self,
        timeout_secs: float,
        *,
        on_stall: str | Callable[[int | None], object] = "log",
        grace_secs: float = 1800,
    ) -> None:
        self._timeout_secs = positive_number("timeout_secs", timeout_secs)
        self._grace_secs = positive_number("grace_secs", grace_secs, or_zero=True)
        self._respond = Response("on_stall", on_stall, EXIT_STALLED)

    def begin(self) -> None:
        super().begin()
        self._clock = StallClock(self._timeout_secs, self._grace_secs, time.monotonic())
        # A tap marks the run's end. `after_run` would come only after a checkpoint, and never if an
        # earlier hook hangs.
        self._run_args = tf.train.SessionRunArgs(Tap([], self._end_run))
        self._last_step: int | None = None
        self._reported = False
        self._thread = threading.get_ident()
        self._pause: str | None = None
        self._job.events.subscribe(Event.PAUSED, self._on_pause)
        self._job.events.subscribe(Event.RESUMED, self._on_pause)
        self._loop, self._mentioned_at = 0, -math.inf
        self._watchdog = Watchdog("stall", self._check, min(self._timeout_secs / 10, 1.0))
        self._job.events.during(self._watchdog)

    def _start(self, session: tf.Session) -> None:
        self._last_step = self._step()

    def _on_pause(self, part: str | None = None) -> None:
        self._pause = part

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        self._loop = self._run_length()
        self._clock.begin_run(self._loop, time.monotonic())
        return self._run_args

    def _end_run(self, _: object) -> None:
        self._loop = 0
        self._last_step = self._step()
        self._clock.end_run(time.monotonic())
        if self._reported:
            self._reported = False
            logger.warning("The job is moving again, at step %d.", self._last_step)

    def end(self, session: tf.Session) -> None:
        self._watchdog.stopped.set()
        super().end(session)

    def _finish(self) -> None:
        self._clock.restart(time.monotonic())  # A lost worker's session is about to be replaced.

    def _check(self) -> None:
        now, part = time.monotonic(), self._pause
        # The wait for writers has a time limit of its own.
        if part == EVALUATION or self._job.budget.part == WRITERS:
            self._clock.waiting(now)
        elif part == CHECKPOINT:
            self._clock.saving(now)
        elif self._job.tpu and self._loop and not self._clock.stalled(now):
            self._mention_long_loop(now)
        if self._reported or not self._clock.stalled(now):
            return
        self._reported = True
        step = self._last_step
        last = "The session has not started" if step is None else f"The last step was {step}"
        self._respond(
            f"The job has stalled: no step has finished for {self._clock.silence(now):.1f} s. "
            f"{last}.\n{_stacks(self._thread)}",
            step,
        )

    def _mention_long_loop(self, now: float) -> None:
        silence = self._clock.silence(now)
        if min(silence, now - self._mentioned_at) >= min(self._timeout_secs, _LONG_LOOP_SECS):
            self._mentioned_at = now
            log_long_loop(self._loop, self._last_step, silence)


def _stacks(training_thread: int) -> str:
    """The Python stack of every other thread, the training thread's last."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return "\n".join(
        f"Thread {names.get(ident, ident)}{' (training)' if ident == training_thread else ''}:\n"
        + "".join(traceback.format_stack(frames[ident])).rstrip()
        for ident in sorted(frames, key=lambda ident: ident == training_thread)
    )
